"""The CPU back end on two threads. One core can't keep enough loads in flight to fill the memory bus."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeAlias

from kvferry.kernels.cpu import CpuKernels

LEAST_BYTES = 1 << 20
"""A smaller call is over before the helper has woken."""

PART_BYTES = 2 << 20
"""Both threads take parts until none is left, so a thread that loses its core delays the call by only one."""

_give_way = ctypes.CDLL(None).sched_yield  # before Python 3.13, os.sched_yield keeps the GIL

_Work: TypeAlias = "tuple[Callable[[int, int], None], list[tuple[int, int]], threading.Lock]"


class PairedKernels(CpuKernels):
    """A helper thread takes some lanes of each call. If it is busy or late, the caller does them all."""

    def __init__(self) -> None:
        super().__init__()
        self._work: SimpleQueue[_Work | None] = SimpleQueue()
        self._helper = threading.Thread(target=self._help, name="kvferry-pair", daemon=True)
        self._helper.start()

    def close(self) -> None:
        self._work.put(None)
        self._helper.join()

    def _cover(self, walk: Callable[[int, int], None], lanes: int, size_bytes: int) -> None:
        if size_bytes < LEAST_BYTES or lanes == 1:
            walk(0, lanes)
            return
        count = min(lanes, max(2, size_bytes // PART_BYTES))
        parts, helping = [(n * lanes // count, (n + 1) * lanes // count) for n in range(count)], threading.Lock()
        try:
            self._work.put((walk, parts, helping))
            _take(walk, parts)
        finally:
            parts.clear()
            helping.acquire()  # the pages are the caller's again only when the helper has left them

    def _help(self) -> None:
        for walk, parts, helping in iter(self._work.get, None):
            if helping.acquire(blocking=False):
                try:
                    _take(walk, parts)
                finally:
                    helping.release()


def _take(walk: Callable[[int, int], None], parts: list[tuple[int, int]]) -> None:
    while True:
        try:
            part = parts.pop()
        except IndexError:
            return
        walk(*part)
        if len(parts) > 1:  # where cores are few, the host's loop would else wait out a whole time slice
            _give_way()
