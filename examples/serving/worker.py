"""A worker: a model, its pool and an engine, with a task for each of the router's orders."""

import asyncio
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import torch
import transformers

from kvferry.engine import Engine
from kvferry.engine.hosts.transformers import PagedModel
from kvferry.transport.faults import FaultPlan
from serving import roles
from serving.messages import Line, Request, Settings
from serving.scheduler import Scheduler

log = logging.getLogger("serving")

_COUNTS = "reused_tokens", "recomputed_tokens", "waits", "preemptions", "cancels"


def load_model(name: str) -> transformers.PreTrainedModel:
    """In float32: at lower precision, how a prompt is cut into chunks can change the most likely token."""
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


async def serve(sock: socket.socket, settings: Settings) -> None:
    """Work until the router closes its end of the socket, or dies."""
    with closing(await Line.open(sock)) as line, ThreadPoolExecutor(1, "model") as model_thread:
        paged = PagedModel.allocate(
            load_model(settings.model),
            name=settings.model,
            max_tokens=settings.pool_tokens,
            block_tokens=settings.block_tokens,
        )
        faults = FaultPlan(settings.faults) if any(settings.faults.values()) else None
        engine = Engine(paged.pool, timeout_s=settings.timeout_s, max_repairs=settings.max_repairs, faults=faults)
        async with engine:
            await Worker(line, engine, Scheduler(paged, model_thread, settings.chunk_tokens)).run()


class Worker:
    def __init__(self, line: Line, engine: Engine, scheduler: Scheduler) -> None:
        self._line = line
        self._engine = engine
        self._scheduler = scheduler
        self._running: dict[str, asyncio.Task[None]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            async for order in self._line:
                id, job = order.pop("id"), order.pop("job")
                if job == "cancel":
                    self._cancel(id)
                else:
                    self._running[id] = tasks.create_task(self._work(id, job, **order))
                    self._running[id].add_done_callback(lambda _, id=id: self._running.pop(id))
            for id in self._running:
                self._cancel(id)

    def _cancel(self, id: str) -> None:
        """Only once: a second cancellation would interrupt the clean-up after the first."""
        if (task := self._running.get(id)) and not task.cancelling():
            task.cancel()
            self._scheduler.counts["cancels"] += 1

    async def _work(self, id: str, job: str, request: Any = None, source: str | None = None) -> None:
        reply = partial(self._line.send, id=id)
        try:
            if job == "prefill":
                await roles.prefill(self._engine, self._scheduler, id, Request(**request), reply)
            elif job == "decode":
                await roles.decode(self._engine, self._scheduler, id, Request(**request), reply, source)
            else:
                reply(report=await self._report(id))
        except Exception as error:  # one request's failure must not end the others
            log.exception("%s of %s failed", job, id)
            reply(error=f"{job} failed: {error}")

    async def _report(self, own_id: str) -> dict[str, Any]:
        """The counts, once the orders that came before this one have ended."""
        if earlier := list(self._running.values())[: list(self._running).index(own_id)]:
            await asyncio.wait(earlier)
        return {name: self._scheduler.counts[name] for name in _COUNTS} | {
            "free_blocks": self._scheduler.cache.free_blocks,
            "num_blocks": self._engine.pool.num_blocks,
            "engine": self._engine.stats(),
        }
