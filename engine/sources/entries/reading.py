"""Which stored shares give a route's rows, whichever sharding wrote them, and where their heads go in a chunk."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kvferry.engine.layout.plan import Route
from kvferry.engine.sources.entries.catalog import Chain, Contents, Part, Share
from kvferry.engine.sources.entries.scheme import Scheme
from kvferry.kernels.table import Int64s, Rows


class Move(NamedTuple):
    """Some heads of `tensors` like tensors of a share, and their place in as many lanes. Both are neighbours.

    Offsets and sizes are those of one row.
    """

    source_offset: int
    source_bytes: int
    target_offset: int
    target_bytes: int
    taken: slice
    placed: slice
    tensors: int = 1

    @property
    def direct(self) -> bool:
        """False if another sharding wrote the share. Its rows are then read aside, and the heads picked out."""
        return self.source_bytes == self.target_bytes == self.taken.stop - self.taken.start

    def following(self) -> Move:
        """The move that would extend this one."""
        source_offset = self.source_offset + self.tensors * self.source_bytes
        target_offset = self.target_offset + self.tensors * self.target_bytes
        return self._replace(source_offset=source_offset, target_offset=target_offset, tensors=1)


class ReadPlan(NamedTuple):
    """What a route takes from one share. The digest of the share's `heads[n]` adds to lane `lanes[n]`."""

    part: Part
    moves: list[Move]
    tensors: set[int]
    heads: Int64s
    lanes: Int64s

    @property
    def aside_row_bytes(self) -> int:
        return sum(move.tensors * move.source_bytes for move in self.moves if not move.direct)


class ShareRead(NamedTuple):
    share: Share
    plan: ReadPlan
    wanted: range


class ReadPlanner:
    """Any number of threads may share one."""

    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme
        self._plans = lru_cache(1024)(self._choose)

    def reads(self, chain: Chain, route: Route, rows: Rows) -> list[ShareRead]:
        """In order of rows."""
        family, reads = self._scheme.family_of[route.lanes[0].buffer], []
        for position, wanted in reversed(list(chain.pieces(family, range(rows.start, rows.stop), chain.tokens))):
            depth = self._scheme.rows(family, position).stop - wanted.start
            for plan in self._plans(chain.contents[position], route, depth):
                reads.append(ShareRead(chain.share(position, plan.part), plan, wanted))
        return reads

    def _choose(self, contents: Contents, route: Route, depth: int) -> list[ReadPlan]:
        """Take each head of a route from the first share that has the entry's last `depth` rows of it."""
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
    """Most shares become one move, which keeps the interpreter's share of a load small."""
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
