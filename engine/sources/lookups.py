"""Asks a store what it holds, for a scheduler that must never wait for a lock or a disk."""

from __future__ import annotations

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

from kvferry.engine.layout.spec import CacheSpec

log = logging.getLogger("kvferry")

STUCK_S = 1.0
"""A store is stuck once one call to it has taken this long. Every lookup misses until that call returns."""

LOOKUP_S = 2.0
"""A lookup misses after this long, counting its wait behind others."""


class Matcher(Protocol):
    """Any store."""

    def match(self, tokens: Sequence[int], *, salt: bytes) -> int: ...


@dataclass(eq=False)
class Lookup:
    spec: CacheSpec
    tokens: Sequence[int]
    salts: Sequence[bytes]
    block_tokens: int
    start_s: float = field(default_factory=time.monotonic)
    found: list[int] | None = None


class StoreLookups:
    """Opens and asks the store on a thread, which runs only while there are lookups. No method blocks."""

    def __init__(self, open_store: Callable[[CacheSpec], Matcher]) -> None:
        self._open = lru_cache(1)(open_store)
        self._lock = threading.Lock()
        self._queued: OrderedDict[Lookup, None] = OrderedDict()
        self._call_start_s: float | None = None  # None while there is no thread

    @property
    def stuck(self) -> bool:
        start_s = self._call_start_s
        return start_s is not None and time.monotonic() - start_s > STUCK_S

    def start(self, spec: CacheSpec, tokens: Sequence[int], salts: Sequence[bytes], block_tokens: int) -> Lookup:
        """Only a prefix of whole blocks counts."""
        lookup = Lookup(spec, tokens, salts, block_tokens)
        with self._lock:
            self._queued[lookup] = None
            if self._call_start_s is None:
                with suppress(RuntimeError):  # the process is out of threads, so the lookup will miss
                    threading.Thread(target=self._serve, name="kvferry-lookup", daemon=True).start()
                    self._call_start_s = time.monotonic()
        return lookup

    def poll(self, lookup: Lookup) -> list[int] | None:
        """How many tokens the store has under each salt, or None to be asked again."""
        if lookup.found is None and (self.stuck or time.monotonic() - lookup.start_s > LOOKUP_S):
            self.cancel(lookup)
            return [0] * len(lookup.salts)
        return lookup.found

    def cancel(self, lookup: Lookup) -> None:
        with self._lock:
            self._queued.pop(lookup, None)

    def _serve(self) -> None:
        while (lookup := self._take()) is not None:
            try:
                store = self._open(lookup.spec)
                lookup.found = [_match_blocks(store, lookup, salt) for salt in lookup.salts]
            except Exception as error:
                log.warning("the store matches nothing for now: %s", error, exc_info=not isinstance(error, OSError))
                lookup.found = [0] * len(lookup.salts)
            if self.stuck:
                log.warning("the store took over %g s to answer, and matched nothing meanwhile", STUCK_S)

    def _take(self) -> Lookup | None:
        with self._lock:
            self._call_start_s = time.monotonic() if self._queued else None
            return self._queued.popitem(last=False)[0] if self._queued else None


def _match_blocks(store: Matcher, lookup: Lookup, salt: bytes) -> int:
    """A store can't end a load just anywhere, so a match that is cut back to a block's edge must be matched again."""
    found = store.match(lookup.tokens, salt=salt)
    while rest := found % lookup.block_tokens:
        found = store.match(lookup.tokens[: found - rest], salt=salt)
    return found
