"""What a table says of one model and set-up, at any length."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from kvferry.engine.cli.estimate.curve import Curve, break_even
from kvferry.engine.cli.measure.case import TimingCase
from kvferry.engine.cli.measure.table import ModelProfile, TimingTable


@dataclass(frozen=True)
class Forecast:
    series: TimingCase
    profile: ModelProfile
    transfer: Curve
    recompute: Curve | None

    def at(self, tokens: int) -> dict[str, Any]:
        transfer, recompute = self.transfer, self.recompute
        even = None if recompute is None else break_even(transfer, recompute)
        curves = [transfer] if recompute is None else [transfer, recompute]
        return {
            **{name: value for name, value in asdict(self.series).items() if name not in ("kind", "tokens")},
            "cache_bytes": self.profile.size_bytes(tokens),
            "transfer_ms": round(transfer(tokens), 4),
            "recompute_ms": None if recompute is None else round(recompute(tokens), 4),
            "extrapolated": not all(curve.covers(tokens) for curve in curves),
            "break_even_tokens": even,
            "break_even_extrapolated": None if recompute is None else not all(c.covers(even or 0) for c in curves),
            "transfer_lengths": transfer.lengths,
            "recompute_lengths": [] if recompute is None else recompute.lengths,
        }


def forecasts(table: TimingTable) -> list[Forecast]:
    """One for each set-up that has a timed transfer. A failed case plays no part."""
    medians: defaultdict[TimingCase, dict[int, float]] = defaultdict(dict)
    for case, result in table.results.items():
        if result.error is None and result.median_ms is not None:
            medians[case.series][case.tokens] = result.median_ms
    found = []
    for series, points in medians.items():
        if series.kind == "transfer":
            profile, prefills = (
                table.models[series.model],
                medians.get(TimingCase("recompute", series.model, 0, series.device)),
            )
            recompute = Curve.recompute(prefills) if prefills else None
            found.append(Forecast(series, profile, Curve.transfer(points, profile.size_bytes), recompute))
    return found
