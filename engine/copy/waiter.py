"""Tells the loop when work on a device has completed. A device event has no descriptor, so a thread sleeps on it."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple


class _Wait(NamedTuple):
    block: Callable[[], object]
    then: Callable[[], None]


class DeviceWaiter:
    """A stream's events complete in order, so each stream with work pending takes one thread.

    A wait can't be interrupted. The threads are therefore daemons, and one on a stream that hangs outlives `close`.
    """

    def __init__(self, threads: int) -> None:
        """More threads start as they are needed."""
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._waits: dict[Hashable, deque[_Wait]] = {}
        self._unserved: SimpleQueue[Hashable] = SimpleQueue()
        self._thread_count = 0
        for _ in range(threads):
            self._start_thread()

    def add(self, stream: Hashable, block: Callable[[], object], then: Callable[[], None]) -> None:
        """From any thread. Once `block` has returned or raised, `then` runs on the loop."""
        with self._lock:
            if stream not in self._waits:
                self._waits[stream] = deque()
                self._unserved.put(stream)
                if len(self._waits) > self._thread_count:
                    with suppress(RuntimeError):  # out of threads, so this stream waits for another's
                        self._start_thread()
            self._waits[stream].append(_Wait(block, then))

    def close(self) -> None:
        for _ in range(self._thread_count):
            self._unserved.put(None)

    def _start_thread(self) -> None:
        threading.Thread(target=self._serve, name="kvferry-wait", daemon=True).start()
        self._thread_count += 1

    def _serve(self) -> None:
        for stream in iter(self._unserved.get, None):
            while self._serve_one(stream):
                pass

    def _serve_one(self, stream: Hashable) -> bool:
        with self._lock:
            if not self._waits[stream]:
                del self._waits[stream]
                return False
            block, then = self._waits[stream].popleft()
        with suppress(Exception):  # a device's error stays, so the copy that comes next reports it
            block()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(then)
        return True
