"""The tasks, threads and staging behind one direction of one store."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from kvferry.engine.copy.device import Device
from kvferry.engine.copy.memory import Region
from kvferry.transport.threads import in_thread

log = logging.getLogger("kvferry")

T = TypeVar("T")

_CLOSE_S = 1.5  # how long `close` waits for a store that has stopped answering


class _Call(NamedTuple):
    work: Callable[[], Any]
    abandoned: Callable[[], None] | None


class IoPool:
    """Threads start with the first work, and staging takes memory only once it is touched, or pinned for a GPU.

    A hung disk can't hold up the process's exit: the threads are daemons, unlike a ThreadPoolExecutor's, and a task
    that waits for one can always be cancelled. `on_quiet` is called whenever the last task or call has ended.
    """

    def __init__(
        self, name: str, threads: int, device: Device, staging_bytes: int, on_quiet: Callable[[], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._name = f"kvferry-{name}"
        self._size = threads
        self._on_quiet: Callable[[], object] = on_quiet
        self._threads: list[threading.Thread] = []
        self._changed = threading.Condition()
        self._queued: OrderedDict[asyncio.Future[Any], _Call] = OrderedDict()
        self._closed = False
        self._call_count = 0
        self._tasks: set[asyncio.Task[Any]] = set()
        self.staging = Region.private(staging_bytes)
        self.bytes = self.staging.tensor.numpy()
        self._pinning = threading.Lock()
        self._pin: Callable[[], None] | None = partial(device.pin, self.staging)

    @property
    def quiet(self) -> bool:
        return not self._tasks and not self._call_count

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def run(
        self, call: Callable[..., T], *arguments: Any, abandoned: Callable[[], None] | None = None
    ) -> asyncio.Future[T]:
        """Cancelling the future drops the call, unless it has begun. `abandoned` is told when it can run no more."""
        if len(self._threads) < self._size:
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        future = self._loop.create_future()
        future.add_done_callback(self._drop_if_cancelled)
        self._call_count += 1
        with self._changed:
            self._queued[future] = _Call(partial(call, *arguments), abandoned)
            self._changed.notify()
        return future

    async def close(self) -> None:
        quiet = asyncio.Event()
        self._on_quiet = quiet.set
        for task in self._tasks:
            task.cancel()
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        try:
            async with asyncio.timeout(_CLOSE_S):
                if not self.quiet:
                    await quiet.wait()
        except TimeoutError:
            log.warning("the store has not answered for %g s, so its thread is left to end by itself", _CLOSE_S)
        else:
            for thread in self._threads:
                await in_thread(thread.join)

    def _task_ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if self.quiet:
            self._on_quiet()

    def _drop_if_cancelled(self, future: asyncio.Future[Any]) -> None:
        """At once, or the calls for a hung disk would pile up, each with its prompt."""
        if not future.cancelled():
            future.exception()  # a waiter that was cancelled meanwhile never looks
            return
        with self._changed:
            call = self._queued.pop(future, None)
        if call is not None:
            self._call_ended(future, call, None, None)

    def _call_ended(self, future: asyncio.Future[Any], call: _Call, result: Any, error: Exception | None) -> None:
        self._call_count -= 1
        if future.cancelled():
            if call.abandoned is not None:
                call.abandoned()
        elif error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
        if self.quiet:
            self._on_quiet()

    def _serve(self) -> None:
        with self._pinning:
            if self._pin is not None:
                self._pin()
                self._pin = None
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """A function of its own, so that a waiting thread refers to nothing of its last call."""
        with self._changed:
            self._changed.wait_for(lambda: self._queued or self._closed)
            if not self._queued:
                return False
            future, call = self._queued.popitem(last=False)
        try:
            ended = partial(self._call_ended, future, call, call.work(), None)
        except Exception as error:
            ended = partial(self._call_ended, future, call, None, error)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(ended)
        del ended  # an error's traceback refers to this frame
        return True
