"""What a host with its own block manager shares with its engine's peers."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence

from kvferry.engine.extent import HOLE, Blocks, Extent, Snapshot, blocks_of, owner_of
from kvferry.engine.index import Arrived, BlockIndex, CachedBlock, Recorded
from kvferry.engine.layout.checks import int_list
from kvferry.engine.layout.pool import KVPool


class Recording:
    """The digests that one `SharedBlocks.add` waits for."""

    def __init__(self, index: BlockIndex, lock: threading.Lock, blocks: list[CachedBlock]) -> None:
        self._index, self._lock, self._blocks, self._epoch = index, lock, blocks, index.epoch

    def done(self) -> bool:
        """Whether a block that is overwritten from now on would only fail its digests. It is cheap enough to poll.

        While no engine is open, it stops sharing the blocks that have no digests.
        """
        with self._lock:
            while self._blocks and not self._epoch.over:
                block = self._blocks[-1]
                if block.digests is None and not (block.gone or block.damaged):
                    if self._index.watcher is not None:
                        return False
                    self._index.remove(block.group, block.id)
                self._blocks.pop()
            return True


class SharedBlocks:
    """Pass it as an engine's `share`, and tell it which blocks hold which prefix. Any thread may call it.

    It pins nothing, and the engine keeps the digests. Every rank has its own.
    """

    def __init__(self, pool: KVPool) -> None:
        if not isinstance(pool, KVPool):
            raise TypeError(f"shared blocks need a KVPool, not {type(pool).__name__}")
        self.pool = pool
        self._index = BlockIndex(pool)
        self._lock = threading.Lock()

    def add(self, extent: Extent) -> Recording:
        """Share the full blocks of an extent's valid prefix. Until the result is done, remove any that is to change.

        List a window's block only if all its rows are valid, and state only if it is that of the prefix's end.
        """
        owner = owner_of(extent)
        self.pool.claim()
        snapshot = owner.snapshot(self.pool)
        if snapshot.tracked:
            raise ValueError("this extent is from a PrefixCache; pass that cache itself as `share`")
        blocks = list(self._listed(snapshot, owner.savable()))
        self._add(snapshot, blocks)
        return Recording(self._index, self._lock, list(filter(None, map(self._known, blocks))))

    def remove(self, blocks: Blocks) -> None:
        """Call it before these blocks are written. Ids that come without a group's name count in every group."""
        groups = (
            blocks if isinstance(blocks, Mapping) else dict.fromkeys(self.pool.block_rows, int_list("blocks", blocks))
        )
        if unknown := groups.keys() - self.pool.block_rows.keys():
            raise ValueError(f"the spec has groups {list(self.pool.block_rows)}, but not {list(unknown)}")
        listed = {name: int_list("blocks", ids) for name, ids in groups.items()}
        with self._lock:
            for name, ids in listed.items():
                for block in ids:
                    self._index.remove(name, block)

    def clear(self) -> None:
        """Share nothing that was added before, and cancel the pool's pending transfers."""
        self.pool.new_epoch()

    def _add(self, snapshot: Snapshot, blocks: Sequence[CachedBlock]) -> None:
        with self._lock:
            if self._index.epoch.over:
                self._index.clear()
            if snapshot.epoch is self._index.epoch:
                self._index.add([block for block in blocks if block.digests or self._known(block) is None])

    def _known(self, block: CachedBlock) -> CachedBlock | None:
        known = self._index.find(block.group, block.key)
        return known if known is not None and known.id == block.id else None

    def _listed(self, snapshot: Snapshot, tokens: int) -> Iterator[CachedBlock]:
        grain, prompt = self._index.grain, snapshot.prompt
        keys = list(prompt.keys(range(0, tokens + 1, grain)))
        for name, table in snapshot.tables.items():
            if (size := self._index.block_tokens.get(name)) is not None:
                first = -(-snapshot.held_from.get(name, 0) // self.pool.block_rows[name])
                ends = {index: (index + 1) * size for index in range(first, min(len(table), tokens // size))}
            else:
                size, ends = grain, {0: tokens} if tokens and len(table) and not tokens % self._index.step else {}
            for index, end in ends.items():
                if not HOLE <= (block := int(table[index])) < self.pool.block_counts[name]:
                    raise ValueError(f"block id {block} is out of range in group {name!r}")
                if block != HOLE:
                    yield CachedBlock(name, block, index, end, keys[end // grain], keys[(end - size) // grain])


class HostBlocks:
    """The engine's side of a `SharedBlocks`."""

    def __init__(self, shared: SharedBlocks) -> None:
        self._shared = shared
        self.index = shared._index  # noqa: SLF001

    def recorded(self, snapshot: Snapshot, tokens: int) -> Recorded | None:
        """State is left out: a host may have gone on with it, and sends a copy."""
        known = filter(None, map(self._shared._known, self._shared._listed(snapshot, tokens)))  # noqa: SLF001
        blocks = {
            (each.group, each.index): each for each in known if each.digests and each.group in self.index.block_tokens
        }
        return Recorded(self.index, blocks) if blocks else None

    def writing(self, snapshot: Snapshot) -> None:
        """A receive is about to start."""
        for name, table in snapshot.tables.items():
            rows = snapshot.lacking(snapshot.spec.group(name), len(snapshot.prompt))
            self._shared.remove({name: blocks_of(table, rows, self.index.pool.block_rows[name]).tolist()})

    def arrived(self, snapshot: Snapshot, parts: Sequence[Arrived], tokens: int) -> None:
        """Share what a receive has verified, except what the model goes on to write: state, and the last token."""
        digests = self.index.whole_blocks(parts, tokens := min(tokens, len(snapshot.prompt) - 1))
        blocks = list(self._shared._listed(snapshot, tokens)) if digests else []  # noqa: SLF001
        for block in blocks:
            block.digests = digests.get((block.group, block.index)) if block.group in self.index.block_tokens else None
        self._shared._add(snapshot, [block for block in blocks if block.digests])  # noqa: SLF001
