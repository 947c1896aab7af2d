"""Reads rows from an entry's files into one packed chunk, whichever sharding wrote them."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from kvferry.engine.layout.plan import Route
from kvferry.engine.sources.disk.catalog import Chain, Contents
from kvferry.engine.sources.disk.file_read import FileRead, Move, ReadPlan
from kvferry.engine.sources.disk.format import Bytes
from kvferry.engine.sources.disk.scheme import Scheme
from kvferry.kernels.table import Digests, Rows


class ChunkReader:
    """Any number of threads may share one."""

    def __init__(self, scheme: Scheme, entries: str) -> None:
        self._scheme = scheme
        self._entries = entries
        self._plans = lru_cache(1024)(self._choose)

    def read(self, chain: Chain, route: Route, rows: Rows, target: Bytes) -> Digests:
        """Fill `target` as [lane][row][head][item], and return the stored digests as [cells, lanes].

        `rows` ends where a digest does. Raises Unreadable. The bytes are not checked: the receiver does that.
        """
        family = self._scheme.family_of[route.lanes[0].buffer]
        chunk, parts = range(rows.start, rows.stop), []
        for position, wanted in reversed(list(chain.pieces(family, chunk, chain.tokens))):
            depth = self._scheme.rows(family, position).stop - wanted.start
            for plan in self._plans(chain.contents[position], route, depth):
                parts.append((chain.file(position, family, plan.part.layout, plan.part.rows), plan, wanted))
        aside = np.empty(max(plan.aside_row_bytes * len(wanted) for _, plan, wanted in parts), np.uint8)
        # A read flushes the CPU's caches, after which Python runs at half speed. So the reads come all together.
        reads = [FileRead(*part, chunk, target, aside) for part in parts]
        for read in reads:
            read.read(self._entries)
        digests = np.zeros((rows.cells, len(route.lanes)), np.uint64)
        for read in reads:
            cell = read.wanted.start // rows.cell - rows.start // rows.cell
            np.add.at(digests[cell], read.plan.lanes, read.digests())
        return digests

    def _choose(self, contents: Contents, route: Route, depth: int) -> list[ReadPlan]:
        """Take each head of a route from the first file that has the entry's last `depth` rows of it."""
        scheme, plans, offset = self._scheme, [], 0
        lanes: dict[int, list[tuple[int, int]]] = {}
        for index, lane in enumerate(route.lanes):
            lanes.setdefault(lane.buffer, []).append((index, offset))
            offset += lane.heads * scheme.spec.buffers[lane.buffer].head_bytes
        lacking = {(lane.buffer, lane.head + n) for lane in route.lanes for n in range(lane.heads)}
        for part in contents.parts[scheme.family_of[route.lanes[0].buffer]]:
            layout, moves, tensors, heads, owners = part.layout, list[Move](), set[int](), list[int](), list[int]()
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
                        _append(moves, Move(*source, offset, lane.heads * size, taken, placed))
                        tensors.add(number)
                        heads += [layout.head_offsets[number] + head - tensor.head for head in run]
                        owners += [index] * len(run)
            if moves:
                plans.append(ReadPlan(part, moves, tensors, np.array(heads), np.array(owners)))
        assert not lacking
        return plans


def _append(moves: list[Move], move: Move) -> None:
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
