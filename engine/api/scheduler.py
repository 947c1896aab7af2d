"""Serves requests, a task for each, with one engine, its prefix cache and a model."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

from kvferry.engine.api.engine import Engine, ranks_of
from kvferry.engine.api.generation import Generation, Progress, Resources
from kvferry.engine.api.handle import Handle
from kvferry.engine.api.steps import Forward, StepRunner
from kvferry.engine.extent import Prompt
from kvferry.engine.layout.checks import int_list, require_int
from kvferry.engine.reuse.cache import PrefixCache, index_of
from kvferry.engine.reuse.waiting import BlockQueue
from kvferry.engine.verdict import Verdict


class Scheduler:
    """Shares a pool's blocks and a model among requests, in order of arrival.

    `forward(extent, start, end)` writes the KV of those tokens into the extent's pages, and returns the token that
    follows them. It runs on a thread, for at most `step_tokens` tokens, and must not call the cache or the engine.

    A request's task may be cancelled at any await. It keeps its blocks until its model step and transfer have ended.

    The ranks of a group see transfers end at different times, and their caches must still get the same calls in one
    order. So there one request runs at a time, every rank must make the same calls, and none may be cancelled.
    """

    def __init__(self, engine: Engine, cache: PrefixCache, forward: Forward, *, step_tokens: int = 512) -> None:
        if not isinstance(engine, Engine):
            raise TypeError(f"a scheduler needs an Engine, not {type(engine).__name__}")
        if index_of(cache).pool is not engine.pool:
            raise ValueError("this cache is of another pool than the engine's")
        if not callable(forward):
            raise TypeError(f"`forward` must be a function of (extent, start, end), not {type(forward).__name__}")
        step_tokens, queue = require_int("step_tokens", step_tokens), BlockQueue(cache)
        self._engine = engine
        self._shared = Resources(cache, queue, StepRunner(cache, forward, step_tokens, queue.wake))
        self._places = itertools.count()
        self._group_turn = asyncio.Lock() if ranks_of(engine) > 1 else None

    def stats(self) -> dict[str, int]:
        """Counters since the start, and how many requests are `waiting` now, for blocks or for their turn."""
        shared = self._shared
        counts = {name: shared.counts[name] for name in ("reused_tokens", "recomputed_tokens", "preemptions")}
        return counts | {
            "waits": shared.counts["waits"] + shared.queue.waits,
            "waiting": shared.counts["waiting"] + len(shared.queue),
        }

    @asynccontextmanager
    async def reserve(self, tokens: Iterable[int], *, salt: bytes) -> AsyncIterator[Generation]:
        """Wait for a prompt's blocks. Raises PoolExhausted, when its turn comes, if it can never fit."""
        progress = self._arrive(tokens, salt)
        async with self._in_step_with_ranks(), self._admitted(progress) as generation:
            yield generation

    @asynccontextmanager
    async def receive(
        self, id: str, tokens: Iterable[int], *, salt: bytes, source: str, incarnation: str | None = None
    ) -> AsyncIterator[Generation]:
        """Wait for blocks, receive what the cache lacks, commit it, and compute whatever was not verified.

        The offer's lease is kept alive during the wait.
        """
        progress = self._arrive(tokens, salt)
        async with (
            _ended(self._engine.receive(id, None, source=source, incarnation=incarnation)) as receiving,
            self._in_step_with_ranks(),
            self._admitted(progress) as generation,
        ):
            receiving.start(progress.extent)
            verdict = generation.verdict = await receiving
            progress.commit(verdict)
            self._shared.counts["recomputed_tokens"] += len(progress.tokens) - progress.extent.valid_tokens
            progress.token = _first_token(verdict)
            await progress.compute()
            yield generation

    async def prefill(
        self, id: str, tokens: Iterable[int], *, salt: bytes, on_offer: Callable[[], object] = lambda: None
    ) -> Verdict:
        """Compute a prompt, and stream its KV and its first token to whoever receives this id.

        Prompts are computed one after another, and no further than their receiver wants. `on_offer` is called once this
        one has its blocks. Start the receive only then, or two requests could each fill a pool and wait for the other.
        """
        progress = self._arrive(tokens, salt)
        async with self._in_step_with_ranks(), AsyncExitStack() as stack:
            async with self._shared.holding(self._shared.prefill_turn):
                extent = (await stack.enter_async_context(self._admitted(progress))).extent
                sending = self._engine.send(id, extent, ready=extent.valid_tokens)
                await stack.enter_async_context(_ended(sending))
                on_offer()
                while progress.token is None and not await self._done_on_every_rank(sending):
                    await progress.step_in_turn()
                    meta = None if progress.token is None else {"first_token": progress.token}
                    sending.advance(extent.valid_tokens, meta)
            return await sending

    async def _done_on_every_rank(self, handle: Handle) -> bool:
        return handle.done() if self._group_turn is None else bool(await self._engine.settle([handle]))

    def _arrive(self, tokens: Iterable[int], salt: bytes) -> Progress:
        if not (tokens := int_list("tokens", tokens)):
            raise ValueError("a prompt needs at least one token")
        return Progress(self._shared, next(self._places), tokens, Prompt((), salt).salt)

    @asynccontextmanager
    async def _admitted(self, progress: Progress) -> AsyncIterator[Generation]:
        await progress.reserve()
        generation = Generation(progress)
        self._shared.counts["reused_tokens"] += generation.reused_tokens
        try:
            yield generation
        finally:
            progress.end()

    @asynccontextmanager
    async def _in_step_with_ranks(self) -> AsyncIterator[None]:
        try:
            async with nullcontext() if self._group_turn is None else self._shared.holding(self._group_turn):
                if self._group_turn is not None and self._shared.cancelled:
                    raise RuntimeError(
                        "a request was cancelled on this rank, so its cache may differ from the other ranks'; "
                        "clear the cache and make a new Scheduler on every rank"
                    )
                yield
        except asyncio.CancelledError:
            self._shared.cancelled = True
            raise


@asynccontextmanager
async def _ended(handle: Handle) -> AsyncIterator[Handle]:
    """However the block is left, the transfer is over afterwards, and the other side has been told."""
    try:
        yield handle
    finally:
        handle.cancel()
        await handle


def _first_token(verdict: Verdict) -> int | None:
    """Any sender may have made the offer, so its `meta` may be anything."""
    token = verdict.meta.get("first_token") if verdict.verified and isinstance(verdict.meta, dict) else None
    return token if type(token) is int else None
