"""What a data plane holds is gone when `close` returns, with no help from the cycle collector."""

import contextlib
import gc
import threading
from collections import Counter
from pathlib import Path

import pytest
import seam.network
from support import BLOCK_BYTES, ferry, open_side


@contextlib.contextmanager
def no_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def held():
    descriptors = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            descriptors.append(str(path.readlink()))
    return Counter(
        [name for name in descriptors if name.startswith(("socket:", "/memfd:"))]
        + [line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "kvferry-staging" in line]
        + [thread.name for thread in threading.enumerate()]
    )


def sides(transport):
    return [open_side(transport=transport, chunk_bytes=BLOCK_BYTES, pool={"wrapped": True}) for _ in range(2)]


async def test_closed_engines_hold_no_socket_thread_or_staging(transport):
    async def once():
        one, other = sides(transport)
        async with one as prefill, other as decode:
            assert (await ferry(prefill, decode)).verified
            assert held()["/memfd:kvferry-staging-out"] >= 2
        return prefill, decode

    await once()  # libraries keep a few for the life of the process
    with no_collector():
        before = held()
        closed = await once()
        assert not held() - before, closed


async def test_chunks_leave_no_reference_cycles(transport):
    async def garbage(id, length):
        with no_collector():
            assert (await ferry(prefill, decode, id, length)).verified
            return gc.collect()

    one, other = sides(transport)
    async with one as prefill, other as decode:
        await garbage("first", 16)
        few, many = await garbage("one chunk", 16), await garbage("sixty chunks", 960)
        assert many < few + 60


@pytest.mark.parametrize("starved", ["TcpServer", "TcpReader"])
async def test_a_connection_that_gets_no_thread_costs_one_transfer(starved, monkeypatch):
    with no_collector():
        before = held()
        async with (
            open_side(transport="tcp", lease_s=1, pool={"wrapped": True}) as prefill,
            open_side(pool={"wrapped": True}, transport="tcp") as decode,
        ):
            with monkeypatch.context() as patch:
                seam.network.allow_one_thread(patch, starved)
                assert (await ferry(prefill, decode)).reason == "peer_lost"
            assert (await ferry(prefill, decode, "next")).verified
        assert not held() - before
