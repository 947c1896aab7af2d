"""A request's tokens, and the blocks that hold their KV on this rank."""

from __future__ import annotations

import hashlib
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from kvferry.engine.index import Arrived, Recorded
from kvferry.engine.layout.buffers import Group
from kvferry.engine.layout.checks import as_int, int_array, int_list, require_int
from kvferry.engine.layout.pool import Epoch, KVPool, next_stamp
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.verdict import Verdict
from kvferry.kernels.table import Int64s

HOLE = -1

Blocks: TypeAlias = Iterable[int] | Mapping[str, Iterable[int]]


def _check_salt(salt: object) -> None:
    if not isinstance(salt, bytes):
        raise TypeError(f"salt must be bytes (b'' if only the tokens decide the KV), not {type(salt).__name__}")


class Prompt:
    """A salt and tokens, and the chained hash that names each of their prefixes."""

    def __init__(self, tokens: Iterable[int], salt: bytes) -> None:
        _check_salt(salt)
        self._seed = len(salt).to_bytes(8, "little") + salt
        self._tokens = array("q", tokens)
        self.salt = salt

    @property
    def tokens(self) -> Int64s:
        return np.frombuffer(self._tokens, np.int64)

    def __len__(self) -> int:
        return len(self._tokens)

    def key(self, length: int) -> bytes:
        """SHA-256 of the salt's length, the salt and the first tokens. Numbers are little-endian int64."""
        chain = self.chain()
        chain.update(self._tokens[:length])
        return chain.digest()

    def keys(self, lengths: Iterable[int]) -> Iterator[bytes]:
        """`key` of each of some ascending lengths, in one pass."""
        chain, done = self.chain(), 0
        for length in lengths:
            chain.update(self._tokens[done:length])
            done = length
            yield chain.digest()

    def chain(self) -> hashlib._Hash:
        """The hash before the first token."""
        return hashlib.sha256(self._seed)


class Extent:
    """Tokens and their blocks, for hosts with their own block manager. Plain data, which can be pickled.

    `blocks` is positional, with -1 for a hole; with several groups it maps each group's name to its table.
    `salt` is everything besides the tokens that decides the KV: adapter, images, tenant.
    `valid_tokens` is the prefix that the blocks hold already. A receive fetches the rest.
    `whole_blocks` makes a receive fill every listed block of a window group, for hosts that share blocks whole.
    `save_from` makes a save leave out that many leading tokens, which another save brings. They need no blocks.
    """

    whole_blocks, save_from = False, 0  # for extents that were pickled without them
    _stamp = math.inf  # an extent from another process may have been made at any time

    def __init__(
        self,
        tokens: Iterable[int],
        blocks: Blocks,
        *,
        salt: bytes,
        valid_tokens: int | None = None,
        whole_blocks: bool = False,
        save_from: int = 0,
    ) -> None:
        _check_salt(salt)
        self._stamp = next_stamp()
        self.whole_blocks = whole_blocks
        self.save_from = require_int("save_from", save_from, 0)
        self.tokens = int_list("tokens", tokens)
        self.salt = salt
        self.blocks: Any
        if isinstance(blocks, Mapping):
            self.blocks = {name: int_list(f"blocks of group {name!r}", table) for name, table in blocks.items()}
        else:
            self.blocks = int_list("blocks", blocks)
        self._valid: int | None = None
        if valid_tokens is not None:
            self.valid_tokens = valid_tokens

    @property
    def valid_tokens(self) -> int:
        return self._valid or 0

    @valid_tokens.setter
    def valid_tokens(self, tokens: int) -> None:
        if not 0 <= (tokens := as_int("valid_tokens", tokens)) <= len(self.tokens):
            raise ValueError(f"valid_tokens is {tokens}, but the extent has {len(self.tokens)} tokens")
        self._valid = tokens

    def table(self, group: str) -> list[int]:
        """One group's block ids."""
        if isinstance(self.blocks, dict) and group not in self.blocks:
            raise ValueError(f"the extent has blocks for groups {list(self.blocks)}, but not for {group!r}")
        table: list[int] = self.blocks[group] if isinstance(self.blocks, dict) else self.blocks
        return table

    def __repr__(self) -> str:
        return f"<Extent of {len(self.tokens)} tokens, {self.valid_tokens} valid>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_stamp"}

    def _owner(self) -> BlockOwner:
        return BlockOwner(self, self._valid, self._stamp)


def owner_of(extent: Extent) -> BlockOwner:
    if not isinstance(extent, Extent):
        raise TypeError(f"expected an Extent, not {type(extent).__name__}")
    return extent._owner()  # noqa: SLF001


class BlockOwner:
    """What an engine asks of, and tells, whoever manages an extent's blocks.

    This class stands for a host's own block manager, whose word is taken. A PrefixCache has a subclass.
    """

    def __init__(self, extent: Extent, valid: int | None, stamp: float = math.inf) -> None:
        self.extent = extent
        self._stated_valid = valid
        self._stamp = stamp

    def snapshot(self, pool: KVPool) -> Snapshot:
        """The host may have changed the extent's fields since they were checked, so they are checked again."""
        extent = self.extent
        tables = _tables(pool, extent)
        prompt, valid = Prompt(int_array("tokens", extent.tokens), extent.salt), extent.valid_tokens
        held_from = _held_from(pool, tables, prompt)
        filled = pool.skipped if extent.whole_blocks else ()
        fill_from = {name: _first_listed(tables[name], valid, pool.block_rows[name]) for name in filled}
        epoch = pool.epoch if self._stamp > pool.weights_stamp else Epoch(over=True)
        return Snapshot(pool.spec, prompt, tables, valid, 0, held_from, fill_from, epoch)

    def offerable(self) -> int:
        """How many tokens a send may offer."""
        return len(self.extent.tokens)

    def savable(self) -> int:
        return len(self.extent.tokens) if self._stated_valid is None else self._stated_valid

    def reuse_rows(self, snapshot: Snapshot) -> Snapshot:
        """A receive is about to start. Put in its blocks the rows that it need not fetch."""
        return snapshot

    def recorded(self) -> Recorded | None:
        """A send or a save is about to start. What its cached blocks must still equal."""
        return None

    def mismatched(self) -> None:
        """A receive is about to end, and may have spoilt the rows that `reuse_rows` gave it."""

    def arrived(self, parts: Sequence[Arrived], tokens: int) -> None:
        """A receive is about to end with this many tokens, and has these digests of what it wrote."""

    def began(self, *, writing: bool) -> None:
        """A transfer has started to use the blocks. Raises ValueError if it may not."""
        if writing and (valid := self.extent.valid_tokens) > len(self.extent.tokens):
            raise ValueError(f"valid_tokens is {valid}, but the extent has {len(self.extent.tokens)} tokens")

    def sent(self) -> None:
        """A send or a save has ended."""

    def received(self, pool: KVPool, snapshot: Snapshot, verdict: Verdict) -> None:
        """A receive has ended."""
        prompt = snapshot.prompt
        for name, skipped in pool.skipped.items():
            if written := snapshot.lacking(pool.spec.group(name), verdict.verified_tokens):
                skipped.record(snapshot.tables[name], prompt.tokens, prompt.salt, snapshot.valid, written)

    def untouched(self, verdict: Verdict) -> None:
        """A receive has ended before it began to use the blocks."""


@dataclass(frozen=True)
class Snapshot:
    """An extent as it was when its transfer started.

    `checkpoint` is where recurrent state can be restored to once a receive has overwritten it.
    `held_from` has, for window groups, the row before which the blocks hold nothing valid.
    `fill_from` has, for window groups, the row from which a receive must write even what lies before the window.
    `reused` has, for groups that keep every row, how many the blocks hold already, if that is beyond `valid`.
    `tracked` says that a PrefixCache knows which rows were written. Otherwise only the host does.
    `trimmed` says that it gives the extent window blocks only where it is asked to.
    `tail` has copies of the rows that the model changes in place, if a save needs them.
    `keeps_digests` asks a receive for the digests of each block and head, and `recorded` has them for a send or a save.
    `cached` gives a receive the same for its valid prefix. It is called only after a failed check.
    `save_from` is the extent's in a save, and 0 in any other transfer.
    """

    spec: CacheSpec
    prompt: Prompt
    tables: Mapping[str, Int64s]
    valid: int
    checkpoint: int
    held_from: Mapping[str, int]
    fill_from: Mapping[str, int] = field(default_factory=dict)
    epoch: Epoch = field(default_factory=Epoch)
    tracked: bool = False
    tail: KVPool | None = None
    reused: Mapping[str, int] = field(default_factory=dict)
    trimmed: bool = False
    keeps_digests: bool = False
    recorded: Recorded | None = None
    save_from: int = 0
    cached: Callable[[], Recorded | None] | None = None

    def with_blocks(self, pool: KVPool, blocks: Blocks, offered: int) -> Snapshot:
        """With a host's longer tables. Raises ValueError if they move a row of the first `offered` tokens."""
        if self.tracked:
            raise ValueError("an extent from a PrefixCache has its blocks already, so `advance` takes none")
        tables = _tables(pool, Extent((), blocks, salt=b""))
        for group in pool.held_groups:
            name, rows = group.name, group.rows(offered if group.rules.grows or offered == len(self.prompt) else 0)
            old, new = (blocks_of(each[name], rows, pool.block_rows[name]) for each in (self.tables, tables))
            if not np.array_equal(old, new):
                raise ValueError(f"the blocks of the {offered} tokens on offer have changed in group {name!r}")
        return replace(self, tables=tables, held_from=_held_from(pool, tables, self.prompt))

    def lacking(self, group: Group, tokens: int) -> range:
        """The rows that a receive up to this many tokens writes."""
        rows = group.rows(tokens, self.valid)
        if group.name in self.reused:
            return rows[max(0, self.reused[group.name] - rows.start) :]
        return range(min(rows.start, self.fill_from.get(group.name, rows.start)), rows.stop)

    def has_blocks_for(self, tokens: int, block_rows: Mapping[str, int]) -> bool:
        """Whether a receive that ends at this position has blocks for its windows."""
        return all(
            holds_rows(table, self.lacking(group, tokens), block_rows[name])
            for name, table in self.tables.items()
            if (group := self.spec.group(name)).rules.slides
        )

    @property
    def floor(self) -> int:
        """Where the request can resume whatever a receive does to the rows that it lacks."""
        return self.spec.resume.floor(self.valid, len(self.prompt), self.checkpoint)

    @property
    def anchors(self) -> tuple[int, ...]:
        """Ranks with equal anchors can each resume at the least of their positions. Most caches need none."""
        return () if self.spec.resume.grows else (self.valid, self.floor)

    def resumable(self, intact: int, target: int) -> int:
        """Where the request can resume if, of a receive up to `target`, only the first `intact` tokens count."""
        return self.spec.resume.after_failure(self.valid, self.floor, intact, target)


def _tables(pool: KVPool, extent: Extent) -> dict[str, Int64s]:
    names = (group.name for group in pool.held_groups)
    return {name: np.frombuffer(int_array("blocks", extent.table(name)), np.int64) for name in names}


def _held_from(pool: KVPool, tables: Mapping[str, Int64s], prompt: Prompt) -> dict[str, int]:
    return {name: rows.held_from(tables[name], prompt.tokens, prompt.salt) for name, rows in pool.skipped.items()}


def _first_listed(table: Int64s, valid: int, block_rows: int) -> int:
    """The first row beyond the valid prefix that has a block."""
    listed = np.flatnonzero(table[valid // block_rows :] != HOLE)
    return max(valid, (valid // block_rows + int(listed[0]) if len(listed) else len(table)) * block_rows)


def blocks_of(table: Int64s, rows: range, block_rows: int) -> Int64s:
    """The part of a block table that holds these rows."""
    return table[rows.start // block_rows : -(-rows.stop // block_rows)] if rows else table[:0]


def holds_rows(table: Int64s, rows: range, block_rows: int) -> bool:
    """Whether a block table has a block for each of these rows."""
    return not rows or (len(table) * block_rows >= rows.stop and HOLE not in blocks_of(table, rows, block_rows))
