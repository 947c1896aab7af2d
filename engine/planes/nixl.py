"""NIXL: a receiver reads the sender's staging into its own, over RDMA, NVLink or whatever else UCX finds."""

from __future__ import annotations

from contextlib import AsyncExitStack

from kvferry.engine.copy.device import Device
from kvferry.engine.copy.memory import Region
from kvferry.engine.planes.connection import Connection
from kvferry.engine.planes.inbound import StagedConnection
from kvferry.engine.planes.plane import Plane
from kvferry.engine.protocol.actions import Attach
from kvferry.transport.nixl import NixlAgent
from kvferry.transport.threads import in_thread


class NixlPlane(Plane):
    name = "nixl"

    _agent: NixlAgent

    @classmethod
    def allocate(cls, device: Device, size_bytes: int, name: str, warm_bytes: int) -> Region:
        """NIXL reads a GPU's memory, so the bytes need not pass through the host's."""
        return super().allocate(device, size_bytes, name, warm_bytes) if device.is_host else device.allocate(size_bytes)

    async def serve(self, stack: AsyncExitStack) -> bytes:
        setup = self.setup
        self._agent = NixlAgent(setup.outbound.tensor, setup.inbound.region.tensor, loopback=not setup.guarded)
        stack.push_async_callback(in_thread, self._agent.close)
        return await in_thread(self._agent.describe)

    async def connect(self, request: Attach, description: bytes) -> Connection:
        return StagedConnection(self.name, request.link, self._agent.reader(description), self.setup.inbound)
