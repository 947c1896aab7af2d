"""The chart of `kvferry estimate --plot`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.estimate.curve import Curve, break_even
from kvferry.engine.cli.estimate.forecast import Forecast

_STEPS = 200


def draw(forecasts: Sequence[Forecast], tokens: int, path: Path, link_bytes_per_s: float | None) -> None:
    """Dots are measured, solid lines interpolated and dotted lines extrapolated."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("--plot needs matplotlib: pip install matplotlib (kvferry's `plot` extra)") from None
    curves: dict[str, Curve] = {}
    for forecast in forecasts:
        series = forecast.series
        curves[f"{series.model}: {series.setup}"] = forecast.transfer
        if forecast.recompute is not None:
            curves[f"{series.model}: recompute on {series.device}"] = forecast.recompute
    lengths = [tokens, *(length for curve in curves.values() for length in curve.lengths)]
    first, last = max(1, min(lengths) // 2), max(lengths) * 2
    grid = sorted({*lengths, *(round(first * (last / first) ** (step / _STEPS)) for step in range(_STEPS + 1))})

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        inside = list(filter(curve.covers, grid))
        [line] = axes.plot(inside, list(map(curve, inside)), label=label.replace("$", r"\$"))
        axes.plot(grid, list(map(curve, grid)), ":", color=line.get_color())
        axes.plot(curve.lengths, list(map(curve, curve.lengths)), "o", color=line.get_color())
    for forecast in forecasts:
        if forecast.recompute and (even := break_even(forecast.transfer, forecast.recompute)) and first < even <= last:
            axes.plot(even, forecast.transfer(even), "kx")
            axes.annotate(f"even at {even:,}", (even, forecast.transfer(even)), (6, -12), textcoords="offset points")
    axes.axvline(tokens, color="grey", linewidth=1, label=f"{tokens:,} tokens")
    axes.set_xscale("log", base=2)
    title = "Measured (dots) and estimated times"
    if link_bytes_per_s is not None:
        title = f"Estimated times over {link_bytes_per_s * 8 / 1e9:,g} Gbit/s, from the lengths measured (dots)"
    axes.set(xlabel="prompt tokens", ylabel="median ms", yscale="log", title=title)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    axes.legend()
    if (suffix := path.suffix[1:].lower()) not in figure.canvas.get_supported_filetypes():
        raise UsageError(f"--plot takes a file name that ends in .png, .svg or .pdf, not {path.name!r}")
    figure.savefig(path, format=suffix, dpi=150)
