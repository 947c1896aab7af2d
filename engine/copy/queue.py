"""The one owner of every copy, from the protocol's request to its report.

A copy waits for its bytes (a scatter only), then for the caller's stream, and then for its turn on the thread. Whatever
it waits for may still call back after it was revoked, and the table then leaves it as it is.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from kvferry.engine.copy.copier import Copier
from kvferry.engine.copy.gate import StreamGate
from kvferry.engine.copy.memory import Origin, Region, Staged
from kvferry.engine.copy.thread import CopyThread
from kvferry.engine.protocol.actions import Gather, Job, Scatter
from kvferry.engine.protocol.messages import Key
from kvferry.kernels.table import Digests

log = logging.getLogger("kvferry")

INLINE_BYTES = 2 << 20
"""A CPU copy up to this size may run on the loop itself, and this much may run there in one turn of the loop.

That holds the loop for about 0.3 ms, while a trip to the thread and back adds about 0.1 ms to each side's latency.
"""

Work: TypeAlias = Callable[[Sequence[Any]], Digests]
"""Touches a transfer's pages, after these device events."""


class CopyState(StrEnum):
    READING = auto()
    GATED = auto()
    QUEUED = auto()
    RUNNING = auto()
    ENDED = auto()


class CopyEvent(StrEnum):
    ARRIVED = auto()
    STREAM_REACHED = auto()
    BEGUN = auto()
    FINISHED = auto()
    REVOKED = auto()  # or its bytes could not be read


COPY = {
    (CopyState.READING, CopyEvent.ARRIVED): CopyState.GATED,
    (CopyState.READING, CopyEvent.REVOKED): CopyState.ENDED,
    (CopyState.GATED, CopyEvent.STREAM_REACHED): CopyState.QUEUED,
    (CopyState.GATED, CopyEvent.REVOKED): CopyState.ENDED,
    (CopyState.QUEUED, CopyEvent.BEGUN): CopyState.RUNNING,
    (CopyState.QUEUED, CopyEvent.REVOKED): CopyState.ENDED,
    (CopyState.RUNNING, CopyEvent.REVOKED): CopyState.RUNNING,  # it is touching pages, so its transfer must wait
    (CopyState.RUNNING, CopyEvent.FINISHED): CopyState.ENDED,
    **{(CopyState.ENDED, event): CopyState.ENDED for event in CopyEvent},
}


class Arrival(NamedTuple):
    """A chunk within the kernels' reach. `locate` is called just before the copy, and `release` once after it."""

    locate: Callable[[], Origin]
    release: Callable[[], None] = lambda: None


@dataclass(eq=False, slots=True)
class _Copy:
    key: Key
    state: CopyState
    size_bytes: int | None  # None keeps it off the loop
    done: Callable[[Digests | None], None]
    work: Work | None = None
    read: asyncio.Future[Arrival] | None = None
    arrival: Arrival | None = None


class CopyQueue:
    """`read` fetches a scatter's bytes. `report` gets each job exactly once, with None if it failed or was revoked."""

    def __init__(
        self,
        copier: Copier,
        gate: StreamGate,
        outbound: Region,
        read: Callable[[Scatter], asyncio.Future[Arrival]],
        report: Callable[[Job, Digests | None], None],
        *,
        inline: bool,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._copier = copier
        self._gate = gate
        self._outbound = outbound
        self._read = read
        self._report = report
        self._inline = inline
        self._inline_bytes = 0  # in this turn of the loop
        self._copies: dict[Key, dict[_Copy, None]] = {}
        self._lock = threading.Lock()  # the thread begins a copy while the loop may be revoking it
        self._thread = CopyThread()

    def run(self, job: Job) -> None:
        """May report the job before it returns."""
        done = partial(self._report, job)
        if isinstance(job, Scatter):
            copy = self._add(_Copy(job.key, CopyState.READING, job.size_bytes, done))
            read = copy.read = self._read(job)
            self._arrived(copy, job, read) if read.done() else read.add_done_callback(partial(self._arrived, copy, job))
        elif isinstance(job, Gather) and job.offset is not None:
            self.submit(
                job.key, partial(self._copier.gather, job, Staged(self._outbound, job.offset)), done, job.size_bytes
            )
        else:
            self.submit(job.key, partial(self._copier.digest, job), done, job.size_bytes)

    def submit(
        self, key: Key, work: Work, done: Callable[[Digests | None], None], size_bytes: int | None = None
    ) -> None:
        """Queue any work on a transfer's pages."""
        copy = self._add(_Copy(key, CopyState.GATED, size_bytes, done, work))
        self._gate.when_reached(key, partial(self._start, copy))

    def revoke(self, key: Key) -> None:
        """Fail a transfer's copies at once, except one that is touching its pages."""
        for copy in [copy for copy in self._copies.get(key, ()) if self._move(copy, CopyEvent.REVOKED)]:
            self._end(copy, None)

    async def close(self) -> None:
        """Fail the copies that have not begun, and wait for the one that has, even if cancelled."""
        for key in list(self._copies):
            self.revoke(key)
        await self._thread.close()

    def _add(self, copy: _Copy) -> _Copy:
        self._copies.setdefault(copy.key, {})[copy] = None
        return copy

    def _move(self, copy: _Copy, event: CopyEvent) -> bool:
        """The one place where a copy's state changes. False if the event came too late to matter."""
        with self._lock:
            before, copy.state = copy.state, COPY[copy.state, event]
            return copy.state is not before

    def _arrived(self, copy: _Copy, job: Scatter, read: asyncio.Future[Arrival]) -> None:
        copy.read = None
        if read.cancelled():
            if self._move(copy, CopyEvent.REVOKED):
                self._end(copy, None)
        elif self._move(copy, CopyEvent.ARRIVED):
            arrival = copy.arrival = read.result()
            copy.work = lambda after: self._copier.scatter(job, arrival.locate(), after)
            self._gate.when_reached(copy.key, partial(self._start, copy))
        else:
            read.result().release()

    def _start(self, copy: _Copy) -> None:
        if not self._move(copy, CopyEvent.STREAM_REACHED):
            return
        marks = self._gate.marks(copy.key)
        if self._inline and copy.size_bytes is not None and self._inline_bytes + copy.size_bytes <= INLINE_BYTES:
            if not self._inline_bytes:
                self._loop.call_soon(self._new_turn)
            self._inline_bytes += copy.size_bytes
            self._perform(copy, marks, self._finished)
        else:
            self._thread.put(copy.key, partial(self._perform, copy, marks, self._finished_on_thread))

    def _new_turn(self) -> None:
        self._inline_bytes = 0

    def _perform(self, copy: _Copy, marks: Sequence[Any], finished: Callable[[_Copy, Digests | None], None]) -> None:
        if not self._move(copy, CopyEvent.BEGUN):
            return
        assert copy.work is not None
        try:
            digests = copy.work(marks)
        except Exception as error:  # the ledger then finds the rows unwritten
            log.error("a copy for %r failed: %r", copy.key.id, error)
            digests = None
        finished(copy, digests)

    def _finished_on_thread(self, copy: _Copy, digests: Digests | None) -> None:
        self._loop.call_soon_threadsafe(self._finished, copy, digests)

    def _finished(self, copy: _Copy, digests: Digests | None) -> None:
        self._move(copy, CopyEvent.FINISHED)
        self._end(copy, digests)

    def _end(self, copy: _Copy, digests: Digests | None) -> None:
        del self._copies[copy.key][copy]
        if not self._copies[copy.key]:
            del self._copies[copy.key]
        if copy.read is not None:
            copy.read.cancel()
        if copy.arrival is not None:
            copy.arrival.release()
        copy.work = copy.arrival = None  # a revoked copy may stay in a queue, and must not keep a peer's memory
        copy.done(digests)
