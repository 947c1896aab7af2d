"""The caller's hold on one transfer."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kvferry.engine.extent import Extent, Snapshot
from kvferry.engine.protocol.messages import Key
from kvferry.engine.runtime.occupancy import Use
from kvferry.engine.verdict import Verdict

if TYPE_CHECKING:
    from kvferry.engine.runtime.engine import Engine


class Handle:
    """Await it for the verdict. Once it is done, by any route, its pages are no longer touched.

    Cancelling a task that awaits it cancels the transfer, and the task's CancelledError waits until it is done.
    """

    def __init__(self, engine: Engine, key: Key, peer: str) -> None:
        self.id = key.id
        self._engine = engine
        self._key = key
        self._peer = peer
        self._extent: Extent | None = None
        self._snapshot: Snapshot | None = None
        self._use: Use | None = None
        self._started = False
        self._ready = self._length = 0  # of a send
        self._number = 1 << 63  # of its decision; a repeated id has none
        self._verdict: Verdict | None = None
        self._ended = asyncio.Event()
        self._on_done: Callable[[], None] | None = None

    def done(self) -> bool:
        return self._verdict is not None

    def result(self) -> Verdict:
        """The verdict of a transfer that is done."""
        if self._verdict is None:
            raise asyncio.InvalidStateError(f"transfer {self.id!r} is not done; await its handle")
        return self._verdict

    def cancel(self) -> None:
        """Ask for the transfer to end, on every rank of both sides. Its pages are in use until it is done."""
        if not self.done():
            self._engine._cancel(self)

    def start(self, extent: Extent) -> None:
        """Give a queued receive its extent. Its `timeout_s` runs from now."""
        self._engine._start(self, extent)

    def advance(self, tokens: int, meta: Any = None) -> None:
        """Offer the first `tokens` of a send that began with `ready`. A `meta` replaces the one given before."""
        self._engine._advance(self, tokens, meta)

    def __await__(self) -> Generator[Any, None, Verdict]:
        return self._wait().__await__()

    async def _wait(self) -> Verdict:
        if not self.done():
            self._engine._require_own_process()
        try:
            await self._ended.wait()
        except asyncio.CancelledError:
            self.cancel()
            while not self.done():
                with suppress(asyncio.CancelledError):
                    await self._ended.wait()
            raise
        return self.result()

    def _end(self, verdict: Verdict) -> None:
        self._verdict = verdict
        self._ended.set()
        if self._on_done is not None:
            self._on_done()

    def __repr__(self) -> str:
        state = "pending" if self._verdict is None else self._verdict.reason or "verified"
        return f"<{self._key.role} {self.id!r}: {state}>"
