"""One file's share of a chunk: which of its bytes go where, and what their digests should be."""

from __future__ import annotations

import errno
import os
from typing import NamedTuple

import numpy as np

from kvferry.engine.copy.memory import Bytes
from kvferry.engine.sources.disk.folder import is_damage
from kvferry.engine.sources.disk.format import File
from kvferry.engine.sources.entries.layout import digest
from kvferry.engine.sources.entries.reading import ReadPlan
from kvferry.engine.sources.interface import Unreadable
from kvferry.kernels.table import Digests

_MAX_VECTORS = 1024  # IOV_MAX


class UnreadableFile(Unreadable):
    """A file is missing, cut short or not the one that its name says."""

    def __init__(self, file: File) -> None:
        self.file = file


class _ByteRange(NamedTuple):
    offset: int
    size_bytes: int
    buffers: list[memoryview]


class FileRead:
    """Plans to bring the `wanted` rows of a file into `target`, which holds the rows of `chunk`."""

    def __init__(self, file: File, plan: ReadPlan, wanted: range, chunk: range, target: Bytes, aside: Bytes) -> None:
        self.file, self.plan, self.wanted = file, plan, wanted
        self._name = file.name
        self._front = np.empty(file.data_offset, np.uint8)
        self._reads = [_ByteRange(0, file.data_offset, [self._front.data])]
        self._copies: list[tuple[Bytes, Bytes]] = []
        count, placed = len(wanted), wanted.start - chunk.start
        for move in plan.moves:
            start, step = move.target_offset * len(chunk), move.target_bytes * len(chunk)
            size = count * move.source_bytes
            if move.direct:
                memory, start = target.data, start + placed * move.target_bytes
            else:
                lanes = target[start : start + move.tensors * step].reshape(move.tensors, len(chunk), -1)
                rows = aside[: move.tensors * size].reshape(move.tensors, count, -1)
                self._copies.append((lanes[:, placed : placed + count, move.placed], rows[..., move.taken]))
                memory, start, step, aside = aside.data, 0, size, aside[rows.size :]
            buffers = [memory[each : each + size] for each in range(start, start + move.tensors * step, step)]
            source = self._offset(move.source_offset, move.source_bytes, wanted.start)
            if count == len(file.rows):
                self._reads.append(_ByteRange(source, move.tensors * size, buffers))
            else:
                stride = len(file.rows) * move.source_bytes
                self._reads += [_ByteRange(source + n * stride, size, [buffer]) for n, buffer in enumerate(buffers)]
        # A digest covers a run of rows. Those of its rows that are not wanted are read too, and subtracted.
        self._surplus = range(max(file.rows.start, wanted.start - wanted.start % file.layout.digest_rows), wanted.start)
        self._extras: dict[int, Bytes] = {}
        for number in plan.tensors if self._surplus else ():
            start, stop = file.layout.row_offsets[number : number + 2]
            self._extras[number] = values = np.empty(len(self._surplus) * (stop - start), np.uint8)
            source = self._offset(start, stop - start, self._surplus.start)
            self._reads.append(_ByteRange(source, len(values), [values.data]))

    def read(self, folder: str) -> None:
        try:
            _read_all(f"{folder}/{self._name}", self._reads)
        except OSError as error:
            raise UnreadableFile(self.file) if is_damage(error) else error from None
        for target, values in self._copies:
            target[...] = values

    def digests(self) -> Digests:
        """After `read`: the digest of the wanted rows, for each of the plan's heads."""
        file, layout = self.file, self.file.layout
        if self._front[: len(file.header)].tobytes() != file.header:
            raise UnreadableFile(file)
        before, first, last = (row // layout.digest_rows for row in (file.rows[0], self.wanted[0], self.wanted[-1]))
        digests: Digests = file.digests(self._front)[first - before : last - before + 1].sum(axis=0, dtype=np.uint64)
        for number, values in self._extras.items():
            surplus = digest(layout.tensors[number], self._surplus, values)
            digests[slice(*layout.head_offsets[number : number + 2])] -= surplus.sum(axis=0, dtype=np.uint64)
        return digests[self.plan.heads]

    def _offset(self, row_offset: int, row_bytes: int, row: int) -> int:
        """Where a row of a tensor starts in the file."""
        return self.file.data_offset + row_offset * len(self.file.rows) + (row - self.file.rows.start) * row_bytes


def _read_all(path: str, reads: list[_ByteRange]) -> None:
    """With one call for each run of neighbours."""
    fd = os.open(path, os.O_RDONLY)
    try:
        start = stop = 0
        vectors: list[memoryview] = []
        for offset, size_bytes, buffers in [*reads, _ByteRange(-1, 0, [])]:
            if offset != stop or len(vectors) + len(buffers) > _MAX_VECTORS:
                if os.preadv(fd, vectors, start) != stop - start:
                    raise OSError(errno.EBADMSG, "the file is cut short")
                start, vectors = offset, []
            vectors += buffers
            stop = offset + size_bytes
    finally:
        os.close(fd)
