"""One rank's offers and saves."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from kvferry.engine.api.blocking import BlockingEngine, BlockingHandle
from kvferry.engine.hosts.vllm.commands import (
    Decline,
    Ended,
    HandOver,
    RequestBlocks,
    Save,
    SendCommand,
    Stream,
    Withdraw,
)
from kvferry.engine.hosts.vllm.layout.extents import Extents
from kvferry.engine.hosts.vllm.passes import PassEvents
from kvferry.engine.sources.interface import Store
from kvferry.engine.verdict import Reason

log = logging.getLogger("kvferry")


@dataclass
class HandedOver:
    offer: BlockingHandle | None = None
    save: BlockingHandle | None = None


class Sends:
    def __init__(self, engine: BlockingEngine, extents: Extents, store: Store | None) -> None:
        self._engine, self._extents = engine, extents
        self.store = store
        self.passes = PassEvents(engine.pool.device)
        self.ended = Ended()
        self._streams: dict[str, BlockingHandle] = {}
        self._requests: dict[str, HandedOver] = {}
        self._saves: dict[str, BlockingHandle | None] = {}  # None if it could not start

    def run(self, command: SendCommand) -> None:
        try:
            match command:
                case Stream():
                    self._stream(command)
                case HandOver():
                    self._hand_over(command)
                case Withdraw(request):
                    self._withdraw(request)
                case Decline(offer_id):
                    self._engine.send(offer_id, self._extents.of(RequestBlocks([], (), b"", 0))).cancel()
                case Save(save_id, extent, passes):
                    self._saves[save_id] = None
                    self._saves[save_id] = self._save(save_id, extent, passes)
        except (ValueError, RuntimeError):  # raising would stop the server, and the blocks are still reported
            log.exception("can't start a transfer for %r", command[0])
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
            if sends.offer is None and (sends.save is None or sends.save.done()):
                del self._requests[request]
                handed_over.add(request)
        for save_id, handle in list(self._saves.items()):
            if handle is None or handle.done():
                del self._saves[save_id]
                self.ended.saves[save_id] += 1
        return handed_over

    def _stream(self, command: Stream) -> None:
        request, offer_id, extent, blocks, ready, passes = command
        written = self.passes.after(passes)
        if extent is not None:
            self._streams[request] = self._engine.send(offer_id, self._extents.of(extent), ready=ready, after=written)
        elif request in self._streams:
            self._streams[request].advance(ready, after=written, blocks=self._extents.split(blocks))

    def _hand_over(self, command: HandOver) -> None:
        sends = self._requests[command.request] = HandedOver(self._streams.pop(command.request, None))
        if command.offer is not None:
            (offer_id, extent), written = command.offer, self.passes.after(command.passes)
            if sends.offer is None:
                sends.offer = self._engine.send(offer_id, self._extents.of(extent), after=written)
            else:
                tokens = len(extent.tokens)
                sends.offer.advance(tokens, after=written, blocks=self._extents.tables(extent.blocks, tokens))
        elif sends.offer is not None:
            sends.offer.cancel()
        if command.save is not None:
            sends.save = self._save(*command.save, command.passes)

    def _withdraw(self, request: str) -> None:
        if (stream := self._streams.get(request)) is not None:
            stream.cancel()
            stream.result()  # vLLM has freed its blocks
        elif request in self._requests and (offer := self._requests[request].offer) is not None:
            offer.cancel()

    def _save(self, save_id: str, extent: RequestBlocks, passes: int | None) -> BlockingHandle:
        assert self.store is not None
        return self._engine.send(save_id, self._extents.of(extent), to=self.store, after=self.passes.after(passes))
