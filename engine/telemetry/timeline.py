"""Recent transfers and their phases, as a trace that Perfetto opens."""

from __future__ import annotations

import heapq
import json
import os
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kvferry.engine.layout.checks import as_limit

if TYPE_CHECKING:
    from kvferry.engine.telemetry.reporting import Observable, Report

_FIRST_TRACK = 1 << 23  # above every thread id, so that tracks don't merge with a profiler's threads


class _Entry(NamedTuple):
    start_s: float
    end_s: float
    track: str
    id: str
    phases: tuple[tuple[str, float, float], ...]
    details: dict[str, Any]


class Timeline:
    """Keeps the last `capacity` finished transfers of the engines that it watches, in memory."""

    def __init__(self, capacity: int = 10_000) -> None:
        self._entries: deque[_Entry] = deque(maxlen=as_limit("capacity", capacity))

    def watch(self, engine: Observable, name: str = "main") -> None:
        """Record an engine's transfers from now on, on tracks that carry this name."""

        def record(report: Report) -> None:
            phases, verdict = report.phases, report.verdict
            start_s, end_s = (phases[0][1], phases[-1][2]) if phases else (time.monotonic(),) * 2
            details = {"peer": report.peer, "bytes": report.size_bytes, "verdict": str(verdict)}  # no meta: it is large
            if report.label is not None:
                details["label"] = report.label
            self._entries.append(_Entry(start_s, end_s, f"{name} {report.role}", report.id, phases, details))

        engine.observe(record)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace in Chrome's JSON format, whole or not at all, from any thread. Recording goes on.

        It blocks, so on a loop use `await asyncio.to_thread(timeline.save, path)`.
        """
        entries = sorted(self._entries.copy(), key=lambda entry: entry.start_s)
        draft = Path(f"{os.fspath(path)}.{secrets.token_hex(4)}.tmp")
        try:
            with draft.open("x") as file:  # `dump` works in small steps, so the loop's thread keeps getting the GIL
                json.dump({"displayTimeUnit": "ms", "traceEvents": list(_events(entries))}, file)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _events(entries: Iterable[_Entry]) -> Iterator[dict[str, Any]]:
    """Slices on one track must nest, so transfers that overlap get a track each."""
    pid, tid = os.getpid(), _FIRST_TRACK
    free_from: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": "kvferry"}}
    for entry in entries:
        tracks = free_from[entry.track]
        if tracks and tracks[0][0] < _microseconds(entry.start_s):
            _, track = heapq.heappop(tracks)
        else:
            track = tid = tid + 1
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": track, "args": {"name": entry.track}}
        heapq.heappush(tracks, (_microseconds(entry.end_s), track))
        place = {"ph": "X", "pid": pid, "tid": track}
        yield place | _slice(entry.id, entry.start_s, entry.end_s) | {"cat": "transfer", "args": entry.details}
        for phase in entry.phases:
            if (span := _slice(*phase))["dur"]:
                yield place | span | {"cat": "phase"}


def _slice(name: str, start_s: float, end_s: float) -> dict[str, Any]:
    return {"name": name, "ts": _microseconds(start_s), "dur": _microseconds(end_s) - _microseconds(start_s)}


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
