"""The transfer benchmark's table and chart."""

from __future__ import annotations

import os
import platform
import re
import statistics
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple, TypeAlias

from benchmarks.contenders.setups import BASELINE

_MARKER = "<!-- benchmarks.transfer -->"
_TITLES = {"A": "A: 4,096 tokens, 512 MiB", "B": "B: 16 tokens, 2 MiB", "C": "C: 1,024 tokens, half the heads"}
_PACKAGES = re.compile("kvferry|torch|numba|pyzmq|uvloop|nixl.*|mooncake.*")


class Sample(NamedTuple):
    size_bytes: int
    wall_s: float
    cpu_s: float  # of all processes

    @property
    def gb_per_s(self) -> float:
        return self.size_bytes / self.wall_s / 1e9


Runs: TypeAlias = list[list[Sample]]
Results: TypeAlias = dict[str, dict[str, Runs]]


def speed(samples: list[Sample]) -> float:
    return statistics.median(sample.gb_per_s for sample in samples)


def spread(values: Iterable[float]) -> tuple[float, float, float]:
    """The lowest, the median and the highest."""
    ordered = sorted(values)
    return ordered[0], statistics.median(ordered), ordered[-1]


def _overall(runs: Runs) -> float:
    return statistics.median(map(speed, runs))


def _with_range(values: Iterable[float]) -> str:
    low, median, high = spread(values)
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = sorted({f"{each.name} {each.version}" for each in distributions() if _PACKAGES.fullmatch(each.name)})
    processor = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    return f"{processor}; Python {platform.python_version()}, {', '.join(versions)}"


def table(results: Results) -> str:
    lines = []
    for case, contenders in results.items():
        lines += [f"| {_TITLES[case]} | GB/s | ms | over tuned NIXL | CPU s per GB |", "|---|" + "--:|" * 4]
        for name, runs in sorted(contenders.items(), key=lambda item: -_overall(item[1])):
            samples = [sample for run in runs for sample in run]
            wall_ms = 1e3 * statistics.median(sample.wall_s for sample in samples)
            ratios = [
                speed(own) / speed(theirs) for own, theirs in zip(runs, contenders.get(BASELINE, ()), strict=False)
            ]
            ratio = _with_range(ratios) if ratios and name != BASELINE else ""
            cpu = statistics.median(sample.cpu_s / sample.size_bytes * 1e9 for sample in samples)
            lines.append(f"| {name} | {_with_range(map(speed, runs))} | {wall_ms:.2f} | {ratio} | {cpu:.2f} |")
        lines.append("")
    return "\n".join([*lines, machine() + "."])


def write_table(path: Path, text: str) -> None:
    parts = path.read_text().split(_MARKER) if path.exists() else []
    path.write_text(_MARKER.join([parts[0], f"\n\n{text}\n\n", parts[2]]) if len(parts) == 3 else text + "\n")


def draw(results: Results, path: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    heights = [len(contenders) + 1 for contenders in results.values()]
    figure = Figure(figsize=(8, 0.27 * sum(heights) + 0.8), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (case, contenders) in zip(panels, results.items(), strict=True):
        for row, (name, runs) in enumerate(sorted(contenders.items(), key=lambda item: _overall(item[1]))):
            low, median, high = spread(map(speed, runs))
            colour = "#1f6fb2" if name.startswith("kvferry") else "#a8adb3"
            panel.barh(name, median, xerr=[[median - low], [high - median]], color=colour)
            panel.annotate(f"{median:.1f}", (high, row), xytext=(4, 0), textcoords="offset points", va="center")
        panel.set_title(_TITLES[case], loc="left")
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("GB/s: the median and range of the runs. Only the blue engines verify what they move.")
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
