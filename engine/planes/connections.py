"""An engine's planes together, and the connection that each sending rank is reached by."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

from kvferry.engine.copy.queue import Arrival
from kvferry.engine.planes.connection import Connection
from kvferry.engine.planes.nixl import NixlPlane
from kvferry.engine.planes.plane import Plane
from kvferry.engine.planes.shm import ShmPlane
from kvferry.engine.planes.tcp import TcpPlane
from kvferry.engine.protocol.actions import Attach, Scatter
from kvferry.transport import codec
from kvferry.transport.auth import HANDSHAKE_S

PLANES: dict[str, tuple[type[Plane], ...]] = {
    "auto": (ShmPlane, TcpPlane),
    "shm": (ShmPlane,),
    "tcp": (TcpPlane,),
    "nixl": (NixlPlane,),
}
"""For each value of the `transport` option, the planes to try in order. They share the staging of the first."""


class NoCommonPlane(Exception):
    """The sender offers none of this side's planes."""


class Connections:
    """`wrap` may put another connection in front of each new one."""

    def __init__(
        self, transport: str, planes: Sequence[Plane], wrap: Callable[[Connection], Connection] | None
    ) -> None:
        self._transport = transport
        self._planes = planes
        self._wrap = wrap
        self._connected: set[str] = set()
        self.by_link: dict[int, Connection] = {}

    async def serve(self, stack: AsyncExitStack) -> bytes:
        """Start every plane, and return what receivers need to know of them."""
        described = {plane.name: await plane.serve(stack) for plane in self._planes}
        return codec.pack({name: description for name, description in described.items() if description is not None})

    async def connect(self, request: Attach) -> Connection:
        """Open the first plane that really reaches this sender. Raises NoCommonPlane, PeerError or OSError."""
        offered = codec.unpack(dict[str, bytes], request.access)
        unreachable = None  # only the text, since an error kept here would tie this frame into a cycle
        async with asyncio.timeout(HANDSHAKE_S):
            for plane in (plane for plane in self._planes if plane.name in offered):
                try:
                    connection = await plane.connect(request, offered[plane.name])
                except OSError as error:
                    unreachable = str(error)
                else:
                    self._connected.add(plane.name)
                    return self.add(request.link, connection)
        if unreachable is not None:
            raise OSError(unreachable)
        raise NoCommonPlane(f"transport is {self._transport!r} on the receiver, and the sender offers {list(offered)}")

    def add(self, link: int, connection: Connection) -> Connection:
        self.by_link[link] = connection if self._wrap is None else self._wrap(connection)
        return self.by_link[link]

    def read(self, job: Scatter) -> asyncio.Future[Arrival]:
        if (connection := self.by_link.get(job.link)) is not None:
            return connection.read(job)
        gone: asyncio.Future[Arrival] = asyncio.get_running_loop().create_future()
        gone.cancel()
        return gone

    def hangup(self, link: int) -> None:
        if (connection := self.by_link.pop(link, None)) is not None:
            connection.close()

    def close(self) -> None:
        for link in list(self.by_link):
            self.hangup(link)

    def planes_in_use(self) -> set[str]:
        """Those by which a receiver has come in, or a sender was reached."""
        return {plane.name for plane in self._planes if plane.listener and plane.listener.admitted} | self._connected

    def refused(self) -> int:
        return sum(plane.listener.refused for plane in self._planes if plane.listener)
