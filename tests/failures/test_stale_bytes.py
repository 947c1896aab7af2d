"""Bytes that come late, twice, or from blocks that have changed hands."""

import asyncio
import os
import signal
import threading

import pytest
import seam.copies
import torch
from party import PLANES, Party, Script, aftermath, halfway, request, soon
from support import BLOCK_BYTES, prompt, until

from kvferry.engine import CacheSpec, PoolExhausted
from kvferry.transport.faults import FaultPlan

each_plane = pytest.mark.parametrize("plane", PLANES)
EIGHT = {"num_blocks": 8}
LEASE_S = 1
TRIES = 3  # a machine that stalls for most of a lease ends it too, but not every time


def sender(plane, **pool):
    return PLANES[plane] | {"pool": PLANES[plane].get("pool", {}) | pool}


@pytest.mark.parametrize("max_repairs", [0, 2])
@pytest.mark.parametrize("kind", ["skip", "skip_and_duplicate"])
async def test_block_5_of_8_is_dropped_and_reported_sent(cast, kind, max_repairs):
    prefill, decode = await cast.here(), await cast.here(faults=Script(*[None] * 4, kind), max_repairs=max_repairs)
    verdict = await request(prefill, decode)
    if max_repairs:
        assert (verdict.verified, verdict.repairs) == (True, 1)
    else:  # block 4 was written twice, which fails like not at all
        assert (verdict.reason, verdict.verified_tokens) == ("coverage", 64 if kind == "skip" else 48)
    await aftermath(prefill, decode)


@each_plane
async def test_a_sender_that_wakes_after_the_cancel_cannot_touch_the_next_request(cast, plane):
    late, prefill, decode = await cast.apart(**PLANES[plane]), await cast.here(), await cast.here(pool=EIGHT)
    sent, received = await halfway(late, decode)
    late.freeze()
    late.advance("A", 128)
    decode.cancel("A")
    assert (await soon(received)).reason == "cancelled"
    sent_b, received_b = await halfway(prefill, decode, "B", seed=2)
    late.thaw()
    assert (await soon(sent)).reason == "cancelled"
    prefill.advance("B", 128)
    assert [(verdict.verified, verdict.repairs) for verdict in (await received_b, await sent_b)] == [(True, 0)] * 2
    await aftermath(late, decode)


@each_plane
@pytest.mark.parametrize("route", ["cancel", "task", "sender", "close"])
async def test_blocks_stay_pinned_while_a_copy_can_still_write_them(cast, plane, route, monkeypatch):
    paused, resume = threading.Event(), threading.Event()

    def pause(role, id, first_row):
        if id == "A" and first_row == 48:
            paused.set()
            resume.wait(60)

    seam.copies.before_copy(monkeypatch, "scatter", pause)
    seam.copies.copy_on_the_thread(monkeypatch)
    prefill, decode = await cast.here(**PLANES[plane]), await cast.here(pool=EIGHT)
    sent = prefill.send("A", 1)
    with decode.cache.reserve(prompt(128, 1), salt=b"") as extent:
        handle = decode.engine.receive("A", extent, source=prefill.address)
    waiter = asyncio.ensure_future(handle)
    await until(paused.is_set)
    closing = asyncio.ensure_future(decode.engine.close() if route == "close" else asyncio.sleep(0))
    if route != "close":
        {"cancel": handle, "task": waiter, "sender": prefill.handles["A"]}[route].cancel()
    await asyncio.sleep(0.7 if route == "close" and plane == "mapped" else 0.05)  # once, past the wait for rank 0
    try:
        assert not handle.done()
        assert not waiter.done()
        with pytest.raises(PoolExhausted):
            decode.cache.reserve(prompt(128, 2), salt=b"")
    finally:
        resume.set()
    await soon(asyncio.wait([waiter, closing, sent]))
    assert (handle.result().reason, sent.result().verified) == ("cancelled", False)
    assert decode.cache.free_blocks == 8
    if route != "close":
        assert (await request(prefill, decode, "B")).verified
        await aftermath(prefill, decode)


@each_plane
@pytest.mark.parametrize(("ending", "reason"), [("delivered", "duplicate_id"), ("cancelled", "cancelled")])
async def test_an_offer_whose_blocks_went_to_another_request_gives_nothing(cast, plane, ending, reason):
    prefill, first, decode = await cast.here(**sender(plane, **EIGHT)), await cast.here(), await cast.here()
    sent = prefill.send("A", 1)
    if ending == "delivered":
        assert await first.receive("A", 1, prefill.address)
        assert await sent  # the release may still be on its way, and a cancel would overtake it
    prefill.cancel("A")
    await sent
    sent = prefill.send("B", 2)
    verdict = await soon(decode.receive("A", 1, prefill.address))
    assert (verdict.reason, verdict.verified_tokens, decode.stats()["bytes_received"]) == (reason, 0, 0)
    assert all(await asyncio.gather(sent, decode.receive("B", 2, prefill.address)))
    await aftermath(prefill, decode)


async def test_an_offer_serves_one_receiver_even_while_it_is_open(cast):
    prefill, decode, second = await cast.here(), await cast.here(), await cast.here()
    futures = await halfway(prefill, decode)
    assert (await soon(second.receive("A", 1, prefill.address))).reason == "duplicate_id"
    prefill.advance("A", 128)
    assert all(await asyncio.gather(*futures))
    await aftermath(prefill, second)


async def test_a_slow_reader_keeps_its_lease(cast):
    """One chunk takes longer than the lease, and the reader has nothing else to say meanwhile."""
    prefill = await cast.here(pool=EIGHT, lease_s=LEASE_S)
    for seed in range(TRIES):
        decode = await cast.here(faults=Script("delay", delay_s=1.5 * LEASE_S))
        sent, received = prefill.send(f"A{seed}", seed), decode.receive(f"A{seed}", seed, prefill.address)
        sent = await sent
        reused = prefill.send(f"B{seed}", TRIES + seed)
        assert (await received).reason == sent.reason
        assert sent.reason in (None, "expired")
        await asyncio.gather(reused, decode.receive(f"B{seed}", TRIES + seed, prefill.address))
        await aftermath(prefill, decode)
        if sent.verified:
            break
    assert sent.verified, "the lease was not renewed"


class Freezing(Party):
    """Can stop its own process between the arrival of a chunk's digests and the copy of its bytes."""

    async def open(self, **options):
        self.script = Script()
        return await super().open(faults=self.script, **options)

    def freeze_at_next_chunk(self):
        def kinds():
            os.kill(os.getpid(), signal.SIGSTOP)
            yield None

        self.script.kinds = kinds()


@each_plane
async def test_a_lease_that_ends_mid_read_gives_no_mixture(cast, plane):
    """The lease lasts until the reader freezes. It has the digests of A's last blocks, and copies when they hold B."""
    prefill = await cast.here(**sender(plane, **EIGHT), lease_s=LEASE_S)
    decode, other = await cast.apart(Freezing), await cast.here()
    await aftermath(prefill, other)
    for seed in range(TRIES):
        sent, received = prefill.send(id := f"A{seed}", seed, ready=80), decode.receive(id, seed, prefill.address)
        await asyncio.wait([sent], timeout=1.5 * LEASE_S)
        if not sent.done():
            break
        await soon(received)
    assert not sent.done(), "the lease was not renewed"
    await decode.counts("bytes_received", 5 * BLOCK_BYTES)
    await decode.freeze_at_next_chunk()
    prefill.advance(id, 128)
    assert (await soon(sent)).reason == "expired"
    assert await request(prefill, other, "B")
    decode.thaw()
    verdict = await soon(received)
    if plane == "mapped":
        assert verdict.reason == "expired"
    else:  # staging may still hold A
        assert verdict.reason in (None, "expired")
    await aftermath(prefill, decode)


@pytest.mark.parametrize("plane", ["staged", "tcp"])
async def test_1000_chunks_pass_through_the_same_staging_to_a_slow_reader(cast, plane, small_staging):
    """Staging is 2 MiB, whatever the size of the request."""
    spec = CacheSpec.attention(model="wide@1", layers=1, kv_heads=16, head_dim=128, dtype=torch.bfloat16)
    options = {"spec": spec, "chunk_bytes": 128 << 10}
    assert 16 * spec.bytes_per_token == options["chunk_bytes"]
    prefill = await cast.here(**sender(plane, num_blocks=250), **options)
    slowly = FaultPlan({"delay": 0.1}, delay_s=0.003)
    decode = await cast.here(pool={"num_blocks": 250}, faults=slowly, max_repairs=0, **options)
    assert (await request(prefill, decode, length=16)).verified
    (small, _), staging = prefill.holdings(), prefill.stats()["staging_bytes"]
    for _ in range(4):
        assert (await request(prefill, decode, length=4000)).verified
    assert prefill.stats()["staging_bytes"] == decode.stats()["staging_bytes"] == staging == 2 << 20
    assert prefill.holdings()[0].shared_bytes <= small.shared_bytes
    await aftermath(prefill, decode)


@pytest.mark.parametrize("plane", ["staged", "tcp"])
async def test_requests_that_together_or_alone_outgrow_staging_all_finish(cast, plane, small_staging):
    prefill, decodes = await cast.here(**PLANES[plane]), [await cast.here() for _ in range(4)]
    assert prefill.stats()["staging_bytes"] == 2 * 8 * BLOCK_BYTES  # as much again for what comes in
    for receivers in decodes, decodes[:1] * 4:
        assert all(await soon(asyncio.gather(*(request(prefill, each, length=6 * 16) for each in receivers))))
    assert await soon(request(prefill, decodes[0], length=9 * 16))
    await aftermath(prefill, decodes[0])
