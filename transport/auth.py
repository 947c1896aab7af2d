"""Connections to a data plane. A caller must prove that it has the token, which travels on the control link only."""

from __future__ import annotations

import asyncio
import hmac
import secrets
import socket
from collections.abc import Callable

from kvferry.transport.address import Acceptor, Address, Ipc, Listener, connect
from kvferry.transport.threads import in_thread

HANDSHAKE_S = 10.0
MAX_CALLERS = 256
"""Unproven connections. Another one pushes out the oldest."""

_NONCE_BYTES = _PROOF_BYTES = 32


class AuthListener:
    """Hands each proven connection to `admit`, which then owns it."""

    def __init__(self, listener: Listener, token: bytes, admit: Callable[[socket.socket], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        self._token = token
        self._admit = admit
        self._callers: dict[asyncio.Task[None], socket.socket] = {}
        self.admitted = 0
        self.refused = 0
        self._acceptor = Acceptor(listener, self._accept, own_user=False)

    def _accept(self, sock: socket.socket) -> None:
        if len(self._callers) >= MAX_CALLERS:
            min(self._callers, key=asyncio.Task.cancelling).cancel()
        task = self._loop.create_task(self._challenge(sock))
        self._callers[task] = sock
        task.add_done_callback(lambda task: self._callers.pop(task).close())

    async def _challenge(self, sock: socket.socket) -> None:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                await self._loop.sock_sendall(sock, nonce)
                proof = await read_exactly(sock, _PROOF_BYTES)
            if not hmac.compare_digest(proof, hmac.digest(self._token, nonce, "sha256")):
                raise PermissionError
            self._admit(sock.dup())
            self.admitted += 1
        except OSError:
            self.refused += 1

    async def close(self) -> None:
        self._acceptor.close()
        self._listener.close()
        for task in self._callers:
            task.cancel()
        await asyncio.gather(*self._callers, return_exceptions=True)
        del self._admit  # it holds the memory that was on offer


async def connect_with_token(address: Address, token: bytes) -> socket.socket:
    """A non-blocking connection to a peer's AuthListener, or OSError. The caller sets the time limit."""
    loop = asyncio.get_running_loop()
    if not isinstance(address, Ipc) and address.ip is None:
        address = await in_thread(address.resolve)
    sock = socket.socket(address.family)
    try:
        await connect(sock, address)
        await loop.sock_sendall(sock, hmac.digest(token, await read_exactly(sock, _NONCE_BYTES), "sha256"))
    except BaseException:
        sock.close()
        raise
    return sock


async def readable(sock: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sock.fileno())


async def read_exactly(sock: socket.socket, size_bytes: int) -> bytes:
    data = b""
    while len(data) < size_bytes:
        await readable(sock)
        if not (part := sock.recv(size_bytes - len(data))):
            raise ConnectionError("the peer closed the data connection")
        data += part
    return data
