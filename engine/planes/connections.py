"""An engine's planes together, and the connection that each sending rank is reached by."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from itertools import pairwise
from typing import TypeAlias

from kvferry.engine.copy.copier import SAMPLE_BYTES
from kvferry.engine.copy.queue import Arrival
from kvferry.engine.planes.choice import is_optional
from kvferry.engine.planes.connection import Connection
from kvferry.engine.planes.plane import Elsewhere, Plane
from kvferry.engine.protocol.actions import Attach, Scatter
from kvferry.engine.protocol.messages import Area
from kvferry.kernels.table import Digests
from kvferry.transport import codec
from kvferry.transport.auth import HANDSHAKE_S

log = logging.getLogger("kvferry")

TRIAL_S = 5.0
"""How long a plane has to connect and pass its proof, if there is another to try after it."""

DigestSample: TypeAlias = Callable[[Arrival], Awaitable[Digests | None]]


class Access(codec.Record, frozen=True):
    """Each plane's description by its name, and the digests of the sample in the sender's staging.

    The rest is for `kvferry doctor`: where each area has the pattern, and the planes by which this engine receives.
    """

    planes: dict[str, bytes]
    sample: bytes
    pattern_at: dict[Area, codec.Count]
    receives_by: codec.Array[codec.Text]


class NoCommonPlane(Exception):
    """The sender offers none of this side's planes."""


class Connections:
    """`wrap` may put another connection in front of each new one."""

    def __init__(
        self, transport: str, planes: Sequence[Plane], wrap: Callable[[Connection], Connection] | None
    ) -> None:
        self._transport = transport
        self._planes = list(planes)
        self._wrap = wrap
        self._connected: set[str] = set()
        self.by_link: dict[int, Connection] = {}

    async def serve(self, sample: Digests, pattern_at: dict[Area, int], stack: AsyncExitStack) -> bytes:
        """Start every plane, and return what receivers need to know of them."""
        described = {}
        for plane in list(self._planes):
            try:
                if (description := await plane.serve(stack)) is not None:
                    described[plane.name] = description
            except (ImportError, OSError) as error:
                if not is_optional(type(plane), self._transport):
                    raise
                log.warning("this engine goes without the %s transport: %s", plane.name, error)
                self._planes.remove(plane)
        return codec.pack(Access(described, sample.tobytes(), pattern_at, tuple(plane.name for plane in self._planes)))

    async def connect(self, request: Attach, digest_sample: DigestSample) -> Connection:
        """Open the first plane that really reaches this sender. Raises NoCommonPlane, PeerError or OSError."""
        access = codec.unpack(Access, request.access)
        if not (common := [plane for plane in self._planes if plane.name in access.planes]):
            raise NoCommonPlane(self._mismatch(list(access.planes)))
        for plane, following in pairwise(common):
            try:
                return await self._open(plane, request, access, digest_sample, TRIAL_S)
            except OSError as error:
                level = logging.INFO if isinstance(error, Elsewhere) else logging.WARNING
                why = str(error) or f"it did not answer in {TRIAL_S:g} s"
                log.log(
                    level, "can't use %s for %r, so %s is next: %r", plane.name, request.address, following.name, why
                )
        return await self._open(common[-1], request, access, digest_sample, HANDSHAKE_S)

    async def _open(
        self, plane: Plane, request: Attach, access: Access, digest_sample: DigestSample, timeout_s: float
    ) -> Connection:
        """A plane that the user has named needs no proof, since there is no other and every transfer is verified."""
        async with asyncio.timeout(timeout_s):
            connection = await plane.connect(request, access.planes[plane.name])
            try:
                if plane.name != self._transport:
                    seen = await digest_sample(await _arrival(connection.read_staging(0, SAMPLE_BYTES)))
                    if seen is None or seen.tobytes() != access.sample:
                        raise OSError(f"a test read over {plane.name} gave wrong bytes")
            except BaseException:
                connection.close()
                raise
        self._connected.add(plane.name)
        return self.add(request.link, connection)

    def _mismatch(self, offered: list[str]) -> str:
        text = f"transport is {self._transport!r} on the receiver, and the sender offers {offered}"
        if self._transport == "auto" and "nixl" in offered:
            return f"{text}; give the receiver transport='auto+nixl'"
        if self._transport == "tcp" and "shm" in offered:
            return f"{text}; give the sender transport='tcp', or 'auto' and a tcp:// address to listen at"
        return text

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


async def _arrival(read: asyncio.Future[Arrival]) -> Arrival:
    try:
        return await read
    except asyncio.CancelledError:
        if read.done() and not read.cancelled() and read.exception() is None:  # it came in the same turn of the loop
            read.result().release()
        raise
