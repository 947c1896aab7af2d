"""An engine whose host has run out of descriptors survives, rests, and serves again once there are some."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from oracle import Truth
from socket_child import LENGTH
from support import SPEC, open_side, prompt

KINDS = {
    "ipc": {},
    "ipc with a secret": {"secret": "shared"},
    "tcp": {"listen": "tcp://127.0.0.1:0"},
}


@pytest.fixture(scope="module")
def host():
    here = Path(__file__).parent
    path = os.pathsep.join(filter(None, [str(here.parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, here / "socket_child.py"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=os.environ | {"PYTHONPATH": path}) as child:

        async def ask(*command):
            print(json.dumps(command), file=child.stdin, flush=True)
            line = await asyncio.to_thread(child.stdout.readline)
            assert line, f"the host ended with status {child.wait()}"
            return json.loads(line)

        yield ask
        child.kill()


@pytest.mark.parametrize("kind", KINDS)
async def test_a_sender_with_no_descriptors_rests_and_then_serves_the_caller_that_waited(host, kind):
    await host("free")
    address = await host("open", KINDS[kind])
    await host("offer", "request")
    async with open_side(**KINDS[kind]) as decode:
        await host("exhaust")
        extents = decode.extents(prompt(LENGTH))
        (handle,) = decode.receive("request", extents, address)
        await asyncio.sleep(0.4)
        before_s = await host("cpu_s")
        await asyncio.sleep(0.5)
        assert await host("cpu_s") - before_s < 0.05
        assert not handle.done()
        await host("free")
        assert (await handle).verified
        assert decode.holds(Truth(SPEC, LENGTH), extents)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_receiver_survives_whichever_descriptor_it_lacks(host, kind):
    await host("free")
    await host("open", KINDS[kind])
    reasons = []
    for leave in [*range(8), 40]:
        async with open_side(**KINDS[kind]) as prefill:
            prefill.send(f"request {leave}", prefill.extents(prompt(LENGTH), Truth(SPEC, LENGTH)))
            await host("exhaust", leave)
            await host("fetch", f"request {leave}", prefill.address)
            await asyncio.sleep(0.05)
            await host("free")
            reasons.append(await host("verdict"))
    assert reasons[0] == "peer_lost"
    assert reasons[-1] is None
    assert set(reasons) == {"peer_lost", None}
