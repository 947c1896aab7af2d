"""One request's tokens and blocks under a Scheduler.

Requests that waited for blocks while they held some could all wait for each other. So a request that lacks a block
gives up all that it has, and queues again in its old place. What it had committed stays cached until room is needed.

A prompt that is computed through a sliding window needs more blocks than it reserves, so queueing again would not help
it. One such prompt at a time, the holder of the `prefill_turn`, may therefore wait with its blocks.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from kvferry.engine.api.steps import StepRunner
from kvferry.engine.extent import Extent
from kvferry.engine.reuse.allocator import PoolExhausted
from kvferry.engine.reuse.cache import PrefixCache
from kvferry.engine.reuse.reservation import Reservation
from kvferry.engine.reuse.scrub import PrefixDamaged
from kvferry.engine.reuse.waiting import BlockQueue
from kvferry.engine.verdict import Verdict

_FIRST = -1  # a place in the queue before every request's own


@dataclass
class Resources:
    """What the requests of one scheduler share."""

    cache: PrefixCache
    queue: BlockQueue
    runner: StepRunner
    prefill_turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    counts: Counter[str] = field(default_factory=Counter)
    cancelled: bool = False  # whether any request has been

    @asynccontextmanager
    async def holding(self, turn: asyncio.Lock) -> AsyncIterator[None]:
        """Hold a lock, and count the wait for it."""
        self.counts["waits"] += turn.locked()
        self.counts["waiting"] += 1
        try:
            await turn.acquire()
        finally:
            self.counts["waiting"] -= 1
        try:
            yield
        finally:
            turn.release()


class Progress:
    """The scheduler's side of a request. `token` follows `tokens`, and is None until they have all been computed."""

    extent: Reservation

    def __init__(self, shared: Resources, place: int, tokens: list[int], salt: bytes) -> None:
        self.shared, self.tokens = shared, tokens
        self.token: int | None = None
        self._place, self._salt = place, salt
        self._holding = self._computing = self._ended = False

    async def reserve(self) -> None:
        attempt = partial(self.shared.cache.reserve, self.tokens, salt=self._salt, trim_windows=True)
        self.extent = await self.shared.queue.take(self._place, attempt)
        self.tokens, self._holding = self.extent.tokens, True

    def end(self) -> None:
        """If another task is still in `compute`, the model may be writing, so that call releases the blocks."""
        self._ended = True
        if not self._computing:
            self._release()

    def require_idle(self) -> None:
        if self._ended or self._computing:
            raise RuntimeError("this generation has ended" if self._ended else "another task awaits its next token")

    def commit(self, verdict: Verdict) -> None:
        try:
            self.shared.cache.commit(self.extent, verdict)
        except PrefixDamaged:  # `compute` reserves the prompt again
            self._release()

    def append(self, token: int) -> None:
        try:
            self.shared.cache.extend(self.extent, [token])
        except PoolExhausted:
            self._preempt()
            self.tokens = [*self.tokens, token]
        self.token = None

    async def compute(self) -> int:
        """Compute whatever is not valid. If cancelled, it can be called again."""
        self._computing = True
        try:
            return await self._compute()
        except asyncio.CancelledError:
            self.shared.cancelled = True
            raise
        finally:
            self._computing = False
            if self._ended:
                self._release()

    async def _compute(self) -> int:
        if self.token is None and self.extent.valid_tokens == len(self.tokens):
            self._release()  # all the KV came, but no token. A new reservation leaves the last block to be computed.
        if not self._holding:
            await self.reserve()
        while self.token is None:
            if not await self._try_step():
                self._preempt()
                async with self.shared.holding(self.shared.prefill_turn):
                    await self.reserve()
                    while self.token is None:
                        await self.step_in_turn()
        return self.token

    async def step_in_turn(self) -> None:
        """A step of the request that has the `prefill_turn`."""
        while not await self._try_step():
            one_token = partial(self.shared.cache.prepare_step, self.extent, self.extent.valid_tokens + 1)
            await self.shared.queue.take(_FIRST, one_token)

    async def _try_step(self) -> bool:
        """False if the pool is full for now."""
        try:
            await self.shared.runner.step(self.extent, self._stepped)
        except PoolExhausted as error:
            if not (error.can_fit and self._holding):  # it holds nothing if the model raised this
                raise
            return False
        return True

    def _stepped(self, token: int | None) -> None:
        if token is None:
            self._release()  # recurrent state may be anywhere between the step's two ends
        elif self.extent.valid_tokens == len(self.tokens):
            self.token = token

    def _preempt(self) -> None:
        self.shared.counts["preemptions"] += 1
        self._release()

    def _release(self) -> None:
        self._holding = False
        self.extent.release()


class Generation:
    """A request that a Scheduler has admitted. It has its blocks until its `async with` block ends.

    `reused_tokens` of the prompt were cached already. `verdict` is that of its receive, if it had one.
    """

    def __init__(self, progress: Progress) -> None:
        self.reused_tokens = progress.extent.valid_tokens
        self.verdict: Verdict | None = None
        self._progress = progress
        self._returned: int | None = None  # the last token, until it is appended

    @property
    def extent(self) -> Extent:
        """Its tokens and blocks. `next_token` replaces it if the pool runs out, so read it anew each time."""
        return self._progress.extent

    async def next_token(self) -> int:
        """The answer's next token. Raises PoolExhausted if the answer has outgrown the whole pool.

        If cancelled, it waits for a model step that has begun, and a later call goes on from there.
        """
        self._progress.require_idle()
        if self._returned is not None:
            self._progress.append(self._returned)
            self._returned = None
        self._returned = await self._progress.compute()
        return self._returned
