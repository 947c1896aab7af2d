"""Which shares a memory store has and where, and which entry it evicts next.

Nothing protects an entry from eviction while it is read. Its digests are sealed with its key, so whatever takes its
place fails them.
"""

from __future__ import annotations

import heapq
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from kvferry.engine.copy.memory import Bytes
from kvferry.engine.sources.entries.catalog import BrokenIndex, Chain, Share
from kvferry.engine.sources.entries.layout import Layout
from kvferry.engine.sources.entries.records import UnreadableShare, is_intact, pack, size_of
from kvferry.engine.sources.memory.region import HostRegion
from kvferry.kernels.table import Digests
from kvferry.transport.arena import Arena


@dataclass(slots=True)
class _Entry:
    """`base` is the entry before a tail. `ended` says that a save ended here."""

    position: int
    base: bytes | None
    used: int = 0
    ended: bool = False
    shares: dict[str, tuple[Layout, int]] = field(default_factory=dict)  # each part's layout and offset


class MemoryIndex:
    """Safe from any thread. A *use* is a save or a load, and later ones have higher numbers."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.region = HostRegion(max_bytes)
        self._arena = Arena(len(self.region.bytes), first_byte=0)
        self._lock = threading.Lock()
        self._entries: dict[bytes, _Entry] = {}
        self._tails: dict[bytes, dict[int, int]] = {}  # after each base, how many tails end at each position
        self._layouts: WeakValueDictionary[str, Layout] = WeakValueDictionary()
        self._heads: dict[str, int] = {}
        self._order: list[tuple[int, int, bytes]] = []  # a heap of use, minus position and key. Some are out of date.
        self._changes: dict[bytes, bool] = {}
        self._last_use = self._cleared_use = self._evicted = self._damaged = 0

    def add_heads(self, fingerprint: str, heads: int) -> None:
        with self._lock:
            self._heads[fingerprint] = self._heads.get(fingerprint, 0) | heads

    def heads(self, fingerprint: str) -> int:
        """The heads of all the engines that have used the store for this spec, or every head if none has."""
        return self._heads.get(fingerprint, -1)

    def parts(self, keys: Sequence[bytes]) -> dict[bytes, str]:
        with self._lock:
            return {key: " ".join(entry.shares) for key in keys if (entry := self._entries.get(key))}

    def tails(self, bases: Sequence[bytes]) -> list[int]:
        with self._lock:
            return sorted(position for base in bases for position in self._tails.get(base, ()))

    def layout(self, layout_id: str) -> Layout:
        with self._lock:
            if (layout := self._layouts.get(layout_id)) is None:
                raise BrokenIndex("the prompt was evicted during its lookup")
            return layout

    def ended(self, key: bytes) -> bool:
        return (entry := self._entries.get(key)) is not None and entry.ended

    def offsets(self, shares: Iterable[Share]) -> list[int]:
        """Raises UnreadableShare for one that is gone."""
        with self._lock:
            return [self._offset(share) for share in shares]

    def use(self, keys: Iterable[bytes]) -> int:
        with self._lock:
            self._last_use += 1
            for key in keys:
                if key in self._entries:
                    self._mark(key, self._last_use)
            return self._last_use

    def add(self, chain: Chain, share: Share, values: Bytes, digests: Digests, parent: bytes | None, use: int) -> bool:
        """False if there is no room but in entries that are as recent as `use`, or if the entry before it is gone."""
        with self._lock:
            if not self._follows(parent, use) or (offset := self._take(size_of(share), use)) is None:
                return False
        kept = False
        try:
            pack(share, values, digests, self.region.bytes[offset:])
            with self._lock:
                if not self._follows(parent, use):
                    return False
                shares = self._enter(chain, share.position, use).shares
                if kept := share.part not in shares:
                    shares[share.part] = self._layouts.setdefault(share.layout.id, share.layout), offset
                return True
        finally:
            if not kept:
                with self._lock:
                    self._arena.give(offset)

    def end(self, chain: Chain, use: int) -> None:
        """Note that a save ended with this chain."""
        with self._lock:
            if self._follows(None, use):
                self._enter(chain, chain.tokens, use).ended = True

    def discard(self, shares: Iterable[Share]) -> int:
        """Remove the entries of those that are damaged. A reader may have seen one fail only because it was evicted."""
        dropped = 0
        for share in shares:
            with self._lock:
                place = (entry := self._entries.get(share.key)) and entry.shares.get(share.part)
                if place and not is_intact(share, self.region.bytes[place[1] :]):
                    self._remove(share.key)
                    self._damaged += 1
                    dropped += 1
        return dropped

    def clear(self) -> None:
        with self._lock:
            self._cleared_use = self._last_use
            for key in list(self._entries):
                self._remove(key)
            self._order.clear()

    def take_changes(self) -> dict[bytes, bool]:
        with self._lock:
            changes, self._changes = self._changes, {}
        return changes

    def stats(self) -> dict[str, int]:
        with self._lock:
            sizes = {"entries": len(self._entries), "bytes": self._arena.used_bytes, "max_bytes": self.max_bytes}
            return sizes | {"evicted": self._evicted, "damaged": self._damaged}

    def _offset(self, share: Share) -> int:
        try:
            return self._entries[share.key].shares[share.part][1]
        except KeyError:
            raise UnreadableShare(share) from None

    def _follows(self, parent: bytes | None, use: int) -> bool:
        return use > self._cleared_use and (parent is None or parent in self._entries)

    def _take(self, size_bytes: int, use: int) -> int | None:
        """The oldest use loses its last entry first, so that every entry which remains has those before it."""
        while (offset := self._arena.take(size_bytes)) is None:
            if size_bytes > self._arena.size_bytes or not self._order or self._order[0][0] >= use:
                return None
            used, _, key = heapq.heappop(self._order)
            if key in self._entries and self._entries[key].used == used:
                self._remove(key)
                self._evicted += 1
        return offset

    def _enter(self, chain: Chain, position: int, use: int) -> _Entry:
        if (key := chain.keys[position]) not in self._entries:
            base = chain.keys[chain.scheme.base(position)] if position % chain.scheme.entry_tokens else None
            self._entries[key] = _Entry(position, base)
            if base is not None:
                tails = self._tails.setdefault(base, {})
                tails[position] = tails.get(position, 0) + 1
            self._note(key, held=True)
        self._mark(key, use)
        return self._entries[key]

    def _mark(self, key: bytes, use: int) -> None:
        if (entry := self._entries[key]).used < use:
            entry.used = use
            heapq.heappush(self._order, (use, -entry.position, key))
            if len(self._order) > 4 * len(self._entries):
                self._order = [(each.used, -each.position, key) for key, each in self._entries.items()]
                heapq.heapify(self._order)

    def _remove(self, key: bytes) -> None:
        entry = self._entries.pop(key)
        for _, offset in entry.shares.values():
            self._arena.give(offset)
        if entry.base is not None:
            tails = self._tails[entry.base]
            if others := tails.pop(entry.position) - 1:
                tails[entry.position] = others
            elif not tails:
                del self._tails[entry.base]
        self._note(key, held=False)

    def _note(self, key: bytes, *, held: bool) -> None:
        """A change cancels the opposite one, so that they don't pile up if nobody takes them."""
        if self._changes.pop(key, None) is None:
            self._changes[key] = held
