"""Turns the protocol's jobs into kernel calls. Nothing else reads or writes a pool's pages."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch

from kvferry.engine.copy.device import Device, Mark
from kvferry.engine.copy.memory import Bytes, Mapped, Origin, Region, Staged
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.protocol.actions import Audit, Job, Scatter
from kvferry.kernels.table import ALIGN_BYTES, CALLS_IN_FLIGHT, Digests, Kernels, Pages, Rows, Table
from kvferry.transport.arena import FIRST_BYTE

SAMPLE_BYTES = FIRST_BYTE
"""Outbound staging begins with this many random bytes, by which a receiver proves its path. No chunk lies there."""

_SAMPLE_LANE = Table(
    np.array([[0, 0, 0, 0, 1, 1, 256, 1, 0]]), block_rows=1, block_count=1, bounds=(0, 256), owner=None
)


class PendingDigests:
    """The result of a copy that a device may still be doing. Any thread may ask for it."""

    def __init__(self, digests: Digests, wait: Callable[[], None] | None) -> None:
        self._digests, self._wait = digests, wait
        self._lock = threading.Lock()

    @property
    def ready(self) -> bool:
        return self._wait is None

    def result(self) -> Digests:
        """Blocks until the copy has completed. The digests are the caller's own."""
        with self._lock:
            if self._wait is not None:
                self._wait()
                self._digests, self._wait = self._digests.copy(), None
        return self._digests


class JoinedDigests(PendingDigests):
    """The cells of several copies, one after another."""

    def __init__(self, parts: Sequence[PendingDigests]) -> None:
        self._parts = parts

    @property
    def ready(self) -> bool:
        return all(part.ready for part in self._parts)

    def result(self) -> Digests:
        return np.concatenate([part.result() for part in self._parts])


class Copier:
    """Each call queues its work behind the marks in `after`. It blocks only while the device has its fill of calls."""

    def __init__(self, pool: KVPool, kernels: Kernels, direct: Kernels, device: Device, *, readback: bool) -> None:
        """`direct` is for the work that needs no staging."""
        self._pool = Mapped(pool.geometry)
        self._kernels, self._direct = kernels, direct
        self._device = device
        self._readback = readback
        self._in_flight: deque[PendingDigests] = deque()

    def digest(self, job: Job, after: Sequence[Mark]) -> PendingDigests:
        by_head = isinstance(job, Audit) and job.by_head
        return self._run(after, lambda: self._direct.digest(_pages(job, self._pool), job.rows, by_head=by_head))

    def with_margins(
        self, work: Callable[[Sequence[Mark]], PendingDigests], margins: Sequence[Job], after: Sequence[Mark]
    ) -> PendingDigests:
        return JoinedDigests([work(after), *(self.digest(job, after) for job in margins)]) if margins else work(after)

    def gather(self, job: Job, target: Staged, after: Sequence[Mark], pool: Mapped | None = None) -> PendingDigests:
        """The job's blocks are those of `pool`, if it is given."""
        return self._run(after, partial(self._gather, job, _pages(job, pool or self._pool), target))

    def scatter(self, job: Scatter, origin: Origin, after: Sequence[Mark]) -> PendingDigests:
        def work() -> Digests:
            target = _pages(job, self._pool)
            if isinstance(origin, Mapped):
                kernels, source = self._direct, _senders_pages(job, origin)
            else:
                near = self._bring_near(origin, job.size_bytes)
                kernels, source = self._kernels, self._dense(target.table, job.rows, near)
            return kernels.scatter(source, target, job.rows, readback=self._readback, by_head=job.by_head)

        return self._run(after, work)

    def read(self, job: Scatter, origin: Origin) -> Bytes:
        """A chunk's bytes, as they would cross a wire. It blocks."""
        if isinstance(origin, Mapped):
            source = _senders_pages(job, origin)
        elif origin.region.on_device:
            source = self._dense(self._pool.table(job.route), job.rows, origin)
        else:
            return origin.span(job.size_bytes).numpy()
        copy = Region(torch.empty(job.size_bytes, dtype=torch.uint8))
        self._run((), partial(self._gather, job, source, Staged(copy, 0))).result()
        return copy.tensor.numpy()

    def write_sample(self, sample: bytes, staging: Region, pattern: torch.Tensor, pattern_at: int) -> PendingDigests:
        def work() -> Digests:
            staged = Staged(staging, 0)
            staged.span(SAMPLE_BYTES).copy_(torch.frombuffer(bytearray(sample), dtype=torch.uint8))
            Staged(staging, pattern_at).span(len(pattern)).copy_(pattern)
            return self._digest_sample(staged, SAMPLE_BYTES)

        return self._run((), work)

    def digest_sample(self, origin: Staged, size_bytes: int, after: Sequence[Mark]) -> PendingDigests:
        return self._run(after, partial(self._digest_sample, origin, size_bytes))

    def _run(self, after: Sequence[Mark], work: Callable[[], Digests]) -> PendingDigests:
        self._keep_in_flight(CALLS_IN_FLIGHT - 1)  # this call will write where the oldest one has its digests
        results: list[Digests] = []
        try:
            event = self._device.submit(after, lambda: results.append(work()))
        except BaseException:
            self._keep_in_flight(0)  # it may have taken its turn of the kernels' buffers
            raise
        if event is None:
            return PendingDigests(results[0], None)
        self._in_flight.append(pending := PendingDigests(results[0], partial(self._device.wait, event)))
        return pending

    def _keep_in_flight(self, count: int) -> None:
        while len(self._in_flight) > count:
            with suppress(Exception):  # its owner is told
                self._in_flight.popleft().result()

    def _gather(self, job: Job, source: Pages, target: Staged) -> Digests:
        near = self._near(target)
        digests = self._kernels.gather(source, self._dense(self._pool.table(job.route), job.rows, near), job.rows)
        if near is not target:
            target.span(job.size_bytes).copy_(near.span(job.size_bytes), non_blocking=True)
        return digests

    def _digest_sample(self, origin: Staged, size_bytes: int) -> Digests:
        rows = Rows(0, size_bytes // 256, size_bytes // SAMPLE_BYTES)
        return self._kernels.digest(self._dense(_SAMPLE_LANE, rows, self._bring_near(origin, size_bytes)), rows)

    def _near(self, staged: Staged) -> Staged:
        """The same place if the kernels can address it, or else the bounce buffer, which the stream uses in turn."""
        bounce = self._device.bounce
        return staged if bounce is None or staged.region.on_device else Staged(bounce, 0, staged.by_buffer)

    def _bring_near(self, origin: Staged, size_bytes: int) -> Staged:
        if (near := self._near(origin)) is not origin:
            near.span(size_bytes).copy_(origin.span(size_bytes), non_blocking=True)
        return near

    @staticmethod
    def _dense(lanes: Table, rows: Rows, staged: Staged) -> Pages:
        table = staged.region.table(lanes, rows.stop - rows.start, staged.by_buffer)
        return Pages(table, np.array([staged.offset // ALIGN_BYTES], dtype=np.int64))


def _pages(job: Job, pool: Mapped) -> Pages:
    table = pool.table(job.route)
    return Pages(table, job.blocks, job.rows.start % table.block_rows)


def _senders_pages(job: Scatter, pool: Mapped) -> Pages:
    table = pool.table(job.route)
    return Pages(table, np.frombuffer(bytearray(job.result.blocks), dtype=np.int64), job.rows.start % table.block_rows)
