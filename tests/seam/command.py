"""The `kvferry` command, and the worker processes that it starts."""

import atexit
import errno
import functools
import multiprocessing
import os
import signal
import sys
import time
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerProcess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from kvferry.engine.cli import processes
from kvferry.engine.cli.doctor import checks, kernel_check
from kvferry.engine.cli.measure import rank, runtime, table, timer
from kvferry.engine.cli.measure.request_pool import RequestPool
from kvferry.engine.telemetry import metrics


def fork_workers(monkeypatch):
    """Fork the command's workers from a server that has torch loaded, which saves seconds for each of them.

    Returns the class of such a process, for a test to start its own.
    """
    monkeypatch.setattr(forkserver, "connect_to_new_process", _fork_server().connect_to_new_process)
    context = SimpleNamespace(Process=_ForkedProcess)
    library = SimpleNamespace(**vars(multiprocessing) | {"get_context": lambda _: context})
    monkeypatch.setattr(processes, "multiprocessing", library)
    return _ForkedProcess


@functools.cache
def _fork_server():
    server = forkserver.ForkServer()  # not the shared one, whose preloads other tests choose
    server.set_forkserver_preload(["pytest", "worker_preload"])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # older Pythons preload without it
        server.ensure_running()
    atexit.register(server._stop)
    return server


class _ForkedProcess(ForkServerProcess):
    """Writes to the stderr of the test that starts it, as a spawned process does, and not to the server's."""

    def start(self):
        with Connection(os.dup(2), readable=False) as self.stderr:
            super().start()

    def run(self):
        os.dup2(self.stderr.fileno(), 2)
        super().run()


def fake_timings(monkeypatch, measure):
    """`measure(case, model, repeats)` gives each case's result, and no worker starts."""
    monkeypatch.setattr(timer.CaseTimer, "measure", staticmethod(measure))


def drop_minimum_timing_span(monkeypatch):
    """A case then ends after its default number of runs, however little time they took."""
    monkeypatch.setattr(timer, "_TIMED_S", 0)


def record_timing_steps(monkeypatch):
    """Returns a list that gains (name, seconds, answers) for each step that the ranks are asked to do."""
    ask, steps = timer._ask, []

    def record(workers, step, **arguments):
        began_s, answers = time.monotonic(), ask(workers, step, **arguments)
        steps.append((step, time.monotonic() - began_s, answers))
        return answers

    monkeypatch.setattr(timer, "_ask", record)
    return steps


def pin_code_hash(monkeypatch, value="abc"):
    """The source may be edited while tests run, and `collect` would then refuse to add to its own table."""
    monkeypatch.setattr(runtime, "code_hash", lambda: value)


def report_idle_cpus(monkeypatch):
    """Other tests load the machine, which would add a warning to stderr."""
    monkeypatch.setattr(runtime, "busy_share", lambda: 0.0)


def report_busy_cpus(monkeypatch, shares):
    """Other work takes each of these shares of the CPUs in turn."""
    monkeypatch.setattr(runtime, "busy_share", iter(shares).__next__)


def fake_cpu_ticks(monkeypatch, readings, cores):
    """The command may use only `cores`, and gets each of `readings` in turn from /proc/stat."""
    readings = iter(readings)
    monkeypatch.setattr(runtime, "os", SimpleNamespace(sched_getaffinity=lambda _: cores))
    monkeypatch.setattr(runtime, "Path", lambda _: SimpleNamespace(read_text=lambda: next(readings)))


def hide_nixl_and_gpus(monkeypatch):
    """The doctor then finds the same on every machine."""
    monkeypatch.setattr(runtime, "NIXL", ())
    monkeypatch.setattr(checks, "_gpus", list)


def refuse_symbolic_links(monkeypatch):
    """As a FAT or SMB file system does."""

    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", refuse)


def write_table_in_place(monkeypatch):
    """Write a table's files one by one, instead of replacing both in one step."""

    def in_place(folder, files):
        for name, data in files.items():
            (folder / name).write_bytes(data)

    monkeypatch.setattr(table, "publish", in_place)


def limit_named_peers(monkeypatch, count):
    """To pass the real limit takes 66 engines, and more open files than many machines allow."""
    monkeypatch.setattr(metrics, "MAX_PEERS", count)


def change_reference_answer(monkeypatch, number):
    """The demo's single process gives one token too many for this request, counted from 1."""
    from kvferry.engine.cli.demo.model import SingleProcess  # transformers is slow to import

    answer, calls = SingleProcess.answer, []

    def changed(*args):
        calls.append(args)
        return answer(*args) + [0] * (len(calls) == number)

    monkeypatch.setattr(SingleProcess, "answer", changed)


def remove_numba_from_ranks(monkeypatch):
    """As if it were not installed."""
    _patch_workers(monkeypatch, rank, _remove_numba)


def take_loopback_from_ranks(monkeypatch):
    """As in a container whose loopback interface is down."""
    _patch_workers(monkeypatch, rank, _refuse_network)


def send_other_bytes(monkeypatch):
    """Senders hold, and so attest, bytes that the receivers' own check does not expect."""
    _patch_workers(monkeypatch, rank, _fill_with_ones)


def kill_receiver_at(monkeypatch, tokens):
    """The receiver of a case of this length is killed, as when memory runs out, while its sender waits."""
    _patch_workers(monkeypatch, rank, functools.partial(_die_at, tokens))


def wrap_offsets_at_32_bits(monkeypatch):
    """In the doctor's kernel check, a write beyond 4 GiB goes to a low block instead."""
    _patch_workers(monkeypatch, kernel_check, _wrap_offsets)


def _patch_workers(monkeypatch, module, patch):
    """Each worker that runs `module.serve` calls `patch` first, in its own process."""
    monkeypatch.setattr(module, "serve", functools.partial(_serve_patched, module.__name__, patch))


def _serve_patched(module_name, patch, *arguments):
    patch()
    return sys.modules[module_name].serve(*arguments)


def _remove_numba():
    sys.modules["numba"] = None
    for name in [name for name in sys.modules if name.startswith("kvferry.kernels.cpu")]:
        del sys.modules[name]


def _refuse_network():
    opened = rank.TimedRank.open

    async def refuse(self, case, **arguments):
        if case["transport"] != "shm":
            raise OSError("Cannot assign requested address")
        return await opened(self, case, **arguments | {"kernels": "cpu"})  # Triton is slow to load

    rank.TimedRank.open = refuse


def _fill_with_ones():
    RequestPool.fill = lambda self: [view.fill_(1) for view in self.pool.views.values()]


def _die_at(tokens):
    transfer = rank.TimedRank.transfer

    async def die(self, **arguments):
        if self._source is not None and len(self._request.extent.tokens) == tokens:
            os.kill(os.getpid(), signal.SIGKILL)
        return await transfer(self, **arguments)

    rank.TimedRank.transfer = die


def _wrap_offsets():
    pages = kernel_check._pages
    kernel_check._pages = lambda memory, blocks: pages(memory, blocks % ((1 << 32) // memory.shape[1]))
