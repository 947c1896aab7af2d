"""The one owner of a space of block ids: its free list, reference counts and cached keys."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping


class PoolExhausted(RuntimeError):
    """Too few blocks are free or evictable. Nothing was reserved or evicted.

    The call needed `needed_blocks` of the `free_blocks` in `group`, which has `num_blocks` in all. The request also
    uses `held_blocks` that are pinned already: its own, or those of a prefix that it shares.
    """

    def __init__(
        self,
        *args: object,
        group: str = "",
        needed_blocks: int = 0,
        held_blocks: int = 0,
        free_blocks: int = 0,
        num_blocks: int = 0,
    ) -> None:
        super().__init__(*args)
        self.group, self.needed_blocks, self.held_blocks = group, needed_blocks, held_blocks
        self.free_blocks, self.num_blocks = free_blocks, num_blocks

    @property
    def can_fit(self) -> bool:
        """Whether the pool is only full for now. If not, the call fails even when no other request holds a block."""
        return self.held_blocks + self.needed_blocks <= self.num_blocks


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


def require_blocks(
    allocators: Mapping[str, Allocator],
    fresh: Mapping[str, int],
    shared: Iterable[tuple[str, int]],
    held: Iterable[tuple[str, int]],
) -> None:
    """Raise PoolExhausted unless a request can take `fresh` blocks in each group, and pin the `shared` ones.

    `held` lists the blocks that it has. It is read only for the error, so that a call that fits stays cheap.
    """
    used = {(allocators[name], block) for name, block in shared}
    needed = Counter(blocks for blocks, block in used if not blocks.is_pinned(block))
    for name, count in fresh.items():
        needed[allocators[name]] += count
    if not (short := [name for name in fresh if needed[allocators[name]] > allocators[name].available]):
        return
    used.update((allocators[name], block) for name, block in held)
    pinned = Counter(blocks for blocks, block in used if blocks.is_pinned(block))
    errors = (_exhausted(name, allocators[name], needed[allocators[name]], pinned[allocators[name]]) for name in short)
    raise min(errors, key=lambda error: error.can_fit)  # a group that can never fit comes first


def _exhausted(group: str, blocks: Allocator, needed: int, held: int) -> PoolExhausted:
    free, count = blocks.available, blocks.count
    total = held + needed
    outlook = "the pool is full for now" if total <= count else f"a request of {total} blocks can never fit"
    message = f"group {group!r} needs {needed} blocks, but {free} of {count} are free: {outlook}"
    return PoolExhausted(
        message, group=group, needed_blocks=needed, held_blocks=held, free_blocks=free, num_blocks=count
    )
