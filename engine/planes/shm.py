"""Shared memory: a receiver of the same machine and user maps the sender's pool, or else its staging, read-only."""

from __future__ import annotations

import os
import secrets
import socket
import struct
from array import array
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from functools import partial

from kvferry.engine.copy.memory import Mapped, Region
from kvferry.engine.layout.geometry import Geometry, Place
from kvferry.engine.planes.connection import Connection, MappedConnection
from kvferry.engine.planes.plane import Plane
from kvferry.engine.protocol.actions import Attach
from kvferry.transport import codec
from kvferry.transport.address import MAX_PATH_BYTES, Address, Ipc, Listener, parse
from kvferry.transport.auth import AuthListener, connect_with_token, readable
from kvferry.transport.codec import Array, Count, Record, Text
from kvferry.transport.memory import SharedMemory

_BESIDE = ".fd"
_ABSTRACT = "@kvferry-"
_MAX_FDS = 2
_CREDENTIALS = struct.Struct("iII")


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
        self.listener = AuthListener(Listener(_address(name, control)), token, partial(_share, memories))
        stack.push_async_callback(self.listener.close)
        places = {} if pool.memory is None else _moved(pool.geometry.places, -pool.memory.address)
        return codec.pack(ShmDescription(token=token, name=name, places=tuple(places.items())))

    async def connect(self, request: Attach, description: bytes) -> Connection:
        sender = codec.unpack(ShmDescription, description)
        try:
            staging, *pools = await _attach(_address(sender.name, parse(request.address)), sender.token)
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


def _share(memories: Sequence[SharedMemory], sock: socket.socket) -> None:
    """Send the memories to a caller that has proved its token, and close its connection."""
    with sock, ExitStack() as stack:
        _require_same_user(sock)
        fds = []
        for memory in memories:
            fds.append(memory.open_read_only())
            stack.callback(os.close, fds[-1])
        socket.send_fds(sock, [b"1"], fds)


async def _attach(address: Ipc, token: bytes) -> list[SharedMemory]:
    """Map what the peer at this address shares. Raises OSError if it is on another machine, or another user's."""
    with await connect_with_token(address, token) as sock:
        _require_same_user(sock)
        await readable(sock)
        # socket.recv_fds ignores its flags, and a descriptor must not leak into the host's children.
        _, extras, _, _ = sock.recvmsg(1, socket.CMSG_LEN(4 * _MAX_FDS), socket.MSG_CMSG_CLOEXEC)
    fds = [fd for _, kind, data in extras if kind == socket.SCM_RIGHTS for fd in array("i", data)]
    try:
        if not fds:
            raise ConnectionError("the peer shared no memory")
        return [SharedMemory(os.dup(fd), writable=False) for fd in fds]
    finally:
        for fd in fds:
            os.close(fd)


def _require_same_user(sock: socket.socket) -> None:
    _, uid, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if uid != os.geteuid():
        raise PermissionError(f"the peer runs as user {uid}")
