"""The order of an engine's work on a device, shown on a fake that defers all of it.

A test with a `guard` parameter also runs without that guard, and then expects the harm that the guard prevents.
"""

import asyncio
import contextlib
import time
from functools import partial

import pytest
import seam.devices
from fake_cuda import Gpu, Kernels, Stream, on_stream
from oracle import Truth, photograph, same, scramble
from support import BLOCK_BYTES, SPEC, agreed, ferry, make_extent, make_pool, open_side, prompt, until

from kvferry.engine import BlockingEngine
from kvferry.transport.faults import FaultPlan

TOKENS, TRUTH = prompt(100), Truth(SPEC, 100)
A_WHILE_S = 0.1  # in which something that must not happen would

guards = pytest.mark.parametrize("guard", [True, False], ids=["guarded", "unguarded"])


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu(monkeypatch)
    yield gpu
    for stream in gpu.default, *gpu.sides:
        stream.free.set()


@contextlib.asynccontextmanager
async def on_gpu(gpu, **options):
    async with contextlib.AsyncExitStack() as stack:
        with gpu.hosting():
            side = await stack.enter_async_context(on_cpu(**options))
        yield side


def on_cpu(**options):
    return open_side(**{"pool": {"wrapped": True}, "chunk_bytes": BLOCK_BYTES, "timeout_s": 30} | options)


@pytest.fixture
def marks(monkeypatch, guard):
    """The guard that orders an engine's copies after its caller's stream."""
    if not guard:
        seam.devices.ignore_callers_stream(monkeypatch)


@pytest.fixture
def completions(monkeypatch, guard):
    """The guard that makes the host wait for a copy's completion event."""
    if not guard:
        seam.devices.ignore_completion_events(monkeypatch)


async def finish_when_awaited(stream, handle):
    """Keep a caller's work pending until an engine has been waiting for it, or has ended without it."""
    polls = stream.polls
    await until(lambda: stream.polls > polls + 20 or handle.done())
    stream.synchronize()


async def test_transfers_between_any_devices(gpu, transport):
    async with (
        on_gpu(gpu, tp=2, transport=transport) as one,
        on_gpu(gpu, transport=transport) as other,
        on_cpu(transport=transport, pool={}) as host,
    ):
        allocated = list(gpu.allocations)
        for seed, pair in enumerate([(one, other), (other, host), (host, one)]):
            verdict = await ferry(*pair, seed=2 * seed)
            assert (verdict.verified, verdict.repairs) == (True, 0)
        assert gpu.allocations == allocated
        assert not gpu.default.launches
        assert all(stream.launches and not stream.pending and not stream.torn for stream in gpu.sides)
    assert not gpu.pinned


async def test_nixl_stays_on_the_device_and_the_others_pass_through_pinned_memory(gpu, transport):
    async with on_gpu(gpu, transport=transport) as prefill, on_gpu(gpu, transport=transport) as decode:
        assert (await ferry(prefill, decode)).verified
        pinned_bytes = sum(size for address, size in gpu.copies if gpu.is_pinned(address, size))
        crossings = {"nixl": (0, 0), "tcp": (2, 2), "shm": (2, 1)}  # a peer's shared memory is not this side's to pin
        size_bytes = 100 * SPEC.bytes_per_token
        assert (sum(size for _, size in gpu.copies) / size_bytes, pinned_bytes / size_bytes) == crossings[transport]


@guards
async def test_no_gather_starts_before_the_source_is_written(gpu, transport, guard, marks):
    async with on_gpu(gpu, transport=transport) as prefill, on_cpu(transport=transport) as decode:
        sources, extents = prefill.extents(TOKENS), decode.extents(TOKENS)
        gpu.default.launch(partial(TRUTH.write, prefill.pools[0], sources[0]))
        prefill.send("a", sources)
        [handle] = decode.receive("a", extents, prefill.address)
        await finish_when_awaited(gpu.default, handle)
        assert (await handle).verified  # digests can't tell: the receiver has just what the sender read
        assert decode.holds(TRUTH, extents) is guard


@guards
async def test_the_side_stream_keeps_that_order_by_itself(gpu, guard, monkeypatch):
    seam.devices.hold_calls_for(monkeypatch, 0)
    seam.devices.queue_copies_at_once(monkeypatch)
    if not guard:
        monkeypatch.setattr(Stream, "wait_event", lambda self, event: None)
    async with on_gpu(gpu) as prefill, on_cpu() as decode:
        sources, extents = prefill.extents(TOKENS), decode.extents(TOKENS)
        gpu.default.launch(partial(TRUTH.write, prefill.pools[0], sources[0]))
        prefill.send("a", sources)
        assert (await agreed(decode.receive("a", extents, prefill.address))).verified
        assert decode.holds(TRUTH, extents) is guard


@guards
async def test_each_advance_follows_the_stream_that_is_current_then(gpu, guard, marks):
    async with on_gpu(gpu) as prefill, on_cpu() as decode:
        [source], [pool], extents = prefill.extents(TOKENS), prefill.pools, decode.extents(TOKENS)
        TRUTH.write(pool, source, end=48)
        [send] = prefill.send("a", [source], ready=48)
        [handle] = decode.receive("a", extents, prefill.address)
        await until(lambda: decode.holds(TRUTH, extents, 48))
        with on_stream(stream := Stream()):
            stream.launch(partial(TRUTH.write, pool, source, start=48))
            send.advance(100)
        await finish_when_awaited(stream, handle)
        assert (await handle).verified
        assert decode.holds(TRUTH, extents) is guard


@guards
@pytest.mark.parametrize("queued", [False, True])
async def test_no_scatter_starts_before_the_last_user_of_its_pages_has_ended(gpu, queued, guard, marks):
    async with on_cpu() as prefill, on_gpu(gpu) as decode:
        [extent], [engine] = decode.extents(TOKENS), decode.engines
        prefill.send("a", prefill.extents(TOKENS, TRUTH))
        handle = engine.receive("a", None, source=prefill.address) if queued else None
        gpu.default.launch(partial(scramble, engine.pool, 1))
        if queued:
            handle.start(extent)
        handle = handle or engine.receive("a", extent, source=prefill.address)
        await finish_when_awaited(gpu.default, handle)
        assert (await handle).verified
        assert decode.holds(TRUTH, [extent]) is guard


@guards
def test_a_blocking_engine_follows_its_caller_and_not_its_own_thread(gpu, guard, marks):
    pools = make_pool(wrapped=True), make_pool()
    source, extent = (make_extent(pool, TOKENS) for pool in pools)
    with gpu.hosting():
        prefill = BlockingEngine(pools[0])
    with prefill, BlockingEngine(pools[1]) as decode, on_stream(stream := Stream()):
        stream.launch(partial(TRUTH.write, pools[0], source))
        prefill.send("a", source)
        handle = decode.receive("a", extent, source=prefill.address)
        while stream.polls < 20 and not handle.done():
            time.sleep(0.002)
        stream.synchronize()
        assert handle.result().verified
    assert TRUTH.holds(pools[1], extent) is guard


@guards
async def test_nothing_is_attested_before_the_gather_ends(gpu, transport, guard, completions):
    async with on_gpu(gpu, transport=transport) as prefill, on_cpu(transport=transport) as decode:
        [stream], before = gpu.sides, photograph(decode.pools[0])
        stream.free.clear()
        transfer = asyncio.create_task(ferry(prefill, decode))
        await until(lambda: stream.pending)
        await asyncio.wait([transfer], timeout=A_WHILE_S if guard else None)
        untouched = same(photograph(decode.pools[0]), before)
        stream.free.set()
        assert (untouched, (await transfer).verified) == (guard, guard)
        stream.synchronize()


@guards
@pytest.mark.parametrize("cancelled", [False, True])
async def test_no_vote_comes_before_the_scatter_ends(gpu, transport, cancelled, guard, completions):
    async with on_cpu(transport=transport) as prefill, on_gpu(gpu, tp=2, transport=transport) as decode:
        slow, extents = gpu.sides[1], decode.extents(TOKENS)
        slow.free.clear()
        prefill.send("a", prefill.extents(TOKENS, TRUTH))
        handles = decode.receive("a", extents, prefill.address)
        await until(lambda: slow.pending)
        if cancelled:
            handles[1].cancel()
        await (asyncio.sleep(A_WHILE_S) if guard else agreed(handles))
        ended_under_a_pending_write = handles[1].done() or (handles[0].done() and not cancelled)
        slow.free.set()
        verdict = await agreed(handles)
        assert ended_under_a_pending_write is not guard
        if guard:
            assert not slow.pending
            assert verdict.reason == ("cancelled" if cancelled else None)
            assert decode.holds(TRUTH, extents, verdict.verified_tokens)


@guards
async def test_no_slot_is_reused_before_the_scatter_ends(gpu, transport, guard, completions):
    async with on_cpu(transport=transport) as prefill, on_gpu(gpu, transport=transport, max_repairs=0) as decode:
        [stream] = gpu.sides
        stream.free.clear()
        transfer = asyncio.create_task(ferry(prefill, decode, length=600))  # far more chunks than slots
        await until(lambda: stream.pending)
        await asyncio.wait([transfer], timeout=A_WHILE_S if guard else None)
        stream.free.set()
        assert (await transfer).verified is guard
        stream.synchronize()
        assert bool(stream.torn) is not guard


async def test_closing_waits_for_a_scatter_before_it_unpins(gpu):
    async with on_cpu(transport="tcp") as prefill, on_gpu(gpu, transport="tcp") as decode:
        [stream] = gpu.sides
        stream.free.clear()
        prefill.send("a", prefill.extents(TOKENS, TRUTH))
        [handle] = decode.receive("a", decode.extents(TOKENS), prefill.address)
        await until(lambda: stream.pending)
        closing = asyncio.create_task(decode.engines[0].close())
        await asyncio.sleep(1)  # longer than an engine waits for its peers
        early = closing.done(), handle.done(), not gpu.pinned
        stream.free.set()
        await closing
        assert not any(early)
        assert (handle.result().reason, stream.pending, gpu.pinned) == ("cancelled", False, {})


@guards
@pytest.mark.parametrize("role", ["send", "receive"])
async def test_a_transfer_behind_a_long_kernel_holds_up_no_other(gpu, role, guard, monkeypatch):
    seam.devices.hold_calls_for(monkeypatch, 60 if guard else 0)
    async with on_gpu(gpu) as prefill, on_gpu(gpu) as decode:
        (busy := Stream()).launch(lambda: None)
        extents = decode.extents(TOKENS, seed=1, first=20)
        with on_stream(busy if role == "send" else None):
            prefill.send("slow", prefill.extents(TOKENS, TRUTH, first=20))
        with on_stream(busy if role == "receive" else None):
            slow = decode.receive("slow", extents, prefill.address)
        await until(lambda: busy.polls > 20 if guard else prefill.engines[0].stats()["staging_used_bytes"])
        other = asyncio.create_task(ferry(prefill, decode))
        await asyncio.wait([other], timeout=None if guard else 3 * A_WHILE_S)
        assert (other.done(), slow[0].done()) == (guard, False)
        busy.synchronize()
        assert (await other).verified
        assert (await agreed(slow)).verified
        assert decode.holds(TRUTH, extents)


async def test_an_advance_that_is_not_computed_yet_holds_up_no_earlier_token(gpu, monkeypatch):
    seam.devices.hold_calls_for(monkeypatch, 60)
    async with on_gpu(gpu) as prefill, on_cpu() as decode:
        [source], [pool], extents = prefill.extents(TOKENS), prefill.pools, decode.extents(TOKENS)
        TRUTH.write(pool, source, end=80)
        [send] = prefill.send("a", [source], ready=80)
        gpu.default.launch(partial(TRUTH.write, pool, source, start=80))
        send.advance(100)
        [handle] = decode.receive("a", extents, prefill.address)
        await until(lambda: decode.holds(TRUTH, extents, 80))
        gpu.default.synchronize()
        assert (await handle).verified
        assert decode.holds(TRUTH, extents)


@pytest.mark.parametrize("role", ["send", "receive", "start"])
@pytest.mark.parametrize("ending", ["cancel", "peer cancel", "close", "deadline"])
async def test_a_stream_that_never_ends_still_gives_a_verdict_and_no_copy(gpu, role, ending, monkeypatch):
    seam.devices.hold_calls_for(monkeypatch, 60 if ending in ("cancel", "close") else 0.1)
    options = {"timeout_s": 0.2} if ending == "deadline" else {}
    async with on_gpu(gpu, **options) as stuck, on_cpu() as peer:
        [engine], [extent], others = stuck.engines, stuck.extents(TOKENS), peer.extents(TOKENS)
        gpu.default.launch(lambda: None)
        if role == "send":
            handle, [theirs] = engine.send("a", extent), peer.receive("a", others, stuck.address)
        else:
            [theirs] = peer.send("a", others)
            handle = engine.receive("a", extent if role == "receive" else None, source=peer.address)
            if role == "start":
                handle.start(extent)
        await until(lambda: gpu.default.polls > 20 or handle.done())
        if ending == "close":
            await engine.close()
        elif ending != "deadline":
            (handle if ending == "cancel" else theirs).cancel()
        assert (await handle).reason in (("timeout", "expired") if ending == "deadline" else ("cancelled",))
        gpu.default.synchronize()
        await asyncio.sleep(0.01)
        assert (gpu.sides[0].launches, engine.broken, engine.stats()["pending"]) == (0, False, 0)


async def test_a_launch_that_fails_leaves_nothing_queued(gpu, monkeypatch):
    def queue_and_fail(*arguments, **options):
        scatter(*arguments, **options)
        raise RuntimeError("the launch failed")

    scatter = Kernels.scatter
    monkeypatch.setattr(Kernels, "scatter", queue_and_fail)
    async with on_cpu() as prefill, on_gpu(gpu) as decode:
        verdict = await ferry(prefill, decode)
        assert (verdict.verified, verdict.verified_tokens, gpu.sides[0].pending) == (False, 0, False)


async def test_a_fault_is_repaired(gpu, transport):
    plan = FaultPlan({"flip_bit": 1.0}, limit=1)
    async with on_gpu(gpu, transport=transport) as prefill, on_gpu(gpu, transport=transport, faults=plan) as decode:
        verdict = await ferry(prefill, decode)
        assert (verdict.verified, verdict.repairs) == (True, 1)
