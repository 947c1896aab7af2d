"""Keeps a caller's call from the protocol until the caller's stream has caught up with it."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from kvferry.engine.protocol.messages import Key
from kvferry.engine.runtime.backlog import POLL_S
from kvferry.engine.runtime.device import Device

PATIENCE_S = 1.0
"""A deadline starts when the protocol hears of its transfer, so on a stream that hangs it comes this much later."""


class _Call(NamedTuple):
    mark: Any
    run: Callable[[], None]
    until_s: float


class HeldCalls:
    """A chunk that waits for its mark keeps its place in a link's window, and a few of those stall the whole link.

    Held here instead, a transfer takes no place until its pages are ready. That is only for speed: a call that is let
    go early leaves its mark in `marks`, which every copy of its transfer then follows.
    """

    def __init__(self, device: Device, marks: dict[Key, list[Any]]) -> None:
        self._loop = asyncio.get_running_loop()
        self._device = device
        self._marks = marks
        self._calls: dict[Key, deque[_Call]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def call(self, key: Key, mark: Any, run: Callable[[], None]) -> None:
        """A transfer's calls run in the order that they were made, at once if nothing is pending."""
        if mark is None and key not in self._calls:
            run()
            return
        self._calls.setdefault(key, deque()).append(_Call(mark, run, self._loop.time() + PATIENCE_S))
        self._let_go(key)

    def flush(self, key: Key) -> None:
        """Run a transfer's calls now, since the protocol can only cancel what it has heard of."""
        self._let_go(key, everything=True)

    def forget(self, key: Key) -> None:
        """For a transfer that has ended."""
        self._marks.pop(key, None)
        self._calls.pop(key, None)
        if self._timer is not None and not self._calls:
            self._timer.cancel()
            self._timer = None

    def _let_go(self, key: Key, *, everything: bool = False) -> None:
        while calls := self._calls.get(key):  # a call can end its transfer
            mark, run, until_s = calls[0]
            if mark is not None and not self._device.reached(mark):
                if not everything and self._loop.time() < until_s:
                    self._timer = self._timer or self._loop.call_later(POLL_S, self._poll)
                    return
                self._marks.setdefault(key, []).append(mark)
            calls.popleft()
            if not calls:
                del self._calls[key]
            run()

    def _poll(self) -> None:
        self._timer = None
        for key in list(self._calls):
            self._let_go(key)
