"""NIXL: a receiver reads the sender's staging into its own, over RDMA, NVLink or whatever else UCX finds."""

from __future__ import annotations

from contextlib import AsyncExitStack
from functools import partial

from kvferry.engine.copy.device import Device
from kvferry.engine.planes.connection import Connection, staging_area
from kvferry.engine.planes.inbound import InboundStaging, StagedConnection
from kvferry.engine.planes.plane import Plane
from kvferry.engine.protocol.actions import Attach
from kvferry.engine.protocol.messages import Area
from kvferry.transport import codec
from kvferry.transport.codec import Record
from kvferry.transport.nixl import NixlAgent
from kvferry.transport.threads import in_thread


class NixlDescription(Record, frozen=True):
    area: Area
    staging: bytes


class NixlPlane(Plane):
    name = "nixl"

    _agent: NixlAgent
    _inbound: InboundStaging

    @classmethod
    def area(cls, device: Device) -> Area:
        """NIXL reads a GPU's memory, so the bytes need not pass through the host's."""
        return staging_area(on_device=not device.is_host)

    async def serve(self, stack: AsyncExitStack) -> bytes:
        setup, area = self.setup, self.area(self.setup.device)
        self._inbound = setup.inbound[area]
        self._agent = NixlAgent(setup.outbound[area].tensor, self._inbound.region.tensor, loopback=not setup.guarded)
        stack.push_async_callback(in_thread, self._agent.close)
        return codec.pack(NixlDescription(area, await in_thread(self._agent.describe)))

    async def connect(self, request: Attach, description: bytes) -> Connection:
        sender, lost = codec.unpack(NixlDescription, description), partial(self.setup.lost, request.link)
        return StagedConnection(self.name, sender.area, self._agent.reader(sender.staging), self._inbound, lost)
