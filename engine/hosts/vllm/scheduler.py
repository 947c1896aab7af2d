"""The scheduler half: decides what each request loads, offers and saves. It touches no page and no socket."""

from __future__ import annotations

import logging
import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from kvferry.engine.hosts.vllm.commands import NULL_BLOCK, Claim, Command, Drop, HandOver, Load, Span
from kvferry.engine.hosts.vllm.handshake import Ticket, read_ticket, write_ticket
from kvferry.engine.hosts.vllm.identity import salt_of
from kvferry.engine.hosts.vllm.settings import Settings
from kvferry.engine.layout.spec import CacheSpec
from kvferry.transport.address import Tcp, parse

log = logging.getLogger("kvferry")

_COMPLETE = "FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED"
_SOUND = (*_COMPLETE, "FINISHED_ABORTED")  # a stop string, too, ends a request as an abort


class Stage(Enum):
    CLAIMED = auto()  # its KV waits on another instance
    LOADING = auto()  # vLLM counts tokens as computed that may not have arrived
    LOCAL = auto()


@dataclass
class Tracked:
    stage: Stage = Stage.LOCAL
    ticket: Ticket | None = None
    cached_tokens: int = 0  # vLLM's own hit, when it last asked
    stored_tokens: int | None = None  # None until the store is asked, and 0 once it has had its one try
    from_store: bool = False


class SchedulerHalf:
    """Takes vLLM's `Request` objects. `block_tokens` has the block size of each cache group."""

    def __init__(
        self, settings: Settings, spec: CacheSpec, address: str, engine_id: str, block_tokens: Sequence[int]
    ) -> None:
        peer = parse(address)
        assert isinstance(peer, Tcp)
        self._settings = settings
        self._spec = spec
        self._peer = peer
        self._engine_id = engine_id
        self._block_tokens = block_tokens
        self._store = settings.open_store(spec)
        self._requests: dict[str, Tracked] = {}
        self._claimants: dict[Ticket, Tracked] = {}
        self.commands: list[Command] = []

    def take_commands(self) -> list[Command]:
        commands, self.commands = self.commands, []
        return commands

    def added(self, request: Any) -> None:
        tracked = self._requests[request.request_id] = Tracked()
        if not (self._settings.consumes and _params(request).get("do_remote_prefill")):
            return
        try:
            ticket = tracked.ticket = read_ticket(_params(request), beyond_loopback=self._settings.beyond_loopback)
        except ValueError as error:
            log.warning("request %r has bad kv_transfer_params: %s", request.request_id, error)
            tracked.stage = Stage.CLAIMED  # with no claim its load fails, and vLLM's failure policy decides
            return
        if self._claimants.setdefault(ticket, tracked) is tracked:
            tracked.stage = Stage.CLAIMED
            self.commands.append(Claim(request.request_id, ticket.id, str(ticket.peer)))

    def match(self, request: Any, cached_tokens: int) -> int | None:
        """How many tokens could be loaded beyond vLLM's own hit, or None to be asked again later."""
        tracked = self._requests[request.request_id]
        tracked.cached_tokens = cached_tokens
        if tracked.stage is Stage.LOADING:  # vLLM asks again only after a load that gave nothing
            self._settle(tracked)
        if tracked.stage is Stage.CLAIMED:
            return max(0, self._transfer_tokens(request) - cached_tokens)
        if tracked.ticket in self._claimants:  # with n > 1 one sample loads, and the others hit what it has cached
            return None
        if tracked.stored_tokens is None:
            tracked.stored_tokens = self._stored(request.all_token_ids[: request.num_tokens - 1], request)
        return max(0, tracked.stored_tokens - cached_tokens)

    def allocated(self, request: Any, blocks: Sequence[list[int]], load_tokens: int) -> None:
        """vLLM has found blocks, and loads what `match` offered or nothing. It calls again when the request runs."""
        tracked = self._requests[request.request_id]
        if not load_tokens:
            if tracked.stage is Stage.CLAIMED:
                self.commands.append(Drop(request.request_id))
            self._settle(tracked)
            if tracked.stored_tokens:
                tracked.stored_tokens = None  # not tried, and a preempted request may want it
            return
        tokens = request.all_token_ids[: tracked.cached_tokens + load_tokens]
        span = Span(tokens, blocks, salt_of(request), tracked.cached_tokens)
        tracked.from_store = tracked.stage is Stage.LOCAL
        if tracked.from_store:
            tracked.stored_tokens = 0
        tracked.stage = Stage.LOADING
        self.commands.append(Load(request.request_id, span, _new_id() if tracked.from_store else None))

    def loads_from_store(self, request: Any) -> bool:
        return self._requests[request.request_id].from_store

    def finished(self, request: Any, blocks: Sequence[list[int]]) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the blocks until the workers report the request, and its `kv_transfer_params`."""
        tracked = self._requests.pop(request.request_id)
        if tracked.stage is not Stage.LOCAL:  # vLLM itself keeps the blocks of a load until it is reported
            self._settle(tracked)
            self.commands.append(Drop(request.request_id))
            return False, None
        computed = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens)
        offer = self._offer(request, blocks, computed)
        save = self._save(request, blocks, computed)
        if offer or save:
            self.commands.append(HandOver(request.request_id, offer, save))
        if offer is not None:
            return True, write_ticket(Ticket(offer[0], self._peer), self._engine_id, blocks, len(offer[1].tokens))
        declined = {"do_remote_prefill": False, "do_remote_decode": False}
        return save is not None, declined if _params(request).get("do_remote_decode") else None

    def leave_store(self) -> None:
        """vLLM resets its caches when the weights may have changed, and the store's fingerprint names the old ones."""
        if self._store is not None:
            log.warning("vLLM has reset its caches, so the disk store is not used again until a restart")
        self._store = None
        for tracked in self._requests.values():
            tracked.stored_tokens = 0

    def _settle(self, tracked: Tracked) -> None:
        tracked.stage = Stage.LOCAL
        if tracked.ticket is not None and self._claimants.get(tracked.ticket) is tracked:
            del self._claimants[tracked.ticket]

    def _transfer_tokens(self, request: Any) -> int:
        """A decode instance computes the last token again, so a window must end just before it."""
        return int(request.num_prompt_tokens) - ("window" in self._spec.kinds)

    def _offer(self, request: Any, blocks: Sequence[list[int]], computed: int) -> tuple[str, Span] | None:
        asked = self._settings.produces and _params(request).get("do_remote_decode")
        tokens = self._transfer_tokens(request)
        if not asked or request.status.name not in _COMPLETE or not 0 < tokens <= computed:
            return None
        for group in self._spec.groups:
            first = group.rows(tokens).start // self._block_tokens[int(group.name)]
            if blocks[int(group.name)][first] == NULL_BLOCK:  # vLLM has freed the start of the window
                return None
        return _new_id(), Span(request.all_token_ids[:tokens], blocks, salt_of(request), tokens)

    def _save(self, request: Any, blocks: Sequence[list[int]], computed: int) -> tuple[str, Span] | None:
        if self._store is None or request.status.name not in _SOUND:
            return None
        tokens = request.all_token_ids[: self._whole_blocks(max(0, computed))]
        if self._stored(tokens, request) == len(tokens):
            return None
        return _new_id(), Span(tokens, blocks, salt_of(request), len(tokens))

    def _stored(self, tokens: list[int], request: Any) -> int:
        return 0 if self._store is None else self._whole_blocks(self._store.match(tokens, salt=salt_of(request)))

    def _whole_blocks(self, tokens: int) -> int:
        return tokens - tokens % math.lcm(*self._block_tokens)


def _params(request: Any) -> dict[str, Any]:
    return request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}


def _new_id() -> str:
    """Not the request's id, which a client can choose, repeat or guess."""
    return uuid.uuid4().hex
