"""The memory store's reading side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from kvferry.engine.copy.memory import Bytes, Mapped
from kvferry.engine.extent import Prompt
from kvferry.engine.layout.plan import Route
from kvferry.engine.sources.entries.catalog import BrokenIndex, Catalog, Chain, Share
from kvferry.engine.sources.entries.layout import Layout, seal
from kvferry.engine.sources.entries.reading import ReadPlanner, ShareRead
from kvferry.engine.sources.entries.records import RecordPrefix, aligned, records
from kvferry.engine.sources.entries.scheme import Scheme
from kvferry.engine.sources.interface import InPlace
from kvferry.engine.sources.memory.index import MemoryIndex
from kvferry.kernels.table import ALIGN_BYTES, Digests, Rows


class MemorySource:
    def __init__(self, index: MemoryIndex, scheme: Scheme) -> None:
        self._index, self._scheme = index, scheme
        self._catalog = Catalog(scheme)
        self._planner = ReadPlanner(scheme)
        self._mapped = lru_cache(256)(partial(index.region.mapped, scheme.spec))

    def catalog(self) -> Catalog:
        """An entry counts once it has the heads of this process's engines. Other processes hold the rest."""
        if self._catalog.heads != (heads := self._index.heads(self._scheme.spec.fingerprint)):
            self._catalog = Catalog(self._scheme, heads)
        return self._catalog

    def find(self, prompt: Prompt, limit: int, usable: Callable[[int], bool]) -> MemoryPrefix:
        scheme, catalog = self._scheme, self.catalog()
        # A pipeline stage can't see the windows or state of another, which has them at least where a save ended.
        blind = any(not family.group.rules.grows and not family.mask & catalog.heads for family in scheme.families)
        ends = range(scheme.entry_tokens, limit + 1, scheme.entry_tokens) if blind else ()
        keys = dict(zip(ends, scheme.keys(prompt, ends), strict=True))

        def fits(tokens: int) -> bool:
            ended = not blind or self._index.ended(keys.get(tokens) or next(scheme.keys(prompt, [tokens])))
            return ended and usable(tokens)

        try:
            chain = catalog.longest(self._index, prompt, limit, fits)
        except BrokenIndex:
            chain = Chain(scheme)
        return MemoryPrefix(self._index, self._mapped, self._planner, chain)


class MemoryPrefix(RecordPrefix):
    def __init__(
        self, index: MemoryIndex, mapped: Callable[[Layout], Mapped], planner: ReadPlanner, chain: Chain
    ) -> None:
        super().__init__(planner, chain)
        self._index, self._mapped = index, mapped

    def mark_used(self) -> None:
        self._index.use(self._chain.keys[end] for end in self._chain.path)

    def _fetch(self, spans: Sequence[tuple[Share, int, int]]) -> list[Bytes]:
        offsets, memory = self._index.offsets(share for share, _, _ in spans), self._index.region.bytes
        return [memory[at + start : at + stop] for at, (_, start, stop) in zip(offsets, spans, strict=True)]

    def _discard(self, shares: Sequence[Share]) -> int:
        return self._index.discard(shares)

    def _read(self, reads: list[ShareRead], route: Route, rows: Rows, target: Bytes) -> Digests | InPlace:
        """Whole records of one layout need no staging. That is the usual case, as a rank loads what it saved."""
        plan, layout = reads[0].plan, reads[0].share.layout
        run, region = layout.digest_rows, self._index.region
        odd = (r.share.layout is not layout or r.wanted.start % run or r.wanted.stop % run for r in reads)
        if not region.reachable or any(odd):
            return super()._read(reads, route, rows, target)
        offsets = self._index.offsets(read.share for read in reads)
        found = [
            (at, r.share, each) for at, r in zip(offsets, reads, strict=True) for each in records(r.share, r.wanted)
        ]
        starts = np.array([at + record.start for at, _, record in found], np.int64)
        stored = region.bytes[: len(region.bytes) // 8 * 8].view("<u8")[starts[:, None] // 8 + plan.heads]
        stored -= np.array([seal(share.key) for _, share, _ in found])[:, None]
        cells = np.array([record.rows.start // rows.cell - rows.start // rows.cell for _, _, record in found])
        digests = np.zeros(rows.cells * len(route.lanes), np.uint64)
        np.add.at(digests, (cells[:, None] * len(route.lanes) + plan.lanes).ravel(), stored.ravel())
        blocks = (starts + aligned(8 * layout.head_offsets[-1])) // ALIGN_BYTES
        return InPlace(self._mapped(layout), blocks, digests.reshape(rows.cells, -1))
