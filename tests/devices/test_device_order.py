"""The order of an engine's work on a device, shown on a fake that defers all of it.

A test with a `guard` parameter also runs without that guard, and then expects the harm that the guard prevents.
"""

import asyncio
import contextlib
from functools import partial

import pytest
import seam.devices
from fake_cuda import Event, Kernels, Stream, on_stream
from oracle import Truth, photograph, same, scramble
from support import BLOCK_BYTES, RECURRENT, SPEC, agreed, ferry, make_extent, make_pool, open_side, prompt, until

from kvferry.engine import BlockingEngine, CacheSpec, DiskStore
from kvferry.transport.faults import FaultPlan

TOKENS, TRUTH = prompt(100), Truth(SPEC, 100)
A_WHILE_S = 0.1  # in which something that must not happen would

guards = pytest.mark.parametrize("guard", [True, False], ids=["guarded", "unguarded"])


@contextlib.asynccontextmanager
async def on_gpu(gpu, **options):
    async with contextlib.AsyncExitStack() as stack:
        with gpu.hosting():
            side = await stack.enter_async_context(on_cpu(**options))
        yield side


def on_cpu(**options):
    return open_side(**{"pool": {"wrapped": True}, "chunk_bytes": BLOCK_BYTES, "timeout_s": 30} | options)


def peer(gpu, transport, **options):
    """On the host, where a test of the other side can't be disturbed by a stream, unless the transport needs a GPU."""
    return (partial(on_gpu, gpu) if transport == "cuda" else on_cpu)(transport=transport, **options)


@pytest.fixture
def marks(monkeypatch, guard):
    """The guard that orders an engine's copies after its caller's stream."""
    if not guard:
        seam.devices.ignore_callers_stream(monkeypatch)


@pytest.fixture
def completions(monkeypatch, guard):
    """The guard that makes the host wait for a copy's completion event. Call it with the stream that it is about."""
    return (lambda stream: None) if guard else partial(seam.devices.ignore_completion_events, monkeypatch)


def start_long_kernel(stream, work=bytes):
    """It runs until `stream.free` is set."""
    stream.free.clear()
    stream.launch(work)


async def finish_when_awaited(stream, handle):
    """A caller's work stays pending until an engine waits for it, or has ended without it."""
    await handle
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


async def test_bytes_stay_on_the_device_or_pass_through_pinned_memory(gpu, gpu_transport):
    async with on_gpu(gpu, transport=gpu_transport) as prefill, on_gpu(gpu, transport=gpu_transport) as decode:
        gpu.copies.clear()
        assert (await ferry(prefill, decode)).verified
        crossings = {"cuda": 0, "nixl": 0, "tcp": 2, "shm": 2}[gpu_transport]
        assert sum(size for size, _ in gpu.copies) == crossings * 100 * SPEC.bytes_per_token
        assert all(pinned for _, pinned in gpu.copies)
        assert all(stream.priority < gpu.default.priority for stream in gpu.sides)
    assert (gpu.pinned, gpu.bindings.driver.holds_nothing) == ({}, True)


async def test_a_stores_bytes_pass_through_pinned_memory(gpu, tmp_path):
    store = DiskStore(tmp_path, SPEC)
    async with on_gpu(gpu) as side:
        gpu.copies.clear()
        assert (await agreed(side.send("a", side.extents(TOKENS, TRUTH, valid_tokens=100), to=store))).verified
        extents = side.extents(TOKENS, first=20)
        assert (await agreed(side.receive("a", extents, store))).verified_tokens == 96
        assert side.holds(TRUTH, extents, 96)
        assert sum(size for size, pinned in gpu.copies if pinned) == 2 * 96 * SPEC.bytes_per_token
    assert not gpu.pinned


async def test_a_peers_memory_is_unpinned_when_it_has_gone(gpu):
    async with on_gpu(gpu, transport="shm") as decode:
        own = dict(gpu.pinned)
        async with on_cpu(transport="shm") as prefill:
            assert (await ferry(prefill, decode)).verified
            assert len(gpu.pinned) == len(own) + 1
        await until(lambda: gpu.pinned == own)


async def test_a_device_that_pins_no_read_only_memory_still_copies_it(gpu, caplog):
    gpu.pins_read_only = False
    async with on_cpu(transport="shm") as prefill, on_gpu(gpu, transport="shm") as decode:
        assert (await ferry(prefill, decode)).verified
    assert "so the GPU copies them more slowly: operation not supported" in caplog.text


@pytest.mark.parametrize("role", ["send", "receive"])
async def test_several_chunks_are_queued_while_the_first_is_still_being_copied(gpu, gpu_transport, role):
    async with on_gpu(gpu, transport=gpu_transport) as prefill, on_gpu(gpu, transport=gpu_transport) as decode:
        (stream := gpu.sides[role == "receive"]).free.clear()
        transfer = asyncio.create_task(ferry(prefill, decode, length=600))
        launches_a_chunk = 2 if gpu_transport in ("shm", "tcp") else 1
        await until(lambda: stream.depth == 3 * launches_a_chunk)
        stream.free.set()
        assert ((await transfer).verified, (await transfer).repairs) == (True, 0)


@guards
async def test_a_call_leaves_the_digests_of_earlier_ones_alone(gpu, guard, monkeypatch):
    if not guard:
        seam.devices.ignore_the_kernels_buffers(monkeypatch)
    async with on_gpu(gpu) as prefill, on_cpu(max_repairs=0) as one, on_cpu(max_repairs=0) as other:
        (stream := gpu.sides[0]).free.clear()
        handles = []
        for number, decode in enumerate([one, other]):  # together they ask for more than the device takes at once
            prefill.send(str(number), prefill.extents(TOKENS, Truth(SPEC, 100, number), first=20 * number))
            handles += decode.receive(str(number), decode.extents(TOKENS), prefill.address)
        await until(lambda: stream.depth >= (6 if guard else 12))
        stream.finish_all_at_once()
        assert all(await asyncio.gather(*handles)) is guard


async def test_the_host_sleeps_on_a_busy_stream_and_does_not_poll_it(gpu):
    async with on_gpu(gpu) as prefill, on_gpu(gpu) as decode:
        start_long_kernel(gpu.default)
        transfer = asyncio.create_task(ferry(prefill, decode))
        await until(lambda: gpu.default.waits)
        await asyncio.sleep(A_WHILE_S)
        gpu.default.free.set()
        assert (await transfer).verified
        assert gpu.default.polls == 2  # the send's and the receive's
        assert not any(stream.spins for stream in (gpu.default, *gpu.sides))


@guards
async def test_no_gather_starts_before_the_source_is_written(gpu, gpu_transport, guard, marks):
    async with on_gpu(gpu, transport=gpu_transport) as prefill, peer(gpu, gpu_transport) as decode:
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
        start_long_kernel(gpu.default, partial(TRUTH.write, prefill.pools[0], sources[0]))
        prefill.send("a", sources)
        [handle] = decode.receive("a", extents, prefill.address)
        await until(lambda: gpu.sides[0].pending if guard else handle.done())
        gpu.default.free.set()
        assert (await handle).verified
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


@pytest.mark.parametrize("call", ["send", "advance", "save"])
async def test_a_send_after_an_event_waits_for_that_step_and_no_later_one(gpu, call, monkeypatch, tmp_path):
    seam.devices.hold_calls_for(monkeypatch, 60)
    async with on_gpu(gpu) as prefill, on_cpu() as decode:
        [source], [engine] = prefill.extents(TOKENS, valid_tokens=100), prefill.engines
        store, extents = DiskStore(tmp_path, SPEC) if call == "save" else None, decode.extents(TOKENS)
        send = engine.send("a", source, ready=0) if call == "advance" else None
        gpu.default.launch(partial(TRUTH.write, engine.pool, source))
        written = gpu.default.record_event()
        gpu.default.launch(bytes)
        if send:
            send.advance(100, after=written)
        elif (send := engine.send("a", source, to=store, after=written)) and store:
            await send
        verdict = await agreed(decode.receive("a", extents, store or prefill.address))
        assert verdict.verified_tokens == (96 if store else 100)
        assert decode.holds(TRUTH, extents, verdict.verified_tokens)
        assert gpu.default.depth == 1


async def test_a_save_that_copies_state_waits_for_that_copy_whatever_its_event(gpu, tmp_path):
    async with on_gpu(gpu, spec=RECURRENT) as side:
        earlier = gpu.default.record_event()
        gpu.default.launch(bytes)  # on a GPU, the copy of the state is queued behind this
        extents = side.extents(TOKENS, valid_tokens=64)
        assert (await agreed(side.send("a", extents, to=DiskStore(tmp_path, RECURRENT), after=earlier))).verified
        assert not gpu.default.pending


async def test_an_event_that_can_not_be_followed_is_refused(gpu):
    recorded, elsewhere = gpu.default.record_event(), gpu.default.record_event()
    elsewhere.device = "cuda:7"
    async with on_gpu(gpu) as side, on_cpu() as host:
        [engine], [extent] = side.engines, side.extents(TOKENS)
        with pytest.raises(TypeError, match=r"torch\.cuda\.Event"):
            engine.send("a", extent, after=object())
        with pytest.raises(ValueError, match="not been recorded"):
            engine.send("a", extent, after=Event())
        with pytest.raises(ValueError, match="recorded on cuda:7"):
            engine.send("a", extent, after=elsewhere)
        with pytest.raises(ValueError, match="host memory"):
            host.engines[0].send("a", host.extents(TOKENS)[0], after=recorded)
        assert not engine.stats()["pending"]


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
        assert handle.result().verified
        stream.synchronize()
    assert TRUTH.holds(pools[1], extent) is guard


@guards
async def test_nothing_is_attested_before_the_gather_ends(gpu, gpu_transport, guard, completions):
    async with on_gpu(gpu, transport=gpu_transport) as prefill, peer(gpu, gpu_transport) as decode:
        completions(stream := gpu.sides[0])
        before = photograph(decode.pools[0])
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
async def test_no_vote_comes_before_the_scatter_ends(gpu, gpu_transport, cancelled, guard, completions):
    async with peer(gpu, gpu_transport) as prefill, on_gpu(gpu, tp=2, transport=gpu_transport) as decode:
        slow, extents = gpu.sides[-1], decode.extents(TOKENS)
        completions(slow)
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
async def test_no_slot_is_reused_before_the_scatter_ends(gpu, gpu_transport, guard, completions):
    async with peer(gpu, gpu_transport) as prefill, on_gpu(gpu, transport=gpu_transport, max_repairs=0) as decode:
        completions(stream := gpu.sides[-1])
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
        start_long_kernel(busy := Stream())
        extents = decode.extents(TOKENS, seed=1, first=20)
        with on_stream(busy if role == "send" else None):
            prefill.send("slow", prefill.extents(TOKENS, TRUTH, first=20))
        with on_stream(busy if role == "receive" else None):
            slow = decode.receive("slow", extents, prefill.address)
        await until(lambda: busy.waits if guard else prefill.engines[0].stats()["staging_used_bytes"])
        other = asyncio.create_task(ferry(prefill, decode))
        await asyncio.wait([other], timeout=None if guard else 3 * A_WHILE_S)
        assert (other.done(), slow[0].done()) == (guard, False)
        busy.free.set()
        assert (await other).verified
        assert (await agreed(slow)).verified
        assert decode.holds(TRUTH, extents)


async def test_an_advance_that_is_not_computed_yet_holds_up_no_earlier_token(gpu, monkeypatch):
    seam.devices.hold_calls_for(monkeypatch, 60)
    async with on_gpu(gpu) as prefill, on_cpu() as decode:
        [source], [pool], extents = prefill.extents(TOKENS), prefill.pools, decode.extents(TOKENS)
        TRUTH.write(pool, source, end=80)
        [send] = prefill.send("a", [source], ready=80)
        start_long_kernel(gpu.default, partial(TRUTH.write, pool, source, start=80))
        send.advance(100)
        [handle] = decode.receive("a", extents, prefill.address)
        await until(lambda: decode.holds(TRUTH, extents, 80))
        gpu.default.free.set()
        assert (await handle).verified
        assert decode.holds(TRUTH, extents)


@pytest.mark.parametrize("role", ["send", "receive", "start"])
@pytest.mark.parametrize("ending", ["cancel", "peer cancel", "close", "deadline"])
async def test_a_stream_that_never_ends_still_gives_a_verdict_and_no_copy(gpu, role, ending, monkeypatch):
    seam.devices.hold_calls_for(monkeypatch, 60 if ending in ("cancel", "close") else 0.1)
    options = {"timeout_s": 0.2} if ending == "deadline" else {}
    async with on_gpu(gpu, transport="shm", **options) as stuck, on_cpu() as other:
        [engine], [extent], others = stuck.engines, stuck.extents(TOKENS), other.extents(TOKENS)
        launches = gpu.sides[0].launches
        start_long_kernel(gpu.default)
        if role == "send":
            handle, [theirs] = engine.send("a", extent), other.receive("a", others, stuck.address)
        else:
            [theirs] = other.send("a", others)
            handle = engine.receive("a", extent if role == "receive" else None, source=other.address)
            if role == "start":
                handle.start(extent)
        await until(lambda: gpu.default.waits)
        await asyncio.sleep(0.02)
        if ending == "close":
            await engine.close()
        elif ending != "deadline":
            (handle if ending == "cancel" else theirs).cancel()
        assert (await handle).reason in (("timeout", "expired") if ending == "deadline" else ("cancelled",))
        gpu.default.free.set()
        await asyncio.sleep(0.02)
        assert (gpu.sides[0].launches, engine.broken, engine.stats()["pending"]) == (launches, False, 0)


async def test_a_launch_that_fails_leaves_nothing_queued(gpu, monkeypatch):
    def queue_and_fail(*arguments, **options):
        scatter(*arguments, **options)
        raise RuntimeError("the launch failed")

    scatter = Kernels.scatter
    monkeypatch.setattr(Kernels, "scatter", queue_and_fail)
    async with on_cpu() as prefill, on_gpu(gpu) as decode:
        verdict = await ferry(prefill, decode)
        assert (verdict.verified, verdict.verified_tokens, gpu.sides[0].pending) == (False, 0, False)


async def test_a_fault_is_repaired_in_a_request_larger_than_the_bounce_buffer(gpu):
    spec = CacheSpec.attention(model="wide@1", layers=8, kv_heads=8, head_dim=128, dtype=SPEC.buffers[0].dtype)
    options, plan = {"pool": {"num_blocks": 160}, "chunk_bytes": None}, FaultPlan({"flip_bit": 1.0}, limit=1)
    async with on_gpu(gpu, spec=spec, **options) as prefill, on_gpu(gpu, spec=spec, faults=plan, **options) as decode:
        verdict = await ferry(prefill, decode, length=600)
        assert (verdict.verified, verdict.repairs) == (True, 1)
