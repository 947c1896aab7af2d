"""A disk that hangs harms only its own store, and stores cost threads, memory and time only as they are used."""

import asyncio
import gc
import itertools
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from oracle import Truth
from support import SPEC, ferry, make_pool, open_side, prompt, until
from work_meter import metered

from kvferry.engine import DiskStore, Engine, Extent

_ids = map(str, itertools.count())


async def filled(side, folder, length=32):
    store = DiskStore(folder, SPEC)
    assert await side.send(next(_ids), side.extents(prompt(length), Truth(SPEC, length)), to=store)[0]
    return store


async def load(side, store, length=32, first=0):
    extents = side.extents(prompt(length), seed=1, first=first)
    verdict = await side.receive(next(_ids), extents, store)[0]
    assert side.holds(Truth(SPEC, length), extents, verdict.verified_tokens)
    return verdict


def hang(folder):
    """To open a FIFO blocks until it has a writer."""
    paths = list(folder.rglob("*.safetensors"))
    for path in paths:
        path.unlink()
        os.mkfifo(path)
    return paths


@contextmanager
def hung(folder):
    paths = hang(folder)
    try:
        yield
    finally:
        for path in paths:
            writer = os.open(path, os.O_RDWR)
            path.unlink()
            os.close(writer)


def store_threads():
    return sum(thread.name.startswith(("kvferry-load", "kvferry-save")) for thread in threading.enumerate())


def mapped_bytes():
    gc.collect()
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    spans = (fields[0].split("-") for fields in lines if fields[1].startswith("rw"))
    return sum(int(stop, 16) - int(start, 16) for start, stop in spans)


async def leave_a_load_on_a_hung_disk(folder):
    async with open_side(timeout_s=0.3) as side:
        store = await filled(side, folder)
        hang(folder)
        print((await load(side, store)).reason)


def test_a_hung_disk_does_not_hold_up_the_exit(tmp_path):
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, __file__, tmp_path], os.environ | {"PYTHONPATH": path}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=40, check=False)
    assert (ended.returncode, ended.stdout) == (0, "timeout\n"), ended.stderr


async def test_a_hung_disk_holds_up_no_other_store_or_peer_and_keeps_only_its_own_threads(tmp_path):
    before = store_threads()
    async with open_side(timeout_s=0.5) as side, open_side() as prefill:
        bad, *good = [await filled(side, tmp_path / str(n)) for n in range(5)]
        with hung(bad.path):
            for turn in range(3):
                stuck = [side.receive(next(_ids), side.extents(prompt(32), first=n), bad)[0] for n in range(0, 20, 2)]
                await asyncio.sleep(0.02)
                for handle in stuck[1:]:
                    handle.cancel()
                assert (await stuck[0]).reason == "timeout"
                for store in good:
                    assert (await load(side, store)).verified
                assert (await ferry(prefill, side, f"peer {turn}")).verified
            await until(lambda: store_threads() - before <= 3 * 3)
        assert (await load(side, bad)).reason == "miss"
        await filled(side, bad.path)
        for _ in range(10):  # more than it has room for in staging, had the stuck reads kept theirs
            assert (await load(side, bad)).verified


async def test_stores_that_were_used_at_once_give_back_their_threads_and_staging(tmp_path):
    async with open_side() as side:
        stores = [await filled(side, tmp_path / str(n)) for n in range(3)]
        threads, size_bytes = store_threads(), mapped_bytes()
        stores += [await filled(side, tmp_path / str(n)) for n in range(3, 24)]
        assert all(await asyncio.gather(*(load(side, store, first=2 * n) for n, store in enumerate(stores))))
        await until(lambda: store_threads() <= threads + 2 * 2)
        await until(lambda: mapped_bytes() - size_bytes < 500 << 20)  # 24 stores' staging is over 3 GiB


async def test_to_cancel_pending_loads_costs_no_more_for_each_when_there_are_many(tmp_path):
    async with open_side() as side:
        store = await filled(side, tmp_path, 16)

    async def calls_each(count):
        handles = [engine.receive(next(_ids), Extent(tokens, [n], salt=b""), source=store) for n in range(count)]
        await asyncio.sleep(0.3)
        tasks = len(asyncio.all_tasks())
        with metered() as work:
            for handle in reversed(handles):
                handle.cancel()
            assert {verdict.reason for verdict in await asyncio.gather(*handles)} == {"cancelled"}
        return work.calls / count, tasks

    tokens = prompt(16)
    async with Engine(make_pool(num_blocks=1000)) as engine:
        with hung(tmp_path):
            (few, _), (many, tasks) = await calls_each(100), await calls_each(1000)
    assert tasks < 2 * 1000
    assert many < 1.5 * few


if __name__ == "__main__":
    asyncio.run(leave_a_load_on_a_hung_disk(Path(sys.argv[1])))
