"""From a config to buffers and groups, or to a refusal that says why."""

from __future__ import annotations

import re
from typing import NamedTuple

import torch

from kvferry.engine.layout.buffers import Buffer, Group
from kvferry.engine.layout.hf import schedules
from kvferry.engine.layout.hf.families import FAMILIES, TELLTALES, WRAPPERS, Family
from kvferry.engine.layout.hf.fields import DTYPES, Fields, as_dtype, spelling
from kvferry.engine.layout.hf.layers import FP8, Precision

_DECLARE = """Declare its buffers instead, with your model's figures:
    buffers = [Buffer(f"{n}.{role}", layer=n, group="full", heads=8, width=128, dtype=torch.bfloat16)
               for n in range(32) for role in "kv"]
    spec = CacheSpec("my-model@r1", buffers, [Group("full")])
or, for plain attention:
    spec = CacheSpec.attention("my-model@r1", layers=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16)"""

_BY_CLASS = {name.replace("_", ""): name for name in (*FAMILIES, *WRAPPERS)}


class Layout(NamedTuple):
    buffers: list[Buffer]
    groups: list[Group]
    layers: int
    """The model's layers, of which the last may cache nothing."""


def read_layout(config: object, dtype: object = None, kv_dtype: object = None) -> Layout:
    outer = Fields.load(config)
    name, text = _language_model(outer)
    family = FAMILIES[name]
    text = text.with_defaults(family.defaults)
    for telltale in TELLTALES:
        if text.get(telltale) and telltale not in family.reads:
            raise _unknown(f"a {name!r} model that sets {telltale}")
    kinds = _layer_types(text, family)
    for field in family.needs:
        text.number(field)
    precision = _precision(text, outer, dtype, kv_dtype)
    buffers, groups = [], {}
    for n, kind in enumerate(kinds):
        if kind not in family.layers:
            raise _unknown(f"layer type {kind!r} (layer {n} of this {name!r} model)")
        for role, group, heads, width, part_dtype, replicated in family.layers[kind](text, precision):
            groups[group.name] = group
            buffers.append(Buffer(f"{n}.{role}", n, group.name, heads, width, part_dtype, replicated))
    return Layout(buffers, [groups[group] for group in sorted(groups)], len(kinds))


def _language_model(outer: Fields) -> tuple[str, Fields]:
    name = _model_type(outer)
    if name not in WRAPPERS:
        return name, outer
    text = outer.section("text_config")
    inner = _model_type(text, WRAPPERS[name])
    if inner in WRAPPERS:  # early Qwen-VL configs repeat the outer type
        inner = WRAPPERS[inner] or inner
    if inner not in FAMILIES:
        raise _unknown(f"{inner!r} inside {name!r}")
    return inner, text if text.values else outer


def _model_type(config: Fields, default: str | None = None) -> str:
    """The config's type. Both `model_type` and `architectures` must be known, where they are given."""
    given = config.get("architectures") or []
    classes = [given] if isinstance(given, str) else given and config.items("architectures")
    stems = [re.sub(r"(For[A-Z]\w*|(LMHead|Text)?Model)$", "", str(name)) for name in classes]
    implied = [_BY_CLASS.get(stem.lower().replace("_", "")) for stem in stems]
    name = config.get("model_type") or (implied[0] if implied else default)
    if not name and not classes:
        raise config.complaint("model_type", "the architecture's name, such as 'llama'")
    if not isinstance(name, str) or name not in _BY_CLASS.values() or None in implied:
        names = [f"architecture {', '.join(map(str, classes))}"] * bool(classes) + [f"model_type {name!r}"] * bool(name)
        raise _unknown(" with ".join(names))
    return name


def _layer_types(config: Fields, family: Family) -> list[str]:
    is_listed = config.get("layer_types") or config.get("layers_block_type")
    kinds = schedules.listed(config) if is_listed else family.schedule(config)
    if schedules.INDEXED not in family.layers:
        return kinds
    owned = zip(kinds, schedules.own_indexes(config), strict=True)
    return [schedules.FULL if kind == schedules.INDEXED and not own else kind for kind, own in owned]


def _precision(text: Fields, outer: Fields, dtype: object, kv_dtype: object) -> Precision:
    if dtype in (None, "auto"):
        model = text.dtype("dtype", "torch_dtype") or outer.dtype("dtype", "torch_dtype") or torch.bfloat16
    else:
        model = as_dtype("dtype", dtype)
    name = spelling(model if kv_dtype in (None, "auto") else kv_dtype)
    if name not in (*DTYPES, *FP8, "nvfp4"):
        raise ValueError(f"kv_dtype must be {', '.join(FP8)}, nvfp4 or a floating-point dtype, not {kv_dtype!r}")
    return Precision(model, DTYPES.get(name, name))


def _unknown(what: str) -> ValueError:
    return ValueError(f"kvferry does not know the cache of {what}, and will not guess its size.\n{_DECLARE}")
