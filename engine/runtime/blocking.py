"""An engine for hosts without a loop. It runs one on a thread of its own, so transfers go on between calls."""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import uvloop

from kvferry.engine.extent import Extent
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.runtime.engine import Engine
from kvferry.engine.runtime.handle import Handle
from kvferry.engine.runtime.options import Keywords
from kvferry.engine.runtime.reporting import Report
from kvferry.engine.verdict import Verdict

if TYPE_CHECKING:
    from kvferry.engine.store.disk import DiskStore

T = TypeVar("T")


class BlockingHandle:
    """A `Handle` whose `result` waits. `done` is cheap enough to poll."""

    def __init__(self, engine: BlockingEngine, handle: Handle) -> None:
        self.id = handle.id
        self._engine = engine
        self._handle = handle
        self._ended = threading.Event()
        handle._on_done = self._ended.set
        if handle.done():
            self._ended.set()

    def done(self) -> bool:
        return self._ended.is_set()

    def result(self, timeout: float | None = None) -> Verdict:
        """Wait for the verdict. After a TimeoutError the transfer goes on, and its pages are still in use."""
        if not self.done():
            self._engine._require_free_to_wait()
        if not self._ended.wait(timeout):
            raise TimeoutError(f"transfer {self.id!r} is not done after {timeout} s")
        return self._handle.result()

    def cancel(self) -> None:
        """Ask for the transfer to end, on every rank of both sides. Its pages are in use until it is done."""
        self._engine._call(self._handle.cancel)

    def start(self, extent: Extent) -> None:
        """Give a queued receive its extent."""
        self._engine._call(partial(self._handle.start, extent), ordered=True)

    def advance(self, tokens: int, meta: Any = None) -> None:
        """Offer the first `tokens` of a send that began with `ready`."""
        self._engine._call(partial(self._handle.advance, tokens, meta), ordered=True)

    def __repr__(self) -> str:
        return repr(self._handle)


class BlockingEngine:
    """The calls and options of `Engine`, from any thread. It starts when it is made; use `with`, or `close`."""

    def __init__(self, pool: KVPool, **options: Unpack[Keywords]) -> None:
        self.pool = pool
        self._engine = Engine(pool, **options)
        self._lock = threading.RLock()  # so that no call is posted to a loop that has stopped
        self._open = True
        self._loop = uvloop.new_event_loop()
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
        if os.getpid() != self._engine._pid:
            return
        with self._lock:
            if self._open:
                self._open = False
                self._loop.call_soon_threadsafe(self._stop.set)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def address(self) -> str:
        return self._engine.address

    @property
    def broken(self) -> bool:
        return self._engine.broken

    def stats(self) -> dict[str, Any]:
        return self._call(self._engine.stats)

    def observe(self, observer: Callable[[Report], None]) -> None:
        """The observer runs on the engine's thread."""
        self._engine.observe(observer)

    def send(
        self, id: str, extent: Extent, *, meta: Any = None, ready: int | None = None, to: DiskStore | None = None
    ) -> BlockingHandle:
        """See `Engine.send`. Returns at once."""
        send = partial(self._engine.send, id, extent, meta=meta, ready=ready, to=to)
        return self._call(lambda: BlockingHandle(self, send()), ordered=True)

    def receive(self, id: str, extent: Extent | None, *, source: str | DiskStore) -> BlockingHandle:
        """See `Engine.receive`. Returns at once."""
        return self._call(lambda: BlockingHandle(self, self._engine.receive(id, extent, source=source)), ordered=True)

    def change_weights(self, model: str) -> None:
        """See `Engine.change_weights`."""
        self._call(partial(self._engine.change_weights, model))

    def settle(self, handles: Iterable[BlockingHandle]) -> list[BlockingHandle]:
        """See `Engine.settle`."""
        self._require_free_to_wait()
        handles = list(handles)
        if not all(isinstance(handle, BlockingHandle) for handle in handles):
            raise ValueError("settle takes handles of this engine only")
        outer = {handle._handle: handle for handle in handles}

        def begin() -> Future[list[Handle]]:
            self._engine._running()
            return asyncio.run_coroutine_threadsafe(self._engine.settle(outer), self._loop)

        return [outer[handle] for handle in self._call(begin).result()]

    def _require_free_to_wait(self) -> None:
        self._engine._require_own_process()
        if threading.current_thread() is self._thread:
            raise RuntimeError("an observer runs on the engine's thread, so it can't wait for that engine")

    def _run(self, started: Future[None]) -> None:
        async def serve() -> None:
            try:
                await self._engine.start()
            except Exception as error:
                started.set_exception(error)
            else:
                started.set_result(None)
            await self._stop.wait()
            await self._engine.close()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())

    def _call(self, call: Callable[[], T], *, ordered: bool = False) -> T:
        """Run on the engine's thread. An `ordered` call follows this thread's device stream, not that one's."""
        self._engine._require_own_process()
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
                self._loop.call_soon_threadsafe(
                    run, self._engine._shell.device.caller_stream() if ordered else nullcontext()
                )
        if posted:
            return outcome.result()
        self._thread.join()
        return call()  # a closed engine either answers or raises, and needs no loop for that
