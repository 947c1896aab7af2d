"""Turns the protocol's jobs into kernel calls. Nothing else reads or writes a pool's pages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from kvferry.engine.copy.device import Device
from kvferry.engine.copy.memory import Bytes, Mapped, Origin, Region, Staged
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.protocol.actions import Job, Scatter
from kvferry.kernels.table import ALIGN_BYTES, Digests, Kernels, Pages


class Copier:
    """Each call blocks until its work has completed on the device, and returns digests that are the caller's own.

    The work follows the device events in `after`.
    """

    def __init__(self, pool: KVPool, kernels: Kernels, direct: Kernels, device: Device, *, readback: bool) -> None:
        """`direct` is for the work that needs no staging."""
        self._pool = Mapped(pool.geometry)
        self._kernels, self._direct = kernels, direct
        self._device = device
        self._readback = readback

    def digest(self, job: Job, after: Sequence[Any]) -> Digests:
        return self._run(after, lambda: self._direct.digest(_pages(job, self._pool), job.rows))

    def gather(self, job: Job, target: Staged, after: Sequence[Any], pool: Mapped | None = None) -> Digests:
        """The job's blocks are those of `pool`, if it is given."""

        def work() -> Digests:
            near = self._near(target)
            digests = self._kernels.gather(_pages(job, pool or self._pool), self._staged(job, near), job.rows)
            if near is not target:
                target.span(job.size_bytes).copy_(near.span(job.size_bytes), non_blocking=True)
            return digests

        return self._run(after, work)

    def scatter(self, job: Scatter, origin: Origin, after: Sequence[Any]) -> Digests:
        def work() -> Digests:
            target = _pages(job, self._pool)
            if isinstance(origin, Mapped):
                return self._direct.scatter(_senders_pages(job, origin), target, job.rows, readback=self._readback)
            near = self._near(origin)
            source = self._staged(job, near)
            if near is not origin:
                near.span(job.size_bytes).copy_(origin.span(job.size_bytes), non_blocking=True)
            return self._kernels.scatter(source, target, job.rows, readback=self._readback)

        return self._run(after, work)

    def read(self, job: Scatter, origin: Origin) -> Bytes:
        """A chunk's bytes, as they would cross a wire."""
        if isinstance(origin, Staged):
            return origin.span(job.size_bytes).cpu().numpy()
        copy = Region(torch.empty(job.size_bytes, dtype=torch.uint8))
        self._kernels.gather(_senders_pages(job, origin), self._staged(job, Staged(copy, 0)), job.rows)
        return copy.tensor.numpy()

    def _run(self, after: Sequence[Any], work: Callable[[], Digests]) -> Digests:
        results: list[Digests] = []
        self._device.wait(self._device.submit(after, lambda: results.append(work())))
        return results[0].copy()

    def _near(self, staged: Staged) -> Staged:
        """The same place if the kernels can address it, or else the device's bounce buffer."""
        bounce = self._device.bounce
        return staged if bounce is None or staged.region.tensor.is_cuda else Staged(bounce, 0)

    def _staged(self, job: Job, staged: Staged) -> Pages:
        table = staged.region.table(self._pool.table(job.route), job.rows.stop - job.rows.start)
        return Pages(table, np.array([staged.offset // ALIGN_BYTES], dtype=np.int64))


def _pages(job: Job, pool: Mapped) -> Pages:
    table = pool.table(job.route)
    return Pages(table, job.blocks, job.rows.start % table.block_rows)


def _senders_pages(job: Scatter, pool: Mapped) -> Pages:
    table = pool.table(job.route)
    return Pages(table, np.frombuffer(bytearray(job.result.blocks), dtype=np.int64), job.rows.start % table.block_rows)
