"""One rank's counters as plain samples, and the Prometheus series that they add up to."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from kvferry.engine.api.blocking import BlockingEngine
from kvferry.engine.telemetry.reporting import MAX_SOURCES, TOKEN_OUTCOMES, Report
from kvferry.engine.verdict import Reason

DIRECTIONS = "send", "receive", "save", "load"


class Metric(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    labels: tuple[str, ...] = ()


METRICS = {
    "transfers": Metric("counter", "Transfers that ended, by verdict.", ("direction", "outcome")),
    "bytes": Metric("counter", "KV bytes moved by all ranks, repairs included.", ("direction",)),
    "transfer_seconds": Metric("histogram", "Time of verified transfers, waiting left out.", ("direction",)),
    "repairs": Metric("counter", "Rounds in which ranges that failed a check were fetched again."),
    "tokens_admitted": Metric("counter", "Tokens that every rank verified."),
    "tokens_refused": Metric("counter", "Tokens that a failure kept from being verified."),
    "tokens_cancelled": Metric("counter", "Tokens that did not come because either side cancelled."),
    "tokens_missed": Metric("counter", "Tokens that were asked for, and that no source gave."),
    "peer_receives": Metric("counter", "Receives from a sender that ended.", ("peer",)),
    "peer_failures": Metric("counter", "Those that failed, other than by a cancel or a miss.", ("peer",)),
    "peer_repairs": Metric("counter", "Repairs in the receives from a sender.", ("peer",)),
    "wrong_secrets": Metric("counter", "Callers that did not have this instance's secret."),
    "faults_injected": Metric("counter", "Faults injected by the `faults` setting."),
    "frames_dropped": Metric("counter", "Malformed or unexpected frames."),
    "connections_refused": Metric("counter", "Connections that were turned away."),
    "files_damaged": Metric("counter", "Files of the store that were found missing or damaged."),
    "blocks_damaged": Metric("counter", "Shared blocks of this instance that no longer equalled their digests."),
    "source_asks": Metric("counter", "Fetches that turned to a source.", ("source",)),
    "source_hits": Metric("counter", "Fetches that got tokens from a source.", ("source",)),
    "source_failures": Metric("counter", "Fetches for which a source was dead, slow or wrong.", ("source",)),
    "source_tokens": Metric("counter", "Tokens that were fetched from a source and verified.", ("source",)),
    "source_seconds": Metric("counter", "Time that fetches spent on a source.", ("source",)),
    "source_bytes": Metric("counter", "KV bytes that all ranks fetched from a source.", ("source",)),
    "source_bad_blocks": Metric("counter", "Blocks that any rank found damaged in a source.", ("source",)),
    "broken": Metric("gauge", "1 once the instance has lost a rank, after which every transfer fails."),
    "transfers_pending": Metric("gauge", "Transfers that have no verdict yet."),
    "peer_transport": Metric("gauge", "Senders that rank 0 reads from, by transport.", ("peer", "transport")),
}

_TOKENS = [f"tokens_{outcome}" for outcome in TOKEN_OUTCOMES]
_PER_GROUP = {
    *_TOKENS,
    *("peer_receives", "peer_failures", "peer_repairs"),
    *("source_asks", "source_hits", "source_failures", "source_tokens", "source_seconds"),
}
_IN_STATS = (
    *_TOKENS,
    *("faults_injected", "wrong_secrets"),
    *("frames_dropped", "connections_refused", "files_damaged", "blocks_damaged"),
)
_SUMMED = "transfers_pending", "peer_transport"
_WAITING = "queued", "offered"
_BUCKETS_S = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30
_OPTIONS: dict[str, Any] = {
    "counter": {},
    "gauge": {"multiprocess_mode": "mostrecent"},
    "histogram": {"buckets": _BUCKETS_S},
}
_METHODS = {"counter": "inc", "gauge": "set", "histogram": "observe"}

Sample = tuple[str, tuple[str, ...], float]
"""A metric, its label values, and an increment, level or observation."""


class Meter:
    """What all ranks share, such as a verdict, is counted only by the one that `leads`."""

    def __init__(self, engine: BlockingEngine, *, leads: bool) -> None:
        self._engine = engine
        self._leads = leads
        self._reports: deque[Report] = deque()  # filled on the engine's thread
        self._counted: dict[tuple[str, tuple[str, ...]], float] = {}
        self._levels: dict[tuple[str, tuple[str, ...]], int] = {}
        self._named: set[str] = set()
        self._changed, self._refused_tokens = False, 0
        engine.observe(self._reports.append)

    def changed(self, refused_tokens: int = 0) -> None:
        """The host has started a transfer, or has given up on these tokens without one."""
        self._changed = True
        self._refused_tokens += refused_tokens

    def take(self) -> list[Sample]:
        """What is new. It costs nothing until a transfer has ended, or `changed` is called."""
        samples: list[Sample] = []
        while self._reports:
            samples += self._describe(self._reports.popleft())
        if samples or self._changed:
            self._changed, stats = False, self._engine.stats()
            totals: dict[tuple[str, tuple[str, ...]], float] = {(name, ()): stats[name] for name in _IN_STATS}
            totals["tokens_refused", ()] += self._refused_tokens
            for kind, table in ("source", stats["sources"]), ("peer", stats["senders"]):
                for address, counts in table.items():
                    totals |= {(f"{kind}_{name}", (address,)): value for name, value in counts.items()}
            for (name, labels), total in totals.items():
                added = total - self._counted.get((name, labels), 0)
                new = labels and (name, labels) not in self._counted  # its zeros too, for rate()
                if (added or new) and (self._leads or name not in _PER_GROUP):
                    samples.append((name, labels, added))
            self._counted = totals
            if self._engine.broken:
                samples.append(("broken", (), 1))
            if self._leads:
                samples += self._gauges(stats)
        return samples

    def _gauges(self, stats: dict[str, Any]) -> list[Sample]:
        """Those that have moved. A series lasts as long as its server, so only so many peers ever get a name."""
        levels: Counter[tuple[str, tuple[str, ...]]] = Counter(dict.fromkeys(self._levels, 0))
        levels["transfers_pending", ()] = stats["pending"]
        for peer, transport in stats["peers"].items():
            if len(self._named) < MAX_SOURCES:
                self._named.add(peer)
            levels["peer_transport", (peer if peer in self._named else "other", transport)] += 1
        before, self._levels = self._levels, levels
        return [(*series, level) for series, level in levels.items() if level != before.get(series, 0)]

    def _describe(self, report: Report) -> list[Sample]:
        verdict = report.verdict
        if report.role == "send":
            direction = "save" if report.peer else "send"
        else:
            direction = "receive" if report.peer.startswith("tcp://") else "load"
        samples: list[Sample] = [("bytes", (direction,), report.size_bytes)]
        if self._leads:
            samples.append(("transfers", (direction, str(verdict.reason or "verified")), 1))
            if verdict.repairs and report.role == "receive":
                samples.append(("repairs", (), verdict.repairs))
            if verdict.verified:
                busy_s = sum(end - start for state, start, end in report.phases if state not in _WAITING)
                samples.append(("transfer_seconds", (direction,), busy_s))
        return samples


class Series:
    """The metrics under a server's prefix and labels. `classes` has prometheus_client's class for each kind."""

    def __init__(self, prefix: str, labels: Sequence[str], classes: Mapping[str, Callable[..., Any]]) -> None:
        self._metrics = {
            name: classes[kind](f"{prefix}:kvferry_{name}", text, [*labels, *own], **_OPTIONS[kind])
            for name, (kind, text, own) in METRICS.items()
        }
        self._levels: defaultdict[tuple[object, ...], dict[Meter | None, float]] = defaultdict(dict)

    def start(self, values: Sequence[object]) -> None:
        """A series that appears only with its first event hides that event from rate()."""
        zeros: list[Sample] = [(name, (), 0) for name, metric in METRICS.items() if not metric.labels]
        for direction in DIRECTIONS:
            zeros.append(("bytes", (direction,), 0))
            zeros += [("transfers", (direction, str(outcome)), 0) for outcome in ("verified", *Reason)]
        self.record(values, zeros)

    def record(self, values: Sequence[object], samples: Iterable[Sample], meter: Meter | None = None) -> None:
        """`values` are those of the server's labels. If several meters have the same ones, their levels add up."""
        for name, own, value in samples:
            if name in _SUMMED:
                (levels := self._levels[name, *values, *own])[meter] = value
                value = sum(levels.values())
            getattr(self._metrics[name].labels(*values, *own), _METHODS[METRICS[name].kind])(value)
