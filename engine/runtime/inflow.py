"""Brings each chunk within the kernels' reach: mapped already, or read into staging first."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from kvferry.engine.protocol.actions import Scatter
from kvferry.engine.protocol.messages import Key
from kvferry.engine.runtime.copier import Origin, Staged
from kvferry.engine.runtime.planes import Inlet, Planes
from kvferry.transport.arena import Arena

_SLOTS_PER_LINK = 4

Freed = Callable[[], None]


@dataclass(eq=False)
class _Read:
    job: Scatter
    offset: int
    timer: asyncio.TimerHandle
    wanted: bool = True


class Inflow:
    """Calls either `arrived(job, origin, freed)` or `dropped(job)` for each job, and `stalled` for a link that fails.

    A revoked read frees its transfer at once, since it writes no page. Its slot stays out of use until the read ends.
    """

    def __init__(
        self,
        planes: Planes,
        timeout_s: float,
        *,
        arrived: Callable[[Scatter, Origin, Freed | None], None],
        dropped: Callable[[Scatter], None],
        stalled: Callable[[int, str], None],
        on_idle: Callable[[], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._planes = planes
        self._timeout_s = timeout_s
        self._arrived, self._dropped, self._stalled, self._on_idle = arrived, dropped, stalled, on_idle
        self._waiting: dict[int, deque[Scatter]] = {}
        self._slots: dict[int, int] = {}  # the link of each offset in use
        self._reads: dict[Future[None], _Read] = {}
        self.inlets: dict[int, Inlet] = {}
        self.arena = Arena(len(planes.inbound.tensor))

    def fetch(self, job: Scatter) -> None:
        inlet = self.inlets.get(job.link)
        if inlet is None:
            self._dropped(job)
        elif inlet.pool is not None:
            self._arrived(job, inlet.pool, None)
        elif inlet.staging is not None:
            self._arrived(job, Staged(inlet.staging, job.result.offset), None)
        else:
            self._waiting.setdefault(job.link, deque()).append(job)
            self._start_reads()

    def revoke(self, key: Key) -> None:
        jobs = []
        for link, queue in self._waiting.items():
            jobs += [job for job in queue if job.key == key]
            self._waiting[link] = deque(job for job in queue if job.key != key)
        for future, read in self._reads.items():
            if read.job.key == key and read.wanted:
                read.wanted = False
                future.cancel()
                jobs.append(read.job)
        for job in jobs:
            self._dropped(job)

    def detach(self, link: int) -> None:
        inlet = self.inlets.pop(link, None)
        if inlet is not None and inlet.reader is not None:
            inlet.reader.close()
        for job in self._waiting.pop(link, ()):
            self._dropped(job)

    async def close(self) -> None:
        """Close every inlet, and give the reads in progress a moment to fail."""
        for link in list(self.inlets):
            self.detach(link)
        for read in self._reads.values():
            read.timer.cancel()
            read.wanted = False
        for _ in range(50):
            if self._reads:
                await asyncio.sleep(0.01)

    def _start_reads(self) -> None:
        for link, queue in list(self._waiting.items()):
            reader, held = self.inlets[link].reader, list(self._slots.values()).count(link)
            assert reader is not None
            while queue and held < _SLOTS_PER_LINK and not (held and self.arena.used_bytes > self.arena.free_bytes):
                if (offset := self.arena.take(queue[0].size_bytes)) is None:
                    break
                job, held, self._slots[offset] = queue.popleft(), held + 1, link
                timer = self._loop.call_later(self._timeout_s, self._give_up, link)
                future = reader.read(job.result.offset, job.size_bytes, offset)
                self._reads[future] = _Read(job, offset, timer)
                future.add_done_callback(self._post)
                self._waiting[link] = self._waiting.pop(link)  # to the back of the line

    def _post(self, future: Future[None]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._ended, future)

    def _ended(self, future: Future[None]) -> None:
        read = self._reads.pop(future)
        read.timer.cancel()
        error = None if future.cancelled() else future.exception()
        if read.wanted and error is None:
            self._arrived(read.job, Staged(self._planes.inbound, read.offset), partial(self._free, read.offset))
        else:
            if error is not None:
                self._stalled(read.job.link, f"its data connection failed: {error}")
            if read.wanted:
                self._dropped(read.job)
            self._free(read.offset)
        self._on_idle()

    def _give_up(self, link: int) -> None:
        self._stalled(link, f"a chunk took more than {self._timeout_s:g} s")
        self._on_idle()

    def _free(self, offset: int) -> None:
        del self._slots[offset]
        self.arena.give(offset)
        self._start_reads()
