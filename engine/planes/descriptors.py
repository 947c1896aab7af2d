"""Passes file descriptors of memory to a receiver of the same machine and user, once it has proved its token."""

from __future__ import annotations

import os
import secrets
import socket
import struct
from array import array
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial

from kvferry.engine.planes.plane import Elsewhere
from kvferry.transport.address import MAX_PATH_BYTES, Address, Ipc, Listener
from kvferry.transport.auth import AuthListener, connect_with_token, readable
from kvferry.transport.codec import Record, Text

_ABSTRACT = "@kvferry-"
_MAX_FDS = 2
_CREDENTIALS = struct.Struct("iII")


class DescriptorSocket(Record, frozen=True):
    """Where a sender hands its descriptors out. `name` is abstract, or empty for a file beside its control socket."""

    token: bytes
    name: Text


def serve(control: Address, suffix: str, openers: Sequence[Callable[[], int]]) -> tuple[AuthListener, DescriptorSocket]:
    """Each caller gets a new descriptor from each opener."""
    # A file beside the control socket reaches whoever that one does, in any network namespace.
    beside = isinstance(control, Ipc) and len(os.fsencode(control.path + suffix)) <= MAX_PATH_BYTES
    where = DescriptorSocket(secrets.token_bytes(32), "" if beside else _ABSTRACT + secrets.token_hex(12))
    return AuthListener(Listener(_address(where, control, suffix)), where.token, partial(_share, openers)), where


@asynccontextmanager
async def fetch(where: DescriptorSocket, control: Address, suffix: str) -> AsyncIterator[list[int]]:
    """The sender's descriptors, which are closed afterwards. Raises OSError."""
    try:
        sock = await connect_with_token(_address(where, control, suffix), where.token)
    except (ConnectionRefusedError, FileNotFoundError) as error:
        raise Elsewhere(str(error)) from None
    with sock:
        _require_same_user(sock)
        await readable(sock)
        # socket.recv_fds ignores its flags, and a descriptor must not leak into the host's children.
        _, extras, _, _ = sock.recvmsg(1, socket.CMSG_LEN(4 * _MAX_FDS), socket.MSG_CMSG_CLOEXEC)
    fds = [fd for _, kind, data in extras if kind == socket.SCM_RIGHTS for fd in array("i", data)]
    try:
        if not fds:
            raise ConnectionError("the peer shared no memory")
        yield fds
    finally:
        for fd in fds:
            os.close(fd)


def _address(where: DescriptorSocket, control: Address, suffix: str) -> Ipc:
    if not where.name and isinstance(control, Ipc):
        return Ipc(control.path + suffix)
    if where.name.startswith(_ABSTRACT):
        return Ipc(where.name)
    raise Elsewhere("it is named by a path on the sender's machine")


def _share(openers: Sequence[Callable[[], int]], sock: socket.socket) -> None:
    with sock, ExitStack() as stack:
        _require_same_user(sock)
        fds = []
        for open_one in openers:
            fds.append(open_one())
            stack.callback(os.close, fds[-1])
        socket.send_fds(sock, [b"1"], fds)


def _require_same_user(sock: socket.socket) -> None:
    _, uid, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if uid != os.geteuid():
        raise PermissionError(f"the peer runs as user {uid}")
