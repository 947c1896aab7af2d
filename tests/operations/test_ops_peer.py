"""`kvferry doctor --peer`, against live engines on loopback."""

import asyncio
import contextlib
import json
import logging
import socket

import msgpack
import pytest
import zmq
import zmq.asyncio
from oracle import Truth
from support import SPEC, agreed, ferry, free_port, make_pool, open_side, prompt
from transports import gpu, gpu_transport, nixl, transport  # noqa: F401

from kvferry.engine import Engine, RankGroup, Shard
from kvferry.engine.cli.main import main

ANY_PORT = "tcp://127.0.0.1:0"


@pytest.fixture
def doctor(capsys, monkeypatch):
    monkeypatch.delenv("KVFERRY_SECRET", raising=False)

    async def run(*peers, options="--json", status=0):
        seen = await asyncio.to_thread(main, ["doctor", *(f"--peer={peer}" for peer in peers), *options.split()])
        out, err = capsys.readouterr()
        assert seen == status, out + err
        return json.loads(out) if out and "--json" in options else out + err

    return run


def failure(report):
    checks = [check for peer in report["peers"] for check in peer["checks"]] + report["exchange"]
    [failed] = [check for check in checks if check["status"] == "failed"]
    assert failed["remedy"]
    assert not report["ok"]
    return f"{failed['name']}: {failed['detail']}"


async def test_every_rank_is_read_and_a_pending_offer_is_left_alone(doctor, transport, caplog):  # noqa: F811
    caplog.set_level(logging.INFO, "kvferry")
    tokens, truth = prompt(100), Truth(SPEC, 100)
    async with open_side(tp=2, transport=transport) as prefill, open_side(transport=transport) as decode:
        sends = prefill.send("a", prefill.extents(tokens, truth))
        before = [engine.stats() | {"transport": transport} for engine in prefill.engines]
        [peer] = (await doctor(prefill.address, options=f"--json --transport {transport}"))["peers"]
        assert (peer["model"], peer["fingerprint"], peer["ranks"]) == ("tiny@1", SPEC.fingerprint, 2)
        assert [(path["rank"], path["transport"]) for path in peer["paths"]] == [(0, transport), (1, transport)]
        assert all(path["gb_per_s"] > 0 for path in peer["paths"])
        assert ([engine.stats() for engine in prefill.engines], caplog.messages) == (before, [])
        extents = decode.extents(tokens)
        assert (await agreed(decode.receive("a", extents, prefill.address))).verified
        assert (await agreed(sends)).verified
        assert decode.holds(truth, extents)


async def test_a_peer_that_has_served_requests_from_staging_of_an_odd_size(doctor):
    async with open_side(transport="tcp", chunk_bytes=(4 << 20) + 1) as prefill, open_side() as decode:
        assert (await ferry(prefill, decode)).verified
        assert "verified over tcp, at " in await doctor(prefill.address.removeprefix("tcp://"), options="")


@pytest.mark.stand_in
async def test_a_peer_on_a_gpu(doctor, gpu, gpu_transport):  # noqa: F811
    with gpu.hosting():
        async with open_side(transport=gpu_transport) as side:
            [peer] = (await doctor(side.address, options=f"--json --transport {gpu_transport}"))["peers"]
    assert [path["transport"] for path in peer["paths"]] == [gpu_transport]


@pytest.mark.parametrize(
    ("theirs", "ours", "finding"),
    [
        ("right", None, "it needs a secret"),
        ("right", "wrong", "its secret is another"),
        (None, "right", "has no secret"),
    ],
)
async def test_without_the_secret_nothing_is_learnt(doctor, monkeypatch, theirs, ours, finding):
    monkeypatch.setenv("KVFERRY_SECRET", ours or "")
    async with open_side(listen=ANY_PORT, secret=theirs) as side:
        report = await doctor(side.address, status=1)
    assert failure(report).startswith("secret: ")
    assert finding in failure(report)
    assert (report["peers"][0]["model"], report["peers"][0]["paths"]) == (None, [])


async def test_the_secret_comes_from_a_file_and_is_never_shown(doctor, tmp_path):
    (tmp_path / "secret").write_text("open sesame\r\n")
    async with open_side(listen=ANY_PORT, secret="open sesame") as side:
        text = await doctor(side.address, options=f"--secret-file {tmp_path}/secret")
    assert "verified over shm" in text
    assert "sesame" not in text


@contextlib.asynccontextmanager
async def relay(port, change=bytes):
    """Leads from this port of 127.0.0.2 to that of 127.0.0.1, with `change` applied to the bytes that come back."""

    async def copy(reader, writer, change):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 20):
                writer.write(change(data))
                await writer.drain()

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, far_writer, bytes), copy(far_reader, writer, change))

    async with await asyncio.start_server(serve, "127.0.0.2", port):
        yield


async def test_a_closed_data_port_and_a_link_that_flips_one_bit(doctor):
    flips = iter([1])

    def flip(data):
        return data if len(data) < 8192 else data[:-1] + bytes([data[-1] ^ next(flips, 0)])

    control, data = free_port(), free_port()
    async with open_side(transport="tcp", listen=f"tcp://127.0.0.1:{control}", data_port=data), relay(control):
        address = f"tcp://127.0.0.2:{control}"
        assert f"its data port at tcp://127.0.0.2:{data} is out of reach" in failure(await doctor(address, status=1))
        async with relay(data, flip):
            assert failure(await doctor(address, status=1)).startswith("transfer, rank 0: 1 of ")
            assert (await doctor(address))["ok"]


async def test_nothing_listens_or_nothing_answers(doctor):
    assert "reached: nothing listens" in failure(await doctor(f"127.0.0.1:{free_port()}", status=1))
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        report = await doctor(f"127.0.0.1:{frozen.getsockname()[1]}", options="--json --timeout 0.2", status=1)
    assert "accepts connections, but no engine answered in 0.2 s" in failure(report)


async def test_a_group_that_lacks_a_rank_does_not_pass(doctor):
    async with Engine(make_pool(shard=Shard(0, 2)), group=RankGroup(0, 2, ANY_PORT)) as leader:
        assert "may still lack a rank" in await doctor(leader.address, options="--timeout 0.2", status=1)


async def test_another_wire_version(doctor):
    async def answer():
        identity, _ = await peer.recv_multipart()
        await peer.send_multipart([identity, msgpack.packb([99, []])])

    with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as peer:
        address = f"tcp://127.0.0.1:{peer.bind_to_random_port('tcp://127.0.0.1')}"
        report, _ = await asyncio.gather(doctor(address, status=1), answer())
    assert failure(report).startswith("wire version: the peer speaks wire version 99")


async def test_a_pair_with_other_shardings_can_exchange(doctor):
    async with open_side(tp=2, transport="tcp") as prefill, open_side() as decode:
        text = await doctor(prefill.address, decode.address, options="")
        assert "the second can receive from the first over tcp, and not the other way" in text
        report = await doctor(decode.address, prefill.address, status=1)
    assert failure(report) == "common path: the first sends by shm, and the second receives by tcp"


async def test_a_mismatched_pair_is_told_what_differs_and_names_stay_text(doctor):
    async with open_side() as prefill, open_side(SPEC.with_model("tiny@2\x1b[2J")) as decode:
        text = await doctor(prefill.address, decode.address, options="", status=1)
    assert r"model is 'tiny@1' on the first, and 'tiny@2\x1b[2J' on the second" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("peers", "options", "cause"),
    [
        (["http://127.0.0.1:8000"], "", "not a server's URL"),
        (["127.0.0.1"], "", "tcp://HOST:PORT"),
        (["127.0.0.1:1"] * 3, "", "one engine or a pair"),
        (["127.0.0.1:1"], "--secret-file /nowhere", "can't read --secret-file"),
        (["127.0.0.1:1"], "--timeout 0", "not a number of seconds"),
        ([], "--transport tcp", "go with --peer"),
    ],
)
async def test_a_mistake_is_explained(doctor, peers, options, cause):
    assert cause in await doctor(*peers, options=options, status=2)
