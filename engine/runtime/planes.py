"""An engine's data planes: what it offers receivers, and how it reaches a sender's bytes."""

from __future__ import annotations

import asyncio
import os
import secrets
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

from kvferry.engine.layout.geometry import Geometry, Place
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Attach
from kvferry.engine.runtime.copier import Mapped
from kvferry.engine.runtime.device import Device, Region
from kvferry.engine.runtime.options import Transport
from kvferry.transport import codec, shm
from kvferry.transport.address import MAX_PATH_BYTES, Address, Ipc, Listener, Tcp, parse
from kvferry.transport.door import HANDSHAKE_S, Door
from kvferry.transport.memory import SharedMemory
from kvferry.transport.nixl import NixlPlane
from kvferry.transport.plane import Reader
from kvferry.transport.tcp import TcpReader, TcpServer
from kvferry.transport.threads import in_thread

_BESIDE = ".fd"
_ABSTRACT = "@kvferry-"
_WARM_POOL_BYTES = 64 << 20  # a smaller pool's chunks are too few for page faults to matter


class Access(NamedTuple):
    """How to reach a sender's bytes. `places` are its pool's views, if that can be mapped."""

    token: bytes
    shm: str | None
    places: tuple[tuple[int, Place], ...]
    tcp_port: int | None
    nixl: bytes | None


class Inlet(NamedTuple):
    """One sender's bytes: in its pool or its staging, mapped here, or else behind a reader."""

    plane: str
    pool: Mapped | None = None
    staging: Region | None = None
    reader: Reader | None = None


class Incompatible(Exception):
    """The two sides have no plane in common."""


class Planes:
    """Staging has a fixed size. What goes out and what comes in are apart, so neither can starve the other."""

    def __init__(self, pool: KVPool, device: Device, transport: Transport, slot_bytes: int) -> None:
        """Blocks while it allocates."""
        self._pool = pool
        self._device = device
        self._transport = transport
        self._doors: dict[str, Door] = {}
        self._nixl: NixlPlane | None = None
        self._readers: WeakSet[TcpReader] = WeakSet()  # each lives as long as its threads
        self.attached: set[str] = set()
        self.outbound = self._staging(slot_bytes, "out", needed=pool.memory is None or transport in ("tcp", "nixl"))
        self.inbound = self._staging(slot_bytes, "in", needed=transport in ("tcp", "nixl"))

    def _staging(self, slot_bytes: int, name: str, *, needed: bool) -> Region:
        size_bytes = limits.STAGING_CHUNKS * slot_bytes
        if self._transport == "nixl" and self._device.bounce is not None:
            return Region.on_gpu(size_bytes, self._pool.device)
        memory = SharedMemory.create(size_bytes, f"kvferry-staging-{name}")
        if needed and self._pool.nbytes >= _WARM_POOL_BYTES:
            memory.commit(round(limits.WINDOW_CHUNKS + 0.5) * slot_bytes)
        self._device.pin(memory)
        return Region.shared(memory)

    async def open(self, stack: AsyncExitStack, control: Address, data: Tcp | None, *, guarded: bool = False) -> bytes:
        """Start serving until the stack closes, and return what a receiver needs to know.

        Unless the engine is `guarded`, by a secret or by its user's word, NIXL stays on loopback.
        """
        token, staging = secrets.token_bytes(32), self.outbound.memory
        access = Access(token, None, (), None, None)
        if self._transport == "nixl":
            self._nixl = NixlPlane(self.outbound.tensor, self.inbound.tensor, loopback=not guarded)
            stack.push_async_callback(in_thread, self._nixl.close)
            return codec.pack(access._replace(nixl=await in_thread(self._nixl.describe)))
        assert staging is not None
        stack.push_async_callback(self._close_readers)
        if data is not None:
            server, listener = TcpServer(staging), Listener(data)
            stack.push_async_callback(in_thread, server.close)
            self._doors["tcp"] = Door(listener, token, server.admit)
            stack.push_async_callback(self._doors["tcp"].close)
            assert isinstance(listener.address, Tcp)
            access = access._replace(tcp_port=listener.address.port)
        if self._transport != "tcp":
            # A file beside the control socket reaches whoever that one does, in any network namespace.
            beside = isinstance(control, Ipc) and len(os.fsencode(control.path + _BESIDE)) <= MAX_PATH_BYTES
            name = _BESIDE if beside else _ABSTRACT + secrets.token_hex(12)
            memories = [staging] if self._pool.memory is None else [staging, self._pool.memory]
            self._doors["shm"] = Door(Listener(_shm_address(name, control)), token, partial(shm.share, memories))
            stack.push_async_callback(self._doors["shm"].close)
            access = access._replace(shm=name, places=self._places())
        return codec.pack(access)

    async def _close_readers(self) -> None:
        for reader in list(self._readers):
            reader.close()
            await in_thread(reader.join)

    def _places(self) -> tuple[tuple[int, Place], ...]:
        if (memory := self._pool.memory) is None:
            return ()
        places = self._pool.geometry.places.items()
        return tuple((index, place._replace(address=place.address - memory.address)) for index, place in places)

    def release(self) -> None:
        del self.outbound, self.inbound
        self._nixl = None

    def served(self) -> set[str]:
        """The planes that receivers have come in by."""
        return {name for name, door in self._doors.items() if door.admitted}

    def refused(self) -> int:
        return sum(door.refused for door in self._doors.values())

    async def attach(self, request: Attach) -> Inlet:
        """Open the best plane that really reaches this sender. Raises Incompatible, PeerError or OSError."""
        access, address = codec.unpack(Access, request.access), parse(request.address)
        tcp = access.tcp_port is not None and self._transport in ("auto", "tcp")
        async with asyncio.timeout(HANDSHAKE_S):
            if self._nixl is not None and access.nixl is not None:
                return Inlet("nixl", reader=self._nixl.reader(access.nixl))
            if access.shm is not None and self._transport in ("auto", "shm"):
                try:
                    return self._map(request, access, await shm.attach(_shm_address(access.shm, address), access.token))
                except OSError as error:
                    if not tcp:
                        raise OSError(f"its shared memory is out of reach: {error}") from None
            if tcp and access.tcp_port is not None and self.inbound.memory is not None:
                data = Tcp(address.host if isinstance(address, Tcp) else "127.0.0.1", access.tcp_port)
                self._readers.add(reader := await TcpReader.connect(data, access.token, self.inbound.memory))
                return Inlet("tcp", reader=reader)
        offered = [name for name, way in (("shm", access.shm), ("tcp", access.tcp_port), ("nixl", access.nixl)) if way]
        raise Incompatible(f"transport is {self._transport!r} on the receiver, and the sender offers {offered}")

    def _map(self, request: Attach, access: Access, memories: list[SharedMemory]) -> Inlet:
        staging, *pools = memories
        if not pools or self._device.bounce is not None:  # a GPU takes dense chunks, not scattered host pages
            return Inlet("shm", staging=Region.shared(staging))
        base = pools[0].address
        places = {index: place._replace(address=base + place.address) for index, place in access.places}
        bounds = dict.fromkeys(places, (base, base + pools[0].size_bytes))
        return Inlet("shm", pool=Mapped(Geometry(request.spec, request.shard, places, bounds, owner=pools[0])))


def _shm_address(name: str, control: Address) -> Ipc:
    if name == _BESIDE and isinstance(control, Ipc):
        return Ipc(control.path + _BESIDE)
    if name.startswith(_ABSTRACT):
        return Ipc(name)
    raise OSError("it is named by a path on the sender's machine")
