"""One sender's bytes, as a receiver reaches them."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType

from kvferry.engine.copy.memory import Mapped, Origin, PeerRegion, Region, Staged
from kvferry.engine.copy.queue import Arrival
from kvferry.engine.protocol.actions import Scatter
from kvferry.engine.protocol.messages import Area


class Connection(ABC):
    plane: str
    area: Area
    in_place: bool
    """Whether chunks are read where the sender has them, so that they need not fit this side's staging."""

    @abstractmethod
    def read(self, job: Scatter) -> asyncio.Future[Arrival]:
        """Bring a chunk within the kernels' reach. Either side cancels the future to give it up."""

    @abstractmethod
    def read_staging(self, offset: int, size_bytes: int) -> asyncio.Future[Arrival]:
        """The same for bytes that belong to no transfer. A failure is the future's OSError, and ends no link."""

    def close(self) -> None:  # noqa: B027
        """Give up the reads that have not ended. Does not block."""


class MappedConnection(Connection):
    """To staging that is mapped in this process. With a mapped pool, chunks are read from that instead.

    `elsewhere` has, by their numbers, the chunks that lie in other memory of this process.
    """

    in_place = True

    def __init__(
        self,
        plane: str,
        staging: Region | PeerRegion,
        pool: Mapped | None = None,
        elsewhere: Mapping[int, Mapped] = MappingProxyType({}),
    ) -> None:
        self.plane, self._staging, self._pool, self._elsewhere = plane, staging, pool, elsewhere
        self.area = staging_area(on_device=staging.on_device) if pool is None else Area.POOL

    def read(self, job: Scatter) -> asyncio.Future[Arrival]:
        return _arrived(self._elsewhere.get(job.result.chunk) or self._pool or Staged(self._staging, job.result.offset))

    def read_staging(self, offset: int, size_bytes: int) -> asyncio.Future[Arrival]:
        return _arrived(Staged(self._staging, offset))


def staging_area(*, on_device: bool) -> Area:
    return Area.DEVICE_STAGING if on_device else Area.HOST_STAGING


def _arrived(origin: Origin) -> asyncio.Future[Arrival]:
    arrived: asyncio.Future[Arrival] = asyncio.get_running_loop().create_future()
    arrived.set_result(Arrival(lambda: origin, on_device=isinstance(origin, Staged) and origin.region.on_device))
    return arrived
