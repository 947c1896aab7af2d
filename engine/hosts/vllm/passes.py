"""Device events between forward passes, so that a send waits only for the pass that wrote its blocks."""

from __future__ import annotations

from collections import deque

import torch

_KEPT = 32  # more than vLLM has in flight, so the oldest has completed


class PassEvents:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: deque[tuple[int, torch.cuda.Event | None]] = deque(maxlen=_KEPT)

    def queued(self, passes: int) -> None:
        """The stream holds all the work of this many passes, a draft model's included."""
        if not self._events or self._events[-1][0] != passes:
            self._events.append((passes, _record(self._device)))

    def after(self, passes: int | None) -> torch.cuda.Event | None:
        """The earliest event that follows this many passes. With None, a send follows the whole stream."""
        return None if passes is None else next((event for count, event in self._events if count >= passes), None)


def _record(device: torch.device) -> torch.cuda.Event | None:
    if device.type != "cuda":
        return None
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(torch.cuda.current_stream(device))
    return event
