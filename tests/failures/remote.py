"""Objects that live in a process of their own, which a test can freeze or kill."""

import asyncio
import ctypes
import gc
import inspect
import itertools
import multiprocessing
import os
import signal
import sys
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing import forkserver
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import support  # noqa: F401
import uvloop

_FORKS = multiprocessing.get_context("forkserver")


class Died(Exception):
    """The process ended before it answered."""


class Footprint(NamedTuple):
    descriptors: int
    threads: int
    tasks: int
    shared_bytes: int

    def within(self, other):
        return all(now <= then for now, then in zip(self, other, strict=True))


def footprint():
    """What this process holds now."""
    maps = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:kvferry" in line]
    shared = sum(int(stop, 16) - int(start, 16) for start, stop in (span.split("-") for span in maps))
    descriptors, threads = (len(list(Path("/proc/self", name).iterdir())) for name in ("fd", "task"))
    return Footprint(descriptors, threads, len(asyncio.all_tasks()), shared)


def private_bytes():
    """This process's resident heap, without garbage and without what the allocator merely keeps."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


class Remote:
    """`remote.method(...)` calls it on `kind(*arguments)` in a child, and returns a future. Calls begin in order."""

    def __init__(self, kind, *arguments):
        _FORKS.set_forkserver_preload(["pytest", "warm_fork"])
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # older Pythons preload without it
            forkserver.ensure_running()
        self._pipe, far = _FORKS.Pipe()
        self.process = _FORKS.Process(target=_serve, args=(far, kind, arguments), daemon=True)
        self.process.start()
        far.close()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._pipe.fileno(), self._read)
        self._numbers = itertools.count()
        self._calls = {}

    def __getattr__(self, name):
        return partial(self._call, name)

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        if self._pipe.closed:
            return
        self.process.kill()
        self._loop.remove_reader(self._pipe.fileno())
        self._pipe.close()
        self.process.join()
        self.process.close()
        for answer in self._calls.values():
            if not answer.done():
                answer.set_exception(Died())

    def _call(self, name, *arguments, **keywords):
        answer = self._calls[number := next(self._numbers)] = self._loop.create_future()
        self._pipe.send((number, name, arguments, keywords))
        return answer

    def _read(self):
        try:
            number, value, failure = self._pipe.recv()
        except (EOFError, OSError):
            return self.kill()
        if not (answer := self._calls.pop(number)).done():
            answer.set_exception(AssertionError(failure)) if failure else answer.set_result(value)
        return None


def _serve(pipe, kind, arguments):
    async def answer(target, number, name, arguments, keywords):
        try:
            value = getattr(target, name)(*arguments, **keywords)
            reply = number, await value if inspect.isawaitable(value) else value, None
        except Exception:
            reply = number, None, traceback.format_exc()
        with suppress(OSError):
            pipe.send(reply)

    async def main():
        target, tasks = kind(*arguments), set()

        def read():
            try:
                task = asyncio.create_task(answer(target, *pipe.recv()))
            except (EOFError, OSError):
                os._exit(0)
            tasks.add(task)
            task.add_done_callback(tasks.remove)

        asyncio.get_running_loop().add_reader(pipe.fileno(), read)
        await asyncio.Event().wait()

    uvloop.run(main())
