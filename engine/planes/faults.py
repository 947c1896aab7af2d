"""Applies a FaultPlan as wrappers around the control frames and the connections. Nothing inside knows of them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from kvferry.engine.copy.copier import Copier
from kvferry.engine.copy.memory import Origin, Region, Staged
from kvferry.engine.copy.queue import Arrival
from kvferry.engine.planes.connection import Connection
from kvferry.engine.protocol.actions import Scatter
from kvferry.engine.protocol.messages import Ack, Area, Message, Result
from kvferry.transport.channel import Events
from kvferry.transport.codec import VersionError
from kvferry.transport.faults import FaultPlan

_NOISE = np.random.default_rng(0).integers(256, size=65521, dtype=np.uint8)


class FaultyEvents:
    """Draws each chunk's fault as its result arrives. It applies those that act on frames, and notes the others.

    `send` sends a message on a link, as the protocol would.
    """

    def __init__(self, events: Events[Message], plan: FaultPlan, send: Callable[[int, Message], None]) -> None:
        self.plan = plan
        self.count = 0
        self.pending: dict[tuple[int, int], str] = {}  # by link and chunk
        self._events = events
        self._send = send
        self._last: Result | None = None
        self._owed: tuple[str, int] | None = None  # the attempt whose skipped chunk had none before it to duplicate

    def lost(self, link: int, detail: str, *, compatible: bool) -> None:
        self._events.lost(link, detail, compatible=compatible)

    def refused(self, link: int) -> None:
        self._events.refused(link)

    def idle(self) -> None:
        self._events.idle()

    def other_version(self, link: int | None, error: VersionError) -> Iterable[bytes]:
        return self._events.other_version(link, error)

    def heard(self, link: int, messages: Sequence[Message]) -> None:
        for message in self._arriving(link, messages):
            self._events.heard(link, [message])
        if self.pending:  # by the next turn, the protocol has asked for every chunk that it wants
            asyncio.get_running_loop().call_soon(self.pending.clear)

    def _arriving(self, link: int, messages: Iterable[Message]) -> Iterator[Message]:
        for message in messages:
            if not isinstance(message, Result):
                yield message
                continue
            kind, attempt = self.plan.draw(), (message.id, message.attempt)
            self.count += kind is not None
            last = self._last if self._last is not None and (self._last.id, self._last.attempt) == attempt else None
            if kind == "disconnect":
                self._events.lost(link, "the connection was cut", compatible=True)
                return
            if kind in ("skip", "skip_and_duplicate"):
                self._send(link, Ack(message.chunk))  # the sender must believe that it arrived
                if kind == "skip_and_duplicate":
                    self._owed = None if last else attempt
                    yield from [last] if last else []
                continue
            if kind not in (None, "duplicate"):
                self.pending[link, message.chunk] = kind
            yield from [message] * (2 if kind == "duplicate" or self._owed == attempt else 1)
            self._last, self._owed = message, None


class FaultyConnection(Connection):
    """Applies the faults that act on a chunk's bytes."""

    def __init__(self, faults: FaultyEvents, copier: Copier, connection: Connection) -> None:
        self.plane, self.area = connection.plane, connection.area
        self.in_place = self.area is Area.POOL  # damaged bytes reach a GPU through its bounce buffer, and must fit it
        self._faults = faults
        self._copier = copier
        self._connection = connection

    def read(self, job: Scatter) -> asyncio.Future[Arrival]:
        kind = self._faults.pending.pop((job.link, job.result.chunk), None)
        if kind is None:
            return self._connection.read(job)
        loop = asyncio.get_running_loop()
        outer: asyncio.Future[Arrival] = loop.create_future()
        start = loop.call_later(self._faults.plan.delay_s if kind == "delay" else 0, self._read, job, kind, outer)
        outer.add_done_callback(lambda _: start.cancel())
        return outer

    def read_staging(self, offset: int, size_bytes: int) -> asyncio.Future[Arrival]:
        return self._connection.read_staging(offset, size_bytes)

    def close(self) -> None:
        self._connection.close()

    def _read(self, job: Scatter, kind: str, outer: asyncio.Future[Arrival]) -> None:
        def pass_on(inner: asyncio.Future[Arrival]) -> None:
            if inner.cancelled():
                outer.cancel()
            elif outer.cancelled():
                inner.result().release()
            elif kind == "delay":
                outer.set_result(inner.result())
            else:
                outer.set_result(Arrival(partial(self._damaged, job, kind, inner.result()), inner.result().release))

        inner = self._connection.read(job)
        inner.add_done_callback(pass_on)
        outer.add_done_callback(lambda _: inner.cancel())

    def _damaged(self, job: Scatter, kind: str, arrival: Arrival) -> Origin:
        buffer = np.resize(_NOISE, job.size_bytes)  # never one of a request's chunks, so stale bytes are wrong bytes
        self._faults.plan.deliver(kind, self._copier.read(job, arrival.locate()), buffer)
        return Staged(Region(torch.from_numpy(buffer)), 0)
