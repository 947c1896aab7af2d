"""Gives a receive the cached rows of a group, beyond the prefix at which its request can resume.

It gets a copy, and not the cached blocks themselves: if it fails, the model computes those tokens in place. The copy is
made as the receive starts, since until then a host may wipe the blocks that are not valid.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile

import torch

from kvferry.engine.index import BlockIndex
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.reuse.allocator import Allocator
from kvferry.engine.reuse.reservation import CachedRequest

_BATCH_BLOCKS = 256  # bounds the temporary tensors
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class CachedRows:
    """For the groups that keep every row, where windows or state can cut a hit short."""

    def __init__(self, index: BlockIndex, blocks: Mapping[str, Allocator]) -> None:
        pool = self._pool = index.pool
        self._index, self._block_tokens, self._blocks = index, index.block_tokens, blocks
        kept = (group.name for group in pool.spec.groups if group.rules.grows and not group.rules.rewritten)
        self.groups = [] if pool.spec.resume.grows else list(kept)

    def take_blocks(self, request: CachedRequest, name: str, count: int, *, inherit: bool) -> None:
        """Add blocks to a table, and evict the prompt's own cached ones last. That many must be available.

        With `inherit`, the request gets each of those that it does evict in its place, with its rows.
        """
        blocks, table = self._blocks[name], request.tables[name]
        cached = self._sources(request, name, first := len(table))
        for block in reversed(cached):  # a prefix is evicted from its end
            blocks.touch(block)
        digests = self._digests(name, cached)
        taken = [blocks.take() for _ in range(count)]
        evicted = set(taken).intersection(cached) if inherit else set()
        others = (block for block in taken if block not in evicted)
        table.grow([*(block if block in evicted else next(others) for block in cached), *others])
        request.inherited[name] = {index for index, block in enumerate(cached, first) if block in evicted}
        request.digests |= {place: words for place, words in digests.items() if place[1] in request.inherited[name]}

    def copy_in(self, request: CachedRequest) -> dict[str, int]:
        """Returns the rows that each group now holds. It changes no allocator, so ranks need not find the same."""
        reused = {}
        for name in () if request.epoch.over else self.groups:
            first, table = request.valid // self._block_tokens[name], request.tables[name]
            if sources := self._sound_sources(request, name, first):
                pairs = zip(sources, table[first:], strict=False)
                digests = self._digests(name, sources)
                copy_blocks(self._pool, name, [(source, target) for source, target in pairs if source != target])
                if sources == self._sound_sources(request, name, first):  # or the cache's thread has evicted some
                    reused[name] = (first + len(sources)) * self._pool.block_rows[name]
                    request.digests |= digests
        return reused

    def _digests(self, name: str, blocks: Sequence[int]) -> dict[tuple[str, int], bytes]:
        """Rows keep their digests wherever they go."""
        cached = filter(None, (self._index.at(name, block) for block in blocks))
        return {(name, each.index): each.digests for each in cached if each.digests}

    def _sound_sources(self, request: CachedRequest, name: str, first: int) -> list[int]:
        """Up to the first that this rank has found damaged, which stays cached until a scrub or a commit drops it."""

        def is_sound(block: int) -> bool:
            return (cached := self._index.at(name, block)) is None or not cached.damaged

        return list(takewhile(is_sound, self._sources(request, name, first)))

    def _sources(self, request: CachedRequest, name: str, first: int) -> list[int]:
        """The blocks that hold the prompt's rows from this index on, up to the last token's."""
        size, inherited, found = self._block_tokens[name], request.inherited.get(name, ()), []
        for index in range(first, (len(request.tokens) - 1) // size):
            key = name, request.keys.at((index + 1) * size)
            if (block := request.tables[name][index] if index in inherited else self._blocks[name].find(key)) is None:
                break
            found.append(block)
        return found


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
