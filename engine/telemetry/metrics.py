"""Engines' counters for Prometheus. They are read at each scrape, so a transfer pays only for its phases' times."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

from kvferry.engine.telemetry.reporting import TOKEN_OUTCOMES, Observable, Report
from kvferry.engine.verdict import Reason

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Metric

MAX_PEERS = 64
"""Peers of one engine that a scrape names. The rest are counted as "other"."""

_BUCKETS_S = 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30
_OUTCOMES = "verified", *(reason.value for reason in Reason)
_PLAIN = (
    *("frames_dropped", "connections_refused", "wrong_secrets"),
    *("files_damaged", "blocks_damaged", "blocks_evicted_in_read"),
)

# A name that ends in _total is a counter, and the others are gauges.
_FAMILIES = {
    "transfers_total": ("Finished transfers, by their verdict's reason", "role", "reason"),
    "repairs_total": ("Repairs in the verdicts of finished transfers", "role"),
    "bytes_total": ("Bytes of KV that this rank moved, repairs included", "direction"),
    "tokens_total": ("Tokens that receives set out to fetch, by what became of them", "outcome"),
    "frames_dropped_total": ("Frames that were malformed or out of place",),
    "connections_refused_total": ("Connections to a data plane that were turned away",),
    "wrong_secrets_total": ("Callers that did not have this engine's secret",),
    "files_damaged_total": ("Files of a store that were found missing or damaged",),
    "blocks_damaged_total": ("Cached blocks of this rank that were found to differ from their digests",),
    "blocks_evicted_in_read_total": ("Shared blocks that were overwritten while a peer's read digested them",),
    "peer_receives_total": ("Finished receives from a sender or a store", "peer"),
    "peer_failures_total": ("Those of them that failed, other than by a cancel or a miss", "peer"),
    "peer_repairs_total": ("Repairs in the receives from a sender or a store", "peer"),
    "source_asks_total": ("Fetches that turned to a source", "source"),
    "source_hits_total": ("Fetches that got tokens from a source, or peers from a directory", "source"),
    "source_failures_total": ("Fetches for which a source was dead, slow, wrong or incompatible", "source"),
    "source_tokens_total": ("Tokens that this rank fetched from a source and verified", "source"),
    "source_bytes_total": ("Bytes of KV that this rank fetched from a source, repairs included", "source"),
    "source_seconds_total": ("Time that fetches spent on a source, asking and reading", "source"),
    "source_bad_blocks_total": ("Blocks that fetches found damaged in a source", "source"),
    "transfers_pending": ("Transfers that have no verdict yet",),
    "staging_bytes": ("The fixed size of staging",),
    "staging_used_bytes": ("Staging that is in use",),
    "group_broken": ("1 once the group has lost a rank",),
    "peer_transport": ("Senders that this engine is attached to, by the transport in use", "peer", "transport"),
}


class Metrics:
    """Publishes engines in a prometheus_client registry, by default the global one. Make one for each registry.

    A scrape may come from any thread, and never waits for an engine's loop.
    """

    def __init__(self, registry: CollectorRegistry | None = None) -> None:
        try:
            from prometheus_client import REGISTRY, Histogram
        except ImportError:
            raise ImportError("Metrics needs kvferry's `metrics` extra: pip install prometheus-client") from None
        self._collector = _Collector()
        registry = REGISTRY if registry is None else registry
        try:
            registry.register(self._collector)
        except ValueError:
            raise ValueError("this registry has kvferry's metrics already: let one Metrics watch all engines") from None
        self._phases = Histogram(
            "kvferry_phase_seconds",
            "Time that finished transfers spent in each phase, and in all of them (total)",
            ["engine", "role", "phase"],
            buckets=_BUCKETS_S,
            registry=registry,
        )

    def watch(self, engine: Observable, name: str = "main") -> None:
        """Publish an engine under the label `engine=name`. A closed engine's name may pass to its successor."""
        self._collector.add(name, engine)
        histogram = cache(lambda role, phase: self._phases.labels(name, role, phase))

        def observe(report: Report) -> None:
            spent: dict[str, float] = {}
            for phase, start_s, end_s in report.phases:  # a repair goes through some phases again
                spent[phase] = spent.get(phase, 0.0) + end_s - start_s
            for phase, seconds in *spent.items(), ("total", sum(spent.values())):
                histogram(report.role, phase).observe(seconds)

        engine.observe(observe)


class _Collector:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._engines: weakref.WeakValueDictionary[str, Observable] = weakref.WeakValueDictionary()  # pools are large

    def add(self, name: str, engine: Observable) -> None:
        if not isinstance(engine, Observable) or not isinstance(name, str):
            raise TypeError("watch takes an Engine or a BlockingEngine, and a string that names it")
        with self._lock:
            if engine in self._engines.values():
                raise ValueError("this engine is watched already")
            if (holder := self._engines.get(name)) is not None and not holder.closed:
                raise ValueError(f"an open engine is named {name!r} already: give each its own name")
            self._engines[name] = engine

    def describe(self) -> list[Metric]:
        return list(_families().values())

    def collect(self) -> list[Metric]:
        families = _families()
        with self._lock:
            engines = list(self._engines.items())
        for name, engine in engines:
            try:
                stats = engine.stats()
            except RuntimeError:  # it has not started
                continue
            for family, labels, value in _samples(stats, broken=engine.broken):
                families[family].add_metric([name, *labels], value)
        return list(families.values())


def _families() -> dict[str, Any]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    return {
        name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
            f"kvferry_{name}", meaning, labels=["engine", *labels]
        )
        for name, (meaning, *labels) in _FAMILIES.items()
    }


def _samples(stats: dict[str, Any], *, broken: bool) -> Iterator[tuple[str, tuple[str, ...], int]]:
    for role in "send", "receive":
        for outcome in _OUTCOMES:  # zeros too, or `rate` would miss a reason's first failure
            yield "transfers_total", (role, outcome), stats[f"{role}s"].get(outcome, 0)
        yield "repairs_total", (role,), stats["verdict_repairs"][role]
    for direction in "sent", "received", "saved":
        yield "bytes_total", (direction,), stats[f"bytes_{direction}"]
    for outcome in TOKEN_OUTCOMES:
        yield "tokens_total", (outcome,), stats[f"tokens_{outcome}"]
    for counter in _PLAIN:
        yield f"{counter}_total", (), stats[counter]
    for kind, table in ("source", stats["sources"]), ("peer", stats["senders"]):
        for address, counts in table.items():
            for counter, value in counts.items():
                yield f"{kind}_{counter}_total", (address,), value
    yield "transfers_pending", (), stats["pending"]
    yield "staging_bytes", (), stats["staging_bytes"]
    yield "staging_used_bytes", (), stats["staging_used_bytes"]
    yield "group_broken", (), int(broken)
    peers = enumerate(stats["peers"].items())
    for labels, count in Counter((peer if n < MAX_PEERS else "other", plane) for n, (peer, plane) in peers).items():
        yield "peer_transport", labels, count
