"""The store in host memory: any layout, a store for each rank, the cap, and memory that changes under a load."""

import asyncio
import gc
import pickle
import random
import threading
from contextlib import AsyncExitStack

import pytest
import torch
import uvloop
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from oracle import Truth
from seam import store as seam
from store.store_support import GROUPS, key, load, match, round_trip, save, specs
from support import RECURRENT, SPEC, WINDOWED, agreed, open_side, prompt, spec_with

from kvferry.engine import Buffer, CacheSpec, Group, MemoryStore
from kvferry.transport.faults import KINDS, FaultPlan

ENTRY_BYTES = 16 * SPEC.bytes_per_token + 256
"""With its digests, rounded up as the store does."""

LATENT = CacheSpec("latent@1", [Buffer(f"{n}.kv", n, "full", 1, 24, torch.float16) for n in range(2)], [Group("full")])


def roomy(spec=SPEC):
    return MemoryStore(spec, max_bytes=64 << 20)


@settings(
    max_examples=6, deadline=None, derandomize=True, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
@given(specs(), st.integers(2, 110), st.sampled_from([0, 0, 8, 13, 48]), st.integers(0, 1 << 20))
def test_any_cache_between_any_layouts(spec, length, valid, seed):
    uvloop.run(round_trip(roomy(spec), length, valid, seed))


@pytest.mark.parametrize("kind", [*GROUPS, ("chunked", 32)])
async def test_every_kind_of_group(kind):
    await round_trip(roomy(spec_with(Group("only", *kind))), 101, 0, seed=kind[1])


@pytest.mark.parametrize(("writer", "reader", "in_place"), [(1, 1, True), (1, 4, True), (2, 2, True), (2, 1, False)])
async def test_a_load_needs_staging_only_to_join_the_heads_of_several_writers(monkeypatch, writer, reader, in_place):
    store, seen = roomy(), set()
    seam.after_memory_read(monkeypatch, seen.add)
    async with open_side(tp=writer) as a, open_side(tp=reader, pool={"block_tokens": 7, "layout": "HND"}) as b:
        await save(a, store, 160)
        verdict = await load(b, store, 160)
    assert (verdict.verified, verdict.repairs, seen) == (True, 0, {in_place})


@pytest.mark.parametrize(("writer", "reader", "valid"), [(1, 1, 0), (2, 1, 3), (1, 2, 11)])
async def test_entries_with_several_runs_of_digests(writer, reader, valid):
    spec = CacheSpec.attention(model="large@1", layers=5, kv_heads=2, head_dim=4096, dtype=torch.float32)
    store, truth, pool = roomy(spec), Truth(spec, 32), {"num_blocks": 2}
    async with open_side(spec, writer, pool=pool) as a, open_side(spec, reader, pool=pool, chunk_bytes=1) as b:
        await save(a, store, 32)
        extents = b.extents(prompt(32), valid_tokens=valid)
        for each, extent in zip(b.pools, extents, strict=True):
            truth.write(each, extent, end=valid)
        verdict = await agreed(b.receive("a", extents, store))
        assert (verdict.verified, verdict.repairs) == (True, 0)
        assert b.holds(truth, extents)


@pytest.mark.parametrize(
    ("spec", "tp", "stages", "expected"),
    [(SPEC, 2, None, 64), (LATENT, 2, None, 64), (RECURRENT, 1, [[0], [1]], 70), (WINDOWED, 2, [[0], [1]], 70)],
)
async def test_each_rank_may_have_a_store_of_its_own(spec, tp, stages, expected):
    """As in separate processes. All must find the same prefix, though no store sees what the others hold."""
    async with open_side(spec, tp, stages) as side:
        ranks = [(engine, roomy(spec)) for engine in side.engines]
        for length in 70, 200:
            extents = side.extents(prompt(length), Truth(spec, length))
            await agreed([e.send(str(length), x, to=store) for (e, store), x in zip(ranks, extents, strict=True)])
        tokens = [*prompt(75 if spec.resume.grows else 120), *prompt(9, seed=1)]
        assert {store.match(tokens, salt=b"") for _, store in ranks} == {expected}
        extents = side.extents(tokens, seed=1)
        verdict = await agreed([e.receive("a", x, source=store) for (e, store), x in zip(ranks, extents, strict=True)])
        assert verdict.verified_tokens == expected
        assert side.holds(Truth(spec, expected), extents)


async def test_the_least_recently_used_prompt_goes_first_and_from_its_end():
    store = MemoryStore(SPEC, max_bytes=10 * ENTRY_BYTES)
    async with open_side() as side:
        await save(side, store, 64, seed=1)
        await save(side, store, 64, seed=2)
        await load(side, store, 64, seed=1)
        await save(side, store, 80, seed=3)
        assert [match(store, 200, seed) for seed in (1, 2, 3)] == [64, 16, 80]
        assert store.stats() == {
            "entries": 10,
            "bytes": 10 * ENTRY_BYTES,
            "max_bytes": 10 * ENTRY_BYTES,
            "evicted": 3,
            "damaged": 0,
        }
        saved = await save(side, store, 200, seed=4)
        assert (saved.reason, saved.verified_tokens) == ("io_error", 160)
        assert "max_bytes" in saved.detail
        assert (await load(side, store, 200, seed=4)).verified_tokens == 160
        assert (await save(side, MemoryStore(SPEC, max_bytes=1), 16)).reason == "io_error"


async def test_the_changes_add_up_to_what_is_held():
    store, rng, held = MemoryStore(SPEC, max_bytes=12 * ENTRY_BYTES), random.Random(0), set()
    assert store.keys(prompt(40), salt=b"a") == {n: bytes.fromhex(key(SPEC, prompt(n), b"a")) for n in (16, 32)}
    async with open_side(tp=2) as side:
        for _ in range(15):
            for _ in range(rng.randint(1, 4)):
                await save(side, store, rng.randrange(16, 100), rng.randrange(5))
            for name, came in store.take_changes().items():
                assert (name in held) != came
                held ^= {name}
            matched = (prompt(match(store, 100, seed), seed) for seed in range(5))
            assert held == {name for tokens in matched for name in store.keys(tokens, salt=b"").values()}
    store.clear()
    assert store.take_changes() == dict.fromkeys(held, False)
    assert (store.stats()["bytes"], store.take_changes()) == (0, {})


@pytest.mark.parametrize("spec", [SPEC, WINDOWED, RECURRENT])
async def test_saves_and_loads_that_fight_for_a_small_store_admit_only_the_truth(spec):
    store, loaded = MemoryStore(spec, max_bytes=80_000), []

    async def work(seed):
        rng = random.Random(seed)
        async with open_side(spec, rng.randint(1, 2), chunk_bytes=1) as a, open_side(spec, chunk_bytes=1) as b:
            for _ in range(12):
                length, seed = rng.choice([37, 96, 150]), rng.randrange(6)
                assert (await save(a, store, length, seed)).reason in (None, "io_error")
                loaded.append((await load(b, store, length, seed)).verified_tokens)

    await asyncio.gather(*map(work, range(3)))
    assert any(loaded)
    assert store.stats()["evicted"] > 0 == store.stats()["damaged"]
    store.clear()
    assert store.stats()["bytes"] == 0


@pytest.mark.parametrize(("writer", "reader"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize("offset", [8, 3000])
async def test_a_flipped_bit_in_a_digest_or_a_row_is_a_miss_and_is_dropped(writer, reader, offset):
    store = roomy()
    async with open_side(tp=writer) as a, open_side(tp=reader) as b:
        await save(a, store, 48)
        start = store.stats()["bytes"]
        await save(a, store, 64)
        await save(a, store, 96)
        seam.memory_of(store)[start + offset] ^= 1
        verdict = await load(b, store, 96)
        assert (verdict.reason, verdict.verified_tokens) == ("miss", 48)
        assert (match(store, 96), store.stats()["damaged"]) == (48, 1)
        await save(a, store, 96)
        assert (await load(b, store, 96)).verified


@pytest.mark.parametrize("sealed", [True, False])
async def test_a_prompt_that_is_evicted_and_overwritten_during_its_load_is_a_miss(monkeypatch, sealed):
    """The other prompt's rows match the digests beside them, so only the seal tells them apart."""
    if not sealed:
        seam.drop_record_seals(monkeypatch)
    store, loop, once = MemoryStore(SPEC, max_bytes=ENTRY_BYTES), asyncio.get_running_loop(), [1]
    async with open_side() as a, open_side() as b:
        await save(a, store, 16)
        seam.before_memory_read(
            monkeypatch,
            lambda: once and asyncio.run_coroutine_threadsafe(save(a, store, 16, once.pop()), loop).result(),
        )
        extents = b.extents(prompt(16))
        verdict = await agreed(b.receive("a", extents, store))
        assert b.holds(Truth(SPEC, 16, seed=1), extents)
        assert (verdict.reason, verdict.verified_tokens) == (("miss", 0) if sealed else (None, 16))
        assert (match(store, 16, seed=1), store.stats()["damaged"]) == (16, 0)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_fault_between_the_store_and_the_pages_costs_no_entry(kind):
    store = roomy()
    async with open_side(faults=FaultPlan({kind: 1.0}, seed=1, limit=1), chunk_bytes=1) as side:
        await save(side, store, 96)
        assert (await load(side, store, 96)).reason == ("peer_lost" if kind == "disconnect" else None)
        assert side.engines[0].stats()["faults_injected"] == 1
        assert (await load(side, store, 96)).verified


async def test_new_weights_share_the_cap_and_see_nothing_of_the_old():
    spec, old = SPEC.with_model("tiny@2"), MemoryStore(SPEC, max_bytes=4 * ENTRY_BYTES)
    new = old.with_spec(spec)
    assert new == old.with_spec(spec) != old != MemoryStore(SPEC, max_bytes=4 * ENTRY_BYTES)
    async with open_side() as before, open_side(spec) as after:
        await save(before, old, 64)
        assert (await load(after, new, 64)).verified_tokens == 0
        assert (await load(after, old, 64)).reason == "incompatible"
        await save(after, new, 48)
        assert (match(old, 64), match(new, 64)) == (16, 48)
        assert (await load(after, new, 64, salt=b"tenant")).verified_tokens == 0


async def test_a_save_that_is_writing_adds_nothing_after_a_clear(monkeypatch):
    store = roomy()
    seam.before_memory_write(monkeypatch, store.clear)
    async with open_side() as side:
        saved = await save(side, store, 64)
    assert (saved.reason, match(store, 64), store.stats()["bytes"]) == ("io_error", 0, 0)


@pytest.mark.parametrize("refused", [False, True])
async def test_memory_is_read_in_place_only_once_it_is_pinned(monkeypatch, refused):
    pinned, seen, asked, answer = {}, [], threading.Event(), threading.Event()

    def register(address, size_bytes, flags):
        asked.set()
        answer.wait()
        if refused:
            raise RuntimeError("out of memory")
        pinned[address] = size_bytes

    seam.replace_pinning(monkeypatch, register, pinned.pop)
    seam.after_memory_read(monkeypatch, seen.append)
    store = MemoryStore(SPEC, max_bytes=1 << 20)
    async with open_side() as side:
        await save(side, store, 64)
        pinning = asyncio.create_task(asyncio.to_thread(store.pin, "cuda:0"))
        await asyncio.to_thread(asked.wait)
        assert (await load(side, store, 64)).verified
        answer.set()
        await pinning
        assert (await load(side, store, 64)).verified
    assert seen == [False, not refused]
    assert pinned == ({} if refused else {seam.memory_of(store).ctypes.data: 1 << 20})
    del store, side, pinning
    gc.collect()
    assert pinned == {}


async def test_a_stand_in_for_a_gpu_loads_in_place(gpu, monkeypatch):
    store, seen = roomy(), set()
    seam.after_memory_read(monkeypatch, seen.add)
    async with AsyncExitStack() as stack:
        with gpu.hosting():
            side = await stack.enter_async_context(open_side(pool={"wrapped": True}))
        await save(side, store, 96)
        verdict = await load(side, store, 96)
    assert (verdict.verified, verdict.repairs, seen) == (True, 0, {True})


@pytest.mark.gpu
async def test_a_gpu_loads_from_pinned_memory_in_place(monkeypatch):
    store, seen = roomy(), set()
    store.pin("cuda")
    seam.after_memory_read(monkeypatch, seen.add)
    async with open_side(pool={"device": "cuda"}) as side:
        await save(side, store, 160)
        verdict = await load(side, store, 160)
    assert (verdict.verified, verdict.repairs, seen) == (True, 0, {True})


def test_mistakes_raise():
    with pytest.raises(TypeError, match="needs a CacheSpec"):
        MemoryStore("llama", max_bytes=1)
    with pytest.raises(ValueError, match="max_bytes must be"):
        MemoryStore(SPEC, max_bytes=0)
    with pytest.raises(TypeError, match="salt must be bytes"):
        roomy().match([1], salt="tenant")
    with pytest.raises(TypeError, match="one in each process"):
        pickle.dumps(roomy())
