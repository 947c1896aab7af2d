"""Pools, extents and groups of engines for tests, through the public API."""

import asyncio
import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import torch
from oracle import Truth, scramble

from kvferry.engine import Buffer, CacheSpec, Engine, Extent, Group, KVPool, RankGroup, Shard

SPEC = CacheSpec.attention(model="tiny@1", layers=2, kv_heads=4, head_dim=16, dtype=torch.bfloat16)
BLOCK_BYTES = 16 * SPEC.bytes_per_token
"""As `chunk_bytes`, this makes each block of SPEC a chunk of its own."""


def spec_with(*groups):
    """A layer of two small buffers for each group."""
    buffers = [
        Buffer(f"{layer}.{role}", layer, group.name, 4, width, torch.float16)
        for layer, group in enumerate(groups)
        for role, width in (("a", 8), ("b", 3))
    ]
    return CacheSpec("mixed@1", buffers, groups)


WINDOWED = spec_with(Group("full"), Group("window", "window", 32))
RECURRENT = spec_with(Group("full"), Group("state", "state"))


def make_pool(spec=SPEC, num_blocks=64, block_tokens=16, *, wrapped=False, seed=None, **options):
    """A pool full of noise. A wrapped one has private tensors, so its bytes go through staging."""
    pool = KVPool.allocate(spec, num_blocks=num_blocks, block_tokens=block_tokens, **options)
    if wrapped:
        views = {name: view.clone() for name, view in pool.views.items()}
        pool = KVPool.wrap(spec, views, shard=pool.shard, block_tokens=block_tokens)
    return scramble(pool, random.getrandbits(32) if seed is None else seed)


def prompt(length, seed=0):
    """Prompts of one seed are prefixes of each other."""
    rng = random.Random(seed)
    return [rng.randrange(50_000) for _ in range(length)]


def make_extent(pool, tokens, *, seed=0, first=0, salt=b"", **options):
    """Shuffled blocks. Extents of one seed and different `first` take different runs of the same shuffle."""
    tables = {}
    for group in pool.spec.groups:
        size, count = (v[group.name] if isinstance(v, dict) else v for v in (pool.block_tokens, pool.num_blocks))
        order = random.Random(f"{seed} {group.name}").sample(range(count), count)
        tables[group.name] = order[first : first + (1 if group.kind == "state" else -(-len(tokens) // size))]
    return Extent(tokens, tables if len(tables) > 1 else tables[group.name], salt=salt, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def doctor_paths(sender, receiver, **environment):
    """The ranks from which `kvferry doctor` has verified test bytes. It must find that the two can exchange KV."""
    command = [sys.executable, "-m", "kvferry.engine.cli", "doctor", "--json", "--peer", sender, "--peer", receiver]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert [check["status"] for check in report["exchange"]] == ["ok", "ok"]
    return [[path["rank"] for path in peer["paths"]] for peer in report["peers"]]


def shards(spec, tp=1, stages=None):
    """`stages` lists each pipeline stage's layers."""
    return [Shard(rank, tp, layers) for layers in stages or [None] for rank in range(tp)]


@dataclass
class Side:
    """All ranks of one side, in this process."""

    engines: list

    @property
    def pools(self):
        return [engine.pool for engine in self.engines]

    @property
    def address(self):
        return self.engines[0].address

    def extents(self, tokens, truth=None, **options):
        """One for each rank, holding the truth if there is one."""
        seed = options.pop("seed", 0)
        extents = [make_extent(pool, tokens, seed=(seed, rank), **options) for rank, pool in enumerate(self.pools)]
        for pool, extent in zip(self.pools, extents, strict=True) if truth else ():
            truth.write(pool, extent)
        return extents

    def send(self, id, extents, **options):
        return [engine.send(id, extent, **options) for engine, extent in zip(self.engines, extents, strict=True)]

    def receive(self, id, extents, source):
        return [engine.receive(id, extent, source=source) for engine, extent in zip(self.engines, extents, strict=True)]

    def holds(self, truth, extents, tokens=None):
        return all(truth.holds(pool, extent, tokens) for pool, extent in zip(self.pools, extents, strict=True))


@contextlib.asynccontextmanager
async def open_side(spec=SPEC, tp=1, stages=None, *, pool=None, by_rank=None, **options):
    """`pool` holds arguments of `make_pool`, and `by_rank` maps a rank to engine options of its own."""
    parts = shards(spec, tp, stages)
    async with contextlib.AsyncExitStack() as stack:
        leader = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/leader"
        if options.get("transport") == "tcp":
            leader = f"tcp://127.0.0.1:{free_port()}"
        engines = []
        for rank, shard in enumerate(parts):
            group = RankGroup(rank, len(parts), leader) if len(parts) > 1 else None
            own = {"timeout_s": 10, **options, **(by_rank or {}).get(rank, {})}
            engine = Engine(make_pool(spec, shard=shard, **(pool or {})), group=group, **own)
            engines.append(await stack.enter_async_context(engine))
        yield Side(engines)


async def agreed(handles):
    """The one verdict that all ranks got."""
    first, *others = await asyncio.gather(*handles)
    assert all(other == first for other in others), (first, others)
    return first


async def ferry(prefill, decode, id="request", length=100, seed=0):
    """One whole transfer. Checks that whatever it admits is exact, and returns the receivers' verdict."""
    tokens, truth = prompt(length, seed), Truth(prefill.pools[0].spec, length, seed)
    sends = prefill.send(id, prefill.extents(tokens, truth, seed=seed))
    extents = decode.extents(tokens, seed=seed + 1)
    verdict = await agreed(decode.receive(id, extents, prefill.address))
    await agreed(sends)
    assert decode.holds(truth, extents, verdict.verified_tokens)
    return verdict


async def until(condition, timeout_s=10):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.002)
