"""An extent whose blocks a PrefixCache owns: the user's read-only view, and the cache's own record of it."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn, Self

import numpy as np

from kvferry.engine.extent import HOLE, BlockOwner, Extent, Prompt, Snapshot
from kvferry.engine.index import Arrived, BlockIndex, Recorded
from kvferry.engine.layout.checks import int_list
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.reuse.keys import PrefixKeys
from kvferry.engine.reuse.sealed import SealedDict, SealedList
from kvferry.engine.reuse.windows import TrimmedWindow
from kvferry.engine.verdict import Verdict, damaged_ends


@dataclass(frozen=True)
class Checkpoint:
    """The end of a request's shared blocks, which it can fall back to, and the cached copies of its state there."""

    tokens: int = 0
    slots: dict[str, int] = field(default_factory=dict)
    held_from: dict[str, int] = field(default_factory=dict)


class CachedRequest(BlockOwner):
    """What a PrefixCache knows of one reserved extent. Only the cache and the engine see it."""

    def __init__(
        self, tokens: Iterable[int], salt: bytes, index: BlockIndex, on_release: Callable[[CachedRequest], None]
    ) -> None:
        pool, self._index = index.pool, index
        self.tokens = SealedList(int_list("tokens", tokens))
        self.salt = Prompt((), salt).salt
        self.keys = PrefixKeys(self.tokens, salt, index.grain)
        self.tables = SealedDict({group.name: SealedList() for group in pool.spec.groups})
        self.pool = pool
        self.epoch = pool.epoch
        self.on_release = on_release
        self.on_transfer_end: Callable[[CachedRequest], None] | None = None
        self.released = False
        self.valid = 0
        self.held_from: dict[str, int] = {}
        self.checkpoint = Checkpoint()
        self.copy_in: Callable[[CachedRequest], dict[str, int]] | None = None
        self.inherited: dict[str, set[int]] = {}  # the indices of blocks that came with their rows
        self.digests: dict[tuple[str, int], bytes] = {}  # by group and index, of blocks that were not computed here
        self.trimmed: dict[str, TrimmedWindow] = {}
        self.sent_tokens = 0
        # Ranks see a send end at different times, and must free alike. So the blocks that one listed stay to the end.
        self.sent_blocks: dict[str, set[int]] = {}
        self.kept_blocks: list[tuple[str, int]] = []  # those of them that have left the tables
        self.sends: list[None] = []  # a BlockingEngine ends them on its own thread: `pop` is atomic, and `-=` is not
        self.receiving = False
        self.verdict: Verdict | None = None
        self.uncommitted = False
        self.harmless: dict[int, Verdict] = {}  # by id, of receives that never touched it: their commit does nothing

    def held_blocks(self) -> Iterator[tuple[str, int]]:
        yield from self.checkpoint.slots.items()
        yield from self.kept_blocks
        yield from ((name, block) for name, table in self.tables.items() for block in table if block != HOLE)

    def release(self) -> None:
        if not self.released:
            self.released = True
            self.on_release(self)

    def require_open(self) -> None:
        if self.released:
            raise ValueError("this extent was released, and its blocks may belong to another request")

    def require_settled(self) -> None:
        """Refuse while the valid prefix may not be what `valid_tokens` says."""
        if self.receiving:
            raise ValueError("another receive is writing this extent's blocks")
        if self.uncommitted and self.pool.spec.resume.rewritten:
            raise ValueError("commit the last receive's verdict first: that receive may have overwritten valid state")
        if self.uncommitted and self.damaged_ends():
            raise ValueError("commit the last receive's verdict first: that receive found the valid prefix damaged")

    def damaged_ends(self) -> list[int]:
        """Where the cached blocks end that the last receive found damaged. It is the same on every rank."""
        return [] if self.verdict is None else damaged_ends(self.verdict.evidence)

    def require_unsent(self) -> None:
        """The next token changes state and packed blocks in place, and a send would attest them as they then are."""
        if self.sends and self.pool.spec.resume.rewritten:
            raise ValueError("a send is still reading state that the next token overwrites; wait for its handle first")

    def forget_digests(self, start: int) -> None:
        """The rows from this token on are written anew."""
        for name, table in self.tables.items() if self.digests else ():
            size = self._index.block_tokens.get(name)
            for index in range(0 if size is None else start // size, len(table)):
                if index not in self.inherited.get(name, ()):
                    self.digests.pop((name, index), None)

    def snapshot(self, pool: KVPool) -> Snapshot:
        self.require_open()
        if pool is not self.pool:
            raise ValueError("this extent was reserved in another pool than the engine's")
        pool.claim()
        if pool.spec.resume.rewritten or self.damaged_ends():
            self.require_settled()
        tables = {group.name: np.array(self.tables[group.name], dtype=np.int64) for group in pool.held_groups}
        prompt, held_from = Prompt(self.tokens, self.salt), dict.fromkeys(self.tables, 0) | self.held_from
        return Snapshot(
            pool.spec,
            prompt,
            tables,
            self.valid,
            self.checkpoint.tokens,
            held_from,
            epoch=self.epoch,
            tracked=True,
            trimmed=bool(self.trimmed),
            keeps_digests=True,
            cached=self.recorded,
        )

    def offerable(self) -> int:
        return self.valid

    def savable(self) -> int:
        return self.valid

    def reuse_rows(self, snapshot: Snapshot) -> Snapshot:
        self.require_settled()
        self.forget_digests(self.valid)
        return replace(snapshot, reused=reused) if self.copy_in and (reused := self.copy_in(self)) else snapshot

    def recorded(self) -> Recorded | None:
        """A host that neither shares nor scrubs need not say that it has computed a last token again."""
        index, groups = self._index, self.pool.held_groups
        cached = filter(None, (index.at(group.name, block) for group in groups for block in self.tables[group.name]))
        known = (each for each in cached if each.digests and (index.watcher or not each.has_last_token))
        return Recorded(index, blocks) if (blocks := {(each.group, each.index): each for each in known}) else None

    def mismatched(self) -> None:
        self.inherited = {}
        self.forget_digests(self.valid)

    def arrived(self, parts: Sequence[Arrived], tokens: int) -> None:
        self.digests |= self._index.whole_blocks(parts, tokens)

    def began(self, *, writing: bool) -> None:
        if writing:
            self.require_settled()
            self.verdict, self.receiving = None, True
        else:
            self.sends.append(None)
            self.sent_tokens = len(self.tokens)
            for name in self.trimmed:
                self.sent_blocks.setdefault(name, set()).update(self.tables[name])

    def sent(self) -> None:
        self.sends.pop()
        self._ended()

    def received(self, pool: KVPool, snapshot: Snapshot, verdict: Verdict) -> None:
        self.verdict, self.uncommitted = verdict, True
        self.receiving = False
        self._ended()

    def untouched(self, verdict: Verdict) -> None:
        self.harmless[id(verdict)] = verdict

    def _ended(self) -> None:
        if self.on_transfer_end is not None:
            self.on_transfer_end(self)


class Releases:
    """One cache's released requests, each until its last transfer has ended. Those that still wait cost nothing."""

    def __init__(self) -> None:
        self._serials = itertools.count()
        self._waiting: dict[CachedRequest, int] = {}
        self._changed: deque[CachedRequest] = deque()  # a BlockingEngine's thread appends to it
        self.watchers: list[Callable[[], None]] = []

    def add(self, request: CachedRequest) -> None:
        self._waiting[request] = next(self._serials)
        request.on_transfer_end = self._note  # a transfer that ends before this is seen by the next line
        self._note(request)

    def _note(self, request: CachedRequest) -> None:
        self._changed.append(request)
        for watcher in self.watchers:
            watcher()

    def take_idle(self) -> list[CachedRequest]:
        """Those that no transfer pins any longer. They come in order of release, which every rank agrees on."""
        if not self._changed:
            return []
        changed = {self._changed.popleft() for _ in range(len(self._changed))}
        idle = [each for each in changed if each in self._waiting and not each.sends and not each.receiving]
        return sorted(idle, key=self._waiting.pop)


class Reservation(Extent):
    """Holds its blocks until `release`, or the end of its `with` block, and until its transfers have ended.

    Its fields are read-only: they are the key and the pages that `commit` shares, so they must stay what was verified.
    """

    _request: CachedRequest

    def __init__(self, request: CachedRequest) -> None:
        blocks = request.tables if len(request.tables) > 1 else request.pool.by_group(request.tables)
        vars(self).update(tokens=request.tokens, salt=request.salt, blocks=blocks, _request=request)

    @property  # type: ignore[misc]
    def valid_tokens(self) -> int:
        return self._request.valid

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("tokens", "blocks", "salt", "valid_tokens", "whole_blocks"):
            raise AttributeError(
                f"{name} is read-only: only commit and the cache's other calls change a reserved extent"
            )
        super().__setattr__(name, value)

    def release(self) -> None:
        """Give the blocks back. Those that were committed stay cached."""
        self._request.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a reserved extent belongs to its PrefixCache; copy or pickle a plain Extent of its blocks")

    def _owner(self) -> BlockOwner:
        return self._request
