"""Two hosts of the toy model, one with a `PrefixCache` and one with its own blocks. They use only the public API."""

import asyncio
import socket
from typing import NamedTuple

import torch
from toy_model import LayerRows, ToyRequest, WrongRow

from kvferry.engine import DiskStore, Engine, Extent, KVPool, PoolExhausted, PrefixCache, RankGroup, Shard, SharedBlocks
from kvferry.transport.faults import KINDS, FaultPlan


class Violation(AssertionError):
    """A promise besides the rows' own was broken."""


def require(condition, message):
    if not condition:
        raise Violation(message)


def agreed(what, values):
    first, *others = values
    require(all(other == first for other in others), f"agreement: ranks differ on {what}: {[first, *others]}")
    return first


class Prompt(NamedTuple):
    tokens: list
    tenant: bytes
    media: dict

    @property
    def salt(self):
        return self.tenant + b"|" + repr(self.media).encode()


class Transfer:
    """One call's handles, on all ranks of an instance."""

    def __init__(self, handles):
        self.handles = list(handles)

    def cancel(self):
        for handle in self.handles:
            handle.cancel()

    async def verdicts(self):
        verdicts = [await handle for handle in self.handles]
        agreed("a verdict", [verdict.verified for verdict in verdicts])
        require(all(verdict.reason not in ("timeout", "expired") for verdict in verdicts), f"stalled: {verdicts}")
        return verdicts


def _layers(pool):
    """Each buffer's group, and its rows without a table."""
    for index, buffer in enumerate(pool.spec.buffers):
        if buffer.name in pool.views:
            group, view = pool.spec.group(buffer.group), pool.views[buffer.name].view(torch.uint8).numpy()
            yield group.name, LayerRows(index, group.kind, group.tokens, pool.shard.heads(buffer), view, ())


class Instance:
    """All ranks of one worker, with a layout of its own."""

    def __init__(self, name, spec, rng, *, transport, plain, faulty, shares):
        self.name, self.plain, self.kinds = name, plain, {group.kind for group in spec.groups}
        tp, cut = rng.choice([1, 1, 1, 1, 2, 2, 3]), rng.randrange(1, spec.layers)
        stages = [range(cut), range(cut, spec.layers)] if tp < 3 and rng.random() < 0.1 else [None]
        block, capacity = rng.choice([1, 2, 3, 4, 4, 8, 8, 16]), rng.choice([130, 200, 800])
        self.block_tokens, self.num_blocks = {}, {}
        for group in spec.groups:
            size = block * rng.choice([1, 1, 1, 2])
            if group.kind in ("compressed", "opaque"):
                size = group.tokens * (1 if group.kind == "opaque" else -(-size // group.tokens))
            self.block_tokens[group.name] = size
            self.num_blocks[group.name] = capacity // 30 if group.kind == "state" else -(-capacity // size)
        layout, wrapped = rng.choice(["NHD", "HND"]), rng.random() < 0.3
        self.pools = [self._pool(spec, Shard(n, tp, layers), layout, wrapped) for layers in stages for n in range(tp)]
        self.caches = [] if plain else [PrefixCache(pool) for pool in self.pools]
        self.shared = [SharedBlocks(pool) for pool in self.pools] if plain and shares else []
        self._shares = (self.shared or self.caches) if shares else [None] * len(self.pools)
        self.free = {name: rng.sample(range(count), count) for name, count in self.num_blocks.items()}
        self.skipped = {}  # by group and block: whose receive skipped a row of it last, which row, and its old bytes
        chances = dict.fromkeys(rng.sample(KINDS, 3), rng.choice([0.02, 0.1, 0.25]))
        self.faults = FaultPlan(chances, rng.getrandbits(32), delay_s=0.003) if faulty else None
        self.options = {
            "transport": transport,
            "chunk_bytes": rng.choice([2048, 1 << 16]),
            "max_repairs": rng.choice([0, 2]),
        }
        self.trims = not plain and rng.random() < 0.6
        self.engines, self.requests, self.resets = [], [], 0
        self.layers = [list(_layers(pool)) for pool in self.pools]
        self.model, self.weights, self.store = spec.model, None, None
        self.description = (
            f"{name}: {plain=} {self.trims=} {tp=} {stages=} {wrapped=} {self.block_tokens} {faulty=} {self.options}"
        )

    def _pool(self, spec, shard, layout, wrapped):
        pool = KVPool.allocate(spec, self.num_blocks, self.block_tokens, shard=shard, layout=layout)
        if not wrapped:
            return pool
        views = {name: view.clone() for name, view in pool.views.items()}
        return KVPool.wrap(spec, views, shard=shard, block_tokens=self.block_tokens, num_blocks=self.num_blocks)

    async def start(self, folder):
        size = len(self.pools)
        leader = f"ipc://{folder}/{self.name}"
        if self.options["transport"] == "tcp":
            with socket.create_server(("127.0.0.1", 0)) as probe:
                leader = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
        for rank, pool in enumerate(self.pools):
            place = {"group": RankGroup(rank, size, leader)} if size > 1 else {"listen": "tcp://127.0.0.1:0"}
            faults = self.faults if rank == size - 1 else None
            self.engines.append(
                Engine(pool, faults=faults, share=self._shares[rank], source_timeout_s=1, **place, **self.options)
            )
            await self.engines[-1].start()

    async def close(self):
        await asyncio.gather(*(engine.close() for engine in self.engines))

    @property
    def spec(self):
        return self.pools[0].spec

    @property
    def faults_injected(self):
        return dict(self.faults.injected) if self.faults else {}

    def load(self, weights, store_path, max_bytes):
        self.weights, self.store = weights, DiskStore(store_path, self.spec, max_bytes=max_bytes)

    def clear(self):
        self.resets += 1
        for cache in self.caches or self.shared:
            cache.clear()
        if self.plain:  # nothing tells kvferry, so this host ends its transfers itself
            for request in self.requests:
                request.cancel()

    def change_weights(self, model):
        self.model, self.resets = model, self.resets + 1
        for engine in self.engines:
            engine.change_weights(model)

    def open(self, name, prompt):
        """A new request, which has its cached prefix. Raises PoolExhausted."""
        request = (PlainRequest if self.plain else CachedRequest)(self, name, prompt)
        self.requests.append(request)
        return request

    async def scrub(self):
        scrubs = (engine.scrub(cache) for engine, cache in zip(self.engines, self.caches, strict=True))
        return agreed("a scrub", await asyncio.gather(*scrubs))

    def row_bytes(self, group, block, row):
        return next(rows.view[block, row].tobytes() for rank in self.layers for name, rows in rank if name == group)

    def require_all_free(self):
        for cache in self.caches:
            require(cache.free_blocks == cache.pool.num_blocks, f"leak: {self.name} has {cache.free_blocks} free")


class Request:
    """One sequence on one instance. A subclass keeps its blocks, its `extents` and how many tokens are `valid`."""

    has_an_unchanged_skipped_row = False

    def __init__(self, instance, name, prompt):
        self.instance, self.name, self.salt = instance, f"{name} on {instance.name}", prompt.salt
        self.toy = ToyRequest(self.name, prompt.tokens, salt=prompt.tenant, media=prompt.media)
        self.resets = instance.resets
        self.sends, self.saves, self.receiving = [], [], None
        self.computed_all = True  # so it holds every window row
        self.closed = False

    @property
    def prompt(self):
        return Prompt(list(self.toy.tokens), self.toy.salt, self.toy.media)

    @property
    def length(self):
        return len(self.toy.tokens)

    @property
    def stale(self):
        return self.resets != self.instance.resets

    def layers(self):
        return [
            rows._replace(table=extent.table(group))
            for extent, layers in zip(self.extents(), self.instance.layers, strict=True)
            for group, rows in layers
        ]

    def check(self):
        if wrong := self.toy.check(self.layers(), self.valid, weights=self.instance.weights):
            raise WrongRow("\n".join(wrong))

    def compute(self, start, end):
        self.toy.forward(self.layers(), start, end, weights=self.instance.weights)
        self._computed(start, end)

    def prepare_step(self, end):
        """Raises PoolExhausted."""

    prepare_load = prepare_step

    def append(self, tokens):
        self._extend(tokens)
        self.toy.tokens += tokens

    def send(self, id, **options):
        engines = zip(self.instance.engines, self.extents(), strict=True)
        self.sends.append(Transfer(engine.send(id, extent, **options) for engine, extent in engines))
        return self.sends[-1]

    def save(self, id, tokens):
        engines = zip(self.instance.engines, self.extents(tokens), strict=True)
        self.saves.append(Transfer(engine.send(id, extent, to=self.instance.store) for engine, extent in engines))
        return self.saves[-1]

    def receive(self, id, source, queued=None):
        if queued:
            for handle, extent in zip(queued.handles, self.extents(), strict=True):
                handle.start(extent)
        engines = zip(self.instance.engines, self.extents(), strict=True)
        self.receiving = queued or Transfer(engine.receive(id, extent, source=source) for engine, extent in engines)
        self._asked_weights = self.instance.weights

    def fetch(self, id, sources):
        engines = zip(self.instance.engines, self.extents(), strict=True)
        self.receiving = Transfer(engine.fetch(id, extent, sources=sources) for engine, extent in engines)
        self._asked_weights = self.instance.weights

    async def commit(self):
        """Wait for its receive, admit what that verified, and attend to it."""
        verdicts, before = await self.receiving.verdicts(), self.valid
        self.receiving = None
        self._received(verdicts)
        self.computed_all &= self.valid <= before
        self.toy.restart(min(before, self.valid))
        self.toy.admit(self.valid, self._asked_weights)
        self.check()
        return verdicts[0]

    def cancel(self):
        for transfer in filter(None, [*self.sends, *self.saves, self.receiving]):
            transfer.cancel()

    async def close(self):
        """End its transfers, keep what they verified, and give its blocks back."""
        if not self.closed:
            self.closed = True
            self.cancel()
            if self.receiving:
                await self.commit()
            for transfer in (*self.sends, *self.saves):
                await transfer.verdicts()
            self.release()
            self.instance.requests.remove(self)


class CachedRequest(Request):
    def __init__(self, instance, name, prompt):
        super().__init__(instance, name, prompt)
        self._extents = self._on_ranks(
            lambda _, cache: cache.reserve(prompt.tokens, salt=prompt.salt, trim_windows=instance.trims)
        )
        for layer in () if instance.trims else self.layers():  # as a host may, since they are not valid
            if layer.kind in ("full", "compressed"):
                layer.view[list(layer.table[self.valid // (layer.view.shape[1] * layer.tokens) :])] = 0
        self.toy.admit(self.valid, instance.weights)
        self.computed_all = not self.valid and not instance.trims

    def _on_ranks(self, call):
        first, *others = self.instance.caches
        results = [call(0, first)]
        try:
            return results + [call(rank, cache) for rank, cache in enumerate(others, start=1)]
        except PoolExhausted as error:
            raise Violation(f"agreement: rank 0 of {self.instance.name} has room, and another has not") from error

    @property
    def valid(self):
        return agreed("the valid prefix", [extent.valid_tokens for extent in self._extents])

    def extents(self, valid=None):
        return self._extents

    def release(self):
        for extent in self._extents:
            extent.release()

    def _computed(self, start, end):
        self._on_ranks(lambda rank, cache: cache.commit_computed(self._extents[rank], start=start, end=end))

    def prepare_step(self, end):
        self._on_ranks(lambda rank, cache: cache.prepare_step(self._extents[rank], end))

    def prepare_load(self, end):
        self._on_ranks(lambda rank, cache: cache.prepare_load(self._extents[rank], end))

    def speculate(self, accepted):
        """Compute all the new tokens, and keep the first few. The model puts its state back by running those again."""
        start, restores = self.valid, bool(self.instance.kinds & {"state", "opaque"})
        self.toy.forward(self.layers(), start, self.length, weights=self.instance.weights)
        self._on_ranks(
            lambda rank, cache: cache.truncate(self._extents[rank], start + accepted, state_restored=restores)
        )
        del self.toy.tokens[start + accepted :]
        self.toy.restart(start + accepted)
        if restores:
            self.toy.write(self.layers(), start, self.length, weights=self.instance.weights)
        self._computed(start, self.length)

    def _extend(self, tokens):
        self._on_ranks(lambda rank, cache: cache.extend(self._extents[rank], tokens))

    def _received(self, verdicts):
        self._on_ranks(lambda rank, cache: cache.commit(self._extents[rank], verdicts[rank]))


class PlainRequest(Request):
    def __init__(self, instance, name, prompt):
        super().__init__(instance, name, prompt)
        self.valid, self.whole_blocks = 0, False
        self._tables = {name: [] for name in instance.num_blocks}
        self._first_blocks = dict.fromkeys(self._tables, 0)  # those before it are listed as holes
        self._extend([])

    @property
    def has_an_unchanged_skipped_row(self):
        """Whether a row that another request's receive skipped still has its bytes, so the pool may refuse to send."""
        return any(
            owner is not self and block in self._tables[name] and held == self.instance.row_bytes(name, block, row)
            for (name, block), (owner, row, held) in self.instance.skipped.items()
        )

    def share_whole_blocks(self, margin):
        """List a window's blocks from `margin` tokens before it, and count on every row of them, as vLLM does."""
        self.whole_blocks = True
        for group in self.instance.spec.groups:
            if group.kind == "window":
                first = max(0, self.length - group.tokens - margin)
                self._first_blocks[group.name] = first // self.instance.block_tokens[group.name]

    def extents(self, valid=None):
        tables = {name: [-1] * first + self._tables[name][first:] for name, first in self._first_blocks.items()}
        options = {"valid_tokens": self.valid if valid is None else valid, "whole_blocks": self.whole_blocks}
        return [Extent(self.toy.tokens, tables, salt=self.salt, **options) for _ in self.instance.pools]

    def release(self):
        """Its blocks stay shared until another request takes them."""
        whole = self.computed_all or "window" not in self.instance.kinds
        for shared, extent in zip(self.instance.shared, self.extents(), strict=False):
            if whole and not self.stale:
                shared.add(extent)
        for name, table in self._tables.items():
            self.instance.free[name] += table

    def _computed(self, start, end):
        self.valid = max(self.valid, end)

    def _extend(self, tokens):
        instance, lacking = self.instance, {}
        for group in instance.spec.groups:
            count = 1 if group.kind == "state" else -(-(self.length + len(tokens)) // instance.block_tokens[group.name])
            lacking[group.name] = count - len(self._tables[group.name])
        if any(count > len(instance.free[name]) for name, count in lacking.items()):
            raise PoolExhausted
        for name, count in lacking.items():
            taken = [instance.free[name].pop(0 if instance.shared else -1) for _ in range(count)]
            for shared in instance.shared:
                shared.remove({name: taken})
            self._tables[name] += taken

    def _received(self, verdicts):
        before, self.valid = self.valid, agreed("the verified prefix", [each.verified_tokens for each in verdicts])
        for group in self.instance.spec.groups:
            if group.kind == "window" and not self.whole_blocks and before < self.valid - group.tokens:
                self._note_skipped(group.name, before, self.valid - group.tokens)
        if self.whole_blocks and self.valid:
            self._check_whole_blocks()
        elif self.whole_blocks:
            self._first_blocks = dict.fromkeys(self._tables, 0)
        self.whole_blocks = False

    def _note_skipped(self, group, start, stop):
        size = self.instance.block_tokens[group]
        for index in range(start // size, -(-stop // size)):
            block, row = self._tables[group][index], min(size, stop - index * size) - 1
            self.instance.skipped[group, block] = self, row, self.instance.row_bytes(group, block, row)

    def _check_whole_blocks(self):
        """Later requests could attend to any row of a listed block."""
        windows = []
        for layer in self.layers():
            if layer.kind == "window":
                windows.append(layer._replace(tokens=self.valid - layer.table.count(-1) * layer.view.shape[1] + 1))
        later = ToyRequest(f"a request after {self.name}", self.toy.tokens, salt=self.toy.salt, media=self.toy.media)
        if wrong := later.check(windows, self.valid, weights=self._asked_weights):
            raise WrongRow("\n".join(wrong))
