"""All that the scheduler half asks of vLLM's `KVCacheManager`, and does to it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from kvferry.engine.hosts.vllm.commands import NULL_BLOCK
from kvferry.engine.hosts.vllm.layout.layers import group_index
from kvferry.engine.hosts.vllm.scheduling.requests import Tracked
from kvferry.engine.layout.spec import CacheSpec

Tables = Sequence[list[int]]


class Blocks:
    """`block_tokens` has the block size of each cache group."""

    def __init__(self, cache: Any, spec: CacheSpec, block_tokens: Sequence[int]) -> None:
        self._cache, self._block_tokens = cache, block_tokens
        self._groups = {group_index(group): group for group in spec.groups}
        self.windows = {index: group for index, group in self._groups.items() if group.rules.slides}
        self.states = [index for index, group in self._groups.items() if group.rules.one_position]
        self.step_tokens = math.lcm(*block_tokens)
        """The distance between positions at which a block of every group ends."""

    def floor(self, tokens: int) -> int:
        return max(0, tokens - tokens % self.step_tokens)

    def tables(self, tracked: Tracked) -> Tables:
        tables: Tables = self._cache.get_block_ids(tracked.id)
        return tables

    def growing(self, tables: Tables, tokens: int) -> Tables:
        """The blocks that hold these tokens for good, while their request goes on."""
        return [
            table[: -(-tokens // self._block_tokens[index])] if self._groups[index].rules.grows else []
            for index, table in enumerate(tables)
        ]

    def for_resuming(self, tables: Tables, tokens: int) -> Tables:
        """The tables with only those blocks that are needed to resume after these tokens."""
        needed = []
        for index, table in enumerate(tables):
            size, first = self._block_tokens[index], 0
            if index in self.windows or index in self.states:
                first = (self.windows[index].rows(tokens).start if index in self.windows else tokens - 1) // size
            needed.append([NULL_BLOCK] * first + table[first : -(-tokens // size)])
        return needed

    def hold(self, tables: Tables) -> None:
        """Keep vLLM from reusing these blocks, whatever becomes of their request."""
        self._cache.block_pool.touch(self._objects(tables))

    def release(self, tables: Tables) -> None:
        self._cache.block_pool.free_blocks(self._objects(tables)[::-1])  # so that a prefix's end is evicted first

    def evict_all(self) -> None:
        pool = self._cache.block_pool
        pool.evict_blocks({block.block_id for block in pool.blocks if block.block_hash is not None})

    def window_starts(self, tracked: Tracked, tables: Tables, tokens: int) -> dict[int, int] | None:
        """For each size of window, the first row that the tables hold. None if they can't resume after these tokens."""
        starts: dict[int, int] = {}
        for index, group in self.windows.items():
            size, rows = self._block_tokens[index], group.rows(tokens)
            table = tables[index][: -(-tokens // size)]
            freed = max((n for n, block in enumerate(table) if block == NULL_BLOCK), default=-1)
            start = (max(freed, tracked.partial_blocks.get(index, -1)) + 1) * size
            if rows and start > rows.start:
                return None
            starts[group.tokens] = max(start, starts.get(group.tokens, 0))
        return starts

    def plan_windows(self, tracked: Tracked, tokens: int, cached_tokens: int, held: Mapping[int, int] | None) -> bool:
        """Whether to load whole blocks. vLLM would cache the block in which a window starts, with all of its rows.

        `held` has the source's window starts, and is None if it has only the windows' own rows. If it lacks some of
        that block, only the windows are loaded, and vLLM is told that it has dealt with the block, so never caches it.
        """
        incomplete, whole = {}, held is not None
        for index, group in self.windows.items():
            start = group.rules.rows(tokens, cached_tokens).start
            block, rows_before = divmod(start, self._block_tokens[index])
            if rows_before:
                incomplete[index] = block
                whole &= held is not None and held.get(group.tokens, start) <= start - rows_before
        if not whole:
            tracked.partial_blocks = incomplete
            for index, block in incomplete.items():
                self._cache.coordinator.single_type_managers[index].num_cached_block[tracked.id] = block + 1
        return whole and bool(self.windows)

    def _objects(self, tables: Tables) -> list[Any]:
        blocks = self._cache.block_pool.blocks
        return [blocks[block] for table in tables for block in table if block != NULL_BLOCK]
