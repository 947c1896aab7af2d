"""Between any two layouts, each wanted byte is written once and no other byte changes."""

import asyncio
import contextlib
import dataclasses
import math
import random
import tempfile

import pytest
import torch
import uvloop
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracle import Truth, bits, heads_of, photograph, row_count, rows_to_resume, same, scramble
from support import SPEC, Side, agreed, ferry, open_side, prompt, shards

from kvferry.engine import Buffer, CacheSpec, Engine, Group, KVPool, RankGroup

KINDS = [("full", 1), ("window", 5), ("window", 32), ("compressed", 3), ("compressed", 4), ("opaque", 8), ("state", 1)]
KINDS += [("chunked", 6), ("chunked", 32)]
DTYPES = [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32]
BLOCKS = 48


@st.composite
def specs(draw):
    groups = [
        Group(f"g{n}", *kind) for n, kind in enumerate(draw(st.lists(st.sampled_from(KINDS), min_size=1, max_size=3)))
    ]
    shape = st.tuples(st.integers(1, 6), st.sampled_from([1, 3, 8, 33, 64]), st.sampled_from(DTYPES))
    count = draw(st.integers(max(2, len(groups)), 5))
    buffers = [Buffer(f"b{n}", n % 2, groups[n % len(groups)].name, *draw(shape)) for n in range(count)]
    return CacheSpec("random@1", buffers, groups)


@st.composite
def setups(draw):
    return {
        "tp": draw(st.integers(1, 4)),
        "stages": draw(st.sampled_from([None, None, [[1], [0]]])),
        "memory": draw(st.sampled_from(["NHD", "HND", "permuted", "coalesced"])),
        "regrouped": draw(st.booleans()),
        "seed": draw(st.integers(0, 1 << 20)),
    }


def regroup(spec, rng):
    """The same cache with a group for each buffer, and some buffers whole on every rank."""
    groups = [dataclasses.replace(spec.group(buffer.group), name=buffer.name) for buffer in spec.buffers]
    buffers = [dataclasses.replace(b, group=b.name, replicated=rng.random() < 0.3) for b in spec.buffers]
    return CacheSpec(spec.model, buffers, groups)


def noise(size, rng):
    return torch.frombuffer(bytearray(rng.randbytes(size)), dtype=torch.uint8)


def build_pool(spec, shard, memory, rng):
    """A pool, and all the memory behind it."""
    rows = {g.name: 1 if g.kind in ("state", "opaque") else rng.choice([1, 4, 7, 16]) for g in spec.groups}
    if memory in ("NHD", "HND"):
        tokens = {g.name: rows[g.name] * g.row_tokens for g in spec.groups}
        return scramble(KVPool.allocate(spec, BLOCKS, tokens, shard=shard, layout=memory), rng.getrandbits(32)), []
    shapes = {b: (BLOCKS, rows[b.group], len(heads_of(b, shard)), b.width) for b in spec.buffers if heads_of(b, shard)}
    views, storages = {}, []
    if memory == "coalesced":  # every role in one slot, with gaps that no view covers
        sizes = [math.prod(shape[1:]) * b.dtype.itemsize for b, shape in shapes.items()]
        starts = [4]
        for size in sizes:
            starts.append(starts[-1] + size + -size % 4 + rng.choice([0, 4, 12]))
        storages.append(noise(BLOCKS * starts[-1], rng).view(BLOCKS, -1))
        for (buffer, shape), start, size in zip(shapes.items(), starts, sizes, strict=False):
            views[buffer.name] = storages[0][:, start : start + size].view(buffer.dtype).unflatten(1, shape[1:])
    else:  # the axes in any order, each padded
        for buffer, shape in shapes.items():
            order = rng.sample(range(4), 4)
            padded = [shape[axis] + rng.choice([0, 1]) for axis in order]
            storages.append(noise(math.prod(padded) * buffer.dtype.itemsize, rng))
            whole = storages[-1].view(buffer.dtype).view(padded).permute([order.index(axis) for axis in range(4)])
            views[buffer.name] = whole[tuple(slice(size) for size in shape)]
    return KVPool.wrap(spec, views, shard=shard, num_blocks=BLOCKS), storages


@contextlib.asynccontextmanager
async def open_setup(spec, setup, **options):
    rng = random.Random(setup["seed"])
    spec = regroup(spec, rng) if setup["regrouped"] else spec
    parts = shards(spec, setup["tp"], setup["stages"])
    async with contextlib.AsyncExitStack() as stack:
        leader = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/leader"
        pools, storages = zip(*(build_pool(spec, shard, setup["memory"], rng) for shard in parts), strict=True)
        engines = [Engine(pool, group=RankGroup(n, len(parts), leader), **options) for n, pool in enumerate(pools)]
        yield Side([await stack.enter_async_context(engine) for engine in engines]), spec, storages


def wanted_bytes(pool, length, valid):
    total = 0
    for buffer in pool.spec.buffers:
        group = pool.spec.group(buffer.group)
        have = (
            valid // group.tokens if group.kind == "opaque" else 0 if group.kind == "state" else row_count(group, valid)
        )
        rows = [row for row in rows_to_resume(group, length) if row >= have and valid < length]
        total += len(rows) * len(heads_of(buffer, pool.shard)) * buffer.width * buffer.dtype.itemsize
    return total


async def check(spec, sending, receiving, length, valid, **options):
    tokens, valid = prompt(length), min(valid, length)
    async with (
        open_setup(spec, sending, timeout_s=120, **options) as (prefill, prefill_spec, _),
        open_setup(spec, receiving, timeout_s=120, **options) as (decode, decode_spec, storages),
    ):
        sources, extents = (
            prefill.extents(tokens, Truth(prefill_spec, length)),
            decode.extents(tokens, valid_tokens=valid),
        )
        untouched, before = ([photograph(pool) for pool in side.pools] for side in (prefill, decode))
        raw = [[storage.clone() for storage in each] for each in storages]
        sends = prefill.send("a", sources)
        verdict = await agreed(decode.receive("a", extents, prefill.address))
        await asyncio.gather(*sends)
        assert (verdict.verified, verdict.verified_tokens, verdict.repairs) == (True, length, 0), verdict
        assert all(same(photograph(pool), photo) for pool, photo in zip(prefill.pools, untouched, strict=True))
        for rank, engine in enumerate(decode.engines):
            pool, truth = engine.pool, Truth(decode_spec, length)
            assert same(photograph(pool), truth.received(before[rank], pool, extents[rank], valid))
            assert engine.stats()["bytes_received"] == wanted_bytes(pool, length, valid)
            for name, view in pool.views.items():  # with the views put back, so must the padding be
                bits(view).copy_(before[rank][name])
            assert all(map(torch.equal, storages[rank], raw[rank]))


def cases(count):
    return settings(
        max_examples=count, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
    )


@cases(100)
@given(
    specs(),
    setups(),
    setups(),
    st.integers(1, 48),
    st.sampled_from([0, 0, 8, 13, 48]),
    st.sampled_from([200, 1 << 20]),
    st.booleans(),
)
def test_on_the_cpu_kernels(spec, sending, receiving, length, valid, chunk_bytes, readback):
    uvloop.run(check(spec, sending, receiving, length, valid, chunk_bytes=chunk_bytes, readback=readback))


@pytest.mark.interpreter
@cases(6)
@given(specs(), setups(), setups(), st.integers(1, 20), st.sampled_from([0, 5]), st.booleans())
def test_on_the_triton_kernels(spec, sending, receiving, length, valid, readback):
    uvloop.run(check(spec, sending, receiving, length, valid, kernels="triton", readback=readback))


async def test_state_larger_than_a_chunk_is_cut_by_heads():
    spec = CacheSpec("state@1", [Buffer("0.state", 0, "state", 40, 65536, torch.float32)], [Group("state", "state")])
    async with (
        open_side(spec, pool={"num_blocks": 1, "wrapped": True}) as a,
        open_side(spec, pool={"num_blocks": 1}) as b,
    ):
        assert (await ferry(a, b)).verified


@pytest.mark.parametrize(
    ("change", "field", "values"),
    [
        ({"model": "tiny@2"}, "model", ("tiny@1", "tiny@2")),
        ({"dtype": torch.float16}, "dtype", ("bfloat16", "float16")),
        ({"layers": 5}, "layers", (2, 5)),
        ({"encoding": "fp8 scale 0.5"}, "encoding", ("", "fp8 scale 0.5")),
    ],
)
async def test_sides_that_differ_are_both_told_the_field_and_the_values(change, field, values):
    same_as_spec = {"model": SPEC.model, "layers": 2, "kv_heads": 4, "head_dim": 16, "dtype": torch.bfloat16}
    async with open_side(CacheSpec.attention(**same_as_spec | change), tp=2) as prefill, open_side(tp=2) as decode:
        for id in "first", "second":
            sends = prefill.send(id, prefill.extents(prompt(40)))
            for handles in decode.receive(id, decode.extents(prompt(40)), prefill.address), sends:
                verdict = await agreed(handles)
                assert (verdict.reason, verdict.verified_tokens) == ("incompatible", 0)
                assert field in verdict.evidence[0].what
                assert (verdict.evidence[0].expected, verdict.evidence[0].seen) == values
