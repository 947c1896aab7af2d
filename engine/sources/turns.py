"""A semaphore whose waiters can leave in constant time. asyncio's searches its queue for each that is cancelled."""

from __future__ import annotations

import asyncio
from collections import OrderedDict


class Turns:
    """Lets in `count` tasks at a time, in order of arrival."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: OrderedDict[asyncio.Future[None], None] = OrderedDict()

    async def __aenter__(self) -> None:
        if self._free:
            self._free -= 1
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = None
        try:
            await turn
        except asyncio.CancelledError:
            self._waiting.pop(turn, None)
            if not turn.cancelled():
                self._pass_on()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._pass_on()

    def _pass_on(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.popitem(last=False)[0]).cancelled():
                turn.set_result(None)
                return
        self._free += 1
