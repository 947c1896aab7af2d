"""Keeps a transfer behind the work that its caller had queued on the device."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from kvferry.engine.copy.device import Device
from kvferry.engine.protocol.messages import Key

POLL_S = 0.001  # a device event has no descriptor for the loop to watch

MAX_HOLD_S = 1.0
"""A deadline starts when the protocol hears of its transfer, so on a stream that hangs it comes this much later."""


class _Call(NamedTuple):
    mark: Any
    run: Callable[[], None]
    until_s: float


class StreamGate:
    """A *mark* is a device event that follows the caller's work. The gate waits for marks at two points.

    First it holds the caller's call back from the protocol, because a chunk that waited would keep its place in a
    link's window. A call that is let go early leaves its mark behind, and every copy of its transfer waits for that
    here, rather than on the one stream and thread that all transfers share.
    """

    def __init__(self, device: Device) -> None:
        self._loop = asyncio.get_running_loop()
        self._device = device
        self._calls: dict[Key, deque[_Call]] = {}
        self._marks: dict[Key, tuple[Any, ...]] = {}
        self._copies: dict[Key, list[Callable[[], None]]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def call(self, key: Key, run: Callable[[], None], *, touches_pages: bool) -> None:
        """A transfer's calls run in the order that they were made, at once if nothing is pending."""
        mark = self._device.mark() if touches_pages else None
        if mark is None and key not in self._calls:
            run()
            return
        self._calls.setdefault(key, deque()).append(_Call(mark, run, self._loop.time() + MAX_HOLD_S))
        self._run_calls(key)

    def flush(self, key: Key) -> None:
        """Run a transfer's calls now, since the protocol can only cancel what it has heard of."""
        self._run_calls(key, everything=True)

    def marks(self, key: Key) -> tuple[Any, ...]:
        """What the transfer's copies must follow."""
        return self._marks.get(key, ())

    def when_reached(self, key: Key, run: Callable[[], None]) -> None:
        """Run once the device has reached the transfer's marks, which may be at once."""
        if all(map(self._device.reached, self.marks(key))):
            run()
        else:
            self._copies.setdefault(key, []).append(run)
            self._poll_soon()

    def forget(self, key: Key) -> None:
        """For a transfer that has ended."""
        for table in self._calls, self._marks, self._copies:
            table.pop(key, None)
        if not self._calls and not self._copies:
            self.close()

    def close(self) -> None:
        self._calls.clear()
        self._copies.clear()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _run_calls(self, key: Key, *, everything: bool = False) -> None:
        while calls := self._calls.get(key):  # a call can end its transfer
            mark, run, until_s = calls[0]
            if mark is not None and not self._device.reached(mark):
                if not everything and self._loop.time() < until_s:
                    self._poll_soon()
                    return
                self._marks[key] = *self.marks(key), mark
            calls.popleft()
            if not calls:
                del self._calls[key]
            run()

    def _poll_soon(self) -> None:
        self._timer = self._timer or self._loop.call_later(POLL_S, self._poll)

    def _poll(self) -> None:
        self._timer = None
        for key in list(self._calls):
            self._run_calls(key)
        for key in list(self._copies):
            for run in self._copies.pop(key, ()):
                self.when_reached(key, run)
