"""vLLM's KV events for what the stores hold, so that a router can send a request to where its prefix is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvferry.engine.hosts.vllm.scheduling.blocks import Blocks
from kvferry.engine.hosts.vllm.scheduling.requests import Tracked

MEMORY, STORAGE = "CPU", "STORAGE"


class Removed(NamedTuple):
    """The fields of vLLM's `BlockRemoved`."""

    block_hashes: list[Any]
    medium: str
    group_idx: int


class Events:
    """Only the cache groups that keep every row have events."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._events: list[Any] = []
        self._in_memory: dict[bytes, set[tuple[int, Any]]] = defaultdict(set)  # by entry: each block's group and hash

    def stored(self, tracked: Tracked, tokens: int) -> None:
        self._events += [replace(event, medium=STORAGE) for event in self._blocks.events(tracked, tokens)]

    def in_memory(self, tracked: Tracked, keys: dict[int, bytes]) -> None:
        """`keys` has the entries that lead up to a prefix's end, by the position at which each ends."""
        for event in self._blocks.events(tracked, max(keys, default=0)):
            self._events.append(replace(event, medium=MEMORY))
            entries, end = iter(keys), 0
            for count, block_hash in enumerate(event.block_hashes, 1):
                while end < count * event.block_size:
                    end = next(entries)
                self._in_memory[keys[end]].add((event.group_idx, block_hash))

    def evicted(self, keys: Iterable[bytes]) -> None:
        hashes: dict[int, list[Any]] = defaultdict(list)
        for key in keys:
            for group, block_hash in self._in_memory.pop(key, ()):
                hashes[group].append(block_hash)
        self._events += [Removed(each, MEMORY, group) for group, each in hashes.items()]

    def weights_changed(self) -> None:
        self.evicted(list(self._in_memory))

    def take(self) -> list[Any]:
        events, self._events = self._events, []
        return events
