"""Describes SGLang's host pools. Classes are matched exactly, since a subclass may store its rows in another way."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from kvferry.engine.hosts.sglang.layout import FULL, WINDOW, Layout
from kvferry.engine.layout.buffers import Buffer, Group
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.sources.entries.scheme import Scheme

GROUPS = {"kv": FULL, "swa": WINDOW}
"""The group that each of SGLang's host pools mirrors."""

# A layout's axes, after that of K and V and before those of the head and its width.
_AXES = {
    "layer_first": ("layer", "page", "row"),
    "page_first": ("page", "row", "layer"),
    "page_first_direct": ("page", "layer", "row"),
}
_ROLES = {"MHATokenToKVPoolHost": (2,), "MLATokenToKVPoolHost": ()}


def read_pools(
    hosts: Mapping[str, Any], layout: Layout, weights: str, numerics: Mapping[str, object]
) -> dict[str, KVPool]:
    """A pool for each of a rank's host pools. Raises ValueError for any that it does not recognise.

    SGLang's ranks use storage on their own, and agree afterwards. So each pool is a whole cache, named for its heads.
    """
    for name, host in hosts.items():
        if name not in GROUPS or type(host).__name__ not in _ROLES:
            raise ValueError(f"kvferry's storage does not support SGLang's {type(host).__name__} (pool {name!r})")
    if {GROUPS[name] for name in hosts} != set(layout.groups):
        raise ValueError(f"the cache has the groups {list(layout.groups)}, but the host pools are {list(hosts)}")
    pools = {}
    for name, host in hosts.items():
        shared = [buffer for buffer in layout.buffers if buffer.group == GROUPS[name]]
        heads = layout.shard.heads(shared[0])
        own = {"host_pool": name, "heads": [heads.start, heads.stop]}
        buffers = [replace(buffer, group=FULL, heads=len(heads)) for buffer in shared]
        spec = CacheSpec(weights, buffers, [Group(FULL)], layout.spec(weights, {**numerics, **own}).encoding)
        if host.page_size % (step := Scheme(spec).entry_tokens):
            raise ValueError(f"kvferry's storage needs a multiple of {step} as --page-size, not {host.page_size}")
        pools[name] = KVPool.wrap(spec, _views(host, buffers))
    return pools


def _views(host: Any, buffers: list[Buffer]) -> dict[str, torch.Tensor]:
    """`buffers` are in SGLang's order: each layer's K, then each layer's V."""
    if host.layout not in _AXES:
        raise ValueError(f"kvferry's storage supports {', '.join(_AXES)} as --hicache-mem-layout, not {host.layout}")
    if host.storage_format_tag is not None:
        raise ValueError(f"kvferry's storage does not support host pages in the format {host.storage_format_tag!r}")
    tensor, first, roles, axes = host.kv_buffer, buffers[0], _ROLES[type(host).__name__], _AXES[host.layout]
    sizes = {"layer": len({buffer.layer for buffer in buffers}), "page": host.page_num, "row": host.page_size}
    shape = (*roles, *(sizes[axis] for axis in axes), first.heads, first.width)
    page = len(roles) + axes.index("page")
    # Where a page's rows follow each other, SGLang has one axis for both.
    joined = (*shape[:page], host.page_num * host.page_size, *shape[page + 2 :])
    expected = shape if host.layout == "page_first_direct" else joined
    found = (tuple(tensor.shape), tensor.itemsize) if isinstance(tensor, torch.Tensor) else None
    if found != (expected, first.dtype.itemsize) or not tensor.is_cpu:
        raise ValueError(
            f"kvferry's storage does not support this {type(host).__name__}: it expects host memory whose shape and "
            f"item size are {(expected, first.dtype.itemsize)}, and finds {found}"
        )
    parts = tensor.view(first.dtype).view(shape)
    order = [axes.index(axis) for axis in ("layer", "page", "row")]
    layers = [layer for part in (parts if roles else [parts]) for layer in part.permute(*order, 3, 4)]
    return {buffer.name: view for buffer, view in zip(buffers, layers, strict=True)}
