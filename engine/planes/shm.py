"""Shared memory: a receiver of the same machine and user maps the sender's pool, or else its staging, read-only."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial

from kvferry.engine.copy.memory import Mapped, Region
from kvferry.engine.layout.geometry import Geometry, Place
from kvferry.engine.planes import descriptors
from kvferry.engine.planes.connection import Connection, MappedConnection
from kvferry.engine.planes.plane import Plane
from kvferry.engine.protocol.actions import Attach
from kvferry.engine.protocol.messages import Area
from kvferry.transport import codec
from kvferry.transport.address import parse
from kvferry.transport.codec import Array, Count, Record
from kvferry.transport.memory import SharedMemory
from kvferry.transport.threads import in_thread

_SUFFIX = ".fd"


class ShmDescription(Record, frozen=True):
    """`places` are the pool's views by buffer, if the pool can be mapped."""

    socket: descriptors.DescriptorSocket
    places: Array[tuple[Count, tuple[Count, Count, Count, Count, Count, Count, Count]]]


class ShmPlane(Plane):
    name = "shm"
    in_place = True

    async def serve(self, stack: AsyncExitStack) -> bytes:
        pool, staging = self.setup.pool, self.setup.outbound[Area.HOST_STAGING]
        openers = [each.open_read_only for each in (staging.memory, pool.memory) if isinstance(each, SharedMemory)]
        self.listener, socket = descriptors.serve(self.setup.control, _SUFFIX, openers)
        stack.push_async_callback(self.listener.close)
        places = {} if pool.memory is None else _moved(pool.geometry.places, -pool.memory.address)
        return codec.pack(ShmDescription(socket=socket, places=tuple(places.items())))

    async def connect(self, request: Attach, description: bytes) -> Connection:
        sender, device = codec.unpack(ShmDescription, description), self.setup.device
        try:
            async with descriptors.fetch(sender.socket, parse(request.address), _SUFFIX) as fds:
                memory, *pools = [SharedMemory(os.dup(fd), writable=False) for fd in fds]
        except OSError as error:
            raise type(error)(f"its shared memory is out of reach: {error}") from None
        staging = Region.shared(memory)
        if not device.is_host:  # a GPU takes dense chunks, not scattered host pages
            await in_thread(partial(device.pin, staging, writable=False))
        if not pools or not device.is_host:
            return MappedConnection(self.name, staging)
        base = pools[0].address
        places = _moved({index: Place(*place) for index, place in sender.places}, base)
        bounds = dict.fromkeys(places, (base, base + pools[0].size_bytes))
        geometry = Geometry(request.spec, request.shard, places, bounds, owner=pools[0])
        return MappedConnection(self.name, staging, Mapped(geometry))


def _moved(places: Mapping[int, Place], by_bytes: int) -> dict[int, Place]:
    return {index: place._replace(address=place.address + by_bytes) for index, place in places.items()}
