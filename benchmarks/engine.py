"""kvferry on its own: request rate, the host's loop, long prompts, start-up and planning.

python -m benchmarks.engine [rate] [loop] [scale] [scale_wrapped] [start] [plan]
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import itertools
import re
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.contenders.kvferry_engine import SPEC
from benchmarks.report import machine
from benchmarks.work import TIMEOUT_S
from kvferry.engine import CacheSpec, Engine, Extent, Handle, KVPool, RankGroup, Shard
from kvferry.engine.cli.processes import MessagePipe, WorkerSet, receive_all
from kvferry.engine.layout.plan import plan as plan_routes

SMALL = CacheSpec.attention("small", layers=2, kv_heads=2, head_dim=64, dtype=torch.bfloat16)
SPECS = {spec.model: spec for spec in (SPEC, SMALL)}
MIB = 1 << 20


def make_pool(model: str, blocks: int, wrapped: bool, seed: int) -> KVPool:
    spec, rng = SPECS[model], np.random.default_rng(seed)
    shape = blocks, 16, spec.buffers[0].heads, spec.buffers[0].width
    if wrapped:
        pool = KVPool.wrap(spec, {buffer.name: torch.empty(shape, dtype=buffer.dtype) for buffer in spec.buffers})
    else:
        pool = KVPool.allocate(spec, blocks)
    noise = rng.integers(1 << 15, size=shape, dtype=np.int16)
    for number, view in enumerate(pool.views.values()):
        np.add(noise, number, out=view.view(torch.int16).numpy())
    return pool


def extent(tokens: int, first: int) -> Extent:
    """The blocks from `first` on, out of order."""
    count = tokens // 16
    return Extent(range(tokens), [first + block * 97 % count for block in range(count)], salt=b"")


def own_bytes() -> int:
    """This process's private memory, and what its staging has touched."""
    private = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    total = int(private[1]) * 1024
    for fd in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            ours = "kvferry-staging" in str(fd.readlink()) and fd.lstat().st_mode & 0o200
            total += fd.stat().st_blocks * 512 if ours else 0
    return total


async def prefill(pipe: MessagePipe, model: str, blocks: int, wrapped: bool) -> None:
    """Offers whatever it is told to: lists of (id, tokens, first block)."""
    torch.set_num_threads(1)
    pool = make_pool(model, blocks, wrapped, seed=1)
    before = own_bytes()
    async with Engine(pool) as engine:
        pipe.send(engine.address)
        while True:
            message = await pipe.receive_async()
            if message == "memory":
                pipe.send(own_bytes() - before)
                continue
            for transfer_id, tokens, first in message:
                engine.send(transfer_id, extent(tokens, first))


class EnginePair:
    """A decode engine here, and a prefill engine in another process."""

    def __init__(self, engine: Engine, pipe: MessagePipe, source: str) -> None:
        self.engine, self.pipe, self._source = engine, pipe, source
        self._ids = map(str, itertools.count())

    def start(self, tokens: int, first: int = 0) -> Handle:
        self.pipe.send([(transfer_id := next(self._ids), tokens, first)])
        return self.engine.receive(transfer_id, extent(tokens, first), source=self._source)

    async def time(self, tokens: int, first: int = 0) -> float:
        start_s = time.perf_counter()
        if not (verdict := await self.start(tokens, first)).verified:
            raise AssertionError(verdict)
        return time.perf_counter() - start_s


@contextlib.asynccontextmanager
async def pair(pool: KVPool) -> AsyncIterator[EnginePair]:
    with WorkerSet(cleanup_s=0) as workers:
        sender = workers.start(prefill, pool.spec.model, pool.num_blocks, pool.memory is None, name="prefill")
        [source] = receive_all([sender], TIMEOUT_S)
        async with Engine(pool) as engine:
            yield EnginePair(engine, sender, source)


async def rate() -> dict[str, Any]:
    async def client(block: int) -> None:
        for _ in range(150):
            await both.time(16, block)

    rates = []
    for _ in range(5):
        async with pair(make_pool(SMALL.model, 64, wrapped=False, seed=2)) as both:
            await both.time(16)
            start_s = time.perf_counter()
            await asyncio.gather(*map(client, range(64)))
            rates.append(64 * 150 / (time.perf_counter() - start_s))
    figures = f"{statistics.median(rates):,.0f} and {min(rates):,.0f}"
    return {"One-block transfers a second, 64 in flight, median and worst of 5": figures}


async def loop() -> dict[str, Any]:
    late_s, behind_s = [], []
    async with pair(make_pool(SPEC.model, 257, wrapped=False, seed=2)) as both:
        await both.time(4096)
        for _ in range(20):
            large = both.start(4096)
            while not large.done():
                start_s = time.perf_counter()
                await asyncio.sleep(0.001)
                late_s.append(time.perf_counter() - start_s - 0.001)
            large = both.start(4096)
            await asyncio.sleep(0.01)
            behind_s.append(await both.time(16, first=256))
            assert not large.done()
            assert await large
    return {
        "Lateness of a 1 ms timer during case A, p99": f"{np.percentile(late_s, 99) * 1e3:.1f} ms",
        "Case B behind A, median and worst of 20": f"{np.median(behind_s) * 1e3:.1f} and {max(behind_s) * 1e3:.1f} ms",
    }


async def scale(wrapped: bool = False) -> dict[str, Any]:
    pool, times_s, peak = make_pool(SPEC.model, 2560, wrapped, seed=2), {4096: [], 40_960: []}, {}
    before = own_bytes()
    async with pair(pool) as both:
        for tokens in times_s:
            timing, seen = asyncio.create_task(both.time(tokens)), []
            while not timing.done():
                seen += [own_bytes() - before, both.pipe.exchange("memory")]
                await asyncio.sleep(0.005)
            peak[tokens] = max(seen) / MIB
        for run in range(5):
            for tokens, times in times_s.items():
                times.append(await both.time(tokens, first=0 if tokens > 4096 else 256 * run) / tokens)
    short, long = (SPEC.bytes_per_token / statistics.median(times) / 1e9 for times in times_s.values())
    kind = "wrapped" if wrapped else "allocated"
    return {
        f"GB/s at 4,096 and 40,960 tokens, {kind} pools": f"{short:.1f} and {long:.1f}",
        f"The larger engine's own memory at those, {kind} pools": f"{peak[4096]:.0f} and {peak[40_960]:.0f} MiB",
    }


async def scale_wrapped() -> dict[str, Any]:
    return await scale(wrapped=True)


async def start() -> dict[str, Any]:
    pool = make_pool(SPEC.model, 64, wrapped=True, seed=2)
    start_s = time.perf_counter()
    async with Engine(pool):
        start_s = time.perf_counter() - start_s
    async with pair(pool) as both:
        first_s, second_s = await both.time(16), await both.time(16, first=1)
    return {
        "Starting a process's first engine": f"{start_s:.2f} s",
        "Its first case B, with connecting, and its second": f"{first_s * 1e3:.1f} and {second_s * 1e3:.1f} ms",
    }


async def plan() -> dict[str, Any]:
    """All that a rank does before bytes move: routes, descriptors, and the checks, hash and ledgers of `receive`."""
    spec = CacheSpec.attention("llama-3-70b", layers=80, kv_heads=8, head_dim=128, dtype=torch.bfloat16)
    tokens, blocks, times_s = list(range(1 << 17)), np.random.default_rng(0).permutation(8192), []
    views = {buffer.name: torch.empty(8192, 16, 2, 128, dtype=buffer.dtype) for buffer in spec.buffers}  # never touched
    async with contextlib.AsyncExitStack() as stack:
        folder, sides = stack.enter_context(tempfile.TemporaryDirectory()), {8: [], 4: []}
        for size, engines in sides.items():
            for shard in (Shard(rank, size) for rank in range(size)):
                pool = (
                    KVPool.wrap(spec, views, shard=shard)
                    if shard == Shard(0, 4)
                    else KVPool.allocate(spec, 1, shard=shard)
                )
                engine = Engine(pool, group=RankGroup(shard.tp_rank, size, f"ipc://{folder}/{size}"))
                engines.append(await stack.enter_async_context(engine))
        rank, source = sides[4][0], sides[8][0].address
        connecting = rank.receive("connect", None, source=source)
        await asyncio.sleep(1)
        connecting.cancel()
        for run in range(7):
            start_s = time.perf_counter()
            for route in plan_routes(spec, rank.pool.shard, [engine.pool.shard for engine in sides[8]]):
                rank.pool.geometry.table(route.lanes)
            handle = rank.receive(str(run), Extent(tokens, blocks, salt=b""), source=source)
            times_s.append(time.perf_counter() - start_s)
            handle.cancel()
            await handle
    return {"Planning 128k tokens of Llama-3-70B, TP 8 to 4, on one rank": f"{statistics.median(times_s) * 1e3:.0f} ms"}


PARTS = {part.__name__: part for part in (rate, loop, scale, scale_wrapped, start, plan)}


async def measure(parent: MessagePipe, name: str) -> None:
    torch.set_num_threads(1)
    parent.send(await PARTS[name]())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"no part is named {min(unknown)!r}")
    print("| | |\n|---|--:|")
    for name in names:
        with WorkerSet(cleanup_s=0) as workers:
            [figures] = receive_all([workers.start(measure, name, name=name)], TIMEOUT_S)
            for what, figure in figures.items():
                print(f"| {what} | {figure} |", flush=True)
    print(f"\n{machine()}.")


if __name__ == "__main__":
    main()
