"""The store as a peer: what one set-up saves, any other loads."""

import asyncio
import random
import runpy
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch
import uvloop
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from oracle import Truth, photograph, same
from store_support import GROUPS, contents, files, load, match, round_trip, save, specs
from support import RECURRENT, SPEC, WINDOWED, agreed, make_extent, make_pool, open_side, prompt, spec_with

from kvferry.engine import BlockingEngine, Buffer, CacheSpec, DiskStore, Engine, Group, PrefixCache
from kvferry.transport.faults import KINDS, FaultPlan


@pytest.mark.both_loops
async def test_whole_entries_come_back_and_the_rest_is_a_miss(tmp_path):
    store = DiskStore(tmp_path, SPEC)
    async with open_side() as side:
        assert (match(store, 100), (await load(side, store, 100)).verified_tokens) == (0, 0)
        saved = await save(side, store, 100)
        assert (saved.verified, saved.verified_tokens) == (True, 96)
        assert [match(store, length) for length in (0, 15, 16, 95, 100, 500)] == [0, 0, 16, 80, 96, 96]
        whole, longer = await load(side, store, 96), await load(side, store, 150)
        assert (whole.verified, whole.verified_tokens) == (True, 96)
        assert (longer.verified, longer.verified_tokens, longer.reason) == (False, 96, "miss")


@pytest.mark.parametrize(("writer", "reader"), [((2, 16), (1, 8)), ((1, 32), (4, 5)), ((8, 7), (2, 64))])
async def test_another_tp_size_and_block_size_loads_it(tmp_path, writer, reader):
    async with open_side(tp=writer[0], pool={"block_tokens": writer[1]}) as side:
        await save(side, DiskStore(tmp_path, SPEC), 160)
        assert sum(engine.stats()["bytes_saved"] for engine in side.engines) == 160 * SPEC.bytes_per_token
    async with open_side(tp=reader[0], pool={"block_tokens": reader[1], "layout": "HND"}) as side:
        assert (await load(side, DiskStore(tmp_path, SPEC), 160)).verified


@settings(
    max_examples=25, deadline=None, derandomize=True, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
@given(specs(), st.integers(2, 110), st.sampled_from([0, 0, 8, 13, 48]), st.integers(0, 1 << 20))
def test_any_cache_between_any_layouts(spec, length, valid, seed):
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(round_trip(DiskStore(folder, spec), length, valid, seed))


@pytest.mark.parametrize("kind", GROUPS)
async def test_every_kind_of_group(tmp_path, kind):
    await round_trip(DiskStore(tmp_path, spec_with(Group("only", *kind))), 101, 0, seed=kind[1])


async def test_state_and_a_plain_extents_window_resume_where_they_were_saved(tmp_path):
    expected = [0, 37, 37, 70, 70]
    for spec in RECURRENT, WINDOWED:
        store = DiskStore(tmp_path, spec)
        async with open_side(spec) as side:
            await save(side, store, 37)
            await save(side, store, 70)
            lengths = 36, 37, 69, 70, 200
            assert [match(store, length) for length in lengths] == expected
            assert [(await load(side, store, length)).verified_tokens for length in lengths] == expected


async def test_window_rows_that_a_receive_never_wrote_are_not_saved(tmp_path):
    store, truth = DiskStore(tmp_path, WINDOWED), Truth(WINDOWED, 100)
    async with open_side(WINDOWED) as prefill, open_side(WINDOWED) as decode:
        sends, extents = prefill.send("a", prefill.extents(prompt(100), truth)), decode.extents(prompt(100))
        assert (await agreed(decode.receive("a", extents, prefill.address))).verified
        await agreed(sends)
        assert (await agreed(decode.send("save", extents, to=store))).verified
        assert [(await load(prefill, store, length)).verified_tokens for length in (48, 96, 100)] == [0, 0, 100]


async def test_a_reserved_extent_saves_every_window_that_it_holds(tmp_path):
    store = DiskStore(tmp_path, WINDOWED)
    async with open_side(WINDOWED) as side, open_side(WINDOWED) as other:
        cache = PrefixCache(side.pools[0])
        with cache.reserve(prompt(70), salt=b"") as extent:
            Truth(WINDOWED, 70).write(cache.pool, extent)
            cache.commit_computed(extent, start=0, end=70)
            assert (await side.engines[0].send("save", extent, to=store)).verified
        assert [(await load(other, store, length)).verified_tokens for length in (36, 69, 70)] == [32, 64, 70]


async def test_a_window_with_holes_saves_and_loads_only_the_blocks_that_it_has(tmp_path):
    store, truth = DiskStore(tmp_path, WINDOWED), Truth(WINDOWED, 100)
    async with open_side(WINDOWED) as side:
        source, target = (side.extents(prompt(100), seed=seed)[0] for seed in (1, 2))
        source.blocks["window"][:4] = target.blocks["window"][:4] = [-1] * 4
        truth.write(side.pools[0], source)
        assert (await side.engines[0].send("out", source, to=store)).verified_tokens == 100
        assert [match(store, length) for length in (99, 100)] == [0, 100]
        assert (await side.engines[0].receive("in", target, source=store)).verified
        assert truth.holds(side.pools[0], target)


async def test_rows_larger_than_a_file_are_cut_by_heads(tmp_path):
    spec = CacheSpec("state@1", [Buffer("0.state", 0, "state", 40, 65536, torch.float32)], [Group("state", "state")])
    store = DiskStore(tmp_path, spec)
    async with open_side(spec, pool={"num_blocks": 1}) as a, open_side(spec, tp=3, pool={"num_blocks": 1}) as b:
        await save(a, store, 5)
        assert len(files(tmp_path)) == 3
        assert (await load(b, store, 5)).verified


@pytest.mark.parametrize(("writer", "reader"), [(1, 1), (2, 1), (1, 2)])
async def test_entries_larger_than_a_file_or_a_chunk(tmp_path, writer, reader):
    """As with a large model, an entry has several files and runs of digests, and a chunk ends within it."""
    spec = CacheSpec.attention(model="large@1", layers=5, kv_heads=2, head_dim=4096, dtype=torch.float32)
    store, truth, pool = DiskStore(tmp_path, spec), Truth(spec, 32), {"num_blocks": 2}
    async with open_side(spec, writer, pool=pool) as a, open_side(spec, reader, pool=pool, chunk_bytes=1) as b:
        await save(a, store, 32)
        extents = b.extents(prompt(32), valid_tokens=3)
        for each, extent in zip(b.pools, extents, strict=True):
            truth.write(each, extent, end=3)
        verdict = await agreed(b.receive("a", extents, store))
        assert (verdict.verified, verdict.repairs) == (True, 0)
        assert b.holds(truth, extents)


async def test_only_the_valid_prefix_is_saved_and_nothing_twice(tmp_path):
    store = DiskStore(tmp_path, SPEC)
    async with open_side() as one, open_side(tp=2) as two:
        assert (await save(one, store, 100, valid_tokens=40)).verified_tokens == match(store, 100) == 32
        first = {path: path.stat().st_ino for path in files(tmp_path)}
        await save(two, store, 100)
        await save(one, store, 100)
        written = [sum(engine.stats()["bytes_saved"] for engine in side.engines) for side in (one, two)]
        assert written == [32 * SPEC.bytes_per_token, 64 * SPEC.bytes_per_token]
        assert first == {path: path.stat().st_ino for path in first}


async def test_another_salt_model_or_earlier_token_is_a_miss(tmp_path):
    other = CacheSpec("tiny@2", SPEC.buffers, SPEC.groups)
    store = DiskStore(tmp_path, SPEC)
    async with open_side() as side, open_side(other) as stranger:
        await save(side, store, 64)
        assert (await load(side, store, 64, salt=b"tenant")).verified_tokens == 0
        assert (await load(stranger, DiskStore(tmp_path, other), 64)).verified_tokens == 0
        assert store.match([7, *prompt(64)[1:]], salt=b"") == 0
        before = contents(tmp_path)
        for verdict in await load(stranger, store, 64), await save(stranger, store, 64):
            assert (verdict.reason, verdict.evidence[0].what) == ("incompatible", "model")
        assert contents(tmp_path) == before


async def test_a_load_goes_through_the_gate_and_prefill_sends_only_the_rest(tmp_path):
    store, truth = DiskStore(tmp_path, SPEC), Truth(SPEC, 150)
    async with open_side() as prefill, open_side() as decode:
        await save(prefill, store, 100)
        engine, cache = decode.engines[0], PrefixCache(decode.pools[0])
        with cache.reserve(prompt(150), salt=b"") as extent:
            assert (await engine.send("nothing yet", extent, to=store)).verified_tokens == 0
            cache.commit(extent, await engine.receive("disk", extent, source=store))
            assert extent.valid_tokens == cache.match(prompt(150), salt=b"") == 96
            sends = prefill.send("rest", prefill.extents(prompt(150), truth))
            cache.commit(extent, await engine.receive("rest", extent, source=prefill.address))
            assert (await agreed(sends)).verified
            assert truth.holds(engine.pool, extent)
        assert engine.stats()["bytes_received"] == 150 * SPEC.bytes_per_token


async def test_a_cached_prefix_beyond_the_stored_one_stands(tmp_path):
    store = DiskStore(tmp_path, SPEC)
    async with open_side() as side:
        await save(side, store, 32)
        before = photograph(side.pools[0])
        verdict = await agreed(side.receive("a", side.extents(prompt(100), valid_tokens=50), store))
        assert (verdict.reason, verdict.verified_tokens) == ("miss", 50)
        assert same(photograph(side.pools[0]), before)


@pytest.mark.parametrize(("spec", "expected"), [(SPEC, 48), (WINDOWED, 0), (RECURRENT, 0)])
async def test_ranks_that_find_different_lengths_use_the_shortest(tmp_path, spec, expected):
    """A window or state that a rank loaded for a longer prefix is of no use at the shorter."""
    stores = [DiskStore(tmp_path / str(rank), spec) for rank in range(2)]
    async with open_side(spec) as writer, open_side(spec, tp=2) as side:
        await save(writer, stores[0], 96)
        await save(writer, stores[1], 48)
        extents = side.extents(prompt(96))
        ranks = zip(side.engines, extents, stores, strict=True)
        verdict = await agreed([engine.receive("a", extent, source=store) for engine, extent, store in ranks])
        assert (verdict.reason, verdict.verified_tokens) == ("miss", expected)
        assert side.holds(Truth(spec, 96), extents, expected)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_fault_between_disk_and_pages_is_caught_and_costs_no_file(tmp_path, kind):
    store, plan = DiskStore(tmp_path, SPEC), FaultPlan({kind: 1.0}, seed=1, limit=1)
    async with open_side(faults=plan, chunk_bytes=1) as side:
        await save(side, store, 96)
        verdict = await load(side, store, 96)
        assert side.engines[0].stats()["faults_injected"] == 1
        assert verdict.reason == ("peer_lost" if kind == "disconnect" else None)
        assert (await load(side, store, 96)).verified


async def test_cancels_at_any_moment_leave_the_store_and_the_engine_whole(tmp_path):
    store, rng = DiskStore(tmp_path, SPEC), random.Random(0)
    async with open_side(tp=2, chunk_bytes=1) as side:
        await save(side, store, 320)
        for n in range(1, 30):
            sends = side.send(f"out {n}", side.extents(prompt(160, n), Truth(SPEC, 160, n)), to=store)
            extents = side.extents(prompt(320), first=10)
            receives = side.receive(f"in {n}", extents, store)
            await asyncio.sleep(rng.random() * 0.02)
            rng.choice(sends).cancel()
            rng.choice(receives).cancel()
            saved, loaded = await agreed(sends), await agreed(receives)
            assert {saved.reason, loaded.reason} <= {None, "cancelled"}
            assert side.holds(Truth(SPEC, 320), extents, loaded.verified_tokens)
            assert (await load(side, store, 160, n)).verified_tokens >= saved.verified_tokens
        assert (await load(side, store, 320)).verified
        assert not any(engine.stats()["pending"] for engine in side.engines)


async def test_many_loads_and_saves_at_once_share_the_staging(tmp_path):
    store = DiskStore(tmp_path, SPEC)
    async with open_side(chunk_bytes=1, pool={"num_blocks": 200}) as side:
        engine, pool = side.engines[0], side.pools[0]
        extents = [make_extent(pool, prompt(80, n % 20), first=5 * n) for n in range(40)]
        for n in range(20):
            Truth(SPEC, 80, n).write(pool, extents[n])
        await asyncio.gather(*(engine.send(str(n), extents[n], to=store) for n in range(20)))
        await asyncio.gather(*(engine.receive(str(n), extents[n], source=store) for n in range(20, 40)))
        assert all(Truth(SPEC, 80, n % 20).holds(pool, extents[n]) for n in range(40))


async def test_a_queued_load_starts_later(tmp_path):
    store = DiskStore(tmp_path, SPEC)
    async with open_side() as side:
        handle = side.engines[0].receive("queued", None, source=store)
        await save(side, store, 64)
        handle.start(extent := make_extent(side.pools[0], prompt(64), seed=5))
        assert (await handle).verified
        assert Truth(SPEC, 64).holds(side.pools[0], extent)


def test_a_blocking_engine_saves_and_loads_and_leaves_no_thread(tmp_path):
    store, pool, truth, threads = DiskStore(tmp_path, SPEC), make_pool(), Truth(SPEC, 64), set(threading.enumerate())
    source, target = make_extent(pool, prompt(64)), make_extent(pool, prompt(64), first=4)
    truth.write(pool, source)
    with BlockingEngine(pool) as engine:
        assert engine.send("a", source, to=store).result().verified
        assert engine.receive("a", target, source=store).result().verified
    assert truth.holds(pool, target)
    assert set(threading.enumerate()) <= threads


async def test_no_file_work_runs_on_the_loop(tmp_path):
    store, threads, watching = DiskStore(tmp_path, SPEC), set(), [True]

    def audit(event, arguments):
        if watching and event.startswith(("open", "os.", "sqlite3.", "shutil.")) and str(tmp_path) in str(arguments):
            threads.add(threading.current_thread())

    sys.addaudithook(audit)
    try:
        async with open_side() as side:
            await save(side, store, 64)
            assert (await load(side, store, 64)).verified
    finally:
        watching.clear()
    assert threads
    assert threading.current_thread() not in threads


async def test_mistakes_raise(tmp_path):
    with pytest.raises(TypeError, match="needs a CacheSpec"):
        DiskStore(tmp_path, "llama")
    with pytest.raises(ValueError, match="max_bytes must be"):
        DiskStore(tmp_path, SPEC, max_bytes=0)
    with pytest.raises(ValueError, match="empty path"):
        DiskStore("", SPEC)
    store = DiskStore(tmp_path, SPEC)
    with pytest.raises(TypeError, match="salt must be bytes"):
        store.match([1], salt="tenant")
    async with Engine(make_pool()) as engine:
        extent = make_extent(engine.pool, prompt(16))
        with pytest.raises(TypeError, match="takes a DiskStore"):
            engine.send("a", extent, to=str(tmp_path))
        with pytest.raises(ValueError, match="neither `ready` nor `meta`"):
            engine.send("a", extent, to=store, meta=1)


def test_the_example_fetches_only_what_the_disk_lacks(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/disk_then_prefill.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "turn-1: 0 tokens from disk, 100 from prefill, 96 newly saved",
        "turn-2: 96 tokens from disk, 64 from prefill, 64 newly saved",
        "turn-3: 160 tokens from disk, 0 from prefill, 0 newly saved",
        "prefill sent 164 of 420 tokens",
    ]
