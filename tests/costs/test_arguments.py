"""Every public number, token list and `meta`: what people pass works, and the rest is refused and changes nothing."""

import contextlib
import itertools
import math
import random
import threading

import numpy as np
import pytest
import torch
from support import RECURRENT, SPEC, WINDOWED, free_port, make_pool

from kvferry.engine import (
    BlockingEngine,
    Buffer,
    CacheSpec,
    DiskStore,
    Engine,
    Extent,
    Group,
    KVPool,
    PoolExhausted,
    PrefixCache,
    RankGroup,
    Shard,
    Timeline,
)
from kvferry.transport.faults import FaultPlan

INTEGERS = np.int64, np.int16, np.uint8, np.array, torch.tensor, lambda n: torch.tensor(n, dtype=torch.int32)
FLOATS = np.float32, np.float64, np.array, torch.tensor
LISTS = tuple, iter, np.array, torch.tensor, lambda ns: [*np.array(ns)], lambda ns: [*torch.tensor(ns)]

NOT_NUMBERS = [
    True,
    np.True_,
    torch.tensor(True),
    math.nan,
    torch.tensor(math.nan),
    "1",
    b"1",
    [1],
    1j,
    np.ones(2, int),
]
NOT_LIMITS = [*NOT_NUMBERS, 1.0, 1.5, np.float32(1), torch.tensor(1.0), math.inf, -(2**64), -(10**5000)]
NOT_COUNTS = [*NOT_LIMITS, 2**64, 10**5000]
NOT_SECONDS = [*NOT_NUMBERS, 0, -1, -math.inf, 10**400]


def not_lists():
    yield from (None, 5, "12", b"12", bytearray(8), np.array(5), torch.tensor(5), range(10**12), range(10**30))
    yield from ([1, 2.0], [1, True], [np.True_], [torch.tensor(True)], [1, None], [[1]], [2**63], iter([1, "2"]))
    yield from (np.ones(2), np.ones(2, bool), torch.ones(2, dtype=torch.bool), torch.ones(1, 2, dtype=torch.int64))
    yield from (np.broadcast_to(1, 10**12), torch.tensor(1).expand(1, 10**12))


def not_metas():
    loop, fork, inside, doubled, boxed = [], [], {}, [0], np.empty((), object)
    loop.append(loop)
    fork += [fork] * 1000
    inside["self"] = inside
    boxed[()] = boxed
    for _ in range(4):
        doubled = [doubled] * 2000
    yield from (loop, fork, inside, doubled, boxed, ["x" * 10**6] * 10**5, {"x" * 10**7: 0}, {(1, 2): 3}, {1}, "\ud800")
    yield from (2**64, range(10**12), itertools.count(), np.broadcast_to(1, 10**12), np.empty((10**12, 0)))
    yield torch.tensor(1).expand(10**12)


def refused(call, name, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=name) as caught:
            call(value)
        assert len(str(caught.value)) < 300


def attention(**given):
    return CacheSpec.attention("m", **{"layers": 1, "kv_heads": 1, "head_dim": 1} | given, dtype=torch.float16)


def buffer(**given):
    return Buffer(**{"name": "k", "layer": 0, "group": "g", "heads": 1, "width": 1} | given, dtype=torch.float16)


BYTE = CacheSpec("m", [Buffer("k", 0, "g", 1, 1, torch.uint8)], [Group("g")])
ALONE, VIEWS = RankGroup(0, 1, "tcp://127.0.0.1:0"), dict(KVPool.allocate(WINDOWED, 2, shard=Shard(layers=[0])).views)


def stage(**given):
    return KVPool.wrap(WINDOWED, VIEWS, shard=Shard(layers=[0]), **given)


# The argument's name, what it refuses, and a call that gives back a 2 for a 2.
COUNTS = [
    ("layers", [*NOT_COUNTS, 10**12], lambda n: attention(layers=n).layers),
    ("kv_heads", NOT_COUNTS, lambda n: attention(kv_heads=n).buffers[0].heads),
    ("head_dim", NOT_COUNTS, lambda n: attention(head_dim=n).buffers[0].width),
    ("layer", NOT_COUNTS, lambda n: buffer(layer=n).layer),
    ("heads", NOT_COUNTS, lambda n: buffer(heads=n).heads),
    ("width", NOT_COUNTS, lambda n: buffer(width=n).width),
    ("tokens", NOT_COUNTS, lambda n: Group("g", "window", n).tokens),
    ("tp_rank", NOT_COUNTS, lambda n: Shard(n, 4).tp_rank),
    ("tp_size", NOT_COUNTS, lambda n: Shard(0, n).tp_size),
    ("layers", NOT_COUNTS, lambda n: Shard(layers=[n]).layers[0]),
    ("rank", NOT_COUNTS, lambda n: RankGroup(n, 4, "tcp://127.0.0.1:1").rank),
    ("size", NOT_COUNTS, lambda n: RankGroup(0, n, "tcp://127.0.0.1:1").size),
    ("value", NOT_COUNTS, ALONE.minimum),
    ("num_blocks", NOT_LIMITS, lambda n: KVPool.allocate(SPEC, n).num_blocks),
    ("num_blocks", NOT_LIMITS, lambda n: KVPool.allocate(SPEC, {"full": n}).num_blocks),
    ("num_blocks", NOT_LIMITS, lambda n: stage(num_blocks=n).num_blocks["window"]),
    ("block_tokens", NOT_LIMITS, lambda n: KVPool.allocate(SPEC, 1, n).block_tokens),
    ("block_tokens", NOT_LIMITS, lambda n: stage(block_tokens=n).block_tokens["window"]),
    ("max_tokens", NOT_LIMITS, lambda n: KVPool.allocate(SPEC, block_tokens=1, max_tokens=n).num_blocks),
    ("max_bytes", NOT_LIMITS, lambda n: KVPool.allocate(BYTE, block_tokens=1, max_bytes=n).num_blocks),
    ("agree", NOT_LIMITS, lambda n: KVPool.allocate(SPEC, 9, 1, agree=lambda _: n).num_blocks),
    ("valid_tokens", NOT_COUNTS, lambda n: Extent(range(4), [0], salt=b"", valid_tokens=n).valid_tokens),
    ("limit", [*NOT_NUMBERS, 1.5, 10**400], lambda n: FaultPlan({}, limit=n).limit),
]


@pytest.mark.parametrize(("name", "bad", "call"), COUNTS, ids=[row[0] for row in COUNTS])
def test_a_count_becomes_a_plain_int_or_is_refused(name, bad, call):
    for form in INTEGERS:
        assert repr(call(form(2))) == "2"
    refused(call, name, bad)


@pytest.mark.parametrize(
    ("name", "bad", "call"),
    [
        ("timeout_s", NOT_SECONDS, lambda x: Engine(make_pool(), timeout_s=x)),
        ("lease_s", NOT_SECONDS, lambda x: Engine(make_pool(), lease_s=x)),
        ("timeout_s", NOT_SECONDS, lambda x: ALONE.minimum(1, timeout_s=x)),
        ("free_memory_fraction", [*NOT_SECONDS, 2], lambda x: KVPool.allocate(SPEC, 1, free_memory_fraction=x)),
        ("delay_s", [*NOT_NUMBERS, -1, 10**400], lambda x: FaultPlan({}, delay_s=x)),
        ("chance of 'skip'", [*NOT_NUMBERS, -1, 2, 10**400], lambda x: FaultPlan({"skip": x})),
    ],
)
def test_a_real_number_is_taken_or_refused(name, bad, call):
    for form in FLOATS:
        call(form(0.5))
    refused(call, name, bad)


def test_other_counts_are_refused_by_name():
    pool = make_pool()
    for name, bad in ("max_repairs", NOT_LIMITS), ("chunk_bytes", [*NOT_COUNTS, 2**62]), ("data_port", NOT_COUNTS):
        refused(lambda n, name=name: Engine(pool, **{name: n}), name, [*bad, -1])
    refused(Timeline, "capacity", NOT_LIMITS)
    refused(lambda n: Shard(cp_size=n), "cp_size", NOT_COUNTS)
    refused(lambda layers: Shard(layers=layers), "layers", [range(10**12), itertools.count()])
    refused(lambda buffers: CacheSpec("m", buffers, [Group("g")]), "buffers", [itertools.repeat(buffer())])


def test_a_limit_may_be_of_any_size():
    assert KVPool.allocate(SPEC, 3, max_tokens=10**400, max_bytes=10**400).num_blocks == 3
    assert KVPool.allocate(SPEC, 10**400, max_tokens=48).num_blocks == 3
    with pytest.raises(MemoryError, match="the pool needs"):
        KVPool.allocate(RECURRENT, {"full": 1, "state": 10**400})
    assert FaultPlan({"skip": 1}, np.int64(1), limit=math.inf).draw() == "skip"


def test_a_store_checks_its_cap_and_tokens(tmp_path):
    refused(lambda n: DiskStore(tmp_path / "new", SPEC, max_bytes=n), "max_bytes", NOT_LIMITS)
    assert not (tmp_path / "new").exists()
    for form in np.int64, torch.tensor:
        assert repr(DiskStore(tmp_path, SPEC, max_bytes=form(10**6)).stats()["max_bytes"]) == "1000000"
    store = DiskStore(tmp_path, SPEC, max_bytes=10**30)
    refused(lambda tokens: store.match(tokens, salt=b""), "tokens", not_lists())


def test_an_extent_takes_any_flat_sequence_of_integers():
    for form in LISTS:
        extent = Extent(form([5, 6]), {"full": form([3])}, salt=b"")
        assert repr((extent.tokens, extent.blocks)) == "([5, 6], {'full': [3]})"
    refused(lambda tokens: Extent(tokens, [0], salt=b""), "tokens", not_lists())
    refused(lambda blocks: Extent([0], blocks, salt=b""), "blocks", not_lists())
    refused(lambda tokens: Extent(tokens, [0], salt=b""), "tokens may have at most 16,777,216", [itertools.repeat(1)])


@pytest.mark.parametrize("spec", [SPEC, WINDOWED, RECURRENT])
def test_a_cache_that_is_given_mistakes_stays_in_step_with_one_that_is_not(spec):
    rng, caches, extents, hits = random.Random(0), [PrefixCache(make_pool(spec, 24, 4)) for _ in range(2)], [], 0
    plain, other = caches
    mistakes = [
        ("tokens", not_lists, lambda extent, bad: other.match(bad, salt=b"")),
        ("tokens", not_lists, lambda extent, bad: other.reserve(bad, salt=b"")),
        ("tokens", not_lists, lambda extent, bad: other.extend(extent, bad)),
        ("salt", lambda: [None, "", 0], lambda extent, bad: other.reserve([1], salt=bad)),
        (
            "start",
            NOT_COUNTS.copy,
            lambda extent, bad: other.commit_computed(extent, start=bad, end=len(extent.tokens)),
        ),
        ("end", NOT_COUNTS.copy, lambda extent, bad: other.commit_computed(extent, start=0, end=bad)),
        ("verdict", lambda: [None, True, "verified"], lambda extent, bad: other.commit(extent, bad)),
    ]
    for _ in range(150):
        tokens, as_list, as_int = [rng.randrange(3)] * rng.choice([8, 13, 20]), rng.choice(LISTS), rng.choice(INTEGERS)
        with contextlib.suppress(PoolExhausted):
            first = plain.reserve(tokens, salt=b"")
            extents.append((first, other.reserve(as_list(tokens), salt=b"")))
            hits += first.valid_tokens > 0
        first, second = extents[index := rng.randrange(len(extents))]
        name, values, call = rng.choice(mistakes)
        refused(lambda bad, call=call, second=second: call(second, bad), name, values())
        start, end = first.valid_tokens, len(first.tokens)
        plain.commit_computed(first, start=start, end=end)
        other.commit_computed(second, start=as_int(start), end=as_int(end))
        assert repr((second.tokens, second.blocks, second.valid_tokens)) == repr((first.tokens, first.blocks, end))
        if len(extents) > 2:
            for extent in extents.pop(index):
                extent.release()
        assert other.free_blocks == plain.free_blocks
    assert hits > 10


async def test_an_engine_that_is_given_mistakes_keeps_its_ids_and_blocks_free():
    cache = PrefixCache(make_pool())
    async with Engine(cache.pool) as prefill, Engine(make_pool()) as decode:
        with cache.reserve(range(32), salt=b"") as extent:
            cache.commit_computed(extent, start=np.int64(0), end=torch.tensor(32))
            refused(lambda n: prefill.send("a", extent, ready=n), "ready", NOT_COUNTS)
            refused(lambda meta: prefill.send("a", extent, meta=meta), "meta", not_metas())
            assert prefill.stats()["pending"] == 0
            sent = prefill.send("a", extent, ready=np.int32(0), meta="first")
        refused(lambda n: sent.advance(n, "lost"), "tokens", [*NOT_COUNTS, -1, 33])
        refused(lambda meta: sent.advance(32, meta), "meta", not_metas())
        sent.advance(torch.tensor(16), {np.int64(1): [np.float32(0.5), torch.tensor([[2]]), np.str_("x"), math.inf]})
        sent.advance(np.uint8(32))
        for field, bad in ("tokens", [0.5] * 32), ("blocks", [0.5, 1.5]), ("blocks", [True, False]), ("tokens", [0]):
            changed = Extent(range(32), [0, 1], salt=b"", valid_tokens=16)
            setattr(changed, field, bad)
            refused(lambda extent: decode.receive("a", extent, source=prefill.address), field, [changed])
        verdict = await decode.receive("a", Extent(range(32), [0, 1], salt=b""), source=prefill.address)
        assert (verdict.verified_tokens, verdict.meta) == (32, {1: [0.5, [[2]], "x", math.inf]})
        assert await sent
        refused(sent.advance, "tokens", NOT_COUNTS)
        assert cache.free_blocks == 64


def test_the_largest_and_deepest_metas_still_arrive():
    deep = np.array(7)
    for _ in range(32):
        deep = [deep]
    with BlockingEngine(make_pool()) as engine:
        for name, meta in ("deep", deep), ("wide", np.ones((1 << 20) - 5, np.uint8)):
            engine.send(name, Extent([1], [0], salt=b""), meta=meta)
            verdict = engine.receive(name, Extent([1], [1], salt=b""), source=engine.address).result()
            assert verdict.meta == (meta if name == "deep" else meta.tolist())


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("seconds", [math.inf, 2**64, 1e308, np.float32("inf"), torch.tensor(9.5), np.int64(9)])
async def test_a_group_works_with_any_timeout_that_it_takes(transport, seconds):
    options = {"timeout_s": seconds, "lease_s": seconds, "max_repairs": np.int8(2), "chunk_bytes": torch.tensor(4096)}
    options |= {"transport": transport, "data_port": np.uint16(0)}
    pools, extent = [make_pool(shard=Shard(n, np.int64(2))) for n in np.arange(2)], Extent(range(32), [0, 1], salt=b"")
    async with (
        Engine(make_pool(), **options) as sender,
        Engine(pools[0], group=RankGroup(np.int64(0), np.int64(2), "tcp://127.0.0.1:0"), **options) as first,
        Engine(pools[1], group=RankGroup(torch.tensor(1), 2, first.address), **options) as second,
    ):
        handles = [sender.send("a", extent), *(e.receive("a", extent, source=sender.address) for e in (first, second))]
        assert [(await handle).verified_tokens for handle in handles] == [32] * 3


def test_a_wait_may_be_endless_or_already_over():
    with BlockingEngine(make_pool()) as engine:
        for n, timeout in enumerate([math.inf, 1e300, np.float32(60), torch.tensor(60)]):
            handle = engine.send(str(n), Extent([1], [0], salt=b""))
            refused(handle.result, "timeout", [*NOT_NUMBERS, 10**400])
            for over in 0, -0.5, -math.inf:
                with pytest.raises(TimeoutError):
                    handle.result(over)
            (cancel := threading.Timer(0.02, handle.cancel)).start()
            assert handle.result(timeout).reason == "cancelled"
            cancel.join()


def test_ranks_agree_on_a_minimum_of_numpy_and_torch_integers():
    leader, results = f"tcp://127.0.0.1:{free_port()}", []
    follower = threading.Thread(target=lambda: results.append(RankGroup(1, 2, leader).minimum(np.int64(3))))
    follower.start()
    results.append(RankGroup(0, 2, leader).minimum(torch.tensor(5), timeout_s=math.inf))
    follower.join()
    assert repr(results) == "[3, 3]"


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (TypeError, lambda: Extent([1], [0], salt=b"", valid_tokens=0.5)),
        (TypeError, lambda: KVPool.allocate(SPEC, free_memory_fraction="1")),
        (TypeError, lambda: FaultPlan({"skip": "1"})),
        (ValueError, lambda: FaultPlan({}, delay_s=math.nan)),
        (ValueError, lambda: Extent([0.5], [0], salt=b"")),
        (ValueError, lambda: Engine(make_pool(), timeout_s="1")),
        (ValueError, lambda: KVPool.allocate(SPEC, 1.5)),
    ],
)
def test_each_refusal_has_the_type_that_programs_catch(error, call):
    with pytest.raises(error):
        call()


def test_a_blocking_engine_checks_and_passes_on_an_incarnation():
    source, target = Extent([1], [0], salt=b""), Extent([1], [1], salt=b"")
    with BlockingEngine(make_pool()) as sender, BlockingEngine(make_pool()) as receiver:

        def receive(id, incarnation):
            return receiver.receive(id, target, source=sender.address, incarnation=incarnation).result()

        sender.send("a", source)
        refused(lambda bad: receive("a", bad), "incarnation", [True, 7, "", "x" * 10**6])
        assert receive("a", sender.incarnation)
        assert receive("b", receiver.incarnation).reason == "peer_lost"
