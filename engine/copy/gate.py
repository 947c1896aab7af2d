"""Keeps a transfer behind the work that its caller had queued on the device."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvferry.engine.copy.device import Device, Mark
from kvferry.engine.copy.waiter import DeviceWaiter
from kvferry.engine.protocol.messages import Key

MAX_HOLD_S = 1.0
"""A deadline starts when the protocol hears of its transfer, so on a stream that hangs it comes this much later."""


@dataclass(eq=False, slots=True)
class _Call:
    mark: Mark | None
    run: Callable[[], None]
    hold: asyncio.TimerHandle | None = None  # None once it may go without its mark

    def let_go(self) -> None:
        if self.hold is not None:
            self.hold.cancel()
            self.hold = None


class StreamGate:
    """The gate waits for a transfer's marks at two points.

    First it holds the caller's call back from the protocol, because a chunk that waited would keep its place in a
    link's window. A call that is let go early leaves its mark behind, and every copy of its transfer waits for that
    here, rather than on the one stream and thread that all transfers share.
    """

    def __init__(self, device: Device, waiter: DeviceWaiter) -> None:
        self._loop = asyncio.get_running_loop()
        self._device, self._waiter = device, waiter
        self._calls: dict[Key, deque[_Call]] = {}
        self._marks: dict[Key, tuple[Mark, ...]] = {}
        self._copies: dict[Key, list[Callable[[], None]]] = {}

    def check(self, after: Any) -> None:
        """Raises unless this is None, or an event that a call can follow."""
        if after is not None:
            self._device.check_event(after)

    def call(self, key: Key, run: Callable[[], None], *, touches_pages: bool, after: Any = None) -> None:
        """A transfer's calls run in the order that they were made, at once if nothing is pending."""
        mark = self._device.mark(after) if touches_pages else None
        if mark is None and key not in self._calls:
            run()
            return
        self._calls.setdefault(key, deque()).append(call := _Call(mark, run))
        if mark is not None:
            call.hold = self._loop.call_later(MAX_HOLD_S, self._let_go, key, call)
            self._waiter.add(mark.stream, partial(self._device.wait, mark.event), partial(self._reached, key, call))

    def flush(self, key: Key) -> None:
        """Run a transfer's calls now, since the protocol can only cancel what it has heard of."""
        self._let_go(key, *self._calls.get(key, ()))

    def marks(self, key: Key) -> tuple[Mark, ...]:
        """What the transfer's copies must follow."""
        return self._marks.get(key, ())

    def when_reached(self, key: Key, run: Callable[[], None]) -> None:
        """Run once the device has reached the transfer's marks, which may be at once."""
        if key not in self._marks or all(mark.reached for mark in self._marks[key]):
            run()
        else:
            self._copies.setdefault(key, []).append(run)

    def forget(self, key: Key) -> None:
        """For a transfer that has ended."""
        for call in self._calls.pop(key, ()):
            call.let_go()
        self._marks.pop(key, None)
        self._copies.pop(key, None)

    def close(self) -> None:
        for key in [*self._calls, *self._copies]:
            self.forget(key)

    def _reached(self, key: Key, call: _Call) -> None:
        assert call.mark is not None
        call.mark.reached = True
        self._let_go(key, call)
        for run in self._copies.pop(key, ()):
            self.when_reached(key, run)

    def _let_go(self, key: Key, *these: _Call) -> None:
        for call in these:
            call.let_go()
        while (calls := self._calls.get(key)) and calls[0].hold is None:  # a call can end its transfer
            call = calls.popleft()
            if not calls:
                del self._calls[key]
            if call.mark is not None and not call.mark.reached:
                self._marks[key] = *self.marks(key), call.mark
            call.run()
