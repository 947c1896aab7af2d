"""kvferry's public API.

Names load on first use, so that `kvferry --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvferry.engine.extent import Extent as Extent
    from kvferry.engine.layout.pool import KVPool as KVPool
    from kvferry.engine.layout.shard import Shard as Shard
    from kvferry.engine.layout.spec import Buffer as Buffer
    from kvferry.engine.layout.spec import CacheSpec as CacheSpec
    from kvferry.engine.layout.spec import Group as Group
    from kvferry.engine.reuse.blocks import PoolExhausted as PoolExhausted
    from kvferry.engine.reuse.cache import PrefixCache as PrefixCache
    from kvferry.engine.runtime.blocking import BlockingEngine as BlockingEngine
    from kvferry.engine.runtime.blocking import BlockingHandle as BlockingHandle
    from kvferry.engine.runtime.engine import Engine as Engine
    from kvferry.engine.runtime.group import RankGroup as RankGroup
    from kvferry.engine.runtime.handle import Handle as Handle
    from kvferry.engine.runtime.metrics import Metrics as Metrics
    from kvferry.engine.runtime.reporting import Report as Report
    from kvferry.engine.runtime.timeline import Timeline as Timeline
    from kvferry.engine.store.disk import DiskStore as DiskStore
    from kvferry.engine.verdict import Evidence as Evidence
    from kvferry.engine.verdict import Reason as Reason
    from kvferry.engine.verdict import Verdict as Verdict

_HOMES = {
    "BlockingEngine": "runtime.blocking",
    "BlockingHandle": "runtime.blocking",
    "Buffer": "layout.spec",
    "CacheSpec": "layout.spec",
    "DiskStore": "store.disk",
    "Engine": "runtime.engine",
    "Evidence": "verdict",
    "Extent": "extent",
    "Group": "layout.spec",
    "Handle": "runtime.handle",
    "KVPool": "layout.pool",
    "Metrics": "runtime.metrics",
    "PoolExhausted": "reuse.blocks",
    "PrefixCache": "reuse.cache",
    "RankGroup": "runtime.group",
    "Reason": "verdict",
    "Report": "runtime.reporting",
    "Shard": "layout.shard",
    "Timeline": "runtime.timeline",
    "Verdict": "verdict",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
