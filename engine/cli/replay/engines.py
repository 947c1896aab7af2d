"""The engines of both sides. They share this process and its loop, and talk over sockets like any others."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from typing import Literal, NamedTuple

from kvferry.engine import Engine, KVPool, PrefixCache, RankGroup, Shard
from kvferry.engine.api.options import Keywords
from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.replay.model import SyntheticModel
from kvferry.transport.faults import FaultPlan

_SOURCE_TIMEOUT_S = 10.0  # a peer here is silent only while this process is held up, which must not cost a hit


class ReplaySettings(NamedTuple):
    instances: int
    prefill_ranks: int
    decode_ranks: int
    pool_blocks: int
    chunk_tokens: int
    transport: Literal["shm", "tcp"]
    max_repairs: int
    chances: Mapping[str, float]
    seed: int


class WatchedFaults(FaultPlan):
    """Calls `on_chunk` as each chunk is announced, which is before any of its bytes are written."""

    on_chunk: Callable[[], None] | None = None

    def draw(self) -> str | None:
        if self.on_chunk is not None:
            self.on_chunk()
        return super().draw()


class DecodeRank(NamedTuple):
    engine: Engine
    cache: PrefixCache
    faults: WatchedFaults


async def open_prefill(
    stack: AsyncExitStack, model: SyntheticModel, settings: ReplaySettings, blocks: int
) -> list[Engine]:
    return await _open_group(stack, settings, [(pool, {}) for pool in _pools(model, settings.prefill_ranks, blocks)])


async def open_decode(
    stack: AsyncExitStack, model: SyntheticModel, settings: ReplaySettings, instance: int
) -> list[DecodeRank]:
    """One instance's ranks. They share their caches if there is another instance."""
    size = settings.decode_ranks
    caches = [PrefixCache(pool) for pool in _pools(model, size, settings.pool_blocks)]
    first_seed = (settings.seed * settings.instances + instance) * size
    plans = [WatchedFaults(settings.chances, first_seed + rank) for rank in range(size)]
    ranks: list[tuple[KVPool, Keywords]] = [
        (cache.pool, {"faults": plan, "share": cache if settings.instances > 1 else None})
        for cache, plan in zip(caches, plans, strict=True)
    ]
    return [DecodeRank(*each) for each in zip(await _open_group(stack, settings, ranks), caches, plans, strict=True)]


def _pools(model: SyntheticModel, ranks: int, blocks: int) -> list[KVPool]:
    try:
        return [KVPool.allocate(model.spec, blocks, model.block_tokens, shard=Shard(n, ranks)) for n in range(ranks)]
    except MemoryError as error:
        raise UsageError(f"{error}; give a smaller --pool-tokens or --limit") from None


async def _open_group(
    stack: AsyncExitStack, settings: ReplaySettings, ranks: list[tuple[KVPool, Keywords]]
) -> list[Engine]:
    leader = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory(prefix='kvferry-'))}/leader"
    if settings.transport == "tcp":
        leader = "tcp://127.0.0.1:0"
    engines = []
    for rank, (pool, own) in enumerate(ranks):
        options: Keywords = {
            "group": RankGroup(rank, len(ranks), leader) if len(ranks) > 1 else None,
            "transport": settings.transport,
            "max_repairs": settings.max_repairs,
            "chunk_bytes": settings.chunk_tokens * pool.spec.bytes_per_token // pool.spec.buffers[0].heads,
            "source_timeout_s": _SOURCE_TIMEOUT_S,
        }
        engines.append(await stack.enter_async_context(Engine(pool, **options | own)))
        leader = engines[-1].address
    return engines
