"""Keeps a copy out of the worker's queue until the caller's stream has reached the point that it must follow."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from kvferry.engine.protocol.messages import Key
from kvferry.engine.runtime.device import Device
from kvferry.engine.runtime.worker import Task, Worker

POLL_S = 0.001  # a device event has no descriptor for the loop to watch


class Backlog:
    """The device would keep the order by itself, but on the one stream and thread that all transfers share.

    Waiting here instead, a copy behind a long prefill leaves them to the others, and can still be revoked.
    """

    def __init__(self, worker: Worker, device: Device, on_idle: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._worker = worker
        self._device = device
        self._on_idle = on_idle
        self._waiting: list[tuple[Task, Sequence[Any]]] = []
        self._timer: asyncio.TimerHandle | None = None

    def submit(self, task: Task, after: Sequence[Any]) -> None:
        if all(map(self._device.reached, after)):
            self._worker.submit(task)
        else:
            self._waiting.append((task, after))
            self._timer = self._timer or self._loop.call_later(POLL_S, self._poll)

    def revoke(self, key: Key) -> None:
        revoked = [task for task, _ in self._waiting if task.key == key]
        self._waiting = [(task, after) for task, after in self._waiting if task.key != key]
        for task in revoked:
            task.done(None)

    def close(self) -> None:
        self._waiting.clear()
        if self._timer is not None:
            self._timer.cancel()

    def _poll(self) -> None:
        waiting, self._waiting, self._timer = self._waiting, [], None
        for task, after in waiting:
            self.submit(task, after)
        self._on_idle()
