"""One sender's bytes, as a receiver reaches them."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod

from kvferry.engine.copy.memory import Mapped, Region, Staged
from kvferry.engine.copy.queue import Arrival
from kvferry.engine.protocol.actions import Scatter


class Connection(ABC):
    plane: str
    direct = False
    """Whether it reads the sender's pool itself, so that the sender need not fill its staging."""

    @abstractmethod
    def read(self, job: Scatter) -> asyncio.Future[Arrival]:
        """Bring a chunk within the kernels' reach. Either side cancels the future to give it up."""

    def close(self) -> None:  # noqa: B027
        """Give up the reads that have not ended. Does not block."""


class MappedConnection(Connection):
    """To a pool or a staging area that is mapped in this process."""

    def __init__(self, plane: str, memory: Mapped | Region) -> None:
        self.plane, self.direct = plane, isinstance(memory, Mapped)
        self._memory = memory

    def read(self, job: Scatter) -> asyncio.Future[Arrival]:
        origin = self._memory if isinstance(self._memory, Mapped) else Staged(self._memory, job.result.offset)
        arrived: asyncio.Future[Arrival] = asyncio.get_running_loop().create_future()
        arrived.set_result(Arrival(lambda: origin))
        return arrived
