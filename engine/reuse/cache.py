"""The prefix cache, and the gate in front of it.

The prefix tree has no nodes: a block is cached under the chained hash of all tokens up to its end, which
names its path from the root. Blocks are released from the last to the first, so leaves are evicted first.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from kvferry.engine.extent import HOLE, Extent, owner_of
from kvferry.engine.layout.buffers import Group
from kvferry.engine.layout.checks import MAX_TOKENS, as_int, int_array, int_list
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.reuse.allocator import Allocator, PoolExhausted
from kvferry.engine.reuse.keys import PrefixKeys
from kvferry.engine.reuse.reservation import CachedRequest, Checkpoint, Releases, Reservation
from kvferry.engine.verdict import Verdict

_last_to_reserve: weakref.WeakKeyDictionary[KVPool, weakref.ref[PrefixCache]] = weakref.WeakKeyDictionary()


class PrefixCache:
    """Allocates a pool's blocks, and shares those that were computed here or verified by every rank.

    The same calls in the same order give the same blocks: nothing reads a clock. Use it from one thread.
    Each call checks its arguments before it changes anything.
    """

    def __init__(self, pool: KVPool) -> None:
        self.pool = pool
        self._paged = [group for group in pool.spec.groups if not group.rules.one_position]
        self._windows = [group for group in self._paged if group.rules.slides]
        self._states = [group.name for group in pool.spec.groups if group.rules.one_position]
        self._block_tokens = {group.name: pool.block_rows[group.name] * group.row_tokens for group in self._paged}
        self._step = math.lcm(*self._block_tokens.values())  # a hit ends on a block boundary of every group
        self._grain = math.gcd(*self._block_tokens.values()) or 1
        spaces = {
            space: Allocator(min(pool.block_counts[name] for name, own in pool.block_spaces.items() if own == space))
            for space in pool.block_spaces.values()
        }
        self._blocks = {name: spaces[space] for name, space in pool.block_spaces.items()}
        self._epoch = pool.epoch
        self._releases = Releases()

    @property
    def free_blocks(self) -> Any:
        """Blocks that are free or evictable: an int, or a dict by group if the spec has several."""
        self._reap()
        return self.pool.by_group({name: blocks.available for name, blocks in self._blocks.items()})

    def match(self, tokens: Iterable[int], *, salt: bytes) -> int:
        """How many leading tokens are cached, in every group."""
        tokens = int_array("tokens", tokens)
        keys = PrefixKeys(tokens, salt, self._grain)
        self._follow_pool()
        return self._lookup(keys, len(tokens))[0]

    def reserve(self, tokens: Iterable[int], *, salt: bytes) -> Reservation:
        """Pin the cached prefix and allocate the rest, or raise PoolExhausted and change nothing.

        The last token's block is never taken from the cache, so the model can compute that token in place.
        """
        request = CachedRequest(tokens, salt, self._grain, self.pool, self._release)
        self._follow_pool()
        self._take_pool()
        self._reap()
        request.epoch, length = self._epoch, len(request.tokens)  # following the pool may have begun a new one
        hit, cached = self._lookup(request.keys, length - 1)
        pinned = [(self._blocks[name], block) for name, table in cached.items() for block in table if block != HOLE]
        fresh = {name: -(-length // size) - hit // size for name, size in self._block_tokens.items()}
        fresh |= dict.fromkeys(self._states, 1)
        self._require(fresh, Counter(blocks for blocks, block in pinned if not blocks.is_pinned(block)))
        for blocks, block in pinned:
            blocks.pin(block)
        for name in self._block_tokens:
            request.tables[name].grow(cached[name])
        self._grow(request, fresh)
        if hit:
            request.checkpoint = Checkpoint(hit, {name: cached[name][0] for name in self._states})
            self._restore(request)
        return Reservation(request)

    def extend(self, extent: Extent, tokens: Iterable[int]) -> None:
        """Append tokens and find blocks for them, or raise PoolExhausted and change nothing.

        They are not valid until `commit_computed` says so.
        """
        tokens, request = int_list("tokens", tokens), self._own(extent)
        request.require_unsent()
        if (length := len(request.tokens) + len(tokens)) > MAX_TOKENS:
            raise ValueError(f"an extent may have at most {MAX_TOKENS:,} tokens, not {length:,}")
        self._reap()
        fresh = {name: -(-length // size) - len(request.tables[name]) for name, size in self._block_tokens.items()}
        self._require(fresh, Counter())
        self._grow(request, fresh)
        request.tokens.grow(tokens)

    def commit(self, extent: Extent, verdict: Verdict) -> None:
        """Admit what every rank verified, and set `extent.valid_tokens` to where the request resumes.

        The verdict must be the very one that this extent's last receive returned.
        """
        request = self._own(extent)
        if id(verdict) in request.harmless:
            return
        if verdict is None or verdict is not request.verdict:
            raise ValueError("this is not the verdict of this extent's last receive")
        if not request.uncommitted:
            return
        request.uncommitted = False
        tokens, valid = verdict.verified_tokens, request.valid
        if tokens > valid:
            for group in self._windows:
                if (first := group.rows(tokens).start) > valid:
                    request.held_from[group.name] = first
            self._advance(request, tokens)
        elif self._states and (tokens < valid or valid == request.checkpoint.tokens):
            self._restore(request)
        elif self.pool.spec.resume.rewritten and tokens < valid:  # the last block may have been written over
            self._restore(request)
            if not self._windows:
                request.valid = max(tokens, request.valid)

    def commit_computed(self, extent: Extent, *, start: int, end: int) -> None:
        """Admit tokens whose KV the model computed here, on top of the valid prefix.

        Every row from `start` to `end` must be written, in window groups too, and recurrent state must be at `end`.
        """
        start, end, request = as_int("start", start), as_int("end", end), self._own(extent)
        request.require_settled()
        valid = request.valid
        if not 0 <= start <= end <= len(request.tokens):
            raise ValueError(f"tokens {start} to {end} are not within the extent's {len(request.tokens)}")
        if start > valid:
            raise ValueError(f"start is {start}, but only {valid} tokens are valid: these rest on unverified pages")
        if self._states and (start not in (0, valid) or end < valid):
            raise ValueError(f"recurrent state was valid at token {valid} only, so it can't give {start} to {end}")
        if 0 < start < valid < end and not self._has_windows(request, start + 1):
            raise ValueError(
                f"only the last window was received, so token {start} would attend to rows that never came"
            )
        request.uncommitted = False
        if end > valid:
            self._advance(request, end)

    def clear(self) -> None:
        """Forget every prefix, and cancel the pool's pending transfers.

        Open extents keep their blocks, but share nothing more: not with other requests, peers or stores.
        """
        self.pool.new_epoch()

    def _follow_pool(self) -> None:
        """An epoch can end on any thread, so the cache forgets its keys here, before it next uses one."""
        self.pool.claim()
        if self._epoch.over:
            self._epoch = self.pool.epoch
            for blocks in self._blocks.values():
                blocks.forget()

    def _take_pool(self) -> None:
        """Two caches of one pool hand out the same blocks, so the last one must give up all that it has in them."""
        last = _last_to_reserve[self.pool]() if self.pool in _last_to_reserve else None
        if last is not None and last is not self:
            last._leave_pool()  # noqa: SLF001
        _last_to_reserve[self.pool] = weakref.ref(self)

    def _leave_pool(self) -> None:
        self._reap()
        if any(blocks.available < blocks.count for blocks in self._blocks.values()):
            raise RuntimeError("another PrefixCache of this pool has extents in use; release them first, or use it")
        for blocks in self._blocks.values():
            blocks.forget()

    def _own(self, extent: Extent) -> CachedRequest:
        request = owner_of(extent) if isinstance(extent, Extent) else None
        if not isinstance(request, CachedRequest) or request.on_release != self._release:
            raise ValueError("this extent was not reserved from this cache")
        request.require_open()
        self._follow_pool()
        return request

    def _lookup(self, keys: PrefixKeys, limit: int) -> tuple[int, dict[str, list[int]]]:
        """The longest hit within the limit, and each group's table for it."""
        found: dict[str, list[int]] = {}
        for group in sorted(self._paged, key=lambda group: group.rules.slides):  # the others cut the limit short
            size, find = self._block_tokens[group.name], self._blocks[group.name].find
            table = found[group.name] = []
            for end in range(size, limit + 1, size):
                block = find((group.name, keys.at(end)))
                if block is None and not group.rules.slides:
                    limit = end - size
                    break
                table.append(HOLE if block is None else block)
        # The holes before each block, so that trying a hit does not walk its window.
        holes = {name: [0, *itertools.accumulate(block == HOLE for block in table)] for name, table in found.items()}
        for hit in range(limit - limit % self._step, 0, -self._step):
            slots = {name: self._blocks[name].find((name, keys.at(hit))) for name in self._states}
            if None in slots.values():
                continue
            needed = {group.name: self._needed(group, hit) for group in self._paged}
            if all(holes[name][part.start] == holes[name][part.stop] for name, part in needed.items()):
                tables = {name: [HOLE] * part.start + found[name][part] for name, part in needed.items()}
                return hit, tables | {name: [slot] for name, slot in slots.items() if slot is not None}
        return 0, {name: [] for name in self._blocks}

    def _needed(self, group: Group, tokens: int) -> slice:
        size = self._block_tokens[group.name]
        return slice(group.rows(tokens).start * group.row_tokens // size, tokens // size)

    def _has_windows(self, request: CachedRequest, tokens: int) -> bool:
        """Whether no window that ends with this many tokens reaches into rows that a receive skipped."""
        return all(group.rows(tokens).start >= request.held_from.get(group.name, 0) for group in self._windows)

    def _require(self, fresh: Mapping[str, int], revived: Counter[Allocator]) -> None:
        for name, count in fresh.items():
            blocks = self._blocks[name]
            revived[blocks] += count
            if revived[blocks] > blocks.available:
                raise PoolExhausted(
                    f"group {name!r} needs {revived[blocks]} blocks, but {blocks.available} of {blocks.count} are free"
                )

    def _grow(self, request: CachedRequest, fresh: Mapping[str, int]) -> None:
        for name, count in fresh.items():
            request.tables[name].grow([self._blocks[name].take() for _ in range(count)])

    def _advance(self, request: CachedRequest, valid: int) -> None:
        """Move the valid prefix on, and share the full blocks that it has gained."""
        request.valid = valid
        shared, stop = request.checkpoint.tokens, valid - valid % self._step
        if stop <= shared or request.epoch.over:
            return
        # Without the state and the windows at their end, the blocks could serve nobody.
        if (self._states and stop != valid) or not self._has_windows(request, stop):
            return
        if (slots := self._save_state(request, request.keys.at(stop))) is None:
            return
        for name, size in self._block_tokens.items():
            first = max(shared // size, -(-request.held_from.get(name, 0) // size))
            for index in range(first, stop // size):
                self._blocks[name].publish((name, request.keys.at((index + 1) * size)), request.tables[name][index])
        self._unpin_slots(request.checkpoint.slots)
        request.checkpoint = Checkpoint(stop, slots, dict(request.held_from))

    def _save_state(self, request: CachedRequest, key: bytes) -> dict[str, int] | None:
        """Cache a copy of the state, since the request goes on changing its own. None if there is no room."""
        slots: dict[str, int] = {}
        for name in self._states:
            blocks = self._blocks[name]
            if (slot := blocks.find((name, key))) is not None:
                blocks.pin(slot)
            elif blocks.available:
                slot = blocks.take()
                self._copy_state(name, request.tables[name][0], slot)
                blocks.publish((name, key), slot)
            else:
                self._unpin_slots(slots)
                return None
            slots[name] = slot
        return slots

    def _restore(self, request: CachedRequest) -> None:
        checkpoint = request.checkpoint
        request.valid, request.held_from = checkpoint.tokens, dict(checkpoint.held_from)
        for name, slot in checkpoint.slots.items():
            self._copy_state(name, slot, request.tables[name][0])

    @torch.inference_mode()  # a host's tensors may have been made in that mode, and refuse writes outside it
    def _copy_state(self, group: str, source: int, target: int) -> None:
        for buffer in self.pool.spec.buffers:
            if buffer.group == group and (view := self.pool.views.get(buffer.name)) is not None:
                view[target].copy_(view[source])

    def _unpin_slots(self, slots: Mapping[str, int]) -> None:
        for name, slot in slots.items():
            self._blocks[name].unpin(slot)

    def _release(self, request: CachedRequest) -> None:
        self._releases.add(request)
        self._reap()

    def _reap(self) -> None:
        for request in self._releases.take_idle():
            self._free(request)

    def _free(self, request: CachedRequest) -> None:
        self._unpin_slots(request.checkpoint.slots)
        self._unpin_slots({name: request.tables[name][0] for name in self._states})
        for name, size in self._block_tokens.items():
            blocks, table = self._blocks[name], request.tables[name]
            for index in range(len(table), 0, -1):
                if table[index - 1] != HOLE:
                    blocks.unpin(table[index - 1])
                    # If another request's copy won, it must outlive the blocks that this one cached after it.
                    if index * size <= request.checkpoint.tokens:
                        blocks.refresh((name, request.keys.at(index * size)))
