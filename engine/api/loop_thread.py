"""Runs an engine's loop on a thread of its own, and relays other threads' calls to it."""

from __future__ import annotations

import asyncio
import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import uvloop

from kvferry.engine.api.lifetime import Lifetime

T = TypeVar("T")


class LoopThread:
    """The engine has started by the time this is made."""

    def __init__(self, lifetime: Lifetime) -> None:
        self.lifetime = lifetime
        self._lock = threading.RLock()  # so that no call is posted to a loop that has stopped
        self._open = True
        self.loop = uvloop.new_event_loop()
        self._stop = asyncio.Event()
        started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(started,), name="kvferry-loop", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # or a copy could outlive its pages, and the socket files would stay
        try:
            started.result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Cancel what is pending and free everything, in bounded time. If interrupted, the closing goes on."""
        if self.lifetime.forked:
            return
        with self._lock:
            if self._open:
                self._open = False
                self.loop.call_soon_threadsafe(self._stop.set)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        atexit.unregister(self.close)

    def require_free_to_wait(self) -> None:
        self.lifetime.require_own_process()
        if threading.current_thread() is self._thread:
            raise RuntimeError("an observer runs on the engine's thread, so it can't wait for that engine")

    def _run(self, started: Future[None]) -> None:
        async def serve() -> None:
            try:
                await self.lifetime.start()
            except Exception as error:
                started.set_exception(error)
            else:
                started.set_result(None)
            await self._stop.wait()
            await self.lifetime.close()

        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(serve())

    def call(self, call: Callable[[], T], *, ordered: bool = False) -> T:
        """Run on the engine's thread. An `ordered` call follows this thread's device stream, not that one's."""
        self.lifetime.require_own_process()
        if threading.current_thread() is self._thread:  # from an observer
            return call()
        outcome: Future[T] = Future()

        def run(stream: AbstractContextManager[None]) -> None:
            try:
                with stream:
                    outcome.set_result(call())
            except Exception as error:
                outcome.set_exception(error)

        with self._lock:
            if posted := self._open:
                self.loop.call_soon_threadsafe(run, self._caller_stream() if ordered else nullcontext())
        if posted:
            return outcome.result()
        self._thread.join()
        return call()  # a closed engine either answers or raises, and needs no loop for that

    def _caller_stream(self) -> AbstractContextManager[None]:
        try:
            return self.lifetime.parts.device.caller_stream()
        except RuntimeError:  # it has stopped after an internal error, which the call will report
            return nullcontext()
