"""The one server in front of an engine's stores. To the protocol, each is a sender on a link of its own."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvferry.engine.copy.copier import Copier
from kvferry.engine.copy.device import Device
from kvferry.engine.copy.queue import CopyQueue
from kvferry.engine.extent import Snapshot
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.planes.connection import MappedConnection
from kvferry.engine.planes.connections import Connections
from kvferry.engine.protocol.actions import SavePrefix
from kvferry.engine.protocol.messages import Key, Message, Outcome, Role
from kvferry.engine.protocol.node import Node
from kvferry.engine.sources.interface import Store
from kvferry.engine.sources.loads import Loads
from kvferry.engine.sources.saves import Saves
from kvferry.transport.channel import Events

MAX_IDLE_STORES = 2
"""Stores that keep their threads and staging while no transfer uses them, unless fetches list more."""


@dataclass(eq=False)
class _Served:
    """Each store has threads of its own, for loads and for saves, so that one which hangs holds up nothing else."""

    store: Store
    address: str
    link: int
    loads: Loads
    saves: Saves
    users: int = 0


class StoreServer:
    """`events` gets the stores' answers, and `saved` the end of each save."""

    def __init__(
        self,
        node: Node,
        pool: KVPool,
        device: Device,
        copier: Copier,
        copies: CopyQueue,
        connections: Connections,
        events: Events[Message],
        saved: Callable[[Key, Outcome, int], None],
    ) -> None:
        self._node, self._pool, self._device, self._copier, self._copies = node, pool, device, copier, copies
        self._connections, self._events, self._saved = connections, events, saved
        self._by_store: dict[Store, _Served] = {}
        self._by_key: dict[Key, list[_Served]] = {}
        self._idle: OrderedDict[_Served, None] = OrderedDict()
        self._closing: set[asyncio.Future[Any]] = set()
        self._most_idle = MAX_IDLE_STORES
        self._stopped = False
        self.by_link: dict[int, _Served] = {}

    def attach(self, key: Key, store: Store) -> str:
        """Keep a store open until `detach`, and return the address by which the protocol knows it. Does not block."""
        served = self._by_store.get(store) or self._open(store)
        self._by_key.setdefault(key, []).append(served)
        if len(self._by_key[key]) > 1:  # the next fetch is likely to list the same
            self._most_idle = max(MAX_IDLE_STORES, len(self._by_key[key]))
        served.users += 1
        self._idle.pop(served, None)
        return served.address

    def expect(self, key: Key, snapshot: Snapshot) -> None:
        """A transfer has its extent."""
        for served in self._by_key.get(key, ()) if key.role is Role.RECEIVE else ():
            served.loads.expect(key.id, snapshot)

    def detach(self, key: Key, outcome: Outcome) -> None:
        for served in self._by_key.pop(key, ()):
            if key.role is Role.RECEIVE:
                served.loads.forget(key.id, outcome)
            served.users -= 1
            self._retire(served)

    def send(self, link: int, messages: Sequence[Message]) -> None:
        for message in messages:
            self.by_link[link].loads.handle(message)

    def save(self, request: SavePrefix) -> None:
        self.by_link[request.link].saves.start(request)

    def revoke(self, key: Key) -> None:
        for served in self._by_key.get(key, ()):
            served.saves.revoke(key)

    async def close(self) -> None:
        self._stopped = True
        self._idle.clear()
        stores = list(self._by_store.values())
        await asyncio.gather(*self._closing, *(part.close() for each in stores for part in (each.loads, each.saves)))
        for table in self._by_store, self._by_key, self._idle, self.by_link:
            table.clear()

    def _retire(self, served: _Served) -> None:
        """A store whose disk hangs is not idle. Closed and opened again, it would leave more threads each time."""
        if not (served.users or self._stopped) and served.loads.quiet and served.saves.quiet:
            self._idle[served] = None
            while len(self._idle) > self._most_idle:
                self._close(self._idle.popitem(last=False)[0])

    def _fell_quiet(self, link: int) -> None:
        if (served := self.by_link.get(link)) is not None and not served.users:
            self._retire(served)
            self._events.idle()

    def _open(self, store: Store) -> _Served:
        context, address, taken = self._node.context, store.address, self._node.senders.by_address
        address = next(name for n in range(len(taken) + 1) if (name := f"{address}#{n}" if n else address) not in taken)
        link = self._node.add_store(address, store.spec)
        quiet = partial(self._fell_quiet, link)
        loads = Loads(context, self._device, store, partial(_reply, self._events, link), quiet)
        saves = Saves(context, self._pool, self._device, self._copier, self._copies, store, self._saved, quiet)
        self._connections.add(
            link, MappedConnection(address.partition(":")[0], loads.staging, elsewhere=loads.in_place)
        )
        served = self._by_store[store] = self.by_link[link] = _Served(store, address, link, loads, saves)
        return served

    def _close(self, served: _Served) -> None:
        del self._by_store[served.store], self.by_link[served.link]
        self._node.remove_store(served.link)
        closing: asyncio.Future[Any] = asyncio.gather(served.loads.close(), served.saves.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)


def _reply(events: Events[Message], link: int, message: Message) -> None:
    events.heard(link, [message])
    events.idle()
