"""A decode instance's side: whether each request loads from its ticket or from the store, and how much."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from enum import Enum, auto

from kvferry.engine.hosts.vllm.commands import Command, Drop, Load, QueueReceive, RequestBlocks
from kvferry.engine.hosts.vllm.handshake import Ticket, read_offered, read_ticket
from kvferry.engine.hosts.vllm.scheduling.blocks import Blocks, Tables
from kvferry.engine.hosts.vllm.scheduling.keys import Keys, content_salt
from kvferry.engine.hosts.vllm.scheduling.requests import Origin, Recent, Tracked, new_id
from kvferry.engine.hosts.vllm.settings import Settings
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.sources.lookups import Lookup, StoreLookups

log = logging.getLogger("kvferry")


class Stage(Enum):
    CLAIMED = auto()  # its KV waits on another instance
    LOADING = auto()  # vLLM counts tokens as computed that may not have arrived
    LOCAL = auto()


@dataclass(eq=False)
class Loader:
    tracked: Tracked
    stage: Stage = Stage.LOCAL
    ticket: Ticket | None = None
    cached_tokens: int = 0  # vLLM's own hit, when it last asked
    lookup: Lookup | None = None  # until its answer is taken
    stored_tokens: int | None = None  # None until the store has answered, and 0 once it has had its one try
    from_store: bool = False
    salt: bytes | None = None  # of what the last match found


class Loads:
    """Commands for the workers are added to `commands`."""

    def __init__(
        self,
        settings: Settings,
        spec: CacheSpec,
        store: StoreLookups | None,
        blocks: Blocks,
        keys: Keys,
        commands: list[Command],
    ) -> None:
        self._settings, self._spec, self._store = settings, spec, store
        self._blocks, self._keys, self._commands = blocks, keys, commands
        self._loaders: dict[str, Loader] = {}
        self._claimants: dict[Ticket, Loader] = {}
        self._used: Recent[Ticket, None] = Recent()  # a sample can come after the first has ended, as can a rejection
        self._failed: dict[str, bool] = {}  # queued after a failed load: whether each was offered another

    @property
    def claiming(self) -> bool:
        return bool(self._claimants)

    def added(self, tracked: Tracked) -> None:
        loader = self._loaders[tracked.id] = Loader(tracked)
        if not (self._settings.consumes and tracked.params.get("do_remote_prefill")):
            return
        try:
            ticket = read_ticket(tracked.params, beyond_loopback=self._settings.beyond_loopback)
        except ValueError as error:
            log.warning("request %r has bad kv_transfer_params: %s", tracked.id, error)
            loader.stage = Stage.CLAIMED  # with no claim its load fails, and vLLM's failure policy decides
            return
        ticket = loader.ticket = ticket.of_prompt(Origin.of(tracked.id).place)
        if ticket not in self._used and self._claimants.setdefault(ticket, loader) is loader:
            loader.stage = Stage.CLAIMED
            self._commands.append(QueueReceive(tracked.id, ticket.id, str(ticket.peer), ticket.incarnation))

    def match(self, request_id: str, cached_tokens: int) -> int | None:
        """How many tokens could be loaded beyond vLLM's own hit, or None to be asked again later."""
        loader = self._loaders[request_id]
        loader.cached_tokens = cached_tokens
        if loader.stage is Stage.LOADING:  # vLLM asks again only after a load that gave nothing
            self._settle(loader)
            if loader.tracked.request.num_tokens == 1 and any(self._blocks.tables(loader.tracked)):
                return 0  # it gave the one token, which vLLM computes again; in the queue, its block would fail a pause
            self._failed[request_id] = False
            return None  # which puts it behind the requests that hold blocks, or it could wait for theirs for ever
        if loader.stage is Stage.LOCAL and loader.ticket in self._claimants and request_id not in self._failed:
            return None  # with n > 1 one sample loads, and the others hit what it has cached
        tokens = self._match_offer(loader) if loader.stage is Stage.CLAIMED else self._match_store(loader)
        if not (tokens and self._failed):
            return tokens
        # vLLM still reserves room for a request whose load failed. A load that waited for that room, at the head of
        # the queue, would never get it. So other loads stand aside, and the request's own has one try.
        if request_id not in self._failed:
            return None
        tried, self._failed[request_id] = self._failed[request_id], True
        return 0 if tried else tokens

    def allocated(self, request_id: str, tables: Tables, load_tokens: int) -> None:
        """vLLM has found blocks, and loads what `match` offered or nothing. It calls again when the request runs."""
        loader = self._loaders[request_id]
        tracked, claimed = loader.tracked, loader.stage is Stage.CLAIMED
        self._end_lookup(loader)
        self._failed.pop(request_id, None)
        if not load_tokens:
            if claimed:
                self._commands.append(Drop(request_id, self._needless(loader)))
            self._settle(loader)
            if loader.stored_tokens:
                loader.stored_tokens = None  # not tried, and a preempted request may want it
            return
        assert loader.salt is not None
        tokens, streamed = (
            loader.cached_tokens + load_tokens,
            bool(claimed and loader.ticket and loader.ticket.streamed),
        )
        described = claimed and not streamed and not Origin.of(request_id).place  # by a ticket of this very prompt
        held = read_offered(tracked.params).window_starts if described else None
        whole_blocks = self._blocks.plan_windows(tracked, tokens, loader.cached_tokens, held)
        extent = RequestBlocks(
            self._keys.tokens(tracked, tokens), tables, loader.salt, loader.cached_tokens, whole_blocks
        )
        loader.stage, loader.from_store = Stage.LOADING, not claimed
        if loader.from_store:
            loader.stored_tokens = 0
        # A stream's request can be preempted, and vLLM may wipe its blocks before the stream is cancelled.
        self._commands.append(Load(request_id, extent, None if claimed else new_id(), whole=streamed))

    def from_store(self, request_id: str) -> bool:
        return self._loaders[request_id].from_store

    def finished(self, request_id: str) -> bool:
        """Whether the request still waited for a load. vLLM itself keeps the blocks of one until it is reported."""
        loader = self._loaders.pop(request_id)
        self._end_lookup(loader)
        self._failed.pop(request_id, None)
        if loader.stage is Stage.LOCAL:
            return False
        if loader.stage is Stage.LOADING and self._blocks.states:
            loader.tracked.request.num_computed_tokens = 0  # or vLLM could cache its state as it frees the block
        self._settle(loader)
        self._commands.append(Drop(request_id))
        return True

    def release_claims(self) -> None:
        for loader in [it for it in self._claimants.values() if it.stage is Stage.CLAIMED]:
            self._settle(loader)
            self._commands.append(Drop(loader.tracked.id))

    def weights_changed(self, spec: CacheSpec) -> None:
        self._spec = spec
        for loader in self._loaders.values():
            loader.stored_tokens = None
            self._end_lookup(loader)
            if loader.stage is Stage.CLAIMED:
                self._settle(loader)

    def _match_offer(self, loader: Loader) -> int:
        tracked, salts = loader.tracked, self._keys.salts(loader.tracked)
        mine, theirs = content_salt(salts), read_offered(tracked.params).content_salt
        if not salts or (mine and theirs and mine != theirs):
            loader.salt = None
            return 0
        loader.salt = salts[0] if loader.ticket and loader.ticket.streamed else salts[-1]
        return max(0, self._keys.transfer_tokens(tracked) - loader.cached_tokens)

    def _needless(self, loader: Loader) -> RequestBlocks | None:
        if loader.salt is None or (tokens := self._keys.transfer_tokens(loader.tracked)) <= 0:
            return None
        return RequestBlocks(self._keys.tokens(loader.tracked, tokens), (), loader.salt, tokens)

    def _match_store(self, loader: Loader) -> int | None:
        tracked = loader.tracked
        if self._store is None or not (salts := self._keys.salts(tracked)):
            return 0
        if loader.stored_tokens is None:
            if loader.lookup is None:
                limit = self._blocks.floor(tracked.request.num_tokens - self._keys.tail_tokens)
                if limit <= loader.cached_tokens:  # the store could add nothing
                    return 0
                tokens = self._keys.tokens(tracked, limit)
                loader.lookup = self._store.start(self._spec, tokens, salts, self._blocks.step_tokens)
            if (found := self._store.poll(loader.lookup)) is None:
                return None
            hits = zip(found, loader.lookup.salts, strict=True)
            (loader.stored_tokens, loader.salt), loader.lookup = max(hits), None
        return max(0, loader.stored_tokens - loader.cached_tokens)

    def _end_lookup(self, loader: Loader) -> None:
        if self._store is not None and loader.lookup is not None:
            self._store.cancel(loader.lookup)
        loader.lookup = None

    def _settle(self, loader: Loader) -> None:
        loader.stage = Stage.LOCAL
        if loader.ticket is not None and self._claimants.get(loader.ticket) is loader:
            del self._claimants[loader.ticket]
            self._used[loader.ticket] = None
