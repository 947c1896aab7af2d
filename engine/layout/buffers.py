"""The parts of a model's cache: named buffers, in groups that share a block table."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

from kvferry.engine.layout.checks import require_int
from kvferry.engine.layout.resume import RULES, Kind, Rules

MAX_INDEX = 1 << 15  # buffers and heads have 16 bits each in a digest's key, which must fit a signed word


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a torch dtype")
    return dtype


@dataclass(frozen=True)
class Group:
    """Buffers that share one block table and block size.

    | kind | holds | `tokens` |
    |---|---|---|
    | `full` | a row per token | |
    | `window` | a row per token, of which only the last `tokens` matter | the window |
    | `chunked` | a row per token, of which only those since the last multiple of `tokens` matter | the chunk |
    | `compressed` | a row per `tokens` tokens, once they are all there | the ratio |
    | `opaque` | a row per block, in a packing that can't be cut by token | the block size |
    | `state` | one row per request, valid at one position | |
    """

    name: str
    kind: Kind = "full"
    tokens: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"a group needs a name, not {self.name!r}")
        if self.kind not in tuple(RULES):
            raise ValueError(f"group {self.name!r}: kind must be one of {tuple(RULES)}, not {self.kind!r}")
        object.__setattr__(self, "tokens", require_int(f"group {self.name!r}: tokens", self.tokens))
        if not self.rules.takes_size and self.tokens != 1:
            raise ValueError(f"group {self.name!r}: a {self.kind} group takes no `tokens`")

    @cached_property
    def rules(self) -> Rules:
        return RULES[self.kind](self.tokens)

    @property
    def row_tokens(self) -> int:
        return self.rules.row_tokens

    def rows(self, tokens: int, have: int = 0) -> range:
        """The rows needed to resume after `tokens` tokens, by a holder that could resume after `have`."""
        return self.rules.rows(tokens, have) if have < tokens else range(0)


@dataclass(frozen=True)
class Buffer:
    """One tensor of one layer. A row of it is `heads` times `width` values.

    Tensor-parallel ranks split the heads, unless the buffer is `replicated` on all of them.
    """

    name: str
    layer: int
    group: str
    heads: int
    width: int
    dtype: torch.dtype
    replicated: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"a buffer needs a name, not {self.name!r}")
        for name, least in ("layer", 0), ("heads", 1), ("width", 1):
            object.__setattr__(self, name, require_int(f"buffer {self.name!r}: {name}", getattr(self, name), least))
        if self.heads > MAX_INDEX:
            raise ValueError(f"buffer {self.name!r}: at most {MAX_INDEX} heads, not {self.heads}")
        if not isinstance(self.dtype, torch.dtype):
            raise ValueError(f"buffer {self.name!r}: dtype must be a torch dtype, not {self.dtype!r}")

    @property
    def head_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self.heads * self.head_bytes
