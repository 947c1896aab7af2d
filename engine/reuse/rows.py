"""Gives a request the cached rows of a group, beyond the prefix at which the request can resume.

It gets a copy, and not the cached blocks themselves: if its receive fails, the model computes those tokens in place.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from kvferry.engine.layout.pool import KVPool
from kvferry.engine.reuse.allocator import Allocator
from kvferry.engine.reuse.sealed import SealedList

_BATCH_BLOCKS = 256  # bounds the temporary tensors
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def take_with_rows(
    pool: KVPool, group: str, blocks: Allocator, cached: Sequence[int], count: int, table: SealedList
) -> None:
    """Add `count` blocks to a table, the first of which hold what the `cached` ones do. That many must be available.

    Where taking evicts one of the cached blocks, the request gets that very block, in its place.
    """
    for block in cached:
        blocks.touch(block)
    taken = [blocks.take() for _ in range(count)]
    evicted = set(taken).intersection(cached)
    others = (block for block in taken if block not in evicted)
    own = [block if block in evicted else next(others) for block in cached]
    table.grow([*own, *others])
    copy_blocks(pool, group, [(source, target) for source, target in zip(cached, own, strict=True) if source != target])
    for block in reversed(cached):  # a prefix is evicted from its end
        blocks.touch(block)


@torch.inference_mode()  # a host's tensors may have been made in that mode, and refuse writes outside it
def copy_blocks(pool: KVPool, group: str, pairs: Sequence[tuple[int, int]]) -> None:
    """Each pair is a source and a target."""
    views = [
        view for each in pool.spec.buffers if each.group == group and (view := pool.views.get(each.name)) is not None
    ]
    if len(pairs) == 1:  # as for state, which then needs no tensor of indices on the device
        for view in views:
            view[pairs[0][1]].copy_(view[pairs[0][0]])
        return
    for start in range(0, len(pairs), _BATCH_BLOCKS):
        sources, targets = torch.tensor(pairs[start : start + _BATCH_BLOCKS], device=pool.device).T
        for view in views:
            bits = view.view(_INTEGERS[view.element_size()])  # torch can't index every dtype
            bits[targets] = bits[sources]
