"""Times cases in worker processes, which it keeps from one case to the next because they are slow to start."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from kvferry.engine import Shard
from kvferry.engine.cli.errors import CommandError
from kvferry.engine.cli.measure import rank, recompute
from kvferry.engine.cli.measure.case import TimingCase, TimingResult
from kvferry.engine.cli.measure.models import TimedModel
from kvferry.engine.cli.processes import WorkerProcess, WorkerSet, receive_all
from kvferry.transport.address import private_ipc

_WARM_UPS = 2  # the first connects and maps the sender's pool; the second meets whatever is lazy in the steady path
_RUNS = 15
# Unless the user gives a count. Seven runs of 3 ms show one moment of the machine: two such medians differed by half.
_WARM_UP_S, _TIMED_S = 0.25, 2.0
_START_DELAY_S = 0.001  # for each rank to hear of a start before it is due
_TIMEOUT_S = 600.0  # for one step, which may compile kernels or fill a large pool

_Run = tuple[int, float, float]


class CaseTimer:
    """It starts its processes in `workers`, and stops all of that set whenever it needs new ones."""

    def __init__(self, workers: WorkerSet) -> None:
        self._workers = workers
        self._ranks: list[WorkerProcess] = []
        self._loaded: dict[tuple[str, str], WorkerProcess] = {}

    def measure(
        self, case: TimingCase, model: TimedModel, repeats: int | None, *, kernels: str = "auto"
    ) -> TimingResult:
        """A failure is returned as the result's error, and the next case gets fresh processes."""
        try:
            if case.kind == "recompute":
                return self._recompute(case, model, repeats or _RUNS)
            return self._transfer(case, model, repeats, kernels)
        except CommandError as error:
            return TimingResult(case, error=self._stop_after(error))

    def load_kernels(self, kernels: str) -> str | None:
        """Why a back end can't be loaded for the CPU, or None."""
        try:
            _ask(self._rank_workers(2), "load", kernels=kernels)
        except CommandError as error:
            return self._stop_after(error)
        return None

    def _stop_workers(self, error: CommandError | None = None) -> None:
        self._ranks, self._loaded = [], {}
        self._workers.stop(error)

    def _stop_after(self, error: CommandError) -> str:
        """Interrupt the workers, and return the error as one line."""
        self._stop_workers(error)
        return " ".join(str(error).split())

    def _transfer(self, case: TimingCase, model: TimedModel, repeats: int | None, kernels: str) -> TimingResult:
        prefill, decode = model.shards(case)
        ranks = self._rank_workers(len(prefill) + len(decode))
        receivers = ranks[len(prefill) :]
        common = {"case": asdict(case), "spec": model.spec.to_dict(), "kernels": kernels}
        source = self._open(case, prefill, 0, source=None, **common)
        self._open(case, decode, len(prefill), source=source, **common)
        runs = _runs(ranks, receivers)
        take_runs(runs, _WARM_UPS, 0 if repeats else _WARM_UP_S)
        moved_bytes, times_s, memcpy_s = zip(
            *take_runs(runs, repeats or _RUNS, 0 if repeats else _TIMED_S), strict=True
        )
        for number, buffer in enumerate(_ask(receivers, "check")):
            if buffer is not None:
                raise CommandError(f"the transfer was verified, but decode rank {number} has wrong bytes in {buffer!r}")
        _ask(ranks, "close")
        idle_rss_bytes = sum(_ask(ranks, "idle")) // len(ranks)
        return TimingResult.timed(case, times_s, memcpy_s, moved_bytes=moved_bytes[-1], idle_rss_bytes=idle_rss_bytes)

    def _recompute(self, case: TimingCase, model: TimedModel, repeats: int) -> TimingResult:
        if (key := (model.name, case.device)) not in self._loaded:
            self._stop_workers()  # weights are large: hold one model, and nothing beside it
            arguments = model.weights, model.dtype, case.device
            self._loaded[key] = self._workers.start(recompute.serve, *arguments, name="model")
        times_s, idle_rss_bytes = self._loaded[key].exchange([case.tokens, repeats])
        return TimingResult.timed(case, times_s, idle_rss_bytes=idle_rss_bytes)

    def _rank_workers(self, count: int) -> list[WorkerProcess]:
        if self._loaded:
            self._stop_workers()
        while len(self._ranks) < count:
            self._ranks.append(self._workers.start(rank.serve, name=f"worker {len(self._ranks)}"))
        return self._ranks[:count]

    def _open(self, case: TimingCase, shards: Sequence[Shard], first: int, /, **common: Any) -> str:
        """Start one side, and return its address. Ranks take turns, so each knows how much memory is left."""
        address = "tcp://127.0.0.1:0" if case.transport == "tcp" else str(private_ipc())
        for number, shard in enumerate(shards):
            group = [number, len(shards), address] if len(shards) > 1 else None
            own = {"shard": [shard.tp_rank, shard.tp_size, shard.layers], "group": group, "number": first + number}
            [address] = _ask([self._ranks[first + number]], "open", **own, **common)
        return address


def take_runs(
    runs: Iterator[_Run], count: int, least_s: float, clock: Callable[[], float] = time.monotonic
) -> list[_Run]:
    """At least `count` runs, and more until `least_s` have passed."""
    taken: list[_Run] = []
    end_s = clock() + least_s
    while len(taken) < count or clock() < end_s:
        taken.append(next(runs))
    return taken


def _runs(ranks: Sequence[WorkerProcess], receivers: Sequence[WorkerProcess]) -> Iterator[_Run]:
    """The bytes and seconds of a transfer, from the first call on any rank to the last verdict, and then memcpy's."""
    for run in itertools.count():
        _ask(receivers, "shuffle")
        ends = _ask(ranks, "transfer", id=f"run-{run}", start_s=time.monotonic() + _START_DELAY_S * len(ranks))
        if failures := [end["failure"] for end in ends if end["failure"]]:
            raise CommandError(f"the transfer was not clean: {failures[-1]}")
        moved_bytes = sum(end["bytes"] for end in ends)
        [memcpy_s] = _ask(receivers[:1], "memcpy", size_bytes=moved_bytes)
        yield moved_bytes, max(end["end_s"] for end in ends) - min(end["start_s"] for end in ends), memcpy_s


def _ask(workers: Sequence[WorkerProcess], step: str, /, **arguments: Any) -> list[Any]:
    """Have each worker call the method `step` of its `TimedRank`, and return their results."""
    for worker in workers:
        worker.send([step, arguments])
    return receive_all(workers, _TIMEOUT_S)
