"""Many engines in one process, which a test freezes. Each line of its input is a step, and is answered with JSON."""

import json
import sys
import time

import torch

from kvferry.engine import BlockingEngine, CacheSpec, Extent, KVPool

SPEC = CacheSpec.attention("tiny@1", layers=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16)  # 2 MiB a block
BLOCKS = 12


def extent(blocks=BLOCKS, first=0):
    return Extent(range(16 * blocks), range(first, first + blocks), salt=b"")


def untouched_pool(num_blocks):
    """Its bytes are never looked at, so it is left untouched and takes no memory until it is written."""
    views = {buffer.name: torch.empty(num_blocks, 16, 8, 128, dtype=buffer.dtype) for buffer in SPEC.buffers}
    return KVPool.wrap(SPEC, views)


def main(role, count, transport, address=None):
    pool = untouched_pool(BLOCKS)
    engines = [BlockingEngine(pool, transport=transport, timeout_s=300) for _ in range(int(count))]
    if role == "receivers":
        for n, engine in enumerate(engines):
            engine.receive(f"meet {n}", Extent([], [], salt=b""), source=address).result()
        for n, engine in enumerate(engines):
            engine.receive(f"big {n}", extent(), source=address)
        time.sleep(0.2)  # for the fetches to leave
    else:
        for n, engine in enumerate(engines):
            engine.send(f"meet {n}", Extent([], [], salt=b""))
            engine.send(f"big {n}", extent())
    print(json.dumps([engine.address for engine in engines]), flush=True)
    sys.stdin.readline()
    while not all(engine.stats()["bytes_sent"] for engine in engines):
        time.sleep(0.01)
    time.sleep(0.2)  # for the results to leave
    print("null", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
