"""kvferry, through its public API. A receiver returns with the group's verdict."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch

from benchmarks.contenders.base import Contender
from benchmarks.work import BLOCK_TOKENS, BLOCKS, HEAD_DIM, HEADS, LAYERS, TransferCase
from kvferry.engine import CacheSpec, Engine, Extent, KVPool, RankGroup, Shard

SPEC = CacheSpec.attention("llama-3-8b", layers=LAYERS, kv_heads=HEADS, head_dim=HEAD_DIM, dtype=torch.bfloat16)

PRELOAD = "numba", __name__
"""The modules that are slow to import, for a `WorkerSet` to load once. This one brings torch and the engine."""


class Kvferry(Contender):
    """Settings: `wrapped`, and any of the engine's options."""

    @staticmethod
    def receivers(case: TransferCase) -> int:
        return HEADS // case.heads

    def allocate(self) -> list[torch.Tensor]:
        shard = Shard() if self.sends else Shard(self.rank, self.receivers(self.case))
        if self.settings.pop("wrapped", False):
            views = {buffer.name: view for buffer, view in zip(SPEC.buffers, super().allocate(), strict=True)}
            self.pool = KVPool.wrap(SPEC, views, shard=shard)
        else:
            self.pool = KVPool.allocate(SPEC, BLOCKS, BLOCK_TOKENS, shard=shard)
        return list(self.pool.views.values())

    async def connect(self) -> None:
        size = self.pool.shard.tp_size
        group = RankGroup(self.rank, size, f"ipc://{self.scratch}/leader") if size > 1 else None
        self.engine = Engine(self.pool, group=group, **self.settings)
        await self.engine.start()
        self.ids = map(str, itertools.count())
        self.tokens = list(range(self.case.tokens))
        if self.sends:
            self.pipe.send(self.engine.address)
        else:
            self.source = self.pipe.receive()
            for pipe in self.pipes[1:]:
                pipe.send(self.source)

    async def next_message(self) -> Any:
        return await self.pipe.receive_async()

    async def move(self, source: np.ndarray, target: np.ndarray) -> None:
        if self.sends:
            verdict = await self.engine.send(next(self.ids), Extent(self.tokens, source, salt=b""))
        else:
            verdict = await self.engine.receive(
                next(self.ids), Extent(self.tokens, target, salt=b""), source=self.source
            )
        if not verdict.verified or verdict.repairs:
            raise AssertionError(verdict)

    async def close(self) -> None:
        await self.engine.close()
