"""The queue of requests that wait for a prefix cache's blocks."""

from __future__ import annotations

import asyncio
from bisect import bisect_left, insort
from collections.abc import Callable
from typing import TypeVar

from kvferry.engine.reuse.allocator import PoolExhausted
from kvferry.engine.reuse.cache import PrefixCache, watch_releases

T = TypeVar("T")


class BlockQueue:
    """Only the first in line may take blocks, so short prompts can't starve a long one."""

    def __init__(self, cache: PrefixCache) -> None:
        self.waits = 0
        self._places: list[int] = []  # ascending
        self._wakers: dict[int, asyncio.Future[None]] = {}
        watch_releases(cache, self.wake)

    def __len__(self) -> int:
        return len(self._places)

    async def take(self, place: int, attempt: Callable[[], T]) -> T:
        """Call `attempt` until the pool has room for it. Lower places go first, and no two waiters may share one.

        Raises PoolExhausted if it can never fit. If cancelled, it has taken nothing.
        """
        insort(self._places, place)
        waited = False
        try:
            while True:
                waker = self._wakers[place] = asyncio.get_running_loop().create_future()
                try:
                    if self._places[0] == place:
                        return attempt()
                except PoolExhausted as error:
                    if not error.can_fit:
                        raise
                self.waits += not waited
                waited = True
                await waker
        finally:
            del self._wakers[place]
            del self._places[index := bisect_left(self._places, place)]
            if index == 0:
                self.wake()

    def wake(self) -> None:
        """Let the first in line try again. A BlockingEngine's thread may call it."""
        for place in self._places[:1]:
            if (waker := self._wakers.get(place)) is not None:
                waker.get_loop().call_soon_threadsafe(_resolve, waker)


def _resolve(waker: asyncio.Future[None]) -> None:
    if not waker.done():
        waker.set_result(None)
