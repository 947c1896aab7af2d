"""TCP: a receiver reads the sender's staging into its own, over a few plain sockets."""

from __future__ import annotations

import secrets
from contextlib import AsyncExitStack
from functools import partial
from weakref import WeakSet

from kvferry.engine.planes.connection import Connection
from kvferry.engine.planes.inbound import StagedConnection
from kvferry.engine.planes.plane import Plane, PlaneSetup
from kvferry.engine.protocol.actions import Attach
from kvferry.engine.protocol.messages import Area
from kvferry.transport import codec
from kvferry.transport.address import Listener, Tcp, parse
from kvferry.transport.auth import AuthListener
from kvferry.transport.codec import Count, Record
from kvferry.transport.memory import SharedMemory
from kvferry.transport.tcp import TcpReader, TcpServer
from kvferry.transport.threads import in_thread


class TcpDescription(Record, frozen=True):
    token: bytes
    port: Count


class TcpPlane(Plane):
    name = "tcp"

    def __init__(self, setup: PlaneSetup) -> None:
        super().__init__(setup)
        self._readers: WeakSet[TcpReader] = WeakSet()  # each lives as long as its threads

    async def serve(self, stack: AsyncExitStack) -> bytes | None:
        stack.push_async_callback(self._close_readers)
        if self.setup.data is None:
            return None
        staging = self.setup.outbound[Area.HOST_STAGING].memory
        assert isinstance(staging, SharedMemory)
        server, listener = TcpServer(staging), Listener(self.setup.data)
        stack.push_async_callback(in_thread, server.close)
        self.listener = AuthListener(listener, token := secrets.token_bytes(32), server.admit)
        stack.push_async_callback(self.listener.close)
        assert isinstance(listener.address, Tcp)
        return codec.pack(TcpDescription(token=token, port=listener.address.port))

    async def connect(self, request: Attach, description: bytes) -> Connection:
        sender, control = codec.unpack(TcpDescription, description), parse(request.address)
        inbound, lost = self.setup.inbound[Area.HOST_STAGING], partial(self.setup.lost, request.link)
        address = Tcp(control.host if isinstance(control, Tcp) else "127.0.0.1", sender.port)
        assert isinstance(inbound.region.memory, SharedMemory)
        self._readers.add(reader := await TcpReader.connect(address, sender.token, inbound.region.memory))
        return StagedConnection(self.name, Area.HOST_STAGING, reader, inbound, lost)

    async def _close_readers(self) -> None:
        for reader in list(self._readers):
            reader.close()
            await in_thread(reader.join)
