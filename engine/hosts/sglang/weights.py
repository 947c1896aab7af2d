"""Keeps the engine's name for the weights true while SGLang updates them."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Callable
from typing import Any

from kvferry.engine.api.blocking import BlockingEngine
from kvferry.engine.hosts.common.checkpoints import Checkpoint
from kvferry.engine.hosts.common.weights import RankDigest, WeightNames

_CHANGING = "weights that are being updated"


class Weights:
    """Every rank makes the same calls. `digest` reads this rank's weights, and `version` is SGLang's for them."""

    def __init__(
        self,
        engine: BlockingEngine,
        checkpoint: Checkpoint,
        digest: Callable[[], RankDigest],
        gather: Callable[[Any], list[Any]],
        version: Callable[[], str],
        *,
        caches: bool,
    ) -> None:
        self._engine, self._digest, self._gather, self._version = engine, digest, gather, version
        self._caches = caches
        self._names = WeightNames(engine.pool.spec.model, checkpoint, self._read())
        self._names.retire(version())
        self._reloaded: Checkpoint | None = None
        self._cached_under: set[tuple[str, bytes]] = set()

    def changing(self) -> None:
        """Call before anything writes the weights. It cancels the pending transfers."""
        self._reloaded = None
        self._engine.change_weights(_CHANGING)

    def reloaded(self, checkpoint: Checkpoint) -> None:
        self._reloaded = checkpoint

    def flushed(self) -> None:
        self._cached_under.clear()

    def rename(self) -> None:
        """Call when an update is complete. A peer's claim can come before this instance's own next request."""
        if self._engine.pool.spec.model == _CHANGING:
            self._names.written(self._gather(secrets.token_hex())[0])
            ranks = self._read()
            if self._reloaded is not None:
                self._names.reloaded(self._reloaded, ranks)
            self._engine.change_weights(self._names.name(ranks, self._version()))

    def refresh(self) -> None:
        """Call for each new request, whose KV the radix cache may keep."""
        if self._caches:
            self._cached_under.add((self._engine.pool.spec.model, self.values))

    @property
    def mixed(self) -> bool:
        """Whether an update is under way, or the radix cache may hold the KV of earlier weights."""
        return len(self._cached_under) > 1 or self._engine.pool.spec.model == _CHANGING

    def require_flushed(self) -> None:
        if self._engine.pool.spec.model == _CHANGING:
            raise ValueError("the weights are being updated")
        if self.mixed:
            raise ValueError("the radix cache has KV from before the weights changed: call /flush_cache")

    def _read(self) -> list[RankDigest]:
        ranks: list[RankDigest] = self._gather(self._digest())
        self.values = hashlib.sha256("".join(rank.values for rank in ranks).encode()).digest()
        """A digest of every value, unlike a checkpoint's name. It depends on the sharding."""
        return ranks
