"""The CPU back end: vectorised numba loops that release the GIL."""

from __future__ import annotations

import functools
import hashlib
import inspect
import logging
from collections.abc import Callable
from typing import cast

import numpy as np
from numba import njit, types
from numba.core.caching import FunctionCache

from kvferry.kernels import cpu_intrinsics, cpu_loops, cpu_prefetch, formula
from kvferry.kernels.cpu_loops import DIGEST, READBACK, STREAM
from kvferry.kernels.table import Column, Digests, Pages, Rows, check

logger = logging.getLogger(__name__)


class CpuKernels:
    """Kernels for host memory. Stateless, so any number of threads may share one."""

    name = "cpu"

    def __init__(self) -> None:
        self._walk = _compile()

    def digest(self, source: Pages, rows: Rows, *, by_head: bool = False) -> Digests:
        check(rows, source, by_head=by_head)
        return self._run(DIGEST, source, source, rows, by_head)

    def gather(self, source: Pages, target: Pages, rows: Rows) -> Digests:
        check(rows, source, target)
        return self._run(STREAM, source, target, rows, False)

    def scatter(self, source: Pages, target: Pages, rows: Rows, *, readback: bool, by_head: bool = False) -> Digests:
        check(rows, source, target, by_head=by_head)
        return self._run(READBACK if readback else STREAM, source, target, rows, by_head)

    def _run(self, mode: int, source: Pages, target: Pages, rows: Rows, by_head: bool) -> Digests:
        digests = np.zeros((rows.cells, source.table.columns(by_head=by_head)), np.uint64)
        source_side = source.table.lanes, source.blocks, source.table.block_rows, source.first
        target_side = target.table.lanes, target.blocks, target.table.block_rows, target.first
        walk = functools.partial(self._walk, mode, *source_side, *target_side, *rows, digests, int(by_head))
        self._cover(walk, len(source.table.lanes), (rows.stop - rows.start) * source.table.row_bytes)
        return digests

    def _cover(self, walk: Callable[[int, int], None], lanes: int, size_bytes: int) -> None:
        """Walk each lane once."""
        walk(0, lanes)


@functools.cache
def _compile() -> Callable[..., None]:
    """Compile the loops for their one signature, or load them from numba's cache."""
    number = types.int64
    side = types.Array(number, 2, "C", readonly=True), types.Array(number, 1, "C", readonly=True), number, number
    signature = types.void(number, *side, *side, number, number, number, types.uint64[:, ::1], *[number] * 3)

    # numba names a cache entry after the function, and notices changes only to that function's own file.
    sources = "".join(map(inspect.getsource, (cpu_intrinsics, cpu_prefetch, formula)))
    cpu_loops.walk.__qualname__ = f"walk_{hashlib.sha256(sources.encode()).hexdigest()[:16]}"
    walk = njit(nogil=True, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)(cpu_loops.walk)
    try:
        walk._cache = _Cache(cpu_loops.walk)  # noqa: SLF001
    except RuntimeError:
        logger.warning("no folder can cache the CPU kernels, so each start compiles them: set NUMBA_CACHE_DIR")
    walk.compile(signature)
    walk.disable_compile()
    nothing = np.zeros((0, len(Column)), np.int64), np.zeros(0, np.int64), 1, 0
    walk(DIGEST, *nothing, *nothing, 0, 0, 1, np.zeros((0, 0), np.uint64), 0, 0, 0)  # the first dispatch takes 8 ms
    return cast(Callable[..., None], walk)


class _Cache(FunctionCache):  # type: ignore[misc]
    """numba's disk cache, except that a hit is quicker and a failure to read or write is only a miss."""

    def load_overload(self, signature: object, context: object) -> object:
        # The base class first imports all of numba's library, 0.23 s that code with no run-time calls does not need.
        try:
            return self._load_overload(signature, context)
        except Exception as error:
            logger.warning("could not load the cached CPU kernels: %r", error)
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:
            logger.warning("could not cache the CPU kernels in %s: %r", self.cache_path, error)
