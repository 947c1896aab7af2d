"""What the tests of `bench`, `collect`, `estimate` and `doctor` share."""

import csv
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import seam.command

from kvferry.engine.cli.main import main
from kvferry.engine.cli.measure.case import TimingResult

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
TOKEN_BYTES = 2 * 2 * 2 * 16 * 2


def rows(folder="timings"):
    with Path(folder, "table.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def published(folder="timings"):
    return [Path(folder, name).read_bytes() for name in ("table.csv", "manifest.json")]


class FakeTimer:
    """Makes up results. `laws` give each kind's milliseconds, and no two calls give the same figures."""

    def __init__(self):
        self.laws = {"transfer": lambda tokens: 2 + tokens / 100}
        self.failing = set()
        self.timed = []
        self.moved_per_token = None

    def __call__(self, case, model, repeats):
        self.timed.append(case)
        if case.tokens in self.failing:
            return TimingResult(case, error='no room, "none"')
        times_s = [self.laws[case.kind](case.tokens) / 1000] * (repeats or 1)
        moved_bytes = self.moved_per_token and self.moved_per_token * case.tokens
        return TimingResult.timed(case, times_s, moved_bytes=moved_bytes, idle_rss_bytes=time.monotonic_ns())


def collect_until_killed(line, step, atomic):
    """Run the command, and SIGKILL it just before its `step`th change to a file."""
    changes = iter(range(step - 1))

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.mkdir", "os.symlink", "os.rename", "os.remove", "os.rmdir"):  # noqa: SIM102
            if next(changes, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch = pytest.MonkeyPatch()
    seam.command.fake_timings(monkeypatch, FakeTimer())
    seam.command.report_idle_cpus(monkeypatch)
    seam.command.pin_code_hash(monkeypatch)
    if not atomic:
        seam.command.write_table_in_place(monkeypatch)
    sys.dont_write_bytecode = True
    sys.addaudithook(hook)
    sys.exit(main(line.split()))
