"""The scheduler half: decides what each request loads, offers and saves. It touches no page, socket or store."""

from __future__ import annotations

import logging
import math
import time
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from kvferry.engine.hosts.vllm.commands import (
    NULL_BLOCK,
    ChangeWeights,
    Command,
    Drop,
    HandOver,
    Load,
    QueueReceive,
    RequestBlocks,
    StepCommands,
)
from kvferry.engine.hosts.vllm.handshake import Offered, Ticket, read_offered, read_ticket, write_ticket
from kvferry.engine.hosts.vllm.names.salts import Inputs, Salts, set_cache_salt
from kvferry.engine.hosts.vllm.names.watch import WeightWatch
from kvferry.engine.hosts.vllm.settings import Settings
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.sources.lookups import Lookup, StoreLookups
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
    request: Any
    inputs: Inputs
    stage: Stage = Stage.LOCAL
    ticket: Ticket | None = None
    cached_tokens: int = 0  # vLLM's own hit, when it last asked
    lookup: Lookup | None = None  # until its answer is taken
    stored_tokens: int | None = None  # None until the store has answered, and 0 once it has had its one try
    from_store: bool = False
    salt: bytes = b""  # of what the last match found
    passes: int | None = None  # how many had been scheduled with the last that computes its tokens
    outdated: bool = False  # it held KV when the weights changed
    partial_blocks: dict[int, int] = field(default_factory=dict)  # by group: where a load left a block incomplete


class SchedulerHalf:
    """Takes vLLM's `Request` objects.

    `block_tokens` has the block size of each cache group, and `cache` is vLLM's `KVCacheManager`. Without a `watch`,
    the weights are taken never to change.
    """

    def __init__(
        self,
        settings: Settings,
        spec: CacheSpec,
        address: str,
        incarnation: str | None,
        engine_id: str,
        block_tokens: Sequence[int],
        *,
        cache: Any,
        salts: Salts,
        watch: WeightWatch | None,
    ) -> None:
        peer = parse(address)
        assert isinstance(peer, Tcp)
        self._settings = settings
        self._spec = spec
        self._peer = peer
        self._incarnation = incarnation
        self._engine_id = engine_id
        self._block_tokens = block_tokens
        self._windows = {int(group.name): group for group in spec.groups if group.rules.slides}
        self._cache = cache
        self._salts = salts
        self._watch = watch
        self._store = None if settings.store_path is None else StoreLookups(settings.open_store)
        self._requests: dict[str, Tracked] = {}
        self._claimants: dict[Ticket, Tracked] = {}
        self._failed: dict[str, bool] = {}  # queued after a failed load: whether each was offered another
        self._ended: list[tuple[Tracked, float, HandOver]] = []  # with when each ended, until its salt is confirmed
        self._commands: list[Command] = []
        self._passes = 0

    def has_commands(self) -> bool:
        self._release_if_paused()
        return bool(self._commands or self._ended)

    def take_commands(self, scheduled: Collection[str] = ()) -> StepCommands:
        """For a step that computes tokens of these requests."""
        self._follow_weights()
        self._release_if_paused()
        self._ended = [ended for ended in self._ended if not self._hand_over(*ended)]
        step, self._commands = StepCommands.of(self._passes, self._commands), []
        self._passes += bool(scheduled)
        for request_id in scheduled:
            self._requests[request_id].passes = self._passes
        return step

    def added(self, request: Any) -> None:
        self._follow_weights()
        tracked = self._requests[request.request_id] = Tracked(request, self._salts.read(request))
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
            self._commands.append(QueueReceive(request.request_id, ticket.id, str(ticket.peer), ticket.incarnation))

    def match(self, request: Any, cached_tokens: int) -> int | None:
        """How many tokens could be loaded beyond vLLM's own hit, or None to be asked again later."""
        if self._follow_weights():  # vLLM found its hit among blocks that have just been evicted
            return None
        tracked = self._requests[request.request_id]
        if not self._salts.ready(request, tracked.inputs):
            return None
        tracked.cached_tokens = cached_tokens
        if tracked.stage is Stage.LOADING:  # vLLM asks again only after a load that gave nothing
            self._settle(tracked)
            if request.num_tokens == 1 and any(self._cache.get_block_ids(request.request_id)):
                return 0  # it gave the one token, which vLLM computes again; in the queue, its block would fail a pause
            self._failed[request.request_id] = False
            return None  # which puts it behind the requests that hold blocks, or it could wait for theirs for ever
        if (
            tracked.stage is Stage.LOCAL
            and tracked.ticket in self._claimants
            and request.request_id not in self._failed
        ):
            return None  # with n > 1 one sample loads, and the others hit what it has cached
        tokens = self._match_offer(tracked) if tracked.stage is Stage.CLAIMED else self._match_store(tracked)
        if not (tokens and self._failed):
            return tokens
        # vLLM still reserves room for a request whose load failed. A load that waited for that room, at the head of
        # the queue, would never get it. So other loads stand aside, and the request's own has one try.
        if request.request_id not in self._failed:
            return None
        tried, self._failed[request.request_id] = self._failed[request.request_id], True
        return 0 if tried else tokens

    def allocated(self, request: Any, blocks: Sequence[list[int]], load_tokens: int) -> None:
        """vLLM has found blocks, and loads what `match` offered or nothing. It calls again when the request runs."""
        tracked = self._requests[request.request_id]
        self._salts.running(request)
        self._end_lookup(tracked)
        self._failed.pop(request.request_id, None)
        if not load_tokens:
            if tracked.stage is Stage.CLAIMED:
                self._commands.append(Drop(request.request_id))
            self._settle(tracked)
            if tracked.stored_tokens:
                tracked.stored_tokens = None  # not tried, and a preempted request may want it
            return
        tokens = request.all_token_ids[: tracked.cached_tokens + load_tokens]
        whole_blocks = bool(self._windows) and self._plan_windows(tracked, len(tokens))
        extent = RequestBlocks(tokens, blocks, tracked.salt, tracked.cached_tokens, whole_blocks)
        tracked.from_store = tracked.stage is Stage.LOCAL
        if tracked.from_store:
            tracked.stored_tokens = 0
        tracked.stage = Stage.LOADING
        self._commands.append(Load(request.request_id, extent, _new_id() if tracked.from_store else None))

    def loads_from_store(self, request: Any) -> bool:
        return self._requests[request.request_id].from_store

    def finished(self, request: Any, blocks: Sequence[list[int]]) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the blocks until the workers report the request, and its `kv_transfer_params`."""
        self._follow_weights()
        tracked = self._requests.pop(request.request_id)
        self._end_lookup(tracked)
        self._failed.pop(request.request_id, None)
        if tracked.stage is not Stage.LOCAL:  # vLLM itself keeps the blocks of a load until it is reported
            self._settle(tracked)
            self._commands.append(Drop(request.request_id))
            return False, None
        computed = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens)
        offer, params = self._offer(tracked, blocks, computed)
        save = self._save(tracked, blocks, computed)
        if offer or save:
            self._ended.append((tracked, time.monotonic(), HandOver(request.request_id, offer, save, tracked.passes)))
        return bool(offer or save), params

    def _hand_over(self, tracked: Tracked, ended_s: float, command: HandOver) -> bool:
        """Whether it is done. A worker may have read the adapter's files again at any time until the request ended."""
        if (confirmed := self._salts.confirm(tracked.request, tracked.inputs, ended_s)) is None:
            return False
        if tracked.outdated or not confirmed:  # the ticket is out, so its holder is told that the KV does not match
            offer = command.offer and (command.offer[0], command.offer[1]._replace(salt=_new_id().encode()))
            command = command._replace(offer=offer, save=None)
        self._commands.append(command)
        return True

    def _follow_weights(self) -> bool:
        """Whether the weights have changed. If so, no KV that was made before can reach another request any more."""
        if self._watch is None or (name := self._watch.name()) == self._spec.model:
            return False
        log.warning("the weights have changed from %s to %s", self._spec.model, name)
        self._spec = self._spec.with_model(name)
        self._commands.append(ChangeWeights(name))
        pool = self._cache.block_pool
        pool.evict_blocks({block.block_id for block in pool.blocks if block.block_hash is not None})
        for tracked, *_ in self._ended:
            tracked.outdated = True
        for tracked in self._requests.values():
            tracked.stored_tokens = None
            self._end_lookup(tracked)
            if tracked.stage is Stage.CLAIMED:
                self._settle(tracked)
            if tracked.request.num_computed_tokens:  # it goes on from old KV, and vLLM will cache its next blocks
                tracked.outdated = True
                set_cache_salt(tracked.request, _new_id())
                self._salts.running(tracked.request)
        self._salts.weights_changed()
        return True

    def _release_if_paused(self) -> None:
        """A prefill instance can't pause until its offers have ended, and a queued request would renew one for ever."""
        if self._claimants and self._watch is not None and self._watch.paused():
            for tracked in [it for it in self._claimants.values() if it.stage is Stage.CLAIMED]:
                self._settle(tracked)
                self._commands.append(Drop(tracked.request.request_id))

    def _salts_of(self, tracked: Tracked) -> tuple[bytes, ...]:
        return () if tracked.outdated else self._salts.of(tracked.request, tracked.inputs)

    def _match_offer(self, tracked: Tracked) -> int:
        salts = self._salts_of(tracked)
        mine, theirs = _content_salt(salts), read_offered(_params(tracked.request)).content_salt
        if not salts or (mine and theirs and mine != theirs):
            return 0
        tracked.salt = salts[-1]
        return max(0, self._transfer_tokens(tracked.request) - tracked.cached_tokens)

    def _match_store(self, tracked: Tracked) -> int | None:
        if self._store is None or not (salts := self._salts_of(tracked)):
            return 0
        if tracked.stored_tokens is None:
            if tracked.lookup is None:
                tokens = tracked.request.all_token_ids[: tracked.request.num_tokens - 1]
                if self._whole_blocks(len(tokens)) <= tracked.cached_tokens:  # the store could add nothing
                    return 0
                tracked.lookup = self._store.start(self._spec, tokens, salts, math.lcm(*self._block_tokens))
            if (found := self._store.poll(tracked.lookup)) is None:
                return None
            hits = zip(found, tracked.lookup.salts, strict=True)
            (tracked.stored_tokens, tracked.salt), tracked.lookup = max(hits), None
        return max(0, tracked.stored_tokens - tracked.cached_tokens)

    def _end_lookup(self, tracked: Tracked) -> None:
        if self._store is not None and tracked.lookup is not None:
            self._store.cancel(tracked.lookup)
        tracked.lookup = None

    def _plan_windows(self, tracked: Tracked, tokens: int) -> bool:
        """Whether to load whole blocks. vLLM would cache the block in which a window starts, with all of its rows.

        A prefill instance with smaller blocks may have freed the first of those rows. Then only the windows are
        loaded, and vLLM is told that it has dealt with each incomplete block, so that it never caches it.
        """
        held = read_offered(_params(tracked.request)).window_starts
        incomplete, whole = {}, True
        for index, group in self._windows.items():
            start = group.rows(tokens, tracked.cached_tokens).start
            block, rows_before = divmod(start, self._block_tokens[index])
            if rows_before:
                incomplete[index] = block
                whole &= held.get(group.tokens, start) <= start - rows_before
        if not whole:
            tracked.partial_blocks = incomplete
            for index, block in incomplete.items():
                manager = self._cache.coordinator.single_type_managers[index]
                manager.num_cached_block[tracked.request.request_id] = block + 1
        return whole

    def _settle(self, tracked: Tracked) -> None:
        tracked.stage = Stage.LOCAL
        if tracked.ticket is not None and self._claimants.get(tracked.ticket) is tracked:
            del self._claimants[tracked.ticket]

    def _transfer_tokens(self, request: Any) -> int:
        """A decode instance computes the last token again, so a window must end just before it."""
        return int(request.num_prompt_tokens) - bool(self._windows)

    def _offer(
        self, tracked: Tracked, blocks: Sequence[list[int]], computed: int
    ) -> tuple[tuple[str, RequestBlocks] | None, dict[str, Any] | None]:
        """An id and an extent, and the ticket for them."""
        request = tracked.request
        if not _params(request).get("do_remote_decode"):
            return None, None
        declined = None, {"do_remote_prefill": False, "do_remote_decode": False}
        tokens = self._transfer_tokens(request)
        if not self._settings.produces or request.status.name not in _COMPLETE or not 0 < tokens <= computed:
            return declined
        starts: dict[int, int] = {}
        for index, group in self._windows.items():
            freed = max((n for n, block in enumerate(blocks[index]) if block == NULL_BLOCK), default=-1)
            start = (max(freed, tracked.partial_blocks.get(index, -1)) + 1) * self._block_tokens[index]
            if start > group.rows(tokens).start:
                return declined
            starts[group.tokens] = max(start, starts.get(group.tokens, 0))
        if not (salts := self._salts_of(tracked)):
            return declined
        ticket, offered = Ticket(_new_id(), self._peer, self._incarnation), Offered(starts, _content_salt(salts))
        extent = RequestBlocks(request.all_token_ids[:tokens], blocks, salts[-1], tokens)
        return (ticket.id, extent), write_ticket(ticket, offered, self._engine_id, blocks, tokens)

    def _save(self, tracked: Tracked, blocks: Sequence[list[int]], computed: int) -> tuple[str, RequestBlocks] | None:
        request = tracked.request
        if self._store is None or request.status.name not in _SOUND or not (salts := self._salts_of(tracked)):
            return None
        if not all(tracked.inputs.media):  # only vLLM's hashes name them, which may be of ids that a client uses again
            return None
        tokens = request.all_token_ids[: self._whole_blocks(max(0, computed))]
        if not tokens or self._store.stuck:  # a save to a stuck store would keep its blocks until its deadline
            return None
        return _new_id(), RequestBlocks(tokens, blocks, salts[0], len(tokens))  # it writes only what the store lacks

    def _whole_blocks(self, tokens: int) -> int:
        return tokens - tokens % math.lcm(*self._block_tokens)


def _content_salt(salts: Sequence[bytes]) -> str | None:
    """Peers use the last salt. If there is another, the ticket carries it."""
    return salts[0].hex() if len(salts) > 1 else None


def _params(request: Any) -> dict[str, Any]:
    return request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}


def _new_id() -> str:
    """Not the request's id, which a client can choose, repeat or guess."""
    return uuid.uuid4().hex
