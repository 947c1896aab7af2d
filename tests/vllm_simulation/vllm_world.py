"""What a seed draws and runs: a model, its two instances, and the loop that steps them among the tasks.

Tasks are generators, which yield to let the instances take steps.
"""

import itertools
import logging
import random
import time
from collections import Counter

from caches.models import draw_model
from vllm_config import CHECKPOINTS
from vllm_draws import Scripts, draw_setups
from vllm_instance import Instance
from vllm_runner import ADAPTER_FILE
from vllm_workers import WAIT_S


class Warned(AssertionError):
    """The connector logged a warning, although nothing had gone wrong."""


class NeverEnds(AssertionError):
    """A request, or an offer's blocks, waited for a lease or a timeout, or for ever."""


class Warnings(logging.Handler):
    def __init__(self, trace):
        super().__init__(logging.WARNING)
        self.messages, self._trace = [], trace

    def emit(self, record):
        self.messages.append(self.format(record))
        self._trace(f"warning: {self.messages[-1]}")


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


class World:
    """A `hasty` seed has short leases and timeouts. A `calm` one has no faults, mismatches or maintenance."""

    def __init__(self, template, folder, seed, trace):
        self.rng = rng = Choices(seed)
        self.template, self.trace = template, trace
        self.store_path, self.adapter_path = folder / "store", folder / "adapter"
        self.adapter_path.mkdir()
        (self.adapter_path / "adapter_config.json").write_text("{}")
        (self.adapter_path / ADAPTER_FILE).write_text("first adapter")
        self.counts, self.numbers, self.warnings = Counter(), itertools.count(), Warnings(trace)
        self.model = draw_model(rng)
        self.hasty, self.calm = rng.choices([(True, False), (False, True), (False, False)], [15, 30, 55])[0]
        setups = draw_setups(rng, self.model, self.store_path, hasty=self.hasty, calm=self.calm)
        self.setups = dict(zip(("prefill", "decode"), setups, strict=True))
        self.scripts = Scripts(rng, self.model, self.setups.values())
        self.disturbed, self.streamed = not self.calm, []  # the calls to prefill that decode did not wait for
        self.instances, self.stalled = {}, set()  # a stalled instance is in a long forward pass
        trace(f"{self.model}\n" + "\n".join(f"{side}: {setup}" for side, setup in self.setups.items()))

    def start(self, side, weights):
        """Weights are loaded after the start if no checkpoint holds them, or if the `weights` option names others."""
        setup = self.setups[side]
        first = weights if weights in CHECKPOINTS and "weights" not in setup.options else CHECKPOINTS[0]
        instance = Instance(side, self.template, self.model, setup, first, self.adapter_path, self.counts)
        self.instances[side] = instance
        if weights != first:
            instance.load_weights(weights)

    def run(self, *tasks):
        """Until the tasks are done and the instances are idle. Then no block may be in use."""
        tasks = [(task, self.rng.fork()) for task in tasks]
        pace, deadline = self.rng.fork(), time.monotonic() + WAIT_S
        while tasks or any(instance.core.has_work() for instance in self.instances.values()):
            if time.monotonic() > deadline:
                raise NeverEnds(self.describe())
            tasks = [task for task in tasks if self.rng.resume(*task)]
            turns = [
                it.step() for it in self.instances.values() if pace.random() < 0.85 and it.name not in self.stalled
            ]
            if "waited" in turns and "ran" not in turns:
                time.sleep(0.0005)  # the engines' threads need the interpreter
        for instance in self.instances.values():
            instance.check_idle()
        if not (self.disturbed or self.streams_may_fail()):
            if self.warnings.messages:
                raise Warned("\n".join(self.warnings.messages))
            self.counts["runs that must log no warning"] += 1

    def streams_may_fail(self):
        """Whether prefill has preempted or declined a request that decode may have been waiting for."""
        for call in self.streamed:
            declined = any(not (it.kv_transfer_params or {}).get("do_remote_prefill") for it in call.outputs.values())
            declining = self.model.has_state and call.may_be_declined
            if declined or declining or any(child.name in call.instance.runner.preempted for child in call.sent):
                return True
        return False

    def describe(self):
        return {
            side: {name: request.status.name for name, request in instance.core.scheduler.requests.items()}
            for side, instance in self.instances.items()
        }

    def note(self, event, detail=""):
        self.counts[event] += 1
        self.trace(f"{event} {detail}")

    def disturb(self, event, detail=""):
        """From here on, the connector has reason to warn."""
        self.disturbed = True
        self.note(event, detail)

    def delay(self, most_steps):
        yield from range(self.rng.randint(0, most_steps))
