"""The scheduler half: decides what each request loads, offers and saves. It touches no page, socket or store."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kvferry.engine.hosts.vllm.commands import ChangeWeights, Command, Ended, HandOver, StepCommands
from kvferry.engine.hosts.vllm.handshake import DECLINED, Ticket
from kvferry.engine.hosts.vllm.names.salts import Salts, set_cache_salt
from kvferry.engine.hosts.vllm.names.watch import WeightWatch
from kvferry.engine.hosts.vllm.scheduling.blocks import Blocks, Tables
from kvferry.engine.hosts.vllm.scheduling.keys import Keys
from kvferry.engine.hosts.vllm.scheduling.loads import Loads
from kvferry.engine.hosts.vllm.scheduling.offers import Offers
from kvferry.engine.hosts.vllm.scheduling.requests import Tracked, new_id
from kvferry.engine.hosts.vllm.scheduling.saves import Saves
from kvferry.engine.hosts.vllm.settings import Settings
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.sources.lookups import StoreLookups
from kvferry.transport.address import Tcp, parse

log = logging.getLogger("kvferry")


class Instance(NamedTuple):
    """`block_tokens` has the block size of each cache group. Draft layers read `lookahead` tokens ahead."""

    spec: CacheSpec
    address: str
    incarnation: str | None
    engine_id: str
    block_tokens: Sequence[int]
    ranks: int
    tp_size: int
    lookahead: int


class SchedulerHalf:
    """Takes vLLM's `Request` objects and its `KVCacheManager`. Without a `watch`, the weights must never change."""

    def __init__(
        self, settings: Settings, instance: Instance, *, cache: Any, salts: Salts, watch: WeightWatch | None
    ) -> None:
        peer, spec = parse(instance.address), instance.spec
        assert isinstance(peer, Tcp)
        self._spec, self._produces, self._salts, self._watch = spec, settings.produces, salts, watch
        self._requests: dict[str, Tracked] = {}
        self._ended: list[tuple[Tracked, float, HandOver]] = []  # with when each ended, until its salt is confirmed
        self._passes = 0
        commands = self._commands = list[Command]()
        blocks = self._blocks = Blocks(cache, spec, instance.block_tokens)
        keys = self._keys = Keys(salts, instance.lookahead, rewinds=spec.resume.grows)
        store = None if settings.store_path is None else StoreLookups(settings.open_store)
        home = Ticket("", peer, instance.incarnation, settings.stream)
        self._loads = Loads(settings, spec, store, blocks, keys, commands)
        self._offers = Offers(home, instance.engine_id, instance.tp_size, blocks, keys, commands)
        self._saves = Saves(store, blocks, keys, instance.ranks, instance.lookahead, commands) if store else None

    def has_commands(self) -> bool:
        """Whether vLLM must take further steps."""
        self._release_if_paused()
        return bool(self._commands or self._ended or (self._saves and self._saves.pending))

    def take_commands(self, scheduled: Mapping[str, int], preempted: Collection[str] = ()) -> StepCommands:
        """For a step that computes this many tokens of these requests."""
        self._follow_weights()
        self._release_if_paused()
        for request_id in preempted:
            self._offers.preempted(request_id)
        self._offers.stream()
        self._ended = [ended for ended in self._ended if not self._hand_over(*ended)]
        if self._saves:
            self._saves.start()
        step = StepCommands.of(self._passes, self._commands.copy())
        self._commands.clear()
        self._passes += bool(scheduled)
        for request_id, tokens in scheduled.items():
            tracked = self._requests[request_id]
            tracked.passes, start = self._passes, tracked.request.num_computed_tokens
            self._offers.scheduled(request_id, start + tokens)
            if self._saves:
                self._saves.scheduled(tracked, start, start + tokens)
        return step

    def reported(self, handed_over: Iterable[str], ended: Ended) -> None:
        """What the workers have said after a step. Every rank has reported the requests in `handed_over`."""
        self.abandoned(ended.cancelled)
        for request_id in handed_over:
            self._offers.freed(request_id)
        for save_id, ranks in ended.saves.items():
            assert self._saves is not None
            self._saves.ended(save_id, ranks)

    def abandoned(self, request_ids: Iterable[str]) -> None:
        """No decode instance will take the offers of these requests, which may have ended."""
        for request_id in request_ids:
            self._offers.abandoned(request_id)

    def added(self, request: Any) -> None:
        self._follow_weights()
        tracked = self._requests[request.request_id] = Tracked(request, self._salts.read(request))
        self._loads.added(tracked)
        if self._produces and tracked.params.get("do_remote_decode"):
            self._offers.added(tracked)

    def match(self, request: Any, cached_tokens: int) -> int | None:
        """How many tokens could be loaded beyond vLLM's own hit, or None to be asked again later."""
        if self._follow_weights():  # vLLM found its hit among blocks that have just been evicted
            return None
        if not self._salts.ready(request, self._requests[request.request_id].inputs):
            return None
        return self._loads.match(request.request_id, cached_tokens)

    def allocated(self, request: Any, tables: Tables, load_tokens: int) -> None:
        self._salts.running(request)
        self._loads.allocated(request.request_id, tables, load_tokens)

    def loads_from_store(self, request: Any) -> bool:
        return self._loads.from_store(request.request_id)

    def finished(self, request: Any, tables: Tables) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the blocks until the workers report the request, and its `kv_transfer_params`."""
        self._follow_weights()
        tracked = self._requests.pop(request.request_id)
        loading, offer, params = self._loads.finished(tracked.id), None, None
        if tracked.params.get("do_remote_decode"):
            offer, params = self._offers.finished(tracked, tables) if self._produces else (None, DECLINED.copy())
        save = self._saves.at_end(tracked, tables) if self._saves and not loading else None
        if loading or not (offer or save or self._offers.streaming(tracked.id)):
            self._offers.freed(tracked.id)
            return False, None if loading else params
        self._ended.append((tracked, time.monotonic(), HandOver(tracked.id, offer, save, tracked.passes)))
        return True, params

    def _hand_over(self, tracked: Tracked, ended_s: float, command: HandOver) -> bool:
        """Whether it is done."""
        if (confirmed := self._keys.confirm(tracked, ended_s)) is None:
            return False
        offer = command.offer if command.offer and self._offers.wanted(tracked.id) else None
        if offer and not confirmed:  # the ticket is out, so its holder is told that the KV does not match
            offer = (
                None if self._offers.streaming(tracked.id) else (offer[0], offer[1]._replace(salt=new_id().encode()))
            )
        self._commands.append(command._replace(offer=offer, save=command.save if confirmed else None))
        return True

    def _follow_weights(self) -> bool:
        """Whether the weights have changed. If so, no KV that was made before can reach another request any more."""
        if self._watch is None or (name := self._watch.name()) == self._spec.model:
            return False
        log.warning("the weights have changed from %s to %s", self._spec.model, name)
        self._spec = self._spec.with_model(name)
        self._commands.append(ChangeWeights(name))
        self._blocks.evict_all()
        self._loads.weights_changed(self._spec)
        if self._saves:
            self._saves.weights_changed()
        for tracked, *_ in self._ended:
            tracked.outdated = True
        for tracked in self._requests.values():
            if tracked.request.num_computed_tokens:  # it goes on from old KV, and vLLM will cache its next blocks
                tracked.outdated = True
                set_cache_salt(tracked.request, new_id())
                self._salts.running(tracked.request)
        self._salts.weights_changed()
        return True

    def _release_if_paused(self) -> None:
        """A prefill instance can't pause until its offers have ended, and a queued request would renew one for ever."""
        if self._loads.claiming and self._watch is not None and self._watch.paused():
            self._loads.release_claims()
