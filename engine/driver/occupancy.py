"""Which blocks this engine's transfers are reading and writing, to refuse a caller's mistake before any copy."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from kvferry.engine.extent import HOLE, Snapshot, blocks_of, holds_rows
from kvferry.engine.layout.pool import KVPool
from kvferry.kernels.table import Int64s


class Use(NamedTuple):
    """One transfer's blocks, by block space. They are `incomplete` if a send lacks some that it will need."""

    blocks: dict[str, list[int]]
    writing: bool
    incomplete: bool


class Occupancy:
    def __init__(self, pool: KVPool) -> None:
        self._pool = pool
        self._written: dict[str, set[int]] = {space: set() for space in pool.block_spaces.values()}
        self._readers: dict[str, Counter[int]] = {space: Counter() for space in self._written}

    def check(self, snapshot: Snapshot, tokens: int, *, writing: bool, ready: int | None = None) -> Use:
        """The blocks that a transfer of the first `tokens` would use. Raises ValueError if it may not.

        A send that offers only `ready` tokens so far needs no blocks yet for the others.
        """
        pool = self._pool
        listed: dict[str, dict[str, set[int]]] = {}
        used: dict[str, list[int]] = {}
        incomplete = False
        for group in pool.held_groups:
            name, space = group.name, pool.block_spaces[group.name]
            table = snapshot.tables[name]
            rows = snapshot.lacking(group, tokens) if writing else group.rows(tokens, snapshot.save_from)
            if ready is None or ready == tokens:
                distinct = self._check_table(name, table, rows, tokens)
            else:
                distinct = self._check_table(name, table, group.rows(ready if group.rules.grows else 0), ready)
                incomplete |= not holds_rows(table, rows, pool.block_rows[name])
            touched = blocks_of(table, rows, pool.block_rows[name])
            if (parts := pool.block_parts[name]) > 1:
                distinct, touched = {block // parts for block in distinct}, touched // parts
            for other, theirs in listed.setdefault(space, {}).items():
                if (repeated := distinct & theirs) and frozenset((name, other)) in pool.overlapping_groups:
                    raise ValueError(f"block id {min(repeated)} is repeated in the extent")
            listed[space][name] = distinct
            used.setdefault(space, []).extend(touched[touched != HOLE].tolist())
        for space, blocks in used.items():
            for ids in listed[space].values() if writing else [blocks]:
                if clash := self._written[space].intersection(ids):
                    raise ValueError(f"another receive is writing block {min(clash)}")
            if writing and (clash := self._readers[space].keys() & blocks):
                raise ValueError(f"a send is still reading block {min(clash)}")
        return Use(used, writing, incomplete)

    def _check_table(self, name: str, table: Int64s, rows: range, tokens: int) -> set[int]:
        """The blocks of a group's table, which must hold these rows."""
        ids, count, block_rows = table.tolist(), self._pool.block_counts[name], self._pool.block_rows[name]
        if ids and not HOLE <= min(ids) <= max(ids) < count:
            bad = next(block for block in ids if not HOLE <= block < count)
            raise ValueError(f"block id {bad} is out of range: group {name!r} has blocks 0 to {count - 1}")
        if rows and len(ids) < (needed := -(-rows.stop // block_rows)):
            raise ValueError(f"{tokens} tokens need {needed} blocks in group {name!r}, but the extent has {len(ids)}")
        distinct = set(ids)
        if HOLE in distinct and HOLE in (touched := blocks_of(table, rows, block_rows).tolist()):
            position = rows.start // block_rows + touched.index(HOLE)
            raise ValueError(f"group {name!r} has a hole at block {position} of its table, which the transfer needs")
        distinct.discard(HOLE)
        if len(distinct) != len(ids) - ids.count(HOLE):
            repeated = next(block for block, times in Counter(ids).items() if times > 1 and block != HOLE)
            raise ValueError(f"block id {repeated} is repeated in the extent")
        return distinct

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
