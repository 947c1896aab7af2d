"""The engines of both sides. They share this process and its loop, and talk over sockets like any others."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from typing import Literal, NamedTuple

from kvferry.engine import Engine, KVPool, RankGroup, Shard
from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.replay.model import SyntheticModel
from kvferry.transport.faults import FaultPlan


class ReplaySettings(NamedTuple):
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


async def open_side(
    stack: AsyncExitStack,
    model: SyntheticModel,
    settings: ReplaySettings,
    blocks: int,
    faults: list[WatchedFaults | None],
) -> list[Engine]:
    """An engine for each entry of `faults`, with a pool of `blocks`."""
    leader = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory(prefix='kvferry-'))}/leader"
    if settings.transport == "tcp":
        leader = "tcp://127.0.0.1:0"
    engines = []
    for rank, plan in enumerate(faults):
        try:
            pool = KVPool.allocate(model.spec, blocks, model.block_tokens, shard=Shard(rank, len(faults)))
        except MemoryError as error:
            raise UsageError(f"{error}; give a smaller --pool-tokens or --limit") from None
        engine = Engine(
            pool,
            group=RankGroup(rank, len(faults), leader) if len(faults) > 1 else None,
            transport=settings.transport,
            max_repairs=settings.max_repairs,
            chunk_bytes=settings.chunk_tokens * model.spec.bytes_per_token // model.spec.buffers[0].heads,
            faults=plan,
        )
        engines.append(await stack.enter_async_context(engine))
        leader = engine.address
    return engines
