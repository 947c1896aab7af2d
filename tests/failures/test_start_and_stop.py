"""Starts that fail or are cancelled, and ends that nobody planned. None may leave anything behind."""

import asyncio
import atexit
import gc
import os
import resource
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import seam.bugs
from party import Party, aftermath, halfway, soon
from remote import footprint
from support import make_pool, until

from kvferry.engine import BlockingEngine, Engine


@contextmanager
def limited(what, most):
    old = resource.getrlimit(what)
    resource.setrlimit(what, (most, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(what, old)


@contextmanager
def spare_descriptors(count):
    taken = []
    with limited(resource.RLIMIT_NOFILE, 512):
        with suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(taken.pop())
        try:
            yield
        finally:
            for fd in taken:
                os.close(fd)


class Starter:
    """In a process of its own, where nothing else opens or closes anything."""

    def __init__(self, folder):
        tempfile.tempdir, self.folder, self.pool = str(folder), folder, make_pool()

    async def begin(self):
        await self.start()  # libraries keep a few things for the life of the process
        gc.disable()  # a failed start must free its memory by itself
        self.before = footprint()

    async def start(self):
        try:
            async with Engine(self.pool):
                return "started"
        except OSError as error:
            return str(error)

    async def with_memory(self, size_bytes):
        with limited(resource.RLIMIT_FSIZE, size_bytes):
            return await self.start()

    async def with_descriptors(self, count):
        with spare_descriptors(count):
            return await self.start()

    async def cancelled(self, turns):
        task = asyncio.create_task(self.start())
        for _ in range(turns):
            await asyncio.sleep(0.0002)
        while task.cancel():
            await asyncio.sleep(0)
        return task.cancelled()

    async def is_clean(self):
        await until(lambda: footprint().within(self.before))
        assert not list(self.folder.iterdir())

    def exit_without_close(self):
        engine = BlockingEngine(self.pool)
        handle = engine.receive("A", None, source=engine.address)
        atexit._run_exitfuncs()  # noqa: SLF001
        return handle.result(0).reason

    def idle_cpu_s(self):
        with BlockingEngine(self.pool):
            before_s = time.process_time()
            time.sleep(0.5)
            return time.process_time() - before_s


@pytest.fixture
async def starter(cast):
    starter = cast.process(Starter, cast.folder)
    await starter.begin()
    yield starter
    await starter.is_clean()


async def test_too_little_shared_memory_is_an_error_at_start(starter):
    assert "can't make 188,747,776 bytes of shared memory" in await starter.with_memory(64 << 20)


async def test_too_few_descriptors_are_an_error_at_start(starter):
    outcomes = [await starter.with_descriptors(count) for count in range(48)]
    assert outcomes[-1] == "started"
    assert all(outcome == "started" or "Too many open files" in outcome for outcome in outcomes), outcomes
    assert "Too many open files" in outcomes[0]


async def test_a_start_or_close_can_be_cancelled_at_any_point(starter):
    assert any([await starter.cancelled(turns) for turns in range(1, 40, 2)])


async def test_a_blocking_engine_closes_when_the_interpreter_exits(starter):
    assert await starter.exit_without_close() == "cancelled"


async def test_an_idle_blocking_engine_uses_no_cpu(starter):
    assert await starter.idle_cpu_s() < 0.02


class Starved(Party):
    async def receive_with(self, count, *arguments):
        with spare_descriptors(count):
            future = self.receive(*arguments)
            await asyncio.wait([future], timeout=0.1)
        return await future


async def test_a_receiver_that_runs_out_of_descriptors_fails_only_that_transfer(cast):
    decode, reasons = await cast.apart(Starved), set()
    await aftermath(await cast.here(), decode)
    for count in range(0, 14, 2):
        prefill = await cast.here()
        prefill.send(f"r{count}", count)
        reasons.add((await soon(decode.receive_with(count, f"r{count}", count, prefill.address))).reason)
        prefill.cancel(f"r{count}")
        await aftermath(prefill, decode)
    assert reasons == {"peer_lost", None}


async def test_a_bug_stops_its_engine_and_ends_every_transfer(cast, monkeypatch, caplog):
    prefill, decode = await cast.here(), await cast.apart()
    sent, received = await halfway(prefill, decode)
    seam.bugs.raise_on_advance(monkeypatch)
    prefill.advance("A", 128)
    assert [verdict.reason for verdict in await soon(asyncio.gather(sent, received))] == ["rank_lost", "peer_lost"]
    assert "ZeroDivisionError" in caplog.text
    assert (prefill.engine.broken, prefill.cache.free_blocks) == (True, 64)
    with pytest.raises(RuntimeError, match="stopped after an internal error"):
        prefill.engine.receive("B", None, source=decode.address)
    assert not Path(prefill.address.removeprefix("ipc://")).exists()
    await aftermath(await cast.here(), decode)
