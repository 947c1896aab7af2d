"""Qualify a machine for moving KV between GPUs. It needs one GPU, a checkout and the tests' packages, and no network.

    python -m benchmarks.gpu [--json] [--stand-in] [--only WORD ...]

Each step runs in processes of its own and has a time limit, so one that fails or hangs does not stop the others.
The status is 1 if any step failed.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from benchmarks import report
from benchmarks.contenders.kvferry_engine import PRELOAD
from benchmarks.contenders.one_sided import nixl_module
from benchmarks.gpu import baselines, transfers
from benchmarks.gpu.machine import ROOT, Mode
from benchmarks.gpu.transfers import Route
from kvferry.engine.cli.errors import CommandError
from kvferry.engine.cli.processes import MessagePipe, WorkerSet, receive_all

_TOTAL_S = 450
_TAIL_CHARS = 6000
_GIB = 1 << 30
_STAND_IN = "STAND-IN: no GPU took part, and these figures say nothing of one."

Figures: TypeAlias = dict[str, Any]


class Step(NamedTuple):
    name: str
    limit_s: float
    run: Callable[[float], Figures]


def steps(mode: Mode, size_bytes: int) -> Iterator[Step]:
    marker = "gpu" if mode == "gpu" else "stand_in"
    kernel_tests = ["tests/kernels/test_triton_gpu.py" if mode == "gpu" else "tests/kernels/test_triton_interpreter.py"]
    order_tests = ["tests/devices/test_cuda_transfers.py" if mode == "gpu" else "tests/devices/test_device_order.py"]
    yield Step("kernels against the reference", 100, partial(_tests, kernel_tests))
    yield Step("order of work on the streams", 80, partial(_tests, order_tests))
    for path in "cuda", "shm", "tcp", "nixl":
        arguments = ["tests/network/test_conformance.py", "-m", marker, "-k", f"{path}-{marker}"]
        yield Step(f"conformance over {path}", 70, partial(_tests, arguments))
    yield Step("sender killed mid-read", 40, partial(_between, transfers.kill_sender, Route(mode, "cuda", size_bytes)))
    yield Step("kernel speed", 40, partial(_alone, baselines.time_kernels, mode, size_bytes))
    yield Step("plain copy", 30, partial(_alone, baselines.time_plain_copy, mode, size_bytes))
    for path in "cuda", "shm", "tcp", "nixl", "auto":
        route = Route(mode, path, size_bytes if path != "tcp" else min(size_bytes, _GIB))
        yield Step(f"transfer over {path}", 50, partial(_between, transfers.time_transfers, route))
    yield Step("transfer by nixl alone", 50, partial(_nixl_alone, mode, size_bytes))
    yield Step("matmuls", 40, partial(_between, transfers.time_matmuls, Route(mode, "cuda", size_bytes)))
    if mode != "gpu":
        yield Step(
            "control ceiling", 40, partial(_between, transfers.time_transfers, Route("instant", "cuda", 4 * _GIB))
        )


def _tests(arguments: list[str], limit_s: float) -> Figures:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    command.append(f"--timeout={limit_s / 2:.0f}")  # so that a test which hangs is named, with its stack
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    with subprocess.Popen([*command, *arguments], cwd=ROOT, text=True, **options) as process:
        try:
            output, _ = process.communicate(timeout=limit_s)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            print(process.communicate()[0][-_TAIL_CHARS:], file=sys.stderr)
            raise
    summary = output.strip().rpartition("\n")[2]
    if process.returncode or " passed" not in summary:
        print(output[-_TAIL_CHARS:], file=sys.stderr)
        raise CommandError(summary)
    return {"tests": summary}


def _workers() -> WorkerSet:
    return WorkerSet(preload=PRELOAD, cleanup_s=1)


def _alone(target: Callable[..., None], mode: Mode, size_bytes: int, limit_s: float) -> Figures:
    with _workers() as workers:
        return receive_all([workers.start(target, mode, size_bytes, name="timing")], limit_s)[0]


def _pair(sender: tuple[Any, ...], receiver: tuple[Any, ...], limit_s: float) -> Figures:
    """Each is a function, and its arguments after the pipes to this process and to the other."""
    with _workers() as workers:
        started, ends = [], MessagePipe.pair()
        for name, (target, *arguments), end in zip(("sender", "receiver"), (sender, receiver), ends, strict=True):
            started.append(workers.start(target, end, *arguments, name=name))
            end.close()
        try:
            return receive_all(started[1:], limit_s)[0]
        except CommandError as error:
            if "ended with status 0" in str(error):  # it lost the sender, whose error is the cause
                receive_all(started[:1], 5)
            raise


def _between(receiver: Callable[..., Any], route: Route, limit_s: float) -> Figures:
    return {"mib": route.size_bytes >> 20} | _pair((transfers.serve, route), (receiver, route), limit_s)


def _nixl_alone(mode: Mode, size_bytes: int, limit_s: float) -> Figures:
    return _pair((baselines.run_nixl, mode, size_bytes, True), (baselines.run_nixl, mode, size_bytes, False), limit_s)


def _outcome(step: Step, left_s: float) -> Figures:
    if "nixl" in step.name and nixl_module() is None:
        return {"status": "skipped", "why": "NIXL is not installed"}
    if left_s < 5:
        return {"status": "failed", "why": "earlier steps used up the time"}
    try:
        return {"status": "ok"} | step.run(min(step.limit_s, left_s))
    except subprocess.TimeoutExpired as error:
        return {"status": "failed", "why": f"the tests did not end in {error.timeout:.0f} s"}
    except CommandError as error:
        return {"status": "failed", "why": str(error)}


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object at the end, and progress to stderr")
    parser.add_argument("--stand-in", action="store_true", help="run without a GPU, on a stand-in for its driver")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="WORD", help="the steps with one of these in the name"
    )
    options = parser.parse_args()
    if not options.stand_in and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; --stand-in runs without one")
    mode: Mode = "stand-in" if options.stand_in else "gpu"
    gpus = [] if options.stand_in else [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    every = list(steps(mode, _largest_transfer_bytes() if gpus else _GIB // 2))
    if not (chosen := [step for step in every if any(word in step.name for word in options.only)]):
        parser.error(f"--only matches none of the steps: {', '.join(step.name for step in every)}")
    say = partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)
    say(f"{', '.join(gpus) or _STAND_IN}\n{report.machine()}\n")
    results, until_s = {}, time.monotonic() + _TOTAL_S
    for step in chosen:
        start_s = time.monotonic()
        say(f"{'...':8}{step.name}")
        try:
            results[step.name] = outcome = _outcome(step, until_s - start_s)
        except KeyboardInterrupt:
            results[step.name] = {"status": "failed", "why": "interrupted"}
            break
        figures = ", ".join(f"{name} {_brief(value)}" for name, value in outcome.items() if name != "status")
        label = "" if gpus else " (stand-in)"
        say(f"{outcome['status']:8}{step.name}{label}, {time.monotonic() - start_s:.0f} s: {figures}")
    summary = {"stand_in": options.stand_in, "gpus": gpus, "machine": report.machine(), "steps": results}
    if (ceiling := results.get("control ceiling", {}).get("gb_s")) is not None:
        summary["control_ceiling_gb_s"] = ceiling
        say(f"\ncontrol_ceiling_gb_s {ceiling:.0f}")
    if options.json:
        print(json.dumps(summary, indent=2))
    return int(any(outcome["status"] == "failed" for outcome in results.values()))


def _largest_transfer_bytes() -> int:
    """Timing the kernels takes five times this much."""
    sizes = [torch.cuda.get_device_properties(n).total_memory for n in range(torch.cuda.device_count())]
    return 4 * _GIB if min(sizes) >= 30 * _GIB else _GIB


def _brief(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


if __name__ == "__main__":
    sys.exit(main())
