"""An extent whose blocks a PrefixCache owns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NoReturn, Self

from kvferry.engine.extent import Extent, Snapshot
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.verdict import Verdict


@dataclass(frozen=True)
class Checkpoint:
    """Cached copies of recurrent state, which a request can fall back to."""

    tokens: int = 0
    slots: dict[str, int] = field(default_factory=dict)
    held_from: dict[str, int] = field(default_factory=dict)


class Reservation(Extent):
    """Holds its blocks until `release`, or the end of its `with` block, and until its transfers have ended."""

    def __init__(
        self, tokens: Iterable[int], salt: bytes, pool: KVPool, epoch: object, on_release: Callable[[Reservation], None]
    ) -> None:
        super().__init__(tokens, (), salt=salt)
        self._tables: dict[str, list[int]] = {group.name: [] for group in pool.spec.groups}
        self.blocks = pool.by_group(self._tables)
        self._pool = pool
        self._epoch = epoch
        self._on_release = on_release
        self._released = False
        self._published = 0
        self._held_from: dict[str, int] = {}
        self._checkpoint = Checkpoint()
        # A BlockingEngine ends transfers on its own thread: list operations are atomic, and `+=` is not.
        self._transfers: list[None] = []
        self._receiving = False
        self._verdict: Verdict | None = None
        self._uncommitted = False
        self._harmless: list[Verdict] = []  # of receives that never touched it, so committing them does nothing

    @property
    def valid_tokens(self) -> int:
        return self._valid or 0

    @valid_tokens.setter
    def valid_tokens(self, tokens: int) -> None:
        raise AttributeError("only commit and commit_computed advance a reserved extent's valid_tokens")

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
        if self._receiving:
            raise ValueError("another receive is writing this extent's blocks")
        if self._uncommitted and self._pool.spec.kinds & {"state", "opaque"}:
            raise ValueError("commit the last receive's verdict first: that receive may have overwritten valid state")

    def _snapshot(self, pool: KVPool) -> Snapshot:
        self._require_open()
        if pool is not self._pool:
            raise ValueError("this extent was reserved in another pool than the engine's")
        if pool.spec.kinds & {"state", "opaque"}:
            self._require_settled()
        return replace(super()._snapshot(pool), checkpoint=self._checkpoint.tokens, held_from=dict(self._held_from))

    def _offerable(self) -> int:
        return self.valid_tokens

    _savable = _offerable

    def _pin(self, *, writing: bool) -> None:
        if writing:
            self._require_settled()
            self._receiving, self._verdict = True, None
        self._transfers.append(None)

    def _unpin(self, verdict: Verdict | None) -> None:
        if verdict is not None:
            self._verdict, self._uncommitted, self._receiving = verdict, True, False
        self._transfers.pop()

    def _accept(self, verdict: Verdict) -> None:
        self._harmless.append(verdict)
