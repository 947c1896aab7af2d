"""One rank's stores and shared blocks."""

from __future__ import annotations

from typing import Protocol

from kvferry.engine.api.blocking import BlockingEngine, BlockingHandle
from kvferry.engine.extent import Extent
from kvferry.engine.hosts.vllm.commands import Load
from kvferry.engine.hosts.vllm.tiers import Tier, Tiers
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.reuse.shared import SharedBlocks
from kvferry.engine.sources.memory.store import MemoryStore


class Pending(Protocol):
    def done(self) -> bool: ...


class Holdings:
    def __init__(self, tiers: Tiers, pool: KVPool) -> None:
        self._disk_only = tiers.used == [Tier.DISK]
        self.shared = SharedBlocks(pool) if tiers.share else None
        self.stores = {str(tier): tiers.open(tier, pool.spec) for tier in tiers.used if tier is not Tier.PEERS}
        if isinstance(memory := self.stores.get(Tier.MEMORY), MemoryStore):
            memory.pin(pool.device)

    def load(self, engine: BlockingEngine, load: Load, extent: Extent) -> BlockingHandle:
        if self._disk_only:  # with nothing to fall back on, damage is the load's outcome and not a miss
            return engine.receive(load.id, extent, source=self.stores[Tier.DISK], label=load.request)
        sources = [self.stores.get(source, source) for source in load.sources]
        return engine.fetch(load.id, extent, sources=sources, label=load.request)

    def take_changes(self) -> dict[bytes, int]:
        """1 for each entry that has come into memory, and -1 for each that has gone."""
        if not isinstance(memory := self.stores.get(Tier.MEMORY), MemoryStore):
            return {}
        return {key: 1 if came else -1 for key, came in memory.take_changes().items()}

    def weights_changed(self, spec: CacheSpec) -> None:
        """It opens nothing: with one rank, this is the scheduler's thread too."""
        self.stores = {name: store.with_spec(spec) for name, store in self.stores.items()}
