"""An engine's start and close, and which calls it can take in between."""

from __future__ import annotations

import asyncio
import os
import traceback
from contextlib import AsyncExitStack
from copy import deepcopy
from typing import Any

from kvferry.engine.api.options import Options
from kvferry.engine.api.parts import Parts, build
from kvferry.engine.driver.active import ActiveTransfer
from kvferry.engine.driver.transfers import Transfers
from kvferry.engine.index import BlockIndex
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.protocol.node import Node
from kvferry.engine.telemetry.reporting import Reporter
from kvferry.engine.verdict import Reason
from kvferry.transport.threads import wait_uncancellable

_CANCEL_WAIT_S = 0.5  # how long `close` waits for rank 0 to confirm the cancels
_NOT_STARTED = "the engine has not started; use `async with Engine(pool) as engine`"


class Lifetime:
    """Only this object refers to the parts, so their memory goes at the close, whatever handles remain."""

    def __init__(self, pool: KVPool, options: Options) -> None:
        self.pool = pool
        self.reporter = Reporter()
        self.crashed = False
        self.ranks = 1 if options.group is None else options.group.size
        self._options = options
        self._pid = os.getpid()
        self._stack = AsyncExitStack()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._scrubbing: asyncio.Task[list[int]] | None = None
        self._parts: Parts | None = None
        self._node: Node | None = None
        self._last_stats: dict[str, Any] | None = None

    @property
    def closed(self) -> bool:
        return self._closing is not None

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    @property
    def broken(self) -> bool:
        return self.crashed or (self._node is not None and self._node.group.broken is not None)

    @property
    def address(self) -> str:
        if self._node is None:
            raise RuntimeError(_NOT_STARTED)
        return self._node.context.config.group_address

    @property
    def incarnation(self) -> str | None:
        if self._node is None:
            raise RuntimeError(_NOT_STARTED)
        return None if (number := self._node.group.owner) is None else f"{number:016x}"

    @property
    def parts(self) -> Parts:
        if self._parts is None:
            raise RuntimeError("the engine is closed" if self.closed else _NOT_STARTED)
        return self._parts

    def fetching(self, transfer: ActiveTransfer) -> bool:
        return transfer.verdict is None and self._node is not None and self._node.fetching(transfer.key)

    def stats(self) -> dict[str, Any]:
        parts = self._parts  # first, since another thread may be closing the engine
        return deepcopy(self._last_stats) or (parts or self.parts).stats() | self.reporter.totals()

    def require_own_process(self) -> None:
        if self.forked:
            raise RuntimeError("this engine was opened before a fork, and belongs to the parent; make a new one")

    def running(self) -> Transfers:
        """Raises RuntimeError unless the engine can take a call from here, now."""
        self.require_own_process()
        if self.closed:
            raise RuntimeError(f"the engine {'has stopped after an internal error' if self.crashed else 'is closed'}")
        transfers = self.parts.transfers
        if not self._on_own_loop():
            raise RuntimeError("call an Engine from the loop that started it; other threads need a BlockingEngine")
        return transfers

    def scrub(self, index: BlockIndex) -> asyncio.Task[list[int]]:
        """The prefixes of which any rank has a damaged block. The task raises RuntimeError if the engine closes."""
        transfers, previous = self.running(), self._scrubbing
        if index.pool is not self.pool:
            raise ValueError("this cache is of another pool than the engine's")
        reading = self.parts.recorder.scrub(index)

        async def agree() -> list[int]:
            await asyncio.wait([reading] if previous is None else [reading, previous])  # ranks pair them by order
            self.running()
            numbers = await transfers.agree(list({block.number for block in reading.result()}), scrub=True)
            self.running()
            return numbers

        self._scrubbing = asyncio.create_task(agree())
        return self._scrubbing

    async def start(self) -> None:
        if self._opening is not None or self.closed:
            raise RuntimeError("an engine starts only once")
        self._loop = asyncio.get_running_loop()
        self._opening = asyncio.create_task(self._open())
        try:
            await wait_uncancellable(self._opening)  # a step that was abandoned on its thread would leak what it makes
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or the error would keep the staging that they refer to
            await self.close()
            raise

    async def close(self) -> None:
        if not self.forked:
            await wait_uncancellable(self._begin_closing())

    def _on_own_loop(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False

    def _begin_closing(self) -> asyncio.Task[None]:
        self._closing = self._closing or asyncio.create_task(self._close())
        return self._closing

    def _crash(self) -> None:
        self.crashed = True
        self._begin_closing()

    def _epoch_ended(self) -> None:
        """Runs on the thread that cleared the cache or changed the weights."""
        if self.forked or self.closed or self._loop is None or self._loop.is_closed():
            return
        if self._on_own_loop():
            self.parts.transfers.new_epoch()
        else:
            self._loop.call_soon_threadsafe(self._epoch_ended)

    async def _open(self) -> None:
        async with AsyncExitStack() as stack:
            stack.callback(self._stopped)  # last, when no copy can run any more
            self._parts = await build(self.pool, self._options, self.reporter, self._crash, stack)
            self._node = self._parts.node
            self.pool.epoch_listeners.append(self._epoch_ended)
            stack.callback(self.pool.epoch_listeners.remove, self._epoch_ended)
            self._epoch_ended()  # in case one did while the parts were built
            self._stack = stack.pop_all()

    async def _close(self) -> None:
        if self._opening is not None and not self._opening.done():
            await asyncio.wait([self._opening])
        self._opening = None  # its exception would keep what a failed start had allocated
        if self._parts is not None:
            async with self._stack:
                await self._parts.transfers.cancel_all(0 if self.crashed else _CANCEL_WAIT_S)
        if self._scrubbing is not None:
            await asyncio.wait([self._scrubbing])

    def _stopped(self) -> None:
        if self._parts is not None:
            self._parts.transfers.abandon(Reason.RANK_LOST if self.crashed else Reason.CANCELLED)
            self._last_stats = self.stats()
            self._parts = None
