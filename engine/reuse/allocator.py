"""The one owner of a space of block ids: its free list, reference counts and cached keys."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable


class PoolExhausted(RuntimeError):
    """Too few blocks are free or evictable. Nothing was reserved or evicted; try again after a release."""


class Allocator:
    """A block is free, pinned, or evictable: cached and pinned by nobody. Eviction is by order of release."""

    def __init__(self, count: int, evicted: Callable[[int], None]) -> None:
        self.count = count
        self._evicted = evicted
        self._free = list(reversed(range(count)))
        self._pins: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def find(self, key: Hashable) -> int | None:
        return self._by_key.get(key)

    def is_pinned(self, block: int) -> bool:
        return block in self._pins

    def take(self) -> int:
        """A block of the caller's own, already pinned. One must be available."""
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
            self._evicted(block)
        self._pins[block] = 1
        return block

    def pin(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._pins[block] = self._pins.get(block, 0) + 1

    def unpin(self, block: int) -> None:
        self._pins[block] -= 1
        if not self._pins[block]:
            del self._pins[block]
            if block in self._keys:
                self._evictable[block] = None
            else:
                self._free.append(block)

    def publish(self, key: Hashable, block: int) -> bool:
        """Share a pinned block under this key. False if another got there first."""
        if key in self._by_key:
            return False
        self._by_key[key] = block
        self._keys[block] = key
        return True

    def drop(self, block: int) -> None:
        """Share a cached block no more. If it is pinned, it stays with its holders."""
        del self._by_key[self._keys.pop(block)]
        if block in self._evictable:
            del self._evictable[block]
            self._free.append(block)
        self._evicted(block)

    def refresh(self, key: Hashable) -> None:
        """Make the block cached under this key the last to be evicted."""
        if (block := self._by_key.get(key)) is not None:
            self.touch(block)

    def touch(self, block: int) -> None:
        if block in self._evictable:
            self._evictable.move_to_end(block)

    def forget(self) -> None:
        """Drop every key. Pinned blocks stay with their holders."""
        self._free.extend(self._evictable)
        self._evictable.clear()
        self._by_key.clear()
        self._keys.clear()

    def check_invariants(self) -> None:
        assert sorted([*self._free, *self._pins, *self._evictable]) == list(range(self.count))
        assert self._keys == {block: key for key, block in self._by_key.items()}
        assert self._keys.keys() >= self._evictable.keys()
        assert self._keys.keys().isdisjoint(self._free)
