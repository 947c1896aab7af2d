"""The scheduler's block tables in the terms of one rank's pool."""

from __future__ import annotations

from collections.abc import Sequence

from kvferry.engine.extent import HOLE, Extent
from kvferry.engine.hosts.vllm.commands import NULL_BLOCK, RequestBlocks
from kvferry.engine.hosts.vllm.layout.layers import group_index
from kvferry.engine.layout.pool import KVPool


class Extents:
    """`block_tokens` has the scheduler's block size for each group."""

    def __init__(self, pool: KVPool, block_tokens: Sequence[int]) -> None:
        self._pool, self._block_tokens = pool, block_tokens

    def of(self, extent: RequestBlocks) -> Extent:
        tokens, blocks, salt, valid_tokens, whole_blocks = extent
        tables = self.tables(blocks or [[] for _ in self._block_tokens], len(tokens))
        return Extent(tokens, tables, salt=salt, valid_tokens=valid_tokens, whole_blocks=whole_blocks)

    def tables(self, blocks: Sequence[list[int]], tokens: int) -> dict[str, list[int]]:
        """vLLM keeps the state after these tokens in the block where the last of them would be."""
        tables = self.split(blocks)
        for group in self._pool.held_groups:
            if group.rules.one_position:
                tables[group.name] = tables[group.name][(tokens - 1) // self._block_tokens[group_index(group)] :][:1]
        return tables

    def split(self, blocks: Sequence[list[int]]) -> dict[str, list[int]]:
        """A back end may split each of the scheduler's blocks into several of its own."""
        tables = {}
        for group in self._pool.held_groups:
            parts = self._pool.block_parts[group.name]
            tables[group.name] = [
                HOLE if block == NULL_BLOCK else block * parts + part
                for block in blocks[group_index(group)]
                for part in range(parts)
            ]
        return tables
