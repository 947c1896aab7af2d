"""Takes damaged blocks out of a prefix cache, with all that may have been computed from them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from kvferry.engine.extent import HOLE
from kvferry.engine.index import BlockIndex
from kvferry.engine.layout.pool import Epoch
from kvferry.engine.reuse.allocator import Allocator, PoolExhausted, require_blocks
from kvferry.engine.reuse.reservation import CachedRequest, Checkpoint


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

    def start_over(self, request: CachedRequest, end: int) -> None:
        """Drop a request's cached blocks from the one that ends at token `end`, and leave it no valid token.

        The model will write all its blocks, so it gets new ones for those that others can read. If there is no room,
        it is released, and PoolExhausted is raised.
        """
        epoch = request.epoch
        cached = filter(None, (self._index.at(name, block) for name, block in request.held_blocks()))
        self.drop({block.number for block in cached if block.tokens >= end})
        request.epoch = epoch  # nothing that it computes from now on rests on them
        for name, slot in request.checkpoint.slots.items():
            self._blocks[name].unpin(slot)
        request.valid, request.checkpoint, request.held_from = 0, Checkpoint(), {}
        request.inherited, request.digests = {}, {}
        holes = {name: self._leave_shared(request, name) for name in self._index.block_tokens}
        try:
            require_blocks(self._blocks, {name: len(each) for name, each in holes.items()}, (), request.held_blocks())
        except PoolExhausted:
            request.release()
            raise
        for name, indices in holes.items():
            for index in indices:
                request.tables[name].put(index, self._blocks[name].take())

    def _leave_shared(self, request: CachedRequest, name: str) -> list[int]:
        """Returns the places in a group's table that need a block. A trimmed window's holes wait for their steps."""
        table, blocks = request.tables[name], self._blocks[name]
        holes = [] if name in request.trimmed else [index for index, block in enumerate(table) if block == HOLE]
        for index in reversed(range(len(table))):  # a prefix is evicted from its end
            if (block := table[index]) != HOLE and not blocks.is_private(block):
                if request.sent_tokens:  # a send may still read it, and ranks must free alike
                    request.kept_blocks.append((name, block))
                else:
                    blocks.unpin(block)
                table.put(index, HOLE)
                holes.append(index)
        return sorted(holes)
