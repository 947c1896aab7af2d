"""Runs the requests one at a time, so that the same trace and seed give the same counts.

To tell what would have happened without the gate, it compares the pages as a transfer's first attempt left them:
an engine that trusts a success message would have cached exactly those bytes, in the same blocks.
"""

from __future__ import annotations

import asyncio
from contextlib import AsyncExitStack, ExitStack
from time import perf_counter
from typing import Any, NamedTuple

from kvferry.engine import Engine, Extent, Reason, Verdict
from kvferry.engine.cli.output import progress
from kvferry.engine.cli.replay.alone import reused_alone
from kvferry.engine.cli.replay.counts import ReplayCounts
from kvferry.engine.cli.replay.engines import DecodeRank, ReplaySettings, open_decode, open_prefill
from kvferry.engine.cli.replay.model import ExpectedKV, SyntheticModel
from kvferry.engine.cli.replay.trace import Trace, TraceRequest

_SILENT = None, Reason.CONTENT, Reason.COVERAGE  # any engine would notice the other failures


async def replay(trace: Trace, settings: ReplaySettings) -> dict[str, Any]:
    model = SyntheticModel(max(settings.prefill_ranks, settings.decode_ranks), trace.block_tokens)
    async with AsyncExitStack() as stack:
        prefill = await open_prefill(stack, model, settings, trace.longest_blocks)
        instances = [await open_decode(stack, model, settings, number) for number in range(settings.instances)]
        runner = RequestRunner(model, prefill, instances)
        counts, started = runner.counts, perf_counter()
        with progress(trace.requests, unit=" requests") as bar:
            for request in bar:
                await runner.run(request)
                bar.set_postfix_str(f"hit rate {counts.reused_tokens / counts.prompt_tokens:.1%}", refresh=False)
        elapsed_s, transport = perf_counter() - started, instances[0][0].engine.stats()["transport"]
    for instance in instances:
        for rank in instance:
            counts.faults += rank.faults.injected
    shared = settings.instances > 1
    alone = reused_alone(trace, settings.instances, settings.pool_blocks) if shared else counts.reused_tokens
    return counts.summary(trace) | {
        "reused_tokens_alone": alone,
        "hit_rate_alone": alone / counts.prompt_tokens,
        "instances": settings.instances,
        "prefill_ranks": settings.prefill_ranks,
        "decode_ranks": settings.decode_ranks,
        "pool_tokens": settings.pool_blocks * trace.block_tokens,
        "transport": transport,
        "elapsed_s": round(elapsed_s, 3),
    }


class RankRequest(NamedTuple):
    """One request on one decode rank."""

    rank: DecodeRank
    extent: Extent
    expected: ExpectedKV

    async def receive(self, id: str, source: str) -> tuple[Verdict, set[int] | None]:
        """Also returns the blocks that were wrong when a repair began, if one did."""
        engine, faults, extent = self.rank.engine, self.rank.faults, self.extent
        damaged: set[int] | None = None
        repairs, injected = engine.stats()["repairs"], faults.injected.total()

        def note_damage() -> None:
            nonlocal damaged
            if damaged is None and faults.injected.total() > injected and engine.stats()["repairs"] > repairs:
                damaged = self.expected.wrong(extent.blocks, extent.valid_tokens, len(extent.tokens))

        faults.on_chunk = note_damage
        verdict = await engine.receive(id, extent, source=source)
        faults.on_chunk = None
        return verdict, damaged


class RequestRunner:
    """The instances take turns. Each looks in its own cache, then in its peers', and gets the rest from prefill."""

    def __init__(self, model: SyntheticModel, prefill: list[Engine], instances: list[list[DecodeRank]]) -> None:
        self.counts = ReplayCounts()
        self._model = model
        self._prefill = prefill
        self._instances = instances
        # For each instance, rank 0's ids of the blocks that would be damaged without the gate.
        self._damaged: list[set[int]] = [set() for _ in instances]

    async def run(self, request: TraceRequest) -> None:
        counts, size, length = self.counts, self._model.block_tokens, request.length
        id, tokens = f"request-{counts.requests}", self._model.tokens(request)
        turn = counts.requests % len(self._instances)
        peers = [instance[0].engine.address for instance in self._instances[turn + 1 :] + self._instances[:turn]]
        with ExitStack() as stack:
            held = [
                RankRequest(
                    rank,
                    stack.enter_context(rank.cache.reserve(tokens, salt=b"")),
                    self._model.kv(request, rank.engine.pool),
                )
                for rank in self._instances[turn]
            ]
            extent = held[0].extent
            local = extent.valid_tokens
            counts.wrong_blocks_reused += _count_wrong(held, 0, local)

            fetch_s = await self._fetch(f"{id}-fetch", held, peers) if peers else 0.0
            reused = min(extent.valid_tokens, (length - 1) // size * size)  # a model must compute the last token
            receive_s, damaged = await self._receive(id, request, held)
            admitted = extent.valid_tokens
            counts.wrong_blocks_admitted += _count_wrong(held, local, admitted)
            self._count_damage(self._damaged[turn], extent.blocks, local // size, damaged)

            if admitted < length:
                for rank, own, expected in held:
                    expected.write(own.blocks, admitted // size)
                    rank.cache.commit_computed(own, start=admitted, end=length)
        counts.requests += 1
        counts.prompt_tokens += length
        counts.reused_tokens += reused
        counts.fetched_tokens += reused - local
        counts.transferred_tokens += admitted - reused
        counts.recomputed_tokens += length - admitted
        counts.blocks_checked += -(-admitted // size)
        counts.latencies_s.append(fetch_s + receive_s)

    async def _fetch(self, id: str, held: list[RankRequest], peers: list[str]) -> float:
        """Returns its seconds."""
        self._erase_the_rest(held)
        started = perf_counter()
        verdicts = await asyncio.gather(*(rank.engine.fetch(id, extent, sources=peers) for rank, extent, _ in held))
        elapsed_s = perf_counter() - started
        for (rank, extent, _), verdict in zip(held, verdicts, strict=True):
            rank.cache.commit(extent, verdict)
        self.counts.repairs += verdict.repairs
        return elapsed_s

    async def _receive(self, id: str, request: TraceRequest, held: list[RankRequest]) -> tuple[float, set[int]]:
        """Returns its seconds, and the positions of the full blocks that its first attempt left wrong."""
        offer = Extent(held[0].extent.tokens, range(len(request.prefixes)), salt=b"")
        for engine in self._prefill:
            self._model.kv(request, engine.pool).write(offer.blocks)
        self._erase_the_rest(held)
        started, source = perf_counter(), self._prefill[0].address
        sends = [engine.send(id, offer) for engine in self._prefill]
        results = await asyncio.gather(*(each.receive(id, source) for each in held))
        elapsed_s = perf_counter() - started

        damaged: set[int] = set()
        for (rank, extent, expected), (verdict, before_repair) in zip(held, results, strict=True):
            if verdict.reason in _SILENT:
                lacked = extent.valid_tokens, request.length
                damaged |= expected.wrong(extent.blocks, *lacked) if before_repair is None else before_repair
            rank.cache.commit(extent, verdict)
        self.counts.repairs += verdict.repairs
        if not verdict.verified:
            self.counts.refusals[str(verdict.reason)] += 1
            for handle in sends:
                handle.cancel()  # after a cut connection, the offer would wait for its lease
        for handle in sends:
            await handle
        return elapsed_s, {block for block in damaged if block < request.length // self._model.block_tokens}

    def _erase_the_rest(self, held: list[RankRequest]) -> None:
        for _, extent, expected in held:
            expected.erase(extent.blocks, -(-extent.valid_tokens // self._model.block_tokens))

    def _count_damage(self, cached: set[int], blocks: list[int], hits: int, damaged: set[int]) -> None:
        """A request reused the first `hits` of its blocks. Without the gate, its `damaged` ones would be cached."""
        self.counts.poisoned_requests_without_gate += not cached.isdisjoint(blocks[:hits])
        self.counts.damaged_blocks_without_gate += len(damaged)
        cached.difference_update(blocks[hits:])
        cached.update(blocks[position] for position in damaged)


def _count_wrong(held: list[RankRequest], start: int, stop: int) -> int:
    """The blocks that are wrong on any rank."""
    return len(set().union(*(expected.wrong(extent.blocks, start, stop) for _, extent, expected in held)))
