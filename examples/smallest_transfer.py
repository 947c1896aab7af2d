"""The smallest transfer: one prompt's KV from a prefill engine into a decode engine's prefix cache.

python examples/smallest_transfer.py

Both engines are in this process. In two processes, only `prefill.address` and the id need to be passed along.
"""

import torch
import uvloop

from kvferry.engine import CacheSpec, Engine, Extent, KVPool, PrefixCache

SPEC = CacheSpec.attention(model="example@1", layers=2, kv_heads=4, head_dim=64, dtype=torch.bfloat16)
PROMPT = list(range(64))


async def main() -> None:
    source, target = (KVPool.allocate(SPEC, num_blocks=16, block_tokens=16) for _ in range(2))
    blocks = [7, 2, 9, 4]
    for view in source.views.values():  # stands in for the model's prefill
        view[blocks] = torch.randn_like(view[blocks])

    cache = PrefixCache(target)
    async with Engine(source) as prefill, Engine(target) as decode:
        sending = prefill.send("request-1", Extent(PROMPT, blocks, salt=b""), meta={"first_token": 42})
        with cache.reserve(PROMPT, salt=b"") as extent:
            verdict = await decode.receive("request-1", extent, source=prefill.address)
            cache.commit(extent, verdict)
            exact = all(
                torch.equal(target.views[name][extent.blocks], view[blocks]) for name, view in source.views.items()
            )
        await sending  # now prefill may reuse its blocks

    print(f"{verdict}; meta: {verdict.meta}; exact: {exact}; cached: {cache.match(PROMPT, salt=b'')} tokens")


if __name__ == "__main__":
    uvloop.run(main())
