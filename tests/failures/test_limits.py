"""Frames that make no sense, and the real limits: each works below and refuses by name above."""

import asyncio
import gc
import logging
import pickle
import random
import sys
from pathlib import Path

import msgpack
import pytest
import seam.limits
import seam.state
import torch
import zmq
import zmq.asyncio
from party import PLANES, aftermath, halfway, request, soon
from support import SPEC, agreed, ferry, open_side, prompt, until

from kvferry.engine import CacheSpec, Extent, Reason
from kvferry.engine.protocol import limits
from kvferry.engine.protocol import messages as m
from kvferry.engine.protocol.messages import CODEC
from kvferry.transport.codec import MAX_FRAME_BYTES

HELLO = m.Hello()


@pytest.fixture
def raw():
    """Makes bare ZeroMQ sockets."""
    context, sockets = zmq.asyncio.Context(), []

    def make(address, kind=zmq.DEALER):
        sockets.append(sock := context.socket(kind))
        sock.sndhwm = sock.rcvhwm = 0
        sock.connect(address) if kind == zmq.DEALER else sock.bind(address)
        return sock

    yield make
    context.destroy(0)


async def tell(sock, *messages):
    for frame in CODEC.encode(messages):
        await sock.send(frame)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("listen", [None, "tcp://127.0.0.1:0"])
async def test_stray_frames_are_dropped_and_counted(cast, raw, listen, tmp_path):
    prefill, decode = await cast.here(listen=listen), await cast.here()
    futures, sock = await halfway(prefill, decode), raw(prefill.address)
    [hello] = CODEC.encode([HELLO])
    frames = [
        [b""],
        [msgpack.packb(7)],
        [msgpack.packb({"id": "A", "blocks": [1, 2]})[:-2]],
        [pickle.dumps(Trap(tmp_path / "unpickled"))],
        [hello[:-1]],
        [hello, hello],
        [b"\x91" * 100_000],
        [b"\xdd\xff\xff\xff\xff"],
        [random.Random(0).randbytes(1 << 20)],
        list(CODEC.encode([m.Ack(0)])),
        list(CODEC.encode([m.Broken(Reason.RANK_LOST, "from no rank")])),
    ]
    for parts in frames:
        await sock.send_multipart(parts)
    await prefill.counts("frames_dropped", len(frames))
    prefill.advance("A", 128)
    assert all(await asyncio.gather(*futures))
    assert prefill.stats()["frames_dropped"] == len(frames)
    assert not (tmp_path / "unpickled").exists()
    await aftermath(prefill, decode)


async def test_a_frame_past_the_limit_costs_only_its_connection(cast, raw):
    prefill, decode = await cast.here(), await cast.here()
    futures, sock = await halfway(prefill, decode), raw(prefill.address)
    monitor = sock.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    await sock.send(bytes(MAX_FRAME_BYTES + 1))
    await soon(monitor.recv_multipart())
    sock.disable_monitor()
    prefill.advance("A", 128)
    assert all(await asyncio.gather(*futures))
    await aftermath(prefill, decode)


@pytest.mark.parametrize(
    ("reply", "reason", "cause"),
    [
        (b"HTTP/1.1 400", "peer_lost", "it sent a bad frame"),
        (msgpack.packb([999, []]), "incompatible", "wire version 999"),
        (*CODEC.encode([m.Bye(Reason.PEER_LOST, "%s\nERROR forged \x1b[2J")]), "peer_lost", "ERROR forged"),
    ],
)
async def test_a_source_that_is_no_sender_is_named_and_its_text_stays_text(cast, raw, reply, reason, cause, caplog):
    decode, sock = await cast.here(), raw(address := f"ipc://{cast.folder}/other", zmq.ROUTER)
    received = decode.receive("A", 1, address)
    identity, _ = await sock.recv_multipart()
    await sock.send_multipart([identity, reply])
    assert (await soon(received)).reason == reason
    [line] = caplog.messages
    assert cause in line
    assert line.isprintable()
    await aftermath(await cast.here(), decode)


async def test_an_id_that_was_never_offered_times_out_by_name(cast):
    prefill, decode = await cast.here(), await cast.here(timeout_s=0.5)
    verdict = await soon(decode.receive("never-offered", 1, prefill.address))
    assert verdict.reason == "timeout"
    assert "'never-offered'" in verdict.detail
    await decode.audit()
    await aftermath(prefill, await cast.here())


async def test_20000_frames_with_unknown_ids_fill_no_table_past_its_limit(cast, raw, monkeypatch):
    seam.limits.lower(monkeypatch, MAX_PENDING=1000, MAX_REMEMBERED=1000)
    prefill, decode = await cast.here(), await cast.here()
    sock, engine, refusals = raw(prefill.address), prefill.engine, []
    await tell(sock, HELLO)
    for number in range(5000):
        await tell(sock, m.Release(f"released-{number}", 1, m.Outcome(0, Reason.CANCELLED)))
        await tell(sock, m.Ack(number))
        await tell(sock, m.Claim(f"claimed-{number}", 1, SPEC.fingerprint))
        await tell(sock, m.Fetch(f"fetched-{number}", 1, SPEC.fingerprint, 0, 16, b"key", m.Area.POOL, 1 << 20, ()))
    async with asyncio.timeout(60):
        while len(refusals) < 9000:
            refusals += [each for each in CODEC.decode(await sock.recv()) if isinstance(each, m.Refuse)]
    assert all(each.reason == "overloaded" and "limit of 1000" in each.detail for each in refusals)
    assert (seam.state.holdings(engine)["parked"], seam.state.remembered_decisions(engine)) == (1000, 1000)
    assert await request(prefill, decode)
    sock.close(0)
    await aftermath(prefill, decode)


@pytest.mark.parametrize(("plane", "block_tokens"), [("mapped", 1), ("tcp", 16)])
async def test_a_million_token_prompt(plane, block_tokens):
    spec = CacheSpec.attention(model="thin@1", layers=1, kv_heads=1, head_dim=2, dtype=torch.bfloat16)
    pool = {"num_blocks": (1 << 20) // block_tokens, "block_tokens": block_tokens}
    tokens, blocks = range(1 << 20), range(pool["num_blocks"])
    async with (
        open_side(spec, pool=pool, timeout_s=120, **PLANES[plane]) as prefill,
        open_side(spec, pool=pool, timeout_s=120) as decode,
    ):
        sends = prefill.send("A", [Extent(tokens, blocks, salt=b"")])
        verdict = await agreed(decode.receive("A", [Extent(tokens, blocks[::-1], salt=b"")], prefill.address))
        assert (verdict.verified, verdict.verified_tokens, await agreed(sends)) == (True, 1 << 20, verdict)
        for name, view in decode.pools[0].views.items():
            assert torch.equal(view.view(torch.int16).flip(0), prefill.pools[0].views[name].view(torch.int16))


async def test_10000_transfers_are_pending_at_once_and_all_succeed():
    pool, tokens = {"num_blocks": 10_000, "block_tokens": 1}, [7]
    async with open_side(pool=pool, timeout_s=240) as prefill, open_side(pool=pool, timeout_s=240) as decode:
        [sender], [receiver] = prefill.engines, decode.engines
        receives = [
            receiver.receive(str(block), Extent(tokens, [block], salt=b""), source=sender.address)
            for block in range(10_000)
        ]
        await until(lambda: seam.state.holdings(sender)["parked"] == 10_000, 120)
        sends = [sender.send(str(block), Extent(tokens, [9999 - block], salt=b"")) for block in range(10_000)]
        assert sender.stats()["pending"] == receiver.stats()["pending"] == 10_000
        assert all(await asyncio.gather(*sends, *receives))
        for name, view in receiver.pool.views.items():
            assert torch.equal(view.view(torch.int16).flip(0), sender.pool.views[name].view(torch.int16))


async def test_one_transfer_past_the_limit_is_refused_by_name_until_another_ends(cast, caplog):
    caplog.set_level(logging.ERROR)
    prefill, decode = await cast.here(), await cast.here()
    queued = [decode.engine.receive(str(n), None, source=prefill.address) for n in range(limits.MAX_PENDING)]
    verdict = await soon(decode.receive("one more", 1, prefill.address))
    assert (verdict.reason, verdict.detail) == ("overloaded", "the limit of 32768 pending transfers is reached")
    queued[0].cancel()
    assert await request(prefill, decode)
    assert not any(handle.done() for handle in queued[1:])
    await soon(decode.close())
    assert {handle.result().reason for handle in queued} == {"cancelled"}
    await aftermath(prefill, await cast.here())


async def test_the_largest_meta_and_id_reach_every_rank_and_one_more_byte_raises():
    id, meta = "é" * 512, random.Random(0).randbytes((1 << 20) - 5)
    async with open_side(tp=2) as prefill, open_side(tp=2) as decode:
        sources = prefill.extents(prompt(20))
        with pytest.raises(ValueError, match="1,048,577 bytes, and the limit is 1,048,576"):
            prefill.send(id, sources, meta=meta + b"x")
        with pytest.raises(ValueError, match="1024"):
            prefill.send(id + "x", sources)
        sends = prefill.send(id, sources, meta=meta)
        assert (await agreed(decode.receive(id, decode.extents(prompt(20)), prefill.address))).meta == meta
        assert await agreed(sends)
        assert await ferry(prefill, decode)


async def test_the_heap_stops_growing_once_the_remembered_ids_are_at_their_limit(monkeypatch, caplog):
    seam.limits.lower(monkeypatch, MAX_REMEMBERED=50)
    caplog.set_level(logging.ERROR)
    async with open_side(timeout_s=120) as prefill, open_side(tp=2, timeout_s=120) as decode:
        sources, extents, objects = prefill.extents(prompt(20)), decode.extents(prompt(20)), []
        for numbers in range(300), range(300, 900):
            for number in numbers:
                handles = prefill.send(str(number), sources) + decode.receive(str(number), extents, prefill.address)
                if number % 4 == 0:
                    handles[number % 3].cancel()
                await asyncio.gather(*handles)
            gc.collect()
            objects.append(sys.getallocatedblocks())
    assert objects[1] - objects[0] < 600, "less than one object for each request"
