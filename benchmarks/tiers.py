"""Time a load from host memory beside a receive, a load from a bucket beside plain reads, and a directory.

    python -m benchmarks.tiers [--mib 512] [--rounds 9] [--json]
    python -m benchmarks.tiers --bucket s3://bucket/folder [--options JSON]
    python -m benchmarks.tiers --directory redis://127.0.0.1:6379

The contenders take turns within each round, so that a noisy spell falls on all of them. Every load goes into shuffled
blocks, and the first and last rounds' bytes are compared with what was saved. It removes what it puts in a bucket.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import json
import os
import random
import secrets
import statistics
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any

import torch
import uvloop

from benchmarks.contenders.kvferry_engine import SPEC
from benchmarks.report import machine
from benchmarks.store import Stopwatch, require, shuffled
from benchmarks.work import BLOCK_TOKENS
from kvferry.engine import Directory, Engine, Extent, KVPool, MemoryStore, ObjectStore, Verdict
from kvferry.engine.cli.output import format_table, progress
from kvferry.engine.cli.processes import MessagePipe, WorkerSet
from kvferry.engine.sources.directory import DirectoryClient

_RANGE_BYTES = 16 << 20  # as a load's chunks
_HOLDERS, _PROMPT_KEYS, _PROMPTS = 100, 64, 16
_ids = map(str, itertools.count())


def filled(mib: int) -> tuple[KVPool, Extent]:
    """The same in every process."""
    blocks = (mib << 20) // (BLOCK_TOKENS * SPEC.bytes_per_token)
    pool, generator = KVPool.allocate(SPEC, blocks, BLOCK_TOKENS), torch.Generator().manual_seed(0)
    for view in pool.views.values():
        view.view(torch.int64).random_(generator=generator)
    return pool, Extent(range(blocks * BLOCK_TOKENS), random.Random(0).sample(range(blocks), blocks), salt=b"")


class Loader:
    """Times loads of one prompt into a pool of its own."""

    def __init__(self, mib: int, rounds: int) -> None:
        self.source, self.saved = filled(mib)
        self.target = KVPool.allocate(SPEC, len(self.saved.blocks), BLOCK_TOKENS)
        self.watch, self._rounds = Stopwatch(), rounds

    async def time(self, name: str, turn: int, load: Callable[[Extent], Awaitable[Verdict]]) -> None:
        extent = shuffled(self.target, self.saved.tokens)
        with self.watch(name):
            require(await load(extent), len(extent.tokens))
        for buffer, view in self.target.views.items() if turn in (0, self._rounds) else ():
            got, wanted = view[extent.blocks], self.source.views[buffer][self.saved.blocks]
            if not torch.equal(got.view(torch.int64), wanted.view(torch.int64)):
                raise SystemExit(f"{name}: {buffer} differs from what was saved")


async def prefill(parent: MessagePipe, mib: int) -> None:
    torch.set_num_threads(1)
    pool, extent = filled(mib)
    async with Engine(pool, transport="shm") as engine:
        parent.send(engine.address)
        while id := await parent.receive_async():
            sending = engine.send(id, extent)
            parent.send()
            await sending


async def against_receiving(mib: int, rounds: int) -> dict[str, list[float]]:
    """The sender is another process, whose pool the receiver maps. That is the fastest receive between CPU pools."""
    with WorkerSet() as workers:
        sender, loader = workers.start(prefill, mib, name="prefill"), Loader(mib, rounds)
        address, store = sender.receive(), MemoryStore(SPEC, max_bytes=mib << 21)
        async with Engine(loader.source) as writer, Engine(loader.target) as reader:
            for turn in progress(range(rounds + 1)):
                store.clear()
                with loader.watch("save to memory"):
                    require(await writer.send(next(_ids), loader.saved, to=store), len(loader.saved.tokens))
                sender.exchange(id := next(_ids))
                await loader.time(
                    "receive over shared memory", turn, lambda x, id=id: reader.receive(id, x, source=address)
                )
                await loader.time("load from memory", turn, lambda x: reader.receive(next(_ids), x, source=store))
        sender.send(None)
    seconds = loader.watch.after_warm_up()
    return {name: seconds[name] for name in ("receive over shared memory", "load from memory", "save to memory")}


async def against_reading(url: str, options: dict[str, Any], mib: int, rounds: int) -> dict[str, list[float]]:
    """The plain reads know their objects, keep nothing and check nothing. A load has to find its own."""
    from obstore.store import from_url

    url, loader = f"{url.rstrip('/')}/benchmark-{secrets.token_hex(4)}", Loader(mib, rounds)
    store, client = ObjectStore(url, SPEC, **options), from_url(url, **options)

    def read_all(read: Callable[[Any], object], items: list[Any], threads: int) -> None:
        with ThreadPoolExecutor(threads) as pool:
            for _ in pool.map(read, items):
                pass

    async with Engine(loader.source, timeout_s=600) as writer, Engine(loader.target, timeout_s=600) as reader:
        try:
            require(await writer.send(next(_ids), loader.saved, to=store), len(loader.saved.tokens))
            sizes = {each["path"]: each["size"] for each in client.list().collect()}
            ranges = [(name, at) for name, size in sizes.items() for at in range(0, size, _RANGE_BYTES)]
            for turn in progress(range(rounds + 1)):
                for threads in 2, 8:
                    with loader.watch(f"plain reads of whole objects, {threads} at once"):
                        read_all(lambda name: len(client.get(name).bytes()), list(sizes), threads)
                    with loader.watch(f"plain reads of 16 MiB, {threads} at once"):
                        read_all(
                            lambda r: len(client.get_range(r[0], start=r[1], length=_RANGE_BYTES)), ranges, threads
                        )
                await loader.time("load from the bucket", turn, lambda x: reader.receive(next(_ids), x, source=store))
        finally:
            store.prune(0)
    seconds = loader.watch.after_warm_up()
    plain = sorted((name for name in seconds if name.startswith("plain")), key=lambda n: statistics.median(seconds[n]))
    return {name: seconds[name] for name in (*plain, "load from the bucket")}


async def directory_costs(url: str) -> dict[str, float]:
    """The server's own CPU time and memory, so nothing else should be using it."""
    import valkey

    directory, prompts = Directory(url, timeout_s=5), _HOLDERS * _PROMPTS
    held = [[os.urandom(32) for _ in range(_PROMPT_KEYS)] for _ in range(prompts)]
    with valkey.from_url(url) as server:

        def used() -> tuple[float, int]:
            info = server.info()
            return 1e6 * (info["used_cpu_sys"] + info["used_cpu_user"]), info["used_memory"]

        async with AsyncExitStack() as stack:
            clients = [DirectoryClient(directory, f"tcp://127.0.0.1:{n + 1}") for n in range(_HOLDERS + 1)]
            asker, *holders = [await stack.enter_async_context(client) for client in clients]
            (start_us, start_bytes), entries = used(), server.dbsize() + _HOLDERS + prompts * _PROMPT_KEYS
            for number, keys in enumerate(held):
                holders[number % _HOLDERS].announce(keys)
            while server.dbsize() < entries:
                await asyncio.sleep(0.05)
            written_us, size_bytes = used()
            for keys in held:
                if not await asker.holders(keys):
                    raise SystemExit("the directory lost a prompt")
            asked_us, _ = used()
    return {
        "bytes for each key": (size_bytes - start_bytes) / prompts / _PROMPT_KEYS,
        "microseconds to announce a key": (written_us - start_us) / prompts / _PROMPT_KEYS,
        f"microseconds for a lookup of {_PROMPT_KEYS} keys": (asked_us - written_us) / prompts,
    }


def table(seconds: dict[str, list[float]], size_bytes: int) -> str:
    """Medians and ranges. The first row is the baseline, and a ratio is the median of each round's own."""
    rows, baseline = [], next(iter(seconds.values()))
    for name, own in seconds.items():
        median, spread = statistics.median(own), f"{1e3 * min(own):.1f} to {1e3 * max(own):.1f}"
        ratio = statistics.median(theirs / this for theirs, this in zip(baseline, own, strict=True))
        rows.append([name, f"{1e3 * median:.1f}", spread, f"{size_bytes / median / 1e9:.2f}", f"{ratio:.2f}"])
    return format_table(["", "ms", "range", "GB/s", "of the first"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mib", type=int, default=512, help="the size of the prompt's KV; even")
    parser.add_argument("--rounds", type=int, default=9)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--bucket", metavar="URL", help="measure an object store in a new folder under this one")
    which.add_argument("--directory", metavar="URL", help="measure a Valkey or Redis server that is otherwise idle")
    parser.add_argument("--options", type=json.loads, default={}, help="the keywords for obstore, as a JSON object")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.mib < 2 or args.mib % 2 or args.rounds < 1:
        parser.error("--mib must be even, and it and --rounds must be positive")
    random.seed(0)
    torch.set_num_threads(1)
    if args.directory:
        costs = uvloop.run(directory_costs(args.directory))
        report, text = (
            {"costs": costs},
            format_table(["", "on the server"], [[k, f"{v:.1f}"] for k, v in costs.items()]),
        )
    else:
        if args.bucket:
            seconds = uvloop.run(against_reading(args.bucket, args.options, args.mib, args.rounds))
        else:
            seconds = uvloop.run(against_receiving(args.mib, args.rounds))
        report, text = {"seconds": seconds}, table(seconds, args.mib << 20)
    print(json.dumps({"machine": machine(), **report}, indent=2) if args.json else f"{text}\n\n{machine()}.")


if __name__ == "__main__":
    main()
