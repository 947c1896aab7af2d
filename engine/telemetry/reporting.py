"""What an engine tells of its transfers: counts, a log line for each failure, and a report to each observer."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol, runtime_checkable

from kvferry.engine.protocol.actions import Finish, SourceUse
from kvferry.engine.protocol.messages import Key, Role
from kvferry.engine.telemetry.logs import UnclaimedOffers, failed, log_transfer
from kvferry.engine.verdict import Reason, Verdict

log = logging.getLogger("kvferry")

MAX_SOURCES = 64
"""Sources that an engine counts by name, and senders likewise. The rest are counted together, as "other"."""

SOURCE_COUNTS = "asks", "hits", "failures", "tokens", "bytes", "seconds", "bad_blocks"
SENDER_COUNTS = "receives", "failures", "repairs"
TOKEN_OUTCOMES = "admitted", "refused", "cancelled", "missed"


@dataclass(frozen=True)
class Report:
    """One finished transfer on this rank. `phases` holds (state, start, end), in `time.monotonic()` seconds.

    `sources` has what a fetch got from each source whose turn came. `label` is the caller's. An offer has no
    `peer`, and its `receiver` is the address of the engine that asked for it, if one did.
    """

    role: str
    id: str
    peer: str
    verdict: Verdict
    size_bytes: int
    phases: tuple[tuple[str, float, float], ...]
    sources: tuple[SourceUse, ...] = ()
    label: str | None = None
    receiver: str = ""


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
        self._tokens = dict.fromkeys(TOKEN_OUTCOMES, 0)
        self._senders: dict[str, dict[str, float]] = {}
        self._sources: dict[str, dict[str, float]] = {}
        self._unclaimed = UnclaimedOffers()

    def finished(
        self, key: Key, label: str | None, peer: str, verdict: Verdict, lacked: range, finish: Finish | None
    ) -> None:
        """`lacked` is the tokens that a receive set out to fetch. `finish` is None unless the protocol ended it."""
        role, transfer_id = key
        self._verdicts[role]["verified" if verdict.reason is None else verdict.reason.value] += 1
        self.count_tokens(verdict, lacked)
        self._repairs[role] += verdict.repairs
        uses, receiver = ((), "") if finish is None else (tuple(finish.sources), finish.receiver)
        for use in uses:
            added = 1, use.hit, use.failed, use.tokens, use.size_bytes, use.seconds, use.bad_blocks
            _add(self._sources, use.address, SOURCE_COUNTS, added)
        if peer and role is Role.RECEIVE:
            _add(self._senders, peer, SENDER_COUNTS, (1, failed(verdict), verdict.repairs))
        name = f"{role.value} {transfer_id!r}" + ("" if label is None else f" for {label!r}")
        offer = role is Role.SEND and not peer
        normal = offer and self._unclaimed.is_rare(verdict, receiver)
        log_transfer(name, peer or receiver, verdict, uses, offer=offer, normal=normal)
        if self.observers:
            size_bytes, history = (0, []) if finish is None else (finish.size_bytes, finish.history)
            phases = tuple((state.value, start, end) for (state, start), (_, end) in pairwise(history))
            report = Report(role.value, transfer_id, peer, verdict, size_bytes, phases, uses, label, receiver)
            for observer in self.observers:
                try:
                    observer(report)
                except Exception:
                    log.exception("an observer failed")

    def count_tokens(self, verdict: Verdict, lacked: range) -> None:
        """A queued receive that has ended already brings its tokens here when it is started."""
        admitted = max(0, min(verdict.verified_tokens, lacked.stop) - lacked.start)
        self._tokens["admitted"] += admitted
        self._tokens[_left_out(verdict)] += len(lacked) - admitted

    def totals(self) -> dict[str, Any]:
        """Safe from any thread."""
        return {
            "sends": dict(self._verdicts[Role.SEND]),
            "receives": dict(self._verdicts[Role.RECEIVE]),
            "verdict_repairs": {role.value: repairs for role, repairs in self._repairs.items()},
            **{f"tokens_{outcome}": tokens for outcome, tokens in self._tokens.items()},
            "senders": {name: counts.copy() for name, counts in self._senders.copy().items()},
            "sources": {name: counts.copy() for name, counts in self._sources.copy().items()},
        }


def _left_out(verdict: Verdict) -> str:
    """A store drops what a repair finds damaged, so that load ends as a miss although the tokens were there."""
    if verdict.reason is Reason.CANCELLED:
        return "cancelled"
    return "missed" if verdict.reason is Reason.MISS and not verdict.repairs else "refused"


def _add(table: dict[str, dict[str, float]], address: str, names: Sequence[str], values: Sequence[float]) -> None:
    known = address in table or len(table) < MAX_SOURCES
    counts = table.setdefault(address if known else "other", dict.fromkeys(names, 0))
    for name, value in zip(names, values, strict=True):
        counts[name] += value
