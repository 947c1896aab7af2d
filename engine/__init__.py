"""kvferry's public API.

Names load on first use, so that `kvferry --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvferry.engine.api.blocking import BlockingEngine as BlockingEngine
    from kvferry.engine.api.blocking import BlockingHandle as BlockingHandle
    from kvferry.engine.api.engine import Engine as Engine
    from kvferry.engine.api.generation import Generation as Generation
    from kvferry.engine.api.group import RankGroup as RankGroup
    from kvferry.engine.api.handle import Handle as Handle
    from kvferry.engine.api.scheduler import Scheduler as Scheduler
    from kvferry.engine.extent import Extent as Extent
    from kvferry.engine.hashes import tokens_from_hashes as tokens_from_hashes
    from kvferry.engine.layout.buffers import Buffer as Buffer
    from kvferry.engine.layout.buffers import Group as Group
    from kvferry.engine.layout.pool import KVPool as KVPool
    from kvferry.engine.layout.shard import Shard as Shard
    from kvferry.engine.layout.spec import CacheSpec as CacheSpec
    from kvferry.engine.reuse.allocator import PoolExhausted as PoolExhausted
    from kvferry.engine.reuse.cache import PrefixCache as PrefixCache
    from kvferry.engine.reuse.scrub import PrefixDamaged as PrefixDamaged
    from kvferry.engine.reuse.scrub import Scrubbed as Scrubbed
    from kvferry.engine.reuse.shared import SharedBlocks as SharedBlocks
    from kvferry.engine.sources.directory import Directory as Directory
    from kvferry.engine.sources.disk.store import DiskStore as DiskStore
    from kvferry.engine.sources.memory.store import MemoryStore as MemoryStore
    from kvferry.engine.sources.objects.store import ObjectStore as ObjectStore
    from kvferry.engine.sources.peer_lookups import PeerLookups as PeerLookups
    from kvferry.engine.telemetry.metrics import Metrics as Metrics
    from kvferry.engine.telemetry.reporting import Report as Report
    from kvferry.engine.telemetry.timeline import Timeline as Timeline
    from kvferry.engine.verdict import Evidence as Evidence
    from kvferry.engine.verdict import Reason as Reason
    from kvferry.engine.verdict import Verdict as Verdict

_HOMES = {
    "BlockingEngine": "api.blocking",
    "BlockingHandle": "api.blocking",
    "Buffer": "layout.buffers",
    "CacheSpec": "layout.spec",
    "Directory": "sources.directory",
    "DiskStore": "sources.disk.store",
    "Engine": "api.engine",
    "Evidence": "verdict",
    "Extent": "extent",
    "Generation": "api.generation",
    "Group": "layout.buffers",
    "Handle": "api.handle",
    "KVPool": "layout.pool",
    "MemoryStore": "sources.memory.store",
    "Metrics": "telemetry.metrics",
    "ObjectStore": "sources.objects.store",
    "PeerLookups": "sources.peer_lookups",
    "PoolExhausted": "reuse.allocator",
    "PrefixCache": "reuse.cache",
    "PrefixDamaged": "reuse.scrub",
    "RankGroup": "api.group",
    "Reason": "verdict",
    "Report": "telemetry.reporting",
    "Scheduler": "api.scheduler",
    "Scrubbed": "reuse.scrub",
    "Shard": "layout.shard",
    "SharedBlocks": "reuse.shared",
    "Timeline": "telemetry.timeline",
    "Verdict": "verdict",
    "tokens_from_hashes": "hashes",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
