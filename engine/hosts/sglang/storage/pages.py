"""Moves a host pool's pages to and from a store, under SGLang's keys. Each key is a hash of all that precedes it."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from kvferry.engine.api.blocking import BlockingEngine, BlockingHandle
from kvferry.engine.extent import HOLE, Extent
from kvferry.engine.hashes import tokens_from_hashes
from kvferry.engine.hosts.sglang.layout import FULL
from kvferry.engine.hosts.sglang.storage.settings import StorageSettings, empty
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.sources.disk.store import DiskStore
from kvferry.engine.sources.objects.store import ObjectStore

_SLOW_S, _REST_S = 10, 60  # SGLang looks up on one thread, so a store that has been this slow is not asked for so long


class Pages:
    """SGLang calls it from several threads. When a call ends, nothing reads or writes its pages any more.

    Full attention's pages are stored as one prompt, so their calls take the keys `before` them. A window needs only
    its last pages, so each of those is stored as a prompt of its own.
    """

    def __init__(self, pool: KVPool, settings: StorageSettings) -> None:
        self._opened = settings.open(pool.spec)
        self._store: DiskStore | ObjectStore | None = self._opened
        self._page_tokens = pool.block_rows[FULL]
        self._salt, self._resting_until_s = b"", 0.0
        self._ids = map(str, itertools.count())
        self.engine = BlockingEngine(pool, timeout_s=settings.timeout_s)

    def use_weights(self, model: str | None, salt: bytes = b"") -> None:
        """Name the weights of every page in the pool. With None, nothing is saved or found until they have a name."""
        self._salt = salt
        if model is None:
            self._store = None
            return
        if self.engine.pool.spec.model != model:
            self.engine.change_weights(model)
        if self._store is None or self._store.spec.model != model:
            self._store = self._opened.with_spec(self.engine.pool.spec)

    def count(self, keys: Sequence[str], before: Sequence[str] = ()) -> int:
        """How many of these pages the store lists, from the first."""
        if (store := self._store) is None or (start_s := time.monotonic()) < self._resting_until_s:
            return 0
        tokens = store.match(self._tokens([*before, *keys]), salt=self._salt)
        if (end_s := time.monotonic()) - start_s > _SLOW_S and not tokens:
            self._resting_until_s = end_s + _REST_S
        return max(0, tokens // self._page_tokens - len(before))

    def window_end(self, keys: Sequence[str], window_pages: int) -> int:
        """The most of these pages after which the store lists a whole window."""
        end = len(keys)
        for index in reversed(range(end)):
            if index < end - window_pages:
                break
            if not self.count([keys[index]]):
                end = index
        return end

    def move(self, keys: Sequence[str], slots: torch.Tensor, before: Sequence[str], *, save: bool) -> list[bool]:
        """Save or load consecutive pages. True for each that was verified."""
        if (store := self._store) is None:
            return [False] * len(keys)
        verdict = self._start(store, keys, self._pages(keys, slots), before, save).result()
        end = verdict.verified_tokens // self._page_tokens - len(before)
        return [index < end for index in range(len(keys))]

    def move_each(self, keys: Sequence[str], slots: torch.Tensor, *, save: bool) -> list[bool]:
        """Save or load a window's pages."""
        if (store := self._store) is None:
            return [False] * len(keys)
        handles = []
        with ExitStack() as ends:
            for key, page in zip(keys, self._pages(keys, slots), strict=True):
                handles.append(self._start(store, [key], [page], (), save))
                ends.callback(handles[-1].result)
        return [handle.result().verified for handle in handles]

    def clear(self) -> None:
        empty(self._opened)

    def _start(
        self, store: DiskStore | ObjectStore, keys: Sequence[str], pages: list[int], before: Sequence[str], save: bool
    ) -> BlockingHandle:
        tokens, start = self._tokens([*before, *keys]), len(before) * self._page_tokens
        blocks = [HOLE] * len(before) + pages
        name, salt = next(self._ids), self._salt
        if save:
            return self.engine.send(name, Extent(tokens, blocks, salt=salt, save_from=start), to=store)
        return self.engine.receive(name, Extent(tokens, blocks, salt=salt, valid_tokens=start), source=store)

    def _tokens(self, keys: Sequence[str]) -> list[int]:
        return tokens_from_hashes(map(str.encode, keys), self._page_tokens)

    def _pages(self, keys: Sequence[str], slots: torch.Tensor) -> list[int]:
        """SGLang gives a slot for each token."""
        size = self._page_tokens
        pages = slots[::size] // size
        if len(pages) != len(keys) or not torch.equal(slots, (pages[:, None] * size + torch.arange(size)).flatten()):
            raise ValueError(f"these {len(slots)} slots are not {len(keys)} whole pages of {size} tokens")
        numbers: list[int] = pages.tolist()
        return numbers
