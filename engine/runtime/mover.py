"""Runs the protocol's jobs, and reports each of them exactly once."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from kvferry.engine.protocol.actions import Gather, Job, Scatter
from kvferry.engine.protocol.messages import Key
from kvferry.engine.runtime.backlog import Backlog
from kvferry.engine.runtime.copier import Copier, Origin, Staged
from kvferry.engine.runtime.inflow import Freed, Inflow
from kvferry.engine.runtime.injector import Injector
from kvferry.engine.runtime.planes import Planes
from kvferry.engine.runtime.worker import Task, Worker
from kvferry.kernels.table import Digests


class Mover:
    def __init__(
        self,
        copier: Copier,
        worker: Worker,
        planes: Planes,
        injector: Injector | None,
        timeout_s: float,
        *,
        report: Callable[[Job, Digests | None], None],
        cut: Callable[[int, str], None],
        on_idle: Callable[[], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.copier = copier
        self.worker = worker
        self._backlog = Backlog(worker, copier.device, on_idle)
        self._planes = planes
        self._injector = injector
        self._report = report
        self._on_idle = on_idle
        self._faults: dict[Scatter, str] = {}
        self._delayed: dict[Scatter, asyncio.TimerHandle] = {}
        self.marks: dict[Key, list[Any]] = {}
        """For each transfer, the device events that its copies must follow."""
        self.inflow = Inflow(
            planes, timeout_s, arrived=self._arrived, dropped=self._dropped, stalled=cut, on_idle=on_idle
        )

    def run(self, job: Job) -> None:
        if isinstance(job, Scatter):
            self._fetch(job)
            return
        after = tuple(self.marks.get(job.key, ()))
        if isinstance(job, Gather) and job.offset is not None:
            work = partial(self.copier.gather, job, Staged(self._planes.outbound, job.offset), after)
        else:
            work = partial(self.copier.digest, job, after)
        self._backlog.submit(Task(job.key, job.size_bytes, work, partial(self._report, job)), after)

    def submit(self, task: Task) -> None:
        """Queue other work on a transfer's pages, behind its marks."""
        self._backlog.submit(task, tuple(self.marks.get(task.key, ())))

    def revoke(self, key: Key) -> None:
        for job in [job for job in self._delayed if job.key == key]:
            self._delayed.pop(job).cancel()
            self._dropped(job)
        self.inflow.revoke(key)
        self._backlog.revoke(key)
        self.worker.revoke(key)

    async def close(self) -> None:
        self._backlog.close()
        for timer in self._delayed.values():
            timer.cancel()
        self._delayed.clear()
        await self.inflow.close()

    def release(self) -> None:
        """The inflow refers back to this object, so memory would otherwise wait for the cycle collector."""
        del self.inflow, self.copier, self._planes, self._injector

    def _fetch(self, job: Scatter) -> None:
        fault = self._injector and self._injector.take(job)
        if self._injector and fault == "delay":
            self._delayed[job] = self._loop.call_later(self._injector.plan.delay_s, self._resume, job)
            return
        if fault:
            self._faults[job] = fault
        self.inflow.fetch(job)

    def _resume(self, job: Scatter) -> None:
        del self._delayed[job]
        self.inflow.fetch(job)
        self._on_idle()

    def _arrived(self, job: Scatter, origin: Origin, freed: Freed | None) -> None:
        after, fault = tuple(self.marks.get(job.key, ())), self._faults.pop(job, None)

        def work() -> Digests:
            if self._injector is None or fault is None:
                return self.copier.scatter(job, origin, after)
            return self.copier.scatter(job, self._injector.damage(fault, self.copier.read(job, origin)), after)

        def done(digests: Digests | None) -> None:
            if freed is not None:
                freed()
            if job.link not in self.inflow.inlets:  # the copy outlived its link, and has cached a table of it again
                self.copier.forget_peers()
            self._report(job, digests)

        # Damaged chunks share one buffer, so they all go to the thread.
        self._backlog.submit(Task(job.key, job.size_bytes if fault is None else 1 << 62, work, done), after)

    def _dropped(self, job: Scatter) -> None:
        self._faults.pop(job, None)
        self._report(job, None)
