"""A MemoryStore's bytes, and the calls that pin them."""

import contextlib
from types import SimpleNamespace

import torch

from kvferry.engine.sources.entries import records
from kvferry.engine.sources.memory import index, region, source


def memory_of(store):
    return store._index.region.bytes


def after_read(monkeypatch, hook):
    """`hook(in_place)` is called once a load has located or copied a chunk, and before it scatters that."""
    read = source.MemoryPrefix.read

    def hooked(*arguments):
        found = read(*arguments)
        hook(isinstance(found, source.InPlace))
        return found

    monkeypatch.setattr(source.MemoryPrefix, "read", hooked)


def before_read(monkeypatch, hook):
    """`hook()` is called once a load knows where its records are, and before it reads their digests."""
    offsets = source.MemoryIndex.offsets
    monkeypatch.setattr(source.MemoryIndex, "offsets", lambda *arguments: (offsets(*arguments), hook())[0])


def before_write(monkeypatch, hook):
    """`hook()` is called once a save has room for a share, and before it writes there."""
    monkeypatch.setattr(index, "pack", lambda *arguments: (hook(), records.pack(*arguments)))


def drop_seals(monkeypatch):
    """A record's digests are no longer tied to its prompt."""
    for module in records, source:
        monkeypatch.setattr(module, "seal", lambda key: source.np.uint64(0))


def replace_pinning(monkeypatch, register, unregister):
    """`register(address, size, flags)` may raise RuntimeError."""
    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
    cuda = SimpleNamespace(device=contextlib.nullcontext, cudart=lambda: runtime, check_error=lambda _: None)
    monkeypatch.setattr(region, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
