"""The one thread that does bulk copies, so that the host's loop does none."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from kvferry.engine.protocol.messages import Key
from kvferry.kernels.table import Digests
from kvferry.transport.threads import outlast

log = logging.getLogger("kvferry")

SHORT_BYTES = 2 << 20
"""A copy up to this size may run on the loop itself, and this much may run there in one turn.

That holds the loop for about 0.3 ms, while a trip to the thread and back adds about 0.1 ms to each side's latency.
"""


class Task(NamedTuple):
    """`done` runs on the loop, with None if the work raised or was revoked."""

    key: Key
    size_bytes: int
    work: Callable[[], Digests]
    done: Callable[[Digests | None], None]


class Worker:
    """Transfers take turns, a task each. `on_idle` runs on the loop after a batch of `done` calls."""

    def __init__(self, on_idle: Callable[[], None], *, short_cuts: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_idle = on_idle
        self._short_bytes = SHORT_BYTES if short_cuts else 0
        self._allowance = self._short_bytes
        self._queues: dict[Key, deque[Task]] = {}
        self._changed = threading.Condition()
        self._closing = False
        self._stopped: asyncio.Future[None] = self._loop.create_future()
        self._thread = threading.Thread(target=self._serve, name="kvferry-copy", daemon=True)
        self._thread.start()

    def new_turn(self) -> None:
        self._allowance = self._short_bytes

    def submit(self, task: Task) -> None:
        """May call `done` before it returns."""
        if task.size_bytes <= self._allowance:
            self._allowance -= task.size_bytes
            task.done(_attempt(task))
            return
        with self._changed:
            self._queues.setdefault(task.key, deque()).append(task)
            self._changed.notify()

    def revoke(self, key: Key) -> None:
        """Fail this transfer's tasks that have not begun."""
        with self._changed:
            tasks = self._queues.pop(key, ())
        for task in tasks:
            task.done(None)

    async def close(self) -> None:
        """Drop the tasks that have not begun, and wait for the one that has, even if cancelled."""
        with self._changed:
            self._closing = True
            self._queues.clear()
            self._changed.notify()
        await outlast(self._stopped)
        self._thread.join()

    def _serve(self) -> None:
        with suppress(RuntimeError):  # the host closed its loop with the engine open
            while self._serve_one():
                pass
            self._loop.call_soon_threadsafe(self._stopped.set_result, None)

    def _serve_one(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queues or self._closing)
            if self._closing:
                return False
            queue = self._queues.pop(key := next(iter(self._queues)))
            task = queue.popleft()
            if queue:
                self._queues[key] = queue
        self._loop.call_soon_threadsafe(self._report, task, _attempt(task))
        return True

    def _report(self, task: Task, digests: Digests | None) -> None:
        task.done(digests)
        self._on_idle()


def _attempt(task: Task) -> Digests | None:
    try:
        return task.work()
    except Exception as error:  # the ledger then finds the rows unwritten
        log.error("a copy for %r failed: %r", task.key.id, error)
        return None
