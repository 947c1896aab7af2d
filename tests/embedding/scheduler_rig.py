"""Schedulers around a model that checks every page that it would read."""

import asyncio
import contextlib
import threading

from oracle import Truth
from support import SPEC, open_side, prompt

from kvferry.engine import PrefixCache, Scheduler


class Worker:
    """One rank. A request's salt is its seed, which decides its KV and the tokens that follow its prompt."""

    def __init__(self, engine, step_tokens):
        self.engine, self.cache = engine, PrefixCache(engine.pool)
        self.scheduler = Scheduler(engine, self.cache, self.forward, step_tokens=step_tokens)
        self.steps = []
        self.go = threading.Event()
        self.go.set()
        self.after_write = lambda: None

    def forward(self, extent, start, end):
        self.steps.append((start, end))
        assert self.go.wait(60)
        seed, pool = int(extent.salt), self.engine.pool
        truth = Truth(pool.spec, end, seed)
        assert not start or truth.holds(pool, extent, start), "the model would read wrong KV"
        truth.write(pool, extent, start, end)
        self.after_write()
        return prompt(end + 1, seed)[end]

    @property
    def idle(self):
        pending = self.engine.stats()["pending"] + self.scheduler.stats()["waiting"]
        return not pending and self.cache.free_blocks == self.engine.pool.num_blocks

    def reserve(self, length, seed=0):
        return self.scheduler.reserve(prompt(length, seed), salt=b"%d" % seed)

    def prefill(self, id, length, seed=0, **options):
        return self.scheduler.prefill(id, prompt(length, seed), salt=b"%d" % seed, **options)

    def receive(self, id, source, length, seed=0):
        return self.scheduler.receive(id, prompt(length, seed), salt=b"%d" % seed, source=source.engine.address)


@contextlib.asynccontextmanager
async def open_workers(spec=SPEC, blocks=64, *, tp=1, step_tokens=32, **options):
    """The ranks of one side. If the block ends well, they must have left nothing behind."""
    async with open_side(spec, tp, pool={"num_blocks": blocks}, **options) as side:
        workers = [Worker(engine, step_tokens) for engine in side.engines]
        try:
            async with asyncio.timeout(120):
                yield workers
        finally:
            for worker in workers:
                worker.go.set()
        assert all(worker.idle for worker in workers)


async def answer(admission, count=1):
    """Generates this many tokens, checks them, and returns the generation."""
    async with admission as generation:
        length, seed = len(generation.extent.tokens), int(generation.extent.salt)
        assert [await generation.next_token() for _ in range(count)] == prompt(length + count, seed)[length:]
    return generation


async def serve(prefill, decode, id, length, seed=0, count=1):
    """One request through both sides, as a router would take it. Returns the generation and the send's verdict."""
    offered = asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        sending = tasks.create_task(prefill.prefill(id, length, seed, on_offer=offered.set))
        await offered.wait()
        generation = await answer(decode.receive(id, prefill, length, seed), count)
    return generation, sending.result()


async def turns(count=20):
    """Lets every task that can run do so."""
    for _ in range(count):
        await asyncio.sleep(0)


async def cancelled(task):
    await asyncio.wait([task])
    return task.cancelled()
