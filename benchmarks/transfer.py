"""kvferry beside other engines and memcpy, on the same work, taking turns within one run.

    python -m benchmarks.transfer [--cases ABC] [--only NAME ...] [--rounds 3] [--chart FILE.svg] [--table FILE.md]

The clock runs in the receiver, from telling the other processes to start until it knows that its pages are
written. For kvferry that is the group's verdict. Every run's bytes are checked afterwards.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.contenders.roster import ENVIRONMENT, ROSTER
from benchmarks.processes import Line, isolate, lines, running
from benchmarks.report import Sample
from benchmarks.work import CASES, Contents

_WARM_UP_RUNS = 2
_SENDER_SEED, _RECEIVER_SEED = 1, 2


async def take_part(name: str, case_name: str, process: int, peers: list[Line], out: Line | None, scratch: str) -> None:
    entry, case = ROSTER[name], CASES[case_name]
    os.environ.update(ENVIRONMENT | entry.environment)
    contender = entry.kind(case, process, peers, scratch, **entry.cases[case_name])
    buffers, sent = contender.allocate(), Contents(_SENDER_SEED)
    (sent if contender.sends else Contents(_RECEIVER_SEED, case.heads)).fill(buffers)
    await contender.connect()
    timings = []
    for run in range(_WARM_UP_RUNS + case.runs):
        source, target = case.blocks(run)
        if process == 0:
            for line in peers:
                line.receive()  # it is ready
            cpu_s, start_s = time.process_time(), time.perf_counter()
            for line in peers:
                line.send()
            await contender.move(source, target)
            wall_s, cpu_s = time.perf_counter() - start_s, time.process_time() - cpu_s
            for line in peers:
                line.send()
            cpu_s += await contender.next_order() + sum(line.receive() for line in peers[1:])
            timings.append((wall_s, cpu_s))
        else:
            peers[0].send()
            await contender.next_order()
            cpu_s = time.process_time()
            await contender.move(source, target)
            await contender.next_order()
            peers[0].send(time.process_time() - cpu_s)
        if not contender.sends:
            sent.check(buffers, source, target, contender.rank * case.heads)
    for line in peers:
        line.swap()  # nobody leaves while another is at work
    await contender.close()
    if out is not None:
        out.send(timings[_WARM_UP_RUNS:])


def time_contender(name: str, case_name: str) -> list[Sample]:
    case = CASES[case_name]
    receivers = ROSTER[name].kind.receivers(case)
    results, out = lines()
    hub, spokes = zip(*(lines() for _ in range(receivers)), strict=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.enter_context(running(take_part, name, case_name, 0, list(hub), out, scratch))
        for process, line in enumerate(spokes, start=1):
            stack.enter_context(running(take_part, name, case_name, process, [line], None, scratch))
        return [Sample(receivers * case.receiver_bytes, *timing) for timing in results.receive()]


def time_memcpy(case_name: str) -> list[Sample]:
    """One thread, one contiguous copy."""
    case, samples = CASES[case_name], []
    source = np.random.default_rng(0).integers(1 << 64, size=case.receiver_bytes // 8, dtype=np.uint64)
    target = ~source
    for _ in range(_WARM_UP_RUNS + case.runs):
        cpu_s, start_s = time.process_time(), time.perf_counter()
        target.data[:] = source.data
        samples.append(Sample(source.nbytes, time.perf_counter() - start_s, time.process_time() - cpu_s))
    return samples[_WARM_UP_RUNS:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", default="ABC")
    parser.add_argument("--only", nargs="+", choices=[*ROSTER, "memcpy"], default=[*ROSTER, "memcpy"], metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="also draw the results; needs matplotlib")
    parser.add_argument(
        "--table", type=Path, help="also write the table to this file, between its two markers if it has them"
    )
    options = parser.parse_args()
    if not options.cases or set(options.cases) - set(CASES):
        parser.error(f"--cases takes letters from {''.join(CASES)}")
    isolated, names = isolate(), []
    for name in options.only:
        if name in ROSTER and (obstacle := ROSTER[name].obstacle(isolated=isolated)):
            print(f"skipping {name}: {obstacle}", file=sys.stderr)
        else:
            names.append(name)
    results: report.Results = {case: {} for case in options.cases}
    for case in options.cases:
        for number in range(options.rounds):
            for name in (name for name in names if name == "memcpy" or case in ROSTER[name].cases):
                samples = time_memcpy(case) if name == "memcpy" else time_contender(name, case)
                results[case].setdefault(name, []).extend(samples)
                print(f"{case}, round {number + 1}, {name}: {report.speed(samples):.2f} GB/s", file=sys.stderr)
    print(table := report.table(results))
    if options.table:
        report.write_table(options.table, table)
    if options.chart:
        report.draw(results, options.chart)


if __name__ == "__main__":
    main()
