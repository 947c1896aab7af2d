"""Find views that share bytes. A write through one would silently undo a verified write through the other."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from kvferry.engine.layout.spec import CacheSpec


class Sharing(NamedTuple):
    """Which groups' blocks are the same memory, so that an id serves only one of them at a time.

    `pairs` has the groups that overlap. `spaces` names, for each group, all that it is linked with through such pairs.
    """

    pairs: set[frozenset[str]]
    spaces: dict[str, str]


def find_sharing(spec: CacheSpec, views: Mapping[str, torch.Tensor], parts: Mapping[str, int]) -> Sharing:
    """`parts` says how many of a group's blocks make one that it shares.

    Any overlap that shows at a view's first byte, and is not block for block, raises ValueError.
    """
    groups = {buffer.name: buffer.group for buffer in spec.buffers}
    pairs, spaces = set(), {group.name: group.name for group in spec.groups}
    strides = {name: _block_stride(view) * parts[groups[name]] for name, view in views.items()}
    axes = {name: _axes(name, view) for name, view in views.items()}
    starts = sorted((view.data_ptr(), name) for name, view in views.items())
    for position, (_, name) in enumerate(starts):
        for other, block in _starting_within(axes[name], starts, position):
            if groups[name] == groups[other]:
                raise ValueError(f"views {name!r} and {other!r} overlap, and are in one group")
            if block >= parts[groups[name]] or strides[name] != strides[other]:
                raise ValueError(f"views {name!r} and {other!r} overlap, but not block for block")
            pairs.add(frozenset((groups[name], groups[other])))
            kept, merged = spaces[groups[name]], spaces[groups[other]]
            spaces = {group: kept if space == merged else space for group, space in spaces.items()}
    return Sharing(pairs, spaces)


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


def _starting_within(
    axes: list[tuple[int, int, int]], starts: list[tuple[int, str]], position: int
) -> Iterator[tuple[str, int]]:
    """The later views whose first byte is covered by the one at this position, each with the block that owns it."""
    start, index = starts[position][0], position + 1
    end = start + sum(stride * (size - 1) for stride, size, _ in axes)
    while index < len(starts) and starts[index][0] <= end:
        address, other = starts[index]
        block, offset, gap = 0, address - start, end + 1 - address
        for stride, size, axis in axes:
            step, offset = divmod(offset, stride)
            if step >= size:  # in a gap, where all the other layers of an interleaved pool start: skip them at once
                index = bisect_left(starts, (address + gap, ""), index + 1)
                break
            block, gap = step if axis == 0 else block, min(gap, stride - offset)
        else:
            yield other, block
            index += 1
