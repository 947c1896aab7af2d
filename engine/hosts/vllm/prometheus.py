"""The samples of `metrics`, in vLLM's log and its /metrics page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvferry.engine.hosts.vllm.metrics import DIRECTIONS, METRICS, Sample
from kvferry.engine.verdict import Reason

_BUCKETS_S = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30
_OPTIONS: dict[str, Any] = {"counter": {}, "gauge": {"multiprocess_mode": "max"}, "histogram": {"buckets": _BUCKETS_S}}


class Stats(KVConnectorStats):  # type: ignore[misc]
    """`data["samples"]` lists the samples of one or more ranks and steps."""

    def reset(self) -> None:
        self.data: dict[str, Any] = {"samples": []}

    def is_empty(self) -> bool:
        return not self.data["samples"]

    def aggregate(self, other: Stats) -> Stats:
        return Stats({"samples": [*self.data["samples"], *other.data["samples"]]})

    def reduce(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(int)
        for name, labels, value in self.data["samples"]:
            if METRICS[name].kind == "counter":
                totals[".".join([name, *labels])] += value
        return dict(sorted(totals.items()))


class PromMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics = {}
        for name, (kind, text, labels) in METRICS.items():
            make = getattr(self, f"_{kind}_cls")
            self._metrics[name] = make(f"vllm:kvferry_{name}", text, [*self._labelnames, *labels], **_OPTIONS[kind])
        # A series that appears only with its first event hides that event from rate().
        zeros: list[Sample] = [(name, (), 0) for name, metric in METRICS.items() if not metric.labels]
        for direction in DIRECTIONS:
            zeros.append(("bytes", (direction,), 0))
            zeros += [("transfers", (direction, str(outcome)), 0) for outcome in ("verified", *Reason)]
        for engine in self.per_engine_labelvalues:
            self._record(zeros, engine)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        self._record(transfer_stats_data["samples"], engine_idx)

    def _record(self, samples: Iterable[Sample], engine: int) -> None:
        for name, labels, value in samples:
            series = self._metrics[name].labels(*self.per_engine_labelvalues[engine], *labels)
            getattr(series, {"counter": "inc", "gauge": "set", "histogram": "observe"}[METRICS[name].kind])(value)
