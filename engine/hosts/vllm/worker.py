"""The worker half: one rank's engine. It runs the scheduler's commands and reports each request exactly once."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kvferry.engine.extent import HOLE, Extent
from kvferry.engine.hosts.vllm.commands import NULL_BLOCK, Claim, Command, Drop, HandOver, Load, Span
from kvferry.engine.hosts.vllm.metrics import Meter
from kvferry.engine.hosts.vllm.settings import Settings
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.runtime.blocking import BlockingEngine, BlockingHandle
from kvferry.engine.runtime.group import RankGroup
from kvferry.transport.address import Tcp, parse

log = logging.getLogger("kvferry")


class Place(NamedTuple):
    """A rank among the TP and PP ranks of one data-parallel replica. `gather` returns a value from each, in order."""

    rank: int
    size: int
    replica: int
    gather: Callable[[Any], list[Any]]


@dataclass
class Progress:
    """The requests that ended since the last poll. A failed load is in `loaded`, and in one of the last two."""

    handed_over: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    bad_blocks: set[int] = field(default_factory=set)


class WorkerHalf:
    """All ranks of a replica make theirs together. `block_tokens` has the scheduler's block size for each group."""

    def __init__(self, settings: Settings, pool: KVPool, place: Place, block_tokens: Sequence[int]) -> None:
        self._block_tokens = block_tokens
        self._store = settings.open_store(pool.spec)
        self.engine = _join(settings, pool, place)
        self.meter = Meter(self.engine, leads=place.rank == 0)
        self._claims: dict[str, BlockingHandle] = {}
        self._loads: dict[str, tuple[BlockingHandle | None, Span]] = {}
        self._sends: dict[str, list[BlockingHandle]] = {}

    def run(self, commands: Iterable[Command]) -> None:
        for command in commands:
            try:
                match command:
                    case Claim(request, transfer_id, source):
                        self._claims[request] = self.engine.receive(transfer_id, None, source=source)
                    case Load():
                        self._load(command)
                    case Drop(request):
                        self._drop(request)
                    case HandOver():
                        self._hand_over(command)
            except (ValueError, RuntimeError):  # raising would stop the server, and this request is still reported
                log.exception("can't start a transfer for request %r", command.request)
                self._drop(command.request)

    def poll(self) -> Progress:
        """Called on every step, so it makes no call to the engine's thread."""
        progress = Progress()
        for request, handles in list(self._sends.items()):
            if all(handle.done() for handle in handles):
                del self._sends[request]
                progress.handed_over.add(request)
        for request, (handle, span) in list(self._loads.items()):
            if handle is None or handle.done():
                del self._loads[request]
                progress.loaded.add(request)
                if handle is None or not handle.result().verified:
                    self._refuse(request, span, handle, progress)
        return progress

    def _load(self, load: Load) -> None:
        self._loads[load.request] = None, load.span
        if load.store_id is not None:
            assert self._store is not None
            handle = self.engine.receive(load.store_id, self._extent(load.span), source=self._store)
            self._loads[load.request] = handle, load.span
        elif load.request in self._claims:
            self._claims[load.request].start(self._extent(load.span))
            self._loads[load.request] = self._claims.pop(load.request), load.span

    def _drop(self, request: str) -> None:
        for handle in self._claims.pop(request, None), self._loads.get(request, [None])[0]:
            if handle is not None:
                handle.cancel()

    def _hand_over(self, command: HandOver) -> None:
        handles = self._sends[command.request] = []
        for send, store in (command.offer, None), (command.save, self._store):
            if send is not None:
                handles.append(self.engine.send(send[0], self._extent(send[1]), to=store))

    def _refuse(self, request: str, span: Span, handle: BlockingHandle | None, progress: Progress) -> None:
        """Block ids let vLLM keep the verified prefix, but it takes them only for a model with one cache group."""
        kept_tokens = span.valid_tokens  # vLLM's own hit, whose blocks other requests share
        if len(span.blocks) > 1 or "window" in self.engine.pool.spec.kinds:
            progress.failed.add(request)
        else:
            kept_tokens = max(kept_tokens, 0 if handle is None else handle.result().verified_tokens)
            progress.bad_blocks.update(span.blocks[0][kept_tokens // self._block_tokens[0] :])
        if handle is not None:
            tables = zip(span.blocks, self._block_tokens, strict=True)
            self._wipe(self._tables([table[kept_tokens // size :] for table, size in tables]))

    def _wipe(self, tables: dict[str, list[int]]) -> None:
        """vLLM reuses blocks as they are. Attention weights their unwritten slots by 0, which can't hide a NaN."""
        pool = self.engine.pool
        for group, table in tables.items():
            blocks = torch.tensor([block for block in table if block != HOLE], dtype=torch.int64, device=pool.device)
            for buffer in pool.spec.buffers:
                if buffer.group == group and buffer.name in pool.views:
                    pool.views[buffer.name].view(torch.uint8).index_fill_(0, blocks, 0)

    def _extent(self, span: Span) -> Extent:
        return Extent(span.tokens, self._tables(span.blocks), salt=span.salt, valid_tokens=span.valid_tokens)

    def _tables(self, blocks: Sequence[list[int]]) -> dict[str, list[int]]:
        """A back end may split each of the scheduler's blocks into several of its own."""
        pool, tables = self.engine.pool, {}
        for group in pool.held_groups:
            index = int(group.name)
            parts = self._block_tokens[index] // (pool.block_rows[group.name] * group.row_tokens)
            tables[group.name] = [
                HOLE if block == NULL_BLOCK else block * parts + part
                for block in blocks[index]
                for part in range(parts)
            ]
        return tables


def _join(settings: Settings, pool: KVPool, place: Place) -> BlockingEngine:
    """Rank 0 listens first, so that it can take any free port and tell the others."""
    port, data_port = settings.ports(place.replica * place.size + place.rank)
    options = settings.engine.copy()
    options["data_port"] = data_port
    if place.rank == 0:
        options["group"] = RankGroup(0, place.size, str(Tcp(settings.host, port)))
        engine = BlockingEngine(pool, **options)
        place.gather(engine.address)
        return engine
    leader = parse(place.gather(None)[0])
    assert isinstance(leader, Tcp)
    options["group"] = RankGroup(place.rank, place.size, str(leader))
    options["listen"] = str(Tcp(leader.local_host(), port))
    return BlockingEngine(pool, **options)
