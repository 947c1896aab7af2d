"""An engine for hosts without a loop. It runs one on a thread of its own, so transfers go on between calls."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, Unpack

import torch

from kvferry.engine.api.engine import Engine
from kvferry.engine.api.handle import Handle, transfer_of
from kvferry.engine.api.loop_thread import LoopThread
from kvferry.engine.api.options import Keywords
from kvferry.engine.extent import Blocks, Extent
from kvferry.engine.layout.checks import MAX_SECONDS, as_float
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.reuse.cache import PrefixCache, drop_prefixes, index_of
from kvferry.engine.reuse.scrub import Scrubbed
from kvferry.engine.sources.directory import Directory
from kvferry.engine.sources.interface import Store
from kvferry.engine.telemetry.reporting import Report
from kvferry.engine.verdict import Verdict


class BlockingHandle:
    """A `Handle` whose `result` waits. `done` is cheap enough to poll."""

    def __init__(self, thread: LoopThread, handle: Handle) -> None:
        self.id = handle.id
        self._thread = thread
        self._handle = handle
        self._ended = threading.Event()
        transfer_of(handle, thread.lifetime).on_end = self._ended.set
        if handle.done():
            self._ended.set()

    def done(self) -> bool:
        return self._ended.is_set()

    def fetching(self) -> bool:
        """See `Handle.fetching`. It is cheap enough to poll."""
        return self._handle.fetching()

    def result(self, timeout: float | None = None) -> Verdict:
        """Wait for the verdict. After a TimeoutError the transfer goes on, and its pages are still in use."""
        if timeout is not None:
            timeout = min(as_float("timeout", timeout), MAX_SECONDS)
        if not self.done():
            self._thread.require_free_to_wait()
        if not self._ended.wait(timeout):
            raise TimeoutError(f"transfer {self.id!r} is not done after {timeout} s")
        return self._handle.result()

    def cancel(self) -> None:
        """Ask for the transfer to end, on every rank of both sides. Its pages are in use until it is done."""
        self._thread.call(self._handle.cancel)

    def start(self, extent: Extent) -> None:
        """Give a queued receive its extent."""
        self._thread.call(partial(self._handle.start, extent), ordered=True)

    def advance(
        self, tokens: int, meta: Any = None, *, after: torch.cuda.Event | None = None, blocks: Blocks | None = None
    ) -> None:
        """Offer the first `tokens` of a send that began with `ready`."""
        self._thread.call(partial(self._handle.advance, tokens, meta, after=after, blocks=blocks), ordered=True)

    def __repr__(self) -> str:
        return repr(self._handle)


class BlockingEngine:
    """The calls and options of `Engine`, from any thread. It starts when it is made; use `with`, or `close`."""

    def __init__(self, pool: KVPool, **options: Unpack[Keywords]) -> None:
        self.pool = pool
        self._engine = Engine(pool, **options)
        self._thread = LoopThread(self._engine._lifetime)  # noqa: SLF001

    def close(self) -> None:
        """Cancel what is pending and free everything, in bounded time. If interrupted, the closing goes on."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def address(self) -> str:
        return self._engine.address

    @property
    def incarnation(self) -> str | None:
        return self._engine.incarnation

    @property
    def broken(self) -> bool:
        return self._engine.broken

    @property
    def closed(self) -> bool:
        return self._engine.closed

    def stats(self) -> dict[str, Any]:
        return self._engine.stats()

    def observe(self, observer: Callable[[Report], None]) -> None:
        """The observer runs on the engine's thread."""
        self._engine.observe(observer)

    def send(
        self,
        id: str,
        extent: Extent,
        *,
        meta: Any = None,
        ready: int | None = None,
        to: Store | None = None,
        after: torch.cuda.Event | None = None,
        label: str | None = None,
    ) -> BlockingHandle:
        """See `Engine.send`. Returns at once."""
        send = partial(self._engine.send, id, extent, meta=meta, ready=ready, to=to, after=after, label=label)
        return self._thread.call(lambda: BlockingHandle(self._thread, send()), ordered=True)

    def receive(
        self,
        id: str,
        extent: Extent | None,
        *,
        source: str | Store,
        incarnation: str | None = None,
        label: str | None = None,
    ) -> BlockingHandle:
        """See `Engine.receive`. Returns at once."""
        receive = partial(self._engine.receive, id, extent, source=source, incarnation=incarnation, label=label)
        return self._thread.call(lambda: BlockingHandle(self._thread, receive()), ordered=True)

    def fetch(
        self, id: str, extent: Extent, *, sources: Iterable[str | Store | Directory], label: str | None = None
    ) -> BlockingHandle:
        """See `Engine.fetch`. Returns at once."""
        fetch = partial(self._engine.fetch, id, extent, sources=sources, label=label)
        return self._thread.call(lambda: BlockingHandle(self._thread, fetch()), ordered=True)

    def scrub(self, cache: PrefixCache) -> Scrubbed:
        """See `Engine.scrub`. Call it on the cache's own thread, which it blocks."""
        self._thread.require_free_to_wait()
        index, ended = index_of(cache), threading.Event()

        def begin() -> asyncio.Task[list[int]]:
            scrubbing = self._thread.lifetime.scrub(index)
            scrubbing.add_done_callback(lambda _: ended.set())
            return scrubbing

        scrubbing = self._thread.call(begin, ordered=True)
        ended.wait()
        return drop_prefixes(cache, set(scrubbing.result()))

    def change_weights(self, model: str) -> None:
        """See `Engine.change_weights`."""
        self._thread.call(partial(self._engine.change_weights, model))

    def settle(self, handles: Iterable[BlockingHandle]) -> list[BlockingHandle]:
        """See `Engine.settle`."""
        self._thread.require_free_to_wait()
        handles = list(handles)
        if not all(isinstance(handle, BlockingHandle) for handle in handles):
            raise ValueError("settle takes handles of this engine only")
        outer = {handle._handle: handle for handle in handles}  # noqa: SLF001

        def begin() -> Future[list[Handle]]:
            self._thread.lifetime.running()
            return asyncio.run_coroutine_threadsafe(self._engine.settle(outer), self._thread.loop)

        return [outer[handle] for handle in self._thread.call(begin).result()]
