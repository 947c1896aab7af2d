"""What sharing costs: a fetch from a peer and a load from RAM beside a receive, keeping digests, and a miss.

    python -m benchmarks.sharing [--transport shm] [--tokens 4096] [--runs 9]

The peers are in another process. The ways take turns, so that a change in the machine's speed hits them all. Each clock
runs from the call to the verdict, and the last run's bytes are checked. The plain receive goes into a host's own
blocks, for which no digests are kept; every other way goes into the same blocks of a PrefixCache.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack

import numpy as np
import torch

from benchmarks.contenders.kvferry_engine import PRELOAD, SPEC
from benchmarks.network import isolate
from benchmarks.report import machine
from benchmarks.streaming import spread
from benchmarks.work import BLOCK_TOKENS, BLOCKS, IDLE_S, TIMEOUT_S, PoolContents
from kvferry.engine import Engine, Extent, Handle, KVPool, MemoryStore, PrefixCache
from kvferry.engine.cli.processes import MessagePipe, WorkerSet, receive_all

PEERS = 8
_PLAIN, _KEEPING = "`receive`", "`receive`, keeping digests"
_MISS = f"A miss over {PEERS} peers"


async def peers(parent: MessagePipe, transport: str, length: int, pipe: MessagePipe) -> None:
    """The first has the prompt. The others have small pools, since a miss reads no page."""
    torch.set_num_threads(1)
    caches = [PrefixCache(KVPool.allocate(SPEC, 1 if n else BLOCKS, BLOCK_TOKENS)) for n in range(PEERS)]
    PoolContents(1).fill(list(caches[0].pool.views.values()))
    async with AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(Engine(c.pool, share=c, transport=transport)) for c in caches]
        with caches[0].reserve(range(length), salt=b"") as extent:
            caches[0].commit_computed(extent, start=0, end=length)
        await engines[0].scrub(caches[0])
        pipe.send([[engine.address for engine in engines], list(extent.blocks)])
        while id := await pipe.receive_async():
            sending = engines[0].send(id, Extent(range(length), extent.blocks, salt=b""))
            pipe.send()
            await sending
    parent.send()


async def asker(parent: MessagePipe, transport: str, length: int, runs: int, pipe: MessagePipe) -> None:
    torch.set_num_threads(1)
    cache = PrefixCache(KVPool.allocate(SPEC, length // BLOCK_TOKENS, BLOCK_TOKENS))
    ram = MemoryStore(SPEC, max_bytes=length * SPEC.bytes_per_token * 9 // 8 + (16 << 20))
    (addresses, their_blocks), ids, times = pipe.receive(), map(str, itertools.count()), defaultdict(list)
    views, contents = list(cache.pool.views.values()), PoolContents(1)
    async with Engine(cache.pool, share=cache, transport=transport) as engine:
        ways: dict[str, Callable[[str, Extent], Handle]] = {
            _PLAIN: lambda id, extent: engine.receive(id, extent, source=addresses[0]),
            _KEEPING: lambda id, extent: engine.receive(id, extent, source=addresses[0]),
            "`fetch` from a peer": lambda id, extent: engine.fetch(id, extent, sources=addresses[:1]),
            "`fetch` from a `MemoryStore`": lambda id, extent: engine.fetch(id, extent, sources=[ram]),
            _MISS: lambda id, extent: engine.fetch(id, extent, sources=addresses),
        }
        for run, (way, call) in itertools.product(range(runs + 1), ways.items()):
            cache.clear()
            with cache.reserve(range(length), salt=b"other" if way == _MISS else b"") as reserved:
                id, extent = next(ids), Extent(range(length), reserved.blocks, salt=b"") if way == _PLAIN else reserved
                if way in (_PLAIN, _KEEPING):
                    pipe.exchange(id)
                for view in views if run == runs else ():
                    view.zero_()
                await asyncio.sleep(IDLE_S)
                start_s = time.perf_counter()
                verdict = await call(id, extent)
                times[way].append(time.perf_counter() - start_s)
                if verdict.repairs or verdict.verified_tokens != (0 if way == _MISS else length):
                    raise AssertionError(f"{way}: {verdict}")
                if way != _MISS and run == runs:
                    contents.check(views, np.array(their_blocks), np.array(reserved.blocks), first_head=0)
                if way == _KEEPING:
                    cache.commit(reserved, verdict)
                    if not run:
                        await engine.send(id, reserved, to=ram)
                    start_s = time.perf_counter()
                    await engine.scrub(cache)
                    times["`scrub` of those blocks"].append(time.perf_counter() - start_s)
        pipe.send(None)
    parent.send({way: times_s[1:] for way, times_s in times.items()})  # the first run connects, and touches the pages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--transport", choices=("shm", "tcp"), default="shm")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--runs", type=int, default=9)
    options = parser.parse_args()
    if options.runs < 1 or options.tokens not in range(BLOCK_TOKENS, BLOCKS * BLOCK_TOKENS + 1, BLOCK_TOKENS):
        parser.error(f"--runs must be at least 1, and --tokens 1 to {BLOCKS} blocks of {BLOCK_TOKENS}")
    isolate()
    one, other = MessagePipe.pair()
    with WorkerSet(preload=PRELOAD, cleanup_s=0) as workers:
        holders = workers.start(peers, options.transport, options.tokens, one, name="peers")
        fetcher = workers.start(asker, options.transport, options.tokens, options.runs, other, name="asker")
        one.close()
        other.close()
        _, times = receive_all([holders, fetcher], TIMEOUT_S)
    print("| Way | ms | Speed over `receive` |\n|---|--:|--:|")
    for way, times_s in times.items():
        ratio = statistics.median(plain / own for plain, own in zip(times[_PLAIN], times_s, strict=True))
        print(f"| {way} | {spread(times_s)} | {'' if way == _MISS else f'{ratio:.2f}'} |")
    size_mib = options.tokens * SPEC.bytes_per_token >> 20
    print(f"\n{options.tokens:,} tokens, {size_mib} MiB, over {options.transport}. {machine()}.")


if __name__ == "__main__":
    main()
