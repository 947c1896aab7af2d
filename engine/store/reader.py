"""Reads rows from an entry's files into one packed chunk, whichever sharding wrote them."""

from __future__ import annotations

import errno
import os
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kvferry.engine.layout.plan import Route
from kvferry.engine.store import format
from kvferry.engine.store.catalog import Chain, Contents, Part
from kvferry.engine.store.folder import is_damage
from kvferry.engine.store.format import Bytes, File
from kvferry.engine.store.scheme import Scheme
from kvferry.kernels.table import Digests, Int64s, Rows

_MAX_VECTORS = 1024  # IOV_MAX


class Unreadable(Exception):
    """A file is missing, cut short or not the one that its name says."""

    def __init__(self, file: File) -> None:
        self.file = file


class _Move(NamedTuple):
    """Some heads of one tensor of a file, and their place in a lane. Offsets and sizes are those of one row."""

    tensor: int
    source_offset: int
    source_bytes: int
    target_offset: int
    target_bytes: int
    taken: slice
    placed: slice


class _Recipe(NamedTuple):
    """What a route takes from one file. The digest of the file's `heads[n]` adds to lane `lanes[n]`."""

    part: Part
    moves: list[_Move]
    heads: Int64s
    lanes: Int64s


class Reader:
    """Any number of threads may share one."""

    def __init__(self, scheme: Scheme, entries: str) -> None:
        self._scheme = scheme
        self._entries = entries
        self._recipes = lru_cache(1024)(self._choose)

    def read(self, chain: Chain, route: Route, rows: Rows, target: Bytes) -> Digests:
        """Fill `target` as [lane][row][head][item], and return the stored digests as [cells, lanes].

        `rows` ends where a digest does. The bytes are not checked against the digests: the receiver does that.
        """
        family = self._scheme.family_of[route.lanes[0].buffer]
        digests = np.zeros((rows.cells, len(route.lanes)), np.uint64)
        chunk = range(rows.start, rows.stop)
        for position, wanted in reversed(list(chain.pieces(family, chunk, chain.tokens))):
            depth = self._scheme.rows(family, position).stop - wanted.start
            for recipe in self._recipes(chain.contents[position], route, depth):
                file = chain.file(position, family, recipe.part.layout, recipe.part.rows)
                try:
                    by_head = self._read_file(file, recipe.moves, wanted, chunk, target)
                except OSError as error:
                    raise Unreadable(file) if is_damage(error) else error from None
                cell = wanted.start // rows.cell - rows.start // rows.cell
                np.add.at(digests[cell], recipe.lanes, by_head[recipe.heads])
        return digests

    def _read_file(self, file: File, moves: list[_Move], wanted: range, chunk: range, target: Bytes) -> Digests:
        """Returns the digest of the wanted rows of each head that was read."""
        layout, count, data, memory = file.layout, len(wanted), file.data_offset, target.data
        # A digest covers a run of rows. Those of its rows that are not wanted are read too, and subtracted.
        surplus = range(max(file.rows.start, wanted.start - wanted.start % layout.digest_rows), wanted.start)
        front = np.empty(data, np.uint8)
        reads, copies, extras = [(0, front.data)], [], {}
        file_rows, skipped, chunk_rows = len(file.rows), wanted.start - file.rows.start, len(chunk)
        for tensor, source_offset, source_bytes, target_offset, target_bytes, taken, placed in moves:
            source = data + source_offset * file_rows + source_bytes * skipped
            start = target_offset * chunk_rows + target_bytes * (wanted.start - chunk.start)
            if surplus and tensor not in extras:
                extras[tensor] = np.empty(len(surplus) * source_bytes, np.uint8)
                reads.append((source - len(extras[tensor]), extras[tensor].data))
            if source_bytes == target_bytes == taken.stop - taken.start:
                reads.append((source, memory[start : start + count * target_bytes]))
            else:
                whole = np.empty(count * source_bytes, np.uint8)
                reads.append((source, whole.data))
                lane = target[start : start + count * target_bytes]
                copies.append((lane.reshape(count, -1)[:, placed], whole.reshape(count, -1)[:, taken]))
        _read_all(f"{self._entries}/{file.name}", reads)
        if front[: len(file.header)].tobytes() != file.header:
            raise Unreadable(file)
        for to, values in copies:
            to[...] = values
        stored = front[len(file.header) :].view("<u8").reshape(file.digest_shape)
        first, last = (
            row // layout.digest_rows - file.rows.start // layout.digest_rows for row in (wanted[0], wanted[-1])
        )
        digests: Digests = stored[first : last + 1].sum(axis=0, dtype=np.uint64)
        for tensor, values in extras.items():
            heads = slice(*layout.head_offsets[tensor : tensor + 2])
            digests[heads] -= format.digest(layout.tensors[tensor], surplus, values).sum(axis=0, dtype=np.uint64)
        return digests

    def _choose(self, contents: Contents, route: Route, depth: int) -> list[_Recipe]:
        """Take each head of a route from the first file that has the entry's last `depth` rows of it."""
        scheme, recipes, offset = self._scheme, [], 0
        lanes: dict[int, list[tuple[int, int]]] = {}
        for index, lane in enumerate(route.lanes):
            lanes.setdefault(lane.buffer, []).append((index, offset))
            offset += lane.heads * scheme.spec.buffers[lane.buffer].head_bytes
        lacking = {(lane.buffer, lane.head + n) for lane in route.lanes for n in range(lane.heads)}
        for part in contents.parts[scheme.family_of[route.lanes[0].buffer]]:
            layout, moves, heads, owners = part.layout, [], list[int](), list[int]()
            for number, tensor in enumerate(layout.tensors if part.rows >= depth else ()):
                size = tensor.head_bytes
                for index, offset in lanes.get(tensor.buffer, ()):
                    lane = route.lanes[index]
                    shared = range(max(lane.head, tensor.head), min(lane.head + lane.heads, tensor.head + tensor.heads))
                    for run in _runs([head for head in shared if (tensor.buffer, head) in lacking]):
                        lacking -= {(tensor.buffer, head) for head in run}
                        taken, placed = (
                            slice((run.start - n) * size, (run.stop - n) * size) for n in (tensor.head, lane.head)
                        )
                        source = layout.row_offsets[number], tensor.heads * size
                        moves.append(_Move(number, *source, offset, lane.heads * size, taken, placed))
                        heads += [layout.head_offsets[number] + head - tensor.head for head in run]
                        owners += [index] * len(run)
            if moves:
                recipes.append(_Recipe(part, moves, np.array(heads), np.array(owners)))
        assert not lacking
        return recipes


def _runs(numbers: list[int]) -> list[range]:
    runs: list[range] = []
    for number in numbers:
        start = runs.pop().start if runs and runs[-1].stop == number else number
        runs.append(range(start, number + 1))
    return runs


def _read_all(path: str, reads: list[tuple[int, memoryview]]) -> None:
    """Fill each buffer from its offset, with one call for each run of neighbours."""
    fd = os.open(path, os.O_RDONLY)
    try:
        start = stop = 0
        vectors: list[memoryview] = []
        for offset, buffer in [*reads, (-1, memoryview(b""))]:
            if offset != stop or len(vectors) == _MAX_VECTORS:
                if os.preadv(fd, vectors, start) != stop - start:
                    raise OSError(errno.EBADMSG, "the file is cut short")
                start, vectors = offset, []
            vectors.append(buffer)
            stop = offset + len(buffer)
    finally:
        os.close(fd)
