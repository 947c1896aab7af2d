"""The one owner of every copy, from the protocol's request to its report.

A copy waits for its bytes (a scatter only), then for the caller's stream, and then for its turn on the thread. Whatever
it waits for may still call back after it was revoked, and the table then leaves it as it is. On a GPU a copy is only
launched, and the next can follow while the waiter sleeps until it has completed.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from kvferry.engine.copy.copier import SAMPLE_BYTES, Copier, PendingDigests
from kvferry.engine.copy.device import Mark
from kvferry.engine.copy.gate import StreamGate
from kvferry.engine.copy.memory import Origin, Region, Staged
from kvferry.engine.copy.thread import CopyThread
from kvferry.engine.copy.waiter import DeviceWaiter
from kvferry.engine.protocol.actions import Gather, Job, Scatter
from kvferry.engine.protocol.messages import Area, Key, Role
from kvferry.kernels.table import CALLS_IN_FLIGHT, Digests
from kvferry.transport.threads import wait_uncancellable

log = logging.getLogger("kvferry")

T = TypeVar("T")

INLINE_BYTES = 2 << 20
"""A CPU copy up to this size may run on the loop itself, and this much may run there in one turn of the loop.

That holds the loop for about 0.3 ms, while a trip to the thread and back adds about 0.1 ms to each side's latency.
"""

Work: TypeAlias = Callable[[Sequence[Mark]], PendingDigests]
"""Touches a transfer's pages, after these marks."""

_SAMPLES = Key(Role.RECEIVE, "")  # no transfer has an empty id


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
    on_device: bool = False


@dataclass(eq=False, slots=True)
class _Copy:
    key: Key
    state: CopyState
    size_bytes: int | None  # None keeps it off the loop
    done: Callable[[Digests | None], None]
    work: Work | None = None
    read: asyncio.Future[Arrival] | None = None
    arrival: Arrival | None = None
    on_device: bool = False  # it touches no host memory, so launching it does not block


class CopyQueue:
    """`read` fetches a scatter's bytes. `report` gets each job exactly once, with None if it failed or was revoked."""

    def __init__(
        self,
        copier: Copier,
        gate: StreamGate,
        waiter: DeviceWaiter,
        outbound: Mapping[Area, Region],
        read: Callable[[Scatter], asyncio.Future[Arrival]],
        report: Callable[[Job, Digests | None], None],
        *,
        inline: bool,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._copier = copier
        self._gate, self._waiter = gate, waiter
        self._outbound = outbound
        self._read = read
        self._report = report
        self._inline = inline
        self._inline_bytes = 0  # in this turn of the loop
        self._copies: dict[Key, dict[_Copy, None]] = {}
        self._on_thread: set[_Copy] = set()
        self._launched_here: set[_Copy] = set()
        self._lock = threading.Lock()  # the thread begins a copy while the loop may be revoking it
        self._thread = CopyThread()
        self._one_ended: asyncio.Future[None] | None = None

    def run(self, job: Job) -> None:
        """May report the job before it returns."""
        done = partial(self._report, job)
        if isinstance(job, Scatter):
            copy = self._add(_Copy(job.key, CopyState.READING, job.size_bytes, done))
            read = copy.read = self._read(job)
            self._arrived(copy, job, read) if read.done() else read.add_done_callback(partial(self._arrived, copy, job))
        elif isinstance(job, Gather) and job.offset is not None:
            target = Staged(self._outbound[job.area], job.offset)
            work = partial(self._copier.with_margins, partial(self._copier.gather, job, target), job.margins)
            self._gate_new(
                _Copy(job.key, CopyState.GATED, job.size_bytes, done, work, on_device=target.region.on_device)
            )
        else:
            margins = job.margins if isinstance(job, Gather) else ()
            work = partial(self._copier.with_margins, partial(self._copier.digest, job), margins)
            self._gate_new(_Copy(job.key, CopyState.GATED, job.size_bytes, done, work))

    def submit(self, key: Key, work: Work, done: Callable[[Digests | None], None]) -> None:
        """Queue any work on a transfer's pages, for the thread."""
        self._gate_new(_Copy(key, CopyState.GATED, None, done, work))

    async def digest_sample(self, arrival: Arrival, size_bytes: int = SAMPLE_BYTES) -> Digests | None:
        """Read a sender's sample as a scatter would read a chunk. If cancelled, the arrival is still released."""
        origin, ended = arrival.locate(), self._loop.create_future()
        assert isinstance(origin, Staged)
        work = partial(self._copier.digest_sample, origin, size_bytes)
        self._start(self._add(_Copy(_SAMPLES, CopyState.GATED, size_bytes, ended.set_result, work, arrival=arrival)))
        digests: Digests | None = await asyncio.shield(ended)
        return digests

    def revoke(self, key: Key) -> None:
        """Fail a transfer's copies at once, except those that are touching its pages."""
        for copy in [copy for copy in self._copies.get(key, ()) if self._move(copy, CopyEvent.REVOKED)]:
            self._end(copy, None)

    async def close(self) -> None:
        """Fail the copies that have not begun, and wait for those that have, even if cancelled."""
        await wait_uncancellable(asyncio.create_task(self._close()))

    async def _close(self) -> None:
        while self._copies:  # the end of one can bring on another
            self._one_ended = self._loop.create_future()
            for key in list(self._copies):
                self.revoke(key)
            await self._one_ended
        await self._thread.close()

    def _gate_new(self, copy: _Copy) -> None:
        self._gate.when_reached(copy.key, partial(self._start, self._add(copy)))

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
            copy.on_device = arrival.on_device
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
        elif copy.on_device and not self._on_thread and len(self._launched_here) < CALLS_IN_FLIGHT:
            self._launched_here.add(copy)  # a launch takes about as long as a trip to the thread
            self._perform(copy, marks, self._finished)
        else:
            self._on_thread.add(copy)
            self._thread.put(copy.key, partial(self._perform, copy, marks, self._finished_on_thread))

    def _new_turn(self) -> None:
        self._inline_bytes = 0

    def _perform(
        self, copy: _Copy, marks: Sequence[Mark], finished: Callable[[_Copy, PendingDigests | None], None]
    ) -> None:
        if not self._move(copy, CopyEvent.BEGUN):
            return
        assert copy.work is not None
        pending = _unless_failed(copy, copy.work, marks)
        if pending is None or pending.ready:
            finished(copy, pending)
        else:
            self._waiter.add(self, pending.result, partial(self._finished, copy, pending))

    def _finished_on_thread(self, copy: _Copy, pending: PendingDigests | None) -> None:
        self._loop.call_soon_threadsafe(self._finished, copy, pending)

    def _finished(self, copy: _Copy, pending: PendingDigests | None) -> None:
        self._move(copy, CopyEvent.FINISHED)
        self._end(copy, None if pending is None else _unless_failed(copy, pending.result))

    def _end(self, copy: _Copy, digests: Digests | None) -> None:
        del self._copies[copy.key][copy]
        if not self._copies[copy.key]:
            del self._copies[copy.key]
        self._on_thread.discard(copy)
        self._launched_here.discard(copy)
        if copy.read is not None:
            copy.read.cancel()
        if copy.arrival is not None:
            copy.arrival.release()
        copy.work = copy.arrival = None  # a revoked copy may stay in a queue, and must not keep a peer's memory
        copy.done(digests)
        if self._one_ended is not None and not self._one_ended.done():
            self._one_ended.set_result(None)


def _unless_failed(copy: _Copy, step: Callable[..., T], *arguments: object) -> T | None:
    try:
        return step(*arguments)
    except Exception as error:  # the ledger then finds the rows unwritten
        log.error("a copy for %r failed: %r", copy.key.id, error)
        return None
