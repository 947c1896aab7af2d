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
    """Some heads of `tensors` like tensors of a file, and their place in as many lanes. Both are neighbours.

    Offsets and sizes are those of one row.
    """

    source_offset: int
    source_bytes: int
    target_offset: int
    target_bytes: int
    taken: slice
    placed: slice
    tensors: int = 1

    def following(self) -> _Move:
        """The move that would extend this one."""
        source_offset = self.source_offset + self.tensors * self.source_bytes
        target_offset = self.target_offset + self.tensors * self.target_bytes
        return self._replace(source_offset=source_offset, target_offset=target_offset, tensors=1)


class _Read(NamedTuple):
    offset: int
    size_bytes: int
    buffers: list[memoryview]


class _Recipe(NamedTuple):
    """What a route takes from one file. The digest of the file's `heads[n]` adds to lane `lanes[n]`."""

    part: Part
    moves: list[_Move]
    tensors: set[int]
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
                    by_head = self._read_file(file, recipe, wanted, chunk, target)
                except OSError as error:
                    raise Unreadable(file) if is_damage(error) else error from None
                cell = wanted.start // rows.cell - rows.start // rows.cell
                np.add.at(digests[cell], recipe.lanes, by_head[recipe.heads])
        return digests

    def _read_file(self, file: File, recipe: _Recipe, wanted: range, chunk: range, target: Bytes) -> Digests:
        """Returns the digest of the wanted rows of each head that was read."""
        layout, data = file.layout, file.data_offset
        front = np.empty(data, np.uint8)
        reads, copies = [_Read(0, data, [front.data])], []
        count, skipped, placed = len(wanted), wanted.start - file.rows.start, wanted.start - chunk.start
        for move in recipe.moves:
            start, step = move.target_offset * len(chunk), move.target_bytes * len(chunk)
            size = count * move.source_bytes
            if move.source_bytes == move.target_bytes == move.taken.stop - move.taken.start:
                memory, start = target.data, start + placed * move.target_bytes
            else:  # another sharding wrote it, so its rows are read aside and the heads picked out
                lanes = target[start : start + move.tensors * step].reshape(move.tensors, len(chunk), -1)
                aside = np.empty((move.tensors, count, move.source_bytes), np.uint8)
                copies.append((lanes[:, placed : placed + count, move.placed], aside[..., move.taken]))
                memory, start, step = aside.reshape(-1).data, 0, size
            buffers = [memory[each : each + size] for each in range(start, start + move.tensors * step, step)]
            source = data + move.source_offset * len(file.rows) + skipped * move.source_bytes
            if count == len(file.rows):
                reads.append(_Read(source, move.tensors * size, buffers))
            else:
                stride = len(file.rows) * move.source_bytes
                reads += [_Read(source + n * stride, size, [buffer]) for n, buffer in enumerate(buffers)]
        # A digest covers a run of rows. Those of its rows that are not wanted are read too, and subtracted.
        surplus = range(max(file.rows.start, wanted.start - wanted.start % layout.digest_rows), wanted.start)
        extras = {}
        for number in recipe.tensors if surplus else ():
            row_bytes = layout.row_offsets[number + 1] - layout.row_offsets[number]
            extras[number] = values = np.empty(len(surplus) * row_bytes, np.uint8)
            stop = data + layout.row_offsets[number] * len(file.rows) + skipped * row_bytes
            reads.append(_Read(stop - len(values), len(values), [values.data]))
        _read_all(f"{self._entries}/{file.name}", reads)
        if front[: len(file.header)].tobytes() != file.header:
            raise Unreadable(file)
        for to, values in copies:
            to[...] = values
        before = file.rows.start // layout.digest_rows
        runs = slice(wanted[0] // layout.digest_rows - before, wanted[-1] // layout.digest_rows - before + 1)
        digests: Digests = file.digests(front)[runs].sum(axis=0, dtype=np.uint64)
        for number, values in extras.items():
            heads = slice(*layout.head_offsets[number : number + 2])
            digests[heads] -= format.digest(layout.tensors[number], surplus, values).sum(axis=0, dtype=np.uint64)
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
            layout, moves, tensors, heads, owners = part.layout, list[_Move](), set[int](), list[int](), list[int]()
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
                        _append(moves, _Move(*source, offset, lane.heads * size, taken, placed))
                        tensors.add(number)
                        heads += [layout.head_offsets[number] + head - tensor.head for head in run]
                        owners += [index] * len(run)
            if moves:
                recipes.append(_Recipe(part, moves, tensors, np.array(heads), np.array(owners)))
        assert not lacking
        return recipes


def _append(moves: list[_Move], move: _Move) -> None:
    """Most files become one move, which keeps the interpreter's share of a load small."""
    if moves and moves[-1].following() == move:
        moves[-1] = moves[-1]._replace(tensors=moves[-1].tensors + 1)
    else:
        moves.append(move)


def _runs(numbers: list[int]) -> list[range]:
    runs: list[range] = []
    for number in numbers:
        start = runs.pop().start if runs and runs[-1].stop == number else number
        runs.append(range(start, number + 1))
    return runs


def _read_all(path: str, reads: list[_Read]) -> None:
    """With one call for each run of neighbours."""
    fd = os.open(path, os.O_RDONLY)
    try:
        start = stop = 0
        vectors: list[memoryview] = []
        for offset, size_bytes, buffers in [*reads, _Read(-1, 0, [])]:
            if offset != stop or len(vectors) + len(buffers) > _MAX_VECTORS:
                if os.preadv(fd, vectors, start) != stop - start:
                    raise OSError(errno.EBADMSG, "the file is cut short")
                start, vectors = offset, []
            vectors += buffers
            stop = offset + size_bytes
    finally:
        os.close(fd)
