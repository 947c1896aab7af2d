"""Who sends what: a pure function of the two sides' specs and shards.

A route says nothing of tokens or blocks, so routes are worked out once for a peer and serve every request.
"""

from __future__ import annotations

import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from kvferry.engine.layout.buffers import Buffer, Group
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import CacheSpec

ROUTE_ROW_BYTES = 4 << 20
"""A chunk is a whole number of a route's rows, so lanes are dealt into routes whose rows are no larger than this."""

ROUTE_LANES = 1024

_LANE = struct.Struct("<3H")


class Lane(NamedTuple):
    """A range of heads of one buffer, by global indices."""

    buffer: int
    head: int
    heads: int


@dataclass(frozen=True, eq=False)
class Route:
    """Lanes that move together from one sender rank. They share a block table on each side."""

    sender: int
    group: Group
    lanes: tuple[Lane, ...]
    row_bytes: int

    @cached_property
    def wire(self) -> bytes:
        return b"".join(_LANE.pack(*lane) for lane in self.lanes)


def parse_route(wire: bytes, spec: CacheSpec, shard: Shard, sender: int = 0) -> Route:
    """The route that a peer names, in this side's terms. Raises ValueError unless this rank holds all of it."""
    if len(wire) % _LANE.size or not 0 < len(wire) <= ROUTE_LANES * _LANE.size:
        raise ValueError(f"a route has 1 to {ROUTE_LANES} lanes")
    lanes = tuple(Lane(*fields) for fields in _LANE.iter_unpack(wire))
    for lane in lanes:
        held = shard.heads(spec.buffers[lane.buffer]) if lane.buffer < len(spec.buffers) else range(0)
        if not held.start <= lane.head < lane.head + lane.heads <= held.stop:
            raise ValueError(f"this rank does not hold {lane}")
    if len({spec.buffers[lane.buffer].group for lane in lanes}) > 1:
        raise ValueError("the lanes of a route must share a group")
    return _route(spec, sender, lanes)


def plan(
    spec: CacheSpec, shard: Shard, senders: Sequence[Shard], sender_spec: CacheSpec | None = None
) -> tuple[Route, ...]:
    """The routes that bring each head of `shard` exactly once. Raises ValueError if no sender holds one.

    `sender_spec` is needed only if the senders group or replicate their buffers differently.
    """
    bundles: defaultdict[tuple[int, str, str], list[Lane]] = defaultdict(list)
    turns: Counter[tuple[int, ...]] = Counter()
    for index, (buffer, theirs) in enumerate(zip(spec.buffers, (sender_spec or spec).buffers, strict=True)):
        held = [sender.heads(theirs) for sender in senders]
        copy, copies = _replica(buffer, shard)
        for holders, run in _runs(shard.heads(buffer), held):
            if not holders:
                raise ValueError(f"no rank holds head {run[0]} of buffer {buffer.name!r}")
            # Ranks that want the same piece start at different holders, and each takes the rest in turn.
            sender = holders[(copy + turns[holders] * copies) % len(holders)]
            turns[holders] += 1
            most = max(1, ROUTE_ROW_BYTES // buffer.head_bytes)
            lanes = [Lane(index, head, min(most, run[-1] + 1 - head)) for head in run[::most]]
            bundles[sender, buffer.group, theirs.group] += lanes
    return tuple(_route(spec, key[0], part) for key in sorted(bundles) for part in _deal(spec, bundles[key]))


def _runs(wanted: range, held: Sequence[range]) -> Iterator[tuple[tuple[int, ...], list[int]]]:
    """Runs of heads that have the same holders."""
    for holders, run in groupby(wanted, lambda head: tuple(rank for rank, has in enumerate(held) if head in has)):
        yield holders, list(run)


def _replica(buffer: Buffer, shard: Shard) -> tuple[int, int]:
    """Which of how many tensor-parallel copies of its heads this rank is."""
    copies = shard.tp_size if buffer.replicated else -(-shard.tp_size // buffer.heads)
    return shard.tp_rank % copies, copies


def _deal(spec: CacheSpec, lanes: Iterable[Lane]) -> Iterator[tuple[Lane, ...]]:
    part: list[Lane] = []
    size = 0
    for lane in lanes:
        lane_bytes = lane.heads * spec.buffers[lane.buffer].head_bytes
        if part and (size + lane_bytes > ROUTE_ROW_BYTES or len(part) == ROUTE_LANES):
            yield tuple(part)
            part, size = [], 0
        part.append(lane)
        size += lane_bytes
    yield tuple(part)


def _route(spec: CacheSpec, sender: int, lanes: tuple[Lane, ...]) -> Route:
    row_bytes = sum(lane.heads * spec.buffers[lane.buffer].head_bytes for lane in lanes)
    return Route(sender, spec.group(spec.buffers[lanes[0].buffer].group), lanes, row_bytes)
