"""A read that its sender does not serve, and the NIXL plane's own edges."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import pytest
import seam.copies
import torch
from oracle import photograph, same
from rank_process import Ranks
from support import agreed, make_pool, open_side, prompt, until

from kvferry.engine import Engine
from kvferry.transport import codec
from kvferry.transport.nixl import NixlAgent, RemoteStaging


@pytest.fixture(params=["tcp", "nixl"])
def networked(request, monkeypatch):
    if request.param == "nixl":
        request.getfixturevalue("nixl")
        monkeypatch.setenv("UCX_TLS", "tcp")  # between local processes, UCX would read a frozen one's memory
    return request.param


@pytest.mark.parametrize("ending", ["thaw", "kill", "close"])
async def test_a_slot_stays_retired_while_a_read_can_land(networked, ending, monkeypatch):
    def freeze():
        if not warm:
            return
        prefill.signal(signal.SIGSTOP)
        while Path(f"/proc/{prefill.processes[0].pid}/stat").read_text().rpartition(")")[2].split()[0] != "T":
            time.sleep(0.001)
        time.sleep(0.05)  # its other threads stop a moment later

    warm = False
    seam.copies.before_read(monkeypatch, freeze)
    with Ranks([None], UCX_TLS="tcp") as prefill:
        prefill.open(transport=networked)
        prefill.send("a", 1000)
        [source] = prefill.address()
        async with open_side(transport=networked, timeout_s=60) as decode:
            [engine], [pool] = decode.engines, decode.pools
            prefill.send("b", 16)  # UCX's own thread spins for as long as a connection is half made
            assert (await agreed(decode.receive("b", decode.extents(prompt(16, ord("b"))), source))).verified
            await until(lambda: not engine.stats()["staging_used_bytes"])
            warm = True
            before, extents = photograph(pool), decode.extents(prompt(1000, ord("a")))
            [handle] = decode.receive("a", extents, source)
            await until(lambda: engine.stats()["staging_used_bytes"])
            before_s = time.process_time()
            time.sleep(0.5)
            assert time.process_time() - before_s < 0.1, "waiting must not spin"
            handle.cancel()
            assert (await agreed([handle])).reason == "cancelled"
            assert engine.stats()["staging_used_bytes"]
            if ending != "close":
                prefill.signal(signal.SIGCONT if ending == "thaw" else signal.SIGKILL)
                await until(lambda: not engine.stats()["staging_used_bytes"])
        assert same(photograph(pool), before)


def noise():
    return torch.randint(0, 256, (1 << 16,), dtype=torch.uint8)


@pytest.fixture
def planes(nixl):
    tensors = [noise() for _ in range(4)]
    sender, receiver = NixlAgent(*tensors[:2]), NixlAgent(*tensors[2:])
    yield sender, receiver, tensors[0], tensors[3]
    sender.close()
    receiver.close()


def test_a_nixl_read_lands_where_it_should_and_outlives_another_reader(planes):
    sender, receiver, outbound, inbound = planes
    expected = inbound.clone()
    expected[512:1513] = outbound[256:1257]
    old, new = receiver.reader(sender.describe()), receiver.reader(sender.describe())
    old.close()
    with pytest.raises(OSError, match="closed"):
        old.read(0, inbound[:10]).result(10)
    with pytest.raises(OSError, match="outside the sender's staging"):
        new.read(len(outbound) - 5, inbound[:10]).result(10)
    new.read(256, inbound[512:1513]).result(10)
    assert torch.equal(inbound, expected)


def test_a_bad_nixl_description_fails_only_its_own_reader(planes):
    sender, receiver, _, inbound = planes
    with pytest.raises(codec.PeerError):
        receiver.reader(b"not a description")
    staging = codec.unpack(RemoteStaging, sender.describe())
    for wrong in {"metadata": b"garbage"}, {"agent": "somebody else"}, {"address": 4096}:
        reader = receiver.reader(codec.pack(msgspec.structs.replace(staging, **wrong)))
        with pytest.raises(OSError, match="NIXL"):
            reader.read(0, inbound[:10]).result(10)
        reader.close()
    assert receiver.reader(sender.describe()).read(0, inbound[:10]).result(10) is None


async def test_without_nixl_the_error_gives_the_remedy(monkeypatch):
    for name in "nixl", "nixl_cu13", "nixl_cu12":
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=r"^the nixl transport needs NIXL: pip install 'nixl>=1\.5'$"):
        await Engine(make_pool(), transport="nixl").start()


def test_a_process_that_used_nixl_exits_cleanly_without_closing_it(nixl):
    script = """if True:
        import torch
        from kvferry.transport.nixl import NixlAgent
        memory = torch.ones(2, 2, 4096, dtype=torch.uint8)
        one, other = (NixlAgent(*own) for own in memory)
        one.reader(other.describe()).read(0, memory[0, 1]).result()
    """
    environment = {name: value for name, value in os.environ.items() if name != "UCX_MODULES"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
