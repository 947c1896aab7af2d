"""A failure names its cause, its request and its peer. Healthy traffic says nothing."""

import asyncio
import logging

import pytest
import torch
from oracle import Truth
from support import SPEC, agreed, ferry, open_side, prompt, until

from kvferry.engine import Buffer, CacheSpec, Group
from kvferry.transport.faults import FaultPlan

TOKENS = prompt(64)


def warnings(caplog, start=""):
    found = (record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)
    return [line for line in found if line.startswith(start)]


def tokens_of(side):
    stats = side.engines[0].stats()
    return {name[7:]: count for name, count in stats.items() if name.startswith("tokens_") and count}


async def test_a_repair_is_logged_on_both_sides_with_the_label_the_peer_and_the_place(caplog):
    async with open_side() as prefill, open_side(faults=FaultPlan({"flip_bit": 1}, limit=1)) as decode:
        [engine], [extent] = decode.engines, decode.extents(TOKENS)
        engine.observe((reports := []).append)
        sends = prefill.send("f00d", prefill.extents(TOKENS, Truth(SPEC, 64)), label="prefill-7")
        verdict = await engine.receive("f00d", extent, source=prefill.address, label="chat\n7")
        await agreed(sends)
    [received], [sent] = warnings(caplog, "receive"), warnings(caplog, "send")
    assert received.startswith(r"receive 'f00d' for 'chat\n7': verified, 64 tokens, 1 repairs")
    assert sent.startswith("send 'f00d' for 'prefill-7': verified")
    for line, peer in (received, prefill), (sent, decode):
        assert line.endswith(f"{verdict.evidence[-1]} (peer {peer.address})")
    assert verdict.evidence[-1].tokens
    assert ("; receiver's rank 0: content" in sent, "receiver's" in received) == (True, False)
    assert [report.label for report in reports] == ["chat\n7"]
    assert engine.stats()["senders"] == {prefill.address: {"receives": 1, "failures": 0, "repairs": 1}}


async def test_a_label_is_text_of_bounded_length():
    async with open_side() as decode:
        [engine], [extent] = decode.engines, decode.extents(TOKENS)
        engine.observe((reports := []).append)
        with pytest.raises(TypeError, match="a label is a string, not int"):
            engine.fetch("a", extent, sources=[], label=7)
        assert (await engine.fetch("a", extent, sources=[], label="x" * 10_000)).reason == "miss"
    assert [report.label for report in reports] == ["x" * 200]


@pytest.mark.parametrize(
    ("tokens", "salt", "cause"),
    [(prompt(64, seed=1), b"", "tokens are"), (TOKENS, b"b", "salt is"), (prompt(64, seed=1), b"b", "salt is")],
    ids=["tokens", "salt", "both"],  # without the salt, a receiver learns nothing about the tokens
)
async def test_a_prompt_mismatch_says_whether_it_is_the_tokens_or_the_salt(tokens, salt, cause):
    async with open_side() as prefill, open_side() as decode:
        sends = prefill.send("a", prefill.extents(TOKENS))
        received = await agreed(decode.receive("a", decode.extents(tokens, salt=salt), prefill.address))
        for verdict in received, await agreed(sends):
            assert (verdict.reason, verdict.detail) == ("prompt_mismatch", f"the receiver's {cause} not the offer's")


def in_blocks(tokens, width=8):
    buffer = Buffer("0", 0, "blocks", 2, tokens * width, torch.float16)
    return CacheSpec("packed@1", [buffer], [Group("blocks", "opaque", tokens)])


async def test_whole_blocks_of_two_sizes_are_named_as_that(caplog):
    async with open_side(in_blocks(16)) as prefill, open_side(in_blocks(32), pool={"block_tokens": 32}) as decode:
        sends = prefill.send("a", prefill.extents(TOKENS))
        verdict = await agreed(decode.receive("a", decode.extents(TOKENS), prefill.address))
        await agreed(sends)
    assert verdict.detail == "block size is 32 on the receiver and 16 on the sender"
    assert warnings(caplog, "send")[0].endswith(f"; {verdict.detail} (peer {decode.address})")
    assert in_blocks(16).difference(in_blocks(16, width=4)) == ("width of 0", 128, 64)


@pytest.mark.parametrize("options", [{}, {"listen": "tcp://127.0.0.1:0"}], ids=["ipc", "tcp"])
async def test_both_sides_name_a_wrong_secret_and_the_sender_does_so_once(options, caplog):
    async with open_side(secret="one", **options) as prefill, open_side(secret="two") as decode:
        for id in "abc":
            await agreed(decode.receive(id, decode.extents(TOKENS), prefill.address))
        await until(lambda: prefill.engines[0].stats()["wrong_secrets"] >= 3)
    assert ["the same `secret`" in line for line in warnings(caplog, "receive")] == [True] * 3
    [line] = warnings(caplog, "turned away")
    assert "lacks this engine's `secret`" in line


async def test_a_sender_without_a_secret_says_that_its_caller_has_one(caplog):
    """A real caller may hang up before its greeting has left, so this sends one by hand."""
    async with open_side(listen="tcp://127.0.0.1:0") as prefill:
        _, writer = await asyncio.open_connection("127.0.0.1", int(prefill.address.rpartition(":")[2]))
        writer.write((b"\xff" + bytes(8) + b"\x7f\x03\x01CURVE").ljust(64, b"\0"))
        await until(lambda: warnings(caplog))
        writer.close()
    assert "has a `secret`, and this engine has none" in warnings(caplog, "turned away")[0]


async def test_a_probe_of_the_port_is_no_wrong_secret(caplog):
    async with open_side(secret="one", listen="tcp://127.0.0.1:0") as prefill, open_side(secret="one") as decode:
        _, writer = await asyncio.open_connection("127.0.0.1", int(prefill.address.rpartition(":")[2]))
        writer.close()
        await writer.wait_closed()
        assert await ferry(prefill, decode)
        assert prefill.engines[0].stats()["wrong_secrets"] == 0
    assert not warnings(caplog)


@pytest.mark.parametrize("swapped", [True, False])
async def test_two_receivers_of_each_other_are_asked_about_their_roles(swapped, caplog):
    async with open_side(timeout_s=1) as one, open_side(timeout_s=1) as other:
        handles = one.receive("a", one.extents(TOKENS), other.address)
        handles += other.receive("a" if swapped else "b", other.extents(TOKENS), one.address)
        assert [verdict.reason for verdict in await asyncio.gather(*handles)] == ["timeout"] * 2
    assert any("are the roles swapped?" in line for line in warnings(caplog)) is swapped


async def test_cancels_and_misses_raise_no_warning_and_refuse_no_tokens(caplog):
    async with open_side() as prefill, open_side() as decode:
        assert await ferry(prefill, decode)
        [left] = decode.receive("left", decode.extents(TOKENS), prefill.address)
        left.cancel()
        await left
        prefill.send("declined", prefill.extents(TOKENS), ready=0)[0].cancel()
        await agreed(decode.receive("declined", decode.extents(TOKENS), prefill.address))
        await decode.engines[0].fetch("new", decode.extents(TOKENS)[0], sources=[])
    assert tokens_of(decode) == {"admitted": 100, "cancelled": 128, "missed": 64}
    assert decode.engines[0].stats()["senders"] == {prefill.address: {"receives": 3, "failures": 0, "repairs": 0}}
    assert not warnings(caplog)


async def test_offers_that_nobody_asks_for_warn_only_if_they_are_many(caplog):
    caplog.set_level(logging.INFO)
    async with open_side(lease_s=0.05) as prefill:
        [engine], [extent] = prefill.engines, prefill.extents(TOKENS, Truth(SPEC, 64))
        for number in range(8):
            (offer := engine.send(f"withdrawn {number}", extent)).cancel()
            assert (await offer).reason == "cancelled"
        for number in range(3):
            assert (await engine.send(f"left {number}", extent)).reason == "expired"
    lines = [
        (record.levelname, record.getMessage()[:13]) for record in caplog.records if "expired" in record.getMessage()
    ]
    assert lines == [("INFO", "send 'left 0'"), ("INFO", "send 'left 1'"), ("WARNING", "send 'left 2'")]


async def test_a_fetch_warns_of_a_dead_source_once(caplog):
    async with open_side() as decode:
        async with open_side() as gone:
            pass
        verdict = await decode.engines[0].fetch("a", decode.extents(TOKENS)[0], sources=[gone.address], label="chat")
    [line] = warnings(caplog)
    assert verdict.reason == "miss"
    assert line == f"receive 'a' for 'chat': {verdict}"
    assert gone.address in line


async def test_a_receive_that_failed_in_the_queue_refuses_its_tokens_when_it_is_started():
    async with open_side(SPEC.with_model("tiny@2")) as prefill, open_side() as decode:
        [queued] = decode.receive("a", [None], prefill.address)
        assert (await queued).reason == "incompatible"
        queued.start(decode.extents(TOKENS, valid_tokens=16)[0])
    assert tokens_of(decode) == {"refused": 48}
    assert decode.engines[0].stats()["senders"][prefill.address]["failures"] == 1
