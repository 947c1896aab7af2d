"""What the transfers of one rank share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from kvferry.engine.api.blocking import BlockingEngine
from kvferry.engine.hosts.common.ranks import WorkerRank
from kvferry.engine.hosts.sglang.transfer.requests import Handoffs
from kvferry.engine.hosts.sglang.transfer.routes import Routes
from kvferry.engine.hosts.sglang.weights import Weights


class _OneReplica:
    """As the table of prefill instances, it makes SGLang leave the search for a replica to the receiver."""

    dp_size = 1

    def get(self, address: str) -> _OneReplica:
        return self


@dataclass
class Manager:
    """`state_groups` names the group of each list of state pages that SGLang passes."""

    engine: BlockingEngine
    rank: WorkerRank
    replicas: int
    page_tokens: int
    state_groups: Sequence[str]
    handoffs: Handoffs
    weights: Weights
    routes: Routes
    timeout_s: float
    record_metrics: Callable[[int], None]

    # The rest is what SGLang's queues read.
    kv_args: Any = None
    prefill_info_table: ClassVar = _OneReplica()
    deferred_bootstrap: ClassVar = None
    enable_deferred_decode_kv_release: ClassVar = False  # no peer writes this rank's pages

    def prepare(self) -> None:
        """Call for each new request. An instance whose every transfer would fail stops, so that it can be replaced."""
        if self.engine.broken:
            raise RuntimeError("kvferry's ranks have lost each other, and can't verify transfers until they restart")
        self.weights.refresh()

    def submit_prefill_recompute(self, receiver: Any, payload: dict[str, Any]) -> None:
        if self.rank.number == 0:
            receiver.recompute(payload)

    def states(self, indices: Sequence[Any] | None) -> dict[str, Any]:
        return dict(zip(self.state_groups, indices or (), strict=True))
