"""A model's whole cache as data, and its fingerprint."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Self

import torch

from kvferry.engine.layout.buffers import MAX_INDEX, Buffer, Group, dtype_name, dtype_named
from kvferry.engine.layout.checks import require_int
from kvferry.engine.layout.hf.reader import read_layout
from kvferry.engine.layout.resume import Kind, Resume


@dataclass(frozen=True, init=False, repr=False)
class CacheSpec:
    """What a model caches, whatever the sharding, memory order or block size.

    `model` names the weights, revision included. `encoding` names what shapes can't, such as a back
    end's packing or static FP8 scales. Buffers are kept in order of layer and name.
    """

    model: str
    buffers: tuple[Buffer, ...]
    groups: tuple[Group, ...]
    encoding: str

    def __init__(self, model: str, buffers: Iterable[Buffer], groups: Iterable[Group], encoding: str = "") -> None:
        if not isinstance(model, str) or not model:
            raise ValueError(f"model must name the weights, such as 'llama-3-8b@r1', not {model!r}")
        if not isinstance(encoding, str):
            raise ValueError(f"encoding must be a string, not {encoding!r}")
        buffers, groups = tuple(islice(buffers, MAX_INDEX + 1)), tuple(islice(groups, MAX_INDEX + 1))
        if not 0 < len(buffers) <= MAX_INDEX:
            raise ValueError(f"a spec has 1 to {MAX_INDEX} buffers, not {'more' if buffers else 0}")
        object.__setattr__(self, "model", model)
        object.__setattr__(self, "buffers", tuple(sorted(buffers, key=lambda buffer: (buffer.layer, buffer.name))))
        object.__setattr__(self, "groups", groups)
        object.__setattr__(self, "encoding", encoding)
        declared = [group.name for group in self.groups]
        for what, names in ("buffers", sorted(buffer.name for buffer in self.buffers)), ("groups", sorted(declared)):
            for name, following in zip(names, names[1:], strict=False):  # noqa: RUF007
                if name == following:
                    raise ValueError(f"two {what} are named {name!r}")
        used = {buffer.group for buffer in self.buffers}
        if used != set(declared):
            raise ValueError(f"the buffers use groups {sorted(used)}, but the spec declares {sorted(declared)}")

    @classmethod
    def attention(
        cls, model: str, *, layers: int, kv_heads: int, head_dim: int, dtype: torch.dtype, encoding: str = ""
    ) -> Self:
        """Plain full attention: buffers "0.k", "0.v", "1.k" and so on, in one group named "full"."""
        layers = require_int("layers", layers, 1, MAX_INDEX // 2)
        kv_heads, head_dim = require_int("kv_heads", kv_heads), require_int("head_dim", head_dim)
        buffers = [Buffer(f"{n}.{role}", n, "full", kv_heads, head_dim, dtype) for n in range(layers) for role in "kv"]
        return cls(model, buffers, [Group("full")], encoding)

    @classmethod
    def from_hf_config(
        cls,
        config: object,
        *,
        model: str,
        dtype: torch.dtype | str | None = None,
        kv_dtype: torch.dtype | str | None = None,
        encoding: str = "",
        draft_layers: bool = False,
    ) -> Self:
        """The cache of a Hugging Face model, from a dict, a config.json, its folder or a transformers config.

        `dtype` defaults to the config's, or to bfloat16 if it names none. `kv_dtype` applies to attention rows only:
        "fp8", "fp8_e5m2" and "nvfp4" add scale buffers, and a plain dtype adds none. `draft_layers` adds the model's
        MTP layers, numbered on from its last. Raises ValueError for a missing field, and for an architecture or layer
        type whose cache is not known.
        """
        layout = read_layout(config, dtype, kv_dtype, draft_layers=draft_layers)
        return cls(model, layout.buffers, layout.groups, encoding)

    def with_model(self, model: str) -> Self:
        """The same cache, as other weights fill it."""
        return type(self)(model, self.buffers, self.groups, self.encoding)

    def __repr__(self) -> str:
        return f"<CacheSpec {self.model!r}: {len(self.buffers)} buffers in {[group.name for group in self.groups]}>"

    @property
    def layers(self) -> int:
        return self.buffers[-1].layer + 1

    @property
    def bytes_per_token(self) -> int:
        """One logical copy of what grows with the prompt, rounded up to a whole byte."""
        groups = ((buffer, self.group(buffer.group)) for buffer in self.buffers)
        growing = [(buffer, group) for buffer, group in groups if group.rules.grows]
        return -(-sum(b.row_bytes * self.step_tokens // group.row_tokens for b, group in growing) // self.step_tokens)

    @property
    def fixed_bytes(self) -> int:
        """One logical copy of what a request holds however long it is: full windows and recurrent state."""
        groups = ((buffer, self.group(buffer.group)) for buffer in self.buffers)
        return sum(buffer.row_bytes * group.tokens for buffer, group in groups if not group.rules.grows)

    @cached_property
    def resume(self) -> Resume:
        return Resume(group.rules for group in self.groups)

    @property
    def step_tokens(self) -> int:
        """The distance between positions at which no group is in the middle of a row."""
        return self.resume.step_tokens

    @cached_property
    def kinds(self) -> frozenset[Kind]:
        return frozenset(group.kind for group in self.groups)

    def group(self, name: str) -> Group:
        return self._groups[name]

    @cached_property
    def _groups(self) -> dict[str, Group]:
        return {group.name: group for group in self.groups}

    @cached_property
    def fingerprint(self) -> str:
        """Equal for specs whose bytes mean the same. How buffers are grouped or replicated plays no part."""
        return hashlib.sha256(json.dumps(list(self._identity().items())).encode()).hexdigest()

    def difference(self, other: CacheSpec) -> tuple[str, object, object] | None:
        """The first field that keeps two specs from exchanging KV, with this spec's value and the other's."""
        mine, theirs = self._identity(), other._identity()
        differing = (name for name in mine | theirs if mine.get(name) != theirs.get(name))
        if (name := next(differing, None)) is None:
            return None
        field, _, buffer = name.partition(" of ")
        if field in ("width", "kind"):  # an opaque row is a whole block, so its width follows from the block size
            own, others = self._group_of(buffer), other._group_of(buffer)
            if own.kind == others.kind == "opaque" and own.tokens != others.tokens:
                return "block size", own.tokens, others.tokens
        return name, mine.get(name), theirs.get(name)

    def _group_of(self, buffer_name: str) -> Group:
        return self.group(next(buffer.group for buffer in self.buffers if buffer.name == buffer_name))

    def _identity(self) -> dict[str, object]:
        fields: dict[str, object] = {"model": self.model, "encoding": self.encoding, "layers": self.layers}
        for buffer in self.buffers:
            group = self.group(buffer.group)
            fields[f"layer of {buffer.name}"] = buffer.layer
            fields[f"dtype of {buffer.name}"] = dtype_name(buffer.dtype)
            fields[f"heads of {buffer.name}"] = buffer.heads
            fields[f"width of {buffer.name}"] = buffer.width
            fields[f"kind of {buffer.name}"] = f"{group.kind}({group.tokens})"
        return fields

    def to_dict(self) -> dict[str, Any]:
        """Plain data that JSON and msgpack can hold."""
        return {
            "model": self.model,
            "encoding": self.encoding,
            "groups": [asdict(group) for group in self.groups],
            "buffers": [vars(buffer) | {"dtype": dtype_name(buffer.dtype)} for buffer in self.buffers],
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. Raises ValueError for anything else."""
        try:
            buffers = [Buffer(**buffer | {"dtype": dtype_named(buffer["dtype"])}) for buffer in data["buffers"]]
            return cls(data["model"], buffers, [Group(**group) for group in data["groups"]], data["encoding"])
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"not a cache spec: {error!r}") from None
