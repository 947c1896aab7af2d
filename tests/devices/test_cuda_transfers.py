"""Whole transfers with pools on a real GPU."""

import asyncio

import pytest
import torch
from oracle import Truth, bits, photograph, same, scramble
from support import (
    BLOCK_BYTES,
    RECURRENT,
    SPEC,
    WINDOWED,
    agreed,
    ferry,
    make_extent,
    make_pool,
    open_side,
    prompt,
)

from kvferry.engine import BlockingEngine, CacheSpec
from kvferry.transport.faults import FaultPlan

pytestmark = pytest.mark.gpu

CUDA = {"device": "cuda"}
TOKENS, TRUTH = prompt(100), Truth(SPEC, 100)
LONG_CYCLES = 1 << 30  # about half a second


def clean(verdict):
    return verdict.verified and not verdict.repairs


def queue_slowly(pool, write):
    """Queue the effect of `write` behind a long kernel on the current stream, and return at once."""
    before = {name: view.clone() for name, view in pool.views.items()}
    write()
    after = {name: view.clone() for name, view in pool.views.items()}
    for name, view in pool.views.items():
        bits(view).copy_(bits(before[name]))
    torch.cuda.current_stream().synchronize()
    torch.cuda._sleep(LONG_CYCLES)  # noqa: SLF001
    for name, view in pool.views.items():
        bits(view).copy_(bits(after[name]))
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("readback", [True, False])
@pytest.mark.parametrize(("source", "target"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
async def test_the_lacking_rows_are_written_and_nothing_else(transport, source, target, readback):
    options = {"transport": transport, "chunk_bytes": BLOCK_BYTES, "readback": readback}
    async with (
        open_side(pool={"device": source}, **options) as prefill,
        open_side(pool={"device": target, "block_tokens": 8, "layout": "HND"}, **options) as decode,
    ):
        [extent], [pool] = decode.extents(TOKENS, valid_tokens=35), decode.pools
        expected = TRUTH.received(photograph(pool), pool, extent, valid=35)
        prefill.send("a", prefill.extents(TOKENS, TRUTH))
        assert clean(await agreed(decode.receive("a", [extent], prefill.address)))
        assert same(photograph(pool), expected)
        stats = decode.engines[0].stats()
        assert (stats["transport"], stats["kernels"]) == (transport, "triton" if target == "cuda" else "cpu")


@pytest.mark.parametrize("spec", [SPEC, WINDOWED, RECURRENT], ids=["attention", "windowed", "recurrent"])
async def test_resharding(gpu_transport, spec):
    async with (
        open_side(spec, 2, pool=CUDA, transport=gpu_transport) as prefill,
        open_side(spec, 3, pool=CUDA, transport=gpu_transport) as decode,
    ):
        assert clean(await ferry(prefill, decode))


async def test_a_request_larger_than_staging(gpu_transport):
    spec = CacheSpec.attention(model="wide@1", layers=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16)
    options = {"pool": CUDA | {"num_blocks": 64}, "transport": gpu_transport, "timeout_s": 60}
    async with open_side(spec, **options) as prefill, open_side(spec, **options) as decode:
        assert clean(await ferry(prefill, decode, length=1000))


@pytest.mark.parametrize("kind", ["skip", "truncate", "misroute", "flip_bit", "stale"])
async def test_a_fault_is_repaired(gpu_transport, kind):
    options = {"pool": CUDA, "transport": gpu_transport, "chunk_bytes": BLOCK_BYTES}
    plan = FaultPlan({kind: 0.5}, seed=0, limit=1)
    async with open_side(**options) as prefill, open_side(faults=plan, **options) as decode:
        verdict = await ferry(prefill, decode)
        assert (verdict.verified, verdict.repairs) == (True, 1)


@pytest.mark.parametrize("own_stream", [False, True])
async def test_a_send_follows_the_callers_stream(transport, own_stream):
    async with open_side(pool=CUDA, transport=transport) as prefill, open_side(transport=transport) as decode:
        [source], [pool], extents = prefill.extents(TOKENS), prefill.pools, decode.extents(TOKENS)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
            queue_slowly(pool, lambda: TRUTH.write(pool, source))
            prefill.send("a", [source])
        assert clean(await agreed(decode.receive("a", extents, prefill.address)))
        assert decode.holds(TRUTH, extents)


async def test_a_receive_follows_the_callers_stream(transport):
    async with open_side(transport=transport) as prefill, open_side(pool=CUDA, transport=transport) as decode:
        extents, [pool] = decode.extents(TOKENS), decode.pools
        prefill.send("a", prefill.extents(TOKENS, TRUTH))
        queue_slowly(pool, lambda: scramble(pool, 1))
        assert clean(await agreed(decode.receive("a", extents, prefill.address)))
        torch.cuda.synchronize()
        assert decode.holds(TRUTH, extents)


def test_a_blocking_engine_follows_the_stream_of_the_calling_thread():
    pools = make_pool(**CUDA), make_pool(**CUDA)
    source, extent = (make_extent(pool, TOKENS) for pool in pools)
    with BlockingEngine(pools[0]) as prefill, BlockingEngine(pools[1]) as decode:
        TRUTH.write(pools[0], source, end=48)
        send, receive = prefill.send("a", source, ready=48), decode.receive("a", extent, source=prefill.address)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            queue_slowly(pools[0], lambda: TRUTH.write(pools[0], source, start=48))
            send.advance(100)
        assert clean(receive.result())
    assert TRUTH.holds(pools[1], extent)


async def test_a_transfer_neither_allocates_nor_compiles_nor_waits_for_later_kernels(gpu_transport, monkeypatch):
    import triton

    compiled, options = [], {"pool": CUDA, "transport": gpu_transport}
    async with open_side(**options) as prefill, open_side(**options) as decode:
        sources, extents = prefill.extents(TOKENS, TRUTH), decode.extents(TOKENS)
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        assert clean(await agreed(prefill.send("a", sources) + decode.receive("a", extents, prefill.address)))
        assert (torch.cuda.memory_stats()["allocation.all.allocated"], compiled) == (allocations, [])

        handles = prefill.send("b", sources) + decode.receive("b", extents, prefill.address)
        torch.cuda._sleep(4 * LONG_CYCLES)  # noqa: SLF001
        assert all(map(clean, await asyncio.gather(*handles)))
        assert not torch.cuda.current_stream().query()
        assert decode.holds(TRUTH, extents)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
async def test_between_two_devices(gpu_transport):
    async with (
        open_side(pool={"device": "cuda:1"}, transport=gpu_transport) as one,
        open_side(pool={"device": "cuda:0"}, transport=gpu_transport) as other,
    ):
        assert clean(await ferry(one, other, "there"))
        assert clean(await ferry(other, one, "back", seed=5))
    assert torch.cuda.current_device() == 0
