"""Plants faults in the connector, one at a time, and sees the simulation find them. It needs vLLM."""

import argparse
import logging
import sys
from itertools import islice
from unittest.mock import patch

import seeds
from toy_model import WrongRow
from vllm_simulation import SCRIPT, NotReused, player

from kvferry.engine.hosts.vllm import salts, scheduler
from kvferry.engine.hosts.vllm.connector import KVFerryConnector
from kvferry.engine.hosts.vllm.scheduler import SchedulerHalf
from kvferry.engine.hosts.vllm.worker import WorkerHalf


def nothing(*_):
    return None


def salts_of_any_weights(half, tracked):
    return half._salts.of(tracked.request, tracked.inputs)


def leave_store(connector):
    connector._scheduler._store = None


PLANTS = {
    "a window's first block is cached with rows missing": (WrongRow, SchedulerHalf, "_plan_windows", nothing),
    "the workers keep the old weights' name": (WrongRow, WorkerHalf, "_change_weights", nothing),
    "KV from before a change of weights is cached after it": (WrongRow, scheduler, "set_cache_salt", nothing),
    "KV from before a change of weights is sent after it": (WrongRow, SchedulerHalf, "_salts_of", salts_of_any_weights),
    "media are named by vLLM's counter": (WrongRow, salts, "_digest_media", lambda feature: feature.identifier),
    "a failed load is not reported": (WrongRow, WorkerHalf, "_refuse", nothing),
    "every request has the same salt": (WrongRow, salts.Salts, "of", lambda *_: (b"",)),
    "nothing is loaded": (NotReused, SchedulerHalf, "match", lambda *_: 0),
    "a pause turns the store off": (NotReused, KVFerryConnector, "reset_cache", leave_store),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=400, help="how many to try for each fault")
    parser.add_argument("--catches", type=int, default=1, help="how many of them must find it")
    arguments, missed = parser.parse_args(), 0
    logging.disable()
    with player() as play:
        for name, (error, *replacement) in PLANTS.items():
            with patch.object(*replacement):
                failures = seeds.failures(play, range(arguments.seeds), SCRIPT)
                caught = list(islice((it.seed for it in failures if isinstance(it.error, error)), arguments.catches))
            missed += len(caught) < arguments.catches
            print(f"{name}: {error.__name__} in seeds {caught}", flush=True)
    print(f"{missed} of {len(PLANTS)} planted faults were missed.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
