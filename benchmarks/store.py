"""Time the disk store beside plain reads and writes of its files, and beside recomputing a prompt.

    python -m benchmarks.store [--folder PATH] [--mib 512] [--rounds 9] [--cold] [--json]
    python -m benchmarks.store --recompute [--model NAME] [--tokens 135 1031]
    python -m benchmarks.store --entries 1000 100000

The contenders take turns within each round, so that a noisy spell falls on all of them. Every load goes into
shuffled blocks, and the first and last rounds' bytes are compared with what was saved.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import json
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import torch
import uvloop

from benchmarks.contenders.kvferry_engine import SPEC
from benchmarks.report import machine
from benchmarks.work import BLOCK_TOKENS
from kvferry.engine import CacheSpec, DiskStore, Engine, Extent, KVPool, RankGroup, Shard, Verdict
from kvferry.engine.cli.commands.demo import MODEL
from kvferry.engine.cli.output import format_table, progress

READS = "plain read, into one reused buffer", "plain read, into memory that keeps it"
"""Which is faster depends on the CPU, and that one is the baseline."""

WRITE, SAVE = "plain write, into the page cache", "save, into the page cache"

_PROMPT_ENTRIES = 250
_ids = map(str, itertools.count())


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[name].append(time.perf_counter() - started)

    def after_warm_up(self) -> dict[str, list[float]]:
        return {name: seconds[1:] for name, seconds in self.seconds.items()}


def require(verdict: Verdict, tokens: int) -> None:
    if verdict.verified_tokens != tokens or verdict.repairs:
        raise SystemExit(f"expected {tokens} tokens at the first attempt: {verdict}")


def shuffled(pool: KVPool, tokens: list[int]) -> Extent:
    blocks = len(tokens) // BLOCK_TOKENS
    return Extent(tokens, random.sample(range(blocks), blocks), salt=b"")


def read_all(files: list[Path], target: memoryview, *, reuse: bool) -> None:
    offset = 0
    for path in files:
        with path.open("rb", buffering=0) as stream:
            count = stream.readinto(target[offset:])
        offset += 0 if reuse else count


def write_all(folder: Path, source: memoryview, count: int) -> None:
    size = len(source) // count
    for number in range(count):
        (folder / str(number)).write_bytes(source[number * size : (number + 1) * size])


def drop_from_page_cache(files: list[Path]) -> None:
    """Drop these files from the page cache."""
    for path in files:
        with path.open("rb") as stream:
            os.fdatasync(stream)
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def save_in_halves(pool: KVPool, extent: Extent, store: DiskStore) -> None:
    """As two tensor-parallel ranks."""
    async with AsyncExitStack() as stack:
        leader, sends = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/leader", []
        for rank in range(2):
            views = {name: view.chunk(2, dim=2)[rank] for name, view in pool.views.items()}
            half = KVPool.wrap(SPEC, views, shard=Shard(rank, 2))
            engine = await stack.enter_async_context(Engine(half, group=RankGroup(rank, 2, leader), timeout_s=600))
            sends.append(engine.send("halves", extent, to=store))
        for verdict in await asyncio.gather(*sends):
            require(verdict, len(extent.tokens))


async def against_reading(folder: Path, mib: int, rounds: int, *, cold: bool) -> dict[str, list[float]]:
    blocks = (mib << 20) // (BLOCK_TOKENS * SPEC.bytes_per_token)
    tokens, watch = list(range(blocks * BLOCK_TOKENS)), Stopwatch()
    source, target = (KVPool.allocate(SPEC, blocks, BLOCK_TOKENS) for _ in range(2))
    for view in source.views.values():
        view.view(torch.int64).random_()
    saved = shuffled(source, tokens)
    async with AsyncExitStack() as stack:
        writer, reader, trusting = [
            await stack.enter_async_context(Engine(pool, readback=readback, timeout_s=600))
            for pool, readback in ((source, True), (target, True), (target, False))
        ]
        whole, halves = (DiskStore(folder / name, SPEC) for name in ("whole", "halves"))
        require(await writer.send(next(_ids), saved, to=whole), len(tokens))
        await save_in_halves(source, saved, halves)
        files = sorted(whole.path.rglob("*.safetensors"))
        everything = sorted(folder.rglob("*.safetensors"))
        drop_from_page_cache(everything)  # so that no round runs beside their write-back
        memory = memoryview(bytearray(sum(path.stat().st_size for path in files)))
        loads = {
            "verified load": (reader, whole),
            "verified load, readback=False": (trusting, whole),
            "verified load of what TP 2 saved": (reader, halves),
        }
        for turn in progress(range(rounds + 1)):
            for name, reuse in zip(READS, (True, False), strict=True):
                drop_from_page_cache(files if cold else [])
                with watch(name):
                    read_all(files, memory, reuse=reuse)
            for name, (engine, store) in loads.items():
                drop_from_page_cache(everything if cold else [])
                extent = shuffled(target, tokens)
                with watch(name):
                    require(await engine.receive(next(_ids), extent, source=store), len(tokens))
                for buffer, view in target.views.items() if turn in (0, rounds) else ():
                    got, wanted = view[extent.blocks], source.views[buffer][saved.blocks]
                    if not torch.equal(got.view(torch.int64), wanted.view(torch.int64)):
                        raise SystemExit(f"{name}: {buffer} differs from what was saved")
        for _ in range(rounds + 1):
            with tempfile.TemporaryDirectory(dir=folder) as empty, watch(WRITE):  # the clock stops before the removal
                write_all(Path(empty), memory, len(files))
            with tempfile.TemporaryDirectory(dir=folder) as empty:
                store = DiskStore(empty, SPEC)
                with watch(SAVE):
                    require(await writer.send(next(_ids), saved, to=store), len(tokens))
    return watch.after_warm_up()


async def against_recomputing(folder: Path, name: str, lengths: list[int], rounds: int) -> dict[str, list[float]]:
    """The time to the first token's logits, with and without the store."""
    from kvferry.engine.cli.demo.model import load_model
    from kvferry.engine.hosts.transformers import PagedModel

    paged = PagedModel.allocate(load_model(name, download=True), name=name, max_tokens=max(lengths) + BLOCK_TOKENS)
    cache, store, watch = paged.cache, DiskStore(folder, paged.pool.spec), Stopwatch()
    async with Engine(paged.pool) as engine:
        for length, _ in progress(list(itertools.product(lengths, range(rounds + 1)))):
            tokens = [random.randrange(paged.model.config.get_text_config().vocab_size) for _ in range(length)]
            with cache.reserve(tokens, salt=b"") as extent:
                with watch(f"{length} tokens: recompute"):
                    expected = await asyncio.to_thread(paged.prefill, extent)
                saved = await engine.send(next(_ids), extent, to=store)
            cache.clear()
            with cache.reserve(tokens, salt=b"") as extent, watch(f"{length} tokens: load, and compute the tail"):
                with watch(f"{length} tokens: load"):
                    cache.commit(extent, verdict := await engine.receive(next(_ids), extent, source=store))
                logits = await asyncio.to_thread(paged.prefill, extent)
            require(verdict, saved.verified_tokens)
            torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
    return watch.after_warm_up()


async def lookups(folder: Path, counts: list[int], rounds: int) -> dict[str, list[float]]:
    """`match` of a stored prompt and of a new one, in stores of each size."""
    spec = CacheSpec.attention(model="tiny", layers=1, kv_heads=1, head_dim=8, dtype=torch.bfloat16)
    pool, watch = KVPool.allocate(spec, _PROMPT_ENTRIES, BLOCK_TOKENS), Stopwatch()
    stores = {max(1, count // _PROMPT_ENTRIES): DiskStore(folder / str(count), spec) for count in counts}
    length = _PROMPT_ENTRIES * BLOCK_TOKENS
    async with Engine(pool) as engine:
        for store, n in progress([(store, n) for prompts, store in stores.items() for n in range(prompts)]):
            require(await engine.send(next(_ids), shuffled(pool, [n] * length), to=store), length)
    for _, (prompts, store) in itertools.product(range(100 * rounds), stores.items()):
        for name, first, expected in ("hit", random.randrange(prompts), length), ("miss", prompts, 0):
            with watch(f"{prompts * _PROMPT_ENTRIES:,} entries: a {name} of {length:,} tokens"):
                found = store.match([first] * length, salt=b"")
            if found != expected:
                raise SystemExit(f"matched {found} tokens, not {expected}")
    return watch.after_warm_up()


def table(seconds: dict[str, list[float]], size_bytes: int) -> str:
    """Medians and ranges. A ratio is the median of each round's own."""
    baseline = min((seconds[read] for read in READS if read in seconds), key=statistics.median, default=None)
    rows = []
    for name, own in seconds.items():
        median = statistics.median(own)
        rows.append([name, f"{1e3 * median:.2f}", f"{1e3 * min(own):.1f} to {1e3 * max(own):.1f}"])
        if baseline:
            plain = seconds[WRITE] if name in (WRITE, SAVE) else baseline
            ratio = statistics.median(theirs / this for theirs, this in zip(plain, own, strict=True))
            rows[-1] += [f"{size_bytes / median / 1e9:.2f}", f"{ratio:.2f}"]
    return format_table(["", "ms", "range", "GB/s", "of a plain read or write"][: len(rows[0])], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="on the disk to measure; its temporary files take 3 times --mib")
    parser.add_argument("--mib", type=int, default=512, help="the size of the prompt's KV; even")
    parser.add_argument("--rounds", type=int, help="default: 9, or 3 with --recompute")
    parser.add_argument("--cold", action="store_true", help="drop the files from the page cache before each read")
    parser.add_argument("--recompute", action="store_true", help="compare with running a model instead")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, nargs="+", default=[135, 1031], help="the prompts' lengths")
    parser.add_argument("--entries", type=int, nargs="+", help="time lookups in stores of these sizes instead")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    rounds = args.rounds if args.rounds is not None else 3 if args.recompute else 9
    if args.mib < 2 or args.mib % 2 or min(rounds, *args.tokens) < 1:
        parser.error("--mib must be even, and it, --rounds and --tokens must be positive")
    random.seed(0)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        if args.recompute:
            seconds = uvloop.run(against_recomputing(Path(folder), args.model, args.tokens, rounds))
        elif args.entries:
            seconds = uvloop.run(lookups(Path(folder), args.entries, rounds))
        else:
            seconds = uvloop.run(against_reading(Path(folder), args.mib, rounds, cold=args.cold))
    if args.json:
        print(json.dumps({"machine": machine(), "seconds": seconds}, indent=2))
    else:
        print(f"{table(seconds, args.mib << 20)}\n\n{machine()}.")


if __name__ == "__main__":
    main()
