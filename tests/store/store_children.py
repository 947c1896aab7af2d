"""What the crash tests run in other processes. One warm process forks them, so that none has to load torch."""

import ctypes
import errno
import gc
import itertools
import multiprocessing
import os
import random
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import seam.store
import torch
import uvloop
from store_support import bytes_in, files, is_sound, load, match, save
from support import BLOCK_BYTES, SPEC, ferry, open_side

from kvferry.engine import DiskStore
from kvferry.engine.cli.main import main

CAP = 20 * BLOCK_BYTES
LENGTH, SEEDS = 96, 6
NO_MOUNTS = 77

_FORKS = multiprocessing.get_context("fork")
_NEW_USER_AND_MOUNT_NAMESPACES = 0x10000000 | 0x20000


def warm_up(folder):
    async def once():
        async with open_side(timeout_s=120) as side:
            await save(side, DiskStore(folder, SPEC), 16)
            await load(side, DiskStore(folder, SPEC), 16)

    torch.set_num_threads(1)
    uvloop.run(once())
    gc.freeze()


def run(*calls):
    """Each (coroutine function, *arguments) in a process of its own, all at once. Returns their exit codes."""
    children = [_FORKS.Process(target=_run, args=call) for call in calls]
    for child in children:
        child.start()
    try:
        for child in children:
            child.join(120)
        return [child.exitcode for child in children]
    finally:
        for child in children:
            child.kill()


def _run(function, *arguments):
    if (work := function(*arguments)) is not None:
        uvloop.run(work)


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _die_after(cpu_s):
    """By CPU time, so that the process gets as far on a busy machine as on an idle one."""
    until_s = time.process_time() + cpu_s
    while time.process_time() < until_s:
        time.sleep(0.0005)
    _die()


async def save_until_killed(folder, seed):
    """Half of the deaths come at a line of the store's code. The others come by the clock, to reach into SQLite."""
    rng, lines = random.Random(seed), itertools.count()
    last_line = rng.randrange(1, 700)

    def trace(frame, event, _):
        if event == "line" and next(lines) == last_line:
            _die()
        return trace if frame.f_code.co_filename in seam.store.SAVING_CODE else None

    store = DiskStore(folder, SPEC, max_bytes=CAP)
    async with open_side(pool={"num_blocks": 8}, timeout_s=60) as side:
        if seed % 2:
            threading.settrace(trace)
        else:
            threading.Thread(target=_die_after, args=[rng.uniform(0.003, 0.03)]).start()
        for turn in itertools.count(seed):
            assert (await save(side, store, LENGTH, turn % SEEDS)).verified


async def save_then_die(folder, cap, length):
    async with open_side(pool={"num_blocks": 100}, timeout_s=60) as side:
        assert (await save(side, DiskStore(folder, SPEC, max_bytes=cap), length)).verified
        _die()


async def churn(folder, tp):
    store, rng, loaded = DiskStore(folder, SPEC, max_bytes=CAP), random.Random(tp), 0
    async with open_side(tp=tp, timeout_s=60) as side:
        for _ in range(60):
            saved = await save(side, store, rng.randint(1, LENGTH), rng.randrange(SEEDS))
            assert saved.verified or "no room" in saved.detail, saved  # the other may evict its start meanwhile
            verdict = await load(side, store, LENGTH, rng.randrange(SEEDS))
            assert (verdict.reason in (None, "miss"), verdict.repairs) == (True, 0), verdict
            loaded += verdict.verified_tokens
    assert loaded


def on_a_small_disk(folder):
    """Mounts a tmpfs that only this process sees."""
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    try:
        if libc.unshare(_NEW_USER_AND_MOUNT_NAMESPACES):
            raise OSError
        for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
            Path("/proc/self", name).write_text(text)
        if libc.mount(b"tmpfs", bytes(folder), b"tmpfs", ctypes.c_ulong(0), b"size=512k"):
            raise OSError
    except OSError:
        raise SystemExit(NO_MOUNTS) from None
    return _fill(folder)


async def _fill(folder):
    store = DiskStore(folder, SPEC, max_bytes=1 << 30)
    async with open_side(timeout_s=60) as side, open_side(timeout_s=60) as decode:
        await save(side, store, 320)
        verdict = await save(side, store, 800)
        assert (verdict.reason, verdict.verified_tokens) == ("io_error", 320)
        assert os.strerror(errno.ENOSPC) in verdict.detail
        assert (len(files(folder)), bytes_in(folder)) == (20, store.stats()["bytes"])
        with suppress(OSError):
            (folder / "the rest of the disk").write_bytes(bytes(1 << 20))
        store = DiskStore(folder, SPEC, max_bytes=1 << 30)
        assert (await save(side, store, 16, seed=1)).reason == "io_error"
        assert (await load(side, store, 320)).verified
        assert (await ferry(side, decode)).verified
        assert main(["store", "prune", "--max-bytes", str(10 * BLOCK_BYTES), str(folder)]) == 0
        assert 0 < match(store, 320) < 160
        assert (await save(side, store, 16, seed=1)).verified
    assert is_sound(folder)
