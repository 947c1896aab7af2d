"""A prefill and a decode instance of vLLM under seeded traffic, faults and maintenance. Run it where vLLM is installed.

The engine cores, schedulers, cache managers, tensors, connectors and sockets are real, and the model is the toy one. A
seed fails if a token attends to a wrong row, a request never ends, a block leaks, or a transfer or a store hit that
nothing stands in the way of does not happen. A seed fixes the choices of each client and operator. It does not fix at
which step a transfer ends, since the engines have threads, so a failure may take several runs to come back.

Clients and operators are generators, which yield to let the instances take steps.
"""

import itertools
import logging
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import seeds
from seam.vllm_bugs import patient_lookups
from vllm.v1.engine import FinishReason
from vllm_draws import MAX_OUTPUT_TOKENS, Scripts, draw_model, draw_setups, has_several_dtypes, has_window_group
from vllm_instance import CHECKPOINTS, UNVERSIONED, VERSIONED, Instance, toy_vllm
from vllm_workers import ADAPTER_FILE, WAIT_S

SCRIPT = "tests/host_simulation/vllm_simulation.py"
PREFILL = {"do_remote_decode": True}


class NotReused(AssertionError):
    """KV was computed again, although nothing stood in the way of a transfer or a store hit."""


class Choices:
    """Draws from the running task's own generator, so that the steps which one task waits change no other's choices."""

    def __init__(self, seed):
        self.generator = random.Random(seed)

    def __getattr__(self, name):
        return getattr(self.generator, name)

    def fork(self):
        return random.Random(self.generator.getrandbits(64))

    def resume(self, task, generator):
        """Whether the task goes on."""
        outer, self.generator = self.generator, generator
        try:
            return next(task, "done") != "done"
        finally:
            self.generator = outer


class Simulation:
    def __init__(self, template, folder, seed, trace):
        self.rng = rng = Choices(seed)
        self.template, self.trace = template, trace
        self.store_path, self.adapter_path = folder / "store", folder / "adapter"
        self.adapter_path.mkdir()
        (self.adapter_path / "adapter_config.json").write_text("{}")
        (self.adapter_path / ADAPTER_FILE).write_text("first adapter")
        self.counts = Counter()
        self.model = draw_model(rng)
        self.hasty = rng.random() < 0.15
        self.setups = dict(
            zip(("prefill", "decode"), draw_setups(rng, self.model, self.store_path, self.hasty), strict=True)
        )
        self.scripts = Scripts(rng, self.model, self.setups.values())
        self.instances = {}
        self._numbers = itertools.count()
        trace(f"{self.model}\n" + "\n".join(f"{side}: {setup}" for side, setup in self.setups.items()))

    def play(self):
        rng = self.rng
        try:
            for side in self.setups:
                self.start(side, CHECKPOINTS[0])
            for _ in range(2):
                weights = rng.choice(CHECKPOINTS + VERSIONED + UNVERSIONED)
                if (choice := rng.random()) < 0.25:
                    operators = [self.rollout(weights)]
                elif choice < 0.35:
                    operators = [self.pause_both(weights)]
                else:
                    operators = [self.operator(side, weights) for side in self.setups if rng.random() < 0.5]
                self.run(*operators, *(self.client() for _ in range(rng.randint(2, 5))))
                self.run(self.quiet_time())
        finally:
            for instance in self.instances.values():
                instance.close()
        return self.counts

    def run(self, *tasks):
        """Until the tasks are done and the instances are idle. Then no block may be in use."""
        tasks = [(task, self.rng.fork()) for task in tasks]
        pace, deadline = self.rng.fork(), time.monotonic() + WAIT_S
        while tasks or any(instance.core.has_work() for instance in self.instances.values()):
            assert time.monotonic() < deadline, f"never ends: {self.describe()}"
            tasks = [task for task in tasks if self.rng.resume(*task)]
            turns = [instance.step() for instance in self.instances.values() if pace.random() < 0.85]
            if "waited" in turns and "ran" not in turns:
                time.sleep(0.0005)  # the engines' threads need the interpreter
        for instance in self.instances.values():
            instance.check_idle()

    def describe(self):
        return {
            side: {name: request.status.name for name, request in instance.core.scheduler.requests.items()}
            for side, instance in self.instances.items()
        }

    def note(self, event, detail=""):
        self.counts[event] += 1
        self.trace(f"{event} {detail}")

    def delay(self, most_steps):
        yield from range(self.rng.randint(0, most_steps))

    # Clients.

    def client(self):
        script = self.scripts.draw()
        yield from self.delay(12)
        for _ in range(self.rng.choice([1, 1, 2, 3])):
            yield from self.ask(script)
            script = self.scripts.next_turn(script)

    def ask(self, script):
        """As a router would, or of one instance alone."""
        rng = self.rng
        if rng.random() < 0.25:
            yield from self.request(rng.choice(list(self.setups)), script, rng.choice([1, 1, 2]), may_abort=True)
            return
        max_tokens = 1 if rng.random() < 0.9 else None
        (output,) = yield from self.request("prefill", script, params=PREFILL, max_tokens=max_tokens, may_abort=True)
        if output is None or not (params := output.kv_transfer_params):
            return
        yield from self.delay(rng.choice([0, 0, 30]))
        if self.hasty and rng.random() < 0.2:
            self.note("tickets abandoned")
            return
        if rng.random() < 0.12:
            self.note("tickets sent with another request")
            script = self.scripts.lookalike(script)
        for _ in range(2 if self.hasty and rng.random() < 0.2 else 1):  # a router may try again
            yield from self.request("decode", script, rng.choice([1, 1, 2, 3]), params, may_abort=True)

    def request(self, side, script, samples=1, params=None, *, max_tokens=None, may_abort=False):
        """Returns each sample's last output, or None for one that the client gave up or lost to a restart."""
        rng, instance, number = self.rng, self.instances[side], next(self._numbers)
        names = [f"{side} request {number}.{sample}" for sample in range(samples)]
        max_tokens = max_tokens or rng.choice([1, 2, 5, MAX_OUTPUT_TOKENS])
        self.trace(f"{names}: {script._replace(tokens=script.tokens[:2])}, {max_tokens=}, {params}")
        instance.add(names, script, max_tokens, params)
        patience = rng.randint(0, 8) if may_abort and rng.random() < 0.12 else -1
        while instance is self.instances[side] and not instance.ended.keys() >= set(names):
            if patience == 0:
                self.note("aborts", name := rng.choice(names))
                instance.abort(name)
            patience -= 1
            yield
        self.counts["requests"] += samples
        outputs = [instance.ended.get(name) for name in names]
        for name, output in zip(names, outputs, strict=True):
            self.trace(f"{name} ends: {output and output.finish_reason!r}, from {instance.resumed_at(name)}")
            if output is not None and output.finish_reason == FinishReason.ERROR:
                assert instance.setup.policy == "fail" and params, f"{name} fails, and should be computed again"
                self.counts["requests failed by policy"] += 1
        return outputs

    # Operators.

    def start(self, side, weights):
        """Weights are loaded after the start if no checkpoint holds them, or if the `weights` option names others."""
        setup = self.setups[side]
        first = weights if weights in CHECKPOINTS and "weights" not in setup.options else CHECKPOINTS[0]
        instance = Instance(side, self.template, self.model, setup, first, self.adapter_path, self.counts)
        self.instances[side] = instance
        if weights != first:
            instance.load_weights(weights)

    def restart(self, sides):
        """The first requests with media come again, with other media, which a counter would name alike."""
        old = [self.instances[side] for side in sides]
        for instance in old:
            self.note("restarts", instance.name)
            self.instances.pop(instance.name).close()
            self.start(instance.name, instance.weights)
        for instance in old:
            for script in instance.media_scripts[:2]:
                yield from self.request(instance.name, self.scripts.with_other_media(script))

    def operator(self, side, weights):
        rng = self.rng
        yield from self.delay(30)
        instance, choice = self.instances[side], rng.random()
        if choice < 0.15:
            self.reset(instance)
        elif choice < 0.3 and side == "decode" and self.hasty:
            yield from self.restart([side])
        elif choice < 0.3:
            self.damage_store()
        else:
            yield from self.maintain(instance, weights if choice < 0.75 else None)

    def rollout(self, weights):
        """Both instances get the same weights while a request holds KV, and they keep their requests and caches."""
        last = self.rng.choice(list(self.setups))
        for side in sorted(self.setups, key=last.__eq__):
            instance = self.instances[side]
            for _ in range(40 if side == last else 0):
                if any(request.num_computed_tokens for request in instance.unfinished()):
                    break
                yield
            yield from self.maintain(instance, weights, "keep", clears=False)

    def pause_both(self, weights):
        """The decode instance stays paused, with tickets in its queue, until the prefill instance has resumed."""
        yield from self.delay(20)
        self.note("pauses of both instances")
        meanwhile = self.maintain(self.instances["prefill"], weights)
        yield from self.maintain(self.instances["decode"], weights, meanwhile=meanwhile)

    def maintain(self, instance, weights, mode=None, *, clears=None, meanwhile=()):
        """A pause, in which the weights are replaced if `weights` names any."""
        rng, core = self.rng, instance.core
        mode = mode or rng.choice(["abort", "wait", "keep"])
        clears = rng.random() < 0.7 if clears is None else clears
        self.trace(f"{instance.name} pauses: {mode}, {clears=}")
        try:
            pending = core.pause_scheduler(mode, clears)
            while pending is not None and not pending.done():
                yield
            if pending is not None:
                pending.result()
        except RuntimeError as error:
            if mode != "keep" or "waiting for remote KV" not in str(error):  # vLLM's own limit
                raise
            self.note("pauses refused", instance.name)
            core.resume_scheduler()
            return
        yield from meanwhile
        yield from self.delay(3)
        if weights is None and clears and rng.random() < 0.3:
            self.note("adapters replaced", instance.name)
            (self.adapter_path / ADAPTER_FILE).write_text(f"adapter {next(self._numbers)}")
            instance.reload_adapter()
        elif weights is None:
            self.note("pauses that change nothing", instance.name)
        else:
            self.note("weight changes" if weights != instance.weights else "reloads", f"{instance.name} {weights}")
            instance.load_weights(weights)
            yield from self.delay(3)
        if rng.random() < 0.5:
            self.reset(instance)
        core.resume_scheduler()

    def reset(self, instance):
        """vLLM refuses while a request holds blocks, and resets the connector all the same."""
        external = self.rng.random() < 0.7
        done = instance.core.reset_prefix_cache(False, external)
        self.note("resets" if done else "resets refused", f"{instance.name}, {external=}")

    def damage_store(self):
        files = sorted(self.store_path.glob("**/entries/*/*.safetensors"))  # a draft may still be empty
        for file in self.rng.sample(files, min(2, len(files))):
            self.note("files damaged", file)
            try:
                with file.open("r+b") as opened:
                    opened.seek(-16, 2)
                    opened.write(b"not a row at all")
            except FileNotFoundError:  # evicted meanwhile
                continue

    # What must work.

    def quiet_time(self):
        """With no other traffic: maybe bring the instances to the same weights, then see that KV is reused."""
        rng, (prefill, decode) = self.rng, (self.instances[side] for side in self.setups)
        if prefill.weights != decode.weights and rng.random() < 0.6:
            behind, ahead = rng.sample([prefill, decode], 2)
            yield from self.maintain(behind, ahead.weights)
        if self.hasty:
            return
        sharded_alike = (prefill.setup.tp, prefill.setup.pp) == (decode.setup.tp, decode.setup.pp)
        if prefill.weights == decode.weights and (sharded_alike or decode.weights not in UNVERSIONED):
            yield from self.expect_transfer()
        sides = [side for side, setup in self.setups.items() if setup.options.get("store_max_bytes", 0) > 1 << 20]
        if sides and rng.random() < 0.7:
            yield from self.expect_store_hit(rng.choice(sides))

    def reusable_script(self, length):
        """Media and adapters are left out once anything has made their names doubtful."""
        changed = self.counts["weight changes"] or self.counts["adapters replaced"]
        named_alike = len({setup.hashes_media for setup in self.setups.values()}) == 1
        return self.scripts.fresh(length, plain=changed or not named_alike)

    def expect_transfer(self):
        script, faults = self.reusable_script(self.transferable_length()), self.counts["faults_injected"]
        (output,) = yield from self.request("prefill", script, params=PREFILL, max_tokens=1)
        (output,) = yield from self.request("decode", script, params=output.kv_transfer_params)
        if self.counts["faults_injected"] == faults:
            self.expect("transfers", "decode", output, script.prompt_tokens - 1, script)

    def transferable_length(self):
        """When a prefill ends, vLLM frees the blocks before the next token's window. The last token needs one more."""
        windows = [layer.window for layer in self.model.layers if layer.window and has_window_group(self.model)]
        block_tokens = self.setups["prefill"].block_tokens
        while True:
            length = max(2, self.scripts.length())
            if all(length < window or (length - window + 1) % block_tokens for window in windows):
                return length

    def expect_store_hit(self, side):
        """A request is saved, vLLM's own cache is lost in one of three ways, and the request comes again."""
        instance, script = self.instances[side], self.reusable_script(self.scripts.length())
        if instance.setup.media_cache == "shm":  # media that the scheduler can't see are not saved
            script = script._replace(media=())
        faults, loss = self.counts["faults_injected"], self.rng.choice(["reset", "pause", "restart", "restart"])
        yield from self.request(side, script)
        while instance.core.has_work():
            yield
        if loss == "reset":
            assert instance.core.reset_prefix_cache(False, True)
        elif loss == "pause":
            assert instance.core.pause_scheduler() is None
            instance.core.resume_scheduler()
        else:  # the decode instance always, and first, so that it never dials a port that was given up
            yield from self.restart(dict.fromkeys(["decode", side]))
        (output,) = yield from self.request(side, script)
        if self.counts["faults_injected"] == faults and (tokens := instance.storable(script.prompt_tokens - 1)):
            self.expect("store hits", side, output, tokens, script)
            self.counts[f"expected store hits after a {loss}"] += 1

    def expect(self, what, side, output, tokens, script):
        instance = self.instances[side]
        if (resumed_at := instance.resumed_at(output.request_id)) is None or resumed_at < tokens:
            raise NotReused(f"{what} fail: {output.request_id} resumes at token {resumed_at}, not {tokens}")
        self.note(f"expected {what}")
        for name, applies in {
            "several dtypes": has_several_dtypes(self.model),
            "window groups": has_window_group(self.model),
            "new weights": instance.weights != CHECKPOINTS[0],
            "media": script.media,
            "an adapter": script.adapter,
        }.items():
            if applies:
                self.counts[f"expected {what} with {name}"] += 1


@contextmanager
def player():
    """Gives the function that plays a seed."""

    def play(template, seed, trace):
        with tempfile.TemporaryDirectory() as folder:
            return Simulation(template, Path(folder), seed, trace).play()

    with tempfile.TemporaryDirectory() as folder, toy_vllm(Path(folder)) as template, patient_lookups(WAIT_S):
        yield partial(play, template)


if __name__ == "__main__":
    if "--trace" not in sys.argv:
        logging.disable()  # transfers fail on purpose
    with player() as play:
        sys.exit(seeds.main(play, SCRIPT))
