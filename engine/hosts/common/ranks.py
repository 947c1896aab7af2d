"""Joins the engines of a server's ranks into a group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from kvferry.engine.api.blocking import BlockingEngine
from kvferry.engine.api.group import RankGroup
from kvferry.engine.hosts.common.settings import EngineSettings
from kvferry.engine.layout.pool import KVPool
from kvferry.transport.address import Tcp, parse


class WorkerRank(NamedTuple):
    """A rank among the TP and PP ranks of one data-parallel replica. `gather` returns a value from each, in order."""

    number: int
    size: int
    replica: int
    gather: Callable[[Any], list[Any]]


def join(settings: EngineSettings, pool: KVPool, rank: WorkerRank) -> BlockingEngine:
    """Rank 0 listens first, so that it can take any free port and tell the others."""
    port, data_port = settings.ports(rank.replica * rank.size + rank.number)
    options = settings.engine.copy()
    options["data_port"] = data_port
    if rank.number == 0:
        options["group"] = RankGroup(0, rank.size, str(Tcp(settings.host, port)))
        engine = BlockingEngine(pool, **options)
        rank.gather(engine.address)
        return engine
    leader = parse(rank.gather(None)[0])
    assert isinstance(leader, Tcp)
    options["group"] = RankGroup(rank.number, rank.size, str(leader))
    options["listen"] = str(Tcp(leader.local_host(), port))
    return BlockingEngine(pool, **options)
