"""Shares one worker's blocks and model among its requests. Each request is a task that waits here for its turn.

The prefix cache and the engine are used on the loop only. The model runs on a thread, so transfers go on meanwhile.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from contextlib import asynccontextmanager

import torch

from kvferry.engine import Extent, PoolExhausted
from kvferry.engine.hosts.transformers import PagedModel


class Scheduler:
    def __init__(self, paged: PagedModel, model_thread: Executor, chunk_tokens: int) -> None:
        self.cache = paged.cache
        self.counts: Counter[str] = Counter()
        self._paged = paged
        self._model_thread = model_thread
        self._chunk_tokens = chunk_tokens
        self._queue = asyncio.Lock()  # first come, first served, so that short prompts can't starve a long one
        self._released = asyncio.Event()
        self._holders = 0
        self._stalled = 0  # holders that wait for window blocks

    @asynccontextmanager
    async def reserve(self, tokens: list[int], salt: bytes) -> AsyncIterator[Extent]:
        """Wait for blocks. Raises PoolExhausted if the whole pool is too small.

        Let the extent's transfers end before leaving: they pin its blocks, and nothing would wake the next in line.
        """
        async with self._queue:
            while True:
                try:
                    extent = self.cache.reserve(tokens, salt=salt, trim_windows=True)
                    break
                except PoolExhausted as error:
                    if not self._holders:
                        raise PoolExhausted(f"the pool is too small for {len(tokens)} tokens: {error}") from None
                self.counts["waits"] += 1
                self._released.clear()
                await self._released.wait()
        self._holders += 1
        try:
            with extent:
                yield extent
        finally:
            self._holders -= 1
            self._released.set()

    async def step(self, extent: Extent) -> int:
        """Compute and commit the next chunk after the valid prefix. Returns the token that would follow it."""
        start = extent.valid_tokens
        # Chunks end on block boundaries, which is where recurrent state can be cached.
        end = min(start - start % self._chunk_tokens + self._chunk_tokens, len(extent.tokens))
        end = await self._prepare(extent, end)
        token = await self._run(lambda: self._paged.forward(extent, start, end))
        self.cache.commit_computed(extent, start=start, end=end)
        if self._stalled:  # the commit may have freed window blocks
            self._released.set()
        return token

    async def complete(self, extent: Extent) -> int:
        """Compute whatever the extent lacks. Returns the next token."""
        if extent.valid_tokens == len(extent.tokens):  # a transfer failed after its last block, and before its `meta`
            return await self._run(lambda: self._paged.rerun(extent))
        while extent.valid_tokens < len(extent.tokens):
            token = await self.step(extent)
        return token

    async def _prepare(self, extent: Extent, end: int) -> int:
        """The end of a step that has its sliding-window blocks. Raises PoolExhausted if all holders wait for them."""
        while True:
            try:
                self.cache.prepare_step(extent, end)
                return end
            except PoolExhausted:
                if end > extent.valid_tokens + 1:
                    end = (extent.valid_tokens + end) // 2
                    continue
                if self._stalled == self._holders - 1:
                    raise
            self._stalled += 1
            try:
                self._released.clear()
                await self._released.wait()
            finally:
                self._stalled -= 1

    async def _run(self, model_call: Callable[[], torch.Tensor]) -> int:
        """If cancelled, it waits for a call that has begun: a thread can't be stopped, and this one writes pages."""
        job = self._model_thread.submit(lambda: int(model_call().argmax()))
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            if not job.cancel():
                await asyncio.wrap_future(job)
            raise
