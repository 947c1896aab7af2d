"""The prefix cache, and the gate in front of it.

The prefix tree has no nodes: a block is cached under the chained hash of all tokens up to its end, which
names its path from the root. Blocks are released from the last to the first, so leaves are evicted first.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from kvferry.engine.extent import HOLE, Extent, owner_of
from kvferry.engine.index import BlockIndex, CachedBlock
from kvferry.engine.layout.checks import MAX_TOKENS, as_int, int_array, int_list
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.reuse.allocator import Allocator, PoolExhausted, require_blocks
from kvferry.engine.reuse.keys import PrefixKeys
from kvferry.engine.reuse.lookup import PrefixLookup
from kvferry.engine.reuse.reservation import CachedRequest, Checkpoint, Releases, Reservation
from kvferry.engine.reuse.rows import CachedRows, copy_blocks
from kvferry.engine.reuse.scrub import PrefixDamaged, Scrubbed, Scrubber
from kvferry.engine.reuse.windows import TrimmedWindow
from kvferry.engine.verdict import Verdict

_last_to_reserve: weakref.WeakKeyDictionary[KVPool, weakref.ref[PrefixCache]] = weakref.WeakKeyDictionary()


class PrefixCache:
    """Allocates a pool's blocks, and shares those that were computed here or verified by every rank.

    The same calls in the same order give the same blocks: nothing reads a clock. Use it from one thread.
    Each call checks its arguments before it changes anything.
    """

    def __init__(self, pool: KVPool) -> None:
        if "chunked" in pool.spec.kinds or max(pool.block_parts.values()) > 1:
            raise ValueError("a pool with a chunked group or with `block_parts` needs its host's own block manager")
        self.pool = pool
        self._windows = [group for group in pool.spec.groups if group.rules.slides]
        self._states = [group.name for group in pool.spec.groups if group.rules.one_position]
        self._index = BlockIndex(pool)
        self._block_tokens, self._grain = self._index.block_tokens, self._index.grain
        spaces = {}
        for space in set(pool.block_spaces.values()):
            names = [name for name, own in pool.block_spaces.items() if own == space]
            spaces[space] = Allocator(
                min(pool.block_counts[name] for name in names), partial(_evicted, self._index, names)
            )
        self._blocks = {name: spaces[space] for name, space in pool.block_spaces.items()}
        self._lookup = PrefixLookup(pool.spec.groups, self._block_tokens, self._blocks)
        self._rows = CachedRows(self._index, self._blocks)
        self._requests: set[CachedRequest] = set()
        self._releases = Releases()
        self._scrubber = Scrubber(self._index, self._blocks, self._requests)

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
        return self._lookup.longest(keys, len(tokens))[0]

    def reserve(
        self, tokens: Iterable[int], *, salt: bytes, trim_windows: bool = False, reuse_rows: bool = True
    ) -> Reservation:
        """Pin the cached prefix and allocate the rest, or raise PoolExhausted and change nothing.

        The last token's block is never taken from the cache, so the model can compute that token in place.
        With `trim_windows`, a window group gets only the blocks that a receive writes. Call `prepare_step` before you
        write to any block. Each commit then gives back the blocks that the window has left.
        With `reuse_rows`, a receive copies cached rows beyond the point where it can resume, and does not fetch them.
        """
        for option, value in ("trim_windows", trim_windows), ("reuse_rows", reuse_rows):
            if not isinstance(value, bool):
                raise TypeError(f"{option} must be True or False, not {value!r:.40}")
        request = CachedRequest(tokens, salt, self._index, self._release)
        self._follow_pool()
        self._take_pool()
        self._reap()
        request.epoch = self._index.epoch  # following the pool may have begun a new one
        request.copy_in = self._rows.copy_in if reuse_rows else None
        for group in self._windows if trim_windows else ():
            name = group.name
            request.trimmed[name] = TrimmedWindow(
                group, self._block_tokens[name], request.tables[name], self._blocks[name]
            )
        hit, cached = self._lookup.longest(request.keys, len(request.tokens) - 1)
        try:
            self._allocate(request, hit, cached, inherit=trim_windows and reuse_rows)
        except PoolExhausted:
            if not (hit and request.trimmed):
                raise
            hit, cached = self._lookup.longest(request.keys, 0)  # without the hit's windows, it may fit
            self._allocate(request, hit, cached, inherit=trim_windows and reuse_rows)
        self._requests.add(request)
        return Reservation(request)

    def prepare_step(self, extent: Extent, end: int) -> None:
        """Find the window blocks for computing from the valid prefix to `end`, or raise PoolExhausted.

        Only an extent that was reserved with `trim_windows` can lack any.
        """
        request = self._own(extent)
        rows = range(request.valid, end := self._position(request, end))
        try:
            self._fill(request, dict.fromkeys(request.trimmed, rows))
        except PoolExhausted:  # the last window's blocks were for a receive, and the step can't go on without them
            if request.receiving or request.uncommitted or request.sent_blocks:
                raise
            self._fill(request, dict.fromkeys(request.trimmed, rows), spare_after=max(end, request.valid))
        request.inherited = {}

    def prepare_load(self, extent: Extent, end: int) -> None:
        """The same for a load that ends at `end`, as `store.match` gives it. It needs only the windows there."""
        request = self._own(extent)
        end = self._position(request, end)
        self._fill(request, {name: self.pool.spec.group(name).rows(end, request.valid) for name in request.trimmed})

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
        require_blocks(self._blocks, fresh, (), request.held_blocks())
        self._grow(request, fresh)
        request.tokens.grow(tokens)

    def truncate(self, extent: Extent, length: int, *, state_restored: bool = False) -> None:
        """Drop the tokens from `length` on, such as rejected drafts, and free their blocks. None may be valid yet.

        A model that has run over them has also changed any recurrent state and opaque block. With such groups, put
        those back as they were after `length` tokens, and say so with `state_restored`.
        """
        request = self._own(extent)
        length = self._position(request, length)
        request.require_settled()
        if length < request.valid:
            raise ValueError(
                f"{request.valid} tokens are committed and may be shared, so it can't be cut to {length}: "
                "commit only the tokens that were accepted"
            )
        if length == len(request.tokens):
            return
        if request.uncommitted:
            raise ValueError("commit the last receive's verdict first: it may admit the tokens to be dropped")
        if request.sends and length < request.sent_tokens:
            raise ValueError(f"a send of the first {request.sent_tokens} tokens is pending; wait for its handle first")
        if self.pool.spec.resume.rewritten and state_restored is not True:
            raise ValueError(
                f"the dropped tokens may be part of this cache's state; restore that to token {length}, "
                "and pass state_restored=True"
            )
        if length == request.checkpoint.tokens:  # a commit that came first has cached the state of the drafts
            for name, slot in request.checkpoint.slots.items():
                copy_blocks(self.pool, name, [(request.tables[name][0], slot)])
                self._rewritten(name, [slot])
        request.tokens.cut(length)
        request.keys.cut(length)
        request.inherited = {}
        request.forget_digests(request.valid)
        for name, size in self._block_tokens.items():
            self._give_back(request, name, request.tables[name].cut(-(-length // size)))

    def commit(self, extent: Extent, verdict: Verdict) -> None:
        """Admit what every rank verified, and set `extent.valid_tokens` to where the request resumes.

        The verdict must be the very one that this extent's last receive returned. If that receive found a cached block
        damaged, this drops the block, releases the extent and raises PrefixDamaged. Reserve the prompt again.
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
        if ends := request.damaged_ends():
            self._reap()
            self._scrubber.drop_from(request, min(ends))
            request.release()  # the model would write to blocks that other requests read
            raise PrefixDamaged(f"the cached block that ends at token {min(ends)} is damaged; reserve the prompt again")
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
        if 0 < start < valid < end and not self._has_windows(request, start + 1, valid):
            raise ValueError(
                f"only the last window was received, so token {start} would attend to rows that never came"
            )
        if valid < end and any(window.holes(range(start, end)) for window in request.trimmed.values()):
            self.clear()  # a hole is -1, which indexes the pool's last block
            raise ValueError(
                f"tokens {start} to {end} lack window blocks: call prepare_step before computing them. "
                "Their rows may have been written over another request's, so the cache has been cleared"
            )
        request.uncommitted = False
        if start < end:
            request.inherited = {} if end > valid else request.inherited
            request.forget_digests(start)
            for name, size in self._block_tokens.items() if start < valid else ():
                self._rewritten(name, request.tables[name][start // size : -(-min(end, valid) // size)])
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
        if self._index.epoch.over:
            self._forget()

    def _forget(self) -> None:
        self._index.clear()
        for blocks in self._blocks.values():
            blocks.forget()

    def _rewritten(self, name: str, blocks: Iterable[int]) -> None:
        """Those of these blocks that are cached need new digests."""
        cached = filter(None, (self._index.at(name, block) for block in blocks))
        self._index.add([replace(each, digests=None, has_last_token=False, damaged=False) for each in cached])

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
        self._forget()

    def _own(self, extent: Extent) -> CachedRequest:
        request = owner_of(extent) if isinstance(extent, Extent) else None
        if not isinstance(request, CachedRequest) or request.on_release != self._release:
            raise ValueError("this extent was not reserved from this cache")
        request.require_open()
        self._follow_pool()
        return request

    @staticmethod
    def _position(request: CachedRequest, tokens: int) -> int:
        if not 0 <= (tokens := as_int("a position", tokens)) <= len(request.tokens):
            raise ValueError(f"token {tokens} is not within the extent's {len(request.tokens)}")
        return tokens

    def _allocate(self, request: CachedRequest, hit: int, cached: Mapping[str, list[int]], *, inherit: bool) -> None:
        length = len(request.tokens)
        pinned = [(name, block) for name, table in cached.items() for block in table if block != HOLE]
        fresh = {name: -(-length // size) - hit // size for name, size in self._block_tokens.items()}
        fresh |= dict.fromkeys(self._states, 1)
        holes = {name: max(0, each.window(length).start - len(cached[name])) for name, each in request.trimmed.items()}
        for name, count in holes.items():
            fresh[name] -= count
        require_blocks(self._blocks, fresh, pinned, ())
        for name, block in pinned:
            self._blocks[name].pin(block)
        for name in self._block_tokens:
            request.tables[name].grow([*cached[name], *[HOLE] * holes.get(name, 0)])
        for name in self._rows.groups:
            self._rows.take_blocks(request, name, fresh.pop(name), inherit=inherit)
        self._grow(request, fresh)
        if hit:
            request.checkpoint = Checkpoint(hit, {name: cached[name][0] for name in self._states})
            self._restore(request)

    def _fill(self, request: CachedRequest, rows: Mapping[str, range], spare_after: int = MAX_TOKENS) -> None:
        """Find blocks for these rows. It may take those of the last window that lie after token `spare_after`."""
        if request.trimmed:
            self._reap()
            windows, length = request.trimmed, len(request.tokens)
            holes = {name: windows[name].holes(wanted) for name, wanted in rows.items()}
            spare = {name: windows[name].unwritten(spare_after, length)[: len(holes[name])] for name in rows}
            fresh = {name: len(holes[name]) - len(spare[name]) for name in rows}
            require_blocks(self._blocks, fresh, (), request.held_blocks())
            for name, indices in holes.items():
                windows[name].fill(indices, spare[name])

    def _give_back(self, request: CachedRequest, name: str, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block == HOLE:
                continue
            if block in request.sent_blocks.get(name, ()):
                request.kept_blocks.append((name, block))
            else:
                self._blocks[name].unpin(block)

    def _has_windows(self, request: CachedRequest, first: int, last: int) -> bool:
        """Whether no window that ends with `first` to `last` tokens reaches into skipped rows, or into a hole."""
        for group in self._windows:
            start, size = group.rows(first).start, self._block_tokens[group.name]
            blocks = request.tables[group.name][start // size : -(-last // size)]
            if start < request.held_from.get(group.name, 0) or HOLE in blocks:
                return False
        return True

    def _grow(self, request: CachedRequest, fresh: Mapping[str, int]) -> None:
        for name, count in fresh.items():
            request.tables[name].grow([self._blocks[name].take() for _ in range(count)])

    def _advance(self, request: CachedRequest, valid: int) -> None:
        """Move the valid prefix on, share the full blocks that it has gained, and trim the windows that it has left."""
        if not (self.pool.spec.resume.rewritten or request.epoch.over):  # so no valid row will be written again
            for name in self._rows.groups:
                size = self._block_tokens[name]
                self._publish(request, name, range(request.valid // size, valid // size))
        request.valid = valid
        self._share(request)
        fallback = request.checkpoint.tokens if self.pool.spec.resume.rewritten else 0
        for name, window in request.trimmed.items():
            self._give_back(request, name, window.trim(valid, fallback))

    def _share(self, request: CachedRequest) -> None:
        valid = request.valid
        shared, stop = request.checkpoint.tokens, valid - valid % self._lookup.step
        if stop <= shared or request.epoch.over:
            return
        # Without the state and the windows at their end, the blocks could serve nobody.
        if (self._states and stop != valid) or not self._has_windows(request, stop, stop):
            return
        if (slots := self._save_state(request, request.keys.at(stop))) is None:
            return
        for name, size in self._block_tokens.items():
            first = max(shared // size, -(-request.held_from.get(name, 0) // size))
            self._publish(request, name, range(first, stop // size))
        self._unpin_slots(request.checkpoint.slots)
        request.checkpoint = Checkpoint(stop, slots, dict(request.held_from))

    def _publish(self, request: CachedRequest, name: str, indices: range) -> None:
        size, keys, added = self._block_tokens[name], request.keys, []
        for index in indices:
            block, end = request.tables[name][index], (index + 1) * size
            if block != HOLE and self._blocks[name].publish((name, key := keys.at(end)), block):
                digests, last = request.digests.pop((name, index), None), end == len(request.tokens)
                added.append(CachedBlock(name, block, index, end, key, keys.at(end - size), digests, last))
        self._index.add(added)

    def _save_state(self, request: CachedRequest, key: bytes) -> dict[str, int] | None:
        """Cache a copy of the state, since the request goes on changing its own. None if there is no room."""
        slots: dict[str, int] = {}
        for name in self._states:
            blocks = self._blocks[name]
            if (slot := blocks.find((name, key))) is not None:
                blocks.pin(slot)
            elif blocks.available:
                slot = blocks.take()
                copy_blocks(self.pool, name, [(request.tables[name][0], slot)])
                blocks.publish((name, key), slot)
                digests = request.digests.pop((name, 0), None)
                self._index.add([CachedBlock(name, slot, 0, request.valid, key, b"", digests)])
            else:
                self._unpin_slots(slots)
                return None
            slots[name] = slot
        return slots

    def _restore(self, request: CachedRequest) -> None:
        checkpoint = request.checkpoint
        request.valid, request.held_from = checkpoint.tokens, dict(checkpoint.held_from)
        for name, slot in checkpoint.slots.items():
            copy_blocks(self.pool, name, [(slot, request.tables[name][0])])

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
        self._requests.remove(request)
        self._unpin_slots(request.checkpoint.slots)
        self._unpin_slots({name: request.tables[name][0] for name in self._states})
        for name, block in request.kept_blocks:
            self._blocks[name].unpin(block)
        shared = dict.fromkeys(self._block_tokens, request.checkpoint.tokens)
        # Rows after the checkpoint could be rewritten until now. Earlier ones may have lost to a copy that has gone.
        for name in () if request.epoch.over else self._rows.groups:
            self._publish(request, name, range(request.valid // self._block_tokens[name]))
            shared[name] = request.valid
        for name, size in self._block_tokens.items():
            blocks, table = self._blocks[name], request.tables[name]
            for index in range(len(table), 0, -1):
                if table[index - 1] != HOLE:
                    blocks.unpin(table[index - 1])
                    # If another request's copy won, it must outlive the blocks that this one cached after it.
                    if index * size <= shared[name]:
                        blocks.refresh((name, request.keys.at(index * size)))


def index_of(cache: PrefixCache) -> BlockIndex:
    if not isinstance(cache, PrefixCache):
        raise TypeError(f"expected a PrefixCache, not {type(cache).__name__}")
    return cache._index  # noqa: SLF001


def watch_releases(cache: PrefixCache, watcher: Callable[[], None]) -> None:
    """Call `watcher` whenever a released extent's blocks may have come free."""
    cache._releases.watchers.append(watcher)  # noqa: SLF001


def drop_prefixes(cache: PrefixCache, numbers: Collection[int]) -> Scrubbed:
    """End a scrub: forget these prefixes, and all that continue them."""
    cache._follow_pool()  # noqa: SLF001
    cache._reap()  # noqa: SLF001
    return cache._scrubber.drop(numbers)  # noqa: SLF001


def _evicted(index: BlockIndex, groups: Iterable[str], block: int) -> None:
    for name in groups:
        index.remove(name, block)
