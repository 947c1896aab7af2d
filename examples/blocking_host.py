"""A host without an event loop: a scheduler that polls its transfers between model steps.

python examples/blocking_host.py

A BlockingEngine works on a thread of its own, so the bytes move while the host computes.
"""

import time
from contextlib import ExitStack

import torch

from kvferry.engine import BlockingEngine, CacheSpec, Extent, KVPool, PrefixCache

SPEC = CacheSpec.attention(model="example@1", layers=2, kv_heads=4, head_dim=64, dtype=torch.bfloat16)
PROMPTS = {f"request-{n}": list(range(100 * n, 100 * n + 64)) for n in range(3)}


def main() -> None:
    source, target = (KVPool.allocate(SPEC, num_blocks=16, block_tokens=16) for _ in range(2))
    for view in source.views.values():  # stands in for the model's prefill
        view.normal_()
    cache = PrefixCache(target)

    with BlockingEngine(source) as prefill, BlockingEngine(target) as decode, ExitStack() as reservations:
        sends, waiting = [], {}
        for n, (id, tokens) in enumerate(PROMPTS.items()):
            sends.append(prefill.send(id, Extent(tokens, range(4 * n, 4 * n + 4), salt=b""), meta={"first_token": n}))
            extent = reservations.enter_context(cache.reserve(tokens, salt=b""))
            waiting[decode.receive(id, extent, source=prefill.address)] = extent

        while waiting:
            time.sleep(0.01)  # stands in for a model step over the requests that are running
            # In a group, `settle` gives every rank the same handles in the same order, so all form the same batch.
            for handle in decode.settle(waiting):
                verdict = handle.result()
                cache.commit(waiting.pop(handle), verdict)
                print(f"{handle.id} joins the batch: {verdict}; meta: {verdict.meta}")

        for handle in sends:
            handle.result()  # or simply wait
    print(f"cached: {[cache.match(tokens, salt=b'') for tokens in PROMPTS.values()]}")


if __name__ == "__main__":
    main()
