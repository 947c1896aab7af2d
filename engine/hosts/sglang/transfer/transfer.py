"""What a sender and a receiver have in common: how they fail, and how they give their pages back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from kvferry.engine.api.blocking import BlockingHandle
from kvferry.engine.hosts.sglang.transfer.manager import Manager
from kvferry.engine.verdict import Reason, Verdict

ABORTED = "Aborted by AbortReq."
"""SGLang knows this sentence, and reports an abort instead of an error."""


class Poll(IntEnum):
    """SGLang's `KVPoll`. It acts on the least value of all ranks."""

    FAILED = 0
    BOOTSTRAPPING = 1
    WAITING_FOR_INPUT = 2
    TRANSFERRING = 3
    SUCCESS = 4


class TransferError(Exception):
    """SGLang logs it with the request's id and sends it to the client, and mutes it on the other ranks."""

    def __init__(self, failure_reason: str, *, is_from_another_rank: bool) -> None:
        super().__init__(failure_reason)
        self.failure_reason, self.is_from_another_rank = failure_reason, is_from_another_rank


class Transfer:
    """One request on one rank. SGLang calls `failure_exception` or `clear` before it frees the request's pages."""

    def __init__(self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int) -> None:
        self.kv_mgr = mgr
        self.bootstrap_room = bootstrap_room
        self._handle: BlockingHandle | None = None
        self._peer = ""
        self._failure: str | None = None  # one that this rank found outside the engine

    def abort(self) -> None:
        self._fail(ABORTED)

    def clear(self) -> None:
        """Returns once the engine no longer touches the pages."""
        if self._handle is not None and not self._handle.done():
            self._handle.cancel()
            self._handle.result()

    def failure_exception(self) -> None:
        self.clear()
        reason = self._failure or self._story()
        raise TransferError(reason, is_from_another_rank=self.kv_mgr.rank.number > 0 and self._failure is None)

    def failed_by_requested_abort(self) -> bool:
        if self._failure is not None:
            return self._failure == ABORTED
        return (verdict := self._verdict()) is not None and verdict.reason is Reason.CANCELLED

    def _verdict(self) -> Verdict | None:
        return self._handle.result() if self._handle is not None and self._handle.done() else None

    def _story(self) -> str:
        if (verdict := self._verdict()) is None or verdict.verified:
            return "kvferry: the request failed on another rank, or outside the transfer"
        hint = "; give each request its own bootstrap_room" if verdict.reason is Reason.DUPLICATE_ID else ""
        return f"kvferry: {printable(str(verdict))}{hint}{self._peer and f' (peer {self._peer})'}"

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        if self._handle is not None:
            self._handle.cancel()

    @contextmanager
    def _failing_alone(self) -> Iterator[None]:
        """An exception would stop the server."""
        try:
            yield
        except (ValueError, TypeError, RuntimeError) as error:
            self._fail(f"kvferry: {printable(str(error))}")


def printable(text: str) -> str:
    """Some of the text is a peer's or a client's, and must not start a log line of its own."""
    return text if text.isprintable() else repr(text)
