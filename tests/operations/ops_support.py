"""What the tests of `bench`, `collect`, `estimate` and `doctor` share, and workers with something wrong."""

import csv
import os
import signal
import sys
import time
from pathlib import Path

from kvferry.engine.cli.main import main
from kvferry.engine.cli.measure import parity, publish, rank, runtime, table
from kvferry.engine.cli.measure.case import Result
from kvferry.engine.cli.measure.crew import Crew
from kvferry.engine.cli.measure.pages import Pages

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
TOKEN_BYTES = 2 * 2 * 2 * 16 * 2
RUNTIME = {"code": "abc", "python": "3.11.0", "torch": "2.11.0", "linux": "6.1", "cpu": "a CPU", "cores": "2"}


def rows(folder="timings"):
    with Path(folder, "table.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def published(folder="timings"):
    return [Path(folder, name).read_bytes() for name in ("table.csv", "manifest.json")]


class Stopwatch:
    """Stands in for `Crew.measure`. `laws` give each kind's milliseconds, and no two calls give the same figures."""

    def __init__(self):
        self.laws = {"transfer": lambda tokens: 2 + tokens / 100}
        self.failing = set()
        self.timed = []

    def __call__(self, case, model, repeats):
        self.timed.append(case)
        if case.tokens in self.failing:
            return Result(case, error='no room, "none"')
        times_s = [self.laws[case.kind](case.tokens) / 1000] * (repeats or 1)
        return Result.timed(case, times_s, idle_rss_bytes=time.monotonic_ns())


def collect_until_killed(line, step, atomic):
    """Run the command, and SIGKILL it just before its `step`th change to a file."""
    changes = iter(range(step - 1))

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.mkdir", "os.symlink", "os.rename", "os.remove", "os.rmdir"):  # noqa: SIM102
            if next(changes, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

    def in_place(folder, files):
        for name, data in files.items():
            (folder / name).write_bytes(data)

    Crew.measure, runtime.describe = Stopwatch(), lambda gpus: dict(RUNTIME)
    runtime.busy_share = float
    table.publish = publish.publish if atomic else in_place
    sys.dont_write_bytecode = True
    sys.addaudithook(hook)
    sys.exit(main(line.split()))


_serve = rank.serve


def without_numba(link):
    sys.modules["numba"] = None
    for name in [name for name in sys.modules if name.startswith("kvferry.kernels.cpu")]:
        del sys.modules[name]
    return _serve(link)


def without_loopback(link):
    """As in a container whose loopback interface is down."""
    opened = rank.Rank.open

    async def refuse(self, case, **arguments):
        if case["transport"] != "shm":
            raise OSError("Cannot assign requested address")
        return await opened(self, case, **arguments | {"kernels": "cpu"})  # Triton is slow to load

    rank.Rank.open = refuse
    return _serve(link)


def with_other_bytes(link):
    Pages.fill = lambda self: [view.fill_(1) for view in self.pool.views.values()]
    return _serve(link)


def dying_at_48_tokens(link):
    """A receiver is killed, as by the kernel when memory runs out, while its sender waits."""
    transfer = rank.Rank.transfer

    async def die(self, **arguments):
        if self._source is not None and len(self._pages.extent.tokens) == 48:
            os.kill(os.getpid(), signal.SIGKILL)
        return await transfer(self, **arguments)

    rank.Rank.transfer = die
    return _serve(link)


_compare = parity.serve


def with_32_bit_offsets(link, device):
    """Kernels whose offsets wrap at 4 GiB write to a low block instead."""
    pages = parity._pages
    parity._pages = lambda memory, blocks: pages(memory, blocks % ((1 << 32) // memory.shape[1]))
    _compare(link, device)
