"""Runs a model's steps on a thread, while the loop goes on with the prefix cache and the transfers."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import SupportsIndex, TypeAlias

from kvferry.engine.extent import Extent
from kvferry.engine.layout.checks import as_int
from kvferry.engine.reuse.cache import PrefixCache, index_of
from kvferry.engine.reuse.step_room import prepare_step_that_fits
from kvferry.transport.threads import wait_uncancellable

Forward: TypeAlias = Callable[[Extent, int, int], SupportsIndex]


class StepRunner:
    """Steps run one at a time, in order of arrival. `freed` is called when a commit has given blocks back."""

    def __init__(self, cache: PrefixCache, forward: Forward, step_tokens: int, freed: Callable[[], None]) -> None:
        self._cache, self._forward, self._step_tokens, self._freed = cache, forward, step_tokens, freed
        self._boundary_tokens = math.lcm(*index_of(cache).block_tokens.values())
        self._turn = asyncio.Lock()  # held from finding a step's window blocks to giving them back
        self._thread = ThreadPoolExecutor(1, "kvferry-model")  # its thread ends when it is collected

    async def step(self, extent: Extent, done: Callable[[int | None], None]) -> None:
        """Compute and commit the next tokens after the valid prefix, or raise PoolExhausted if not even one has room.

        A thread can't be stopped, so a step that has begun is finished before a cancel goes on. `done` is told in
        either case: it gets the token that follows the step, or None if the model raised and left its work half done.
        """
        async with self._turn:
            start = extent.valid_tokens
            self._cache.commit_computed(extent, start=start, end=start)  # refuses an extent that a receive still writes
            end = self._prepare(extent, start)
            running = asyncio.get_running_loop().run_in_executor(self._thread, self._run, extent, start, end)
            try:
                await wait_uncancellable(running)
            finally:
                if running.exception() is None:
                    self._commit(extent, start, end)
                    done(running.result())
                else:
                    done(None)

    def _run(self, extent: Extent, start: int, end: int) -> int:
        return as_int("the token that `forward` returns", self._forward(extent, start, end))

    def _prepare(self, extent: Extent, start: int) -> int:
        """The end of the longest step for which there are window blocks."""
        end = min(start + self._step_tokens, len(extent.tokens))
        if self._cache.pool.spec.resume.one_position and (boundary := end - end % self._boundary_tokens) > start:
            end = boundary  # state is cached only where a block ends
        return prepare_step_that_fits(self._cache, extent, start, end)

    def _commit(self, extent: Extent, start: int, end: int) -> None:
        free = self._cache.free_blocks
        self._cache.commit_computed(extent, start=start, end=end)
        if self._cache.free_blocks != free:
            self._freed()
