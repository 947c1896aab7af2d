"""Ranks that run out of step, cancel, or die, and must still reach one verdict."""

import asyncio
import random
from collections import Counter
from contextlib import ExitStack

import pytest
import seam.bugs
import seam.copies
import seam.limits
import seam.state
from oracle import Truth
from party import PATIENCE_S, aftermath, request, soon
from support import BLOCK_BYTES, SPEC, make_pool, prompt, until

from kvferry.engine import BlockingEngine, PrefixCache, RankGroup, Shard
from kvferry.transport.faults import FaultPlan

PROMPTS = [prompt(64, seed) for seed in range(12)]


@pytest.mark.parametrize("deaf", [0, 2])
async def test_four_ranks_out_of_step_admit_a_and_reject_what_one_never_heard_of(cast, deaf):
    prefill, ranks = await cast.here(), await cast.group(*[cast.apart] * 4, timeout_s=2)
    while not await request(prefill, ranks):  # a busy machine may need longer than that to connect
        pass
    sent, received = {"A": prefill.send("A", 1), "B": prefill.send("B", 2)}, {"A": [], "B": []}
    for turn in range(2):
        for number, rank in enumerate(ranks):
            if (id := "AB"[(number + turn) % 2]) == "A" or number != deaf:
                received[id].append(rank.receive(id, 1 if id == "A" else 2, prefill.address))
        await asyncio.sleep(0.02)
    assert all(await asyncio.gather(sent["A"], *received["A"]))
    first, *others = await soon(asyncio.gather(*received["B"]))
    assert (first.reason, first.verified_tokens, (await sent["B"]).reason) == ("timeout", 0, "timeout")
    assert f"ranks [{deaf}] did not vote on 'B'" in first.detail
    assert [*others, await ranks[deaf].receive("B", 2, prefill.address)] == [first] * 3
    await aftermath(prefill, ranks)


async def test_a_rank_that_dies_after_voting_leaves_one_verdict(cast):
    prefill, (leader, mortal, slow) = await cast.here(), await cast.group(cast.here, cast.apart, cast.here)
    sent = prefill.send("A", 1)
    first = leader.receive("A", 1, prefill.address)
    mortal.receive("A", 1, prefill.address).cancel()  # only this test's wait for it
    await until(lambda: seam.state.ballots_counted(leader.engine) == [2], 60)
    mortal.kill()
    verdicts = await soon(asyncio.gather(first, slow.receive("A", 1, prefill.address)))
    assert verdicts[0] == verdicts[1]
    assert verdicts[0].reason in (None, "rank_lost")
    await soon(sent)
    await asyncio.gather(leader.audit(), slow.audit())
    await aftermath(prefill, await cast.here())


async def test_a_rank_gives_up_a_frozen_rank_0_and_admits_nothing(cast, monkeypatch):
    prefill, (leader, rank) = await cast.here(), await cast.group(cast.apart, cast.here, timeout_s=1)
    while not await request(prefill, [leader, rank]):
        pass
    seam.limits.give_up_rank_0_after(monkeypatch, 0.1)
    leader.freeze()
    sent, verdict = prefill.send("A", 1), await soon(rank.receive("A", 1, prefill.address))
    assert (verdict.reason, verdict.verified_tokens, rank.engine.broken) == ("rank_lost", 0, True)
    assert not await soon(sent)
    leader.thaw()
    assert not await soon(leader.receive("A", 1, prefill.address))
    await asyncio.gather(leader.audit(), rank.audit())
    await aftermath(prefill, await cast.here())


async def test_1000_requests_cancelled_anywhere_end_once_and_alike(cast, monkeypatch):
    seam.copies.copy_on_the_thread(monkeypatch)
    faults = FaultPlan({"delay": 0.3}, delay_s=0.002)
    prefill, ranks = await cast.here(pool={"wrapped": True}), await cast.group(cast.here, cast.here, faults=faults)
    rng, reports, states = random.Random(0), [], Counter()
    for party in prefill, *ranks:
        party.engine.observe(reports.append)

    async def one(id, seed):
        if queued := seed % 4 == 0:
            futures = [rank.engine.receive(id, None, source=prefill.address) for rank in ranks]
            handles = list(futures)
        else:
            futures = [rank.receive(id, seed, prefill.address, 32) for rank in ranks[: 1 if seed % 4 == 1 else 2]]
            handles = [rank.handles[id] for rank in ranks[: len(futures)]]
        sent = prefill.send(id, seed, 32)
        await asyncio.sleep(rng.random() ** 2 * 0.01)
        rng.choice([*handles, prefill.handles[id]]).cancel()
        if len(futures) == 1:  # the first rank was waiting at the barrier
            futures.append(ranks[1].receive(id, seed, prefill.address, 32))
        first, second = await asyncio.gather(*futures)
        assert first == second
        assert {first.reason, (await sent).reason} <= ({"cancelled"} if queued else {None, "cancelled"})

    for batch in range(0, 1000, 5):
        await soon(asyncio.gather(*(one(f"r{seed}", seed) for seed in range(batch, batch + 5))))
    assert Counter(report.id for report in reports) == {f"r{seed}": 3 for seed in range(1000)}
    for report in reports:
        states.update(state for state, _, _ in report.phases if not report.verdict)
    assert states.keys() >= {"queued", "copying", "draining", "voted"}
    await aftermath(prefill, ranks)


class Scheduler:
    """A rank with no loop of its own, as in a serving stack's worker."""

    def __init__(self, rank, size, leader, faults=None, alone=False):
        if alone:  # a planted bug, which the tests must notice
            seam.bugs.skip_the_vote(pytest.MonkeyPatch())
        self.cache = PrefixCache(pool := make_pool(shard=Shard(rank, size), num_blocks=24))
        options = {"max_repairs": 0, "chunk_bytes": BLOCK_BYTES // 4, "timeout_s": PATIENCE_S}
        self.engine = BlockingEngine(pool, group=RankGroup(rank, size, leader), faults=faults, **options)
        self.pending = {}

    def begin(self, id, seed, length, source):
        stack = ExitStack()
        extent = stack.enter_context(self.cache.reserve(PROMPTS[seed][:length], salt=b""))
        self.pending[self.engine.receive(id, extent, source=source)] = stack, extent, seed
        return extent.valid_tokens, list(extent.blocks)

    def step(self, wait=False):
        """Commit what every rank has finished. Returns that, and all that can be seen of the tree."""
        ended = []
        for handle in self.pending if wait else ():
            handle.result()
        for handle in self.engine.settle(self.pending):
            stack, extent, seed = self.pending.pop(handle)
            with stack:
                self.cache.commit(extent, verdict := handle.result())
                assert Truth(SPEC, len(extent.tokens), seed).holds(self.cache.pool, extent, extent.valid_tokens)
            ended.append((handle.id, verdict))
        return ended, [self.cache.match(tokens, salt=b"") for tokens in PROMPTS], self.cache.free_blocks


async def everywhere(ranks, name, *arguments):
    return await asyncio.gather(*(getattr(rank, name)(*arguments) for rank in ranks))


@pytest.mark.parametrize(("dissenter", "alone"), [(0, False), (2, False), (2, True)])
async def test_one_blocking_ranks_no_is_every_ranks_no(cast, dissenter, alone):
    prefill, leader = await cast.here(), f"ipc://{cast.folder}/leader"
    faults = {dissenter: FaultPlan({"flip_bit": 1.0}, limit=1)}
    ranks = [cast.process(Scheduler, rank, 3, leader, faults.get(rank), alone) for rank in range(3)]
    sent = prefill.send("A", 1, 64, ready=63)
    await everywhere(ranks, "begin", "A", 1, 64, prefill.address)
    await prefill.counts("bytes_sent", 63 * SPEC.bytes_per_token)
    prefill.advance("A", 64)
    first, *others = await everywhere(ranks, "step", True)
    assert (others == [first] * 2) != alone
    if not alone:
        [(_, verdict)], matches, free_blocks = first
        assert (verdict.reason, (await sent).reason, matches[1], free_blocks) == ("content", "content", 0, 24)
        assert {item.rank for item in verdict.evidence} == {dissenter}
        sent = prefill.send("B", 1, 64)
        await everywhere(ranks, "begin", "B", 1, 64, prefill.address)
        assert [matches[1] for _, matches, _ in await everywhere(ranks, "step", True)] == [64] * 3
        assert await sent
        await prefill.audit()


async def test_trees_are_identical_after_each_of_1000_steps(cast):
    prefill, leader = await cast.here(pool={"num_blocks": 256}), f"ipc://{cast.folder}/leader"
    plans = [FaultPlan({"delay": 0.2, "flip_bit": 0.02}, rank, delay_s=0.002 * (1 + rank)) for rank in range(2)]
    ranks = [cast.process(Scheduler, rank, 2, leader, plan) for rank, plan in enumerate(plans)]
    rng, sends, verdicts, hits = random.Random(0), [], [], 0
    for step in range(1000):
        if len(sends) - len(verdicts) < 5 and rng.random() < 0.4:
            id, seed, length = str(step), rng.randrange(12), rng.randint(1, 64)
            sends.append(prefill.send(id, seed, length))
            first, second = await everywhere(ranks, "begin", id, seed, length, prefill.address)
            hits += first[0] > 0
        else:
            first, second = await everywhere(ranks, "step", len(sends) - len(verdicts) == 5)
            verdicts += [verdict for _, verdict in first[0]]
        assert first == second, step
    assert hits
    assert {verdict.reason for verdict in verdicts} == {None, "content"}
    assert [free_blocks for _, _, free_blocks in await everywhere(ranks, "step", True)] == [24, 24]
    await soon(asyncio.gather(*sends))
    await aftermath(prefill, await cast.here())
