"""The samples of `metrics`, in vLLM's log and its /metrics page."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvferry.engine.hosts.common.metrics import METRICS, Series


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
        classes = {"counter": self._counter_cls, "gauge": self._gauge_cls, "histogram": self._histogram_cls}
        self._series = Series("vllm", self._labelnames, classes)
        for values in self.per_engine_labelvalues.values():
            self._series.start(values)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        self._series.record(self.per_engine_labelvalues[engine_idx], transfer_stats_data["samples"])
