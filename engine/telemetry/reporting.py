"""What an engine tells of its transfers: counts, a log line for each failure, and a report to each observer."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol, runtime_checkable

from kvferry.engine.protocol.actions import Finish, SourceUse
from kvferry.engine.protocol.messages import Key, Role
from kvferry.engine.verdict import Reason, Verdict

log = logging.getLogger("kvferry")

MAX_SOURCES = 64
"""Sources that an engine counts by name. The rest are counted together, as "other"."""

SOURCE_COUNTS = "asks", "hits", "failures", "tokens", "bytes", "seconds", "bad_blocks"

_ROUTINE = Reason.CANCELLED, Reason.MISS


@dataclass(frozen=True)
class Report:
    """One finished transfer on this rank. `phases` holds (state, start, end), in `time.monotonic()` seconds.

    `sources` has what a fetch got from each source whose turn came.
    """

    role: str
    id: str
    peer: str
    verdict: Verdict
    size_bytes: int
    phases: tuple[tuple[str, float, float], ...]
    sources: tuple[SourceUse, ...] = ()


@runtime_checkable
class Observable(Protocol):
    """An `Engine` or a `BlockingEngine`, as those who watch it see it."""

    @property
    def broken(self) -> bool: ...

    @property
    def closed(self) -> bool: ...

    def stats(self) -> dict[str, Any]: ...

    def observe(self, observer: Callable[[Report], None]) -> None: ...


class Reporter:
    def __init__(self) -> None:
        self.observers: list[Callable[[Report], None]] = []
        self._verdicts: dict[Role, Counter[str]] = {role: Counter() for role in Role}
        self._repairs = dict.fromkeys(Role, 0)
        self._tokens_admitted = self._tokens_refused = 0
        self._sources: dict[str, dict[str, float]] = {}

    def finished(self, key: Key, peer: str, verdict: Verdict, lacked: range, finish: Finish | None) -> None:
        """`lacked` is the tokens that a receive set out to fetch. `finish` is None unless the protocol ended it."""
        role, transfer_id = key
        self._verdicts[role]["verified" if verdict.reason is None else verdict.reason.value] += 1
        admitted = max(0, min(verdict.verified_tokens, lacked.stop) - lacked.start)
        self._tokens_admitted += admitted
        self._tokens_refused += len(lacked) - admitted
        self._repairs[role] += verdict.repairs
        uses = () if finish is None else tuple(finish.sources)
        for use in uses:
            self._count(use)
        if not verdict.verified:
            level = logging.INFO if verdict.reason in _ROUTINE else logging.WARNING
            if log.isEnabledFor(level):
                story = _printable(f"{verdict}{peer and f' (peer {peer})'}")
                log.log(level, "%s %r: %s", role.value, transfer_id, story)
        if self.observers:
            size_bytes, history = (0, []) if finish is None else (finish.size_bytes, finish.history)
            phases = tuple((state.value, start, end) for (state, start), (_, end) in pairwise(history))
            report = Report(role.value, transfer_id, peer, verdict, size_bytes, phases, uses)
            for observer in self.observers:
                try:
                    observer(report)
                except Exception:
                    log.exception("an observer failed")

    def _count(self, use: SourceUse) -> None:
        name = use.address if use.address in self._sources or len(self._sources) < MAX_SOURCES else "other"
        counts = self._sources.setdefault(name, dict.fromkeys(SOURCE_COUNTS, 0))
        added = 1, use.hit, use.failed, use.tokens, use.size_bytes, use.seconds, use.bad_blocks
        for count, value in zip(SOURCE_COUNTS, added, strict=True):
            counts[count] += value

    def totals(self) -> dict[str, Any]:
        """Safe from any thread."""
        return {
            "sends": dict(self._verdicts[Role.SEND]),
            "receives": dict(self._verdicts[Role.RECEIVE]),
            "verdict_repairs": {role.value: repairs for role, repairs in self._repairs.items()},
            "tokens_admitted": self._tokens_admitted,
            "tokens_refused": self._tokens_refused,
            "sources": {name: counts.copy() for name, counts in self._sources.copy().items()},
        }


def _printable(text: str) -> str:
    """Some of the text is a peer's, and must not start a log line of its own."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
