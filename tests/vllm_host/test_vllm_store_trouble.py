"""The scheduler's thread never waits for a store, or for an adapter's files."""

import fcntl
import os
import sqlite3
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

from vllm_standins import Request, adapter, checkpoint

_listeners = []
sys.addaudithook(lambda event, arguments: [listen(event, arguments) for listen in _listeners] if _listeners else None)


@contextmanager
def on_access(folder, act):
    """Calls `act` on each thread that is about to open something in a folder."""

    def listen(event, arguments):
        if event in ("open", "sqlite3.connect", "os.scandir") and folder in str(arguments[0]):
            act()

    _listeners.append(listen)
    try:
        yield
    finally:
        _listeners.remove(listen)


def saved(start, store):
    instance, request = start(store), Request(100)
    instance.prefill(request)
    instance.wait(request)
    return instance


def test_a_requests_whole_life_and_a_change_of_weights_open_nothing_on_the_schedulers_thread(start, store):
    instance, request, threads = saved(start, store), Request(120), set()
    with on_access(store["store_path"], lambda: threads.add(threading.current_thread())):
        assert instance.admit(request) == 96
        instance.wait(request)
        instance.schedule(request, 96)
        instance.compute(request, 120)
        assert instance.finish(request)[0]
        instance.wait(request)
        instance.core.call("update_weights", checkpoint(1))
        instance.prefill(later := Request(100))
        instance.wait(later)
    assert instance.samples["transfers", "save", "verified"] == 3
    assert threads
    assert threading.current_thread() not in threads


def test_a_hung_disk_makes_lookups_miss_and_keeps_no_blocks_until_it_answers_again(start, store):
    instance, answers = saved(start, store), threading.Event()
    with on_access(store["store_path"], lambda: answers.wait(30)):
        try:
            instance.scheduler.added(first := Request(100))
            assert instance.scheduler.match(first, 0) is None
            assert instance.match(first) == 0
            instance.scheduler.added(second := Request(100, seed=1))
            assert instance.scheduler.match(second, 0) == 0  # at once, now that the store is known to be stuck
            instance.allocate(second)
            instance.scheduler.allocated(second, second.blocks, 0)
            instance.compute(second, 100)
            assert instance.finish(second) == (False, None)
        finally:
            answers.set()
    deadline_s = time.monotonic() + 10
    while True:
        instance.scheduler.added(request := Request(100))
        if instance.match(request) == 96:
            break
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def test_a_store_whose_locks_are_held_is_still_hit(start, store):
    instance, request, root = saved(start, store), Request(100), Path(store["store_path"], "kvferry-v1")
    holder = os.open(root, os.O_RDONLY)
    try:
        with closing(sqlite3.connect(root / "index.sqlite", isolation_level=None)) as index:
            fcntl.flock(holder, fcntl.LOCK_EX)
            index.execute("BEGIN EXCLUSIVE")
            assert instance.admit(request) == 96
            instance.wait(request)
            assert instance.holds(request, 96)
    finally:
        os.close(holder)


def test_an_adapters_files_are_not_opened_on_the_schedulers_thread(start, store, tmp_path):
    instance, request, threads = start(store), Request(100, lora_request=adapter(tmp_path / "lora", "a")), set()
    with on_access(str(tmp_path / "lora"), lambda: threads.add(threading.current_thread())):
        instance.prefill(request)
        instance.wait(request)
    assert instance.samples["transfers", "save", "verified"] == 1
    assert threads
    assert threading.current_thread() not in threads


def test_an_adapter_on_a_hung_disk_runs_unshared_and_holds_up_no_other(start, store, tmp_path):
    instance, answers = start(store), threading.Event()
    hung = Request(100, lora_request=adapter(tmp_path / "hung", "a"))
    other = Request(100, lora_request=adapter(tmp_path / "other", "b", "other", lora_int_id=2))
    with on_access(str(tmp_path / "hung"), lambda: answers.wait(30)):
        try:
            instance.scheduler.added(hung)
            assert instance.scheduler.match(hung, 0) is None
            instance.prefill(other)
            instance.wait(other)
            instance.allocate(hung)
            assert instance.schedule(hung) == 0
            instance.compute(hung, 100)
            assert instance.finish(hung) == (False, None)
        finally:
            answers.set()
    assert instance.samples["transfers", "save", "verified"] == 1
