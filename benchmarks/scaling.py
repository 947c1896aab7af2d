"""Check that no public call's cost grows faster than its job.

    python -m benchmarks.scaling [--only TEXT] [--rounds 5] [--limit 15]

Each case runs at its usual size and at ten times that. The job grows tenfold with it: a case with 10,000 transfers
pending also makes ten times the calls. So a linear cost gives a ratio near 10 and a quadratic one near 100, and the
command exits 1 if a ratio is over the limit.

The times are this process's CPU, on all its threads and with the garbage collector off, and each is the best of its
rounds. A slow case runs again only while it is over the limit.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import logging
import math
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import uvloop

from benchmarks.report import machine
from kvferry.engine import (
    BlockingEngine,
    Buffer,
    CacheSpec,
    DiskStore,
    Engine,
    Extent,
    Group,
    Handle,
    KVPool,
    PrefixCache,
    RankGroup,
    Shard,
    Timeline,
)
from kvferry.engine.cli.output import format_table, progress

BLOCK = 16
_FLOOR_S = 0.0005  # a shorter time at the usual size counts as this, since it is mostly noise
_SLOW_CASE_S = 1.5
_WAIT_S = 600


class CpuClock:
    """`with clock(name):` adds the CPU time of its body to that name."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        started = time.process_time()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.process_time() - started


def spec_of(kind: str, window: int = 1024) -> CacheSpec:
    """Rows are tiny, so that copying hides no bookkeeping. Each kind but the first stands beside full attention."""
    sizes = {"window": window, "compressed": 4, "opaque": BLOCK}
    groups = [Group(name, name, sizes.get(name, 1)) for name in dict.fromkeys(("full", kind))]  # type: ignore[arg-type]
    return CacheSpec("m", [Buffer(g.name, n, g.name, 1, 4, torch.bfloat16) for n, g in enumerate(groups)], groups)


def whole(spec: CacheSpec, tokens: int) -> Extent:
    tables = {group.name: range(1 if group.kind == "state" else tokens // BLOCK) for group in spec.groups}
    return Extent(range(tokens), tables, salt=b"")


def single(block: int) -> Extent:
    return Extent([block] * BLOCK, [block], salt=b"")


def engine_of(spec: CacheSpec, blocks: int, shard: Shard | None = None, **options: Any) -> Engine:
    return Engine(KVPool.allocate(spec, blocks, shard=shard or Shard()), timeout_s=_WAIT_S, **options)


async def ended(handles: Sequence[Handle], reason: str | None = None) -> None:
    for handle in handles:
        if (verdict := await handle).reason != reason:
            raise SystemExit(f"expected {reason or 'a verified transfer'}, not: {verdict}")


async def quiet() -> None:
    """Wait until the engines have done all that they can."""
    before = -math.inf
    while time.process_time() - before > 0.005:
        before = time.process_time()
        await asyncio.sleep(0.03)


async def specs(clock: CpuClock, layers: int) -> None:
    config = {"model_type": "llama", "num_hidden_layers": layers, "num_attention_heads": 2, "hidden_size": 8}
    with clock("attention, from_hf_config"):
        spec = CacheSpec.attention("m", layers=layers, kv_heads=2, head_dim=4, dtype=torch.bfloat16)
        CacheSpec.from_hf_config(config, model="m")
    with clock("to_dict, from_dict, with_model"):
        other = CacheSpec.from_dict(spec.to_dict()).with_model("other")
    with clock("fingerprint, difference, sizes"):
        _ = spec.fingerprint, spec.difference(other), spec.bytes_per_token, spec.fixed_bytes
    with clock("KVPool.allocate of a stage"):
        KVPool.allocate(spec, max_bytes=4096 * layers, shard=Shard(layers=range(layers // 2, layers)))
    memory = torch.zeros(4, 2 * layers, BLOCK, 2, 4, dtype=torch.bfloat16)
    views = {buffer.name: memory[:, n] for n, buffer in enumerate(spec.buffers)}
    with clock("KVPool.wrap of interleaved layers"):
        pool = KVPool.wrap(spec, views)
    async with Engine(pool) as sender, engine_of(spec, 4) as receiver:
        with clock("a first transfer"):
            await ended([sender.send("a", single(0)), receiver.receive("a", single(0), source=sender.address)])
        with tempfile.TemporaryDirectory() as folder, clock("a first save and load"):
            store = DiskStore(folder, spec)
            await ended([sender.send("b", single(0), to=store)])
            await ended([receiver.receive("b", single(0), source=store)])


async def cache_calls(kind: str, clock: CpuClock, length: int) -> None:
    """The window grows with the prompt, so that a walk of it for each block shows."""
    spec, tokens = spec_of(kind, length // 8), list(range(length))
    other = [*tokens[: -4 * BLOCK], *[7] * 4 * BLOCK]
    pool = KVPool.allocate(spec, 3 * length // BLOCK)
    with clock("PrefixCache"):
        cache = PrefixCache(pool)
    async with engine_of(spec, length // BLOCK) as sender, Engine(pool, timeout_s=_WAIT_S) as receiver:
        with clock("match and reserve, a miss"):
            cache.match(tokens, salt=b"")
            extent = cache.reserve(tokens, salt=b"")
        with clock("send and receive"):
            sent = sender.send("a", whole(spec, length))
            received = receiver.receive("a", extent, source=sender.address)
            await ended([received, sent])
    with clock("commit"):
        cache.commit(extent, received.result())
    with clock("match and reserve, another ending"):
        cache.match(other, salt=b"")
        second = cache.reserve(other, salt=b"")
    with clock("commit_computed in chunks"):
        for start in range(second.valid_tokens, length, 512):
            cache.commit_computed(second, start=start, end=min(length, start + 512))
    with clock("extend and commit_computed, decoding"):
        for start in range(length, length + length // 64):
            cache.extend(extent, [7])
            cache.commit_computed(extent, start=start, end=start + 1)
    with clock("release"):
        extent.release()
        second.release()
    with clock("match and reserve, a hit"):
        cache.match(tokens, salt=b"")
        cache.reserve([*tokens, 7], salt=b"").release()
    with clock("clear"):
        cache.clear()
        cache.match([], salt=b"")


async def streamed(transport: str, clock: CpuClock, length: int) -> None:
    spec = spec_of("window")
    options: dict[str, Any] = {"transport": transport, "chunk_bytes": 4096}
    async with (
        engine_of(spec, length // BLOCK, **options) as sender,
        engine_of(spec, length // BLOCK, **options) as receiver,
    ):
        with clock("Extent"):
            extent = whole(spec, length)
        with clock("advance, in step with the receiver"):
            handles = [sender.send("a", extent, ready=0), receiver.receive("a", extent, source=sender.address)]
            for tokens in range(512, length + 1, 512):
                handles[0].advance(tokens)
                await asyncio.sleep(0.001)
            await ended(handles)
        with clock("many chunks"):
            await ended([sender.send("b", extent), receiver.receive("b", extent, source=sender.address)])
        meta = {"top": [[0.5, 7]] * (length // 8)}
        with clock("meta"):
            await ended(
                [
                    sender.send("c", whole(spec, BLOCK), meta=meta),
                    receiver.receive("c", whole(spec, BLOCK), source=sender.address),
                ]
            )


async def stored(kind: str, clock: CpuClock, length: int) -> None:
    spec = spec_of(kind, length // 8)
    extent = whole(spec, length)
    with tempfile.TemporaryDirectory() as folder:
        store = DiskStore(folder, spec)
        async with engine_of(spec, length // BLOCK) as engine:
            with clock("save"):
                await ended([engine.send("a", extent, to=store)])
            with clock("save again"):
                await ended([engine.send("b", extent, to=store)])
            with clock("load"):
                await ended([engine.receive("c", extent, source=store)])
        with clock("match"):
            store.match(extent.tokens, salt=b"")
        with clock("match, another ending"):
            store.match([*extent.tokens[:-1], 7], salt=b"")
        with clock("open, stats"):
            DiskStore(folder, spec).stats()
        with clock("evict"):
            DiskStore(folder, spec, max_bytes=1)


async def pending(transport: str, clock: CpuClock, count: int) -> None:
    spec, extents, timeline = spec_of("full"), [single(n) for n in range(count)], Timeline()
    sender, receiver = (engine_of(spec, count, transport=transport) for _ in range(2))
    async with sender, receiver:
        timeline.watch(receiver)
        with clock("receive, queued"):
            receives = [receiver.receive(f"a{n}", None, source=sender.address) for n in range(count)]
            await quiet()
        with clock("send"):
            sends = [sender.send(f"a{n}", extent, ready=0) for n, extent in enumerate(extents)]
        with clock("start"):
            for handle, extent in zip(receives, extents, strict=True):
                handle.start(extent)
            await quiet()
        with clock("stats"):
            for _ in range(count // 10):
                sender.stats(), receiver.stats()
        with clock("advance, and all verify"):
            for handle in sends:
                handle.advance(BLOCK)
            await ended([*receives, *sends])
        with clock("settle"):
            await receiver.settle(receives)
        with tempfile.TemporaryDirectory() as folder, clock("Timeline.save"):
            timeline.save(f"{folder}/trace.json")


async def abandoned(clock: CpuClock, count: int) -> None:
    spec = spec_of("full")
    async with engine_of(spec, count + 1) as engine:
        cache, sends = PrefixCache(engine.pool), []
        with clock("reserve, send and release"):
            for n in range(count):
                with cache.reserve([n] * BLOCK, salt=b"") as extent:
                    cache.commit_computed(extent, start=0, end=BLOCK)
                    sends.append(engine.send(f"a{n}", extent))
        with clock("cancel one by one, free_blocks"):
            for handle in sends[: count // 2]:
                handle.cancel()
                await ended([handle], "cancelled")
                _ = cache.free_blocks
        with clock("clear"):
            cache.clear()
            await ended(sends, "cancelled")
            _ = cache.free_blocks
        with cache.reserve([7] * BLOCK, salt=b"") as extent, clock("sends of one extent, change_weights"):
            cache.commit_computed(extent, start=0, end=BLOCK)
            sends = [engine.send(f"b{n}", extent) for n in range(count)]
            engine.change_weights("other")
            await ended(sends, "cancelled")
        for n in range(count):
            engine.send(f"c{n}", single(n))
        with clock("close"):
            await engine.close()
    async with Engine(engine.pool, lease_s=0.05) as engine:
        with clock("offers expire"):
            await ended([engine.send(f"d{n}", single(n)) for n in range(count)], "expired")


@asynccontextmanager
async def relay(port: int, flowing: asyncio.Event) -> AsyncIterator[None]:
    """Passes a port of 127.0.0.2 on to the same port of 127.0.0.1, while `flowing` is set."""
    copies: list[asyncio.Task[None]] = []

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError):
                while (data := await reader.read(1 << 16)) and await flowing.wait():
                    writer.write(data)
        finally:
            writer.close()

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        inner = await asyncio.open_connection("127.0.0.1", port)
        copies.extend(asyncio.create_task(copy(*ends)) for ends in ((reader, inner[1]), (inner[0], writer)))

    async with await asyncio.start_server(accept, "127.0.0.2", port):
        try:
            yield
        finally:
            for task in copies:
                task.cancel()
            await asyncio.gather(*copies, return_exceptions=True)


async def stalled(clock: CpuClock, count: int) -> None:
    """The chunks are announced, and the data port delivers none."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    spec, control, data = spec_of("full"), asyncio.Event(), asyncio.Event()
    control.set()
    data.set()
    async with (
        engine_of(spec, count, transport="tcp", data_port=port, advertise="127.0.0.2") as sender,
        relay(int(sender.address.rpartition(":")[2]), control),
        relay(port, data),
        engine_of(spec, count, transport="tcp") as receiver,
    ):
        await ended([sender.send("first", single(0)), receiver.receive("first", single(0), source=sender.address)])
        data.clear()
        with clock("send and receive"):
            sends = [sender.send(f"a{n}", single(n)) for n in range(count)]
            receives = [receiver.receive(f"a{n}", single(n), source=sender.address) for n in range(count)]
            await quiet()
        with clock("cancel"):
            for handle in reversed(receives):
                handle.cancel()
            data.set()
            await ended([*receives, *sends], "cancelled")


async def grouped(clock: CpuClock, count: int) -> None:
    spec = spec_of("full")
    async with AsyncExitStack() as stack:
        ranks: list[Engine] = []
        for rank in range(2):
            group = RankGroup(rank, 2, ranks[0].address if rank else "tcp://127.0.0.1:0")
            ranks.append(await stack.enter_async_context(engine_of(spec, count, Shard(rank, 2), group=group)))
        sender = await stack.enter_async_context(engine_of(spec, count))
        with clock("send and receive"):
            sends = [sender.send(f"a{n}", single(n)) for n in range(count)]
            own = [[rank.receive(f"a{n}", single(n), source=sender.address) for n in range(count)] for rank in ranks]
            await ended([*own[0], *own[1], *sends])
        with clock("settle"):
            await asyncio.gather(*(rank.settle(handles) for rank, handles in zip(ranks, own, strict=True)))
        offers = [ranks[0].send(f"b{n}", single(n)) for n in range(count)]
        with clock("a rank is lost"):
            await ranks[1].close()
            await ended(offers, "rank_lost")


async def blocking(clock: CpuClock, count: int) -> None:
    with BlockingEngine(KVPool.allocate(spec_of("full"), count), timeout_s=_WAIT_S) as engine:
        with clock("send"):
            handles = [engine.send(f"a{n}", single(n)) for n in range(count)]
        with clock("cancel, result, settle"):
            for handle in handles:
                handle.cancel()
                handle.result()
            engine.settle(handles)


async def pending_with_store(clock: CpuClock, count: int) -> None:
    """A tenth of the transfers run while the rest wait, since 10,000 saves alone would take a minute."""
    spec, extents = spec_of("full"), [single(n) for n in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        store = DiskStore(folder, spec)
        async with engine_of(spec, count) as engine:
            begin = {"save": partial(engine.send, to=store), "load": partial(engine.receive, source=store)}
            for name in begin:
                with clock(name):
                    handles = [begin[name](f"a{n}", extent) for n, extent in enumerate(extents)]
                    await ended(handles[: count // 10])
                with clock(f"cancel a {name}"):
                    for handle in reversed(handles):
                        handle.cancel()
                    for handle in handles:
                        await handle
        with clock("match"):
            for extent in extents[: count // 10]:
                store.match(extent.tokens, salt=b"")


class Case(NamedTuple):
    name: str
    size: int
    unit: str
    run: Callable[[CpuClock, int], Awaitable[None]]


KINDS = "full", "window", "compressed", "opaque", "state"
CASES = [
    Case("spec", 80, "layers", specs),
    *(Case(f"cache, {kind}", 32_768, "tokens", partial(cache_calls, kind)) for kind in KINDS),
    *(Case(f"stream, {plane}", 32_768, "tokens", partial(streamed, plane)) for plane in ("shm", "tcp")),
    *(Case(f"store, {kind}", 4096, "tokens", partial(stored, kind)) for kind in ("full", "window", "state")),
    *(Case(f"pending, {plane}", 1000, "transfers", partial(pending, plane)) for plane in ("shm", "tcp")),
    Case("pending, stalled tcp", 1000, "transfers", stalled),
    Case("pending, no receiver", 1000, "transfers", abandoned),
    Case("pending, two ranks", 1000, "transfers", grouped),
    Case("pending, blocking", 1000, "transfers", blocking),
    Case("pending, store", 1000, "transfers", pending_with_store),
]


def run_once(case: Case, size: int, best: dict[str, float]) -> None:
    clock = CpuClock()
    gc.collect()
    uvloop.run(case.run(clock, size))  # type: ignore[arg-type]
    best |= {name: min(seconds, best.get(name, math.inf)) for name, seconds in clock.seconds.items()}


def measure(case: Case, rounds: int, limit: float) -> list[tuple[str, float, float, float]]:
    """Each call's name, its seconds at the two sizes, and their ratio."""
    usual: dict[str, float] = {}
    tenfold: dict[str, float] = {}
    run_once(case, case.size // 8, {})  # so that no round pays for an import or a compilation
    started = time.process_time()
    for _ in range(rounds):
        run_once(case, case.size, usual)
        run_once(case, 10 * case.size, tenfold)
        ratios = {name: tenfold[name] / max(_FLOOR_S, seconds) for name, seconds in usual.items()}
        if max(ratios.values()) <= limit and time.process_time() - started > _SLOW_CASE_S:
            break
    return [(name, usual[name], tenfold[name], ratio) for name, ratio in ratios.items()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose name contains this")
    parser.add_argument("--rounds", type=int, default=5, help="the most times that a case runs")
    parser.add_argument("--limit", type=float, default=15, help="the largest ratio that passes")
    arguments = parser.parse_args()
    if not (cases := [case for case in CASES if arguments.only in case.name]):
        parser.error(f"no case's name contains {arguments.only!r}: they are {[case.name for case in CASES]}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    logging.getLogger("kvferry").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    gc.disable()
    gc.freeze()
    rows, over = [], []
    for case in progress(cases):
        for call, usual_s, tenfold_s, ratio in measure(case, arguments.rounds, arguments.limit):
            times = f"{usual_s * 1e3:,.1f} ms", f"{tenfold_s * 1e3:,.1f} ms"
            rows.append([case.name, f"{case.size:,} {case.unit}", call, *times, f"{ratio:.1f}x"])
            over += [f"{case.name}: {call}: {ratio:.1f}x"] * (ratio > arguments.limit)
    print(format_table(["case", "usual size", "calls", "CPU", "at ten times", "ratio"], rows))
    print(machine())
    print("\n".join([f"{len(over)} of {len(rows)} ratios are over {arguments.limit:g}.", *over]))
    return int(bool(over))


if __name__ == "__main__":
    sys.exit(main())
