"""Three instances share their caches, so each turn of a conversation computes only its new tokens.

python examples/fleet.py

The turns go round robin. Then a bit flips in one instance's memory, and nobody admits it.
"""

from contextlib import AsyncExitStack

import torch
import uvloop

from kvferry.engine import CacheSpec, Engine, KVPool, PrefixCache

SPEC = CacheSpec.attention(model="example@1", layers=2, kv_heads=4, head_dim=64, dtype=torch.bfloat16)
CONVERSATION = list(range(256))
KV = torch.randn(16, 16, 4, 64).bfloat16()  # stands in for what the model computes, by block


class Instance:
    def __init__(self, name: str) -> None:
        self.name = name
        self.cache = PrefixCache(KVPool.allocate(SPEC, num_blocks=32, block_tokens=16))
        self.engine = Engine(self.cache.pool, share=self.cache)

    async def serve(self, id: str, tokens: list[int], peers: list[str]) -> list[int]:
        """Returns the request's blocks."""
        with self.cache.reserve(tokens, salt=b"") as extent:
            cached = extent.valid_tokens
            self.cache.commit(extent, await self.engine.fetch(id, extent, sources=peers))
            start, blocks = extent.valid_tokens, list(extent.blocks)
            for view in self.cache.pool.views.values():
                view[blocks[start // 16 :]] = KV[start // 16 : len(blocks)]
                assert torch.equal(view[blocks], KV[: len(blocks)])
            self.cache.commit_computed(extent, start=start, end=len(tokens))
            print(f"{id} on {self.name}: {cached} cached, {start - cached} fetched, {len(tokens) - start} computed")
            return blocks


async def main() -> None:
    a, b, c = fleet = [Instance(name) for name in "ABC"]
    async with AsyncExitStack() as stack:
        peers = [(await stack.enter_async_context(each.engine)).address for each in fleet]  # each skips its own
        for turn, instance in enumerate([a, b, c, a], start=1):
            blocks = await instance.serve(f"turn-{turn}", CONVERSATION[: 64 * turn], peers)

        a.cache.pool.views["0.k"].view(torch.int16)[blocks[9], 0, 0, 0] ^= 1
        await b.serve("turn-4-again", CONVERSATION, peers)
        for instance in fleet:
            counts = b.engine.stats()["sources"].get(instance.engine.address, {"bad_blocks": 0})
            scrubbed = await instance.engine.scrub(instance.cache)
            print(f"{instance.name}: B met {counts['bad_blocks']} bad, a scrub dropped {scrubbed.dropped_blocks}")


if __name__ == "__main__":
    uvloop.run(main())
