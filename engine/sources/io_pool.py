"""The tasks, threads and staging behind one direction of one store."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from kvferry.engine.copy.memory import Region
from kvferry.transport.threads import fulfil, in_thread

log = logging.getLogger("kvferry")

T = TypeVar("T")

_CLOSE_S = 1.5  # how long `close` waits for a store that has stopped answering


class IoPool:
    """Threads start with the first work, and staging takes memory only once it is touched.

    The threads are daemons, unlike a ThreadPoolExecutor's, so that a hung disk can't hold up the process's exit.
    """

    def __init__(self, name: str, threads: int, staging_bytes: int) -> None:
        self._name = f"kvferry-{name}"
        self._size = threads
        self._threads: list[threading.Thread] = []
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.staging = Region.private(staging_bytes)
        self.bytes = self.staging.tensor.numpy()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def run(self, call: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Cancelling the future drops a call that has not begun. One that has runs on."""
        if len(self._threads) < self._size:
            thread = threading.Thread(target=_serve, args=(self._calls,), name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        outcome: Future[T] = Future()
        self._calls.put(partial(fulfil, outcome, partial(call, *arguments)))
        future = asyncio.wrap_future(outcome)
        future.add_done_callback(lambda done: done.cancelled() or done.exception())  # a cancelled waiter never looks
        return future

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for _ in range(self._size):
            self._calls.put(None)
        try:
            async with asyncio.timeout(_CLOSE_S):
                if self._tasks:
                    await asyncio.wait(self._tasks)
                for thread in self._threads:
                    await in_thread(thread.join)
        except TimeoutError:
            log.warning("the store has not answered for %g s, so its thread is left to end by itself", _CLOSE_S)


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    for call in iter(calls.get, None):
        call()
        del call  # it may refer to a whole save
