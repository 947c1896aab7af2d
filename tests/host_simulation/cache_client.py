"""One client's prompt, on its way through prefill, transfers, the store and decode. It also judges each verdict.

A transfer must verify unless the simulation gave it a cause to fail, so a library that refuses everything fails.
"""

import math
from functools import partial

from cache_instance import Transfer, require

from kvferry.engine import PoolExhausted


class Interrupted(Exception):
    """The client has left, or one of its requests was preempted or found no room."""


class Client:
    def __init__(self, world, name):
        self.world, self.name, self.rng, self.note = world, name, world.fork_rng(), world.note
        self.requests, self.queued, self.saves = [], [], {}

    async def serve(self, prompt, instance, hops):
        """After an interruption it may start again, with the tokens that it had reached."""
        for _ in range(3):
            try:
                return await self._serve(prompt, instance, hops)
            except Interrupted:
                prompt = self.requests[-1].prompt if self.requests else prompt
            finally:
                await self.leave()
            if self.rng.random() < 0.3:
                break
        return None

    async def leave(self):
        for queued in self.queued:
            queued.cancel()
        while self.requests:
            await self.requests.pop().close()
        self.queued, self.saves = [], {}

    async def _serve(self, prompt, instance, hops):
        rng, world = self.rng, self.world
        request = await self.open(instance, prompt)
        if rng.random() < 0.4:
            await self.load(request)
        if world.shares and rng.random() < 0.8:
            await self.fetch(request)
        for _ in range(hops):
            target = rng.choice([other for other in world.instances if other is not request.instance])
            request = await self.hand_over(request, target)
            for sample in range(rng.choice([0, 0, 0, 0, 1, 2])):
                self.note("further samples", request.name)
                world.spawn(Client(world, f"{self.name}.{sample}").serve(request.prompt, target, 0))
            if rng.random() < 0.3:
                await self.decode(request)
        await self.decode(request)
        if rng.random() < 0.3:
            self.save(request)
        await self.finish(request)

    async def turn(self):
        await self.world.turn()
        if any(request.closed for request in self.requests):
            raise Interrupted
        if self.rng.random() < self.world.abort_chance:
            self.note("aborts", self.name)
            raise Interrupted

    async def with_room(self, instance, allocate):
        """Preempt other clients' requests until there is room."""
        while True:
            try:
                return allocate()
            except PoolExhausted:
                if not (others := [each for each in instance.requests if each not in self.requests]):
                    raise Interrupted from None
                self.note("preemptions", others[-1].name)
                await others[-1].close()

    async def open(self, instance, prompt):
        request = await self.with_room(instance, lambda: instance.open(self.name, prompt))
        self.requests.append(request)
        self.world.prompts.append(prompt)
        self.note("cache hits" if request.valid else "cache misses", f"{request.name}: {request.valid} of {prompt}")
        self.world.counts["requests with trimmed windows"] += instance.trims and "window" in instance.kinds
        request.check()
        return request

    async def finish(self, request):
        await self.await_saves(request)
        self.world.prompts.append(request.prompt)
        self.world.counts["rows checked"] += request.toy.rows_checked
        self.requests.remove(request)
        await request.close()

    async def prefill(self, request, offer=None):
        while request.valid < request.length:
            await self.turn()
            start = request.valid
            if start and self.rng.random() < self.world.save_chance:
                self.save(request)
            end = self.world.near_boundary(self.rng, start + 1, request.length + 16, request.length)
            await self.with_room(request.instance, partial(request.prepare_step, end))
            self.compute(request, start, end)
            for handle in offer.handles if offer else ():
                handle.advance(request.valid)

    def compute(self, request, start, end):
        instance = request.instance
        self.note("steps across a change" if request.stale else "steps", f"{request.name}: {start} to {end}")
        request.compute(start, end)
        if instance.caches and not start and not request.stale and "state" not in instance.kinds:
            whole = end - end % math.lcm(*instance.block_tokens.values())
            matched = instance.caches[0].match(request.toy.tokens, salt=request.salt)
            require(matched >= whole, f"no hit: {request.name} computed {end} tokens, and {matched} are cached")

    async def decode(self, request):
        await self.prefill(request)
        if request.instance.kinds & {"state", "opaque"}:  # the next token changes what a save is reading
            await self.await_saves(request)
        for _ in range(self.rng.choice([1, 1, 2, 4])):
            await self.turn()
            tokens = [self.rng.randrange(3) for _ in range(self.rng.choice([1, 1, 3, 9]))]
            await self.with_room(request.instance, lambda tokens=tokens: request.append(tokens))
            if not request.instance.plain and len(tokens) > 1 and self.rng.random() < 0.6:
                self.note("rejected drafts", request.name)
                request.speculate(self.rng.randrange(1, len(tokens)))
            else:
                self.compute(request, request.valid, request.length)

    def save(self, request):
        tokens, instance = request.valid, request.instance
        if instance.plain and request.stale:  # such a host vouches for its own blocks
            return
        rewinds = instance.plain and not instance.kinds & {"state", "opaque"}
        if rewinds and self.rng.random() < 0.3 and not any(-1 in layer.table for layer in request.layers()):
            tokens = self.world.near_boundary(self.rng, 1, tokens)
        self.note("saves during prefill" if request.valid < request.length else "saves", f"{request.name}: {tokens}")
        servable = tokens == request.valid or request.computed_all or "window" not in instance.kinds
        servable &= not request.has_an_unchanged_skipped_row
        self.saves[request.save(self.world.new_id(), tokens)] = request.prompt, tokens, servable

    async def await_saves(self, request):
        for save in request.saves:
            if save not in self.saves:
                continue
            (prompt, tokens, servable), (verdict, *_) = self.saves.pop(save), await save.verdicts()
            self.note(f"save: {verdict.reason or 'verified'}", f"{request.name}: {verdict}")
            self.world.saved.append(prompt._replace(tokens=prompt.tokens[:tokens]))
            if servable and not request.stale and self.world.store_bytes is None:
                matched = request.instance.store.match(prompt.tokens[:tokens], salt=prompt.salt)
                least = tokens if request.instance.kinds & {"state", "window"} else tokens - tokens % self.world.entry
                require(verdict.verified and matched >= least, f"refused: {request.name} saved {matched}: {verdict}")

    async def load(self, request):
        instance, before = request.instance, request.valid
        stored = instance.store.match(request.toy.tokens, salt=request.salt)
        await self.with_room(instance, partial(request.prepare_load, stored))
        request.receive(self.world.new_id(), instance.store)
        await self.turn()
        verdict = await request.commit()
        self.note(f"load: {verdict.reason or 'verified'}", f"{request.name}: {stored} stored, {verdict}")
        self.world.counts["store hits"] += request.valid > before
        if not request.stale and not instance.faults and self.world.store_bytes is None:
            require(request.valid >= stored, f"refused: {request.name} could load {stored} tokens: {verdict}")

    async def fetch(self, request):
        """From all that may have the prompt, and from some that answer nobody."""
        rng, world, instance, before = self.rng, self.world, request.instance, request.valid
        peers = [other for other in world.instances if other is not instance]
        sources = [instance.store, *(other.engines[0].address for other in world.instances)]
        for what, address, chance in ("dead", world.dead_address, 0.3), ("silent", world.silent_address, 0.02):
            if rng.random() < chance:
                self.note(f"fetches with a {what} source", request.name)
                sources.append(address)
        rng.shuffle(sources)
        held = [cache.match(request.toy.tokens, salt=request.salt) for other in peers for cache in other.caches[:1]]
        await self.with_room(instance, partial(request.prepare_load, max([0, *held])))
        request.fetch(world.new_id(), sources)
        if rng.random() < 0.3:
            await world.evict_during(request.receiving, rng.choice(peers), rng)
        await self.turn()
        verdict = await request.commit()
        self.note(f"fetch: {verdict.reason or 'verified'}", f"{request.name}: {held} held, {verdict}")
        world.counts["fetches that gained"] += request.valid > before
        require(verdict.reason in (None, "miss", "cancelled"), f"verdict: {request.name} fetched, and got {verdict}")

    async def hand_over(self, sender, target):
        """Send a request to another instance, and return its request there."""
        rng, world, id = self.rng, self.world, self.world.new_id()
        source, meta = sender.instance, {"first token": id}
        relay = None
        if len(source.engines) == 1 and rng.random() < world.flip_chance:  # a group's ranks are dialled directly
            relay = await world.flipping_relay(source, b"first token")
        address, resets, faults = relay or source.engines[0].address, target.resets, target.faults_injected
        queued = None
        if rng.random() < 0.35:
            self.note("queued receives", f"{id} on {target.name}")
            self.queued.append(
                queued := Transfer(engine.receive(id, None, source=address) for engine in target.engines)
            )
        if rng.random() < 0.65:
            await self.prefill(sender)
        if source.plain and sender.stale:
            raise Interrupted
        streamed = sender.valid < sender.length
        self.note("streamed offers" if streamed else "whole offers", f"{id} from {sender.name}")
        refusable = sender.has_an_unchanged_skipped_row
        offer = sender.send(id, meta=meta, ready=sender.valid if streamed else None)
        await self.turn()

        prompt = self._receivers_prompt(sender)
        receiver = await self.open(target, prompt)
        if not queued and rng.random() < 0.15:
            await self.load(receiver)
        whole_blocks = target.plain and not receiver.valid and rng.random() < 0.5
        if whole_blocks:
            self.note("receives of whole blocks", receiver.name)
            receiver.share_whole_blocks(rng.choice([0, 0, 5]))
        self.note("receives", f"{id} into {receiver.name}")
        receiver.receive(id, address, queued)
        await self.prefill(sender, offer)
        await self.turn()
        if cancelled := rng.random() < 3 * world.abort_chance:
            rng.choice(rng.choice([offer, receiver.receiving]).handles).cancel()
        verdict = await receiver.commit()
        self.note(f"receive: {verdict.reason or 'verified'}", f"{receiver.name}: {verdict}")
        world.counts["receives that were repaired"] += verdict.verified and verdict.repairs > 0
        require(not verdict.verified or verdict.meta == meta, f"wrong meta: {meta} arrived as {verdict.meta}")

        faulty = target.faults_injected != faults or "disconnect" in faults
        disturbed = cancelled or relay or faulty or sender.stale or target.resets != resets
        if not disturbed and source.weights != target.weights:
            require(verdict.reason == "incompatible", f"other weights: {receiver.name} got {verdict}")
        elif not disturbed and not refusable and self._servable(sender, prompt, whole_blocks):
            self.note("receives that had to verify", id)
            world.counts["receives that had to verify after a change"] += bool(source.resets or target.resets)
            require(verdict.verified, f"refused: {receiver.name} got {verdict}")
            require((await offer.verdicts())[0].verified, f"refused: {sender.name} was not told that {id} verified")
        await self.finish(sender)
        if verdict.verified and not receiver.stale and not target.kinds & {"state", "opaque"} and rng.random() < 0.3:
            self.compute(receiver, receiver.length - 1, receiver.length)  # for its logits
        return receiver

    def _receivers_prompt(self, sender):
        prompt, draw = sender.prompt, self.rng.random()
        if draw < (0.2 if sender.computed_all else 0.5):
            self.note("receivers with shorter prompts", sender.name)
            return prompt._replace(tokens=prompt.tokens[: self.world.near_boundary(self.rng, 1, sender.length)])
        return self.world.with_other_salt(self.rng, prompt) if draw > 0.95 else prompt

    @staticmethod
    def _servable(sender, prompt, whole_blocks):
        """Whether the sender certainly holds all that the receiver asks for."""
        groups, length = sender.instance.spec.groups, len(prompt.tokens)
        shorter, kinds = length < sender.length, sender.instance.kinds
        if shorter and (
            "state" in kinds or ("opaque" in kinds and any(length % g.tokens for g in groups if g.kind != "window"))
        ):
            return False
        held = sender.computed_all or "window" not in kinds or not (shorter or whole_blocks)
        return held and prompt.salt == sender.salt
