"""One request's life in the prefill worker, and in the decode worker. Cancelling its task is safe at every await."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from kvferry.engine import Engine, Extent, Handle, PoolExhausted
from serving.answer import Answer
from serving.messages import Request
from serving.scheduler import Scheduler

Reply = Callable[..., None]


async def prefill(engine: Engine, scheduler: Scheduler, id: str, request: Request, reply: Reply) -> None:
    """Offer the cached prefix at once, and each chunk as it is computed. The first token goes with the last chunk."""
    async with (
        scheduler.reserve(request.tokens, request.salt) as extent,
        ended(engine.send(id, extent, ready=extent.valid_tokens)) as sending,
    ):
        scheduler.counts["reused_tokens"] += extent.valid_tokens
        reply(source=engine.address)
        while extent.valid_tokens < len(extent.tokens) and not sending.done():  # done early: nobody wants the rest
            token = await scheduler.step(extent)
            last = extent.valid_tokens == len(extent.tokens)
            sending.advance(extent.valid_tokens, meta={"first_token": token} if last else None)
        await sending


async def decode(
    engine: Engine, scheduler: Scheduler, id: str, request: Request, reply: Reply, source: str | None
) -> None:
    """Fetch what the prefix cache lacks, compute what was not verified, and generate."""
    answer = Answer(request)
    if source is not None:
        async with (
            ended(engine.receive(id, None, source=source)) as receiving,  # keeps the offer alive while we queue
            scheduler.reserve(request.tokens, request.salt) as extent,
        ):
            answer.reused_tokens = extent.valid_tokens
            scheduler.counts["reused_tokens"] += extent.valid_tokens
            receiving.start(extent)
            verdict = await receiving
            scheduler.cache.commit(extent, verdict)
            if verdict.verified:
                token = verdict.meta["first_token"]
            else:
                scheduler.counts["recomputed_tokens"] += len(extent.tokens) - extent.valid_tokens
                token = await scheduler.complete(extent)
            await generate(scheduler, extent, token, answer, reply)
    while not answer.finish:  # it was preempted, or there is no prefill worker
        async with scheduler.reserve(request.tokens + answer.tokens, request.salt) as extent:
            if not answer.tokens:
                answer.reused_tokens = extent.valid_tokens
            await generate(scheduler, extent, await scheduler.complete(extent), answer, reply)


async def generate(scheduler: Scheduler, extent: Extent, token: int, answer: Answer, reply: Reply) -> None:
    """Go on from `token` until the answer ends or the pool is full. Each step is committed, for the next turn."""
    while True:
        reply(update=answer.add(token))
        if answer.finish:
            return
        try:
            scheduler.cache.extend(extent, [token])
        except PoolExhausted:
            # Requests that waited here, holding their blocks, could all wait for each other. So give them up and
            # queue again: what was committed stays cached until somebody needs the room.
            scheduler.counts["preemptions"] += 1
            return
        token = await scheduler.step(extent)


@asynccontextmanager
async def ended(handle: Handle) -> AsyncIterator[Handle]:
    """However the block is left, the transfer is over afterwards, and the other side has been told."""
    try:
        yield handle
    finally:
        handle.cancel()
        await handle
