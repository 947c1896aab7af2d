"""Two decode ranks, of which one gets a flipped bit. Neither admits the damaged tokens, so their caches stay alike.

python examples/rank_veto.py

The `kvferry` logger's warnings, one for each negative verdict, go to stderr.
The ranks share this process for brevity. torchrun_ranks.py gives each its own.
"""

import asyncio
import tempfile

import torch
import uvloop

from kvferry.engine import CacheSpec, Engine, Extent, KVPool, PrefixCache, RankGroup, Shard
from kvferry.transport.faults import FaultPlan

SPEC = CacheSpec.attention(model="example@1", layers=2, kv_heads=4, head_dim=64, dtype=torch.bfloat16)
PROMPT = list(range(256))


async def decode_rank(rank: int, leader: str, source: str, all_done: asyncio.Barrier) -> str:
    pool = KVPool.allocate(SPEC, num_blocks=32, block_tokens=16, shard=Shard(tp_rank=rank, tp_size=2))
    cache = PrefixCache(pool)
    faults = FaultPlan({"flip_bit": 1.0}, limit=1) if rank == 1 else None
    # By default the damaged range would be fetched again, and the transfer would pass.
    async with Engine(pool, group=RankGroup(rank, 2, leader), faults=faults, max_repairs=0) as engine:
        with cache.reserve(PROMPT, salt=b"") as extent:
            verdict = await engine.receive("request-1", extent, source=source)
            cache.commit(extent, verdict)  # the model would now recompute from extent.valid_tokens
        await all_done.wait()  # a rank that closes its engine breaks its group
    return f"rank {rank} cached {cache.match(PROMPT, salt=b'')} of {len(PROMPT)} tokens: {verdict}"


async def main() -> None:
    pool = KVPool.allocate(SPEC, num_blocks=16, block_tokens=16)
    for view in pool.views.values():  # stands in for the model's prefill
        view.normal_()
    with tempfile.TemporaryDirectory() as folder:
        async with Engine(pool) as prefill:
            sending = prefill.send("request-1", Extent(PROMPT, range(16), salt=b""))
            leader, all_done = f"ipc://{folder}/leader", asyncio.Barrier(2)
            lines = await asyncio.gather(*(decode_rank(rank, leader, prefill.address, all_done) for rank in range(2)))
            print(*lines, f"prefill was told: {(await sending).reason}", sep="\n")


if __name__ == "__main__":
    uvloop.run(main())
