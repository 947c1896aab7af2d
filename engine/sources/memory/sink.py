"""The memory store's writing side."""

from __future__ import annotations

import errno
from collections.abc import Sequence

from kvferry.engine.copy.memory import Bytes
from kvferry.engine.extent import Prompt, Snapshot
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.sources.entries.catalog import Chain, Share
from kvferry.engine.sources.entries.scheme import Scheme
from kvferry.engine.sources.entries.writing import SavePlanner
from kvferry.engine.sources.interface import Piece
from kvferry.engine.sources.memory.index import MemoryIndex
from kvferry.engine.sources.memory.source import MemorySource
from kvferry.kernels.table import Digests


class MemorySink:
    def __init__(self, index: MemoryIndex, scheme: Scheme, source: MemorySource, pool: KVPool) -> None:
        self._index, self._scheme, self._source = index, scheme, source
        self._planner = SavePlanner(scheme, pool, replicas=True)  # another rank's copy may be in another process
        self.largest_piece_bytes = scheme.largest_share_bytes

    def begin(self, snapshot: Snapshot, tokens: int) -> MemoryWriter:
        chain = self._source.catalog().exactly(self._index, snapshot.prompt, self._scheme.saved_tokens(tokens))
        return MemoryWriter(self._index, self._planner, chain, snapshot, tokens)

    def match(self, prompt: Prompt, limit: int) -> int:
        return self._source.find(prompt, limit, bool).tokens


class MemoryWriter:
    dropped = 0

    def __init__(self, index: MemoryIndex, planner: SavePlanner, chain: Chain, snapshot: Snapshot, tokens: int) -> None:
        self._index, self._chain, self.tokens = index, chain, chain.tokens
        self._use = index.use(chain.keys.values())
        self._shares: list[tuple[Share, bytes | None]] = []  # each with the key of the last entry before its own
        parent = last = None
        for share, lacking in planner.shares(chain, snapshot):
            if share.key != last:
                parent, last = last, share.key
            if lacking:
                self._shares.append((share, parent))
        self.pieces: Sequence[Piece] = [planner.piece(share, tokens) for share, _ in self._shares]

    def write(self, start: int, gathered: Sequence[tuple[Bytes, Digests]]) -> int:
        for count, (values, digests) in enumerate(gathered):
            share, parent = self._shares[start + count]
            if not self._index.add(self._chain, share, values, digests, parent, self._use):
                if count:
                    return count
                detail = f"there is no room for the whole prompt within max_bytes={self._index.max_bytes}"
                raise OSError(errno.EDQUOT, f"{detail}, or the store was cleared")
        return len(gathered)

    def finish(self) -> None:
        if self.tokens and self._chain.scheme.has_tails:
            self._index.end(self._chain, self._use)
        self._index.use(self._chain.keys.values())
