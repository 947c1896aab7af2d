"""A prefill streams to a receive, which ends with the right KV and first token whatever the transfer did."""

import asyncio
import random

import pytest
from oracle import Truth
from scheduler_rig import answer, cancelled, open_workers, serve, turns
from support import RECURRENT, SPEC, WINDOWED, open_side, prompt, spec_with, until

from kvferry.engine import Group, MemoryStore, PoolExhausted
from kvferry.transport.faults import FaultPlan

MIXED = spec_with(Group("full"), Group("window", "window", 32), Group("state", "state"))
KINDS = pytest.mark.parametrize("spec", [SPEC, WINDOWED, RECURRENT, MIXED], ids=["full", "window", "state", "mixed"])


@KINDS
async def test_decode_computes_nothing_of_a_verified_prompt_and_both_sides_reuse_it(spec):
    async with open_workers(spec) as [prefill], open_workers(spec) as [decode]:
        first, sent = await serve(prefill, decode, "first", 90, count=8)
        assert first.verdict.verified and sent.verified
        assert decode.steps == [(n, n + 1) for n in range(90, 97)]
        second, _ = await serve(prefill, decode, "second", 130)
        assert (first.reused_tokens, second.reused_tokens, prefill.scheduler.stats()["reused_tokens"]) == (0, 96, 80)


@KINDS
async def test_what_was_not_verified_is_recomputed(spec):
    damaged = {"faults": FaultPlan({"flip_bit": 1.0}), "max_repairs": 0}
    async with open_workers(spec) as [prefill], open_workers(spec, **damaged) as [decode]:
        generation, sent = await serve(prefill, decode, "request", 90, count=3)
        assert generation.verdict.reason == sent.reason == "content"
        assert decode.scheduler.stats()["recomputed_tokens"] == 90 - decode.steps[0][0] > 0


@KINDS
@pytest.mark.parametrize("meta", [None, {"first_token": "7"}])
async def test_a_verified_prompt_without_a_first_token_gets_one(spec, meta):
    async with open_side(spec) as sender, open_workers(spec) as [decode]:
        [sending] = sender.send("request", sender.extents(prompt(96), Truth(spec, 96), salt=b"0"), meta=meta)
        generation = await answer(decode.scheduler.receive("request", prompt(96), salt=b"0", source=sender.address), 3)
        assert generation.verdict.verified and (await sending).verified


@KINDS
@pytest.mark.parametrize("length", [96, 150])
async def test_a_reserved_request_computes_only_what_a_fetch_did_not_bring(spec, length):
    store = MemoryStore(spec, max_bytes=1 << 24)
    async with open_workers(spec) as [earlier], earlier.reserve(96) as generation:
        await generation.next_token()
        assert await earlier.engine.send("save", generation.extent, to=store)
    async with open_workers(spec) as [worker], worker.reserve(length) as generation:
        worker.cache.prepare_load(generation.extent, 96)
        worker.cache.commit(generation.extent, await worker.engine.fetch("load", generation.extent, sources=[store]))
        assert generation.extent.valid_tokens == 96
        assert await generation.next_token() == prompt(length + 1)[length]
        assert length == 96 or worker.steps[0][0] == 96


async def test_kv_moves_while_prefill_computes_and_prefill_stops_when_decode_hangs_up():
    async with open_workers() as [prefill], open_workers() as [decode]:
        prefill.after_write = prefill.go.clear
        sending = asyncio.create_task(prefill.prefill("request", 320))
        receiving = asyncio.create_task(answer(decode.receive("request", prefill, 320)))
        await until(lambda: len(prefill.steps) == 2 and prefill.engine.stats()["bytes_sent"])
        receiving.cancel()
        assert await cancelled(receiving)
        await until(lambda: not prefill.engine.stats()["pending"])
        prefill.go.set()
        assert ((await sending).reason, len(prefill.steps)) == ("cancelled", 2)


async def test_an_offer_outlives_its_lease_while_decode_waits_for_blocks():
    async with open_workers(lease_s=1) as [prefill], open_workers(blocks=8) as [decode]:
        async with decode.reserve(128, 1):
            serving = asyncio.create_task(serve(prefill, decode, "request", 90))
            await asyncio.sleep(1.5)
        assert (await serving)[0].verdict.verified


async def test_a_side_that_can_never_fit_the_prompt_tells_the_other():
    async with open_workers(WINDOWED, {"full": 64, "window": 3}) as [small], open_workers(WINDOWED) as [large]:
        sending = asyncio.create_task(large.prefill("too long", 1000))
        async with open_workers(WINDOWED, 8) as [tiny]:
            with pytest.raises(PoolExhausted, match="never fit"):
                await answer(tiny.receive("too long", large, 1000))
            assert (await sending).reason == "cancelled"
        error, generation = await asyncio.gather(
            small.prefill("wide", 160), answer(large.receive("wide", small, 160)), return_exceptions=True
        )
        assert (error.can_fit, error.group, generation.verdict.reason) == (False, "window", "cancelled")


async def test_prefills_that_are_short_of_window_blocks_wait_and_all_are_verified():
    sizes = {"full": 64, "window": 6}
    async with open_workers(WINDOWED, sizes) as [prefill], open_workers(WINDOWED, 10) as [decode]:
        served = await asyncio.gather(*(serve(prefill, decode, str(seed), 144, seed, count=9) for seed in range(5)))
        assert all(sent.verified for _, sent in served)
        assert prefill.scheduler.stats()["waits"] > 4  # each but the first waited for its turn, and some for blocks too


@KINDS
async def test_a_crowd_with_faults_and_cancels_in_small_pools(spec):
    rng, sizes = (
        random.Random(0),
        {group.name: {"full": 16, "window": 10, "state": 5}[group.name] for group in spec.groups},
    )
    faulty = {"faults": FaultPlan({"flip_bit": 0.1, "skip": 0.1}), "max_repairs": 0}
    async with open_workers(spec, sizes) as [prefill], open_workers(spec, sizes, **faulty) as [decode]:
        requests = [(str(n), rng.randint(1, 150), rng.randrange(6), rng.randint(1, 20)) for n in range(24)]
        tasks = [asyncio.create_task(serve(prefill, decode, *request)) for request in requests]
        for task in tasks[::3]:
            await turns(rng.randrange(300))
            task.cancel()
        await asyncio.wait(tasks)
        reasons = {task.result()[0].verdict.reason for task in tasks if not task.cancelled()}
        assert None in reasons and reasons <= {None, "content", "coverage"}


@KINDS
async def test_the_ranks_of_a_group_take_the_same_steps_and_cache_the_same(spec):
    faulty = {1: {"faults": FaultPlan({"flip_bit": 1.0}, limit=4)}}
    async with (
        open_workers(spec, 20, tp=2) as prefills,
        open_workers(spec, 20, tp=2, by_rank=faulty, max_repairs=0) as decodes,
    ):
        rng = random.Random(0)
        requests = [(str(n), rng.randint(1, 120), rng.randrange(4), rng.randint(1, 6)) for n in range(8)]
        pairs = list(zip(prefills, decodes, strict=True))
        served = await asyncio.gather(*(serve(*pair, *request) for pair in pairs for request in requests))
        assert {generation.verdict.verified for generation, _ in served} == {False, True}
        for first, second in prefills, decodes:
            assert first.steps == second.steps
            for seed in range(4):
                assert len({each.cache.match(prompt(200, seed), salt=b"%d" % seed) for each in (first, second)}) == 1
        for (one, _), (other, _) in zip(served[:8], served[8:], strict=True):
            assert one.extent.blocks == other.extent.blocks


async def test_prefill_ranks_stop_at_the_same_step_although_they_hear_of_a_cancel_at_different_ones():
    async with open_workers(tp=2) as [fast, slow], open_workers() as [decode]:
        slow.go.clear()
        sends = asyncio.gather(fast.prefill("request", 320), slow.prefill("request", 320))
        receiving = asyncio.create_task(answer(decode.receive("request", fast, 320)))
        await until(lambda: slow.steps and fast.engine.stats()["bytes_sent"])
        receiving.cancel()
        await until(lambda: not slow.engine.stats()["pending"])
        slow.go.set()
        assert [verdict.reason for verdict in await sends] == ["cancelled"] * 2
        assert fast.steps == slow.steps
        assert len(fast.steps) < 10 and await cancelled(receiving)


async def test_a_rank_whose_request_was_cancelled_serves_no_more():
    async with open_workers(tp=2) as [rank, _]:
        rank.go.clear()
        request = asyncio.create_task(answer(rank.reserve(90)))
        await until(lambda: rank.steps)
        request.cancel()
        rank.go.set()
        assert await cancelled(request)
        with pytest.raises(RuntimeError, match="may differ from the other ranks"):
            await answer(rank.reserve(90))
