"""Cuts fetches into chunks, and decides whose goes next.

Each link has a window of unacknowledged bytes, shared in turn by its fetches. So a huge transfer can't
hold up a small one. A stalled peer keeps its chunks' staging, so some is reserved for links that have none.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import TypeAlias

from kvferry.engine.extent import blocks_of
from kvferry.engine.index import blame
from kvferry.engine.layout.plan import Route
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Gather, Job
from kvferry.engine.protocol.context import Context, chunk_stop
from kvferry.engine.protocol.messages import Area, Done, Fetch, Result
from kvferry.engine.protocol.send.offer import Client, Offer
from kvferry.engine.protocol.send.read import SharedRead
from kvferry.kernels.table import Digests, Int64s, Rows, fold
from kvferry.transport.arena import Arena

Served: TypeAlias = Offer | SharedRead


@dataclass(eq=False)
class _Stream:
    """One fetch, as far as it has been served."""

    client: Client
    offer: Served
    fetch: Fetch
    routes: list[Route]
    cursors: dict[int, int]  # the next row of each unfinished span
    copies: int = 0
    begun_bytes: int = 0
    size_bytes: int = 0  # attested
    queued: bool = False

    @property
    def live(self) -> bool:
        return self.offer.fetches.get(self.client) is self.fetch


@dataclass(eq=False)
class _Chunk:
    """A chunk's share of its link's window and of staging."""

    stream: _Stream
    span: int
    size_bytes: int
    offset: int | None
    copying: bool = True


@dataclass
class _Share:
    streams: dict[Client, _Stream] = field(default_factory=dict)
    in_flight: set[int] = field(default_factory=set)


class ChunkScheduler:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._config = context.config
        self._numbers = itertools.count()
        self._queues: dict[Client, deque[_Stream]] = {}
        self._turns: dict[Client, None] = {}  # those with a queue, less those that wait for their own chunks to end
        self._used: defaultdict[Client, int] = defaultdict(int)
        self._shares: dict[Served, _Share] = {}
        self.in_flight: dict[int, _Chunk] = {}
        self.reserve_bytes = context.config.reserve_bytes
        self.staging = {area: Arena(self._config.outbound_bytes(area)) for area in self._config.staging_areas}

    def _room_bytes(self, stream: _Stream) -> int:
        """The staging that other links and the reserve leave to this one. It may fill three quarters of that."""
        return self.staging[stream.fetch.area].free_bytes - self.reserve_bytes + self._used.get(stream.client, 0)

    @property
    def pending(self) -> int:
        return len(self._queues) + len(self._shares) + len(self._used)

    def serve(self, client: Client, offer: Served, fetch: Fetch, routes: list[Route]) -> None:
        stream = _Stream(client, offer, fetch, routes, {n: span.start for n, span in enumerate(fetch.spans)})
        share = self._shares.setdefault(offer, _Share())
        share.streams[client] = stream
        if fetch.attempt:  # a new attempt acknowledges all of the last
            self._take_back(share, client)
        self._enqueue(stream)
        self._pump()

    def advanced(self, offer: Served) -> None:
        if offer in self._shares:
            for stream in list(self._shares[offer].streams.values()):
                self._enqueue(stream)
            self._pump()

    def on_ack(self, client: Client, number: int) -> None:
        chunk = self.in_flight.get(number)
        if chunk is not None and chunk.stream.client is client and not chunk.copying:
            self._free(number)
            self._pump()

    def close(self, offer: Served) -> None:
        """Take back an ended offer's staging. A peer only reads it, and whatever it reads now fails its digests."""
        for number in list(self._shares.pop(offer).in_flight) if offer in self._shares else ():
            if not self.in_flight[number].copying:
                self._free(number)
        self._pump()

    def drop(self, client: Client, offer: Served) -> None:
        """Take back the staging of a receiver that has left an offer which goes on."""
        if (share := self._shares.get(offer)) is not None:
            share.streams.pop(client, None)
            self._take_back(share, client)
            self._pump()

    def _take_back(self, share: _Share, client: Client) -> None:
        for number in list(share.in_flight):
            if self.in_flight[number].stream.client is client and not self.in_flight[number].copying:
                self._free(number)

    def _enqueue(self, stream: _Stream) -> None:
        if stream.cursors and not stream.queued:
            self._turns[stream.client] = None
            stream.queued = True
            self._queues.setdefault(stream.client, deque()).append(stream)
        self._finish(stream)

    def _finish(self, stream: _Stream) -> None:
        offer, fetch = stream.offer, stream.fetch
        if not stream.cursors and not stream.copies and offer.complete and stream.live:
            del self._shares[offer].streams[stream.client]
            done = Done(
                id=fetch.id, attempt=fetch.attempt, size_bytes=stream.size_bytes, tokens=fetch.tokens, meta=offer.meta
            )
            self._context.send(stream.client.link, done)

    def _pump(self) -> None:
        """Give each link a turn, until none can go on."""
        moved = True
        while moved:
            moved = False
            for client in list(self._turns):
                if self._turn(self._queues[client]):
                    moved = True
                    del self._turns[client]
                    if self._queues[client]:
                        self._turns[client] = None
                    else:
                        del self._queues[client]
                elif client in self._used:  # so a stalled link costs the others nothing
                    del self._turns[client]

    def _turn(self, queue: deque[_Stream]) -> bool:
        """Start one chunk for the longest-waiting stream or, if that has no room, for the newest."""
        for end in (0, -1)[: len(queue)]:
            stream = queue[end]
            chunk = self._next_chunk(stream) if stream.live else None
            if chunk is None or self._submit(stream, *chunk):
                del queue[end]
                stream.queued = chunk is not None and bool(stream.cursors)
                if stream.queued:
                    queue.append(stream)
                return True
        return False

    def _next_chunk(self, stream: _Stream) -> tuple[int, Rows] | None:
        size = self._chunk_bytes(stream)
        for index, start in stream.cursors.items():
            span, route = stream.fetch.spans[index], stream.routes[index]
            if start < (stop := min(span.stop, stream.offer.ready_rows(route))):
                cell = span.cell if (recorded := stream.offer.recorded) is None else recorded.cell(route, span.cell)
                return index, Rows(start, chunk_stop(route, start, stop, cell, size), cell)
        return None

    def _chunk_bytes(self, stream: _Stream) -> int:
        area = stream.fetch.area
        size = min(self._config.most_bytes(area), stream.fetch.chunk_bytes)
        if area is Area.POOL:  # growing by a quarter at a time, the next digest never keeps the receiver waiting
            return min(size, max(self._config.chunk_bytes, stream.begun_bytes // 4))
        # Chunks shrink with the room, so each stalled peer takes less than the last.
        least = min(limits.RESERVED_CHUNK_BYTES, self.staging[area].free_bytes // 64)
        return min(size, max(self._room_bytes(stream) // 4, least))

    def _submit(self, stream: _Stream, index: int, rows: Rows) -> bool:
        route, offer, area = stream.routes[index], stream.offer, stream.fetch.area
        size, used = (rows.stop - rows.start) * route.row_bytes, self._used.get(stream.client, 0)
        window, staged = limits.WINDOW_CHUNKS * self._config.most_bytes(area), area is not Area.POOL
        if used and used + size > (min(window, self._room_bytes(stream) * 3 // 4) if staged else window):
            return False
        offset = self.staging[area].take(size) if staged else None
        if offset is None and staged:
            return False
        number = next(self._numbers)
        self.in_flight[number] = _Chunk(stream, index, size, offset)
        self._shares[offer].in_flight.add(number)
        self._used[stream.client] += size
        stream.cursors[index] = rows.stop
        if rows.stop == stream.fetch.spans[index].stop:
            del stream.cursors[index]
        stream.begun_bytes += size
        stream.copies += 1
        offer.copies += 1
        edges = () if offer.recorded is None else offer.recorded.margins(route, rows.start, rows.stop)
        margins = tuple(Job(offer.key, route, edge, self._blocks(offer, route, edge)) for edge in edges)
        blocks = self._blocks(offer, route, rows)
        self._context.actions.append(Gather(offer.key, route, rows, blocks, number, area, offset, margins))
        return True

    def _blocks(self, offer: Served, route: Route, rows: Rows) -> Int64s:
        name = route.group.name
        return blocks_of(offer.tables[name], range(rows.start, rows.stop), self._config.block_rows[name])

    def gathered(self, job: Gather, digests: Digests | None) -> None:
        chunk = self.in_flight[job.chunk]
        stream, fetch = chunk.stream, chunk.stream.fetch
        if stream.live and digests is not None and (recorded := stream.offer.recorded) is not None:
            if differing := recorded.differing(job.route, job.rows, digests):
                stream.offer.abort(*blame(differing, self._context.counters))
            else:
                stream.offer.end_if_outdated()
            digests = fold(digests[: job.rows.cells], job.rows, fetch.spans[chunk.span].cell)
        chunk.copying = False
        stream.copies -= 1
        if stream.live:  # so the offer was held throughout the read
            size, attested = (0, b"") if digests is None else (chunk.size_bytes, digests.tobytes())
            stream.size_bytes += size
            stream.offer.size_bytes += size
            self._context.counters["bytes_sent"] += size
            result = Result(
                id=fetch.id,
                attempt=fetch.attempt,
                span=chunk.span,
                start=job.rows.start,
                stop=job.rows.stop,
                size_bytes=size,
                digests=attested,
                chunk=job.chunk,
                offset=job.offset or 0,
                blocks=job.blocks.tobytes() if job.offset is None else b"",
            )
            self._context.send(stream.client.link, result)
            self._finish(stream)
        else:
            self._free(job.chunk)
            self._pump()
        stream.offer.copy_ended()

    def _free(self, number: int) -> None:
        chunk = self.in_flight.pop(number)
        client, offer = chunk.stream.client, chunk.stream.offer
        if offer in self._shares:
            self._shares[offer].in_flight.discard(number)
        if client in self._queues:
            self._turns[client] = None
        self._used[client] -= chunk.size_bytes
        if not self._used[client]:
            del self._used[client]
        if chunk.offset is not None:
            self.staging[chunk.stream.fetch.area].give(chunk.offset)
