"""One seed's model, instances, store and clients, and what happens to them: resets, new weights, forks, flipped bits.

Engines, sockets and files are real. Clients take turns in an order that the seed chooses, while their transfers go on
in the background. So a seed repeats its calls, until a race such as a cancel against a verdict ends the other way.
"""

import asyncio
import itertools
import math
import os
import random
import socket
import tempfile
import warnings
from collections import Counter
from contextlib import AsyncExitStack, contextmanager, nullcontext, suppress

import torch
import uvloop
from cache_client import Client, Interrupted
from cache_instance import Instance, Prompt, require

from kvferry.engine import Buffer, CacheSpec, Group, PoolExhausted

MIXTURES = (
    "full, window, window, full window, full window, full window window, state, full state, full state, compressed, "
    "full compressed, window compressed compressed, opaque, full opaque, window opaque, window state, "
    "full window compressed opaque state"
)
MAX_PROMPT_TOKENS = 72


def play(seed, trace):
    try:
        return uvloop.run(World(seed, trace).run())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def draw_spec(rng):
    sizes = {"window": [1, 2, 4, 7, 8, 16, 17, 32], "compressed": [2, 4, 8], "opaque": [4, 8, 16]}
    kinds = rng.choice(MIXTURES.split(", ")).split()
    groups = [Group(f"{kind}{n}", kind, rng.choice(sizes.get(kind, [1]))) for n, kind in enumerate(kinds)]
    buffers = []
    for layer, group in enumerate([*groups, groups[0]]):
        heads, dtype = rng.choice([1, 2, 3, 4]), rng.choice([torch.bfloat16, torch.float32, torch.uint8])
        width = rng.choice([16, 20, 32]) // dtype.itemsize
        buffers.append(Buffer(f"{layer}.kv", layer, group.name, heads, width, dtype, replicated=rng.random() < 0.15))
    return CacheSpec("toy@0", buffers, groups)


class World:
    def __init__(self, seed, trace):
        self.rng = rng = random.Random(seed)
        self.trace, self.counts, self.spec = trace, Counter(), draw_spec(rng)
        transport = rng.choice(["auto", "auto", "tcp"])
        self.shares = seed % 10 in (5, 7, 8)
        self.instances = [
            Instance(
                name,
                self.spec,
                rng,
                transport=transport,
                plain=rng.random() < 0.3,
                faulty=rng.random() < 0.25,
                shares=self.shares,
            )
            for name in "ABC"[: rng.choice([2, 2, 3])]
        ]
        self.abort_chance, self.event_chance = rng.choice([0, 0.01, 0.03]), rng.choice([0, 0.02, 0.06])
        self.save_chance, self.flip_chance = rng.choice([0, 0.2, 0.6]), rng.choice([0, 0, 0.3])
        self.store_bytes = rng.choice([None, None, None, 100_000])
        self.entry = math.lcm(16, *(group.tokens for group in self.spec.groups if group.kind != "window"))
        self.prompts, self.saved = [], []
        self._forks, self._reloads, self._newest = rng.random() < 0.05, 0, 0
        self._waiting, self._ids = [], itertools.count()
        steps = {16, *(size for instance in self.instances for size in instance.block_tokens.values())}
        windows = {0, *(group.tokens for group in self.spec.groups if group.kind == "window")}
        self._boundaries = [(step, window) for step in sorted(steps) for window in sorted(windows)]

    async def run(self):
        self.trace(f"{self.spec.groups}\n" + "\n".join(instance.description for instance in self.instances))
        async with AsyncExitStack() as self._stack:
            self._folder = self._stack.enter_context(tempfile.TemporaryDirectory())
            silent = self._stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            self.silent_address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
            self.dead_address = f"ipc://{self._folder}/nobody"
            self._stack.push_async_callback(self._close)
            for instance in self.instances:
                await instance.start(self._folder)
                self._load(instance)
            with self._forked_child() if self._forks else nullcontext():
                async with asyncio.TaskGroup() as self._tasks:
                    for name in "pqr":
                        self.spawn(self._clients(name))
                    self._pass_turn()
            if self.shares:
                await self._audit_sharing()
            await self._audit()
            for instance in self.instances:
                instance.require_all_free()
                self.counts.update({f"fault: {kind}": count for kind, count in instance.faults_injected.items()})
        self.counts.update(f"seeds with {kind} groups" for kind in self.instances[0].kinds)
        return self.counts

    async def _close(self):
        await asyncio.gather(*(instance.close() for instance in self.instances))

    def note(self, what, detail):
        self.counts[what] += 1
        self.trace(f"{what}: {detail}")

    def new_id(self):
        return f"t{next(self._ids)}"

    def fork_rng(self):
        return random.Random(self.rng.getrandbits(64))

    # Turns

    def spawn(self, coroutine):
        async def in_turn():
            await first_turn
            await coroutine
            self._pass_turn()

        self._waiting.append(first_turn := asyncio.Future())
        self._tasks.create_task(in_turn()).add_done_callback(lambda _: coroutine.close())

    async def turn(self):
        if self.rng.random() < 0.15:
            await asyncio.sleep(0.001)  # transfers get further than they would in one pass of the loop
        if self.rng.random() < self.event_chance:
            self.rng.choice([self._clear, self._reload, self._change_weights, self._change_weights])()
        self._waiting.append(next_turn := asyncio.Future())
        self._pass_turn()
        await next_turn

    def _pass_turn(self):
        if self._waiting:
            asyncio.get_running_loop().call_soon(_wake, self._waiting.pop(self.rng.randrange(len(self._waiting))))

    # Prompts

    async def _clients(self, name):
        for number in range(2):
            client = Client(self, f"{name}{number}")
            await client.serve(
                self._draw_prompt(client.rng), client.rng.choice(self.instances), client.rng.randrange(4)
            )

    def near_boundary(self, rng, least, most, cap=None):
        """Mostly within one token of where a block, a store entry or a window that starts with a block ends."""
        step, window = rng.choice(self._boundaries)
        tokens = rng.randint(least, most)
        if rng.random() < 0.8:
            tokens += -(tokens - window) % step + rng.choice([-1, 0, 0, 1])
        return max(least, min(tokens, cap or most))

    def with_other_salt(self, rng, prompt):
        if rng.random() < 0.3:
            return prompt._replace(tenant=rng.choice([b"", b"tenant"]))
        return prompt._replace(media={rng.choice([0, 5]): rng.choice(["cat", "dog"])})

    def _draw_prompt(self, rng):
        prompt = rng.choice(self.prompts) if self.prompts and rng.random() < 0.8 else Prompt([], b"", {})
        if rng.random() < 0.15:
            prompt = self.with_other_salt(rng, prompt)
        shared = prompt.tokens[: rng.choice([None, None, self.near_boundary(rng, 1, MAX_PROMPT_TOKENS)])]
        length = self.near_boundary(rng, 1, MAX_PROMPT_TOKENS)
        if shared and rng.random() < 0.5:
            length = min(len(shared) + rng.choice([0, 1, 9]), MAX_PROMPT_TOKENS)
        return prompt._replace(tokens=(shared + [rng.randrange(1000) for _ in range(length)])[:length])

    # Events

    def _load(self, instance):
        """A store knows weights only by name, so those that were loaded under an old name get another folder."""
        weights = f"{instance.model}, load {self._reloads}"
        instance.load(weights, f"{self._folder}/store{self._reloads}", self.store_bytes)

    def _clear(self):
        instance = self.rng.choice(self.instances)
        self.note("clears", instance.name)
        instance.clear()

    def _reload(self):
        self.note("new weights under the old name", "every instance clears its cache")
        self._reloads += 1
        for instance in self.instances:
            instance.clear()
            self._load(instance)

    def _change_weights(self):
        """Instances that lag catch up. If none does, some or all move on, or back."""
        moving = [instance for instance in self.instances if instance.model != f"toy@{self._newest}"]
        if not moving:
            self._newest = (self._newest + self.rng.choice([1, 2])) % 3
            moving = self.rng.sample(self.instances, self.rng.randint(1, len(self.instances)))
        for instance in moving:
            self.note("weight changes", f"{instance.name} to toy@{self._newest}")
            instance.change_weights(f"toy@{self._newest}")
            self._load(instance)

    async def evict_during(self, fetch, peer, rng):
        """Once the peer has begun to send, other prompts take all the blocks that they can get."""
        sent = peer.engines[0].stats()["bytes_sent"]
        for _ in range(200):
            if fetch.handles[0].done() or peer.engines[0].stats()["bytes_sent"] > sent:
                break
            await asyncio.sleep(0)
        self.counts["evictions during a read"] += peer.engines[0].stats()["bytes_sent"] > sent
        others = []
        with suppress(PoolExhausted):
            while True:
                others.append(peer.open("an evictor", Prompt([rng.randrange(1000) for _ in range(48)], b"evictor", {})))
                others[-1].prepare_step(48)
                others[-1].compute(0, 48)
        for other in others:
            await other.close()

    @contextmanager
    def _forked_child(self):
        """Forks now. At the end, the child tries to serve other prompts from the caches that it inherited."""
        self.note("forks", "")
        wait, go = os.pipe()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking beside threads
            child = os.fork()
        if not child:
            try:
                os.close(go)
                os.read(wait, 1)
                for instance in filter(lambda instance: instance.caches, self.instances):
                    with suppress(RuntimeError):
                        for first in range(4):
                            instance.open("a child", Prompt([first] * 32, b"child", {})).compute(0, 32)
            finally:
                os._exit(0)
        try:
            yield
        finally:
            os.close(wait)
            os.close(go)
            os.waitpid(child, 0)

    async def flipping_relay(self, instance, marker):
        """An address that leads to an instance, and flips a bit wherever the marker comes back from it."""

        async def pump(reader, writer):
            with suppress(ConnectionError, RuntimeError):
                while data := await reader.read(1 << 16):
                    self.counts["fault: flipped frame"] += marker in data
                    writer.write(data.replace(marker, bytes([marker[0] ^ 1]) + marker[1:]))
            writer.close()

        async def relay(reader, writer):
            try:
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
                await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))
            except (ConnectionError, asyncio.CancelledError):
                writer.close()

        port = int(instance.engines[0].address.rpartition(":")[2])
        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        self._stack.callback(server.close)
        return f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    # The end

    async def _audit(self):
        """Attend to what the caches and the store still hold, so that a wrong block needs no luck to be found."""
        self.abort_chance = self.event_chance = 0
        client = Client(self, "the audit")
        for instance in self.instances:
            for cache in instance.caches[:1]:
                for prompt in _distinct(self.prompts):
                    tokens = prompt.tokens
                    for _ in range(2):
                        if hit := cache.match(tokens, salt=prompt.salt):
                            await self._probe(client, instance, prompt._replace(tokens=tokens[:hit]), load=False)
                        tokens = tokens[: max(0, hit - 1)]
        for prompt in self.rng.sample(saved := _distinct(self.saved), min(4, len(saved))):
            instance = self.rng.choice(self.instances)
            instance.clear()
            await self._probe(client, instance, prompt, load=True)

    async def _audit_sharing(self):
        """No scrub raises a false alarm. A quiet peer gives all that it has, but never a bit that has flipped."""
        self.abort_chance = self.event_chance = 0
        for peer in filter(lambda instance: instance.caches, self.instances):
            scrubbed = await peer.scrub()
            require(not scrubbed.dropped_blocks, f"false alarm: {peer.name} has {scrubbed}")
            asker = self.rng.choice([other for other in self.instances if other is not peer])
            hits = ((peer.caches[0].match(each.tokens, salt=each.salt), each) for each in _distinct(self.prompts))
            hit, prompt = max(hits, key=lambda pair: pair[0])
            if not hit or asker.weights != peer.weights:
                continue
            prompt = prompt._replace(tokens=[*prompt.tokens[:hit], 0])
            with suppress(PoolExhausted):
                got = await self._fetch_anew(asker, prompt, hit, peer)
                self.counts["fetches that had to hit"] += not asker.faults
                require(
                    asker.faults or got >= hit, f"refused: {asker.name} fetched {got} of {peer.name}'s {hit} tokens"
                )
                holder = peer.open("a holder", prompt)
                layer = self.rng.choice(holder.layers())
                await holder.close()
                if holder.valid == hit and layer.kind != "state":  # a request has its own copy of that
                    self.note("fault: flipped in a cache", f"{peer.name}: layer {layer.layer} at token {hit}")
                    size = layer.view.shape[1] * (1 if layer.kind == "window" else layer.tokens)
                    layer.view[layer.table[hit // size - 1], -1, -1, -1] ^= 1
                    await self._fetch_anew(asker, prompt, hit, peer)
                    require((await peer.scrub()).dropped_blocks, f"scrub: {peer.name} keeps a flipped block")

    async def _fetch_anew(self, asker, prompt, hit, peer):
        if any(cache.match(prompt.tokens, salt=prompt.salt) for cache in asker.caches):
            asker.clear()
        request = asker.open("the audit", prompt)
        try:
            request.prepare_load(hit)
            request.fetch(self.new_id(), [peer.engines[0].address])
            await request.commit()
            return request.valid
        finally:
            await request.close()

    async def _probe(self, client, instance, prompt, *, load):
        with suppress(Interrupted):
            request = await client.with_room(
                instance, lambda: instance.open(client.name, prompt._replace(tokens=[*prompt.tokens, 0]))
            )
            self.note("audits", f"{request.name}: {request.valid} of {prompt}")
            request.check()
            if load:
                await client.load(request)
            self.counts["rows checked"] += request.toy.rows_checked
            await request.close()


def _distinct(prompts):
    return list({repr(prompt): prompt for prompt in prompts}.values())


def _wake(future):
    if not future.done():
        future.set_result(None)
