"""Which path `auto` takes to each peer, and what it says about those that it passes over."""

import contextlib
import logging
import os
from importlib import metadata
from pathlib import Path

import pytest
import seam.devices
import seam.network
from device_process import OtherUsersProcess
from remote import Remote
from support import BLOCK_BYTES, agreed, ferry, open_side, prompt, until

from kvferry.transport.nixl import load, ucx_settings

LOOPBACK = "tcp://127.0.0.1:0"


@contextlib.asynccontextmanager
async def on_gpu(gpu, **options):
    async with contextlib.AsyncExitStack() as stack:
        with gpu.hosting():
            side = await stack.enter_async_context(open_side(chunk_bytes=BLOCK_BYTES, **options))
        yield side


async def path(prefill, decode, id="request"):
    verdict = await ferry(prefill, decode, id)
    assert (verdict.verified, verdict.repairs) == (True, 0)
    return decode.engines[0].stats()["peers"][prefill.address]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture
def rdma(monkeypatch, tmp_path):
    """The files of a machine with an RDMA card. Returns those of its port's state and of its device."""
    state, device = tmp_path / "sys/class/infiniband/mlx5_0/ports/1/state", tmp_path / "dev/infiniband/uverbs0"
    for file in state, device:
        file.parent.mkdir(parents=True)
        file.write_text("4: ACTIVE\n")
    seam.devices.look_for_rdma_in(monkeypatch, tmp_path)
    return state, device


async def test_one_sender_serves_each_peer_by_that_peers_best_path(gpu, caplog):
    async with (
        on_gpu(gpu, listen=LOOPBACK) as prefill,
        on_gpu(gpu) as beside,
        open_side() as host,
        on_gpu(gpu, transport="tcp") as far,
    ):
        assert [await path(prefill, peer, str(n)) for n, peer in enumerate([beside, host, far])] == [
            "cuda",
            "shm",
            "tcp",
        ]
        assert await path(host, beside) == "shm"
    assert not warnings(caplog)


@pytest.mark.parametrize("guard", [True, False], ids=["guarded", "unguarded"])
async def test_a_path_that_silently_reads_wrong_bytes_is_passed_over(gpu, guard, caplog, monkeypatch):
    gpu.bindings.driver.peers_read_zeros = True  # as between GPUs whose PCIe switch drops peer traffic
    if not guard:
        seam.devices.trust_every_path(monkeypatch)
    async with on_gpu(gpu) as prefill, on_gpu(gpu) as decode:
        assert (await ferry(prefill, decode)).verified is guard
        assert decode.engines[0].stats()["transport"] == ("shm" if guard else "cuda")
        if guard:
            [warning] = warnings(caplog)
            assert "can't use cuda" in warning and "shm is next" in warning and "gave wrong bytes" in warning
            await until(lambda: len(gpu.bindings.driver.mapped) == 2)  # each engine's own


async def test_a_gpu_with_no_way_to_the_senders_takes_the_next_path(gpu, caplog):
    async with on_gpu(gpu) as prefill, on_gpu(gpu) as decode:
        gpu.bindings.refusals["cuMemSetAccess"] = "CUDA_ERROR_INVALID_DEVICE"
        assert await path(prefill, decode) == "shm"
    [warning] = warnings(caplog)
    assert "cuMemSetAccess failed with CUDA_ERROR_INVALID_DEVICE" in warning


async def test_a_path_that_does_not_answer_is_passed_over(caplog, monkeypatch):
    held = []
    seam.network.keep_receivers_waiting_for_memory(monkeypatch, held)
    seam.devices.limit_trials(monkeypatch, 0.2)
    async with open_side(listen=LOOPBACK) as prefill, open_side() as decode:
        assert await path(prefill, decode) == "tcp"
    for sock in held:
        sock.close()
    [warning] = warnings(caplog)
    assert "did not answer in 0.2 s" in warning


async def test_an_engine_that_can_not_share_its_gpus_memory_goes_without(gpu, caplog):
    gpu.bindings.refusals["cuMemCreate"] = "CUDA_ERROR_NOT_SUPPORTED"
    async with on_gpu(gpu) as prefill, on_gpu(gpu) as decode:
        assert await path(prefill, decode) == "shm"
    refusal = "this engine goes without the cuda transport: cuMemCreate failed with CUDA_ERROR_NOT_SUPPORTED"
    assert warnings(caplog) == [refusal] * 2


@pytest.mark.parametrize(
    ("options", "everywhere", "chosen"),
    [
        ({}, False, "shm"),
        ({"insecure": True}, True, "nixl"),
        ({"insecure": True}, False, "shm"),
        ({"secret": "s" * 32}, True, "shm"),
        ({"secret": "s" * 32, "insecure": True}, True, "shm"),
        ({"secret": "s" * 32, "transport": "auto+nixl"}, False, "nixl"),
    ],
)
async def test_nixl_is_taken_only_where_it_exposes_nothing_new_or_was_asked_for(
    gpu, nixl, rdma, caplog, monkeypatch, options, everywhere, chosen
):
    if everywhere:
        seam.network.take_engines_to_listen_on_every_address(monkeypatch)
    before = listening_ports()
    async with on_gpu(gpu, **options) as prefill, on_gpu(gpu, **options) as decode:
        gpu.bindings.refusals["cuMemImportFromShareableHandle"] = "CUDA_ERROR_NOT_SUPPORTED"
        assert await path(prefill, decode) == chosen
        assert bool(listening_ports() - before) is (chosen == "nixl")
    hints = [each for each in warnings(caplog) if "RDMA (mlx5_0)" in each and "transport='auto+nixl'" in each]
    assert len(hints) == (2 if options and chosen != "nixl" else 0)


async def test_without_a_fabric_gpus_take_shared_memory_before_nixl(gpu, nixl, rdma):
    rdma[1].unlink()
    async with on_gpu(gpu, transport="auto+nixl") as prefill, on_gpu(gpu, transport="auto+nixl") as decode:
        gpu.bindings.refusals["cuMemImportFromShareableHandle"] = "CUDA_ERROR_NOT_SUPPORTED"
        assert await path(prefill, decode) == "shm"


@pytest.fixture
def everywhere(monkeypatch):
    seam.network.take_engines_to_listen_on_every_address(monkeypatch)


def listening_ports():
    """Of this process."""
    own = {target(fd) for fd in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def target(link):
    with contextlib.suppress(OSError):
        return str(link.readlink())


@pytest.mark.parametrize("lacking", ["an active port", "the device's file"])
async def test_nixl_is_not_taken_without_a_fabric(nixl, rdma, everywhere, lacking, monkeypatch):
    rdma[0].write_text("1: DOWN\n") if lacking == "an active port" else rdma[1].unlink()
    seam.network.refuse_shared_memory(monkeypatch)
    async with open_side(listen=LOOPBACK, insecure=True) as prefill, open_side(insecure=True) as decode:
        assert await path(prefill, decode) == "tcp"


async def test_between_host_pools_shared_memory_comes_before_nixl_and_nixl_before_tcp(
    nixl, rdma, everywhere, monkeypatch
):
    async with open_side(listen=LOOPBACK, insecure=True) as prefill, open_side(insecure=True) as near:
        assert await path(prefill, near) == "shm"
        seam.network.refuse_shared_memory(monkeypatch)
        async with open_side(listen=LOOPBACK, insecure=True) as far:
            assert await path(far, near, "far") == "nixl"


async def test_a_failed_test_read_over_nixl_ends_no_link(nixl, caplog, monkeypatch):
    seam.network.refuse_shared_memory(monkeypatch)
    seam.network.garble_nixl_metadata(monkeypatch)
    async with open_side(listen=LOOPBACK, transport="auto+nixl") as prefill, open_side(transport="auto+nixl") as decode:
        assert await path(prefill, decode) == "tcp"
        assert not decode.engines[0].stats()["staging_used_bytes"]
    assert "UCX has no way to the sender" in warnings(caplog)[-1]


async def test_a_nixl_whose_progress_thread_can_crash_is_not_used(nixl, rdma, everywhere, caplog, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda package: "1.3.2")
    with pytest.raises(ImportError, match=r"NIXL 1\.3\.2 can crash"):
        load()
    async with open_side(insecure=True) as prefill, open_side(insecure=True) as decode:
        assert await path(prefill, decode) == "shm"
    assert "goes without the nixl transport" in warnings(caplog)[0]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can play a second user")
async def test_a_sender_of_another_user_is_reached_by_nixl_and_survives(nixl, caplog):
    sender = Remote(OtherUsersProcess)
    try:
        address = await sender.open()
        async with open_side(transport="auto+nixl") as decode:
            sent = sender.send("a", 100)
            assert (await agreed(decode.receive("a", decode.extents(prompt(100)), address))).verified
            assert decode.engines[0].stats()["peers"] == {address: "nixl"}
            assert (await sent).verified
    finally:
        sender.kill()
    assert "the peer runs as user 65534" in warnings(caplog)[0]


async def test_nixls_device_staging_is_a_plain_allocation_of_the_driver(gpu, nixl):
    async with on_gpu(gpu, transport="nixl"):
        assert [name for name, _ in gpu.bindings.calls if name.startswith("cuMem")] == ["cuMemAlloc"] * 2
    assert ucx_settings(loopback=False, on_gpu=True)["CUDA_IPC_ENABLE_GET_ZCOPY"] == "on"
