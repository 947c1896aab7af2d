"""Applies a FaultPlan between the wire and the protocol. The protocol can't tell these faults from real ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from kvferry.engine.protocol.actions import Scatter
from kvferry.engine.protocol.messages import Ack, Message, Result
from kvferry.engine.runtime.copier import Bytes, Staged
from kvferry.engine.runtime.device import Region
from kvferry.transport.faults import FaultPlan


class Injector:
    def __init__(self, plan: FaultPlan, send: Callable[[int, Message], None], cut: Callable[[int, str], None]) -> None:
        self.plan = plan
        self.count = 0
        self._send = send
        self._cut = cut
        self._last: Result | None = None
        self._owed: tuple[str, int] | None = None  # the attempt whose skipped chunk had none before it to duplicate
        self._marked: dict[tuple[int, int], str] = {}
        self._region = _noise(1)

    def filter(self, link: int, messages: Iterable[Message]) -> Iterator[Message]:
        """The messages as they arrive after the faults that act on frames."""
        for message in messages:
            if not isinstance(message, Result):
                yield message
                continue
            kind = self.plan.draw()
            self.count += kind is not None
            last = self._last if self._last is not None and self._last[:2] == message[:2] else None
            if kind == "disconnect":
                self._cut(link, "the connection was cut")
                return
            if kind in ("skip", "skip_and_duplicate"):
                self._send(link, Ack(message.ticket))  # the sender must believe that it arrived
                if kind == "skip_and_duplicate":
                    self._owed = None if last else (message.id, message.attempt)
                    yield from [last] if last else []
                continue
            if kind not in (None, "duplicate"):
                self._marked[link, message.ticket] = kind
            yield from [message] * (2 if kind == "duplicate" or self._owed == message[:2] else 1)
            self._last, self._owed = message, None

    def take(self, job: Scatter) -> str | None:
        """The fault that awaits this job's bytes, if any."""
        return self._marked.pop((job.link, job.result.ticket), None)

    def forget(self) -> None:
        """Drop the faults of chunks that the protocol did not want."""
        self._marked.clear()

    def damage(self, kind: str, chunk: Bytes) -> Staged:
        """Use the result before the next call."""
        if len(self._region.tensor) < len(chunk):
            self._region = _noise(1 << len(chunk).bit_length())
        self.plan.deliver(kind, chunk, self._region.tensor.numpy()[: len(chunk)])
        return Staged(self._region, 0)


def _noise(size_bytes: int) -> Region:
    """Never one of a request's chunks, so that stale bytes are wrong bytes."""
    return Region(torch.from_numpy(np.random.default_rng(0).integers(256, size=size_bytes, dtype=np.uint8)))
