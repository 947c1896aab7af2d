"""One thing to time, and the row of the table that it becomes."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

from kvferry.engine.cli.arguments import Parallel


@dataclass(frozen=True)
class TimingCase:
    """A transfer between processes, or a recompute of the prompt, which has none of the settings after `device`."""

    kind: Literal["transfer", "recompute"]
    model: str
    tokens: int
    device: str = "cpu"
    transport: str | None = None
    prefill_tp: int | None = None
    prefill_pp: int | None = None
    decode_tp: int | None = None
    decode_pp: int | None = None
    block_tokens: int | None = None
    wrapped: bool | None = None
    readback: bool | None = None

    @property
    def prefill(self) -> Parallel:
        return Parallel(self.prefill_tp or 1, self.prefill_pp or 1)

    @property
    def decode(self) -> Parallel:
        return Parallel(self.decode_tp or 1, self.decode_pp or 1)

    @property
    def series(self) -> Self:
        """Equal for cases that differ only in their length."""
        return replace(self, tokens=0)

    @property
    def setup(self) -> str:
        if self.kind == "recompute":
            return f"recompute on {self.device}"
        words = [f"{self.transport} on {self.device}", f"{self.prefill} to {self.decode}"]
        words += [f"blocks of {self.block_tokens}"] * (self.block_tokens != 16)
        return ", ".join(words + ["wrapped"] * bool(self.wrapped) + ["no readback"] * (not self.readback))

    def __str__(self) -> str:
        return f"{self.model}, {self.tokens:,} tokens, {self.setup}"


@dataclass(frozen=True)
class TimingResult:
    """A case's figures, or the error that it has instead."""

    case: TimingCase
    repeats: int | None = None
    moved_bytes: int | None = None
    median_ms: float | None = None
    min_ms: float | None = None
    max_ms: float | None = None
    memcpy_median_ms: float | None = None
    memcpy_min_ms: float | None = None
    memcpy_max_ms: float | None = None
    idle_rss_bytes: int | None = None
    """The memory that the workers still held, on average, once they had freed the case's buffers."""
    error: str | None = None
    busy_share: float | None = None
    """How much of the CPUs other work took just before the case. Tables of version 1 don't say."""

    @classmethod
    def timed(cls, case: TimingCase, times_s: Sequence[float], memcpy_s: Sequence[float] = (), **figures: Any) -> Self:
        return cls(case, len(times_s), **_spread("", times_s), **_spread("memcpy_", memcpy_s), **figures)

    def row(self) -> dict[str, Any]:
        figures = asdict(self)
        return {**figures.pop("case"), "status": "ok" if self.error is None else "failed", **figures}


def _spread(prefix: str, times_s: Sequence[float]) -> dict[str, Any]:
    summaries: dict[str, Any] = {"median": statistics.median, "min": min, "max": max}
    return {f"{prefix}{name}_ms": round(of(times_s) * 1000, 4) for name, of in summaries.items() if times_s}
