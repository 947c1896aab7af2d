"""What must work when nothing stands in the way: transfers, streams and hits in the store."""

import math
import time

from vllm_config import CHECKPOINTS, UNVERSIONED
from vllm_draws import MAX_PROMPT_TOKENS

STORE_ENTRY_TOKENS = 16
STREAM_S = 5


class NotReused(AssertionError):
    """KV was computed again, or moved late, although nothing stood in the way."""


class Expectations:
    def __init__(self, world, clients, operators):
        self.world, self.clients, self.operators = world, clients, operators
        self.rng, self.model, self.counts = world.rng, world.model, world.counts

    def quiet_time(self):
        """With no other traffic: maybe bring the instances to the same weights, then see that KV is reused."""
        rng, world = self.rng, self.world
        prefill, decode = world.instances["prefill"], world.instances["decode"]
        if prefill.weights != decode.weights and rng.random() < 0.6:
            behind, ahead = rng.sample([prefill, decode], 2)
            yield from self.operators.maintain(behind, ahead.weights)
        if world.hasty:
            return
        sharded_alike = (prefill.setup.tp, prefill.setup.pp) == (decode.setup.tp, decode.setup.pp)
        if prefill.weights == decode.weights and (sharded_alike or decode.weights not in UNVERSIONED):
            yield from self.expect_transfer()
            if "stream" in prefill.setup.options:
                yield from self.expect_stream()
        sides = [side for side, setup in world.setups.items() if setup.options.get("store_max_bytes", 0) > 1 << 20]
        if sides and rng.random() < 0.7:
            yield from self.expect_store_hit(rng.choice(sides))

    def reusable_script(self, length):
        """Media and adapters are left out once anything has made their names doubtful."""
        changed = self.counts["weight changes"] or self.counts["adapters replaced"]
        named_alike = len({setup.hashes_media for setup in self.world.setups.values()}) == 1
        script = self.world.scripts.fresh(length, plain=changed or not named_alike)
        if self.model.has_state:  # prefill can't stop inside a medium
            cut = length - self.model.held_back
            script = script._replace(media=tuple(item for item in script.media if item[0] + item[1] <= cut))
        return script

    def expect_transfer(self):
        """Each prompt of a call moves once, whatever its length and however many samples it has."""
        rng, scripts, before = self.rng, self.world.scripts, self.counts.copy()
        script = self.reusable_script(max(self.model.held_back + 1, scripts.length()))
        prompts = scripts.as_list(script, 1 if script.media else rng.choice([1, 1, 2, 3]), fresh=True)
        body = self.clients.body(
            [it for it in prompts if it.prompt_tokens > self.model.held_back], rng.choice([1, 1, 3])
        )
        params = yield from self.clients.prefill(body, pushes=rng.random() < 0.5)
        yield from self.clients.drive(call := self.clients.decode(body, params))
        yield from self.expect_moved("transfers", call, before)

    def expect_stream(self):
        """Prefill stalls before its last step, and by then the first rows must reach decode."""
        world, before = self.world, self.counts.copy()
        script = world.scripts.fresh(self.rng.randint(MAX_PROMPT_TOKENS - 16, MAX_PROMPT_TOKENS), plain=True)
        prefill, decode = calls = self.clients.both(body := self.clients.body([script]), body)
        runner, batch_tokens = prefill.instance.runner, prefill.instance.setup.batch_tokens
        grows = not self.model.has_local_group or any(it.kind in ("full", "compressed") for it in self.model.caches)
        early = grows and batch_tokens < 32 and "faults" not in decode.instance.setup.options
        while early and not (prefill.sent and runner.step_ends.get(prefill.sent[0].name, [0])[-1] > 70):
            prefill.advance()
            if not decode.sent:
                decode.advance()
            yield
        if early:
            world.stalled.add("prefill")
            deadline = time.monotonic() + STREAM_S
            while not (decode.sent and decode.instance.holds_first_row(decode.sent[0].name, script)):
                if time.monotonic() > deadline:
                    raise NotReused(f"no row of {body.key} moves while prefill runs")
                decode.advance()
                yield
            world.stalled.clear()
            world.note("streams that moved KV during prefill")
        yield from self.clients.drive(*calls)
        yield from self.expect_moved("streams", decode, before)

    def expect_moved(self, what, call, before):
        yield from self.until_idle()
        if self.counts["faults_injected"] > before["faults_injected"]:
            return
        for index, script in enumerate(call.body.prompts):
            names = [child.name for child in call.sent if child.prompt == index]
            self.expect(what, call.instance, names, script.prompt_tokens - self.model.held_back, script)
        moved = self.counts["transfers receive verified"] - before["transfers receive verified"]
        assert moved <= len(call.body.prompts), f"{len(call.body.prompts)} prompts move {moved} times"
        prefill, decode = self.world.setups.values()
        for name, applies in {
            "several samples": call.body.samples > 1,
            "a list of prompts": len(call.body.prompts) > 1,
            "state between unequal TP": self.model.has_state and prefill.tp != decode.tp,
            "state and no prefix cache": self.model.has_state
            and not (prefill.prefix_caching and decode.prefix_caching),
            "state and split blocks": self.model.has_state and decode.block_parts > 1,
            f"state in layout {self.model.conv_layout}": self.model.has_state,
            **{getattr(cache, "backend", None) or cache.mixer: True for cache in self.model.caches},
        }.items():
            self.counts[f"expected {what} with {name}"] += applies and what == "transfers"

    def expect_store_hit(self, side):
        """A request is saved, vLLM's own cache is lost in one of three ways, and the request comes again."""
        instance, script = self.world.instances[side], self.reusable_script(self.world.scripts.length())
        if instance.setup.media_cache == "shm":  # media that the scheduler can't see are not saved
            script = script._replace(media=())
        faults, loss = self.counts["faults_injected"], self.rng.choice(["reset", "pause", "restart", "restart"])
        first = yield from self.clients.alone(side, [script])
        yield from self.until_idle()
        if loss == "reset":
            assert instance.core.reset_prefix_cache(False, True)
        elif loss == "pause":
            assert instance.core.pause_scheduler() is None
            instance.core.resume_scheduler()
        else:  # the decode instance always, and first, so that it never dials a port that was given up
            yield from self.operators.restart(dict.fromkeys(["decode", side]))
        again = yield from self.clients.alone(side, [script])
        if self.counts["faults_injected"] == faults and (tokens := self.stored_tokens(first)):
            self.expect("store hits", again.instance, [again.sent[0].name], tokens, script)
            self.counts[f"expected store hits after a {loss}"] += 1

    def stored_tokens(self, call):
        """The most that fills both vLLM's blocks and the store's entries. State must also have ended a step there."""
        (script,), (child,), instance = call.body.prompts, call.sent, call.instance
        unit = instance.core.scheduler.block_size
        if not (self.model.has_state or self.model.has_local_group):
            unit = math.lcm(STORE_ENTRY_TOKENS, unit)
        tokens = max(0, script.prompt_tokens - self.model.held_back) // unit * unit
        return 0 if self.model.has_state and tokens not in instance.runner.step_ends[child.name] else tokens

    def until_idle(self):
        while any(instance.core.has_work() for instance in self.world.instances.values()):
            yield

    def expect(self, what, instance, names, tokens, script):
        """One of these samples of a prompt starts at this token or later."""
        if (resumed_at := max(instance.resumed_at(name) or 0 for name in names)) < tokens:
            raise NotReused(f"{what} fail: {names} resume at token {resumed_at}, not {tokens}")
        self.world.note(f"expected {what}")
        attention = [cache for cache in self.model.caches if cache.kind != "state"]
        windows = self.model.has_local_group and any(cache.kind == "window" for cache in attention)
        for name, applies in {
            self.model.family: True,
            "several dtypes": len({cache.dtype for cache in attention}) > 1,
            "window groups": windows,
            "windows on a CPU": windows and attention[0].backend == "CPU_ATTN",
            "state": self.model.has_state,
            "draft layers": self.model.lookahead,
            "draft layers and state": self.model.lookahead and self.model.has_state,
            "new weights": instance.weights != CHECKPOINTS[0],
            "media": script.media,
            "an adapter": script.adapter,
        }.items():
            if applies:
                self.counts[f"expected {what} with {name}"] += 1
