"""Runs the requests one at a time, so that the same trace and seed give the same counts.

To tell what would have happened without the gate, it compares the pages as a transfer's first attempt left them:
an engine that trusts a success message would have cached exactly those bytes, in the same blocks.
"""

from __future__ import annotations

import asyncio
from contextlib import AsyncExitStack, ExitStack
from time import perf_counter
from typing import Any

from kvferry.engine import Engine, Extent, PrefixCache, Reason, Verdict
from kvferry.engine.cli.output import progress
from kvferry.engine.cli.replay.counts import ReplayCounts
from kvferry.engine.cli.replay.engines import ReplaySettings, WatchedFaults, open_side
from kvferry.engine.cli.replay.model import ExpectedKV, SyntheticModel
from kvferry.engine.cli.replay.trace import Trace, TraceRequest

_SILENT = None, Reason.CONTENT, Reason.COVERAGE  # any engine would notice the other failures


async def replay(trace: Trace, settings: ReplaySettings) -> dict[str, Any]:
    model = SyntheticModel(max(settings.prefill_ranks, settings.decode_ranks), trace.block_tokens)
    ranks = range(settings.decode_ranks)
    plans = [WatchedFaults(settings.chances, settings.seed * len(ranks) + rank) for rank in ranks]
    async with AsyncExitStack() as stack:
        prefill = await open_side(stack, model, settings, trace.longest_blocks, [None] * settings.prefill_ranks)
        decode = await open_side(stack, model, settings, settings.pool_blocks, [*plans])
        runner = RequestRunner(model, prefill, [DecodeRank(*each) for each in zip(decode, plans, strict=True)])
        counts, started = runner.counts, perf_counter()
        with progress(trace.requests, unit=" requests") as bar:
            for request in bar:
                await runner.run(request)
                bar.set_postfix_str(f"hit rate {counts.reused_tokens / counts.prompt_tokens:.1%}", refresh=False)
        for plan in plans:
            counts.faults += plan.injected
        return counts.summary(trace) | {
            "prefill_ranks": settings.prefill_ranks,
            "decode_ranks": settings.decode_ranks,
            "pool_tokens": settings.pool_blocks * trace.block_tokens,
            "transport": decode[0].stats()["transport"],
            "elapsed_s": round(perf_counter() - started, 3),
        }


class DecodeRank:
    def __init__(self, engine: Engine, faults: WatchedFaults) -> None:
        self.engine = engine
        self.cache = PrefixCache(engine.pool)
        self._faults = faults

    async def receive(
        self, id: str, extent: Extent, source: str, expected: ExpectedKV
    ) -> tuple[Verdict, set[int] | None]:
        """Also returns the blocks that were wrong when a repair began, if one did."""
        damaged: set[int] | None = None
        repairs, injected = self.engine.stats()["repairs"], self._faults.injected.total()

        def note_damage() -> None:
            nonlocal damaged
            if (
                damaged is None
                and self._faults.injected.total() > injected
                and self.engine.stats()["repairs"] > repairs
            ):
                damaged = expected.wrong(extent.blocks, extent.valid_tokens, len(extent.tokens))

        self._faults.on_chunk = note_damage
        return await self.engine.receive(id, extent, source=source), damaged


class RequestRunner:
    def __init__(self, model: SyntheticModel, prefill: list[Engine], decode: list[DecodeRank]) -> None:
        self.counts = ReplayCounts()
        self._model = model
        self._prefill = prefill
        self._decode = decode
        self._damaged: set[int] = set()  # rank 0's ids of the blocks that would be damaged without the gate

    async def run(self, request: TraceRequest) -> None:
        counts, size, length = self.counts, self._model.block_tokens, request.length
        id, tokens = f"request-{counts.requests}", self._model.tokens(request)
        offer = Extent(tokens, range(len(request.prefixes)), salt=b"")
        for engine in self._prefill:
            self._model.kv(request, engine.pool).write(offer.blocks)
        with ExitStack() as stack:
            extents = [stack.enter_context(rank.cache.reserve(tokens, salt=b"")) for rank in self._decode]
            expectations = [self._model.kv(request, rank.engine.pool) for rank in self._decode]
            held = list(zip(self._decode, extents, expectations, strict=True))
            reused = extents[0].valid_tokens

            def wrong(start: int, stop: int) -> set[int]:
                return set().union(*(expected.wrong(extent.blocks, start, stop) for _, extent, expected in held))

            counts.wrong_blocks_reused += len(wrong(0, reused))
            for _, extent, expected in held:
                expected.erase(extent.blocks, reused // size)

            started, source = perf_counter(), self._prefill[0].address
            sends = [engine.send(id, offer) for engine in self._prefill]
            results = await asyncio.gather(
                *(rank.receive(id, extent, source, expected) for rank, extent, expected in held)
            )
            counts.latencies_s.append(perf_counter() - started)

            damaged: set[int] = set()
            for (rank, extent, expected), (verdict, before_repair) in zip(held, results, strict=True):
                rank.cache.commit(extent, verdict)
                if verdict.reason in _SILENT:
                    damaged |= expected.wrong(extent.blocks, reused, length) if before_repair is None else before_repair
            admitted = extents[0].valid_tokens
            counts.wrong_blocks_admitted += len(wrong(reused, admitted))
            self._count_damage(
                extents[0].blocks, reused // size, {block for block in damaged if block < length // size}
            )

            if not verdict.verified:
                counts.refusals[str(verdict.reason)] += 1
                for rank, extent, expected in held:
                    expected.write(extent.blocks, admitted // size)
                    rank.cache.commit_computed(extent, start=admitted, end=length)
                for handle in sends:
                    handle.cancel()  # after a cut connection, the offer would wait for its lease
            for handle in sends:
                await handle
        counts.requests += 1
        counts.prompt_tokens += length
        counts.reused_tokens += reused
        counts.transferred_tokens += admitted - reused
        counts.recomputed_tokens += length - admitted
        counts.repairs += verdict.repairs
        counts.blocks_checked += -(-admitted // size)

    def _count_damage(self, blocks: list[int], hits: int, damaged: set[int]) -> None:
        """A request reused the first `hits` of its blocks. Without the gate, its `damaged` ones would be cached."""
        self.counts.poisoned_requests_without_gate += not self._damaged.isdisjoint(blocks[:hits])
        self.counts.damaged_blocks_without_gate += len(damaged)
        self._damaged.difference_update(blocks[hits:])
        self._damaged.update(blocks[position] for position in damaged)
