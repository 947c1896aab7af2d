"""One rank with its prefix cache, in this process or behind a `Remote`, and the checks that follow every failure."""

import asyncio
import itertools
import logging
import tempfile
import time
from logging.handlers import BufferingHandler

import seam.state
from oracle import Truth, bits, photograph, same
from remote import footprint, private_bytes
from support import BLOCK_BYTES, SPEC, make_pool, prompt, until

from kvferry.engine import Engine, PrefixCache
from kvferry.transport.faults import FaultPlan

PATIENCE_S = 120
"""Longer than any test waits, so that a transfer which ends has not merely timed out."""

PLANES = {
    "mapped": {},
    "staged": {"pool": {"wrapped": True}},
    "tcp": {"transport": "tcp"},
}
"""A sender's options for each way that bytes can take."""

_SEEDS = itertools.count(10**6)


class Script(FaultPlan):
    """The faults of the first chunks, in order."""

    def __init__(self, *kinds, delay_s=0.05):
        super().__init__({}, delay_s=delay_s)
        self.kinds = iter(kinds)

    def draw(self):
        return next(self.kinds, None)


class Party:
    """`send` and `receive` start at once, and return a future of the verdict. A seed decides tokens and KV."""

    def __init__(self):
        self.errors = BufferingHandler(1 << 30)
        self.errors.setLevel(logging.ERROR)
        self.handles = {}

    def keep_files_in(self, folder):
        tempfile.tempdir = str(folder)

    async def open(self, spec=SPEC, pool=None, **options):
        self.pool = make_pool(spec, **pool or {})
        self.cache, self.expected = PrefixCache(self.pool), photograph(self.pool)
        self.engine = Engine(self.pool, **{"timeout_s": PATIENCE_S, "chunk_bytes": BLOCK_BYTES} | options)
        logging.getLogger().addHandler(self.errors)
        await self.engine.start()
        return self.engine.address

    async def close(self):
        await self.engine.close()
        logging.getLogger().removeHandler(self.errors)

    def send(self, id, seed, length=128, ready=None):
        extent = self.cache.reserve(prompt(length, seed), salt=b"")
        Truth(self.pool.spec, length, seed).write(self.pool, extent, extent.valid_tokens)
        self._expect(extent, extent.valid_tokens)
        self.cache.commit_computed(extent, start=extent.valid_tokens, end=length)
        self.handles[id] = handle = self.engine.send(id, extent, ready=ready)

        async def finish():
            with extent:
                return await handle

        return asyncio.ensure_future(finish())

    def receive(self, id, seed, source, length=128):
        extent = self.cache.reserve(prompt(length, seed), salt=b"")
        self.handles[id] = handle = self.engine.receive(id, extent, source=source)

        async def finish():
            with extent:
                verdict = await handle
                self._expect(extent, extent.valid_tokens)
                self.cache.commit(extent, verdict)
                assert extent.valid_tokens == verdict.verified_tokens
                assert (extent.valid_tokens == length) == verdict.verified
                assert Truth(self.pool.spec, length, seed).holds(self.pool, extent, extent.valid_tokens), verdict
                return verdict

        return asyncio.ensure_future(finish())

    def _expect(self, extent, valid):
        """These blocks were the request's to write until now. Nothing else may change."""
        blocks = list(extent.blocks[valid // self.pool.block_tokens :])
        for name, view in self.pool.views.items():
            self.expected[name][blocks] = bits(view)[blocks]

    def queue(self, count, source):
        for number in range(count):
            self.engine.receive(f"queued-{number:0200}", None, source=source)

    def cancel(self, id):
        self.handles[id].cancel()

    def advance(self, id, tokens):
        self.handles[id].advance(tokens)

    def stats(self):
        return self.engine.stats()

    async def counts(self, name, least):
        await until(lambda: self.engine.stats()[name] >= least, 60)

    def cpu_s(self):
        return time.process_time()

    def holdings(self):
        return footprint(), private_bytes()

    async def audit(self, errors=0):
        """Other blocks are untouched, nothing is pinned or leaked, and no more errors were logged."""
        await until(lambda: not (stats := self.engine.stats())["pending"] and not stats["staging_used_bytes"], 60)
        await asyncio.sleep(0)
        assert same(photograph(self.pool), self.expected)
        assert self.cache.free_blocks == self.pool.num_blocks
        await until(lambda: not any(seam.state.holdings(self.engine).values()), 60)
        assert len(self.errors.buffer) <= errors, [self.errors.format(record) for record in self.errors.buffer]


async def request(prefill, decodes, id=None, length=128):
    """A fresh prompt for one receiver, or for a list of ranks. Returns their one verdict."""
    seed, decodes = next(_SEEDS), decodes if isinstance(decodes, list) else [decodes]
    id = id or f"request-{seed}"
    send = prefill.send(id, seed, length)
    verdict, *others = await asyncio.gather(*(rank.receive(id, seed, prefill.address, length) for rank in decodes))
    assert all(other == verdict for other in others)
    await send
    return verdict


async def aftermath(prefill, decodes, errors=0):
    """What must hold after any failure. `Party.receive` has checked the bytes that were admitted."""
    parties = [prefill, *(decodes if isinstance(decodes, list) else [decodes])]
    await asyncio.gather(*(party.audit(errors) for party in parties))
    verdict = await request(prefill, decodes)
    assert (verdict.verified, verdict.repairs) == (True, 0), verdict
    await asyncio.gather(*(party.audit(errors) for party in parties))


async def halfway(prefill, decode, id="A", seed=1, source=None):
    """A transfer of 8 blocks, paused once 3 have arrived. Returns the futures of both verdicts."""
    stats = decode.stats()
    before = (await stats if asyncio.isfuture(stats) else stats)["bytes_received"]
    futures = prefill.send(id, seed, ready=48), decode.receive(id, seed, source or prefill.address)
    await decode.counts("bytes_received", before + 3 * BLOCK_BYTES)
    return futures


async def soon(future, seconds=30):
    """Well before any timeout, however busy the machine is."""
    done, _ = await asyncio.wait([future := asyncio.ensure_future(future)], timeout=seconds)
    assert done, f"nothing happened for {seconds} s"
    return future.result()
