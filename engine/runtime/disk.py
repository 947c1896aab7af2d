"""A disk store as a peer of the engine. Loads and saves have threads of their own, so neither waits for the other."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack

from kvferry.engine.protocol.actions import Store
from kvferry.engine.protocol.messages import Ack, Fetch, Key, Message, Release
from kvferry.engine.runtime.disk_loads import Loads
from kvferry.engine.runtime.disk_saves import Saves
from kvferry.engine.runtime.planes import Inlet
from kvferry.engine.runtime.shell import Shell
from kvferry.engine.store.disk import DiskStore


class DiskPeer:
    """The far end of a link, played in this process until the stack closes. Making one touches no file."""

    def __init__(self, shell: Shell, store: DiskStore, stack: AsyncExitStack) -> None:
        if not isinstance(store, DiskStore):
            raise TypeError(f"`to` takes a DiskStore, and `source` one or an address, not {type(store).__name__}")
        self.address = f"disk://{store.path}"
        if self.address in shell.node.sources.by_address:
            self.address += f"#{len(shell.local_peers)}"
        self._shell = shell
        self._link = shell.node.add_store(self.address, store.spec)
        self._saves = Saves(shell, store)
        self._loads = Loads(shell, store, self._link)
        shell.local_peers[self._link] = self
        shell.mover.inflow.inlets[self._link] = Inlet("disk", staging=self._loads.staging)
        stack.push_async_callback(self._close)

    def tell(self, messages: Sequence[Message]) -> None:
        for message in messages:
            if isinstance(message, Ack):
                self._loads.free(message.ticket)
            elif isinstance(message, Fetch):
                self._loads.fetch(message)
            elif isinstance(message, Release):
                self._loads.release(message)

    def save(self, request: Store) -> None:
        self._saves.start(request)

    def revoke(self, key: Key) -> None:
        self._saves.revoke(key)

    def cut(self, detail: str) -> None:
        self._loads.cut(detail)

    async def _close(self) -> None:
        await asyncio.gather(self._loads.close(), self._saves.close())
        del self._shell.local_peers[self._link]
