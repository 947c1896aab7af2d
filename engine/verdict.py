"""How a transfer ended."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from kvferry.transport.codec import Count, Text

CACHED_BLOCK = "cached block"
"""The `what` of evidence that a block of the request's valid prefix no longer equals its recorded digests."""


class Reason(StrEnum):
    """Why a transfer was not verified. Each member equals its name in lower case."""

    COVERAGE = "coverage"
    CONTENT = "content"
    PROMPT_MISMATCH = "prompt_mismatch"
    INCOMPATIBLE = "incompatible"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    EXPIRED = "expired"
    PEER_LOST = "peer_lost"
    RANK_LOST = "rank_lost"
    DUPLICATE_ID = "duplicate_id"
    OVERLOADED = "overloaded"
    MISS = "miss"
    IO_ERROR = "io_error"


class Evidence(NamedTuple):
    """One check that failed on one rank: what was checked, where, and the two values.

    `tokens` is (start, stop). It and `buffer` are None where the check has no place in the cache.
    """

    rank: Count
    what: Text
    expected: Count | Text | None
    seen: Count | Text | None
    buffer: Text | None = None
    tokens: tuple[Count, Count] | None = None

    def __str__(self) -> str:
        where = f" of {self.buffer!r}" if self.buffer else ""
        where += f" at tokens {self.tokens[0]} to {self.tokens[1]}" if self.tokens else ""
        return f"rank {self.rank}: {self.what}{where}: expected {self.expected!r}, saw {self.seen!r}"


@dataclass(frozen=True)
class Verdict:
    """The outcome of a transfer, the same on every rank of a group.

    `verified_tokens` is the longest prefix, cached tokens included, from which every group on every rank
    can resume. A verified transfer has `evidence` too if it needed `repairs`.
    """

    verified: bool
    verified_tokens: int
    reason: Reason | None = None
    repairs: int = 0
    meta: Any = None
    evidence: tuple[Evidence, ...] = ()
    detail: str = ""

    def __bool__(self) -> bool:
        """`if verdict:` must never pass a failed transfer."""
        return self.verified

    def __str__(self) -> str:
        head = "verified" if self.verified else f"not verified ({self.reason})"
        parts = [f"{head}, {self.verified_tokens} tokens, {self.repairs} repairs", self.detail, *self.evidence]
        return "; ".join(str(part) for part in parts if part)


def damaged_ends(evidence: Iterable[Evidence]) -> list[int]:
    """The tokens at which the cached blocks end that a receive found damaged."""
    return [each.tokens[1] for each in evidence if each.what == CACHED_BLOCK and each.tokens]
