"""Runs the protocol under faults, one world for each seed, and prints what happened in all of them.

python tests/simulation/simulate.py --seeds 0:100000 --jobs 2
python tests/simulation/simulate.py --seeds 1234 --trace
"""

import argparse
import gc
import logging
import multiprocessing
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

from sim_crowd import Crowd
from sim_fleet import Fleet
from sim_world import World
from tqdm import tqdm

_BATCH = 250


def world(seed, *, trace=False):
    """Seeds that end in 6 or 7 fetch by content, and those that end in 9 have peers that freeze for ever."""
    return {6: Fleet, 7: Fleet, 9: Crowd}.get(seed % 10, World)(seed, trace=trace)


def simulate(seeds):
    """The counts of these seeds together, and a report of each that failed."""
    counts, failures = Counter(), []
    for seed in seeds:
        counts["seeds"] += 1
        try:
            counts.update(world(seed).run())
        except Exception as error:
            replay = f"python tests/simulation/simulate.py --seeds {seed} --trace"
            failures.append(f"{type(error).__name__}: {error}\nReplay it with: {replay}")
    return counts, failures


def _seeds(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop or int(first) + 1))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=_seeds, default=range(500), help="N, or FIRST:STOP (default 0:500)")
    parser.add_argument("--jobs", type=int, default=1, help="processes (default 1); the counts do not depend on it")
    parser.add_argument("--trace", action="store_true", help="print every step and action, and stop at a failure")
    arguments = parser.parse_args(argv)
    seeds, started_s, counts, failed = arguments.seeds, time.monotonic(), Counter(), 0
    if arguments.trace:
        for seed in seeds:
            world(seed, trace=True).run()
        return 0
    batches = [seeds[n : n + _BATCH] for n in range(0, len(seeds), _BATCH)]
    with multiprocessing.get_context("fork").Pool(arguments.jobs, _prepare) as pool, suppress(KeyboardInterrupt):
        for batch, failures in tqdm(pool.imap(simulate, batches), total=len(batches), unit="batch", mininterval=5):
            counts.update(batch)
            failed += len(failures)
            for failure in failures:
                print(failure, flush=True)
    counts["faults"] = sum(count for name, count in counts.items() if name.startswith("fault: "))
    for name, count in sorted(counts.items()):
        print(f"{count:12,}  {name}")
    print(f"{failed:,} of {counts['seeds']:,} seeds failed ({time.monotonic() - started_s:.0f} s).")
    return 1 if failed or counts["seeds"] < len(seeds) else 0


def _prepare():
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent prints the counts so far
    logging.disable(logging.WARNING)  # of each block that has gone bad
    gc.freeze()  # or each full collection would walk all of torch
    gc.set_threshold(20_000)


if __name__ == "__main__":
    sys.exit(main())
