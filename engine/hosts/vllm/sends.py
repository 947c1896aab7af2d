"""One rank's offers and saves."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field

from kvferry.engine.api.blocking import BlockingEngine, BlockingHandle
from kvferry.engine.hosts.vllm.commands import (
    Decline,
    Ended,
    HandOver,
    Save,
    SendCommand,
    Stream,
    Unshare,
    Withdraw,
)
from kvferry.engine.hosts.vllm.holdings import Holdings, Pending
from kvferry.engine.hosts.vllm.layout.extents import Extents
from kvferry.engine.hosts.vllm.passes import PassEvents
from kvferry.engine.hosts.vllm.tiers import Tier
from kvferry.engine.verdict import Reason

log = logging.getLogger("kvferry")


@dataclass
class Saving:
    """It lacks the tiers to which it could not start."""

    id: str
    tiers: dict[Tier, Pending] = field(default_factory=dict)


@dataclass
class HandedOver:
    offer: BlockingHandle | None = None
    save: Saving | None = None


class Sends:
    def __init__(self, engine: BlockingEngine, extents: Extents, holdings: Holdings) -> None:
        self._engine, self._extents, self._holdings = engine, extents, holdings
        self.passes = PassEvents(engine.pool.device)
        self.ended = Ended()
        self._streams: dict[str, BlockingHandle] = {}
        self._requests: dict[str, HandedOver] = {}
        self._saves: dict[str, Saving] = {}

    def run(self, command: SendCommand) -> None:
        try:
            match command:
                case Stream():
                    self._stream(command)
                case HandOver():
                    self._hand_over(command)
                case Withdraw(request):
                    self._withdraw(request)
                case Decline(offer_id, extent, request):
                    self._engine.send(offer_id, self._extents.of(extent), ready=0, label=request).cancel()
                case Save():
                    self._save(command, self._saves.setdefault(command.id, Saving(command.id)))
                case Unshare(blocks):
                    assert self._holdings.shared is not None
                    self._holdings.shared.remove(self._extents.in_every_group(blocks))
        except (ValueError, RuntimeError):  # raising would stop the server, and the blocks are still reported
            log.exception("can't start a transfer for request %r", getattr(command, "request", None))
            if isinstance(command, Stream | HandOver):
                self._withdraw(command.request)

    def poll(self) -> set[str]:
        """The requests whose blocks are no longer needed. The rest of what has ended is added to `ended`."""
        handed_over = set()
        for request, sends in list(self._requests.items()):
            if sends.offer is not None and sends.offer.done():
                if sends.offer.result().reason is Reason.CANCELLED:
                    self.ended.cancelled.add(request)
                sends.offer = None
            if (sends.save is None or self._saved(sends.save)) and sends.offer is None:
                del self._requests[request]
                handed_over.add(request)
        for saving in list(self._saves.values()):
            if self._saved(saving):
                del self._saves[saving.id]
                self.ended.saves[saving.id] += 1
        self.ended.entries.update(self._holdings.take_changes())
        self.ended.damaged |= bool(self._holdings.shared and self._holdings.shared.take_damaged())
        return handed_over

    def _saved(self, saving: Saving) -> bool:
        for tier in [tier for tier, pending in saving.tiers.items() if pending.done()]:
            if isinstance(handle := saving.tiers.pop(tier), BlockingHandle) and handle.result().verified:
                self.ended.stored.add((saving.id, tier))
        return not saving.tiers

    def _stream(self, command: Stream) -> None:
        request, offer_id, extent, blocks, ready, passes = command
        written = self.passes.after(passes)
        if extent is not None:
            self._streams[request] = self._engine.send(
                offer_id, self._extents.of(extent), ready=ready, after=written, label=request
            )
        elif request in self._streams:
            self._streams[request].advance(ready, after=written, blocks=self._extents.split(blocks))

    def _hand_over(self, command: HandOver) -> None:
        sends = self._requests[command.request] = HandedOver(self._streams.pop(command.request, None))
        if command.offer is not None:
            (offer_id, extent), written = command.offer, self.passes.after(command.passes)
            if sends.offer is None:
                sends.offer = self._engine.send(
                    offer_id, self._extents.of(extent), after=written, label=command.request
                )
            else:
                tokens = len(extent.tokens)
                sends.offer.advance(tokens, after=written, blocks=self._extents.tables(extent.blocks, tokens))
        elif sends.offer is not None:
            sends.offer.cancel()
        if command.save is not None:
            sends.save = Saving(command.save.id)
            self._save(command.save, sends.save)

    def _withdraw(self, request: str) -> None:
        if (stream := self._streams.get(request)) is not None:
            stream.cancel()
            stream.result()  # vLLM has freed its blocks
        elif request in self._requests and (offer := self._requests[request].offer) is not None:
            offer.cancel()

    def _save(self, save: Save, saving: Saving) -> None:
        extent, written = self._extents.of(save.extent), self.passes.after(save.passes)
        for tier in save.tiers:
            if tier is Tier.PEERS:
                assert self._holdings.shared is not None
                saving.tiers[tier] = self._holdings.shared.add(extent)
            else:
                store = self._holdings.stores[tier]
                saving.tiers[tier] = self._engine.send(
                    f"{save.id}-{tier}", extent, to=store, after=written, label=save.request
                )
