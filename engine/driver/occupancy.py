"""Which blocks this engine's transfers are reading and writing, to refuse a caller's mistake before any copy."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from kvferry.engine.extent import HOLE, Snapshot, blocks_of
from kvferry.engine.layout.pool import KVPool


class Use(NamedTuple):
    """One transfer's blocks, by block space."""

    blocks: dict[str, list[int]]
    writing: bool


class Occupancy:
    def __init__(self, pool: KVPool) -> None:
        self._pool = pool
        self._written: dict[str, set[int]] = {space: set() for space in pool.block_spaces.values()}
        self._readers: dict[str, Counter[int]] = {space: Counter() for space in self._written}

    def check(self, snapshot: Snapshot, tokens: int, *, writing: bool) -> Use:
        """The blocks that a transfer of the first `tokens` would use. Raises ValueError if it may not."""
        pool = self._pool
        listed: dict[str, list[int]] = {}
        used: dict[str, list[int]] = {}
        for group in pool.held_groups:
            name, space, block_rows = group.name, pool.block_spaces[group.name], pool.block_rows[group.name]
            table, rows = snapshot.tables[name], snapshot.lacking(group, tokens) if writing else group.rows(tokens)
            ids, count = table.tolist(), pool.block_counts[name]
            if ids and not HOLE <= min(ids) <= max(ids) < count:
                bad = next(block for block in ids if not HOLE <= block < count)
                raise ValueError(f"block id {bad} is out of range: group {name!r} has blocks 0 to {count - 1}")
            if len(ids) < (needed := -(-rows.stop // block_rows)):
                raise ValueError(
                    f"{tokens} tokens need {needed} blocks in group {name!r}, but the extent has {len(ids)}"
                )
            touched = blocks_of(table, rows, block_rows).tolist()
            if HOLE in touched:
                position = rows.start // block_rows + touched.index(HOLE)
                raise ValueError(
                    f"group {name!r} has a hole at block {position} of its table, which the transfer needs"
                )
            listed.setdefault(space, []).extend(ids)
            used.setdefault(space, []).extend(touched)
        for space, ids in listed.items():
            distinct = set(ids) - {HOLE}
            if len(distinct) != len(ids) - ids.count(HOLE):
                repeated = next(block for block, times in Counter(ids).items() if times > 1 and block != HOLE)
                raise ValueError(f"block id {repeated} is repeated in the extent")
            if clash := self._written[space].intersection(distinct if writing else used[space]):
                raise ValueError(f"another receive is writing block {min(clash)}")
            if writing and (clash := self._readers[space].keys() & used[space]):
                raise ValueError(f"a send is still reading block {min(clash)}")
        return Use(used, writing)

    def enter(self, use: Use) -> None:
        for space, ids in use.blocks.items():
            if use.writing:
                self._written[space].update(ids)
            else:
                self._readers[space].update(ids)

    def leave(self, use: Use) -> None:
        for space, ids in use.blocks.items():
            if use.writing:
                self._written[space].difference_update(ids)
            else:
                readers = self._readers[space]
                for block in ids:
                    if (left := readers.pop(block) - 1) > 0:
                        readers[block] = left
