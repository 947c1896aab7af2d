"""The cuda transport between real processes, on the stand-in for the driver."""

import asyncio
import contextlib
import ctypes.util
import mmap

import pytest
from cuda.bindings import driver
from device_process import GpuProcess
from oracle import Truth
from remote import Remote
from support import BLOCK_BYTES, SPEC, agreed, ferry, open_side, prompt, until

from kvferry.engine import CacheSpec

LENGTH = 600


@contextlib.asynccontextmanager
async def on_gpu(gpu, *arguments, **options):
    with gpu.hosting():
        async with open_side(*arguments, **{"transport": "cuda", "chunk_bytes": BLOCK_BYTES} | options) as side:
            yield side


@pytest.fixture
async def sender(tmp_path_factory):
    process = Remote(GpuProcess)
    process.address = await process.open(f"ipc://{tmp_path_factory.mktemp('gpu')}/s")
    yield process
    process.kill()


def peers_mappings(gpu):
    return [address for address, access in gpu.bindings.driver.access.items() if not access & mmap.PROT_WRITE]


async def test_another_process_reads_the_senders_staging_in_place_and_cannot_write_it(gpu, sender):
    async with on_gpu(gpu) as decode:
        gpu.copies.clear()
        extents = decode.extents(prompt(LENGTH))
        sent = sender.send("a", LENGTH)
        assert (await agreed(decode.receive("a", extents, sender.address))).verified
        assert decode.holds(Truth(SPEC, LENGTH), extents)
        assert (await sent).verified
        assert (len(peers_mappings(gpu)), gpu.copies, gpu.pinned) == (1, [], {})
    assert gpu.bindings.driver.holds_nothing


async def test_a_sender_that_dies_under_a_read_leaves_its_memory_until_that_has_ended(gpu, sender):
    truth = Truth(SPEC, LENGTH)
    async with on_gpu(gpu) as decode:
        (stream := gpu.sides[0]).free.clear()
        extents, sent = decode.extents(prompt(LENGTH)), sender.send("a", LENGTH)
        [handle] = decode.receive("a", extents, sender.address)
        await until(lambda: stream.depth == 3)
        sent.cancel()
        sender.kill()
        await until(lambda: not decode.engines[0].stats()["peers"])
        await asyncio.sleep(0.1)
        assert (handle.done(), len(peers_mappings(gpu))) == (False, 1)
        stream.free.set()
        verdict = await handle
        assert (verdict.reason, verdict.verified_tokens) == ("peer_lost", 48)
        assert decode.holds(truth, extents, 48)
        await until(lambda: not peers_mappings(gpu))
        async with on_gpu(gpu) as another:
            assert (await ferry(another, decode, "next")).verified


async def test_staging_that_is_reused_under_a_read_fails_its_digests(gpu):
    async with on_gpu(gpu, lease_s=0.2, timeout_s=0.2) as prefill, on_gpu(gpu) as slow, on_gpu(gpu) as other:
        (stream := gpu.sides[1]).free.clear()
        [send] = prefill.send("a", prefill.extents(prompt(48), Truth(SPEC, 48)))
        [handle] = slow.receive("a", slow.extents(prompt(48)), prefill.address)
        await until(lambda: stream.depth == 3)
        assert not await send
        assert (await ferry(prefill, other, "b", seed=1)).verified
        stream.free.set()
        assert (await handle).verified_tokens == 0


async def test_chunks_that_are_read_in_place_are_larger_than_chunk_bytes(gpu):
    spec = CacheSpec.attention(model="wide@1", layers=8, kv_heads=8, head_dim=128, dtype=SPEC.buffers[0].dtype)
    options = {"pool": {"num_blocks": 256}, "chunk_bytes": None}  # of 128 MiB, so that a chunk may have 32
    async with on_gpu(gpu, spec, **options) as prefill, on_gpu(gpu, spec, **options) as decode:
        before = gpu.sides[1].launches
        assert (await ferry(prefill, decode, length=1000)).verified
        assert gpu.sides[1].launches - before == 1


@pytest.mark.parametrize(
    "call", ["cuInit", "cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemExportToShareableHandle"]
)
async def test_a_refusal_by_the_driver_is_named_and_leaves_nothing(gpu, call):
    gpu.bindings.refusals[call] = "CUDA_ERROR_OUT_OF_MEMORY"
    with pytest.raises(OSError, match=f"{call} failed with CUDA_ERROR_OUT_OF_MEMORY"):
        async with on_gpu(gpu):
            pass
    assert gpu.bindings.driver.holds_nothing


async def test_a_gpu_that_is_out_of_reach_is_named_in_the_verdict(gpu):
    async with on_gpu(gpu) as prefill, on_gpu(gpu) as decode:
        gpu.bindings.refusals["cuMemSetAccess"] = "CUDA_ERROR_INVALID_DEVICE"
        [handle] = decode.receive("a", decode.extents(prompt(16)), prefill.address)
        assert "its GPU's memory is out of reach: cuMemSetAccess failed" in (await handle).detail
    assert gpu.bindings.driver.holds_nothing


async def test_a_pool_in_host_memory_is_refused():
    with pytest.raises(ValueError, match="needs a pool on a GPU"):
        async with open_side(transport="cuda"):
            pass


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="the calls would reach a real driver")
async def test_the_real_bindings_take_the_arguments_of_every_call(gpu, nixl):
    """They convert a call's arguments before they look for the driver."""
    for transport in "cuda", "nixl":
        async with on_gpu(gpu, transport=transport) as side:
            side.send("a", side.extents(prompt(16)))
            assert (await agreed(side.receive("a", side.extents(prompt(16), first=1), side.address))).verified
    calls = dict(gpu.bindings.calls)
    assert set(calls) == {name for name in dir(gpu.bindings.driver) if name.startswith("cu")}
    for name, arguments in calls.items():
        with pytest.raises(RuntimeError, match="driver"):
            getattr(driver, name)(*arguments)
        with pytest.raises(TypeError):
            getattr(driver, name)(*arguments, 0)
