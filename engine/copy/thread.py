"""The one thread that does bulk copies, so that the host's loop does none."""

from __future__ import annotations

import asyncio
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from contextlib import suppress

from kvferry.transport.threads import wait_uncancellable


class CopyThread:
    """Runs calls in turns: one of each owner that has any waiting, and then the next of each."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queues: OrderedDict[Hashable, deque[Callable[[], None]]] = OrderedDict()
        self._changed = threading.Condition()
        self._closing = False
        self._stopped: asyncio.Future[None] = self._loop.create_future()
        self._thread = threading.Thread(target=self._serve, name="kvferry-copy", daemon=True)
        self._thread.start()

    def put(self, owner: Hashable, call: Callable[[], None]) -> None:
        with self._changed:
            if not self._closing:
                self._queues.setdefault(owner, deque()).append(call)
                self._changed.notify()

    async def close(self) -> None:
        """Drop the calls that have not begun, and wait for the one that has, even if cancelled."""
        with self._changed:
            self._closing = True
            self._queues.clear()
            self._changed.notify()
        await wait_uncancellable(self._stopped)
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
            owner, queue = self._queues.popitem(last=False)
            call = queue.popleft()
            if queue:
                self._queues[owner] = queue
        call()
        return True
