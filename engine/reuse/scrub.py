"""Takes damaged blocks out of a prefix cache, with all that may have been computed from them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from kvferry.engine.index import BlockIndex
from kvferry.engine.layout.pool import Epoch
from kvferry.engine.reuse.allocator import Allocator
from kvferry.engine.reuse.reservation import CachedRequest


class PrefixDamaged(RuntimeError):
    """A receive found a block of its cached prefix damaged. The block is dropped, and the extent is released."""


class Scrubbed(NamedTuple):
    """What a scrub found, over all groups. `dropped_blocks` counts the bad blocks and those that followed them."""

    checked_blocks: int
    dropped_blocks: int


class Scrubber:
    """`requests` is the cache's own set of those that hold blocks."""

    def __init__(self, index: BlockIndex, blocks: Mapping[str, Allocator], requests: Collection[CachedRequest]) -> None:
        self._index, self._blocks, self._requests = index, blocks, requests

    def drop(self, numbers: Collection[int]) -> Scrubbed:
        """Forget these prefixes, and all that continue them."""
        checked, dropped = len(self._index.blocks()), self._index.with_followers(numbers)
        places, keys = {(block.group, block.id) for block in dropped}, {block.key for block in dropped}
        for request in self._requests if dropped else ():
            held = [
                *request.checkpoint.slots.items(),
                *((name, b) for name, ids in request.tables.items() for b in ids),
            ]
            if not (places.isdisjoint(held) and keys.isdisjoint(self._may_have_copied(request))):
                request.epoch = Epoch(over=True)  # whatever it computes rests on them
        for block in dropped:
            self._blocks[block.group].drop(block.id)
        return Scrubbed(checked, len(dropped))

    def drop_from(self, request: CachedRequest, end: int) -> None:
        """Drop a request's cached blocks from the one that ends at token `end`, and leave it no valid token."""
        cached = filter(None, (self._index.at(name, block) for name, block in request.held_blocks()))
        self.drop({block.number for block in cached if block.tokens >= end})
        request.valid, request.epoch = 0, Epoch(over=True)

    def _may_have_copied(self, request: CachedRequest) -> Iterator[bytes]:
        """The keys of such blocks. Ranks need not have copied the same ones, and must all give the same answer."""
        if request.copy_in is not None and not self._index.pool.spec.resume.grows:
            for size in set(self._index.block_tokens.values()):
                yield from map(request.keys.at, range(size, len(request.tokens), size))
