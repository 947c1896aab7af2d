"""What a replay counts, as JSON and as text."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kvferry.engine.cli.replay.trace import Trace


@dataclass
class ReplayCounts:
    requests: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    fetched_tokens: int = 0
    """Those of the reused tokens that came from another instance."""
    transferred_tokens: int = 0
    recomputed_tokens: int = 0
    repairs: int = 0
    blocks_checked: int = 0
    wrong_blocks_admitted: int = 0
    wrong_blocks_reused: int = 0
    damaged_blocks_without_gate: int = 0
    poisoned_requests_without_gate: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)
    latencies_s: list[float] = field(default_factory=list)

    def summary(self, trace: Trace) -> dict[str, Any]:
        totals = {name: value for name, value in vars(self).items() if isinstance(value, int)}
        percentiles = np.percentile(self.latencies_s, [50, 90, 99, 100]) * 1e3
        return totals | {
            "block_tokens": trace.block_tokens,
            "hit_rate": self.reused_tokens / self.prompt_tokens,
            "trace_reusable_tokens": trace.reusable_tokens,
            "trace_hit_rate": trace.reusable_tokens / self.prompt_tokens,
            "trace_repeated_id_rate": trace.repeated_ids / sum(len(request.prefixes) for request in trace.requests),
            "faults_injected": self.faults.total(),
            "faults": dict(sorted(self.faults.items())),
            "refusals": dict(sorted(self.refusals.items())),
            "latency_ms": dict(zip(("p50", "p90", "p99", "max"), percentiles.round(3).tolist(), strict=True)),
        }


def describe(result: dict[str, Any]) -> str:
    def listed(counts: dict[str, int]) -> str:
        return f"{sum(counts.values()):,}" + (
            f" ({', '.join(f'{kind} {count:,}' for kind, count in counts.items())})" if counts else ""
        )

    lines = {
        "requests": "{requests:,} in {elapsed_s:,.1f} s, from tp={prefill_ranks} to tp={decode_ranks} over {transport}",
        "hit rate": "{hit_rate:.2%}: {reused_tokens:,} of {prompt_tokens:,} tokens, in a pool of {pool_tokens:,}",
        "from peers": "{fetched_tokens:,} of those tokens were fetched among the {instances} instances",
        "alone": "{hit_rate_alone:.2%}: {reused_tokens_alone:,} tokens, if the same instances shared nothing",
        "trace's own": "{trace_hit_rate:.2%} of tokens can be reused; {trace_repeated_id_rate:.2%} of ids are repeats",
        "latency": ", ".join(f"{name} {value:,.1f} ms" for name, value in result["latency_ms"].items()),
        "faults": listed(result["faults"]) + f", at a rate of {100 * result['fault_rate']:g}% of chunks",
        "repairs": "{repairs:,}",
        "refused": listed(result["refusals"]) + ", so {recomputed_tokens:,} tokens were recomputed",
        "with the gate": "{wrong_blocks_admitted:,} wrong blocks admitted and {wrong_blocks_reused:,} reused, "
        "of {blocks_checked:,} checked",
        "without it": "{damaged_blocks_without_gate:,} damaged blocks cached, "
        "and read by {poisoned_requests_without_gate:,} later requests",
    }
    if result["instances"] == 1:
        del lines["from peers"], lines["alone"]
    else:
        lines["hit rate"] += " each"
        lines["without it"] = "at least " + lines["without it"]
    return "\n".join(f"{title:15}{text.format_map(result)}" for title, text in lines.items())
