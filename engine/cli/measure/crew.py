"""Times cases in worker processes, which it keeps from one case to the next because they are slow to start."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from multiprocessing.connection import wait
from typing import Any, Self

from kvferry.engine.cli.errors import CommandError
from kvferry.engine.cli.measure import rank, recompute
from kvferry.engine.cli.measure.case import Case, Result
from kvferry.engine.cli.measure.models import Model
from kvferry.engine.cli.worker import Worker
from kvferry.engine.layout.shard import Shard
from kvferry.transport.address import private_ipc

_WARM_UPS = 2  # the first connects and maps the sender's pool; the second meets whatever is lazy in the steady path
_RUNS = 15
# Unless the user gives a count. Seven runs of 3 ms show one moment of the machine: two such medians differed by half.
_WARM_UP_S, _TIMED_S = 0.25, 2.0
_NOTICE_S = 0.001  # for each rank to hear of a start before it is due
_PATIENCE_S = 600.0  # for one step, which may compile kernels or fill a large pool

_Run = tuple[int, float, float]


class Crew:
    def __init__(self) -> None:
        self._stack = ExitStack()
        self._ranks: list[Worker] = []
        self._loaded: dict[tuple[str, str], Worker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._ranks, self._loaded = [], {}
        self._stack.__exit__(*failure)

    def measure(self, case: Case, model: Model, repeats: int | None, *, kernels: str = "auto") -> Result:
        """A failure is returned as the result's error, and the next case gets fresh processes."""
        try:
            if case.kind == "recompute":
                return self._recompute(case, model, repeats or _RUNS)
            return self._transfer(case, model, repeats, kernels)
        except CommandError as error:
            return Result(case, error=self._dismiss(error))

    def load_kernels(self, kernels: str) -> str | None:
        """Why a back end can't be loaded for the CPU, or None."""
        try:
            _ask(self._hire(2), "load", kernels=kernels)
        except CommandError as error:
            return self._dismiss(error)
        return None

    def _dismiss(self, error: CommandError) -> str:
        self.__exit__(type(error), error, None)
        return " ".join(str(error).split())

    def _transfer(self, case: Case, model: Model, repeats: int | None, kernels: str) -> Result:
        prefill, decode = model.shards(case)
        ranks = self._hire(len(prefill) + len(decode))
        receivers = ranks[len(prefill) :]
        common = {"case": asdict(case), "spec": model.spec.to_dict(), "kernels": kernels}
        source = self._open(case, prefill, 0, source=None, **common)
        self._open(case, decode, len(prefill), source=source, **common)
        runs = _runs(ranks, receivers)
        _take(runs, _WARM_UPS, 0 if repeats else _WARM_UP_S)
        moved_bytes, times_s, memcpy_s = zip(*_take(runs, repeats or _RUNS, 0 if repeats else _TIMED_S), strict=True)
        for number, buffer in enumerate(_ask(receivers, "check")):
            if buffer is not None:
                raise CommandError(f"the transfer was verified, but decode rank {number} has wrong bytes in {buffer!r}")
        _ask(ranks, "close")
        idle_rss_bytes = sum(_ask(ranks, "idle")) // len(ranks)
        return Result.timed(case, times_s, memcpy_s, moved_bytes=moved_bytes[-1], idle_rss_bytes=idle_rss_bytes)

    def _recompute(self, case: Case, model: Model, repeats: int) -> Result:
        if (key := (model.name, case.device)) not in self._loaded:
            self.__exit__(None, None, None)  # weights are large: hold one model, and nothing beside it
            worker = Worker(recompute.serve, model.weights, model.dtype, case.device, name="model")
            self._loaded[key] = self._stack.enter_context(worker)
        self._loaded[key].send([case.tokens, repeats])
        times_s, idle_rss_bytes = self._loaded[key].receive()
        return Result.timed(case, times_s, idle_rss_bytes=idle_rss_bytes)

    def _hire(self, count: int) -> list[Worker]:
        if self._loaded:
            self.__exit__(None, None, None)
        while len(self._ranks) < count:
            self._ranks.append(self._stack.enter_context(Worker(rank.serve, name=f"worker {len(self._ranks)}")))
        return self._ranks[:count]

    def _open(self, case: Case, shards: Sequence[Shard], first: int, /, **common: Any) -> str:
        """Start one side, and return its address. Ranks take turns, so each knows how much memory is left."""
        address = "tcp://127.0.0.1:0" if case.transport == "tcp" else str(private_ipc())
        for number, shard in enumerate(shards):
            group = [number, len(shards), address] if len(shards) > 1 else None
            own = {"shard": [shard.tp_rank, shard.tp_size, shard.layers], "group": group, "number": first + number}
            [address] = _ask([self._ranks[first + number]], "open", **own, **common)
        return address


def _take(runs: Iterator[_Run], count: int, least_s: float) -> list[_Run]:
    taken: list[_Run] = []
    end_s = time.monotonic() + least_s
    while len(taken) < count or time.monotonic() < end_s:
        taken.append(next(runs))
    return taken


def _runs(ranks: Sequence[Worker], receivers: Sequence[Worker]) -> Iterator[_Run]:
    """The bytes and seconds of a transfer, from the first call on any rank to the last verdict, and then memcpy's."""
    for run in itertools.count():
        _ask(receivers, "shuffle")
        ends = _ask(ranks, "transfer", id=f"run-{run}", start_s=time.monotonic() + _NOTICE_S * len(ranks))
        if failures := [end["failure"] for end in ends if end["failure"]]:
            raise CommandError(f"the transfer was not clean: {failures[-1]}")
        moved_bytes = sum(end["bytes"] for end in ends)
        [memcpy_s] = _ask(receivers[:1], "memcpy", size_bytes=moved_bytes)
        yield moved_bytes, max(end["end_s"] for end in ends) - min(end["start_s"] for end in ends), memcpy_s


def _ask(workers: Sequence[Worker], step: str, /, **arguments: Any) -> list[Any]:
    for worker in workers:
        worker.send([step, arguments])
    answers: dict[Worker, Any] = {}
    while waiting := [worker for worker in workers if worker not in answers]:
        # In the order that they come: a worker that dies is the cause, and the others would only time out.
        if not (ready := wait([worker.fileno() for worker in waiting], _PATIENCE_S)):
            raise CommandError(f"the {waiting[0].name} process did not answer in {_PATIENCE_S:g} s")
        answers |= {worker: worker.receive() for worker in waiting if worker.fileno() in ready}
    return [answers[worker] for worker in workers]
