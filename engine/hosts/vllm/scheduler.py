"""The scheduler half: decides what each request loads, offers and saves. It touches no page, socket or store."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kvferry.engine.hosts.vllm.commands import ChangeWeights, Command, Ended, HandOver, StepCommands, Unshare
from kvferry.engine.hosts.vllm.handshake import DECLINED, Ticket, write_turn
from kvferry.engine.hosts.vllm.names.salts import Salts, set_cache_salt
from kvferry.engine.hosts.vllm.names.watch import WeightWatch
from kvferry.engine.hosts.vllm.scheduling.blocks import Blocks, Tables
from kvferry.engine.hosts.vllm.scheduling.keys import Keys
from kvferry.engine.hosts.vllm.scheduling.loads import Loads
from kvferry.engine.hosts.vllm.scheduling.offers import Offers
from kvferry.engine.hosts.vllm.scheduling.requests import Tracked, new_id
from kvferry.engine.hosts.vllm.scheduling.roles import RoleCheck
from kvferry.engine.hosts.vllm.scheduling.saves import Saves
from kvferry.engine.hosts.vllm.scheduling.search import Searches
from kvferry.engine.hosts.vllm.settings import Settings
from kvferry.engine.hosts.vllm.tiers import Tier
from kvferry.engine.layout.spec import CacheSpec
from kvferry.transport.address import Tcp, parse

_STARVED_S = 1.0  # for which nothing runs, because the next request finds no blocks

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
        self._refused = False  # vLLM has found no blocks for the request that was last matched
        self._starved_s: float | None = None
        commands = self._commands = list[Command]()
        blocks = self._blocks = Blocks(cache, spec, instance.block_tokens)
        keys = self._keys = Keys(salts, instance.lookahead, rewinds=spec.resume.grows)
        searches = self._searches = Searches(settings, spec, str(peer), instance.ranks, blocks, keys)
        home = Ticket("", peer, instance.incarnation, settings.stream)
        self._loads = Loads(settings, searches, blocks, keys, commands)
        self._offers = Offers(home, instance.engine_id, instance.tp_size, blocks, keys, commands)
        self._saves = Saves(searches, blocks, keys, instance.ranks, instance.lookahead, commands)
        self._turn = (peer, instance.engine_id) if settings.tiers.returns_turn else None
        self._roles = RoleCheck(settings)
        self._reused: list[int] = []
        blocks.before_resets(self._release_preempted)
        if settings.tiers.share:
            blocks.watch_reuse(self._reused.extend)

    def close(self) -> None:
        self._searches.close()

    def has_commands(self) -> bool:
        """Whether vLLM must take further steps."""
        self._release_if_paused()
        return bool(self._commands or self._ended or self._reused or self._saves.pending)

    def take_commands(self, scheduled: Mapping[str, int], preempted: Collection[str] = ()) -> StepCommands:
        """For a step that computes this many tokens of these requests."""
        self._follow_weights()
        self._release_if_paused()
        for request_id in preempted:
            self._offers.preempted(request_id)
        self._watch_room(running=bool(scheduled))
        self._offers.stream()
        self._ended = [ended for ended in self._ended if not self._hand_over(*ended)]
        self._saves.start()
        if self._reused:  # first, since a block that this step shares may have been handed out since the last
            self._commands.insert(0, Unshare(self._reused.copy()))
            self._reused.clear()
        step = StepCommands.of(self._passes, self._commands.copy())
        self._commands.clear()
        self._passes += bool(scheduled)
        for request_id, tokens in scheduled.items():
            tracked = self._requests[request_id]
            tracked.passes, start = self._passes, tracked.request.num_computed_tokens
            self._offers.scheduled(request_id, start + tokens)
            self._saves.scheduled(tracked, start, start + tokens)
        return step

    def reported(self, handed_over: Collection[str], ended: Ended) -> None:
        """What the workers have said after a step. Every rank has reported the requests in `handed_over`."""
        self.abandoned(ended.cancelled)
        if ended.damaged:  # later blocks were computed from it, and only a request knows which
            log.warning("a cached block has gone bad in this instance's memory, so its prefix cache is emptied")
            self._distrust_cache()
            self._reused += self._blocks.every_id()
        for request_id in handed_over:
            self._offers.freed(request_id)
        self._saves.reported(handed_over, ended)

    def take_events(self) -> list[Any]:
        """vLLM's `BlockStored`, or else `Removed`."""
        return self._saves.events.take()

    def abandoned(self, request_ids: Iterable[str]) -> None:
        """No decode instance will take the offers of these requests, which may have ended."""
        for request_id in request_ids:
            self._offers.abandoned(request_id)

    def added(self, request: Any) -> None:
        self._follow_weights()
        tracked = self._requests[request.request_id] = Tracked(request, self._salts.read(request))
        self._roles.check(tracked.id, tracked.params)
        self._loads.added(tracked)
        if self._produces and tracked.params.get("do_remote_decode"):
            self._offers.added(tracked)

    def match(self, request: Any, cached_tokens: int) -> int | None:
        """How many tokens could be loaded beyond vLLM's own hit, or None to be asked again later."""
        tracked = self._requests[request.request_id]
        # If either has changed, vLLM found its hit among blocks that the request may no longer use.
        if self._follow_weights() or not self._salts.ready(request, tracked.inputs):
            if getattr(request, "skip_reading_external_kv", False):  # vLLM goes on with that hit all the same
                self._set_apart(tracked)
            return None
        tokens = self._loads.match(request.request_id, cached_tokens)
        self._refused |= tokens is not None
        return tokens

    def allocated(self, request: Any, tables: Tables, load_tokens: int) -> None:
        self._refused = False
        self._salts.running(request)
        self._loads.allocated(request.request_id, tables, load_tokens)

    def tier_of_load(self, request: Any) -> Tier:
        return self._loads.tier(request.request_id)

    def finished(self, request: Any, tables: Tables) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the blocks until the workers report the request, and its `kv_transfer_params`."""
        self._follow_weights()
        tracked = self._requests.pop(request.request_id)
        loading, offer, params = self._loads.finished(tracked.id), None, None
        if tracked.params.get("do_remote_decode"):
            offer, params = self._offers.finished(tracked, tables) if self._produces else (None, DECLINED.copy())
        elif self._turn is not None and tracked.params.get("do_remote_prefill"):
            params = write_turn(self._turn[0], new_id(), self._turn[1], tables, tracked.computed_tokens)
        save = None if loading else self._saves.at_end(tracked, tables)
        if loading or not (offer or save or self._offers.streaming(tracked.id)):
            self._offers.freed(tracked.id)
            return False, None if loading else params
        self._ended.append((tracked, time.monotonic(), HandOver(tracked.id, offer, save, tracked.passes)))
        return True, params

    def _hand_over(self, tracked: Tracked, ended_s: float, command: HandOver) -> bool:
        """Whether it is done."""
        if (confirmed := self._keys.confirm(tracked, ended_s)) is None:
            return False
        offer = command.offer if command.offer and self._offers.keep(tracked.id) else None
        if offer and not confirmed:  # the ticket is out, so its holder is told that the KV does not match
            offer = (
                None if self._offers.streaming(tracked.id) else (offer[0], offer[1]._replace(salt=new_id().encode()))
            )
        if (save := command.save if confirmed else None) is not None:
            self._saves.handed_over(tracked, save)
        self._commands.append(command._replace(offer=offer, save=save))
        return True

    def _follow_weights(self) -> bool:
        """Whether the weights have changed. If so, no KV that was made before can reach another request any more."""
        if self._watch is None or (name := self._watch.name()) == self._spec.model:
            return False
        log.warning("the weights have changed from %s to %s", self._spec.model, name)
        self._spec = self._spec.with_model(name)
        self._commands.append(ChangeWeights(name))
        self._searches.weights_changed(self._spec)
        self._loads.weights_changed()
        self._saves.events.weights_changed()
        self._distrust_cache()
        self._salts.weights_changed()
        return True

    def _distrust_cache(self) -> None:
        """No KV that the cache holds now may reach another request."""
        self._blocks.evict_all()
        self._saves.distrust()
        for tracked, *_ in self._ended:
            tracked.outdated = True
        for tracked in self._requests.values():
            if tracked.request.num_computed_tokens:
                self._set_apart(tracked)

    def _set_apart(self, tracked: Tracked) -> None:
        """It goes on from KV that is in doubt, and vLLM will cache its next blocks."""
        tracked.outdated = True
        set_cache_salt(tracked.request, new_id())
        self._salts.running(tracked.request)

    def _release_preempted(self) -> None:
        """A forced reset preempts every request, and fails if any block is still held."""
        for tracked in self._requests.values():
            if tracked.request.status.name == "PREEMPTED":
                self._offers.preempted(tracked.id)
        self._saves.start()

    def _watch_room(self, *, running: bool) -> None:
        starved = not running and (self._refused or self._loads.any_waits_to_run())
        now_s, self._refused = time.monotonic(), False
        self._starved_s = (self._starved_s or now_s) if starved else None
        if self._starved_s and now_s - self._starved_s >= _STARVED_S:
            self._offers.make_room()

    def _release_if_paused(self) -> None:
        """A prefill instance can't pause until its offers have ended, and a queued request would renew one for ever."""
        if self._requests and self._watch is not None and self._watch.paused():
            self._loads.release_claims()
            self._offers.pause()
