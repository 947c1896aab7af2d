"""Wrap the tensors that a host already has. The two sides differ in memory order and in block size.

python examples/host_tensors.py

A view is indexed [block, token, head, width], and its strides say the rest. Wrapping copies nothing.
"""

import torch
import uvloop

from kvferry.engine import CacheSpec, Engine, Extent, KVPool

LAYERS, HEADS, WIDTH = 2, 4, 64
SPEC = CacheSpec.attention(model="example@1", layers=LAYERS, kv_heads=HEADS, head_dim=WIDTH, dtype=torch.float16)
PROMPT = list(range(64))


async def main() -> None:
    # Prefill has a tensor for each layer: [K or V, block, token, head, width], with blocks of 16 tokens.
    layers = [torch.randn(2, 8, 16, HEADS, WIDTH).half() for _ in range(LAYERS)]
    source = KVPool.wrap(SPEC, {f"{n}.{role}": layers[n][i] for n in range(LAYERS) for i, role in enumerate("kv")})

    # Decode has one for the model: [block, layer, K or V, head, token, width], with blocks of 32 tokens.
    whole = torch.randn(4, LAYERS, 2, HEADS, 32, WIDTH).half()
    views = {f"{n}.{role}": whole[:, n, i].transpose(1, 2) for n in range(LAYERS) for i, role in enumerate("kv")}
    target = KVPool.wrap(SPEC, views)

    # With its own block manager, a host passes plain extents, and caches no more than `verdict.verified_tokens`.
    sent, received = [5, 0, 3, 6], [2, 1]
    async with Engine(source) as prefill, Engine(target) as decode:
        sending = prefill.send("request-1", Extent(PROMPT, sent, salt=b""))
        verdict = await decode.receive("request-1", Extent(PROMPT, received, salt=b""), source=prefill.address)
        await sending

    expected = torch.stack(layers)[:, :, sent].flatten(2, 3)  # [layer, K or V, token, head, width]
    seen = whole[received].permute(1, 2, 0, 4, 3, 5).flatten(2, 3)
    print(f"{verdict}; exact: {torch.equal(seen, expected)}")


if __name__ == "__main__":
    uvloop.run(main())
