"""A decode worker loads what the disk has of a conversation, and fetches only the rest from prefill.

python examples/disk_then_prefill.py

Each turn gets a new decode worker with an empty pool, as after a restart.
"""

import tempfile

import torch
import uvloop

from kvferry.engine import CacheSpec, DiskStore, Engine, Extent, KVPool, PrefixCache

SPEC = CacheSpec.attention(model="example@1", layers=2, kv_heads=4, head_dim=64, dtype=torch.bfloat16)
CONVERSATION = list(range(160))


async def decode_turn(folder: str, id: str, tokens: list[int], prefill_address: str) -> torch.Tensor:
    """Returns the first layer's keys, where a real worker would decode."""
    pool = KVPool.allocate(SPEC, num_blocks=32, block_tokens=8)  # the store does not mind the block size
    cache, store = PrefixCache(pool), DiskStore(folder, SPEC, max_bytes=1 << 30)
    async with Engine(pool) as engine:
        with cache.reserve(tokens, salt=b"") as extent:
            # A miss is a verdict like any other: commit it, and the valid prefix grows by what was there.
            cache.commit(extent, await engine.receive(f"{id}/load", extent, source=store))
            loaded = extent.valid_tokens

            # Ask prefill even if nothing is lacking, because that is what frees its blocks.
            verdict = await engine.receive(id, extent, source=prefill_address)
            cache.commit(extent, verdict)
            if not verdict.verified:
                raise SystemExit(f"{verdict}: a real worker would compute the rest itself")

            await engine.send(f"{id}/save", extent, to=store)  # writes only what the disk lacks
            saved = engine.stats()["bytes_saved"] // SPEC.bytes_per_token
            print(f"{id}: {loaded} tokens from disk, {len(tokens) - loaded} from prefill, {saved} newly saved")
            return pool.views["0.k"][extent.blocks].flatten(0, 1)[: len(tokens)]


async def main() -> None:
    pool = KVPool.allocate(SPEC, num_blocks=10, block_tokens=16)
    for view in pool.views.values():  # stands in for the model's prefill
        view.normal_()
    async with Engine(pool) as prefill:
        with tempfile.TemporaryDirectory() as folder:
            for turn, length in enumerate([100, 160, 160], start=1):
                id, tokens = f"turn-{turn}", CONVERSATION[:length]
                sending = prefill.send(id, Extent(tokens, range(-(-length // 16)), salt=b""))
                keys = await decode_turn(folder, id, tokens, prefill.address)
                await sending
                assert torch.equal(keys, pool.views["0.k"].flatten(0, 1)[:length])
        print(f"prefill sent {prefill.stats()['bytes_sent'] // SPEC.bytes_per_token} of 420 tokens")


if __name__ == "__main__":
    uvloop.run(main())
