"""Shortens a model step until the pool has window blocks for it."""

from __future__ import annotations

from kvferry.engine.extent import Extent
from kvferry.engine.reuse.allocator import PoolExhausted
from kvferry.engine.reuse.cache import PrefixCache


def prepare_step_that_fits(cache: PrefixCache, extent: Extent, start: int, end: int) -> int:
    """The end of a step for which there are window blocks. A short one reuses those that the last has left.

    Raises PoolExhausted if not even one token has room.
    """
    while True:
        try:
            cache.prepare_step(extent, end)
        except PoolExhausted:
            if end == start + 1:
                raise
            end = (start + end) // 2
        else:
            return end
