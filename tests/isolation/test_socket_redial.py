"""A sender is reached again after its name has moved, or after its link has gone silent inside a proxy."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager, suppress

import pytest
from oracle import Truth
from support import SPEC, ferry, free_port, open_side, prompt

NAME = "prefill.test"


@pytest.fixture
def names(monkeypatch):
    """The addresses of NAME. With none, it is unknown."""
    found, real = [], socket.getaddrinfo

    def resolve(host, *rest, **named):
        if host == NAME and not found:
            raise socket.gaierror(socket.EAI_NONAME, "unknown name")
        return real(found[0] if host == NAME else host, *rest, **named)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return found


@pytest.mark.parametrize("vanishes", [False, True])
async def test_a_receive_follows_a_name_that_moves_while_it_dials(names, vanishes):
    port, truth = free_port(), Truth(SPEC, 48)
    names[:] = ["127.0.0.2"]
    async with open_side(timeout_s=5) as decode:
        extents = decode.extents(prompt(48))
        (handle,) = decode.receive("request", extents, f"tcp://{NAME}:{port}")
        await asyncio.sleep(0.1)
        if vanishes:
            names.clear()
            await asyncio.sleep(0.3)
        names[:] = ["127.0.0.3"]
        async with open_side(listen=f"tcp://127.0.0.3:{port}", advertise=NAME) as prefill:
            prefill.send("request", prefill.extents(prompt(48), truth))
            assert (await handle).verified
        assert decode.holds(truth, extents)


@asynccontextmanager
async def proxy(port, target_port):
    """Gives a function that makes its present connections swallow every byte. Later ones work."""
    writers, silent = [], set()

    async def pump(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                if writer not in silent:
                    writer.write(data)
        if writer not in silent:
            writer.close()

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target_port)
        writers.extend([writer, far_writer])
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", port):
        try:
            yield lambda: silent.update(writers)
        finally:
            for writer in writers:
                writer.close()


async def test_a_link_that_goes_silent_inside_a_proxy_costs_one_receive():
    inner, outer = free_port(), free_port()
    async with (
        open_side(listen=f"tcp://127.0.0.1:{inner}", advertise=f"tcp://127.0.0.1:{outer}") as prefill,
        open_side(timeout_s=1) as decode,
        proxy(outer, inner) as silence,
    ):
        assert (await ferry(prefill, decode, "before")).verified
        silence()
        (lost,) = decode.receive("lost", decode.extents(prompt(48)), prefill.address)
        assert (await lost).reason == "timeout"
        truth, extents = Truth(SPEC, 48, 1), decode.extents(prompt(48, 1))
        prefill.send("after", prefill.extents(prompt(48, 1), truth))
        assert (await decode.receive("after", extents, prefill.address)[0]).verified
        assert decode.holds(truth, extents)


@pytest.mark.parametrize("options", [{}, {"secret": "shared"}, {"listen": "tcp://127.0.0.1:0"}], ids=str)
async def test_idle_links_use_no_cpu(options):
    async with open_side(**options) as prefill, open_side(**options) as decode:
        assert (await ferry(prefill, decode)).verified
        await asyncio.sleep(0.2)
        before_s = time.thread_time()
        await asyncio.sleep(0.3)
        assert time.thread_time() - before_s < 0.01
