"""Reads chunks from other machines into this side's staging, which all such connections share."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Protocol

import torch

from kvferry.engine.copy.memory import Region, Staged
from kvferry.engine.copy.queue import Arrival
from kvferry.engine.planes.connection import Connection
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Scatter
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


class StagedConnection(Connection):
    def __init__(self, plane: str, link: int, reader: StagingReader, staging: InboundStaging) -> None:
        self.plane, self.link, self.reader = plane, link, reader
        self.waiting: deque[tuple[Scatter, asyncio.Future[Arrival]]] = deque()
        self.chunks = 0  # that have a place in staging
        self._staging = staging

    def read(self, job: Scatter) -> asyncio.Future[Arrival]:
        arrived: asyncio.Future[Arrival] = asyncio.get_running_loop().create_future()
        self.waiting.append((job, arrived))
        self._staging.ask(self)
        return arrived

    def close(self) -> None:
        self.reader.close()
        while self.waiting:
            self.waiting.popleft()[1].cancel()


class InboundStaging:
    """Connections take turns. `lost` is told of the link of one whose read fails, or takes more than `timeout_s`.

    A read that is given up frees its transfer at once, since it writes no page. It keeps its place until it ends,
    so stalled peers can hold all of staging. A connection with no place then gets spare memory for one chunk, of which
    only the bytes that arrive take any space.
    """

    def __init__(self, region: Region, timeout_s: float, lost: Callable[[int, str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self.region = region
        self.arena = Arena(len(region.tensor))
        self._spares = 0
        self._timeout_s = timeout_s
        self._lost = lost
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
            job, arrived = connection.waiting[0]
            if not arrived.cancelled():
                if (place := self._take(connection, job.size_bytes)) is None:
                    return
                self._begin(connection, job, place, arrived)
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

    def _begin(
        self, connection: StagedConnection, job: Scatter, place: Staged, arrived: asyncio.Future[Arrival]
    ) -> None:
        def post(read: Future[None]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._ended, connection, place, read, arrived)

        connection.chunks += 1
        read = connection.reader.read(job.result.offset, place.span(job.size_bytes))
        too_slow = f"a chunk took more than {self._timeout_s:g} s"
        self._timers[read] = self._loop.call_later(self._timeout_s, self._lost, connection.link, too_slow)
        read.add_done_callback(post)
        arrived.add_done_callback(lambda _: read.cancel())

    def _ended(
        self, connection: StagedConnection, place: Staged, read: Future[None], arrived: asyncio.Future[Arrival]
    ) -> None:
        self._timers.pop(read).cancel()
        release = partial(self._release, connection, place)
        if not read.cancelled() and (error := read.exception()) is not None:
            self._lost(connection.link, f"its data connection failed: {error}")
            arrived.cancel()
        release() if arrived.cancelled() else arrived.set_result(Arrival(lambda: place, release))

    def _release(self, connection: StagedConnection, place: Staged) -> None:
        connection.chunks -= 1
        if place.region is self.region:
            self.arena.give(place.offset)
        else:
            self._spares -= 1
        for each in list(self._asking):
            self._serve(each)
