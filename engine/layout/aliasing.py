"""Find views that share bytes. A write through one would silently undo a verified write through the other."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from kvferry.engine.layout.spec import CacheSpec


def block_spaces(spec: CacheSpec, views: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """For each group, the name of the space that its block ids come from.

    Groups whose block n is the same memory share a space, so an id serves only one of them at a time.
    Any other overlap that shows at a view's first byte raises ValueError.
    """
    groups = {buffer.name: buffer.group for buffer in spec.buffers}
    spaces = {group.name: group.name for group in spec.groups}
    axes = {name: _axes(name, view) for name, view in views.items()}
    starts = sorted((view.data_ptr(), name) for name, view in views.items())
    for position, (start, name) in enumerate(starts):
        end = start + sum(stride * (size - 1) for stride, size, _ in axes[name])
        for other_start, other in starts[position + 1 :]:
            if other_start > end:
                break
            block = _block_at(axes[name], other_start - start)
            if block is None:
                continue
            if groups[name] == groups[other]:
                raise ValueError(f"views {name!r} and {other!r} overlap, and are in one group")
            if block or _block_stride(views[name]) != _block_stride(views[other]):
                raise ValueError(f"views {name!r} and {other!r} overlap, but not block for block")
            kept, merged = spaces[groups[name]], spaces[groups[other]]
            spaces = {group: kept if space == merged else space for group, space in spaces.items()}
    return spaces


def _block_stride(view: torch.Tensor) -> int:
    return view.stride(0) * view.element_size()


def _axes(name: str, view: torch.Tensor) -> list[tuple[int, int, int]]:
    """(stride in bytes, size, axis), widest first. An element's own bytes are the last axis."""
    item = view.element_size()
    axes = [(view.stride(axis) * item, size, axis) for axis, size in enumerate(view.shape) if size > 1]
    reach = item
    for stride, size, _ in sorted(axes):
        if stride < reach:
            raise ValueError(f"view {name!r} overlaps itself: shape {tuple(view.shape)}, strides {view.stride()}")
        reach += stride * (size - 1)
    return [*sorted(axes, reverse=True), (1, item, view.dim())]


def _block_at(axes: list[tuple[int, int, int]], offset: int) -> int | None:
    """The block that owns the byte at this offset from the view's start, if the view covers that byte."""
    block = 0
    for stride, size, axis in axes:
        index, offset = divmod(offset, stride)
        if index >= size:
            return None
        if axis == 0:
            block = index
    return block
