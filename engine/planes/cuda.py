"""GPU to GPU within a machine: the receiver maps the sender's device staging, and its kernel reads chunks in place.

The sender shares its staging and not its pool. A pool's memory is the host's, which may not be shareable, and a dead
sender's would stay allocated for as long as any receiver had it mapped.
"""

from __future__ import annotations

import asyncio
import os
from contextlib import AsyncExitStack
from functools import partial

from kvferry.engine.copy.device import CudaDevice, Device
from kvferry.engine.planes import descriptors
from kvferry.engine.planes.connection import Connection, MappedConnection
from kvferry.engine.planes.plane import Plane
from kvferry.engine.protocol.actions import Attach
from kvferry.engine.protocol.messages import Area
from kvferry.transport import codec
from kvferry.transport.address import parse
from kvferry.transport.codec import Count, Record
from kvferry.transport.cuda import DeviceMemory
from kvferry.transport.threads import in_thread, wait_uncancellable

_SUFFIX = ".gpu"


class CudaDescription(Record, frozen=True):
    socket: descriptors.DescriptorSocket
    size_bytes: Count


class CudaPlane(Plane):
    name = "cuda"
    in_place = True

    @classmethod
    def area(cls, device: Device) -> Area:
        return Area.DEVICE_STAGING

    async def serve(self, stack: AsyncExitStack) -> bytes:
        memory = self.setup.outbound[Area.DEVICE_STAGING].memory
        assert isinstance(memory, DeviceMemory) and memory.fd is not None
        self.listener, socket = descriptors.serve(self.setup.control, _SUFFIX, [partial(os.dup, memory.fd)])
        stack.push_async_callback(self.listener.close)
        return codec.pack(CudaDescription(socket=socket, size_bytes=memory.size_bytes))

    async def connect(self, request: Attach, description: bytes) -> Connection:
        sender, device = codec.unpack(CudaDescription, description), self.setup.device
        assert isinstance(device, CudaDevice)
        try:
            async with descriptors.fetch(sender.socket, parse(request.address), _SUFFIX) as fds:
                mapping = asyncio.create_task(in_thread(partial(device.map_peer, fds[0], sender.size_bytes)))
                return MappedConnection(self.name, await wait_uncancellable(mapping))  # it needs the descriptor open
        except OSError as error:
            raise type(error)(f"its GPU's memory is out of reach: {error}") from None
