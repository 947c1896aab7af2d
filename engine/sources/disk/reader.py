"""Reads rows from an entry's files into one packed chunk, whichever sharding wrote them."""

from __future__ import annotations

import numpy as np

from kvferry.engine.copy.memory import Bytes
from kvferry.engine.layout.plan import Route
from kvferry.engine.sources.disk.file_read import FileRead
from kvferry.engine.sources.disk.format import file_of
from kvferry.engine.sources.entries.catalog import Chain
from kvferry.engine.sources.entries.reading import ReadPlanner
from kvferry.engine.sources.entries.scheme import Scheme
from kvferry.kernels.table import Digests, Rows


class ChunkReader:
    """Any number of threads may share one."""

    def __init__(self, scheme: Scheme, entries: str) -> None:
        self._entries = entries
        self._planner = ReadPlanner(scheme)

    def read(self, chain: Chain, route: Route, rows: Rows, target: Bytes) -> Digests:
        """Fill `target` as [lane][row][head][item], and return the stored digests as [cells, lanes].

        `rows` ends where a digest does. Raises Unreadable. The bytes are not checked: the receiver does that.
        """
        chunk, parts = range(rows.start, rows.stop), self._planner.reads(chain, route, rows)
        aside = np.empty(max(plan.aside_row_bytes * len(wanted) for _, plan, wanted in parts), np.uint8)
        # A read flushes the CPU's caches, after which Python runs at half speed. So the reads come all together.
        reads = [FileRead(file_of(chain, share), plan, wanted, chunk, target, aside) for share, plan, wanted in parts]
        for read in reads:
            read.read(self._entries)
        digests = np.zeros((rows.cells, len(route.lanes)), np.uint64)
        for read in reads:
            cell = read.wanted.start // rows.cell - rows.start // rows.cell
            np.add.at(digests[cell], read.plan.lanes, read.digests())
        return digests
