"""A process that is frozen in a store's lock, or a store that is read-only, costs loads nothing."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from oracle import Truth
from support import SPEC, open_side, prompt

from kvferry.engine import DiskStore

HOLDER = """
import fcntl, os, signal, sqlite3, sys
root, statements = sys.argv[1], sys.argv[3:]
if sys.argv[2] == "flock":
    fcntl.flock(os.open(root, os.O_RDONLY), fcntl.LOCK_EX)
index = sqlite3.connect(root + "/index.sqlite", isolation_level=None)
for statement in statements:
    index.execute(statement).fetchall()
print(flush=True)
os.kill(os.getpid(), signal.SIGSTOP)
"""
PLACES = {
    "in the folder's lock": ["flock"],
    "in a transaction": ["flock", "BEGIN", "UPDATE totals SET clock = clock + 1"],
    "in a commit": ["flock", "BEGIN EXCLUSIVE", "UPDATE totals SET clock = clock + 1"],
    "in a lookup": ["", "BEGIN", "SELECT * FROM totals"],
}
CAP = 1 << 20
_ids = map(str, itertools.count())


@contextmanager
def frozen(folder, place):
    with subprocess.Popen([sys.executable, "-S", "-c", HOLDER, folder / "kvferry-v1", *place], stdout=-1) as holder:
        try:
            assert holder.stdout.readline()
            yield
        finally:
            holder.send_signal(signal.SIGKILL)


def save(side, store, length, seed=0):
    extents = side.extents(prompt(length, seed), Truth(SPEC, length, seed), first=seed % 8 * 6)
    return side.send(next(_ids), extents, to=store)[0]


async def load(side, store, length, seed=0):
    extents = side.extents(prompt(length, seed), seed=(id := next(_ids)))
    verdict = await side.receive(id, extents, store)[0]
    assert side.holds(Truth(SPEC, length, seed), extents, verdict.verified_tokens)
    return verdict


@pytest.mark.parametrize("place", PLACES)
async def test_opening_matching_and_loading_go_on_beside_a_frozen_process(tmp_path, place):
    async with open_side() as side:
        assert await save(side, DiskStore(tmp_path, SPEC, max_bytes=CAP), 96)
        with frozen(tmp_path, PLACES[place]):
            start_s = time.monotonic()
            store = DiskStore(tmp_path, SPEC, max_bytes=CAP // 2)
            assert store.match(prompt(96), salt=b"") == 96
            assert store.stats()["entries"] == 6
            for _ in range(20):
                assert (await load(side, store, 96)).verified
                assert time.monotonic() - start_s < 4  # it would take longer to wait for the lock even once
        assert await save(side, store, 96, seed=1)
        assert DiskStore(tmp_path, SPEC).stats()["max_bytes"] == CAP // 2


async def test_saves_that_queue_behind_a_frozen_process_fail_together(tmp_path):
    async def behind(folder, place):
        async with open_side() as side:
            store = DiskStore(folder, SPEC)
            assert await save(side, store, 32)
            with frozen(folder, place):
                verdicts = await asyncio.gather(*(save(side, store, 32, seed) for seed in range(1, 8)))
            assert [verdict.reason for verdict in verdicts] == ["io_error"] * 7  # and not their deadline's `timeout`
            assert await save(side, store, 32, seed=1)

    await asyncio.gather(*(behind(tmp_path / str(n), place) for n, place in enumerate(PLACES.values())))


@pytest.mark.parametrize("place", ["in the folder's lock", "in a commit"])
async def test_a_load_misses_if_only_the_frozen_process_could_mend_the_index(tmp_path, place):
    async with open_side(timeout_s=4) as side:
        store = DiskStore(tmp_path, SPEC)
        assert await save(side, store, 96)
        with frozen(tmp_path, PLACES[place]):
            os.truncate(tmp_path / "kvferry-v1/index.sqlite", 1500)
            assert (await load(side, store, 96)).reason == "miss"
            assert DiskStore(tmp_path, SPEC).match(prompt(96), salt=b"") == 0
        assert (await load(side, store, 96)).verified


async def test_a_load_beside_a_frozen_process_still_counts_as_a_use(tmp_path):
    async with open_side() as side:
        store = DiskStore(tmp_path, SPEC)
        assert await save(side, store, 96, seed=0)
        assert await save(side, store, 96, seed=1)
        with frozen(tmp_path, PLACES["in the folder's lock"]):
            assert (await load(side, store, 96, seed=0)).verified
        assert await save(side, store, 16, seed=2)
        DiskStore(tmp_path, SPEC, max_bytes=store.stats()["bytes"] - 1)
        assert [store.match(prompt(96, seed), salt=b"") for seed in (0, 1)] == [96, 80]


@contextmanager
def read_only(folder):
    """Root ignores modes, so it plays a plain user meanwhile."""
    paths, me = [folder, *folder.rglob("*")], os.geteuid()
    for path in paths:
        os.chown(path, me or 54321, -1)
        path.chmod(0o500 if path.is_dir() else 0o400)
    os.setresuid(me or 54321, me or 54321, me)
    try:
        yield
    finally:
        os.setresuid(me, me, me)
        for path in paths:
            path.chmod(0o700)


@pytest.mark.parametrize("max_bytes", [None, CAP, 1])
async def test_a_read_only_store_opens_with_any_cap_and_gives_what_it_has(max_bytes):
    with tempfile.TemporaryDirectory() as name:  # a plain user can't reach pytest's folders
        async with open_side() as side:
            store = DiskStore(name, SPEC, max_bytes=CAP)
            assert await save(side, store, 96)
            assert (await load(side, store, 96)).verified
            with read_only(Path(name)):
                store = DiskStore(name, SPEC, max_bytes=max_bytes)
                assert store.match(prompt(96), salt=b"") == 96
                assert (await load(side, store, 96)).verified
                assert (await save(side, store, 96, seed=1)).reason == "io_error"
                assert (await save(side, store, 96)).verified  # it is stored already
