"""Peers that give up, stall, die, come back, or lose their connection.

Times are recorded and not asserted, so that a busy machine passes.
To see them, add `--junit-xml FILE -o junit_family=xunit1`.
"""

import asyncio
import contextlib
import time
from pathlib import Path

import pytest
import seam.copies
import seam.limits
from party import PLANES, aftermath, halfway, request, soon
from remote import footprint
from support import BLOCK_BYTES, free_port, make_extent, prompt, until

from kvferry.engine.protocol import limits

each_plane = pytest.mark.parametrize("plane", PLANES)


@each_plane
@pytest.mark.parametrize("ready", [0, 16])
@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_the_receiver_is_told_why_the_sender_gave_up(cast, plane, ready, how):
    prefill, decode = await cast.here(**PLANES[plane]), await cast.here()
    await aftermath(prefill, decode)
    sent, received = prefill.send("A", 1, 100, ready), decode.receive("A", 1, prefill.address, 100)
    assert await request(prefill, decode, length=16)  # so the sender has read the request for A
    await decode.counts("bytes_received", (9 + ready // 16) * BLOCK_BYTES)
    if how == "cancel":
        prefill.cancel("A")
    else:
        await prefill.close()
    verdict = await soon(received)
    assert (verdict.reason, (await sent).reason) == ("cancelled", "cancelled")
    assert verdict.detail == f"the sender's rank 0 {'was cancelled' if how == 'cancel' else 'closed its engine'}"
    await aftermath(prefill if how == "cancel" else await cast.here(), decode)


@pytest.mark.parametrize(("plane", "step"), [("mapped", "digest"), ("staged", "gather"), ("tcp", "scatter")])
async def test_a_copy_that_raises_fails_its_transfer_and_no_other(cast, plane, step, monkeypatch, caplog):
    def fail(role, id, first_row):
        if id == "A" and first_row >= 16 and (step != "digest" or role == "send"):
            raise RuntimeError("the device fell over")

    seam.copies.before_copy(monkeypatch, step, fail)
    prefill, decode = await cast.here(**PLANES[plane]), await cast.here()
    verdict, other = await soon(asyncio.gather(request(prefill, decode, "A"), request(prefill, decode)))
    assert (verdict.reason, verdict.verified_tokens, other.verified) == ("coverage", 16, True)
    assert "the device fell over" in caplog.text
    await aftermath(prefill, decode, errors=3 * 7)


@each_plane
@pytest.mark.parametrize("mortal", ["sender", "receiver"])
async def test_a_peer_is_killed_and_restarts_at_its_address_with_another_pool(cast, plane, mortal, record_property):
    listen = f"tcp://127.0.0.1:{free_port()}" if plane == "tcp" else f"ipc://{cast.folder}/mortal"
    steady, noticed_s, held = await cast.here(**PLANES[plane]), [], None
    deaths = 10 if plane == "mapped" else 3
    for life in range(deaths + 1):
        pool = PLANES[plane].get("pool", {}) | {"num_blocks": 86 - 7 * life}
        peer = await cast.apart(**PLANES[plane] | {"pool": pool}, listen=listen)
        pair = (peer, steady) if mortal == "sender" else (steady, peer)
        await aftermath(*pair)
        held = held or footprint()
        if life < deaths:
            sent, received = await halfway(*pair, f"life-{life}", seed=life)
            (sent if mortal == "sender" else received).cancel()  # nobody will answer it
            began_s = time.monotonic()
            peer.kill()
            assert (await soon(received if mortal == "sender" else sent)).reason == "peer_lost"
            noticed_s.append(time.monotonic() - began_s)
    record_property("noticed_s", max(noticed_s))
    await until(lambda: footprint().within(held))


@pytest.mark.parametrize("victim", [0, 1])
async def test_a_killed_rank_breaks_its_group_and_frees_the_sender(cast, victim, record_property):
    prefill, ranks = await cast.here(), await cast.group(cast.apart, cast.apart, cast.here)
    await aftermath(prefill, ranks)
    before = prefill.stats()["bytes_sent"]
    sent, received = prefill.send("A", 1, ready=48), [rank.receive("A", 1, prefill.address) for rank in ranks]
    await prefill.counts("bytes_sent", before + 3 * BLOCK_BYTES)
    received.pop(victim).cancel()
    began_s = time.monotonic()
    ranks.pop(victim).kill()
    verdicts = await soon(asyncio.gather(sent, *received))
    record_property("noticed_s", time.monotonic() - began_s)
    assert [verdict.reason for verdict in verdicts] == ["peer_lost", "rank_lost", "rank_lost"]
    assert not any(verdict.verified_tokens for verdict in verdicts)
    assert ranks[1].engine.broken
    assert (await soon(ranks[1].receive("B", 2, prefill.address))).reason == "rank_lost"
    await asyncio.gather(*(rank.audit() for rank in ranks))
    await aftermath(prefill, await cast.group(cast.here, cast.here))


@pytest.mark.parametrize("plane", ["mapped", "tcp"])
async def test_5000_frames_for_a_frozen_sender_hold_up_nobody(cast, plane, record_property):
    frozen, prefill, decode = await cast.apart(**PLANES[plane]), await cast.apart(**PLANES[plane]), await cast.apart()
    await aftermath(frozen, decode)
    sent, received = await halfway(frozen, decode)
    sent.cancel()  # only this test's wait for it
    frozen.freeze()
    _, heap = await decode.holdings()
    await decode.queue(5000, frozen.address)
    for _ in range(25):
        assert all(await soon(asyncio.gather(*(request(prefill, decode, length=32) for _ in range(4)))))
    assert (await decode.holdings())[1] - heap < 5000 * 8192
    began_s = time.monotonic()
    await soon(decode.close())
    record_property("close_s", time.monotonic() - began_s)
    assert (await received).reason == "cancelled"
    assert (await decode.stats())["receives"]["cancelled"] == 5001
    await decode.audit()
    frozen.thaw()
    await aftermath(frozen, await cast.here())


@pytest.mark.parametrize("plane", ["staged", "tcp"])
@pytest.mark.parametrize(("chunks", "receivers"), [(limits.STAGING_CHUNKS, 3), (12, 5)])
async def test_frozen_receivers_leave_staging_for_the_others(
    cast, plane, chunks, receivers, small_staging, monkeypatch, record_property
):
    seam.limits.lower(monkeypatch, STAGING_CHUNKS=chunks)
    prefill, decode = await cast.here(**PLANES[plane]), await cast.here()
    stalled = []
    for seed in range(receivers):  # each would take a window of 3.5 chunks, which can't shrink here
        sent, received = await halfway(prefill, frozen := await cast.apart(), f"stalled-{seed}", seed)
        frozen.freeze()
        received.cancel()
        prefill.advance(f"stalled-{seed}", 128)
        stalled.append(sent)
    for _ in range(20):
        assert await soon(request(prefill, decode, length=32))
    began_s = time.monotonic()
    await soon(prefill.close())
    record_property("close_s", time.monotonic() - began_s)
    assert [verdict.reason for verdict in await asyncio.gather(*stalled)] == ["cancelled"] * receivers
    await asyncio.gather(prefill.audit(), decode.audit())


async def test_a_rank_closes_although_rank_0_is_frozen(cast, record_property):
    prefill, (leader, rank) = await cast.here(), await cast.group(cast.apart, cast.here)
    await aftermath(prefill, [leader, rank])
    leader.freeze()
    received, settled = rank.receive("A", 1, prefill.address), asyncio.ensure_future(rank.engine.settle([]))
    await asyncio.sleep(0.01)
    began_s = time.monotonic()
    await soon(rank.close())
    record_property("close_s", time.monotonic() - began_s)
    assert ((await received).verified, await soon(settled)) == (False, [])
    await rank.audit()


class Cable:
    """A relay on loopback that can be pulled out."""

    def __init__(self, far_port):
        self.far_port, self.plugged, self.ends = far_port, True, set()

    async def relay(self, reader, writer):
        if self.plugged:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.far_port)
            self.ends |= {writer, far_writer}
            await asyncio.gather(self.pump(reader, far_writer), self.pump(far_reader, writer))
        writer.close()

    async def pump(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while (data := await reader.read(1 << 16)) and not writer.is_closing():
                writer.write(data)

    async def pull(self, seconds):
        self.plugged = False
        for end in self.ends:
            end.transport.abort()
        await asyncio.sleep(seconds)
        self.plugged = True


@pytest.mark.parametrize("transport", ["auto", "tcp"])
async def test_requests_succeed_unaided_after_the_link_drops_for_200_ms(cast, transport):
    prefill, decode = await cast.here(listen="tcp://127.0.0.1:0", transport=transport), await cast.here()
    cable = Cable(int(prefill.address.rpartition(":")[2]))
    async with await asyncio.start_server(cable.relay, "127.0.0.1", 0) as server:
        prefill.address = f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        for _ in range(4):
            assert await request(prefill, decode, length=32)
        futures = await halfway(prefill, decode)
        await cable.pull(0.2)
        assert [verdict.reason for verdict in await soon(asyncio.gather(*futures))] == ["peer_lost"] * 2
        for _ in range(95):
            assert await soon(request(prefill, decode, length=32))
        await aftermath(prefill, decode)
        await decode.close()


async def test_killed_engines_leave_nothing_that_piles_up(cast):
    prefill, decode, shm = await cast.apart(), await cast.apart(), set(Path("/dev/shm").glob("*kvferry*"))
    await aftermath(prefill, decode)
    held, _ = await decode.holdings()
    for _ in range(10):
        victim = await cast.apart()
        assert await request(victim, decode)
        victim.kill()
    assert len(list(cast.folder.iterdir())) == 3 * 2, "the two live engines' sockets, and the last victim's"
    await aftermath(prefill, decode)
    await (await cast.apart()).close()
    assert len(list(cast.folder.iterdir())) == 2 * 2
    assert set(Path("/dev/shm").glob("*kvferry*")) <= shm
    async with asyncio.timeout(10):
        while not (await decode.holdings())[0].within(held):
            await asyncio.sleep(0.05)


async def test_abandoned_offers_expire_with_no_call_and_no_traffic(cast):
    prefill, decode = await cast.here(lease_s=0.5), await cast.here()
    sends = [prefill.send(f"abandoned-{seed}", seed, 16) for seed in range(64)]
    assert prefill.cache.free_blocks == 0
    assert {verdict.reason for verdict in await soon(asyncio.gather(*sends))} == {"expired"}
    assert (await soon(decode.receive("abandoned-0", 0, prefill.address, 16))).reason == "expired"
    await aftermath(prefill, decode)


@pytest.mark.parametrize("early", [False, True])
async def test_a_receiver_that_needs_nothing_frees_the_sender(cast, early):
    """If `early`, its release arrives before the offer."""
    prefill, decode = await cast.here(), await cast.here()
    await aftermath(prefill, decode)
    extent = make_extent(decode.pool, prompt(128, 1), valid_tokens=128)
    handle = decode.engine.receive("A", extent, source=prefill.address)
    if early:
        handle.cancel()
        await request(prefill, decode)
    before = prefill.stats()["bytes_sent"]
    assert (await soon(prefill.send("A", 1))).reason == (await handle).reason == ("cancelled" if early else None)
    assert prefill.stats()["bytes_sent"] == before
    await aftermath(prefill, decode)


async def test_an_engine_that_waits_for_a_frozen_peer_sleeps(cast):
    prefill, decode = await cast.apart(transport="tcp"), await cast.apart()
    futures = await halfway(prefill, decode)
    prefill.freeze()
    before_s = await decode.cpu_s()
    await asyncio.sleep(0.5)
    assert await decode.cpu_s() - before_s < 0.02
    prefill.thaw()
    prefill.advance("A", 128)
    assert all(await asyncio.gather(*futures))
    await aftermath(prefill, decode)
