"""Plants faults in the connector, one at a time, and sees the simulation find them. It needs vLLM."""

import argparse
import logging
import sys
from itertools import islice

from host_simulation import seeds
from host_simulation.toy_model import WrongRow
from seam import vllm_bugs
from vllm_expectations import NotReused
from vllm_simulation import SCRIPT, player

PLANTS = {name: (WrongRow, plant) for name, plant in vllm_bugs.WRONG_ROWS.items()}
PLANTS |= {name: (NotReused, plant) for name, plant in vllm_bugs.NO_REUSE.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=400, help="how many to try for each fault")
    parser.add_argument("--catches", type=int, default=1, help="how many of them must find it")
    arguments, missed = parser.parse_args(), 0
    logging.disable()
    with player() as play:
        for name, (error, plant) in PLANTS.items():
            with plant:
                failures = seeds.failures(play, range(arguments.seeds), SCRIPT)
                caught = list(islice((it.seed for it in failures if isinstance(it.error, error)), arguments.catches))
            missed += len(caught) < arguments.catches
            print(f"{name}: {error.__name__} in seeds {caught}", flush=True)
    print(f"{missed} of {len(PLANTS)} planted faults were missed.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
