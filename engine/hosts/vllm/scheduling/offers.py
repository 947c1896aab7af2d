"""A prefill instance's side: one offer for each prompt of a call, made at its end or streamed as it is computed."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any

from kvferry.engine.hosts.vllm.commands import Command, Decline, RequestBlocks, Stream, Withdraw
from kvferry.engine.hosts.vllm.handshake import DECLINED, ID, Offered, Ticket, write_ticket
from kvferry.engine.hosts.vllm.scheduling.blocks import Blocks, Tables
from kvferry.engine.hosts.vllm.scheduling.keys import Keys, content_salt
from kvferry.engine.hosts.vllm.scheduling.requests import Origin, Recent, Tracked, new_id

COMPLETE = "FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED"

log = logging.getLogger("kvferry")


@dataclass(eq=False)
class Call:
    """One HTTP call. Only its first prompt's ticket leaves the instance, so the others' follow from that."""

    name: str
    ticket: Ticket
    owners: dict[int, str] = field(default_factory=dict)  # the request that offers each prompt
    ticketed: bool = False  # its first prompt has ended with a ticket
    closed: bool = False  # it gets no more offers, and those that it had are withdrawn


@dataclass(eq=False)
class Prompt:
    """All of its samples answer with the `params` of the first, since any of them may be the one that is heard."""

    call: Call
    index: int
    samples: set[int | None] = field(default_factory=set)
    params: dict[str, Any] = field(default_factory=DECLINED.copy)

    @property
    def ticket(self) -> Ticket:
        return self.call.ticket.of_prompt(self.index)


@dataclass(eq=False)
class Offer:
    """Of a request that has not been freed. `held` has the blocks of its windows, once its last pass is scheduled."""

    tracked: Tracked
    prompt: Prompt
    held: Tables | None = None
    streamed_salt: bytes | None = None
    streamed_tokens: int = 0
    withdrawn: bool = False


class Offers:
    """`home` is this instance's ticket, but for the id. Commands for the workers are added to `commands`."""

    def __init__(
        self, home: Ticket, engine_id: str, tp_size: int, blocks: Blocks, keys: Keys, commands: list[Command]
    ) -> None:
        self._home, self._engine_id, self._tp_size = home, engine_id, tp_size
        self._blocks, self._keys, self._commands = blocks, keys, commands
        self._calls: Recent[str, Call] = Recent()
        self._sampled: Recent[str, Prompt] = Recent()  # the prompts that have several samples
        self._call_of: Recent[str, Call] = Recent()  # by request, since one can be aborted after it has ended
        self._running: dict[str, Prompt] = {}
        self._offers: dict[str, Offer] = {}
        self._streams: dict[str, Offer] = {}  # those that have been scheduled, and can still grow

    def added(self, tracked: Tracked) -> None:
        prompt = self._running[tracked.id] = self._join(Origin.of(tracked.id), tracked.params.get("transfer_id"))
        self._call_of[tracked.id] = prompt.call
        if prompt.call.owners.setdefault(prompt.index, tracked.id) == tracked.id:
            self._offers[tracked.id] = Offer(tracked, prompt)
            if self._blocks.states:
                _stop_short(tracked, self._keys.left_tokens)

    def _join(self, origin: Origin, transfer_id: object) -> Prompt:
        prompt = self._sampled.get(origin.prompt)
        if prompt is None or origin.sample in prompt.samples:
            call = self._calls.get(origin.call)
            if call is None or origin.place in call.owners:
                # A router that calls both instances at once can only give them a name of its own.
                names = [transfer_id, origin.call] if self._home.streamed else []
                name = next((it for it in names if isinstance(it, str) and ID.fullmatch(it)), None)
                call = self._calls[origin.call] = Call(origin.call, self._home._replace(id=name or new_id()))
            prompt = Prompt(call, origin.place)
            if origin.sample is not None:
                self._sampled[origin.prompt] = prompt
        prompt.samples.add(origin.sample)
        return prompt

    def stream(self) -> None:
        """Offer what earlier steps have computed."""
        for offer in self._streams.values():
            tracked, tokens = offer.tracked, self._keys.transfer_tokens(offer.tracked)
            ready = min(tracked.request.num_computed_tokens, tokens - 1)  # only its end completes an offer
            if ready <= offer.streamed_tokens or tracked.outdated:
                continue
            extent, blocks = None, self._blocks.growing(self._blocks.tables(tracked), ready)
            if offer.streamed_salt is None:
                if not (salts := self._keys.salts(tracked)):
                    continue
                offer.streamed_salt = salts[0]
                extent = RequestBlocks(self._keys.tokens(tracked, tokens), blocks, salts[0], tokens)
            offer.streamed_tokens = ready
            self._commands.append(Stream(tracked.id, offer.prompt.ticket.id, extent, blocks, ready, tracked.passes))

    def scheduled(self, request_id: str, end: int) -> None:
        """This step computes a request's tokens up to `end`."""
        if (offer := self._offers.get(request_id)) is None or offer.withdrawn:
            return
        request, tokens = offer.tracked.request, self._keys.transfer_tokens(offer.tracked)
        if end < request.num_prompt_tokens:
            if self._home.streamed:
                self._streams[request_id] = offer
        elif self._blocks.windows and offer.held is None and request.max_tokens == 1:
            # vLLM frees what the token after the prompt can't see, and a decode instance starts before that token.
            tables = enumerate(self._blocks.for_resuming(self._blocks.tables(offer.tracked), max(0, tokens)))
            offer.held = [table if index in self._blocks.windows else [] for index, table in tables]
            self._blocks.hold(offer.held)

    def preempted(self, request_id: str) -> None:
        if (offer := self._offers.get(request_id)) is not None:
            self._release(offer)
            self._streams.pop(request_id, None)
            if offer.streamed_salt is not None and not offer.withdrawn:
                offer.withdrawn = True
                self._commands.append(Withdraw(request_id))

    def finished(self, tracked: Tracked, tables: Tables) -> tuple[tuple[str, RequestBlocks] | None, dict[str, Any]]:
        """The id and the extent to offer, if any, and the request's `kv_transfer_params`."""
        prompt, offer = self._running.pop(tracked.id), self._offers.get(tracked.id)
        self._streams.pop(tracked.id, None)
        complete = tracked.request.status.name in COMPLETE
        if not complete:  # so the whole call has failed
            self._close(prompt.call, tracked.id)
        if offer is None:
            return None, dict(DECLINED if prompt.call.closed else prompt.params)
        extent = None if prompt.call.closed or offer.withdrawn else self._complete(offer, tables)
        if extent is not None:
            prompt.call.ticketed |= not prompt.index
            return (prompt.ticket.id, extent), dict(prompt.params)
        if not prompt.index:  # so there is no ticket
            self._close(prompt.call, tracked.id)
        self._decline(offer)
        return None, DECLINED.copy()

    def _decline(self, offer: Offer) -> None:
        """Tell a decode instance that may ask for it. A stream is cancelled instead."""
        tracked, call = offer.tracked, offer.prompt.call
        salts = self._keys.salts(tracked)
        if not salts and tracked.request.status.name not in COMPLETE:
            return  # its client has gone, and an offer under another salt would look like a fault
        if offer.streamed_salt is None and (self._home.streamed or call.ticketed or not call.closed):
            tokens = self._keys.tokens(tracked, max(0, self._keys.transfer_tokens(tracked)))
            salt = self._salt(salts or (b"",))
            self._commands.append(
                Decline(offer.prompt.ticket.id, RequestBlocks(tokens, (), salt, len(tokens)), tracked.id)
            )

    def _salt(self, salts: tuple[bytes, ...]) -> bytes:
        return salts[0] if self._home.streamed else salts[-1]  # with no ticket to carry the first, only it is safe

    def _complete(self, offer: Offer, tables: Tables) -> RequestBlocks | None:
        tracked, tokens = offer.tracked, self._keys.transfer_tokens(offer.tracked)
        if not 0 < tokens <= tracked.computed_tokens or not (salts := self._keys.salts(tracked)):
            return None
        if self._blocks.states and tracked.request.num_computed_tokens != tokens:
            return None
        if offer.held is not None:
            tables = [offer.held[index] if index in self._blocks.windows else it for index, it in enumerate(tables)]
        salt, starts = self._salt(salts), self._blocks.window_starts(tracked, tables, tokens)
        if starts is None or offer.streamed_salt not in (None, salt):
            return None
        prompt, offered = offer.prompt, Offered(starts, content_salt(salts))
        prompt.params = write_ticket(prompt.ticket, offered, self._engine_id, tables, tokens, self._tp_size)
        return RequestBlocks(self._keys.tokens(tracked, tokens), tables, salt, tokens)

    def streaming(self, request_id: str) -> bool:
        """Whether the workers may be reading a request's blocks."""
        offer = self._offers.get(request_id)
        return offer is not None and offer.streamed_salt is not None

    def keep(self, request_id: str) -> bool:
        """Whether the offer that a request ended with is still wanted. If not, it is declined."""
        offer = self._offers[request_id]
        if offer.prompt.call.closed:
            self._decline(offer)
        return not offer.prompt.call.closed

    def make_room(self) -> None:
        """A call is answered when all of its requests have ended. They may be waiting for its own offers' blocks."""
        holding, unanswered = self._holding(), {prompt.call for prompt in self._running.values()}
        if holding and all(call in unanswered and not call.closed for call in holding):
            log.warning("the cache has no room for all prompts of request %r, so none is offered", holding[0].name)
            self._close(holding[0])

    def pause(self) -> None:
        """A pause waits for every offer to end, and keeps the rest of its call from running."""
        unanswered = {prompt.call for prompt in self._running.values()}
        for call in self._holding():
            if call in unanswered:
                self._close(call)

    def _holding(self) -> list[Call]:
        return [offer.prompt.call for name, offer in self._offers.items() if name not in self._running]

    def abandoned(self, request_id: str) -> None:
        """Nobody wants a request's offer any more, and so nobody wants the others of its call."""
        offer = self._offers.get(request_id)
        if (call := self._call_of.get(request_id)) is not None and not (offer and offer.withdrawn):
            self._close(call)

    def freed(self, request_id: str) -> None:
        if (offer := self._offers.pop(request_id, None)) is not None:
            self._release(offer)

    def _close(self, call: Call, ending: str | None = None) -> None:
        """Withdraw the offers of a call's requests that have ended, other than the one that is `ending` now."""
        if not call.closed:
            call.closed = True
            offered = (name for name in call.owners.values() if name in self._offers and name != ending)
            self._commands += [Withdraw(name) for name in offered if name not in self._running]

    def _release(self, offer: Offer) -> None:
        if offer.held is not None:
            self._blocks.release(offer.held)
            offer.held = None


def _stop_short(tracked: Tracked, tokens: int) -> None:
    """Recurrent state can't be rewound, so the prompt must end where the decode instance starts.

    That changes the one token that this instance samples, which no router uses. Any other request is left alone.
    """
    request = tracked.request
    sampling, end = request.sampling_params, request.num_prompt_tokens - tokens
    if end <= 0 or sampling is None or request.max_tokens != 1 or request.prompt_embeds is not None:
        return
    if sampling.skip_reading_prefix_cache or getattr(request, "skip_reading_external_kv", False):
        return  # it scores its prompt
    if any(feature.mm_position.offset + feature.mm_position.length > end for feature in request.mm_features):
        return
    tracked.cut_tokens = list(request.all_token_ids[end:])
    del request.prompt_token_ids[end:], request._all_token_ids[end:]  # noqa: SLF001
    request.num_prompt_tokens = end
    request.block_hashes.clear()
    request.update_block_hashes()
