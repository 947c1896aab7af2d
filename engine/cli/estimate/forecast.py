"""What a table says of one model and set-up, at any length."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from typing import Any

from kvferry.engine.cli.estimate.curve import Curve, LinkCurve, break_even
from kvferry.engine.cli.measure.case import TimingCase, TimingResult
from kvferry.engine.cli.measure.table import ModelProfile, TimingTable


@dataclass(frozen=True)
class Forecast:
    series: TimingCase
    profile: ModelProfile
    transfer: Curve
    recompute: Curve | None
    results: list[TimingResult]
    """Those that the curves pass through."""

    def over(self, link_bytes_per_s: float) -> Forecast:
        """With a link between the two sides, which every decode rank's copy of a head crosses."""
        longest = max((r for r in self.results if r.case.kind == "transfer"), key=lambda r: r.case.tokens)
        size_bytes = self.profile.size_bytes
        copies = max(1.0, (longest.moved_bytes or 0) / max(1, size_bytes(longest.case.tokens)))
        return replace(self, transfer=LinkCurve(self.transfer, lambda n: copies * size_bytes(n), link_bytes_per_s))

    def at(self, tokens: int) -> dict[str, Any]:
        transfer, recompute = self.transfer, self.recompute
        even = None if recompute is None else break_even(transfer, recompute)
        curves = [transfer] if recompute is None else [transfer, recompute]
        return {
            **{name: value for name, value in asdict(self.series).items() if name not in ("kind", "tokens")},
            "cache_bytes": self.profile.size_bytes(tokens),
            "transfer_ms": round(transfer(tokens), 4),
            "local_ms": round(transfer.local_ms(tokens), 4),
            "link_ms": round(transfer.link_ms(tokens), 4) if isinstance(transfer, LinkCurve) else None,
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
    timed = [result for result in table.results.values() if result.error is None]
    for series, points in medians.items():
        if series.kind == "transfer":
            profile, prefill = table.models[series.model], TimingCase("recompute", series.model, 0, series.device)
            recompute = Curve.recompute(medians[prefill]) if prefill in medians else None
            results = [result for result in timed if result.case.series in (series, prefill)]
            found.append(Forecast(series, profile, Curve.transfer(points, profile.size_bytes), recompute, results))
    return found
