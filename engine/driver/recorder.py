"""Reads cached blocks on the copy thread: to record the digests of computed ones, and to compare blocks with theirs."""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from kvferry.engine.copy.copier import Copier
from kvferry.engine.copy.device import Device
from kvferry.engine.copy.queue import CopyQueue
from kvferry.engine.copy.waiter import DeviceWaiter
from kvferry.engine.index import BlockIndex, CachedBlock, Recorded, blame
from kvferry.engine.layout.plan import Route, plan
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.protocol.actions import Audit
from kvferry.engine.protocol.context import Context
from kvferry.engine.protocol.send.read import SHARING
from kvferry.kernels.table import MAX_DIGESTS, Digests, Rows


class Recorder:
    """It has one copy queued at a time, so transfers go on beside it. `recorded` is told after each.

    It pins no block. One that is evicted is marked before it is written, so digests count only if it is not by then.
    """

    def __init__(
        self,
        context: Context,
        pool: KVPool,
        device: Device,
        waiter: DeviceWaiter,
        copier: Copier,
        copies: CopyQueue,
        recorded: Callable[[], None],
    ) -> None:
        self._loop, self._pid = asyncio.get_running_loop(), os.getpid()
        self._context, self._pool, self._device, self._waiter = context, pool, device, waiter
        self._copier, self._copies, self._recorded = copier, copies, recorded
        self._routes: dict[str, list[Route]] = {}
        for route in plan(pool.spec, pool.shard, [pool.shard]):
            self._routes.setdefault(route.group.name, []).append(route)
        self._queue: deque[Sequence[CachedBlock]] = deque()
        self._index: BlockIndex | None = None
        self._recording: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closed = False
        self.on_change: Callable[[Sequence[CachedBlock]], None] | None = None
        """Is told, on the cache's thread, of the blocks that were added or removed."""

    def watch(self, index: BlockIndex) -> None:
        """Record this index's blocks from now on, unless another is watched, or another engine watches it."""
        if self._index is None and index.watcher is None:
            self._index, index.watcher = index, self
            self.added(index.blocks())

    def added(self, blocks: Sequence[CachedBlock]) -> None:
        if os.getpid() == self._pid:
            if self.on_change is not None:
                self.on_change(blocks)
            if lacking := [block for block in blocks if block.digests is None and block.group in self._routes]:
                self.after_caller(partial(self._enqueue, lacking))

    def removed(self, block: CachedBlock) -> None:
        if self.on_change is not None and os.getpid() == self._pid:
            self.on_change([block])

    def after_caller(self, call: Callable[[], None]) -> None:
        """From any thread. Runs on the loop, once the device has done what this thread has queued."""
        if (mark := self._device.mark()) is not None:
            self._waiter.add(mark.stream, partial(self._device.wait, mark.event), call)
        else:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(call)

    def scrub(self, index: BlockIndex) -> asyncio.Task[list[CachedBlock]]:
        """The blocks that are cached now, and differ from their digests. Closing cancels the task."""
        blocks, written = [block for block in index.blocks() if block.group in self._routes], asyncio.Event()
        self.watch(index)
        self.after_caller(written.set)

        async def read_all() -> list[CachedBlock]:
            await written.wait()
            return await self._damaged(index, blocks)

        return self._keep(asyncio.create_task(read_all()))

    def check(self, recorded: Recorded, done: Callable[[list[CachedBlock]], None]) -> None:
        """Tell `done` which of these blocks differ from their digests, unless the engine closes first."""

        async def read_all() -> None:
            done(await self._damaged(recorded.index, recorded.blocks()))

        if not self._closed:
            self._keep(asyncio.create_task(read_all()))

    async def close(self) -> None:
        self._closed = True
        if self._index is not None:
            self._index.watcher = None
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _keep(self, task: asyncio.Task[Any]) -> asyncio.Task[Any]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        return task

    def _enqueue(self, blocks: Sequence[CachedBlock]) -> None:
        if not self._closed:
            self._queue.append(blocks)
            if self._recording is None or self._recording.done():
                self._recording = self._keep(asyncio.create_task(self._record()))

    async def _record(self) -> None:
        assert self._index is not None
        while self._queue:
            for run in self._runs(self._index, (block for block in self._queue.popleft() if block.digests is None)):
                for block in await self._check(self._index, run):
                    block.damaged = True
            self._recorded()

    async def _damaged(self, index: BlockIndex, blocks: Iterable[CachedBlock]) -> list[CachedBlock]:
        bad = []
        for run in self._runs(index, sorted(blocks, key=lambda block: block.group)):
            bad += await self._check(index, run)
        if bad := [block for block in bad if not block.gone]:
            blame(bad, self._context.counters)
        return bad

    def _runs(self, index: BlockIndex, blocks: Iterable[CachedBlock]) -> Iterator[list[CachedBlock]]:
        """Blocks at consecutive positions, as many as one copy takes."""
        run: list[CachedBlock] = []
        most = 0
        for block in (block for block in blocks if not block.gone):
            if run and (len(run) >= most or (block.group, block.index) != (run[-1].group, run[-1].index + 1)):
                yield run
                run = []
            if not run:
                size = self._pool.block_rows[block.group] * max(route.row_bytes for route in self._routes[block.group])
                most = min(self._context.config.chunk_bytes // size, MAX_DIGESTS // index.heads[block.group])
            run.append(block)
        if run:
            yield run

    async def _check(self, index: BlockIndex, run: Sequence[CachedBlock]) -> list[CachedBlock]:
        """Record the digests that are lacking. Returns the blocks that differ from theirs, or could not be read."""
        name, size = run[0].group, self._pool.block_rows[run[0].group]
        rows, ids = Rows(run[0].index * size, (run[-1].index + 1) * size, size), np.array([block.id for block in run])
        words = np.empty((len(run), index.heads[name]), np.uint64)
        for route in self._routes[name]:
            read: asyncio.Future[Digests | None] = self._loop.create_future()
            job = Audit(SHARING, route, rows, ids, by_head=True)
            self._copies.submit(SHARING, partial(self._copier.digest, job), read.set_result)
            if (digests := await asyncio.shield(read)) is None:
                return list(run)
            words[:, index.columns(route)] = digests
        differing = []
        for block, found in zip(run, words, strict=True):
            if block.digests is None and not block.gone and not index.epoch.over:
                block.digests = found.tobytes()
            if block.digests == found.tobytes():
                block.damaged = False
            else:
                differing.append(block)
        return differing
