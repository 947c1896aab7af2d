"""Turns the protocol's jobs into kernel calls. Nothing else reads or writes a pool's pages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from kvferry.engine.layout.geometry import Geometry
from kvferry.engine.layout.plan import Route
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.protocol.actions import Job, Scatter
from kvferry.engine.runtime.device import Device, Region
from kvferry.kernels.table import ALIGN_BYTES, Digests, Kernels, Pages, Table

Bytes: TypeAlias = npt.NDArray[np.uint8]

_CACHED_TABLES = 1024


class Staged(NamedTuple):
    """A chunk as one dense run, [lane][row][head][item], at an offset that is a multiple of ALIGN_BYTES."""

    region: Region
    offset: int


class Mapped:
    """A pool, with its descriptor tables built once for each route."""

    def __init__(self, geometry: Geometry) -> None:
        self.table: Callable[[Route], Table] = lru_cache(_CACHED_TABLES)(lambda route: geometry.table(route.lanes))


Origin: TypeAlias = Staged | Mapped


class Copier:
    """Each call blocks until its work has completed on the device, and returns digests that are the caller's own."""

    def __init__(self, pool: KVPool, kernels: Kernels, direct: Kernels, device: Device, *, readback: bool) -> None:
        """`direct` is for the work that needs no staging."""
        self._pool = Mapped(pool.geometry)
        self._kernels, self._direct = kernels, direct
        self.device = device
        self._readback = readback
        self._packed = lru_cache(_CACHED_TABLES)(_packed)

    def forget_peers(self) -> None:
        """Drop cached tables, which would keep a lost peer's memory mapped."""
        self._packed.cache_clear()

    def digest(self, job: Job, after: Sequence[Any]) -> Digests:
        return self._run(after, lambda: self._direct.digest(self._pages(job), job.rows))

    def gather(self, job: Job, target: Staged, after: Sequence[Any], pool: KVPool | None = None) -> Digests:
        """The job's blocks are those of `pool`, if it is given."""

        def work() -> Digests:
            near = self._near(target)
            source = self._pages(job) if pool is None else Pages(pool.geometry.table(job.route.lanes), job.blocks)
            digests = self._kernels.gather(source, self._staged(job, near), job.rows)
            if near is not target:
                _span(target, job).copy_(_span(near, job), non_blocking=True)
            return digests

        return self._run(after, work)

    def scatter(self, job: Scatter, origin: Origin, after: Sequence[Any]) -> Digests:
        def work() -> Digests:
            target = self._pages(job)
            if isinstance(origin, Mapped):
                return self._direct.scatter(self._remote(job, origin), target, job.rows, readback=self._readback)
            near = self._near(origin)
            source = self._staged(job, near)
            if near is not origin:
                _span(near, job).copy_(_span(origin, job), non_blocking=True)
            return self._kernels.scatter(source, target, job.rows, readback=self._readback)

        return self._run(after, work)

    def read(self, job: Scatter, origin: Origin) -> Bytes:
        """A chunk's bytes, as they would cross a wire."""
        if isinstance(origin, Staged):
            return _span(origin, job).cpu().numpy()
        copy = Region(torch.empty(job.size_bytes, dtype=torch.uint8))
        target = Pages(_packed(self._pool.table(job.route), job.rows.stop - job.rows.start, copy), _block(0))
        self._kernels.gather(self._remote(job, origin), target, job.rows)
        return copy.tensor.numpy()

    def _run(self, after: Sequence[Any], work: Callable[[], Digests]) -> Digests:
        results: list[Digests] = []
        self.device.wait(self.device.submit(after, lambda: results.append(work())))
        return results[0].copy()

    def _near(self, staged: Staged) -> Staged:
        """The same place if the kernels can address it, or else the device's bounce buffer."""
        bounce = self.device.bounce
        return staged if bounce is None or staged.region.tensor.is_cuda else Staged(bounce, 0)

    def _pages(self, job: Job) -> Pages:
        table = self._pool.table(job.route)
        return Pages(table, job.blocks, job.rows.start % table.block_rows)

    def _remote(self, job: Scatter, pool: Mapped) -> Pages:
        table = pool.table(job.route)
        return Pages(
            table, np.frombuffer(bytearray(job.result.blocks), dtype=np.int64), job.rows.start % table.block_rows
        )

    def _staged(self, job: Job, staged: Staged) -> Pages:
        table = self._packed(self._pool.table(job.route), job.rows.stop - job.rows.start, staged.region)
        return Pages(table, _block(staged.offset))


def _packed(table: Table, rows: int, region: Region) -> Table:
    return table.packed(rows, address=region.tensor.data_ptr(), size_bytes=len(region.tensor), owner=region)


def _block(offset: int) -> npt.NDArray[np.int64]:
    return np.array([offset // ALIGN_BYTES], dtype=np.int64)


def _span(staged: Staged, job: Job) -> torch.Tensor:
    return staged.region.tensor[staged.offset : staged.offset + job.size_bytes]
