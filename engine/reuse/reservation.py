"""An extent whose blocks a PrefixCache owns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NoReturn, Self

from kvferry.engine.extent import Extent, Snapshot
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.reuse.sealed import SealedDict, SealedList
from kvferry.engine.verdict import Verdict


@dataclass(frozen=True)
class Checkpoint:
    """The end of a request's shared blocks, which it can fall back to, and the cached copies of its state there."""

    tokens: int = 0
    slots: dict[str, int] = field(default_factory=dict)
    held_from: dict[str, int] = field(default_factory=dict)


class Reservation(Extent):
    """Holds its blocks until `release`, or the end of its `with` block, and until its transfers have ended.

    Its fields are read-only: they are the key and the pages that `commit` shares, so they must stay what was verified.
    """

    tokens: SealedList

    def __init__(
        self, tokens: Iterable[int], salt: bytes, pool: KVPool, on_release: Callable[[Reservation], None]
    ) -> None:
        super().__init__(tokens, (), salt=salt)
        self.tokens = SealedList(self.tokens)
        self._tables = SealedDict({group.name: SealedList() for group in pool.spec.groups})
        self.blocks = self._tables if len(self._tables) > 1 else pool.by_group(self._tables)
        self._pool = pool
        self._epoch = pool.epoch
        self._on_release = on_release
        self._released = False
        self._held_from: dict[str, int] = {}
        self._checkpoint = Checkpoint()
        # A BlockingEngine ends transfers on its own thread: list operations are atomic, and `+=` is not.
        self._transfers: list[bool] = []  # whether each one writes
        self._verdict: Verdict | None = None
        self._uncommitted = False
        self._harmless: list[Verdict] = []  # of receives that never touched it, so committing them does nothing

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("tokens", "blocks", "salt", "valid_tokens") and hasattr(self, "_pool"):
            raise AttributeError(
                f"{name} is read-only: only commit, commit_computed and extend change a reserved extent"
            )
        super().__setattr__(name, value)

    def release(self) -> None:
        """Give the blocks back. Those that were committed stay cached."""
        if not self._released:
            self._released = True
            self._on_release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a reserved extent belongs to its PrefixCache; copy or pickle a plain Extent of its blocks")

    def _require_open(self) -> None:
        if self._released:
            raise ValueError("this extent was released, and its blocks may belong to another request")

    def _require_settled(self) -> None:
        """Refuse while the valid prefix may not be what `valid_tokens` says."""
        if True in self._transfers:
            raise ValueError("another receive is writing this extent's blocks")
        if self._uncommitted and self._pool.spec.kinds & {"state", "opaque"}:
            raise ValueError("commit the last receive's verdict first: that receive may have overwritten valid state")

    def _require_unsent(self) -> None:
        """The next token changes state and packed blocks in place, and a send would attest them as they then are."""
        if False in self._transfers and self._pool.spec.kinds & {"state", "opaque"}:
            raise ValueError("a send is still reading state that the next token overwrites; wait for its handle first")

    def _snapshot(self, pool: KVPool) -> Snapshot:
        self._require_open()
        if pool is not self._pool:
            raise ValueError("this extent was reserved in another pool than the engine's")
        pool.claim()
        if pool.spec.kinds & {"state", "opaque"}:
            self._require_settled()
        held_from = dict.fromkeys(self._tables, 0) | self._held_from
        return replace(
            super()._snapshot(pool),
            checkpoint=self._checkpoint.tokens,
            held_from=held_from,
            epoch=self._epoch,
            tracked=True,
        )

    def _received(self, pool: KVPool, snapshot: Snapshot, tokens: int) -> None:
        """`commit` records which rows are held."""

    def _offerable(self) -> int:
        return self.valid_tokens

    _savable = _offerable

    def _pin(self, *, writing: bool) -> None:
        if writing:
            self._require_settled()
            self._verdict = None
        self._transfers.append(writing)

    def _unpin(self, verdict: Verdict | None) -> None:
        if verdict is not None:
            self._verdict, self._uncommitted = verdict, True
        self._transfers.remove(verdict is not None)

    def _accept(self, verdict: Verdict) -> None:
        self._harmless.append(verdict)
