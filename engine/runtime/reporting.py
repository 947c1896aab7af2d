"""What an engine tells of its transfers: counts, a log line for each failure, and a report to each observer."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from kvferry.engine.protocol.actions import Finish
from kvferry.engine.protocol.messages import Role
from kvferry.engine.runtime.shell import Shell
from kvferry.engine.verdict import Reason, Verdict

log = logging.getLogger("kvferry")

_ROUTINE = Reason.CANCELLED, Reason.MISS
_COUNTERS = "bytes_sent", "bytes_received", "bytes_saved", "repairs", "frames_dropped", "frames_late", "files_damaged"


@dataclass(frozen=True)
class Report:
    """One finished transfer on this rank. `phases` holds (state, start, end), in `time.monotonic()` seconds."""

    role: str
    id: str
    peer: str
    verdict: Verdict
    size_bytes: int
    phases: tuple[tuple[str, float, float], ...]


class Reporter:
    def __init__(self) -> None:
        self.observers: list[Callable[[Report], None]] = []
        self._verdicts: dict[Role, Counter[str]] = {role: Counter() for role in Role}
        self._repairs = dict.fromkeys(Role, 0)
        self._tokens_admitted = self._tokens_refused = 0

    def finished(self, finish: Finish, peer: str, verdict: Verdict, lacked: range) -> None:
        """`lacked` is the tokens that a receive set out to fetch."""
        role, transfer_id = finish.key
        self._verdicts[role]["verified" if verdict.reason is None else verdict.reason.value] += 1
        admitted = max(0, min(verdict.verified_tokens, lacked.stop) - lacked.start)
        self._tokens_admitted += admitted
        self._tokens_refused += len(lacked) - admitted
        self._repairs[role] += verdict.repairs
        if not verdict.verified:
            level = logging.INFO if verdict.reason in _ROUTINE else logging.WARNING
            if log.isEnabledFor(level):
                story = _printable(f"{verdict}{peer and f' (peer {peer})'}")
                log.log(level, "%s %r: %s", role.value, transfer_id, story)
        if self.observers:
            phases = tuple((state.value, start, end) for (state, start), (_, end) in pairwise(finish.history))
            report = Report(role.value, transfer_id, peer, verdict, finish.size_bytes, phases)
            for observer in self.observers:
                try:
                    observer(report)
                except Exception:
                    log.exception("an observer failed")

    def stats(self, shell: Shell, pending: int) -> dict[str, Any]:
        """Safe from any thread: whatever the loop may change is copied in one step before it is walked."""
        node, inflow = shell.node, shell.mover.inflow
        sources, inlets = node.sources.by_link.copy(), inflow.inlets.copy()
        peers = {sources[link][0].address: inlet.plane for link, inlet in inlets.items() if link in sources}
        planes = shell.planes.served() | shell.planes.attached
        counters = dict.fromkeys(_COUNTERS, 0) | dict(node.context.counters)
        counters["frames_dropped"] += shell.board.frames_dropped
        return counters | {
            "transport": "+".join(sorted(planes)) or shell.options.transport,
            "peers": peers,
            "kernels": shell.kernels.name,
            "pending": pending,
            "sends": dict(self._verdicts[Role.SEND]),
            "receives": dict(self._verdicts[Role.RECEIVE]),
            "verdict_repairs": {role.value: repairs for role, repairs in self._repairs.items()},
            "tokens_admitted": self._tokens_admitted,
            "tokens_refused": self._tokens_refused,
            "faults_injected": 0 if shell.injector is None else shell.injector.count,
            "connections_refused": shell.planes.refused(),
            "staging_bytes": node.serving.outflow.staging.size_bytes + inflow.arena.size_bytes,
            "staging_used_bytes": node.serving.outflow.staging.used_bytes + inflow.arena.used_bytes,
        }


def _printable(text: str) -> str:
    """Some of the text is a peer's, and must not start a log line of its own."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
