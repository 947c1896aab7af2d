"""Reads chunks from other machines into this side's staging, which all such connections share."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

import torch

from kvferry.engine.copy.memory import Region, Staged
from kvferry.engine.copy.queue import Arrival
from kvferry.engine.planes.connection import Connection
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Scatter
from kvferry.engine.protocol.messages import Area
from kvferry.transport.arena import Arena

_CHUNKS_PER_CONNECTION = 4
_CLOSE_S = 0.5


class StagingReader(Protocol):
    """One sender's staging. A plane never writes anything but staging, so a late write can't reach a page."""

    def read(self, offset: int, into: torch.Tensor) -> Future[None]:
        """Copy from `offset` in the sender's staging into these bytes, without blocking.

        The future ends, with OSError or without, only once nothing more can land there. Cancelling it
        succeeds only if the read has not begun.
        """

    def close(self) -> None:
        """Fail the reads in progress as soon as that is safe. Does not block."""


class _Read(NamedTuple):
    offset: int
    size_bytes: int
    arrived: asyncio.Future[Arrival]
    failed: Callable[[str], None]


class StagedConnection(Connection):
    """`lost` is told why, if a chunk can't be read."""

    in_place = False

    def __init__(
        self, plane: str, area: Area, reader: StagingReader, staging: InboundStaging, lost: Callable[[str], None]
    ) -> None:
        self.plane, self.area, self.reader = plane, area, reader
        self.waiting: deque[_Read] = deque()
        self.chunks = 0  # that have a place in staging
        self._staging, self._lost = staging, lost

    def read(self, job: Scatter) -> asyncio.Future[Arrival]:
        arrived = asyncio.get_running_loop().create_future()
        return self._ask(_Read(job.result.offset, job.size_bytes, arrived, self._lost))

    def read_staging(self, offset: int, size_bytes: int) -> asyncio.Future[Arrival]:
        def failed(why: str) -> None:
            if not arrived.done():
                arrived.set_exception(OSError(why))

        arrived = asyncio.get_running_loop().create_future()
        return self._ask(_Read(offset, size_bytes, arrived, failed))

    def _ask(self, read: _Read) -> asyncio.Future[Arrival]:
        self.waiting.append(read)
        self._staging.ask(self)
        return read.arrived

    def close(self) -> None:
        self.reader.close()
        while self.waiting:
            self.waiting.popleft().arrived.cancel()


class InboundStaging:
    """Connections take turns. A read fails if it takes more than `timeout_s`.

    A read that is given up frees its transfer at once, since it writes no page. It keeps its place until it ends,
    so stalled peers can hold all of staging. A connection with no place then gets spare memory for one chunk, of which
    only the bytes that arrive take any space.
    """

    def __init__(self, region: Region, timeout_s: float) -> None:
        self._loop = asyncio.get_running_loop()
        self.region = region
        self.arena = Arena(len(region.tensor))
        self._spares = 0
        self._timeout_s = timeout_s
        self._asking: dict[StagedConnection, None] = {}
        self._timers: dict[Future[None], asyncio.TimerHandle] = {}

    def ask(self, connection: StagedConnection) -> None:
        self._asking[connection] = None
        self._serve(connection)

    async def close(self) -> None:
        """Once the connections are closed, give the reads in progress a moment to fail."""
        self._asking.clear()
        for timer in self._timers.values():
            timer.cancel()
        until_s = self._loop.time() + _CLOSE_S
        while self._timers and self._loop.time() < until_s:
            await asyncio.sleep(0.01)

    def _serve(self, connection: StagedConnection) -> None:
        while connection.waiting:
            if not (wanted := connection.waiting[0]).arrived.cancelled():
                if (place := self._take(connection, wanted.size_bytes)) is None:
                    return
                self._begin(connection, wanted, place)
                self._asking[connection] = self._asking.pop(connection)  # to the back of the line
            connection.waiting.popleft()
        del self._asking[connection]

    def _take(self, connection: StagedConnection, size_bytes: int) -> Staged | None:
        crowded = self.arena.used_bytes > self.arena.free_bytes
        if connection.chunks >= (1 if crowded else _CHUNKS_PER_CONNECTION):
            return None
        if (offset := self.arena.take(size_bytes)) is not None:
            return Staged(self.region, offset)
        if connection.chunks or self._spares >= limits.MAX_SPARE_CHUNKS:
            return None
        try:
            spare = Region.private(size_bytes)
        except OSError:  # there is no memory, so wait for a place in staging
            return None
        self._spares += 1
        return Staged(spare, 0)

    def _begin(self, connection: StagedConnection, wanted: _Read, place: Staged) -> None:
        def post(read: Future[None]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._ended, connection, wanted, place, read)

        connection.chunks += 1
        read = connection.reader.read(wanted.offset, place.span(wanted.size_bytes))
        too_slow = f"a chunk took more than {self._timeout_s:g} s"
        self._timers[read] = self._loop.call_later(self._timeout_s, wanted.failed, too_slow)
        read.add_done_callback(post)
        wanted.arrived.add_done_callback(lambda _: read.cancel())

    def _ended(self, connection: StagedConnection, wanted: _Read, place: Staged, read: Future[None]) -> None:
        self._timers.pop(read).cancel()
        release, arrived = partial(self._release, connection, place), wanted.arrived
        if not read.cancelled() and (error := read.exception()) is not None:
            wanted.failed(f"its data connection failed: {error}")
            arrived.cancel()
        release() if arrived.done() else arrived.set_result(Arrival(lambda: place, release, place.region.on_device))

    def _release(self, connection: StagedConnection, place: Staged) -> None:
        connection.chunks -= 1
        if place.region is self.region:
            self.arena.give(place.offset)
        else:
            self._spares -= 1
        for each in list(self._asking):
            self._serve(each)
