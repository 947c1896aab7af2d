"""From a config to buffers and groups, or to a refusal that says why."""

from __future__ import annotations

from typing import NamedTuple

import torch

from kvferry.engine.layout.buffers import Buffer, Group
from kvferry.engine.layout.hf import schedules
from kvferry.engine.layout.hf.families import FAMILIES, TELLTALES
from kvferry.engine.layout.hf.fields import DTYPES, MAX_ENTRIES, Fields, as_dtype, spelling, unknown
from kvferry.engine.layout.hf.layers import FP8, Precision
from kvferry.engine.layout.hf.names import language_model


class Layout(NamedTuple):
    buffers: list[Buffer]
    groups: list[Group]
    layers: int
    """The model's layers, of which the last may cache nothing."""


def read_layout(config: object, dtype: object = None, kv_dtype: object = None, *, draft_layers: bool = False) -> Layout:
    if not isinstance(draft_layers, bool):
        raise ValueError(f"draft_layers must be True or False, not {draft_layers!r}: the config gives their number")
    outer = Fields.load(config)
    name, text = language_model(outer)
    family = FAMILIES[name]
    text = text.with_defaults({field: text.get(older) for field, older in family.spellings.items()})
    text = text.with_defaults(family.defaults)
    for telltale in TELLTALES:
        if text.get(telltale) and telltale not in family.reads:
            raise unknown(f"a {name!r} model that sets {telltale}")
    is_listed = text.get("layer_types") or text.get("layers_block_type")
    kinds = family.revise(text, schedules.listed(text) if is_listed else family.schedule(text))
    if draft_layers:
        kinds += family.drafts(text.with_defaults(outer.section("mtp_config").values))
    if len(kinds) > MAX_ENTRIES:
        raise ValueError(f"a model has at most {MAX_ENTRIES:,} layers with its drafts, not {len(kinds):,}")
    for field in family.needs:
        text.number(field)
    precision = _precision(text, outer, dtype, kv_dtype)
    buffers, groups = [], {}
    for n, kind in enumerate(kinds):
        if kind not in family.layers:
            raise unknown(f"layer type {kind!r} (layer {n} of this {name!r} model)")
        parts = family.layers[kind](family.override(text, n, kind), precision)
        for role, group, heads, width, part_dtype, replicated in parts:
            groups[group.name] = group
            buffers.append(Buffer(f"{n}.{role}", n, group.name, heads, width, part_dtype, replicated))
    return Layout(buffers, [groups[group] for group in sorted(groups)], len(kinds))


def _precision(text: Fields, outer: Fields, dtype: object, kv_dtype: object) -> Precision:
    if dtype in (None, "auto"):
        model = text.dtype("dtype", "torch_dtype") or outer.dtype("dtype", "torch_dtype") or torch.bfloat16
    else:
        model = as_dtype("dtype", dtype)
    name = spelling(model if kv_dtype in (None, "auto") else kv_dtype)
    if name not in (*DTYPES, *FP8, "nvfp4"):
        raise ValueError(f"kv_dtype must be {', '.join(FP8)}, nvfp4 or a floating-point dtype, not {kv_dtype!r}")
    return Precision(model, DTYPES.get(name, name))
