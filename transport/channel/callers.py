"""What the two kinds of listening side have in common."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol


class CallerEvents(Protocol):
    """An identity names one connection that has called in."""

    def arrived(self, identity: bytes, frame: bytes | None) -> None:
        """`frame` is None for a message of several parts."""

    def left(self, identity: bytes) -> None: ...

    def wrong_secret(self) -> None:
        """A caller was turned away, since it has another secret or only one side has one."""

    def check_callers(self) -> None:
        """One may have left. A send to it would fail."""

    def idle(self) -> None: ...


class Callers(Protocol):
    def send(self, identity: bytes, frames: Iterable[bytes]) -> None:
        """Never blocks. Raises ConnectionError if a frame can't be queued."""

    def poll(self) -> None:
        """Report what has arrived on sockets that are not ZeroMQ's."""

    def close(self) -> None:
        """Stop accepting and reporting."""

    async def wait_closed(self) -> None:
        """Give the last frames a moment to leave."""
