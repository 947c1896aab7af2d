"""The worker half: one rank's engine. It runs the scheduler's commands and reports each request exactly once."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from kvferry.engine.api.blocking import BlockingHandle
from kvferry.engine.hosts.common.blocks import wipe
from kvferry.engine.hosts.common.metrics import Meter
from kvferry.engine.hosts.common.ranks import WorkerRank, join
from kvferry.engine.hosts.vllm.commands import (
    ChangeWeights,
    Command,
    Drop,
    Ended,
    Load,
    QueueReceive,
    RequestBlocks,
    SendCommand,
    StepCommands,
    Unshare,
)
from kvferry.engine.hosts.vllm.holdings import Holdings
from kvferry.engine.hosts.vllm.layout.extents import Extents
from kvferry.engine.hosts.vllm.sends import Sends
from kvferry.engine.hosts.vllm.settings import Settings
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.verdict import damaged_ends

log = logging.getLogger("kvferry")


@dataclass
class Progress:
    """The requests that ended since the last poll. A failed load is in `loaded`, and in one of the last two."""

    handed_over: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    bad_blocks: set[int] = field(default_factory=set)


@dataclass
class PendingLoad:
    extent: RequestBlocks
    whole: bool
    handle: BlockingHandle | None = None  # None if it could not start
    outdated: bool = False  # the weights have changed since it began


class WorkerHalf:
    """All ranks of a replica make theirs together. `block_tokens` has the scheduler's block size for each group."""

    def __init__(self, settings: Settings, pool: KVPool, rank: WorkerRank, block_tokens: Sequence[int]) -> None:
        self._block_tokens = block_tokens
        self._holdings, options = Holdings(settings.tiers, pool), settings.engine.engine.copy()
        options["share"], options["directory"] = self._holdings.shared, settings.tiers.directory
        options["source_timeout_s"] = settings.tiers.source_timeout_s
        self.engine = join(replace(settings.engine, engine=options), pool, rank)
        self.meter = Meter(self.engine, leads=rank.number == 0)
        self._extents = Extents(pool, block_tokens)
        self._sends = Sends(self.engine, self._extents, self._holdings)
        self._claims: dict[str, BlockingHandle] = {}
        self._loads: dict[str, PendingLoad] = {}

    def before_forward(self, step: StepCommands) -> None:
        """Queueing a pass can take as long as running it, so the sends start first."""
        self._sends.passes.queued(step.passes)
        early, step.early = step.early, []
        self.run(early)

    def after_forward(self, step: StepCommands) -> None:
        """Loads start only now, behind the zeroing of their blocks."""
        self.before_forward(step)  # which does nothing the second time
        self.run(step.late)

    def run(self, commands: Iterable[Command]) -> None:
        for command in commands:
            if not isinstance(command, Unshare):
                self.meter.changed()
            if isinstance(command, ChangeWeights):
                self._change_weights(command.name)
            elif isinstance(command, SendCommand):
                self._sends.run(command)
            else:
                self._receive(command)

    def poll(self) -> Progress:
        """Called on every step, so it makes no call to the engine's thread."""
        progress = Progress(self._sends.poll())
        for request, load in list(self._loads.items()):
            if load.handle is None or load.handle.done():
                del self._loads[request]
                progress.loaded.add(request)
                if load.handle is None or load.outdated or not load.handle.result().verified:
                    self._refuse(request, load, progress)
        return progress

    def take_ended(self) -> Ended:
        """What else the polls have found."""
        ended, self._sends.ended = self._sends.ended, Ended()
        return ended

    def _change_weights(self, name: str) -> None:
        self.engine.change_weights(name)
        self._claims.clear()
        for load in self._loads.values():
            load.outdated = True  # it may have been verified already
        self._holdings.weights_changed(self.engine.pool.spec)

    def _receive(self, command: QueueReceive | Load | Drop) -> None:
        try:
            match command:
                case QueueReceive(request, transfer_id, source, incarnation):
                    self._claims[request] = self.engine.receive(
                        transfer_id, None, source=source, incarnation=incarnation, label=request
                    )
                case Load():
                    self._load(command)
                case Drop(request, needless) if needless is not None and request in self._claims:
                    self._claims[request].start(self._extents.of(needless))  # it lacks nothing, so no block is touched
                    del self._claims[request]
                case Drop(request):
                    self._drop(request)
        except (ValueError, RuntimeError):  # raising would stop the server, and this request is still reported
            log.exception("can't start a transfer for request %r", command.request)
            self._drop(command.request)

    def _load(self, load: Load) -> None:
        pending = self._loads[load.request] = PendingLoad(load.extent, load.whole)
        if load.sources:
            pending.handle = self._holdings.load(self.engine, load, self._extents.of(load.extent))
        elif load.request in self._claims:
            self._claims[load.request].start(self._extents.of(load.extent))
            pending.handle = self._claims.pop(load.request)

    def _drop(self, request: str) -> None:
        load = self._loads.get(request)
        for handle in self._claims.pop(request, None), load.handle if load else None:
            if handle is not None:
                handle.cancel()

    def _refuse(self, request: str, load: PendingLoad, progress: Progress) -> None:
        """Block ids let vLLM keep the verified prefix, but it takes them only for a model with one cache group."""
        extent, handle = load.extent, load.handle
        kept_tokens = extent.valid_tokens  # vLLM's own hit, whose blocks other requests share
        # If that hit is damaged, the request must give it up, and the scheduler must hear so in the same report.
        damaged = handle is not None and bool(damaged_ends(handle.result().evidence))
        self._sends.ended.damaged |= damaged
        if damaged or len(extent.blocks) > 1 or not self.engine.pool.spec.resume.grows:
            progress.failed.add(request)
        else:
            if handle is not None and not (load.outdated or load.whole):
                kept_tokens = max(kept_tokens, handle.result().verified_tokens)
            progress.bad_blocks.update(extent.blocks[0][kept_tokens // self._block_tokens[0] :])
        if handle is None:
            self.meter.changed(refused_tokens=len(extent.tokens) - kept_tokens)
        else:
            tables = zip(extent.blocks, self._block_tokens, strict=True)
            refused = self._extents.split([table[kept_tokens // size :] for table, size in tables])
            if self._holdings.shared is not None:  # the engine shares what it has verified
                self._holdings.shared.remove(refused)
            wipe(self.engine.pool, refused)
