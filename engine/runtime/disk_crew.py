"""The tasks, threads and staging behind one direction of a disk peer."""

from __future__ import annotations

import asyncio
import logging
import mmap
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch

from kvferry.engine.runtime.device import Region
from kvferry.transport.threads import in_thread

log = logging.getLogger("kvferry")

T = TypeVar("T")

_CLOSE_S = 1.5  # how long `close` waits for a disk that has stopped answering


class Crew:
    """Threads start with the first work, and staging takes memory only once it is touched."""

    def __init__(self, name: str, threads: int, staging_bytes: int) -> None:
        self._executor = ThreadPoolExecutor(threads, f"kvferry-{name}")
        self._tasks: set[asyncio.Task[Any]] = set()
        memory = mmap.mmap(-1, staging_bytes, mmap.MAP_PRIVATE)
        with suppress(OSError):  # a refusal only costs speed
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = np.frombuffer(memory, np.uint8)
        self.staging = Region(torch.from_numpy(self.bytes))

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def run(self, call: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Cancelling the future drops a call that has not begun. One that has runs on."""
        future = asyncio.wrap_future(self._executor.submit(call, *arguments))
        future.add_done_callback(lambda done: done.cancelled() or done.exception())  # a cancelled waiter never looks
        return future

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        try:
            async with asyncio.timeout(_CLOSE_S):
                if self._tasks:
                    await asyncio.wait(self._tasks)
                await in_thread(self._executor.shutdown)
        except TimeoutError:
            self._executor.shutdown(wait=False, cancel_futures=True)
            log.warning("the disk has not answered for %g s, so its thread is left to end by itself", _CLOSE_S)
