"""The store in a bucket, against real S3 servers behind a proxy that counts and spoils requests."""

import asyncio
import hashlib
import itertools
import json
import pickle
import random
import shutil
import struct
import threading
from pathlib import Path

import pytest
import torch
import uvloop
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from oracle import Truth
from store.store_support import GROUPS, key, load, match, round_trip, save, specs
from support import RECURRENT, SPEC, WINDOWED, agreed, free_port, open_side, prompt, spec_with
from tier_servers import s3_options

from kvferry.engine import CacheSpec, DiskStore, Group, ObjectStore, PrefixCache

pytest.importorskip("obstore")

LONG = {"num_blocks": 600}
"""A pool for prompts of over two strides. With these small specs a stride has 4,096 tokens."""

SAMPLE = Path(__file__).with_name("version_1")
SAMPLE_SPEC = spec_with(Group("full"), Group("window", "window", 5), Group("state", "state"))


def in_memory(spec):
    """obstore's own stand-in for a bucket, for the tests that need many requests and no server."""
    return ObjectStore("memory:///", spec)


@settings(
    max_examples=6, deadline=None, derandomize=True, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
@given(specs(), st.integers(2, 110), st.sampled_from([0, 0, 8, 13, 48]), st.integers(0, 1 << 20))
def test_any_cache_between_any_layouts(spec, length, valid, seed):
    uvloop.run(round_trip(in_memory(spec), length, valid, seed))


@pytest.mark.parametrize("kind", [*GROUPS, ("chunked", 32)])
async def test_every_kind_of_group(kind):
    await round_trip(in_memory(spec_with(Group("only", *kind))), 101, 0, seed=kind[1])


@pytest.mark.parametrize(
    "spec", [SPEC, WINDOWED, RECURRENT, spec_with(Group("state", "state")), spec_with(Group("c", "chunked", 48))]
)
async def test_a_tree_of_prompts_matches_as_on_disk(tmp_path, spec):
    """The disk store has an index, so it finds whatever was saved. Listings must find no less."""
    rng, bucket, disk, saved = random.Random(0), in_memory(spec), DiskStore(tmp_path, spec), [prompt(4090)]

    def branch():
        stem = rng.choice(saved)
        kept = rng.choice([len(stem), len(stem), rng.randint(0, len(stem)), max(0, len(stem) - 20), 3])
        return stem[:kept] + prompt(rng.choice([0, 1, 16, 40]), rng.random())

    async with open_side(spec, pool=LONG) as one, open_side(spec, tp=2, pool=LONG) as two:
        for n in range(12):
            side = rng.choice([one, two])
            saved.append(tokens := branch())
            for store in bucket, disk:
                assert (await agreed(side.send(f"{n} {store}", side.extents(tokens), to=store))).verified
        for tokens in *saved, *(branch() for _ in range(30)):
            assert bucket.match(tokens, salt=b"") == disk.match(tokens, salt=b"")


async def test_a_long_prompt_takes_few_large_objects_and_few_requests(bucket):
    async with open_side(tp=2, pool=LONG) as writer, open_side(pool=LONG) as reader:
        assert (await save(writer, bucket.store(), 8300)).verified_tokens == 8288
        assert (len(bucket.sizes()), bucket.count("PUT")) == (6, 6)
        assert sum(bucket.sizes().values()) < 1.03 * 8288 * SPEC.bytes_per_token
        store = pickle.loads(pickle.dumps(bucket.store()))
        bucket.proxy.seen.clear()
        assert (await load(reader, store, 8288)).verified
        assert (bucket.count("LIST"), bucket.count("GET")) == (3, 6 + 4)  # two small reads for each new layout
        bucket.proxy.seen.clear()
        assert (match(store, 8288, seed=1), len(bucket.proxy.seen)) == (0, 1)
        await save(reader, store, 8300)
        assert bucket.count("PUT") == 0


async def test_a_shorter_or_diverging_prompt_reads_only_the_shared_start(bucket):
    store = bucket.store()
    async with open_side() as side:
        await save(side, store, 800)
        assert (await load(side, store, 100)).verified_tokens == 96
        branches = [[*prompt(70), *prompt(50, seed)] for seed in range(1, 6)]
        for n, tokens in enumerate(branches):
            extents = side.extents(tokens, seed=n + 1)
            assert (await agreed(side.receive(f"in {n}", extents, store))).verified_tokens == 64
            assert side.holds(Truth(SPEC, 64), extents)
            await agreed(side.send(f"out {n}", extents, to=store))
        assert side.engines[0].stats()["bytes_saved"] == (800 + 5 * 48) * SPEC.bytes_per_token
    bucket.proxy.seen.clear()
    assert [store.match(tokens, salt=b"") for tokens in branches] == [112] * 5
    assert len(bucket.proxy.seen) == 2 * 5
    assert len({name.rpartition("/")[0] for name in bucket.sizes()}) == 6  # no folder grows with the branches


async def test_a_reserved_extent_saves_every_window_that_it_holds(bucket):
    store = bucket.store(WINDOWED)
    async with open_side(WINDOWED) as side, open_side(WINDOWED, tp=2) as other:
        cache = PrefixCache(side.pools[0])
        with cache.reserve(prompt(70), salt=b"") as extent:
            Truth(WINDOWED, 70).write(cache.pool, extent)
            cache.commit_computed(extent, start=0, end=70)
            assert (await side.engines[0].send("save", extent, to=store)).verified
        assert [(await load(other, store, length)).verified_tokens for length in (36, 69, 70)] == [32, 64, 70]


async def test_writers_that_race_leave_a_whole_prompt(bucket):
    """None of them uploads before all have seen the folder empty."""
    everyone, firsts = threading.Barrier(7, timeout=20), itertools.count()

    def hold(method, _):
        if method == "PUT" and next(firsts) < 7:
            everyone.wait()

    bucket.proxy.fault = hold

    async def write(tp, length):
        async with open_side(tp=tp) as side:
            assert (await save(side, bucket.store(), length)).verified

    await asyncio.gather(write(1, 96), write(1, 96), write(2, 160), write(3, 48))
    async with open_side(tp=4) as side:
        verdict = await load(side, bucket.store(), 200)
    assert (verdict.verified_tokens, verdict.repairs) == (160, 0)


@pytest.mark.parametrize("fault", ["cut", 503, 403])
async def test_an_upload_that_fails_leaves_a_prefix_and_the_next_save_ends_the_job(bucket, fault):
    store = bucket.store()
    bucket.proxy.fault = lambda method, path: fault if method == "PUT" and "-4208-" in path else None
    async with open_side(pool=LONG) as side:
        saved = await save(side, store, 4208)
        assert (saved.reason, saved.verified_tokens, len(bucket.sizes())) == ("io_error", 4096, 1)
        assert (await load(side, store, 4208)).verified_tokens == 4096
        bucket.proxy.fault = lambda *_: None
        assert (await save(side, store, 4208)).verified
        assert (await load(side, store, 4208)).verified


async def test_brief_throttling_costs_nothing(bucket):
    store, seen = bucket.store(), set()
    bucket.proxy.fault = lambda *request: None if request in seen else seen.add(request) or 503
    async with open_side() as side:
        assert (await save(side, store, 96)).verified
        seen.clear()
        assert (await load(side, store, 96)).verified


@pytest.mark.parametrize(("method", "fault"), [("LIST", 503), ("GET", 429), ("GET", "cut"), ("LIST", "cut")])
async def test_a_bucket_that_keeps_failing_is_an_io_error_and_loses_nothing(bucket, method, fault):
    store = bucket.store()
    async with open_side() as side:
        await save(side, store, 96)
        assert match(store, 96) == 96
        bucket.proxy.fault = lambda asked, _: fault if asked == method else None
        verdict = await load(side, store, 96)
        assert (verdict.reason, verdict.verified_tokens) == ("io_error", 0)
        bucket.proxy.fault = lambda *_: None
        assert (await load(side, store, 96)).verified


async def test_a_bucket_that_hangs_holds_up_only_its_own_transfers(bucket, tmp_path):
    store, disk, freed = bucket.store(), DiskStore(tmp_path, SPEC), threading.Event()
    async with open_side(timeout_s=1) as side, open_side() as other:
        for each in store, disk:
            await save(other, each, 96)
        bucket.proxy.fault = lambda *_: freed.wait(30) and None
        try:
            stuck = side.receive("stuck", side.extents(prompt(96), first=20), store)
            assert (await agreed(side.receive("disk", side.extents(prompt(96)), disk))).verified
            assert (await agreed(stuck)).reason == "timeout"
        finally:
            freed.set()


def flipped(offset):
    def flip(data):
        data[offset] ^= 1
        return data

    return flip


@pytest.mark.parametrize(
    "edit",
    [flipped(-5), flipped(-16 * SPEC.bytes_per_token - 8), lambda data: data[:-1], lambda data: data[:3], None],
    ids=["row", "digest", "short", "stub", "missing"],
)
async def test_a_damaged_object_is_a_miss_and_the_next_save_replaces_it(bucket, edit):
    store = bucket.store()
    async with open_side() as writer, open_side(tp=2) as reader:
        for length in 48, 96, 144:
            await save(writer, store, length)
        bucket.change(bucket.segment(96), edit) if edit else bucket.client.delete(bucket.segment(96))
        verdict = await load(reader, store, 144)
        assert verdict.reason == "miss"
        assert 48 <= verdict.verified_tokens < 96
        assert match(store, 144) == 48
        await save(writer, store, 144)
        assert (await load(reader, store, 144)).verified


@pytest.mark.parametrize("offset", [0, 9, 15, 16 + 6 * 16 + 30])
async def test_a_damaged_header_is_a_miss_for_a_process_that_needs_it(bucket, offset):
    async with open_side() as side:
        await save(side, bucket.store(), 96)
        bucket.change(bucket.segment(96), flipped(offset))
        store = bucket.store()
        assert (await load(side, store, 96)).verified_tokens == 0
        await save(side, store, 96)
        assert side.engines[0].stats()["files_damaged"] == 1
        assert (await load(side, bucket.store(), 96)).verified


async def test_an_object_that_goes_during_a_load_is_a_miss(bucket):
    store = bucket.store()
    async with open_side() as side:
        for length in 48, 96:
            await save(side, store, length)
        assert match(store, 96) == 96
        name = bucket.segment(96)
        bucket.proxy.fault = lambda method, path: bucket.client.delete(name) if method == "GET" else None
        verdict = await load(side, store, 96)
        assert (verdict.reason, verdict.verified_tokens) == ("miss", 48)


async def test_another_prompts_object_under_this_name_is_never_admitted_even_if_it_cannot_be_deleted(bucket):
    store = bucket.store()
    async with open_side() as side:
        await save(side, store, 96)
        name = bucket.segment(96)
        await save(side, store, 96, seed=1)
        [other] = bucket.sizes().keys() - {name}
        bucket.change(name, lambda _: bucket.client.get(other).bytes())
        bucket.proxy.fault = lambda method, _: None if method in ("GET", "LIST") else 403
        verdict = await load(side, store, 96)
        assert (verdict.reason, verdict.verified_tokens, len(bucket.sizes())) == ("miss", 0, 2)


async def test_prune_removes_the_oldest_and_nothing_that_is_not_the_stores(bucket):
    store = bucket.store()
    async with open_side() as side:
        await save(side, store, 96)
        [size] = bucket.sizes().values()
        await asyncio.sleep(1)  # S3 dates an object to the second
        await save(side, store, 96, seed=1)
        for name in "notes.txt", f"kvferry-v1/{key(SPEC, prompt(16, seed=1))}/notes.txt":
            bucket.client.put(name, b"mine")
        assert (store.prune(2 * size), store.prune(2 * size - 1)) == (0, size)
        assert (match(store, 96), match(store, 96, seed=1)) == (0, 96)
        assert (store.prune(0), list(bucket.sizes().values())) == (size, [4, 4])


async def test_new_weights_and_other_salts_see_nothing():
    spec, old = SPEC.with_model("tiny@2"), in_memory(SPEC)
    new = old.with_spec(spec)
    assert new == old.with_spec(spec) != old
    async with open_side() as before, open_side(spec) as after:
        await save(before, old, 64)
        assert (await load(before, old, 64, salt=b"tenant")).verified_tokens == 0
        assert (await load(after, new, 64)).verified_tokens == 0
        assert (await load(after, old, 64)).reason == "incompatible"
        await save(after, new, 48)
        assert (match(new.with_spec(SPEC), 64), match(new, 64)) == (64, 48)


async def test_a_server_that_is_down_is_an_io_error_that_shows_no_secret(caplog):
    options = s3_options(free_port()) | {"secret_access_key": "hunter2", "retry_config": {"max_retries": 0}}
    store = ObjectStore("s3://bucket/kv", SPEC, **options)
    async with open_side() as side:
        verdicts = await save(side, store, 32), await load(side, store, 32)
    assert ([verdict.reason for verdict in verdicts], match(store, 32)) == (["io_error"] * 2, 0)
    assert "hunter2" not in f"{verdicts} {store} {caplog.text}"


async def write_sample(folder):
    async with open_side(SAMPLE_SPEC, tp=2) as side:
        for length in 21, 37:
            await save(side, ObjectStore(f"file://{folder}", SAMPLE_SPEC), length)


async def test_the_stored_sample_of_version_1_loads_and_is_what_a_save_writes(tmp_path):
    def contents(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    store = ObjectStore(f"file://{shutil.copytree(SAMPLE, tmp_path / 'old')}", SAMPLE_SPEC)
    async with open_side(SAMPLE_SPEC) as side:
        assert [(await load(side, store, length)).verified_tokens for length in (20, 30, 40)] == [0, 21, 37]
    (tmp_path / "new").mkdir()
    await write_sample(tmp_path / "new")
    assert contents(tmp_path / "new") == contents(SAMPLE)


async def test_a_segment_is_as_the_docs_describe(tmp_path):
    spec = CacheSpec.attention("one@1", layers=1, kv_heads=2, head_dim=8, dtype=torch.float16)
    async with open_side(spec) as side:
        await save(side, ObjectStore(f"file://{tmp_path}", spec), 32)
    first, last = (key(spec, prompt(length)) for length in (16, 32))
    [path] = (tmp_path / "kvferry-v1" / first).iterdir()
    data = path.read_bytes()
    magic, size, keys = struct.unpack_from("<8sQ32s", data)
    text = data[48 : 48 + size]
    assert (magic, keys.hex()) == (b"kvferry1", first[:32] + last[:32])
    assert path.name == f"{hashlib.sha256(text).hexdigest()[:16]}-16-32-{last[:32]}"
    tensors = [[n, 0, 2, name, "F16", 8] for n, name in enumerate(["0.k", "0.v"])]
    assert json.loads(text) == ["one@1", spec.fingerprint, 16, tensors]
    rows = b"".join(Truth(spec, 32).rows(buffer, 32)[16:].numpy().tobytes() for buffer in spec.buffers)
    assert (len(data), data[-len(rows) :]) == (-(-(48 + size) // 64) * 64 + 2 * (64 + len(rows)), rows)


def test_mistakes_raise():
    with pytest.raises(TypeError, match="needs a CacheSpec"):
        in_memory("llama")
    with pytest.raises(TypeError, match="needs a URL"):
        ObjectStore(Path("kv"), SPEC)
    for url, options in ("kv", {}), ("ftp://127.0.0.1/kv", {}), ("s3://bucket/kv", s3_options(1) | {"colour": "red"}):
        with pytest.raises(ValueError, match="obstore refuses"):
            ObjectStore(url, SPEC, **options)
