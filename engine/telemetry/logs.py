"""One log line for each transfer that failed, was repaired, or met a source in trouble."""

from __future__ import annotations

import logging
from collections import deque
from dataclasses import replace

from kvferry.engine.protocol.actions import SourceUse
from kvferry.engine.verdict import Evidence, Reason, Verdict

log = logging.getLogger("kvferry")

_MAX_TROUBLES = 8
_OFFERS_KEPT = 100
_RARE = 0.2  # as in the alert KvferryOffersExpire


def failed(verdict: Verdict) -> bool:
    """Healthy traffic has cancels and misses too."""
    return verdict.reason not in (None, Reason.CANCELLED, Reason.MISS)


class UnclaimedOffers:
    """A client may leave between prefill and decode, so an offer that nobody asks for is a fault only if many are."""

    def __init__(self) -> None:
        self._latest: deque[bool] = deque(maxlen=_OFFERS_KEPT)

    def is_rare(self, verdict: Verdict, receiver: str) -> bool:
        """Takes note of an offer that has ended. Whether it is an unclaimed one among many that were not."""
        self._latest.append(unclaimed := verdict.reason is Reason.EXPIRED and not receiver)
        return unclaimed and sum(self._latest) <= _RARE * len(self._latest)


def log_transfer(
    name: str, peer: str, verdict: Verdict, sources: tuple[SourceUse, ...], *, offer: bool, normal: bool
) -> None:
    """The evidence of an `offer` is its receiver's. A `normal` failure is one that healthy traffic has too."""
    troubled = [use for use in sources if use.failed]
    if (failed(verdict) and not normal) or verdict.repairs or troubled:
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
