"""A worker: a model, its pool and an engine, with a task for each of the router's orders."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch
import transformers

from kvferry.engine import Engine, Extent, PrefixCache, Scheduler
from kvferry.engine.hosts.transformers import PagedModel
from kvferry.transport.faults import FaultPlan
from serving.answer import Answer
from serving.messages import Line, Request, Settings

log = logging.getLogger("serving")

Reply = Callable[..., None]


def load_model(name: str) -> transformers.PreTrainedModel:
    """In float32: at lower precision, how a prompt is cut into chunks can change the most likely token."""
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


async def serve(sock: socket.socket, settings: Settings) -> None:
    """Work until the router closes its end of the socket, or dies."""
    with closing(await Line.open(sock)) as line:
        paged = PagedModel.allocate(
            load_model(settings.model),
            name=settings.model,
            max_tokens=settings.pool_tokens,
            block_tokens=settings.block_tokens,
        )

        def forward(extent: Extent, start: int, end: int) -> int:
            return int(paged.forward(extent, start, end).argmax())

        faults = FaultPlan(settings.faults) if any(settings.faults.values()) else None
        engine = Engine(paged.pool, timeout_s=settings.timeout_s, max_repairs=settings.max_repairs, faults=faults)
        async with engine:
            scheduler = Scheduler(engine, paged.cache, forward, step_tokens=settings.step_tokens)
            await Worker(line, engine, paged.cache, scheduler).run()


class Worker:
    def __init__(self, line: Line, engine: Engine, cache: PrefixCache, scheduler: Scheduler) -> None:
        self._line = line
        self._engine = engine
        self._cache = cache
        self._scheduler = scheduler
        self._cancels = 0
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
        if task := self._running.get(id):
            self._cancels += task.cancel()

    async def _work(self, id: str, job: str, request: Any = None, sender: Any = None) -> None:
        reply = partial(self._line.send, id=id)
        try:
            if job == "prefill":
                await self._prefill(id, Request(**request), reply)
            elif job == "decode":
                await self._decode(id, Request(**request), reply, sender)
            else:
                reply(report=await self._report(id))
        except Exception as error:  # one request's failure must not end the others
            log.exception("%s of %s failed", job, id)
            reply(error=f"{job} failed: {error}")

    async def _prefill(self, id: str, request: Request, reply: Reply) -> None:
        sender = {"source": self._engine.address, "incarnation": self._engine.incarnation}
        await self._scheduler.prefill(id, request.tokens, salt=request.salt, on_offer=lambda: reply(sender=sender))

    async def _decode(self, id: str, request: Request, reply: Reply, sender: dict[str, str] | None) -> None:
        if sender is None:
            admission = self._scheduler.reserve(request.tokens, salt=request.salt)
        else:
            admission = self._scheduler.receive(id, request.tokens, salt=request.salt, **sender)
        async with admission as generation:
            answer = Answer(request, generation.reused_tokens)
            while not answer.finish:
                reply(update=answer.add(await generation.next_token()))

    async def _report(self, own_id: str) -> dict[str, Any]:
        """The counts, once the orders that came before this one have ended."""
        if earlier := list(self._running.values())[: list(self._running).index(own_id)]:
            await asyncio.wait(earlier)
        return self._scheduler.stats() | {
            "cancels": self._cancels,
            "free_blocks": self._cache.free_blocks,
            "num_blocks": self._engine.pool.num_blocks,
            "engine": self._engine.stats(),
        }
