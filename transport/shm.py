"""The shared-memory plane: a local peer of the same user gets read-only descriptors, and copies for itself."""

from __future__ import annotations

import os
import socket
import struct
from array import array
from collections.abc import Sequence
from contextlib import ExitStack

from kvferry.transport.address import Ipc
from kvferry.transport.auth import connect_with_token, readable
from kvferry.transport.memory import SharedMemory

_MAX_FDS = 2
_CREDENTIALS = struct.Struct("iII")


def share(memories: Sequence[SharedMemory], sock: socket.socket) -> None:
    """Send the memories to a caller that has proved its token, and close its connection."""
    with sock, ExitStack() as stack:
        _require_same_user(sock)
        fds = []
        for memory in memories:
            fds.append(memory.open_read_only())
            stack.callback(os.close, fds[-1])
        socket.send_fds(sock, [b"1"], fds)


async def attach(address: Ipc, token: bytes) -> list[SharedMemory]:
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
