"""Clean transfers, between every kind of pool and group."""

import asyncio

import pytest
import torch
from oracle import Truth, photograph, same
from support import BLOCK_BYTES, RECURRENT, SPEC, WINDOWED, agreed, ferry, open_side, prompt

from kvferry.engine import CacheSpec
from kvferry.transport.faults import FaultPlan

pytestmark = pytest.mark.both_loops


@pytest.mark.parametrize("readback", [True, False])
@pytest.mark.parametrize("wrapped", [False, True])
async def test_the_lacking_rows_are_written_and_nothing_else(wrapped, readback):
    tokens, truth = prompt(100), Truth(SPEC, 100)
    async with (
        open_side(pool={"wrapped": wrapped}) as prefill,
        open_side(pool={"block_tokens": 8, "layout": "HND"}, readback=readback, chunk_bytes=BLOCK_BYTES) as decode,
    ):
        [extent], [pool] = decode.extents(tokens, valid_tokens=35), decode.pools
        expected = truth.received(photograph(pool), pool, extent, valid=35)
        sends = prefill.send("a", prefill.extents(tokens, truth), meta={"first_token": 42})
        verdict = await agreed(decode.receive("a", [extent], prefill.address))
        assert (verdict.verified, verdict.verified_tokens, verdict.reason, verdict.repairs) == (True, 100, None, 0)
        assert verdict.meta == {"first_token": 42}
        assert await agreed(sends) == verdict
        assert same(photograph(pool), expected)
        stats = decode.engines[0].stats()
        assert (stats["bytes_received"], stats["transport"]) == (65 * SPEC.bytes_per_token, "shm")


@pytest.mark.parametrize(("senders", "receivers"), [(1, 2), (2, 1), (2, 3), (3, 4), (8, 1), (2, 8)])
async def test_any_tensor_parallel_size_to_any_other(senders, receivers):
    async with open_side(tp=senders) as prefill, open_side(tp=receivers) as decode:
        assert (await ferry(prefill, decode)).verified
        sent = [engine.stats()["bytes_sent"] for engine in prefill.engines]
        assert sum(sent) == 100 * SPEC.bytes_per_token * max(1, receivers // 4)
        assert all(sent), "replicas share the reading"


@pytest.mark.parametrize("spec", [SPEC, WINDOWED, RECURRENT])
async def test_pipeline_stages_on_either_side(spec):
    async with open_side(spec, 2, [[0], [1]]) as staged, open_side(spec, 3) as flat:
        assert (await ferry(staged, flat, "there")).verified
        assert (await ferry(flat, staged, "back", seed=5)).verified


async def test_the_receive_may_come_first():
    tokens, truth = prompt(40), Truth(SPEC, 40)
    async with open_side() as prefill, open_side() as decode:
        extents = decode.extents(tokens)
        [handle] = decode.receive("a", extents, prefill.address)
        await asyncio.sleep(0.1)
        assert not handle.done()
        prefill.send("a", prefill.extents(tokens, truth))
        assert (await handle).verified
        assert handle.result().verified
        assert decode.holds(truth, extents)


@pytest.mark.interpreter
async def test_a_whole_transfer_on_the_triton_kernels():
    options = {"kernels": "triton", "timeout_s": 120}
    async with open_side(pool={"wrapped": True}, **options) as prefill, open_side(tp=2, **options) as decode:
        assert (await ferry(prefill, decode, length=20)).verified
        assert decode.engines[0].stats()["kernels"] == "triton"


@pytest.mark.parametrize(("chunk_bytes", "grows"), [(None, True), (8 << 20, False)])
async def test_chunks_from_a_mapped_pool_grow_and_are_still_checked(chunk_bytes, grows):
    spec = CacheSpec.attention("wide@1", layers=1, kv_heads=8, head_dim=4096, dtype=torch.bfloat16)
    faults, options = FaultPlan({"flip_bit": 1.0}), {"chunk_bytes": chunk_bytes, "max_repairs": 0}
    async with open_side(spec, **options) as prefill, open_side(spec, faults=faults, **options) as decode:
        verdict = await ferry(prefill, decode, "faulty", length=768)  # 96 MiB
        assert (verdict.reason, faults.injected["flip_bit"] < 12) == ("content", grows)
        faults.limit = 0
        assert (await ferry(prefill, decode, "clean", length=768)).verified_tokens == 768
