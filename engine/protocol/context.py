"""What all parts of one engine's core share: its settings, the time, its timers and its outbox."""

from __future__ import annotations

import heapq
import itertools
import json
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property

from kvferry.engine.layout.plan import ROUTE_ROW_BYTES, Route
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Action, Dial, Send
from kvferry.engine.protocol.messages import Area, Member, Message
from kvferry.engine.verdict import Evidence
from kvferry.kernels.table import MAX_BLOCKS, MAX_DIGESTS


@dataclass(frozen=True, kw_only=True)
class Config:
    spec: CacheSpec
    shard: Shard
    block_rows: dict[str, int]
    address: str
    incarnation: int
    rank: int = 0
    size: int = 1
    leader: str = ""
    single_use: bool = False  # its port was drawn at random
    timeout_s: float
    lease_s: float
    max_repairs: int
    source_timeout_s: float = limits.SOURCE_TIMEOUT_S
    chunk_bytes: int = limits.CHUNK_BYTES
    direct_chunk_bytes: int = 0  # what chunks from a mapped pool may grow to
    device_chunk_bytes: int = 0  # the size of those that another GPU reads in place
    staging_areas: frozenset[Area] = frozenset({Area.HOST_STAGING})

    @property
    def group_address(self) -> str:
        return self.leader if self.leader and not self.leader.endswith((":0", ":*")) else self.address

    @cached_property
    def member(self) -> Member:
        layers = None if self.shard.layers is None else tuple(self.shard.layers)
        return Member(self.address, self.incarnation, self.shard.tp_rank, self.shard.tp_size, layers)

    @cached_property
    def spec_wire(self) -> bytes:
        return json.dumps(self.spec.to_dict()).encode()

    @cached_property
    def slot_bytes(self) -> int:
        return slot_bytes(self.spec, self.chunk_bytes)

    @cached_property
    def reserve_bytes(self) -> int:
        """Staging that only a link with no chunk in flight may use. A chunk is never less than a row."""
        row_bytes: Counter[str] = Counter()
        for buffer in self.spec.buffers:
            row_bytes[buffer.group] += len(self.shard.heads(buffer)) * buffer.head_bytes
        largest = min(max(row_bytes.values()), slot_bytes(self.spec, 0))
        return limits.RESERVED_LINKS * max(limits.RESERVED_CHUNK_BYTES, largest + 256)  # with its alignment

    @property
    def staging_bytes(self) -> int:
        return limits.STAGING_CHUNKS * self.slot_bytes

    def outbound_bytes(self, area: Area) -> int:
        """The size of the staging that receivers read, with its reserve."""
        large_bytes = limits.DEVICE_STAGING_CHUNKS * self.device_chunk_bytes if area is Area.DEVICE_STAGING else 0
        return max(self.staging_bytes, large_bytes) + self.reserve_bytes

    def most_bytes(self, area: Area) -> int:
        """How large this side lets a chunk be that is read in place."""
        larger = {Area.POOL: self.direct_chunk_bytes, Area.DEVICE_STAGING: self.device_chunk_bytes}
        return max(self.chunk_bytes, larger.get(area, 0))

    def parse_spec(self, wire: bytes) -> CacheSpec:
        """A peer's spec. Raises ValueError for anything else."""
        try:
            return self.spec if wire == self.spec_wire else CacheSpec.from_dict(json.loads(wire))
        except RecursionError:
            raise ValueError("not a cache spec: nested too deeply") from None

    def mismatch(self, mine: CacheSpec, other: CacheSpec) -> Evidence | None:
        """How another side's spec differs from this side's, if it does."""
        if other.fingerprint == mine.fingerprint:
            return None
        field, own, theirs = mine.difference(other) or ("fingerprint", mine.fingerprint, other.fingerprint)
        return Evidence(self.rank, field[: limits.MAX_DETAIL_CHARS], _brief(own), _brief(theirs))


def slot_bytes(spec: CacheSpec, chunk_bytes: int) -> int:
    """The largest chunk, which is never less than one row of a route."""
    return max(chunk_bytes, ROUTE_ROW_BYTES, *(buffer.head_bytes for buffer in spec.buffers))


def chunk_stop(route: Route, start: int, stop: int, cell: int, chunk_bytes: int) -> int:
    """Where a chunk from `start` ends: at a cell's edge if it can, and within what one kernel call takes."""
    rows = min(chunk_bytes // route.row_bytes, (MAX_DIGESTS // len(route.lanes) - 1) * cell, MAX_BLOCKS)
    end = start + max(1, rows)
    return min(stop, end - end % cell if rows >= cell and end < stop else end)


def shard_of(member: Member) -> Shard:
    return Shard(member.tp_rank, member.tp_size, member.layers)


def _brief(value: object) -> int | str | None:
    fits = value is None or (isinstance(value, int) and value < 1 << 63)
    return value if fits else str(value)[: limits.MAX_DETAIL_CHARS]  # type: ignore[return-value]


class Timers:
    """At most one timer per name."""

    def __init__(self) -> None:
        self._live: dict[Hashable, tuple[float, int, Callable[[], None]]] = {}
        self._heap: list[tuple[float, int, Hashable]] = []
        self._serials = itertools.count()

    def __contains__(self, name: Hashable) -> bool:
        return name in self._live

    def set(self, name: Hashable, when_s: float, callback: Callable[[], None]) -> None:
        serial = next(self._serials)
        self._live[name] = when_s, serial, callback
        heapq.heappush(self._heap, (when_s, serial, name))
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = sorted((when, serial, name) for name, (when, serial, _) in self._live.items())

    def cancel(self, name: Hashable) -> None:
        self._live.pop(name, None)

    def next_s(self) -> float | None:
        while self._heap:
            when_s, serial, name = self._heap[0]
            if name in self._live and self._live[name][1] == serial:
                return when_s
            heapq.heappop(self._heap)
        return None

    def fire(self, now_s: float) -> None:
        while (when_s := self.next_s()) is not None and when_s <= now_s:
            self._live.pop(heapq.heappop(self._heap)[2])[2]()


class Context:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.spec = config.spec
        """With the name of the weights as they are now. `config.spec` has the name that the engine started with."""
        self.now_s = 0.0
        self.timers = Timers()
        self.actions: list[Action] = []
        self.counters: Counter[str] = Counter()
        self._links = itertools.count(-1, -1)  # the sockets number accepted links upwards

    def new_link(self) -> int:
        return next(self._links)

    def dial(self, address: str) -> int:
        link = self.new_link()
        self.actions.append(Dial(link, address))
        return link

    def send(self, link: int, message: Message) -> None:
        self.actions.append(Send(link, message))

    def drop(self) -> None:
        """Count a message that has no place where it arrived."""
        self.counters["frames_dropped"] += 1
