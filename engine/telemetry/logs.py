"""One log line for each transfer that failed, was repaired, or met a source in trouble."""

from __future__ import annotations

import logging
from dataclasses import replace

from kvferry.engine.protocol.actions import SourceUse
from kvferry.engine.verdict import Evidence, Reason, Verdict

log = logging.getLogger("kvferry")

_MAX_TROUBLES = 8


def failed(verdict: Verdict) -> bool:
    """Healthy traffic has cancels and misses too."""
    return verdict.reason not in (None, Reason.CANCELLED, Reason.MISS)


def log_transfer(name: str, peer: str, verdict: Verdict, sources: tuple[SourceUse, ...], *, offer: bool) -> None:
    """The evidence of an `offer` is its receiver's."""
    troubled = [use for use in sources if use.failed]
    if failed(verdict) or verdict.repairs or troubled:
        level = logging.WARNING
    elif verdict.verified or not log.isEnabledFor(level := logging.INFO):
        return
    troubles = (f"{use.address}: {use.trouble}" for use in troubled[:_MAX_TROUBLES])
    parts = [str(replace(verdict, evidence=()))]
    parts += (f"receiver's {each}" if offer else str(each) for each in verdict.evidence if not _told(each, verdict))
    story = "; ".join([*parts, *(trouble for trouble in troubles if trouble not in verdict.detail)])
    peer = peer or ", ".join(use.address for use in sources if use.size_bytes)
    log.log(level, "%s: %s", name, _printable(f"{story}{peer and f' (peer {peer})'}"))


def _told(evidence: Evidence, verdict: Verdict) -> bool:
    """The detail of a mismatch has its evidence in words."""
    return verdict.detail.startswith(f"{evidence.what} is {evidence.expected!r} on the receiver and {evidence.seen!r}")


def _printable(text: str) -> str:
    """Some of the text is a peer's, and must not start a log line of its own."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
