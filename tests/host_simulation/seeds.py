"""Runs a simulation over a range of seeds, adds up what happened, and says how to replay a seed that fails.

A simulation is a function `play(seed, trace)`. It returns its counts by name, raises if a promise is broken, and calls
`trace(text)` for each step. `script` is the path, from the repository's root, of the file that calls `main`.
"""

import argparse
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple


class Failure(NamedTuple):
    seed: int
    error: Exception
    script: str

    def __str__(self):
        replay = f"python {self.script} --seeds {self.seed} --trace"
        return f"{type(self.error).__name__}: {self.error}\nReplay it with: {replay}"


def failures(play, seeds, script, counts=None):
    """Yields each failure as it happens. The counts of the clean seeds are added to `counts`."""
    counts = Counter() if counts is None else counts
    for seed in seeds:
        try:
            counts.update(play(seed, lambda text: None), seeds=1)
        except Exception as error:
            counts["seeds"] += 1
            yield Failure(seed, error, script)


def run(play, seeds, script):
    """The counts of these seeds together, and their failures."""
    counts = Counter()
    return counts, list(failures(play, seeds, script, counts))


def main(play, script, argv=None):
    """The command line. Returns its exit status."""
    parser = argparse.ArgumentParser(prog=script)
    parser.add_argument("--seeds", type=_seeds, default=range(2000), help="N, or FIRST:STOP (default 0:2000)")
    parser.add_argument("--trace", action="store_true", help="print every step, and stop at the first failure")
    arguments = parser.parse_args(argv)
    started_s, counts, failed = time.monotonic(), Counter(), 0
    with suppress(KeyboardInterrupt):  # print the counts so far
        if arguments.trace:
            for seed in arguments.seeds:
                counts.update(play(seed, print), seeds=1)
        else:
            for failure in failures(play, arguments.seeds, script, counts):
                failed += 1
                print(failure, flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:12,}  {name}")
    print(f"{failed:,} of {counts['seeds']:,} seeds failed ({time.monotonic() - started_s:.0f} s).")
    return 1 if failed or counts["seeds"] < len(arguments.seeds) else 0


def _seeds(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop or int(first) + 1))
