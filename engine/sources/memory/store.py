"""KV in this process's host memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

import torch

from kvferry.engine.extent import Prompt
from kvferry.engine.layout.checks import as_limit, int_list
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.sources.entries.scheme import Scheme
from kvferry.engine.sources.interface import Sink, Source, Store
from kvferry.engine.sources.memory.index import MemoryIndex
from kvferry.engine.sources.memory.sink import MemorySink
from kvferry.engine.sources.memory.source import MemorySource


class MemoryStore(Store):
    """A store in host memory: `engine.send(id, extent, to=store)` saves, and a receive or a fetch loads.

    It keeps within `max_bytes` by evicting the prompt that was used least recently, from its end. Ranks in separate
    processes each have their own. It needs no closing, and its methods are safe from any thread.
    """

    def __init__(self, spec: CacheSpec, *, max_bytes: int) -> None:
        self._open(Scheme(spec), MemoryIndex(as_limit("max_bytes", max_bytes)))

    def match(self, tokens: Iterable[int], *, salt: bytes) -> int:
        """How many leading tokens a load would give the engines that use this store. It counts as no use."""
        prompt = Prompt(int_list("tokens", tokens), salt)
        return self._source.find(prompt, len(prompt), bool).tokens

    def keys(self, tokens: Iterable[int], *, salt: bytes) -> dict[int, bytes]:
        """The key of each entry that a save of this prompt makes, by the position at which the entry ends."""
        prompt = Prompt(int_list("tokens", tokens), salt)
        ends = self._scheme.positions(self._scheme.saved_tokens(len(prompt)))
        return dict(zip(ends, self._scheme.keys(prompt, ends), strict=True))

    def take_changes(self) -> dict[bytes, bool]:
        """The keys of the entries that have come (True) or gone (False) since the last call, of whatever spec."""
        return self._index.take_changes()

    def clear(self) -> None:
        """Drop every entry. A save that has begun to write adds nothing more."""
        self._index.clear()

    def pin(self, device: torch.device | str) -> None:
        """Pin the memory for this GPU now. Otherwise the first transfer with a CUDA pool starts that on a thread."""
        self._index.region.pin(torch.device(device), wait=True)

    def stats(self) -> dict[str, int]:
        """The store's entries and bytes, its cap, and how many entries were evicted or found damaged."""
        return self._index.stats()

    def with_spec(self, spec: CacheSpec) -> MemoryStore:
        """The same memory and cap for another spec, as after a change of weights."""
        store = object.__new__(type(self))
        store._open(Scheme(spec), self._index)
        return store

    def __getstate__(self) -> NoReturn:
        raise TypeError("a MemoryStore can't be pickled, as its KV is in this process: make one in each process")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MemoryStore) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"<MemoryStore of {self.spec.model!r} within {self._index.max_bytes} bytes>"

    # The engine's side of a store.

    @property
    def address(self) -> str:
        return "memory://host"

    def last_entry(self, tokens: int) -> range:
        return self._scheme.last_entry(tokens)

    def source(self) -> Source:
        return self._source

    def sink(self, pool: KVPool) -> Sink:
        """An engine asks for this before its first load too, so here the store learns of its heads and its device."""
        if pool.spec.fingerprint == self.spec.fingerprint:
            held = map(pool.shard.heads, pool.spec.buffers)
            heads = sum(self._scheme.bits(buffer, own.start, len(own)) for buffer, own in enumerate(held))
            self._index.add_heads(self.spec.fingerprint, heads)
            self._index.region.pin(pool.device, wait=False)
        return MemorySink(self._index, self._scheme, self._source, pool)

    def _open(self, scheme: Scheme, index: MemoryIndex) -> None:
        self.spec, self._scheme, self._index = scheme.spec, scheme, index
        self._source = MemorySource(index, scheme)
        self._identity = index, scheme.spec.fingerprint
