"""What every data plane offers. A new plane is a subclass of `Plane`, and an entry in `connections.PLANES`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import ClassVar

from kvferry.engine.copy.device import Device
from kvferry.engine.copy.memory import Region
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.planes.connection import Connection
from kvferry.engine.planes.inbound import InboundStaging
from kvferry.engine.protocol.actions import Attach
from kvferry.transport.address import Address, Tcp
from kvferry.transport.auth import AuthListener
from kvferry.transport.memory import SharedMemory


@dataclass(frozen=True, kw_only=True)
class PlaneSetup:
    """What an engine gives each of its planes."""

    pool: KVPool
    device: Device
    outbound: Region
    """Staging that receivers read. What goes out and what comes in are apart, so neither can starve the other."""
    inbound: InboundStaging
    control: Address
    data: Tcp | None
    """Where a plane may listen for other machines."""
    guarded: bool
    """Whether the engine has a secret, or its user's word that it needs none."""


class Plane(ABC):
    name: ClassVar[str]
    maps_pools: ClassVar[bool] = False
    """Whether its receivers copy straight from a sender's memory, and need no staging of their own."""

    def __init__(self, setup: PlaneSetup) -> None:
        self.setup = setup
        self.listener: AuthListener | None = None

    @classmethod
    def allocate(cls, device: Device, size_bytes: int, name: str, warm_bytes: int) -> Region:
        """Staging that this plane can use, whose first `warm_bytes` are backed already. It blocks."""
        memory = SharedMemory.create(size_bytes, f"kvferry-staging-{name}")
        if warm_bytes:
            memory.commit(warm_bytes)
        device.pin(memory)
        return Region.shared(memory)

    @abstractmethod
    async def serve(self, stack: AsyncExitStack) -> bytes | None:
        """Let receivers in until the stack closes. Returns what they need to know, or None if none can come."""

    @abstractmethod
    async def connect(self, request: Attach, description: bytes) -> Connection:
        """Reach the sender whose `serve` returned this description. Raises OSError or PeerError."""
