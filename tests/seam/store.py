"""The stores, the directory's client, and the system calls beneath them."""

import contextlib
import errno
import os
import sqlite3
from types import SimpleNamespace

import numpy as np
import torch

from kvferry.engine.sources.directory import DirectoryClient
from kvferry.engine.sources.disk import folder, format, sink
from kvferry.engine.sources.entries import records
from kvferry.engine.sources.memory import index, region, source

SAVING_CODE = folder.__file__, sink.__file__
"""The source files whose lines change a store's folder."""


def drop_seals(monkeypatch):
    """A file's digests are no longer tied to its prompt."""
    monkeypatch.setattr(format.File, "seal", 0)


def before_read(monkeypatch, hook):
    """Each read of a file's rows first calls `hook()`, which may block or raise."""
    read = os.preadv

    def hooked(*arguments):
        hook()
        return read(*arguments)

    monkeypatch.setattr(os, "preadv", hooked)


def run_out_of_descriptors(monkeypatch):
    """Reading a file's rows fails, while the index and the sockets still work."""

    def fail():
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    before_read(monkeypatch, fail)


def become_another_user(monkeypatch):
    """As far as the check of a folder's owner can tell. Really doing so takes root."""
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)


def record_index_steps(monkeypatch):
    """Returns a list that gains an item for each instruction that SQLite runs on a new connection."""
    connect, steps = sqlite3.connect, []

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(1), 1)
        return connection

    monkeypatch.setattr(sqlite3, "connect", counting)
    return steps


def memory_of(store):
    return store._index.region.bytes


def after_memory_read(monkeypatch, hook):
    """`hook(in_place)` is called once a load has located or copied a chunk, and before it scatters that."""
    read = source.MemoryPrefix.read

    def hooked(*arguments):
        found = read(*arguments)
        hook(isinstance(found, source.InPlace))
        return found

    monkeypatch.setattr(source.MemoryPrefix, "read", hooked)


def before_memory_read(monkeypatch, hook):
    """`hook()` is called once a load knows where its records are, and before it reads their digests."""
    offsets = source.MemoryIndex.offsets
    monkeypatch.setattr(source.MemoryIndex, "offsets", lambda *arguments: (offsets(*arguments), hook())[0])


def before_memory_write(monkeypatch, hook):
    """`hook()` is called once a save has room for a share, and before it writes there."""
    monkeypatch.setattr(index, "pack", lambda *arguments: (hook(), records.pack(*arguments)))


def drop_record_seals(monkeypatch):
    """A record's digests are no longer tied to its prompt."""
    for module in records, source:
        monkeypatch.setattr(module, "seal", lambda key: np.uint64(0))


def replace_pinning(monkeypatch, register, unregister):
    """`register(address, size, flags)` may raise RuntimeError."""
    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
    cuda = SimpleNamespace(device=contextlib.nullcontext, cudart=lambda: runtime, check_error=lambda _: None)
    monkeypatch.setattr(region, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))


def directory_client(directory, address=""):
    """What an engine at this address would use. It is an async context manager."""
    return DirectoryClient(directory, address)
