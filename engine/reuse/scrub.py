"""Takes damaged blocks out of a prefix cache, with all that may have been computed from them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from kvferry.engine.index import BlockIndex
from kvferry.engine.layout.pool import Epoch
from kvferry.engine.reuse.allocator import Allocator
from kvferry.engine.reuse.reservation import CachedRequest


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
        places = {(block.group, block.id) for block in dropped}
        for request in self._requests if dropped else ():
            held = [
                *request.checkpoint.slots.items(),
                *((name, b) for name, ids in request.tables.items() for b in ids),
            ]
            if not places.isdisjoint(held):  # whatever it computes rests on them
                request.epoch = Epoch(over=True)
        for block in dropped:
            self._blocks[block.group].drop(block.id)
        return Scrubbed(checked, len(dropped))
