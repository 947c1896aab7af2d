"""Ranks that restart, cancel or claim in an awkward order."""

import asyncio
import contextlib
import threading

import pytest
from oracle import Truth
from support import SPEC, Side, agreed, ferry, make_extent, make_pool, open_side, prompt, until

from kvferry.engine import BlockingEngine, Engine, RankGroup, Shard

TOKENS, TRUTH = prompt(100), Truth(SPEC, 100)


@pytest.fixture
def rank(tmp_path):
    def make(number, kind=Engine, spec=SPEC):
        return kind(make_pool(spec, shard=Shard(number, 2)), group=RankGroup(number, 2, f"ipc://{tmp_path}/leader"))

    return make


@pytest.mark.parametrize("old_leader", ["broken", "still whole", "of another model"])
async def test_a_rank_that_restarts_before_the_old_rank_0_has_gone_joins_the_new_one(rank, old_leader):
    spec = SPEC.with_model("old@1") if old_leader == "of another model" else SPEC
    async with open_side() as prefill, rank(0, spec=spec) as old_0, rank(1, spec=spec) as old_1:
        await until(lambda: old_1.incarnation)
        if old_leader == "broken":
            await old_1.close()
            await until(lambda: old_0.broken)
        async with rank(1) as new_1:
            await until(lambda: new_1.broken)
            assert await new_1.settle([]) == []
            await old_0.close()
            await until(lambda: not new_1.broken)
            async with rank(0) as new_0:
                assert await ferry(prefill, Side([new_0, new_1]))
                assert await asyncio.gather(new_0.settle([]), new_1.settle([])) == [[], []]
                assert not new_0.broken


@contextlib.contextmanager
def frozen(engine):
    """A blocking engine whose thread is held, so that it reads no frame and fires no timer."""
    held, thaw = threading.Event(), threading.Event()
    engine.observe(lambda report: report.id == "freeze" and (held.set(), thaw.wait()))
    threading.Thread(target=engine.send("freeze", make_extent(engine.pool, [])).cancel).start()
    held.wait()
    try:
        yield
    finally:
        thaw.set()


@pytest.mark.parametrize("role", ["send", "receive"])
async def test_a_cancel_does_not_wait_for_a_rank_0_that_is_not_up(rank, role):
    async with open_side() as prefill, rank(1) as follower:
        extent = make_extent(follower.pool, TOKENS)
        handle = follower.send("a", extent) if role == "send" else follower.receive("a", extent, source=prefill.address)
        handle.cancel()
        await until(handle.done, 20)
        assert handle.result().reason == "cancelled"
        async with rank(0) as leader:
            extent = make_extent(leader.pool, TOKENS)
            late = leader.send("a", extent) if role == "send" else leader.receive("a", extent, source=prefill.address)
            assert (await late).reason == "cancelled"
            assert await ferry(prefill, Side([leader, follower]), "b")


@pytest.mark.parametrize("voted", [False, True], ids=["before its vote", "after both said yes"])
async def test_a_cancel_does_not_wait_for_a_frozen_rank_0_and_the_ranks_still_agree(rank, voted):
    async with open_side() as prefill, rank(1) as follower:
        with rank(0, BlockingEngine) as leader:
            prefill.send("a", prefill.extents(TOKENS, TRUTH))
            first = leader.receive("a", make_extent(leader.pool, TOKENS), source=prefill.address)
            await until(lambda: leader.stats()["bytes_received"] and follower.incarnation)
            await asyncio.sleep(0.1)
            with frozen(leader):
                handle = follower.receive("a", make_extent(follower.pool, TOKENS), source=prefill.address)
                if voted:
                    await until(lambda: follower.stats()["bytes_received"])
                    await asyncio.sleep(0.1)
                handle.cancel()
                await until(handle.done, 20)
            await until(first.done)
            assert [(each.result().reason, each.result().verified_tokens) for each in (handle, first)] == [
                ("cancelled", 0)
            ] * 2
            await asyncio.sleep(0.1)
            assert not leader.broken


@pytest.mark.parametrize("late_rank", [False, True], ids=["offered on both ranks", "not yet on rank 1"])
async def test_a_duplicate_receiver_does_not_end_the_rightful_ones_transfer(late_rank):
    async with open_side(tp=2) as prefill, open_side(tp=2) as rightful, open_side() as duplicate:
        assert await ferry(prefill, rightful, "meet")
        assert await ferry(prefill, duplicate, "meet too")
        sources, extents = prefill.extents(TOKENS, TRUTH), rightful.extents(TOKENS)
        sends = [prefill.engines[n].send("a", sources[n]) for n in range(1 if late_rank else 2)]
        first = rightful.engines[0].receive("a", extents[0], source=prefill.address)  # it reads from rank 0 alone
        await until(lambda: TRUTH.holds(rightful.pools[0], extents[0]))
        assert (
            await agreed(duplicate.receive("a", duplicate.extents(TOKENS), prefill.address))
        ).reason == "duplicate_id"
        await asyncio.sleep(0.1)
        sends += [prefill.engines[1].send("a", sources[1])] if late_rank else []
        assert await agreed([first, rightful.engines[1].receive("a", extents[1], source=prefill.address)])
        assert await agreed(sends)
        assert rightful.holds(TRUTH, extents)
