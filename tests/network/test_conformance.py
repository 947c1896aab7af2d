"""What every transport must do, faults included. `ferry` checks each admitted token against the oracle."""

import asyncio
import contextlib
import gc
import threading
import time
from pathlib import Path

import pytest
from oracle import Truth, photograph, same
from support import BLOCK_BYTES, RECURRENT, SPEC, WINDOWED, agreed, ferry, open_side, prompt, until

from kvferry.engine import CacheSpec
from kvferry.transport.faults import KINDS, FaultPlan

PATHS = [
    pytest.param((name, where), id=name if where == "host" else f"{name}-{where}", marks=marks)
    for where, marks in {"host": (), "stand_in": pytest.mark.stand_in, "gpu": pytest.mark.gpu}.items()
    for name in ("cuda", "shm", "tcp", "nixl")
    if (name, where) != ("cuda", "host")
]


@pytest.fixture(params=PATHS)
def path(request):
    """A transport, and where the pools are."""
    transport, where = request.param
    if transport == "nixl":
        request.getfixturevalue("nixl")
    with request.getfixturevalue("gpu").hosting() if where == "stand_in" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def transport(path):
    return path[0]


@pytest.fixture
def side(path):
    def open_one(*arguments, pool=None, **options):
        defaults = {"transport": path[0], "chunk_bytes": BLOCK_BYTES, "timeout_s": 30}
        device = "cuda" if path[1] == "gpu" else "cpu"
        return open_side(*arguments, pool={"device": device} | (pool or {}), **defaults | options)

    return open_one


async def drained(*sides):
    engines = [engine for side in sides for engine in side.engines]
    await until(
        lambda: not any(engine.stats()["staging_used_bytes"] or engine.stats()["pending"] for engine in engines)
    )


@pytest.mark.both_loops
@pytest.mark.parametrize("wrapped", [False, True])
async def test_the_lacking_rows_are_written_and_nothing_else(side, transport, wrapped):
    tokens, truth = prompt(100), Truth(SPEC, 100)
    async with (
        side(pool={"wrapped": wrapped}) as prefill,
        side(pool={"wrapped": wrapped, "block_tokens": 8, "layout": "HND"}) as decode,
    ):
        [extent], [pool] = decode.extents(tokens, valid_tokens=35), decode.pools
        expected = truth.received(photograph(pool), pool, extent, valid=35)
        sends = prefill.send("a", prefill.extents(tokens, truth), meta={"first_token": 42})
        verdict = await agreed(decode.receive("a", [extent], prefill.address))
        assert (verdict.verified, verdict.verified_tokens, verdict.repairs) == (True, 100, 0)
        assert verdict.meta == {"first_token": 42}
        assert await agreed(sends) == verdict
        assert same(photograph(pool), expected)
        assert decode.engines[0].stats()["peers"] == {prefill.address: transport}
        assert [each.engines[0].stats()["transport"] for each in (prefill, decode)] == [transport] * 2
        await drained(prefill, decode)


@pytest.mark.parametrize(("spec", "stages", "tp"), [(SPEC, None, 3), (WINDOWED, [[0], [1]], 1), (RECURRENT, None, 1)])
async def test_resharding_both_ways(side, spec, stages, tp):
    async with side(spec, 2, stages) as one, side(spec, tp, pool={"wrapped": True}) as other:
        there, back = await ferry(one, other, "there"), await ferry(other, one, "back", seed=5)
        assert [(verdict.verified, verdict.repairs) for verdict in (there, back)] == [(True, 0)] * 2


async def test_many_requests_at_once_each_larger_than_the_window(side):
    spec = CacheSpec.attention(model="wide@1", layers=4, kv_heads=8, head_dim=128, dtype=SPEC.buffers[0].dtype)
    options, count, length = {"pool": {"num_blocks": 128, "wrapped": True}, "chunk_bytes": 1 << 19}, 8, 250
    async with side(spec, **options) as prefill, side(spec, **options) as decode:
        requests = []
        for n in range(count):
            tokens, truth = prompt(length, n), Truth(spec, length, n)
            prefill.send(str(n), prefill.extents(tokens, truth, first=16 * n))
            requests.append((truth, decode.extents(tokens, seed=1, first=16 * n)))
        handles = [decode.receive(str(n), extents, prefill.address)[0] for n, (_, extents) in enumerate(requests)]
        assert {(verdict.verified, verdict.repairs) for verdict in await asyncio.gather(*handles)} == {(True, 0)}
        assert all(decode.holds(truth, extents) for truth, extents in requests)
        await drained(prefill, decode)


async def test_an_engine_receives_from_itself(side):
    tokens, truth = prompt(100), Truth(SPEC, 100)
    async with side() as both:
        both.send("a", both.extents(tokens, truth))
        extents = both.extents(tokens, first=20)
        assert (await agreed(both.receive("a", extents, both.address))).verified
        assert both.holds(truth, extents)


async def half_streamed(prefill, decode, tokens, truth):
    """A transfer whose first 48 tokens have arrived, and whose others are not computed yet."""
    [source], [pool], extents = prefill.extents(tokens), prefill.pools, decode.extents(tokens, seed=1)
    truth.write(pool, source, end=48)
    [send] = prefill.send("streamed", [source], ready=48)
    receives = decode.receive("streamed", extents, prefill.address)
    await until(lambda: sum(engine.stats()["bytes_received"] for engine in decode.engines) == 48 * SPEC.bytes_per_token)
    return source, send, extents, receives


async def test_streaming(side):
    tokens, truth = prompt(100), Truth(SPEC, 100)
    async with side() as prefill, side(tp=2) as decode:
        source, send, extents, receives = await half_streamed(prefill, decode, tokens, truth)
        assert decode.holds(truth, extents, 48)
        assert not any(handle.done() for handle in receives)
        truth.write(prefill.pools[0], source, start=48)
        send.advance(100, meta="last")
        verdict = await agreed(receives)
        assert (verdict.verified, verdict.repairs, verdict.meta) == (True, 0, "last")
        assert decode.holds(truth, extents)


@pytest.mark.parametrize("who", ["sender", "receiver"])
async def test_a_cancel_ends_it_for_all_and_the_pages_are_left_alone(side, who):
    tokens, truth = prompt(500), Truth(SPEC, 500)
    async with side() as prefill, side(tp=2) as decode:
        source, send, extents, receives = await half_streamed(prefill, decode, tokens, truth)
        truth.write(prefill.pools[0], source, start=48)
        send.advance(496)
        await until(lambda: decode.engines[1].stats()["bytes_received"] > 24 * SPEC.bytes_per_token)
        (send if who == "sender" else receives[1]).cancel()
        verdict = await agreed(receives)
        photos = [photograph(pool) for pool in decode.pools]
        assert (verdict.reason, (await send).reason) == ("cancelled", "cancelled")
        assert decode.holds(truth, extents, verdict.verified_tokens)
        await drained(prefill, decode)
        assert all(same(photo, photograph(pool)) for photo, pool in zip(photos, decode.pools, strict=True))
        assert (await ferry(prefill, decode, "next")).verified


REASONS = dict.fromkeys(("skip", "duplicate", "skip_and_duplicate"), "coverage")
REASONS |= dict.fromkeys(("truncate", "misroute", "flip_bit", "stale"), "content")
REASONS |= {"delay": None, "disconnect": "peer_lost"}


@pytest.mark.parametrize("readback", [True, False], ids=["readback", "no-readback"])
@pytest.mark.parametrize("max_repairs", [0, 2], ids=["no-repair", "repair"])
@pytest.mark.parametrize("kind", KINDS)
async def test_a_fault_is_repaired_or_refused(side, kind, max_repairs, readback):
    plan = FaultPlan({kind: 0.5}, seed=0, limit=1, delay_s=0.01)  # with this seed it strikes the third chunk
    async with side() as prefill, side(faults=plan, max_repairs=max_repairs, readback=readback) as decode:
        verdict = await ferry(prefill, decode)
        assert plan.injected == {kind: 1}
        if REASONS[kind] is None:
            assert (verdict.verified, verdict.repairs) == (True, 0)
        elif max_repairs and kind != "disconnect":
            assert (verdict.verified, verdict.repairs) == (True, 1)
            assert verdict.evidence
        else:
            assert (verdict.verified, verdict.reason) == (False, REASONS[kind])
            assert verdict.verified_tokens <= 32
        after = await ferry(prefill, decode, "next", seed=7)
        assert (after.verified, after.repairs) == (True, 0)
        await drained(prefill, decode)


async def test_all_faults_at_once_between_groups(side):
    chances = dict.fromkeys(KINDS, 0.03) | {"disconnect": 0.004}
    plans = [FaultPlan(chances, seed=rank, delay_s=0.005) for rank in range(2)]
    by_rank = {rank: {"faults": plan} for rank, plan in enumerate(plans)}
    async with side(tp=2, lease_s=2) as prefill, side(tp=2, by_rank=by_rank, max_repairs=1) as decode:
        verdicts = [await ferry(prefill, decode, str(n), length=150, seed=2 * n) for n in range(25)]
        assert any(verdict.verified and verdict.repairs for verdict in verdicts)
        assert not all(verdicts)
        await drained(prefill, decode)


async def test_a_sender_restarts_at_the_same_address(side, transport, tmp_path):
    address = "tcp://127.0.0.1:0" if transport == "tcp" else f"ipc://{tmp_path}/sender"
    async with side() as decode:
        for life in range(3):
            async with side(listen=address) as prefill:
                address = prefill.address
                assert (await ferry(prefill, decode, str(life), seed=life)).verified
            await until(lambda: not decode.engines[0].stats()["peers"])


async def test_idle_engines_use_no_cpu(side):
    async with side() as prefill, side() as decode:
        assert (await ferry(prefill, decode)).verified
        await drained(prefill, decode)
        before_s = time.process_time()
        await asyncio.sleep(0.5)
        assert time.process_time() - before_s < 0.02


async def test_closed_engines_leave_no_thread_or_descriptor(side):
    def held():
        gc.collect()
        return threading.active_count(), *(len(list(Path("/proc/self", name).iterdir())) for name in ("task", "fd"))

    async def once():
        async with side() as prefill, side() as decode:
            assert (await ferry(prefill, decode)).verified

    await once()  # libraries keep a few for the life of the process
    before = held()
    await once()
    await until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
