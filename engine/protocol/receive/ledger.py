"""The receiver's account of one route: how often each row was written, and the digests on both sides.

Digests add up, so chunks may be cut anywhere and arrive in any order. A *cell* is the run of rows that
shares a digest, and so the least that can fail or be repaired.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import numpy.typing as npt

from kvferry.engine.index import Arrived
from kvferry.engine.layout.plan import Route
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.verdict import Evidence, Reason
from kvferry.kernels.table import MAX_DIGESTS, Digests, Rows, fold

_MAX_CELLS = 256
_ONCE = np.int32(1).tobytes()


def cell_tokens(spec: CacheSpec) -> int:
    """The smallest cell. Longer prompts double it, to keep the ledger small."""
    return math.lcm(16, spec.step_tokens)


class Ledger:
    def __init__(self, spec: CacheSpec, route: Route, rows: range, block_rows: int | None = None) -> None:
        """With `block_rows`, it also keeps what each head had in each block, in cells that add up to both."""
        self._spec = spec
        self.route = route
        self.rows = rows
        self.cell = cell_tokens(spec) // route.group.row_tokens
        while len(rows) > self.cell * _MAX_CELLS:
            self.cell *= 2
        shape = Rows(rows.start, rows.stop, self.cell).cells, len(route.lanes)
        self._writes = np.zeros(len(rows), dtype=np.int32)
        self._expected = np.zeros(shape, dtype=np.uint64)
        self._seen = np.zeros(shape, dtype=np.uint64)
        self._lanes = [0, *accumulate(lane.heads for lane in route.lanes)]
        self._kept_cell = math.gcd(self.cell, block_rows or 0)
        kept_shape = Rows(rows.start, rows.stop, self._kept_cell).cells, self._lanes[-1]
        self._kept = None if block_rows is None else np.zeros(kept_shape, dtype=np.uint64)

    @property
    def most_bytes(self) -> int:
        """The largest chunk for which one kernel call can make the digests to keep."""
        if self._kept is None or self._kept.size <= MAX_DIGESTS:
            return 1 << 62
        return max(1, MAX_DIGESTS // self._lanes[-1] - 1) * self._kept_cell * self.route.row_bytes

    def job_rows(self, start: int, stop: int) -> tuple[Rows, bool]:
        """How a copy of these rows must digest them: in which cells, and whether by head."""
        if (rows := Rows(start, stop, self._kept_cell)).cells * self._lanes[-1] > MAX_DIGESTS:
            self._kept = None  # its blocks will be digested later, as computed ones are
        return (Rows(start, stop, self.cell), False) if self._kept is None else (rows, True)

    def record(self, rows: Rows, expected: Digests, seen: Digests) -> bool:
        """Enter one write, and say whether its digests matched."""
        cells, seen = self._cells(rows.start, rows.stop), self._keep(rows, seen)
        self._writes[rows.start - self.rows.start : rows.stop - self.rows.start] += 1
        self._expected[cells] += expected
        self._seen[cells] += seen
        return expected.tobytes() == seen.tobytes()

    def _keep(self, rows: Rows, seen: Digests) -> Digests:
        """Returns a job's digests by this ledger's cells and lanes."""
        if self._kept is not None:
            self._kept[self._cells(rows.start, rows.stop, self._kept_cell)] += seen
        if seen.shape[1] > len(self.route.lanes):
            seen = np.add.reduceat(seen, self._lanes[:-1], axis=1)
        return fold(seen, rows, self.cell)

    def arrived(self) -> list[Arrived]:
        kept = Rows(self.rows.start, self.rows.stop, self._kept_cell)
        return [] if self._kept is None else [Arrived(self.route, kept, self._kept)]

    def cut(self, stop: int) -> None:
        """Forget the rows from this one on, which begins a cell."""
        self.rows = range(self.rows.start, stop)
        cells = self._cells(self.rows.start, stop)
        self._writes, self._expected, self._seen = (
            self._writes[: len(self.rows)],
            self._expected[cells],
            self._seen[cells],
        )
        if self._kept is not None:
            self._kept = self._kept[self._cells(self.rows.start, stop, self._kept_cell)]

    def doubt(self, rows: Rows | range) -> None:
        """Fail rows that a copy may have spoilt, even if another write to them has passed or will."""
        self._writes[rows.start - self.rows.start : rows.stop - self.rows.start] += 2

    def forget_seen(self) -> None:
        """Before an audit, which finds out afresh what the pages hold."""
        self._seen[:] = 0
        if self._kept is not None:
            self._kept[:] = 0

    def record_audit(self, rows: Rows, seen: Digests) -> None:
        self._seen[self._cells(rows.start, rows.stop)] += self._keep(rows, seen)

    def reopen(self, rows: range) -> None:
        """Strike whole cells from the account, so that they must be written again."""
        cells = self._cells(rows.start, rows.stop)
        self._writes[rows.start - self.rows.start : rows.stop - self.rows.start] = 0
        self._expected[cells] = self._seen[cells] = 0
        if self._kept is not None:
            self._kept[self._cells(rows.start, rows.stop, self._kept_cell)] = 0

    def covered(self) -> bool:
        return self._writes.tobytes() == _ONCE * len(self.rows)

    def clean(self) -> bool:
        """Whether every row was written exactly once, with the bytes that the sender attested."""
        return self.covered() and self._expected.tobytes() == self._seen.tobytes()

    def failed(self) -> list[range]:
        """The runs of cells that are not clean."""
        bad = self._miscounted() | (self._expected != self._seen).any(axis=1)
        edges = np.flatnonzero(np.diff(bad, prepend=False, append=False)).tolist()
        return [self._rows(first, stop) for first, stop in zip(edges[::2], edges[1::2], strict=True)]

    def evidence(self, rank: int, tokens: int) -> Iterator[Evidence]:
        """The first fault of each failed run."""
        for rows in self.failed():
            cell = self._cells(rows.start, rows.stop).start
            writes = self._writes[rows.start - self.rows.start : rows.stop - self.rows.start]
            if (writes[: len(self._rows(cell, cell + 1))] != 1).any():
                lane, what = 0, Reason.COVERAGE
                expected: int | str = len(rows) * self.route.row_bytes
                seen: int | str = int(writes.sum()) * self.route.row_bytes
            else:
                lane, what = int((self._expected[cell] != self._seen[cell]).argmax()), Reason.CONTENT
                expected, seen = f"{int(self._expected[cell, lane]):016x}", f"{int(self._seen[cell, lane]):016x}"
            where = self.route.group.rules.tokens_of(rows, tokens)
            name = self._spec.buffers[self.route.lanes[lane].buffer].name
            yield Evidence(rank, what.value, expected, seen, name, (where.start, where.stop))

    def _miscounted(self) -> npt.NDArray[np.bool_]:
        bad = np.zeros(len(self._seen), dtype=np.bool_)
        bad[(np.flatnonzero(self._writes != 1) + self.rows.start % self.cell) // self.cell] = True
        return bad

    def _cells(self, start: int, stop: int, cell: int = 0) -> slice:
        first = self.rows.start // (cell := cell or self.cell)
        return slice(start // cell - first, (stop - 1) // cell + 1 - first)

    def _rows(self, first_cell: int, stop_cell: int) -> range:
        origin = self.rows.start - self.rows.start % self.cell
        start, stop = origin + first_cell * self.cell, origin + stop_cell * self.cell
        return range(max(start, self.rows.start), min(stop, self.rows.stop))
