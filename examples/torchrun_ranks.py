"""Two tensor-parallel groups under torchrun: the first half of the ranks prefill, and the second half decode.

torchrun --standalone --nproc-per-node 4 examples/torchrun_ranks.py

Across machines, start torchrun on each as usual, with the same KVFERRY_SECRET in the environment.
"""

import os
from functools import partial

import torch
import torch.distributed as dist

from kvferry.engine import BlockingEngine, CacheSpec, KVPool, PrefixCache, RankGroup, Shard

SPEC = CacheSpec.attention(model="example@1", layers=4, kv_heads=8, head_dim=64, dtype=torch.bfloat16)
PROMPT = list(range(200))
BLOCK_TOKENS = 16


def fake_kv(name: str, pool: KVPool) -> torch.Tensor:
    """Stands in for a model: this rank's heads of one buffer, as [token, head, width]."""
    generator = torch.Generator().manual_seed(list(pool.views).index(name))
    whole = torch.randn(len(PROMPT), 8, 64, generator=generator).bfloat16()
    return whole.chunk(pool.shard.tp_size, dim=1)[pool.shard.tp_rank]


def broadcast_text(text: str, source: int) -> str:
    """In a real deployment, the router tells decode where a request was prefilled."""
    data = torch.tensor(list(text.encode().ljust(256)), dtype=torch.uint8)
    dist.broadcast(data, source)
    return bytes(data.tolist()).decode().rstrip()


def main() -> None:
    if not dist.is_torchelastic_launched():
        raise SystemExit("start this example with torchrun, as its first lines show")
    dist.init_process_group("gloo")
    half = dist.get_world_size() // 2
    if dist.get_world_size() not in (2, 4, 8, 16):
        raise SystemExit("this example takes 2, 4, 8 or 16 ranks")
    prefills = dist.get_rank() < half
    side, _ = dist.new_subgroups(half)
    secret = os.environ.get("KVFERRY_SECRET")

    # Ranks on one machine get an ipc:// address, unless they name a host because their peers are elsewhere.
    one_machine = os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]
    host = os.environ["MASTER_ADDR"] if prefills and not one_machine else None
    group = RankGroup.from_torch_distributed(side, host=host)

    # Ranks seldom have the same memory to spare, and their caches must evict alike.
    pool = KVPool.allocate(
        SPEC,
        block_tokens=BLOCK_TOKENS,
        shard=Shard(tp_rank=group.rank, tp_size=group.size),
        max_tokens=1024 + 512 * group.rank,
        agree=partial(group.minimum, secret=secret),
    )
    cache = PrefixCache(pool)

    with BlockingEngine(pool, group=group, secret=secret) as engine, cache.reserve(PROMPT, salt=b"") as extent:
        source = broadcast_text(engine.address, source=0)
        positions = torch.arange(len(PROMPT))
        rows = torch.tensor(extent.blocks)[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
        if prefills:
            for name, view in pool.views.items():
                view[rows] = fake_kv(name, pool)
            cache.commit_computed(extent, start=0, end=len(PROMPT))
            engine.send("request-1", extent).result()
        else:
            verdict = engine.receive("request-1", extent, source=source).result()
            cache.commit(extent, verdict)
            exact = all(torch.equal(view[rows], fake_kv(name, pool)) for name, view in pool.views.items())
            report = f"{verdict}; exact: {exact}; {pool.num_blocks} blocks; over {engine.stats()['transport']}"
            print(f"decode rank {group.rank}: {report}\n", end="", flush=True)
        dist.barrier()  # a rank that closes its engine breaks its group
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
