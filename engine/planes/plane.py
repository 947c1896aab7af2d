"""What every data plane offers. A new plane is a subclass of `Plane`, and an entry in `choice.py`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import ClassVar

from kvferry.engine.copy.device import Device
from kvferry.engine.copy.memory import Region
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.planes.connection import Connection
from kvferry.engine.planes.inbound import InboundStaging
from kvferry.engine.protocol.actions import Attach
from kvferry.engine.protocol.messages import Area
from kvferry.transport.address import Address, Tcp
from kvferry.transport.auth import AuthListener


class Elsewhere(OSError):
    """The sender is not on this machine. For a plane within one machine, that is no fault."""


@dataclass(frozen=True, kw_only=True)
class PlaneSetup:
    """What an engine gives each of its planes."""

    pool: KVPool
    device: Device
    outbound: Mapping[Area, Region]
    """Staging that receivers read. What goes out and what comes in are apart, so neither can starve the other."""
    inbound: Mapping[Area, InboundStaging]
    control: Address
    data: Tcp | None
    """Where a plane may listen for other machines."""
    guarded: bool
    """Whether the engine has a secret, or its user's word that it needs none."""
    lost: Callable[[int, str], None]
    """Ends a link, for a reason."""


class Plane(ABC):
    name: ClassVar[str]
    in_place: ClassVar[bool] = False
    """Whether its receivers copy straight from a sender's memory, and need no staging of their own."""

    def __init__(self, setup: PlaneSetup) -> None:
        self.setup = setup
        self.listener: AuthListener | None = None

    @classmethod
    def area(cls, device: Device) -> Area:
        """Where it needs its staging."""
        return Area.HOST_STAGING

    @abstractmethod
    async def serve(self, stack: AsyncExitStack) -> bytes | None:
        """Let receivers in until the stack closes. Returns what they need to know, or None if none can come."""

    @abstractmethod
    async def connect(self, request: Attach, description: bytes) -> Connection:
        """Reach the sender whose `serve` returned this description. Raises OSError or PeerError."""
