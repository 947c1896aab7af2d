"""Processes that die while saving, share a folder, or run out of disk."""

import asyncio
import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor

import pytest
import store_children as children
from store_children import CAP, LENGTH, SEEDS
from store_support import bytes_in, files, is_sound, load, match, save, stranded
from support import BLOCK_BYTES, SPEC, open_side, prompt

from kvferry.engine import DiskStore

PROMPTS = [prompt(LENGTH, seed) for seed in range(SEEDS)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    context, folder = multiprocessing.get_context("spawn"), tmp_path_factory.mktemp("warm")
    with ProcessPoolExecutor(1, context, children.warm_up, [folder]) as nursery:
        yield lambda *calls: asyncio.wrap_future(nursery.submit(children.run, *calls))


async def test_sigkill_at_200_points_of_saving(tmp_path, run):
    loaded = half_done = 0
    async with open_side(pool={"block_tokens": 8}) as side:
        for seed in range(200):
            assert await run((children.save_until_killed, tmp_path, seed)) == [-signal.SIGKILL]
            left = bytes_in(tmp_path)
            store = DiskStore(tmp_path, SPEC)
            half_done += bytes_in(tmp_path) < left
            assert bytes_in(tmp_path) == store.stats()["bytes"] <= CAP
            assert not stranded(tmp_path, SPEC, PROMPTS)
            tokens = match(store, LENGTH, seed % SEEDS)
            assert (await load(side, store, LENGTH, seed % SEEDS)).verified_tokens == tokens
            loaded += bool(tokens)
    assert is_sound(tmp_path)
    assert (store.stats()["damaged"], store.stats()["evicted"] > 50) == (0, True)
    assert min(loaded, half_done) > 20


async def test_two_processes_save_load_and_evict_at_once(tmp_path, run):
    assert await run((children.churn, tmp_path, 1), (children.churn, tmp_path, 2)) == [0, 0]
    assert bytes_in(tmp_path) <= CAP
    assert is_sound(tmp_path)
    assert not stranded(tmp_path, SPEC, PROMPTS)
    stats = DiskStore(tmp_path, SPEC).stats()
    assert (stats["damaged"], stats["evicted"] > 50) == (0, True)


async def test_what_was_saved_before_a_kill_hits_and_the_cap_holds(tmp_path, run):
    cap, length = 100 * BLOCK_BYTES, 80 * 16
    assert await run((children.save_then_die, tmp_path, cap, length)) == [-signal.SIGKILL]
    store = DiskStore(tmp_path, SPEC, max_bytes=cap)
    async with open_side(pool={"num_blocks": 100}) as side:
        assert (await load(side, store, length)).verified
        assert (await save(side, store, length, seed=1)).verified
        assert (await load(side, store, length, seed=1)).verified
    assert bytes_in(tmp_path) <= cap
    assert 80 < len(files(tmp_path)) <= 100


async def test_a_full_disk_refuses_saves_but_still_opens_loads_and_prunes(tmp_path, run):
    (status,) = await run((children.on_a_small_disk, tmp_path))
    if status == children.NO_MOUNTS:
        pytest.skip("needs user namespaces, to mount a small disk")
    assert status == 0
