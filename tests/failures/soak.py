"""Random requests between real processes, which are killed, frozen, cancelled and fed faults meanwhile.

    PYTHONPATH=tests python tests/failures/soak.py SECONDS [--seed N] [--rate REQUESTS_PER_SECOND]

It fails if a wrong byte is admitted, ranks disagree, a transfer hangs, an error is logged, or a process
that lived through the run holds more at the end than after the warm-up. The seed fixes the draws, not the timing.
"""

import argparse
import asyncio
import itertools
import json
import logging
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import NamedTuple

import pytest
import seam.copies
import uvloop
from oracle import Truth
from remote import Died, Remote, footprint, private_bytes
from support import BLOCK_BYTES, SPEC, make_pool, prompt

from kvferry.engine import Engine, PrefixCache, RankGroup, Shard
from kvferry.transport.faults import KINDS, FaultPlan

TIMEOUT_S = 1.5
LONGEST_FREEZE_S = 4.5  # long enough for the other ranks to give rank 0 up
HANG_S = 30
IN_FLIGHT = 24
MAX_TOKENS = 256
CHANCES = dict.fromkeys(KINDS, 0.015) | {"disconnect": 0.002}
HEAP_SLACK_BYTES = 8 << 20  # caches of descriptor tables are still filling
REMEMBERED_BYTES = 1024  # an engine keeps its last 65,536 ids, to refuse a repeat


class Request(NamedTuple):
    id: str
    length: int
    family: int  # prompts of one family are prefixes of each other
    stepwise: bool  # a streamed send, and a queued receive


class Rank:
    """One process. Its pool and its prefix cache outlive its engines."""

    def __init__(self, shard, wrapped, threaded, seed):
        if threaded:  # or chunks this small would never reach the copying thread
            seam.copies.copy_on_the_thread(pytest.MonkeyPatch())
        self.pool = make_pool(num_blocks=IN_FLIGHT * MAX_TOKENS // 16, shard=shard, wrapped=wrapped)
        self.cache = PrefixCache(self.pool)
        self.faults = FaultPlan(CHANCES, seed, delay_s=0.02)
        self.rng = random.Random(seed)
        self.errors = BufferingHandler(1 << 30)
        self.errors.setLevel(logging.ERROR)
        logging.getLogger().addHandler(self.errors)
        self.engine = None

    async def open(self, **options):
        self.engine = Engine(self.pool, timeout_s=TIMEOUT_S, chunk_bytes=2 * BLOCK_BYTES, faults=self.faults, **options)
        await self.engine.start()

    async def close(self):
        if self.engine is not None:
            await self.engine.close()

    def broken(self):
        return self.engine.broken

    def allow_faults(self, allowed):
        self.faults.limit = None if allowed else 0

    async def prefill(self, request, cancel_s):
        truth, tally = Truth(SPEC, request.length, request.family), Counter()
        with self.cache.reserve(prompt(request.length, request.family), salt=b"") as extent:
            self._compute(truth, extent, request.length // 2 if request.stepwise else request.length)
            handle = self.engine.send(
                request.id, extent, ready=min(extent.valid_tokens, request.length), meta=request.id
            )
            if request.stepwise:
                await asyncio.sleep(self.rng.random() * 0.02)
                self._compute(truth, extent, request.length)
                handle.advance(request.length)
            return await self._finish(handle, cancel_s), tally

    async def decode(self, request, cancel_s, source):
        truth = Truth(SPEC, request.length, request.family)
        with self.cache.reserve(prompt(request.length, request.family), salt=b"") as extent:
            cached = extent.valid_tokens
            handle = self.engine.receive(request.id, None if request.stepwise else extent, source=source)
            if request.stepwise:
                await asyncio.sleep(self.rng.random() * 0.02)
                with suppress(RuntimeError):  # the engine is closing, and the receive ends with it
                    handle.start(extent)
                    await self._finish(handle, cancel_s)
                    self.cache.commit(extent, handle.result())
                verdict = await handle
            else:
                self.cache.commit(extent, verdict := await self._finish(handle, cancel_s))
            assert truth.holds(self.pool, extent, extent.valid_tokens), f"wrong bytes were admitted: {verdict}"
            assert not verdict.verified or (verdict.meta, extent.valid_tokens) == (request.id, request.length)
            tally = Counter(tokens_reused=cached, tokens_admitted=extent.valid_tokens - cached)
            if self.rng.random() < 0.5:
                self._compute(truth, extent, request.length)
            tally.update({f"fault {kind}": count for kind, count in self.faults.injected.items()})
            self.faults.injected.clear()
            return verdict, tally

    def _compute(self, truth, extent, end):
        if (start := extent.valid_tokens) < end:
            truth.write(self.pool, extent, start, end)
            self.cache.commit_computed(extent, start=start, end=end)

    async def _finish(self, handle, cancel_s):
        with suppress(TimeoutError):
            async with asyncio.timeout(cancel_s):
                await handle
        return handle.result()

    def audit(self):
        """With nothing in flight: what the process holds, and its heap."""
        stats = self.engine.stats()
        assert not self.errors.buffer, [self.errors.format(record) for record in self.errors.buffer]
        assert (stats["pending"], self.cache.free_blocks) == (0, self.pool.num_blocks)
        return (*footprint(), stats["staging_used_bytes"]), private_bytes()


@dataclass(eq=False)
class Side:
    name: str
    size: int
    wrapped: bool
    transport: str
    mortal: tuple = ()  # the other ranks live through the run, so that what they leak adds up
    ranks: dict = field(default_factory=dict)
    up: bool = False
    disturbed: bool = False
    requests: int = 0


class Soak:
    def __init__(self, folder, seed):
        self.folder = folder
        self.rng = random.Random(seed)
        self.ids = itertools.count()
        self.in_flight = 0
        self.longest_s = 0.0
        self.tally = Counter()
        self.prefills = [
            Side("p1", 1, False, "auto"),
            Side("p2", 2, True, "auto", mortal=(0,)),
            Side("p3", 2, False, "tcp", mortal=(1,)),
        ]
        self.decodes = [
            Side("d1", 1, True, "auto"),
            Side("d2", 2, False, "auto", mortal=(0,)),
            Side("d3", 3, False, "auto", mortal=(1, 2)),
        ]
        self.sides = self.prefills + self.decodes

    def address(self, side):
        return f"ipc://{self.folder}/{side.name}"

    async def restart(self, side):
        """New engines on every rank, at the same addresses, and new processes for the dead."""
        side.up = False
        await asyncio.gather(*(rank.close() for rank in side.ranks.values()))
        for number in set(range(side.size)) - side.ranks.keys():
            threaded = (number + self.sides.index(side)) % 2
            side.ranks[number] = Remote(
                Rank, Shard(number, side.size), side.wrapped, threaded, self.rng.getrandbits(32)
            )
        await asyncio.gather(
            *(
                rank.open(
                    group=RankGroup(number, side.size, self.address(side)),
                    listen=f"{self.address(side)}-{number}" if number else None,
                    transport=side.transport,
                )
                for number, rank in side.ranks.items()
            )
        )
        side.up = True

    async def request(self, prefill, decode, *, calm=False):
        rng, number, began_s = self.rng, next(self.ids), time.monotonic()
        family = 10**9 + number if calm else number // 4 + rng.randrange(8)
        request = Request(f"request-{number}", rng.randint(1, MAX_TOKENS), family, rng.random() < 0.25)
        ranks = [*prefill.ranks.values(), *decode.ranks.values()]
        cancels = {} if calm or rng.random() > 0.1 else {rng.choice(ranks): rng.random() ** 3 * 0.02}
        sends = [rank.prefill(request, cancels.get(rank)) for rank in prefill.ranks.values()]
        receives = [rank.decode(request, cancels.get(rank), self.address(prefill)) for rank in decode.ranks.values()]
        prefill.requests, decode.requests = prefill.requests + 1, decode.requests + 1
        _, hung = await asyncio.wait(sends + receives, timeout=HANG_S)
        assert not hung, f"{request} from {prefill.name} to {decode.name} hangs"
        self.longest_s = max(self.longest_s, time.monotonic() - began_s)
        for answers in sends, receives:
            results = [answer.result() for answer in answers if not isinstance(answer.exception(), Died)]
            reasons = {verdict.reason for verdict, _ in results}
            assert len(reasons) == 1 or "rank_lost" in reasons, f"ranks disagree on {request}: {results}"
        verdict, first = results[0]
        self.tally.update({"requests": 1, f"verdict {verdict.reason or 'verified'}": 1, "repairs": verdict.repairs})
        self.tally.update(first)
        for _, tally in results[1:]:
            self.tally.update({name: count for name, count in tally.items() if name.startswith("fault")})
        return verdict

    async def load(self, tasks, seconds, rate):
        ends_s = time.monotonic() + seconds
        while time.monotonic() < ends_s:
            await asyncio.sleep(self.rng.expovariate(rate))
            if self.in_flight < IN_FLIGHT:
                self.in_flight += 1
                tasks.create_task(self._one())

    async def _one(self):
        await self.request(*(self.rng.choice([s for s in sides if s.up]) for sides in (self.prefills, self.decodes)))
        self.in_flight -= 1

    async def chaos(self, tasks, seconds):
        ends_s, kills = time.monotonic() + seconds, itertools.cycle([True, False])
        while time.monotonic() < ends_s:
            await asyncio.sleep(self.rng.expovariate(1.0) if seconds > 10 else seconds / 4)
            kill = next(kills)
            if sides := [side for side in self.sides if not side.disturbed and (side.mortal or not kill)]:
                side = self.rng.choice(sides)
                side.disturbed = True
                tasks.create_task(self._kill(side) if kill else self._freeze(side, min(seconds / 2, LONGEST_FREEZE_S)))

    async def _kill(self, side):
        self.tally["SIGKILL"] += 1
        side.ranks[victim := self.rng.choice(side.mortal)].freeze()  # so that it dies with work in hand
        await asyncio.sleep(self.rng.random() * 0.1)
        side.ranks.pop(victim).kill()
        await asyncio.sleep(self.rng.random() * 0.2)
        await self.restart(side)
        side.disturbed = False

    async def _freeze(self, side, longest_s):
        self.tally["SIGSTOP"] += 1
        rank = side.ranks[self.rng.randrange(side.size)]
        rank.freeze()
        await asyncio.sleep(self.rng.random() ** 3 * longest_s)
        rank.thaw()
        await self.mend(side)
        side.disturbed = False

    async def mend(self, side):
        if any(await asyncio.gather(*(rank.broken() for rank in side.ranks.values()))):
            self.tally["groups that gave a frozen rank up"] += 1
            await self.restart(side)

    async def storm(self, seconds, rate):
        await self.everywhere("allow_faults", True)
        async with asyncio.TaskGroup() as tasks:
            await asyncio.gather(self.load(tasks, seconds, rate), self.chaos(tasks, seconds))

    async def calm(self):
        """Without faults, every pair works again. Then the audit of each process that is never killed."""
        await self.everywhere("allow_faults", False)
        for pair in itertools.product(self.prefills, self.decodes):
            for _ in range(5):  # a busy machine can miss a timeout this short
                await asyncio.gather(*map(self.mend, pair))
                if verdict := await self.request(*pair, calm=True):
                    break
            assert verdict.verified, verdict
        await self.everywhere("audit")
        return await self.audits()

    async def audits(self):
        await asyncio.sleep(0.3)
        steady = [(side, number) for side in self.sides for number in side.ranks if number not in side.mortal]
        return {(side, number): await side.ranks[number].audit() for side, number in steady}

    async def everywhere(self, name, *arguments):
        await asyncio.gather(*(getattr(rank, name)(*arguments) for side in self.sides for rank in side.ranks.values()))

    async def run(self, seconds, rate):
        await asyncio.gather(*map(self.restart, self.sides))
        await self.storm(seconds / 10, rate)
        before = await self.calm()
        await self.storm(seconds * 9 / 10, rate)
        after = await self.calm()
        report = {}
        for (side, number), (held, heap) in before.items():
            for _ in range(30):  # a link to a dead peer takes a moment to go
                if grown := any(now > then for now, then in zip(after[side, number][0], held, strict=True)):
                    after = await self.audits()
            held_after, heap_after = after[side, number]
            assert not grown, f"rank {number} of {side.name} held {held}, and now {held_after}"
            assert heap_after - heap < HEAP_SLACK_BYTES + side.requests * REMEMBERED_BYTES, (
                side.name,
                heap,
                heap_after,
            )
            report[f"{side.name} rank {number}"] = (
                f"{held} -> {held_after}, heap {(heap_after - heap) / 2**20:+.1f} MiB"
            )
        await self.everywhere("close")
        assert not list(Path(self.folder).iterdir())
        return dict(sorted(self.tally.items())) | {
            "longest request, s": round(self.longest_s, 1),
            "descriptors, threads, tasks, shared bytes, staging in use": report,
        }


async def soak(seconds, seed=0, rate=25):
    with tempfile.TemporaryDirectory() as folder:
        run = Soak(folder, seed)
        try:
            return await run.run(seconds, rate)
        finally:
            for side in run.sides:
                for rank in side.ranks.values():
                    rank.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seconds", type=float)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rate", type=float, default=25)
    print(json.dumps(uvloop.run(soak(**vars(parser.parse_args()))), indent=2))
