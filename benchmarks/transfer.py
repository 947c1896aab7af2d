"""kvferry beside other engines and memcpy, on the same work, taking turns within one run.

    python -m benchmarks.transfer [--cases ABC] [--only NAME ...] [--runs 3] [--rounds 2] [--chart FILE] [--table FILE]

The clock runs in the receiver, from telling the other processes to start until it knows that its pages are
written. For kvferry that is the group's verdict. Every contender is left idle for 10 ms before each
transfer, as in a server, and every transfer's bytes are checked afterwards.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import report
from benchmarks.contenders.kvferry_engine import PRELOAD
from benchmarks.contenders.setups import ENVIRONMENT, SETUPS
from benchmarks.network import isolate
from benchmarks.report import Sample
from benchmarks.work import CASES, IDLE_S, TIMEOUT_S, PoolContents
from kvferry.engine.cli.processes import MessagePipe, WorkerSet, receive_all

_WARM_UP_RUNS = 2
_SENDER_SEED, _RECEIVER_SEED = 1, 2


async def run_contender(
    parent: MessagePipe, name: str, case_name: str, process: int, peers: list[MessagePipe], scratch: str
) -> None:
    """One process's part in a round. It sends the parent its timings, of which only process 0 has any."""
    torch.set_num_threads(1)
    setup, case = SETUPS[name], CASES[case_name]
    os.environ.update(ENVIRONMENT | setup.environment)
    contender = setup.kind(case, process, peers, scratch, **setup.cases[case_name])
    buffers, sent = contender.allocate(), PoolContents(_SENDER_SEED)
    (sent if contender.sends else PoolContents(_RECEIVER_SEED, case.heads)).fill(buffers)
    await contender.connect()
    timings = []
    for run in range(_WARM_UP_RUNS + case.runs):
        source, target = case.blocks(run)
        if process == 0:
            for pipe in peers:
                pipe.receive()  # it is ready
            await asyncio.sleep(IDLE_S)
            cpu_s, start_s = time.process_time(), time.perf_counter()
            for pipe in peers:
                pipe.send()
            await contender.move(source, target)
            wall_s, cpu_s = time.perf_counter() - start_s, time.process_time() - cpu_s
            for pipe in peers:
                pipe.send()
            cpu_s += await contender.next_message() + sum(pipe.receive() for pipe in peers[1:])
            timings.append((wall_s, cpu_s))
        else:
            peers[0].send()
            await contender.next_message()
            cpu_s = time.process_time()
            await contender.move(source, target)
            await contender.next_message()
            peers[0].send(time.process_time() - cpu_s)
        if not contender.sends:
            sent.check(buffers, source, target, contender.rank * case.heads)
    for pipe in peers:
        pipe.exchange()  # nobody leaves while another is at work
    await contender.close()
    parent.send(timings[_WARM_UP_RUNS:])


def time_contender(name: str, case_name: str) -> list[Sample]:
    case = CASES[case_name]
    receivers = SETUPS[name].kind.receivers(case)
    first_ends, other_ends = zip(*(MessagePipe.pair() for _ in range(receivers)), strict=True)
    # A contender that polls never yields to its loop, so it can't be interrupted, only killed.
    with tempfile.TemporaryDirectory() as scratch, WorkerSet(preload=PRELOAD, cleanup_s=0) as workers:
        started = []
        for process, peers in enumerate([list(first_ends), *([end] for end in other_ends)]):
            started.append(
                workers.start(run_contender, name, case_name, process, peers, scratch, name=f"{name} {process}")
            )
            for pipe in peers:
                pipe.close()
        timings, *_ = receive_all(started, TIMEOUT_S)
    return [Sample(receivers * case.receiver_bytes, *timing) for timing in timings]


def time_memcpy(case_name: str) -> list[Sample]:
    """One thread, one contiguous copy."""
    case, samples = CASES[case_name], []
    source = np.random.default_rng(0).integers(1 << 64, size=case.receiver_bytes // 8, dtype=np.uint64)
    target = ~source
    for _ in range(_WARM_UP_RUNS + case.runs):
        time.sleep(IDLE_S)
        cpu_s, start_s = time.process_time(), time.perf_counter()
        target.data[:] = source.data
        samples.append(Sample(source.nbytes, time.perf_counter() - start_s, time.process_time() - cpu_s))
    return samples[_WARM_UP_RUNS:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", default="ABC")
    parser.add_argument("--only", nargs="+", choices=[*SETUPS, "memcpy"], default=[*SETUPS, "memcpy"], metavar="NAME")
    parser.add_argument("--runs", type=int, default=3, help="of the whole benchmark; each gives a median and a ratio")
    parser.add_argument("--rounds", type=int, default=2, help="the turns that each contender has in a run")
    parser.add_argument("--chart", type=Path, help="also draw the results; needs matplotlib")
    parser.add_argument(
        "--table", type=Path, help="also write the table to this file, between its two markers if it has them"
    )
    options = parser.parse_args()
    if not options.cases or set(options.cases) - set(CASES):
        parser.error(f"--cases takes letters from {''.join(CASES)}")
    if min(options.runs, options.rounds) < 1:
        parser.error("--runs and --rounds must be at least 1")
    isolated, names = isolate(), []
    for name in options.only:
        if name in SETUPS and (reason := SETUPS[name].skip_reason(isolated=isolated)):
            print(f"skipping {name}: {reason}", file=sys.stderr)
        else:
            names.append(name)
    results: report.Results = {case: {} for case in options.cases}
    for run, case, turn in itertools.product(range(options.runs), options.cases, range(options.rounds)):
        for name in (name for name in names if name == "memcpy" or case in SETUPS[name].cases):
            samples = time_memcpy(case) if name == "memcpy" else time_contender(name, case)
            results[case].setdefault(name, [[] for _ in range(options.runs)])[run] += samples
            print(f"run {run + 1}, {case}, round {turn + 1}, {name}: {report.speed(samples):.2f} GB/s", file=sys.stderr)
    print(table := report.table(results))
    if options.table:
        report.write_table(options.table, table)
    if options.chart:
        report.draw(results, options.chart)


if __name__ == "__main__":
    main()
