"""No call of the prefix cache does more work than its job."""

import gc
import random
import weakref

import pytest
import torch
from support import SPEC, spec_with
from work_meter import growth, metered

from kvferry.engine import BlockingEngine, CacheSpec, Engine, Extent, Group, KVPool, PrefixCache

GROUPS = {
    "full": Group("full"),
    "window": Group("window", "window", 64),
    "compressed": Group("compressed", "compressed", 4),
    "opaque": Group("opaque", "opaque", 16),
    "state": Group("state", "state"),
}
KINDS = [*GROUPS, " ".join(GROUPS)]


def cache_of(kinds, blocks):
    return PrefixCache(KVPool.allocate(spec_with(*(GROUPS[kind] for kind in kinds.split())), blocks))


def computed(cache, tokens):
    extent = cache.reserve(tokens, salt=b"")
    cache.commit_computed(extent, start=extent.valid_tokens, end=len(tokens))
    return extent


@pytest.mark.parametrize("kinds", KINDS)
def test_decoding_costs_the_same_after_any_context(kinds):
    def work(context):
        cache = cache_of(kinds, context // 16 + 8)
        extent = computed(cache, range(context))
        for start in range(context, context + 16):  # lets every list make room
            cache.extend(extent, [7])
            cache.commit_computed(extent, start=start, end=start + 1)
        with metered() as spent:
            for start in range(context + 16, context + 32):
                cache.extend(extent, [7])
                cache.commit_computed(extent, start=start, end=start + 1)
        assert cache.match(extent.tokens, salt=b"") == context + 32
        return spent

    assert growth(work(1024), work(64_000)) < 1.5


@pytest.mark.parametrize("call", ["match", "reserve"])
async def test_a_lookup_that_finds_no_window_is_linear(call):
    spec = spec_with(GROUPS["full"], Group("window", "window", 4))

    async def work(length):
        cache, tables = PrefixCache(KVPool.allocate(spec, 2 * length, 1)), {g.name: range(length) for g in spec.groups}
        async with Engine(KVPool.allocate(spec, length, 1)) as prefill, Engine(cache.pool) as decode:
            prefill.send("a", Extent(range(length), tables, salt=b""))
            with cache.reserve(range(length), salt=b"") as extent:
                cache.commit(extent, await decode.receive("a", extent, source=prefill.address))
        assert cache.match(range(length), salt=b"") == length
        other = [*range(length - 8), *[7] * 8]
        with metered() as spent:
            found = getattr(cache, call)(other, salt=b"")
        assert getattr(found, "valid_tokens", found) == 0
        return spent

    assert growth(await work(200), await work(2000)) < 15


@pytest.mark.parametrize("kinds", ["full", "full window", "full state"])
def test_a_miss_stops_at_the_first_block_that_is_not_cached(kinds):
    def calls(length):
        cache = cache_of(kinds, 4)
        with metered() as spent:
            assert cache.match(range(length), salt=b"") == 0
        return spent.calls

    assert calls(32_000) < 1.5 * calls(3200)


def test_a_release_does_not_copy_or_hash_the_tokens():
    extent = computed(PrefixCache(KVPool.allocate(SPEC, 8, 4096)), range(32_768))
    with metered() as spent:
        extent.release()
    assert spent.allocated_bytes < 32_768


async def test_released_extents_whose_transfers_go_on_cost_other_calls_nothing():
    async def work(pending):
        cache = cache_of("full", pending + 2)
        async with Engine(cache.pool) as engine:
            for n in range(pending):
                with computed(cache, [n] * 16) as extent:
                    handle = engine.send(str(n), extent)
            handle.cancel()
            await handle
            with metered() as spent:
                assert cache.free_blocks == 3
                with cache.reserve([-1] * 16, salt=b"") as extent:
                    cache.extend(extent, [7])
        assert cache.free_blocks == pending + 2
        return spent

    assert growth(await work(10), await work(1000)) < 1.5


def test_wrapping_interleaved_layers_is_linear():
    def work(layers):
        spec = CacheSpec.attention("m", layers=layers, kv_heads=1, head_dim=4, dtype=torch.float16)
        memory = torch.zeros(2, 2 * layers, 16, 1, 4, dtype=torch.float16)
        views = {buffer.name: memory[:, n] for n, buffer in enumerate(spec.buffers)}
        with metered() as spent:
            KVPool.wrap(spec, views)
        return spent

    assert growth(work(16), work(160)) < 15


def test_blocks_come_back_in_order_of_release_however_the_transfers_end():
    def blocks(seed):
        cache, handles = cache_of("full", 24), []
        with BlockingEngine(cache.pool) as engine:
            for n in range(12):
                with computed(cache, [n] * 20) as extent:
                    handles += [engine.send(f"{n}{copy}", extent) for copy in "ab"]
            assert cache.free_blocks == 0
            for handle in random.Random(seed).sample(handles, len(handles)):
                handle.cancel()
                handle.result()
        return cache.reserve(range(24 * 16), salt=b"").blocks

    assert blocks(0) == blocks(1) == blocks(2)


def test_a_dropped_cache_frees_its_pool_without_the_garbage_collector():
    cache = cache_of("full", 4)
    computed(cache, range(32)).release()
    pool = weakref.ref(cache.pool)
    gc.disable()
    try:
        del cache
        assert pool() is None
    finally:
        gc.enable()
