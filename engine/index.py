"""Which blocks of a pool hold which prefix, and the digests that each has had since it was cached.

The cache's thread changes the index while the engine's reads it. A reader keeps the `CachedBlock` that it found, so
whatever becomes of the pages, it compares them with the digests of the prefix that it asked for.
"""

from __future__ import annotations

import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, Protocol

import numpy as np

from kvferry.engine.layout.plan import Route
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.verdict import Reason
from kvferry.kernels.table import Digests, Int64s, Rows, fold

log = logging.getLogger("kvferry")

KEY_BYTES = 32
TAG_BYTES = 16
"""A key's first half is its *tag*. That is enough to ask who has a prefix, and only the whole key gets its KV."""


@dataclass(eq=False, slots=True)
class CachedBlock:
    group: str
    id: int
    index: int
    """Its place in a block table."""
    tokens: int
    """Where its prefix ends."""
    key: bytes
    parent: bytes
    """The key of the prefix before it."""
    digests: bytes | None = None
    """A word for each head that this rank holds, once they are recorded."""
    has_last_token: bool = False
    """It ends with its prompt's last token, which a model may compute again in place."""
    gone: bool = False
    damaged: bool = False
    on_damage: Callable[[CachedBlock], None] | None = None

    @property
    def number(self) -> int:
        """Names its prefix among the ranks of a group."""
        return int.from_bytes(self.key[:8], signed=True)


class Arrived(NamedTuple):
    """What a receive found in the pages that it wrote: a digest for each head of each cell."""

    route: Route
    rows: Rows
    digests: Digests


class Watcher(Protocol):
    """Is called on the thread that changes the index."""

    def added(self, blocks: Sequence[CachedBlock]) -> None: ...

    def removed(self, block: CachedBlock) -> None: ...


class BlockIndex:
    def __init__(self, pool: KVPool) -> None:
        self.pool = pool
        self.epoch = pool.epoch
        self.watcher: Watcher | None = None
        paged = (group for group in pool.spec.groups if not group.rules.one_position)
        self.block_tokens = {group.name: pool.block_rows[group.name] * group.row_tokens for group in paged}
        self.grain = math.gcd(*self.block_tokens.values()) or 1
        """Every block ends at a multiple of this."""
        self.step = math.lcm(*self.block_tokens.values())
        """Every group has a block's edge at each multiple of this."""
        self.damaged: deque[CachedBlock] = deque(maxlen=1024)
        """The blocks that were last found damaged."""
        self._note_damage = self.damaged.append
        self.columns = lru_cache(1024)(partial(_columns, pool.spec, pool.shard))
        self._by_tag: dict[tuple[str, bytes], CachedBlock] = {}
        self._by_id: dict[tuple[str, int], CachedBlock] = {}

    def find(self, group: str, key: bytes) -> CachedBlock | None:
        """By a key, or by its tag."""
        block = self._by_tag.get((group, key[:TAG_BYTES]))
        return None if block is None or self.epoch.over or not block.key.startswith(key) else block

    def at(self, group: str, block_id: int) -> CachedBlock | None:
        return self._by_id.get((group, block_id))

    def blocks(self) -> list[CachedBlock]:
        return [] if self.epoch.over else list(self._by_id.values())

    def add(self, blocks: Sequence[CachedBlock]) -> None:
        """Each takes the place of any that has its id or its key."""
        for block in blocks:
            tag = block.group, block.key[:TAG_BYTES]
            self.remove(block.group, block.id)
            if (twin := self._by_tag.get(tag)) is not None:
                self.remove(twin.group, twin.id)
            self._by_tag[tag] = self._by_id[block.group, block.id] = block
            block.on_damage = self._note_damage
        if blocks and (watcher := self.watcher) is not None:
            watcher.added(blocks)

    def remove(self, group: str, block_id: int) -> None:
        """Before anything is written to the block."""
        if (block := self._by_id.pop((group, block_id), None)) is not None:
            block.gone = True
            del self._by_tag[group, block.key[:TAG_BYTES]]
            if (watcher := self.watcher) is not None:
                watcher.removed(block)

    def clear(self) -> None:
        """Forget every block, and go on in the pool's present epoch."""
        for group, block_id in list(self._by_id):
            self.remove(group, block_id)
        self.epoch = self.pool.epoch

    def with_followers(self, numbers: Collection[int]) -> list[CachedBlock]:
        """The blocks of these prefixes, and of all that continue them, in every group."""
        found, keys, end = [], set[bytes](), attrgetter("tokens")
        for _, level in groupby(sorted(self.blocks() if numbers else (), key=end), end):
            blocks = list(level)
            keys.update(block.key for block in blocks if block.number in numbers or block.parent in keys)
            found += [block for block in blocks if block.key in keys]
        return found

    def whole_blocks(self, arrived: Iterable[Arrived], tokens: int) -> dict[tuple[str, int], bytes]:
        """By group and index, the digests of the blocks that a receive has filled within the first `tokens`."""
        by_group, found = defaultdict(list), dict[tuple[str, int], bytes]()
        for part in arrived:
            by_group[part.route.group.name].append(part)
        for name, parts in by_group.items():
            size, heads = self.pool.block_rows[name], self.heads[name]
            first, stop = min(part.rows.start for part in parts) // size, max(part.rows.stop for part in parts)
            sums = np.zeros((-(-stop // size) - first, heads), np.uint64)
            written = np.zeros(len(sums) * size, np.int64)
            for route, rows, digests in parts:
                at, columns, digests = rows.start // size - first, self.columns(route), fold(digests, rows, size)
                in_order = len(columns) == heads and (np.diff(columns) == 1).all()  # as a slice, it is far quicker
                sums[at : at + len(digests), slice(None) if in_order else columns] += digests
                written[rows.start - first * size : rows.stop - first * size] += len(columns)
            end = tokens // self.block_tokens[name] if name in self.block_tokens else 1
            whole = np.flatnonzero((written.reshape(-1, size) == heads).all(axis=1)).tolist()
            found |= {(name, first + n): sums[n].tobytes() for n in whole if first + n < end}
        return found

    @cached_property
    def heads(self) -> Mapping[str, int]:
        """How many of each group's heads this rank holds, over all its buffers."""
        heads: Counter[str] = Counter()
        for buffer in self.pool.spec.buffers:
            heads[buffer.group] += len(self.pool.shard.heads(buffer))
        return heads


def _columns(spec: CacheSpec, shard: Shard, route: Route) -> Int64s:
    """Where each head of a route has its word in a block's digests."""
    zeros, count = {}, 0
    for number, buffer in enumerate(spec.buffers):
        if buffer.group == route.group.name:
            held = shard.heads(buffer)
            zeros[number], count = count - held.start, count + len(held)
    return np.array([zeros[lane.buffer] + lane.head + n for lane in route.lanes for n in range(lane.heads)])


class Recorded:
    """The cached blocks among those that one transfer reads, by group and index. What it reads must equal them."""

    def __init__(self, index: BlockIndex, blocks: Mapping[tuple[str, int], CachedBlock]) -> None:
        self.index, self._blocks = index, blocks

    def blocks(self) -> list[CachedBlock]:
        return list(self._blocks.values())

    def cell(self, route: Route, cell: int) -> int:
        """The largest cell that adds up both to cells of this size and to blocks."""
        return math.gcd(cell, self.index.pool.block_rows[route.group.name])

    def margins(self, route: Route, start: int, stop: int) -> Iterator[Rows]:
        """The rest of the blocks that these rows begin and end in. Only a whole block can be compared."""
        name = route.group.name
        size = self.index.pool.block_rows[name]
        for rows in Rows(start - start % size, start, size), Rows(stop, stop + -stop % size, size):
            if rows.cells and (name, rows.start // size) in self._blocks:
                yield rows

    def differing(self, route: Route, rows: Rows, digests: Digests) -> list[CachedBlock]:
        """`digests` has the cells of these rows, and then one for each of their margins."""
        name = route.group.name
        size = self.index.pool.block_rows[name]
        first, sums = rows.start // size, fold(digests[: rows.cells], rows, size).copy()
        for margin, digest in zip(self.margins(route, rows.start, rows.stop), digests[rows.cells :], strict=True):
            sums[margin.start // size - first] += digest
        found = (self._blocks.get((name, first + n)) for n in range(len(sums)))
        if not (blocks := [block for block in found if block is not None and block.digests is not None]):
            return []
        words = np.frombuffer(b"".join(block.digests or b"" for block in blocks), np.uint64).reshape(len(blocks), -1)
        lanes = np.cumsum([0, *(lane.heads for lane in route.lanes[:-1])])
        recorded = np.add.reduceat(words.take(self.index.columns(route), axis=1), lanes, axis=1)
        differs = (recorded != sums[[block.index - first for block in blocks]]).any(axis=1)
        return [blocks[n] for n in np.flatnonzero(differs)]


def blame(differing: Sequence[CachedBlock], counters: Counter[str]) -> tuple[Reason, str]:
    """Count blocks that have failed their digests, and say why they can't be sent. Marks those that are damaged."""
    damaged = [block for block in differing if block.damaged or not block.gone]
    counters["blocks_evicted_in_read"] += len(differing) - len(damaged)
    if not damaged:
        return Reason.MISS, f"the block that ends at token {differing[0].tokens} was evicted during the read"
    detail = f"cached block {damaged[0].id}, which ends at token {damaged[0].tokens}, no longer equals its digests"
    if new := [block for block in damaged if not block.damaged]:
        log.warning("%s", detail)
    for block in new:
        block.damaged = True
        if block.on_damage is not None:
            block.on_damage(block)
    counters["blocks_damaged"] += len(new)
    return Reason.CONTENT, detail
