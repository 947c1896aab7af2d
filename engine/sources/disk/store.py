"""A folder of KV that outlives its process."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from functools import partial
from typing import Any

from kvferry.engine.extent import Prompt
from kvferry.engine.layout.checks import as_limit, int_list
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.sources.disk import upkeep
from kvferry.engine.sources.disk.folder import Folder
from kvferry.engine.sources.disk.reader import ChunkReader
from kvferry.engine.sources.disk.sink import DiskSink
from kvferry.engine.sources.disk.source import DiskSource
from kvferry.engine.sources.entries.catalog import Catalog
from kvferry.engine.sources.entries.scheme import Scheme
from kvferry.engine.sources.interface import Sink, Source, Store

log = logging.getLogger("kvferry")


class DiskStore(Store):
    """One more peer: `engine.send(id, extent, to=store)` saves, and `engine.receive(id, extent, source=store)` loads.

    Any number of processes, ranks and specs may share the folder. `max_bytes` caps all that they keep in it, and
    is remembered: None leaves the folder's cap as it is. A store holds nothing open, so it needs no closing.
    """

    def __init__(self, path: str | os.PathLike[str], spec: CacheSpec, *, max_bytes: int | None = None) -> None:
        """Create or open the folder. Raises ValueError for one of a newer format, and OSError if it can't be used."""
        if max_bytes is not None:
            max_bytes = as_limit("max_bytes", max_bytes)
        self.__setstate__({"_folder": Folder(path, max_bytes), "spec": spec})
        self._folder.open()

    def match(self, tokens: Iterable[int], *, salt: bytes) -> int:
        """How many leading tokens a load would give. It asks only the index, and counts as no use.

        The load itself may give fewer, if an entry is evicted meanwhile or turns out to be damaged.
        """
        prompt = Prompt(int_list("tokens", tokens), salt)
        return self._match(prompt, len(prompt))

    def stats(self) -> dict[str, Any]:
        """The whole folder's entries, files and bytes, its cap, and how much was evicted or found damaged."""
        return upkeep.stats(self._folder)

    def with_spec(self, spec: CacheSpec) -> DiskStore:
        """The same folder and cap for another spec, as after a change of weights. It does not touch the disk."""
        store = object.__new__(type(self))
        store.__setstate__({"_folder": self._folder, "spec": spec})
        return store

    def __getstate__(self) -> dict[str, Any]:
        return {"_folder": self._folder, "spec": self.spec}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles hold more, all of which follows from these two."""
        self._folder: Folder = state["_folder"]
        self.path, self.spec = self._folder.path, state["spec"]
        self._scheme = Scheme(self.spec)
        self._catalog = Catalog(self._scheme)
        self._identity = self.path, self.spec.fingerprint, self._folder.max_bytes

    def __eq__(self, other: object) -> bool:
        """An engine keeps threads and staging for each store, so one that is opened again must count as the same."""
        return isinstance(other, DiskStore) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"<DiskStore of {self.spec.model!r} at {self.path}>"

    # The engine's side of a store.

    @property
    def address(self) -> str:
        return f"disk://{self.path}"

    def last_entry(self, tokens: int) -> range:
        return self._scheme.last_entry(tokens)

    def source(self) -> Source:
        return DiskSource(self._folder, self._catalog, ChunkReader(self._scheme, str(self._folder.entries)))

    def sink(self, pool: KVPool) -> Sink:
        return DiskSink(self._folder, self._scheme, self._catalog, pool, self._match)

    def _match(self, prompt: Prompt, limit: int) -> int:
        try:
            return self._folder.read(partial(self._catalog.longest, prompt=prompt, limit=limit)).tokens
        except OSError as error:
            log.warning("the store matches nothing for now: %s", error)
            return 0
