"""Instances that share their prefix caches, all in this process."""

import asyncio
import contextlib
import itertools
import tempfile
from dataclasses import dataclass

from oracle import Truth, bits
from support import SPEC, agreed, free_port, make_pool, prompt, shards

from kvferry.engine import Engine, PrefixCache, RankGroup

_IDS = itertools.count()


def truth_of(spec, tokens):
    """The KV of `prompt(length, seed)`, for any length."""
    return Truth(spec, len(tokens), tokens[0])


def flip(pool, block, group=None, row=0):
    """One bit of the last head that this pool holds of a block."""
    name = [b.name for b in pool.spec.buffers if b.name in pool.views and group in (None, b.group)][-1]
    bits(pool.views[name])[block, row, -1, 1] ^= 4


@dataclass
class Instance:
    engines: list
    caches: list

    @property
    def address(self):
        return self.engines[0].address

    @property
    def pools(self):
        return [engine.pool for engine in self.engines]

    def stat(self, name):
        return sum(engine.stats()[name] for engine in self.engines)

    def match(self, tokens, salt=b""):
        (found,) = {cache.match(tokens, salt=salt) for cache in self.caches}
        return found

    @contextlib.contextmanager
    def reserved(self, tokens, salt=b"", **options):
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(cache.reserve(tokens, salt=salt, **options)) for cache in self.caches]

    def compute(self, tokens, salt=b""):
        """Returns the block table, which is the same on every rank."""
        with self.reserved(tokens, salt) as extents:
            for cache, extent in zip(self.caches, extents, strict=True):
                truth_of(cache.pool.spec, tokens).write(cache.pool, extent, extent.valid_tokens)
                cache.commit_computed(extent, start=extent.valid_tokens, end=len(tokens))
        return extents[0].blocks

    async def fetch(self, tokens, sources, salt=b"", meanwhile=None, **options):
        """Commits the verdict, and checks that whatever it admits is exact."""
        name = f"fetch {next(_IDS)}"
        with self.reserved(tokens, salt, **options) as extents:
            handles = [e.fetch(name, extent, sources=sources) for e, extent in zip(self.engines, extents, strict=True)]
            if meanwhile is not None:
                await meanwhile(handles)
            verdict = await agreed(handles)
            for cache, extent, handle in zip(self.caches, extents, handles, strict=True):
                cache.commit(extent, handle.result())
                assert extent.valid_tokens == verdict.verified_tokens
                assert truth_of(cache.pool.spec, tokens).holds(cache.pool, extent, extent.valid_tokens)
        self.blocks = extents[0].blocks
        return verdict

    async def save(self, tokens, store, salt=b""):
        """What the cache holds of them."""
        name = f"save {next(_IDS)}"
        with self.reserved([*tokens, 0], salt) as extents:
            return await agreed(
                [e.send(name, extent, to=store) for e, extent in zip(self.engines, extents, strict=True)]
            )

    async def scrub(self):
        return await agreed([engine.scrub(cache) for engine, cache in zip(self.engines, self.caches, strict=True)])

    async def close(self):
        await asyncio.gather(*(engine.close() for engine in self.engines))


@contextlib.asynccontextmanager
async def open_instance(spec=SPEC, tp=1, stages=None, *, pool=None, share=True, **options):
    parts = shards(spec, tp, stages)
    async with contextlib.AsyncExitStack() as stack:
        leader = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/leader"
        if options.get("transport") == "tcp":
            leader = f"tcp://127.0.0.1:{free_port()}"
        instance = Instance([], [PrefixCache(make_pool(spec, shard=shard, **(pool or {}))) for shard in parts])
        for rank, cache in enumerate(instance.caches):
            group = RankGroup(rank, len(parts), leader) if len(parts) > 1 else None
            engine = Engine(cache.pool, group=group, share=cache if share else None, **{"timeout_s": 20, **options})
            instance.engines.append(await stack.enter_async_context(engine))
        yield instance


TOKENS = prompt(160)
