"""Asks every tier how much of a request it holds. No method blocks."""

from __future__ import annotations

import logging
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from kvferry.engine.hosts.vllm.handshake import read_source
from kvferry.engine.hosts.vllm.scheduling.blocks import Blocks
from kvferry.engine.hosts.vllm.scheduling.keys import Keys, Name
from kvferry.engine.hosts.vllm.scheduling.memory import MemoryEntries
from kvferry.engine.hosts.vllm.scheduling.requests import Tracked
from kvferry.engine.hosts.vllm.settings import Settings
from kvferry.engine.hosts.vllm.tiers import Tier
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.sources.directory import Directory
from kvferry.engine.sources.lookups import Lookup, StoreLookups
from kvferry.engine.sources.peer_lookups import PeerLookups, PeerMatch

log = logging.getLogger("kvferry")


class Hit(NamedTuple):
    """`name` has just the tokens that were found. `tier` has them all, and `sources` have some."""

    name: Name
    tier: Tier
    sources: list[str]


NOTHING = Hit(Name([], b""), Tier.DISK, [])


@dataclass(eq=False)
class Search:
    """Of a request that has `have` tokens. `hits` has the answers so far."""

    name: Name
    have: int
    hits: list[Hit] = field(default_factory=list)
    stores: list[tuple[Tier, Name, Lookup]] = field(default_factory=list)
    peers: Future[PeerMatch] | None = None

    def found(self, name: Name, tokens: int, tier: Tier, *sources: str) -> None:
        if tokens > self.have:
            self.hits.append(Hit(name._replace(tokens=name.tokens[:tokens]), tier, list(sources or [tier])))


class Searches:
    """`address` is this instance's own."""

    def __init__(
        self, settings: Settings, spec: CacheSpec, address: str, ranks: int, blocks: Blocks, keys: Keys
    ) -> None:
        self._settings, self._spec, self._address, self._blocks, self._keys = settings, spec, address, blocks, keys
        tiers, far = settings.tiers, (Tier.DISK, Tier.OBJECTS)
        self.memory = MemoryEntries(spec, ranks) if Tier.MEMORY in tiers.used else None
        self._stores = {tier: StoreLookups(partial(tiers.open, tier)) for tier in tiers.used if tier in far}
        secret = settings.engine.engine.get("secret")
        self._peers = PeerLookups(secret=secret, timeout_s=tiers.source_timeout_s) if tiers.share else None

    def responsive(self) -> list[Tier]:
        """A save to a stuck store would keep its blocks until its deadline."""
        return [tier for tier in self._settings.tiers.used if not (tier in self._stores and self._stores[tier].stuck)]

    def start(self, tracked: Tracked, have: int) -> Search | None:
        """None if no tier could add anything."""
        limit, step = self._blocks.floor(tracked.request.num_tokens - self._keys.tail_tokens), self._blocks.step_tokens
        if limit <= have or not self._settings.tiers.used:
            return None
        search = Search(name := self._keys.name(tracked, limit), have)
        if self.memory is not None:
            search.found(name, tokens := self.memory.match(name, step), Tier.MEMORY)
            if tokens == limit:
                return search
        for tier, lookups in self._stores.items():
            for each in name, *(self._keys.older_names(tracked, limit) if tier is Tier.DISK else ()):
                if len(each.tokens) > have:
                    search.stores.append((tier, each, lookups.start(self._spec, each.tokens, [each.salt], step)))
        if self._peers is not None and len(name.tokens) > have and (peers := self._peers_of(tracked)):
            search.peers = self._peers.start(
                self._spec, name.tokens, salt=name.salt, sources=peers, block_tokens=step, have=have
            )
        return search

    def poll(self, search: Search) -> Hit | None:
        """The longest hit, or None to be asked again."""
        for asked in search.stores.copy():
            tier, name, lookup = asked
            if (found := self._stores[tier].poll(lookup)) is not None:
                search.found(name, found[0], tier)
                search.stores.remove(asked)
        if search.peers is not None and search.peers.done():
            (tokens, peers), search.peers = search.peers.result(), None
            if others := [peer for peer in peers if peer != self._address]:
                search.found(search.name, tokens, Tier.PEERS, *others)
        if search.stores or search.peers:
            return None
        hits = sorted(search.hits, key=lambda hit: list(Tier).index(hit.tier))
        best = max(hits, key=lambda hit: len(hit.name.tokens), default=NOTHING)
        return best._replace(sources=[it for hit in hits if hit.name.salt == best.name.salt for it in hit.sources])

    def cancel(self, search: Search) -> None:
        for tier, _, lookup in search.stores:
            self._stores[tier].cancel(lookup)

    def weights_changed(self, spec: CacheSpec) -> None:
        self._spec = spec
        if self.memory is not None:
            self.memory.weights_changed(spec)

    def close(self) -> None:
        if self._peers is not None:
            self._peers.close()

    def _peers_of(self, tracked: Tracked) -> list[str | Directory]:
        tiers, named = self._settings.tiers, None
        try:
            named = read_source(tracked.params, beyond_loopback=self._settings.engine.beyond_loopback)
        except ValueError as error:
            log.warning("request %r has bad kv_transfer_params: %s", tracked.id, error)
        listed = dict.fromkeys([named and str(named), *tiers.peers, tiers.directory])
        return [source for source in listed if source and source != self._address]
