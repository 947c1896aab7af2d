"""Without the secret a peer reads nothing, and the secret itself shows nowhere."""

import asyncio
import contextlib
import hmac
import logging
import struct
import traceback

import pytest
import seam.network
import seam.state
import zmq
import zmq.asyncio
from oracle import Truth, photograph, same
from support import SPEC, agreed, ferry, free_port, make_pool, open_side, prompt, until

from kvferry.engine import Engine, RankGroup
from kvferry.engine.protocol.messages import CODEC, Hello
from kvferry.transport.security import Keys

SECRET, WRONG = "correct horse battery", "incorrect horse battery"
LISTEN = "tcp://127.0.0.1:0"


async def test_groups_with_the_same_secret_transfer(transport):
    async with (
        open_side(tp=2, transport=transport, secret=SECRET) as prefill,
        open_side(tp=2, transport=transport, secret=SECRET.encode()) as decode,
    ):
        assert (await ferry(prefill, decode)).verified


@pytest.mark.parametrize("secret", [WRONG, None])
async def test_a_receiver_without_the_secret_gets_nothing(transport, secret, caplog):
    caplog.set_level(logging.DEBUG)
    tokens, truth = prompt(100), Truth(SPEC, 100)
    async with (
        open_side(transport=transport, listen=LISTEN, secret=SECRET) as prefill,
        open_side(transport=transport, secret=secret) as stranger,
        open_side(transport=transport, secret=SECRET) as decode,
    ):
        sends, before = prefill.send("a", prefill.extents(tokens, truth), meta="private"), photograph(stranger.pools[0])
        verdict = await agreed(stranger.receive("a", stranger.extents(tokens), prefill.address))
        assert (verdict.reason, verdict.verified_tokens, verdict.meta) == ("peer_lost", 0, None)
        assert "secret" in verdict.detail
        assert same(photograph(stranger.pools[0]), before)
        assert prefill.engines[0].stats()["bytes_sent"] == 0

        extents = decode.extents(tokens)  # the offer is still there for its rightful receiver
        assert (await agreed(decode.receive("a", extents, prefill.address))).verified
        assert decode.holds(truth, extents)
        engines = [side.engines[0] for side in (prefill, stranger, decode)]
        shown = [
            (engine, vars(engine), seam.state.options(engine), engine.address, engine.stats()) for engine in engines
        ]
        assert "horse" not in repr([shown, verdict, sends, caplog.text])


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize(("theirs", "ours"), [(SECRET, None), (None, SECRET), (SECRET, WRONG)])
async def test_the_secret_is_named_when_the_handshake_fails_before_the_first_frame(theirs, ours, host, monkeypatch):
    async with open_side(listen=LISTEN, secret=theirs) as prefill, open_side(secret=ours) as decode:
        seam.network.stall_before_each_send(monkeypatch, 0.2)
        address = prefill.address.replace("127.0.0.1", host)
        verdict = await agreed(decode.receive("a", decode.extents(prompt(100)), address))
        assert verdict.reason == "peer_lost"
        assert "same `secret`" in verdict.detail


async def test_a_receiver_with_a_secret_does_not_trust_a_sender_without():
    async with open_side(listen=LISTEN, lease_s=0.3) as prefill, open_side(secret=SECRET) as decode:
        verdict = await ferry(prefill, decode)
        assert (verdict.reason, verdict.verified_tokens) == ("peer_lost", 0)


async def test_a_rank_without_the_secret_cannot_join():
    options = {"transport": "tcp", "secret": SECRET, "timeout_s": 0.3}
    async with open_side(**options) as prefill, open_side(tp=2, by_rank={1: {"secret": WRONG}}, **options) as decode:
        tokens, before = prompt(100), photograph(decode.pools[1])
        prefill.send("a", prefill.extents(tokens, Truth(SPEC, 100)))
        leader, _ = decode.receive("a", decode.extents(tokens), prefill.address)
        assert (await leader).verified_tokens == 0
        assert same(photograph(decode.pools[1]), before)


@pytest.mark.parametrize("guard", [True, False])
async def test_knowing_the_public_key_does_not_open_the_control_port(guard, monkeypatch):
    """CURVE alone lets in any client that knows the server's public key."""
    if not guard:
        seam.network.admit_any_key(monkeypatch)
    async with open_side(listen=LISTEN, secret=SECRET) as prefill:
        with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as sock:
            sock.linger = 0
            Keys(SECRET).dial(sock)
            sock.curve_publickey, sock.curve_secretkey = zmq.curve_keypair()
            sock.connect(prefill.address)
            await sock.send(next(CODEC.encode([Hello()])))
            assert bool(await sock.poll(500 if guard else 10_000)) is not guard


async def ask_data_port(port, prove):
    """What follows the challenge, for a caller that answers it so and asks for the first 4 KiB of staging."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(prove(await reader.readexactly(32)) + struct.pack("<QQ", 0, 4096))
        try:
            return await reader.readexactly(1 + 4096)
        except asyncio.IncompleteReadError as error:
            return error.partial
        except ConnectionResetError:
            return b""


PROOFS = {
    "none": lambda nonce: b"",
    "wrong": lambda nonce: hmac.digest(WRONG.encode(), nonce, "sha256"),
    "empty-key": lambda nonce: hmac.digest(b"", nonce, "sha256"),
    "echo": lambda nonce: nonce,
}


@pytest.mark.parametrize("proof", PROOFS)
@pytest.mark.parametrize("secret", [SECRET, None])
async def test_the_data_port_serves_only_those_who_came_by_the_control_port(secret, proof, monkeypatch):
    port = free_port()
    async with open_side(transport="tcp", data_port=port, secret=secret) as prefill, open_side(secret=secret) as decode:
        assert (await ferry(prefill, decode)).verified  # so staging holds KV
        with monkeypatch.context() as patch:
            seam.network.limit_handshake(patch, 0.2)
            assert await ask_data_port(port, PROOFS[proof]) == b""
        await until(lambda: prefill.engines[0].stats()["connections_refused"] == 1)
        assert (await ferry(prefill, decode, "next")).verified


async def test_without_its_check_the_data_port_would_serve_anyone(monkeypatch):
    port = free_port()
    async with open_side(transport="tcp", data_port=port) as prefill, open_side() as decode:
        assert (await ferry(prefill, decode)).verified
        seam.network.admit_any_proof(monkeypatch)
        assert len(set(await ask_data_port(port, PROOFS["wrong"]))) > 200


async def test_silent_callers_do_not_lock_the_data_port(monkeypatch):
    seam.network.limit_unproven_callers(monkeypatch, 4)
    port = free_port()
    async with open_side(transport="tcp", data_port=port) as prefill, open_side() as decode:
        callers = [await asyncio.open_connection("127.0.0.1", port) for _ in range(8)]
        assert len(await callers[0][0].read()) <= 32  # pushed out
        assert (await ferry(prefill, decode)).verified
        for _, writer in callers:
            writer.close()


@pytest.mark.parametrize(
    "options",
    [
        {"listen": f"tcp://user:{SECRET}@127.0.0.1:0"},
        {"listen": f"zmq://user:{SECRET}@127.0.0.1:0"},
        {"listen": f"tcp://127.0.0.1:0?secret={SECRET}"},
        {"advertise": f"{SECRET}@localhost"},
        {"secret": [SECRET]},
        {"secret": ""},
        {"secret": SECRET, "timeout_s": -1},
    ],
)
def test_errors_do_not_repeat_a_secret(options):
    with pytest.raises(ValueError) as caught:
        Engine(make_pool(), **options)
    assert "horse" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("host", ["0.0.0.0", "*", "[::]"])
async def test_listening_beyond_loopback_needs_a_secret(host, monkeypatch):
    seam.network.forbid_listening(monkeypatch)
    group, listen = RankGroup(0, 2, "tcp://127.0.0.1:7000"), f"tcp://{host}:0"
    for options in {}, {"group": group}:
        with pytest.raises(ValueError, match=r"`secret`.*insecure=True"):
            await Engine(make_pool(), listen=listen, **options).start()
    with pytest.raises(ValueError, match=r"`secret`.*insecure=True"):
        group.minimum(1, listen=listen)
