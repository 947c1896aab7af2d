"""A prefill and a decode instance of vLLM under seeded traffic, faults and maintenance. Run it where vLLM is installed.

The engine cores, schedulers, cache managers, tensors, connectors and sockets are real, and the model is the toy one. A
seed fails if a token attends to a wrong row, a request never ends, an offer waits for its lease, a block leaks, the
connector warns for no reason, or a transfer or a store hit that nothing stands in the way of does not happen.

A seed fixes the choices of each client and operator. It does not fix at which step a transfer ends, since the engines
have threads, so a failure may take several runs to come back.
"""

import logging
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from host_simulation import seeds
from seam.vllm_bugs import patient_lookups
from vllm_clients import Clients
from vllm_config import CHECKPOINTS, UNVERSIONED, VERSIONED, conv_layout, toy_vllm
from vllm_expectations import Expectations
from vllm_operators import Operators
from vllm_workers import WAIT_S
from vllm_world import World

SCRIPT = "tests/vllm_simulation/vllm_simulation.py"


def simulate(world):
    rng, clients = world.rng, Clients(world)
    operators = Operators(world, clients)
    expectations = Expectations(world, clients, operators)
    for side in world.setups:
        world.start(side, CHECKPOINTS[0])
    for _ in range(2):
        weights = rng.choice(CHECKPOINTS + VERSIONED + UNVERSIONED)
        if world.calm:
            tasks = []
        elif (choice := rng.random()) < 0.3:
            tasks = [operators.rollout(weights)]
        elif choice < 0.42:
            tasks = [operators.pause_both(weights)]
        else:
            tasks = [operators.operator(side, weights) for side in world.setups if rng.random() < 0.6]
        world.run(*tasks, *(clients.client() for _ in range(rng.randint(2, 4))))
        world.run(expectations.quiet_time())
    assert world.counts["transfers receive verified"] <= world.counts["prompts sent to decode"], "a prompt moved twice"


@contextmanager
def logging_to(handler):
    """Only the connector's warnings are kept. Transfers fail on purpose, so vLLM has much to say."""
    ours = {"handlers": [handler], "propagate": False}
    logging.getLogger("vllm").setLevel(logging.CRITICAL)
    logging.getLogger("vllm.kvferry").setLevel(logging.WARNING)
    with (
        patch.multiple(logging.getLogger("kvferry"), **ours),
        patch.multiple(logging.getLogger("vllm.kvferry"), **ours),
    ):
        yield


@contextmanager
def player():
    """Gives the function that plays a seed."""

    def play(template, seed, trace):
        with tempfile.TemporaryDirectory() as folder:
            world = World(template, Path(folder), seed, trace)
            with conv_layout(world.model), logging_to(world.warnings):
                try:
                    simulate(world)
                finally:
                    for instance in world.instances.values():
                        instance.close()
            return +world.counts

    with tempfile.TemporaryDirectory() as folder, toy_vllm(Path(folder)) as template, patient_lookups(WAIT_S):
        yield partial(play, template)


if __name__ == "__main__":
    with player() as play:
        sys.exit(seeds.main(play, SCRIPT))
