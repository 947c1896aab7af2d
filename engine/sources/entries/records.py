"""A share as plain bytes, which is how host memory and buckets hold it.

It has a *record* for each run of rows that share a digest, so that any run is one range of bytes. A record is a sealed
digest for each head, and then the rows as [tensor][row][head][item]. Both are padded with zeros to ALIGN_BYTES.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvferry.engine.copy.memory import Bytes
from kvferry.engine.layout.plan import Route
from kvferry.engine.sources.entries.catalog import Chain, Share
from kvferry.engine.sources.entries.layout import Layout, digest, seal
from kvferry.engine.sources.entries.reading import ReadPlanner, ShareRead
from kvferry.engine.sources.interface import Damage, InPlace, Unreadable
from kvferry.kernels.table import ALIGN_BYTES, Digests, Rows

_CHECK_BYTES = 16 << 20  # of the shares that are fetched together to be checked


class Record(NamedTuple):
    """Offsets count from the start of its share."""

    rows: range
    start: int
    rows_start: int
    stop: int


def aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % ALIGN_BYTES


def records(share: Share, wanted: range | None = None) -> list[Record]:
    """All of a share's records, or those that hold some rows."""
    layout, run, found, offset = share.layout, share.layout.digest_rows, [], 0
    wanted = wanted or share.rows
    for first in range(share.rows.start // run * run, wanted.stop, run):
        rows = range(max(first, share.rows.start), min(first + run, share.rows.stop))
        rows_start = offset + aligned(8 * layout.head_offsets[-1])
        record = Record(rows, offset, rows_start, rows_start + aligned(len(rows) * layout.row_offsets[-1]))
        offset = record.stop
        if rows.stop > wanted.start:
            found.append(record)
    return found


def size_of(share: Share) -> int:
    return records(share)[-1].stop


def pack(share: Share, values: Bytes, digests: Digests, target: Bytes) -> None:
    """Write a piece, as a save gathered it, to the start of `target`."""
    layout, own = share.layout, records(share)
    for record, sealed in zip(own, digests + seal(share.key), strict=True):
        data, count = target[record.start : record.stop], len(record.rows)
        front = record.rows_start - record.start
        data[:front] = data[front + count * layout.row_offsets[-1] :] = 0
        data[: sealed.nbytes].view("<u8")[:] = sealed
        if len(own) == 1:
            data[front : front + len(values)] = values
            continue
        first = record.rows.start - share.rows.start
        for number in range(len(layout.tensors)):
            rows = _tensor(layout, number, len(share.rows), values)[first : first + count]
            _tensor(layout, number, count, data[front:])[...] = rows


class UnreadableShare(Unreadable):
    def __init__(self, share: Share) -> None:
        self.share = share


class RecordPrefix(ABC):
    """A `StoredPrefix` whose shares are records."""

    def __init__(self, planner: ReadPlanner, chain: Chain) -> None:
        self._planner, self._chain = planner, chain
        self._unreadable: list[Share] = []
        self.tokens = chain.tokens

    @abstractmethod
    def _fetch(self, spans: Sequence[tuple[Share, int, int]]) -> list[Bytes]:
        """The bytes between two offsets of each share. Raises UnreadableShare."""

    @abstractmethod
    def _discard(self, shares: Sequence[Share]) -> int:
        """Remove what holds these shares, which were unreadable or failed their digests. Returns how much that was."""

    def digest_rows(self, route: Route) -> int:
        return self._chain.scheme.family_of[route.lanes[0].buffer].digest_rows

    def read(self, route: Route, rows: Rows, target: Bytes) -> Digests | InPlace:
        try:
            return self._read(self._planner.reads(self._chain, route, rows), route, rows, target)
        except UnreadableShare as error:
            self._unreadable.append(error.share)
            raise

    def drop_damaged(self, suspects: Iterable[range]) -> Damage:
        bad = list(self._unreadable)
        for batch in _batches(share for end in self._chain.ends(suspects) for share in self._chain.shares(end)):
            try:
                fetched = self._fetch([(share, 0, size_of(share)) for share in batch])
            except UnreadableShare as error:
                bad.append(error.share)
            else:
                bad += [share for share, data in zip(batch, fetched, strict=True) if not is_intact(share, data)]
        return Damage(min((share.position - 1 for share in bad), default=self.tokens), self._discard(bad))

    def _read(self, reads: list[ShareRead], route: Route, rows: Rows, target: Bytes) -> Digests | InPlace:
        needed = [records(read.share, read.wanted) for read in reads]
        fetched = self._fetch([(r.share, own[0].start, own[-1].stop) for r, own in zip(reads, needed, strict=True)])
        digests = np.zeros((rows.cells, len(route.lanes)), np.uint64)
        for read, own, data in zip(reads, needed, fetched, strict=True):
            for record in own:
                found = _unpack(read, record, data[record.start - own[0].start :], rows, target)
                np.add.at(digests[read.wanted.start // rows.cell - rows.start // rows.cell], read.plan.lanes, found)
        return digests


def is_intact(share: Share, data: Bytes) -> bool:
    layout = share.layout
    for record in records(share):
        values, count = data[record.rows_start :], len(record.rows)
        seen = [digest(t, record.rows, _tensor(layout, n, count, values)) for n, t in enumerate(layout.tensors)]
        if not np.array_equal(np.hstack(seen).sum(axis=0, dtype=np.uint64), _digests(share, data[record.start :])):
            return False
    return True


def _unpack(read: ShareRead, record: Record, data: Bytes, chunk: Rows, target: Bytes) -> Digests:
    """Copy a record's wanted rows into a chunk, and return their digest for each of the plan's heads."""
    layout, values, count = read.share.layout, data[record.rows_start - record.start :], len(record.rows)
    skipped, chunk_rows = max(0, read.wanted.start - record.rows.start), chunk.stop - chunk.start
    placed = slice(record.rows.start + skipped - chunk.start, record.rows.stop - chunk.start)
    for move in read.plan.moves:
        rows = _tensors(values, move.source_offset, move.source_bytes, move.tensors, count)
        lanes = _tensors(target, move.target_offset, move.target_bytes, move.tensors, chunk_rows)
        lanes[:, placed, move.placed] = rows[:, skipped:, move.taken]
    digests = _digests(read.share, data)
    for number in read.plan.tensors if skipped else ():  # the digest also covers the rows that are not wanted
        surplus = digest(
            layout.tensors[number], record.rows[:skipped], _tensor(layout, number, count, values)[:skipped]
        )
        digests[slice(*layout.head_offsets[number : number + 2])] -= surplus.sum(axis=0, dtype=np.uint64)
    return digests[read.plan.heads]


def _digests(share: Share, record: Bytes) -> Digests:
    stored: Digests = record[: 8 * share.layout.head_offsets[-1]].view("<u8")
    return stored - seal(share.key)


def _tensor(layout: Layout, number: int, rows: int, values: Bytes) -> Bytes:
    """One of a layout's packed tensors, as [row, byte]."""
    start, stop = layout.row_offsets[number : number + 2]
    return values[rows * start : rows * stop].reshape(rows, -1)


def _tensors(values: Bytes, row_offset: int, row_bytes: int, count: int, rows: int) -> Bytes:
    """Like neighbours among packed tensors, as [tensor, row, byte]."""
    return values[rows * row_offset : rows * (row_offset + count * row_bytes)].reshape(count, rows, row_bytes)


def _batches(shares: Iterable[Share]) -> Iterator[list[Share]]:
    batch: list[Share] = []
    size_bytes = 0
    for share in shares:
        batch.append(share)
        if (size_bytes := size_bytes + size_of(share)) >= _CHECK_BYTES:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch
