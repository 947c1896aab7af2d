"""Control frames that a network has damaged, or that a peer of wire version 1 sent."""

import asyncio
import contextlib
import json

import msgpack
import pytest
import zmq
import zmq.asyncio
from oracle import Truth
from support import SPEC, agreed, open_side, prompt

META = b"the first token"


@contextlib.asynccontextmanager
async def proxy(address, change):
    """A TCP address that leads to another, with `change` applied to the bytes that come back."""

    async def relay(reader, writer, change):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(change(data))

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(address.rpartition(":")[2]))
        await asyncio.gather(relay(reader, far_writer, bytes), relay(far_reader, writer, change))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.mark.parametrize("arrives", [META, b"the first tokel"], ids=["intact", "one bit flipped"])
async def test_a_verified_verdict_carries_the_meta_that_was_sent(arrives):
    async with (
        open_side(transport="tcp") as prefill,
        proxy(prefill.address, lambda data: data.replace(META, arrives)) as address,
        open_side(transport="tcp") as decode,
    ):
        prefill.send("a", prefill.extents(prompt(40), Truth(SPEC, 40)), meta=META)
        verdict = await agreed(decode.receive("a", decode.extents(prompt(40)), address))
        assert (verdict.reason, verdict.meta) == ((None, META) if arrives == META else ("peer_lost", None))
        assert ("checksum" in verdict.detail) is (arrives != META)


@pytest.fixture
def context():
    context = zmq.asyncio.Context()
    yield context
    context.destroy(0)


async def test_a_receiver_of_version_1_is_told_so_and_frees_the_offer(context):
    async with open_side() as prefill, asyncio.timeout(10):
        sends, peer = prefill.send("a", prefill.extents(prompt(40))), context.socket(zmq.DEALER)
        peer.connect(prefill.address)
        await peer.send(msgpack.packb([1, [[1, SPEC.fingerprint]]]))
        version, [[tag, _, spec, *_]] = msgpack.unpackb(await peer.recv())
        assert (version, tag, json.loads(spec)["model"]) == (1, 10, "served with wire version 4, not 1")
        await peer.send(msgpack.packb([1, [[6, "a", 7, [40, None, "", [], 0, None]]]]))  # even if it says verified
        verdict = await agreed(sends)
        assert (verdict.reason, verdict.detail) == ("incompatible", "one side speaks wire version 1, and the other 4")


async def test_a_sender_of_version_1_is_told_to_end_its_offer(context, tmp_path):
    (peer := context.socket(zmq.ROUTER)).bind(address := f"ipc://{tmp_path}/old")
    async with open_side() as decode, asyncio.timeout(10):
        handles = decode.receive("a", decode.extents(prompt(40)), address)
        identity, _ = await peer.recv_multipart()
        await peer.send_multipart([identity, msgpack.packb([1, []])])
        assert (await agreed(handles)).reason == "incompatible"
        hello, release = [msgpack.unpackb((await peer.recv_multipart())[1]) for _ in range(2)]
        assert hello == [1, [[1, ""]]]
        [[tag, transfer_id, _, outcome]] = release[1]
        assert (release[0], tag, transfer_id, outcome[1]) == (1, 6, "a", "incompatible")
