"""Shared memory: a receiver on the same machine maps the sender's pool, or else its staging."""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial

from kvferry.engine.copy.memory import Mapped, Region
from kvferry.engine.layout.geometry import Geometry, Place
from kvferry.engine.planes.connection import Connection, MappedConnection
from kvferry.engine.planes.plane import Plane
from kvferry.engine.protocol.actions import Attach
from kvferry.transport import codec, shm
from kvferry.transport.address import MAX_PATH_BYTES, Address, Ipc, Listener, parse
from kvferry.transport.auth import AuthListener
from kvferry.transport.codec import Array, Count, Record, Text

_BESIDE = ".fd"
_ABSTRACT = "@kvferry-"


class ShmDescription(Record, frozen=True):
    """`places` are the pool's views by buffer, if the pool can be mapped."""

    token: bytes
    name: Text
    places: Array[tuple[Count, tuple[Count, Count, Count, Count, Count, Count, Count]]]


class ShmPlane(Plane):
    name = "shm"
    maps_pools = True

    async def serve(self, stack: AsyncExitStack) -> bytes:
        pool, control, token = self.setup.pool, self.setup.control, secrets.token_bytes(32)
        # A file beside the control socket reaches whoever that one does, in any network namespace.
        beside = isinstance(control, Ipc) and len(os.fsencode(control.path + _BESIDE)) <= MAX_PATH_BYTES
        name = _BESIDE if beside else _ABSTRACT + secrets.token_hex(12)
        memories = [memory for memory in (self.setup.outbound.memory, pool.memory) if memory is not None]
        self.listener = AuthListener(Listener(_address(name, control)), token, partial(shm.share, memories))
        stack.push_async_callback(self.listener.close)
        places = {} if pool.memory is None else _moved(pool.geometry.places, -pool.memory.address)
        return codec.pack(ShmDescription(token=token, name=name, places=tuple(places.items())))

    async def connect(self, request: Attach, description: bytes) -> Connection:
        sender = codec.unpack(ShmDescription, description)
        try:
            staging, *pools = await shm.attach(_address(sender.name, parse(request.address)), sender.token)
        except OSError as error:
            raise OSError(f"its shared memory is out of reach: {error}") from None
        if not pools or not self.setup.device.is_host:  # a GPU takes dense chunks, not scattered host pages
            return MappedConnection(self.name, Region.shared(staging))
        base = pools[0].address
        places = _moved({index: Place(*place) for index, place in sender.places}, base)
        bounds = dict.fromkeys(places, (base, base + pools[0].size_bytes))
        return MappedConnection(
            self.name, Mapped(Geometry(request.spec, request.shard, places, bounds, owner=pools[0]))
        )


def _moved(places: Mapping[int, Place], by_bytes: int) -> dict[int, Place]:
    return {index: place._replace(address=place.address + by_bytes) for index, place in places.items()}


def _address(name: str, control: Address) -> Ipc:
    if name == _BESIDE and isinstance(control, Ipc):
        return Ipc(control.path + _BESIDE)
    if name.startswith(_ABSTRACT):
        return Ipc(name)
    raise OSError("it is named by a path on the sender's machine")
