"""The TCP plane: a few plain sockets for each peer, served with sendfile and received straight into staging."""

from __future__ import annotations

import os
import socket
import struct
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Self

from kvferry.transport.address import Tcp
from kvferry.transport.channel import SILENCE_S
from kvferry.transport.door import knock, read_exactly
from kvferry.transport.memory import SharedMemory

STREAMS = 2
"""Sockets for each peer: one chunk is asked for while another arrives."""

_REQUEST = struct.Struct("<QQ")  # offset, size


class TcpServer:
    """Serves reads of staging, with a thread for each connection, so that a stalled peer blocks only its own."""

    def __init__(self, staging: SharedMemory) -> None:
        self._staging = staging
        self._lock = threading.Lock()
        self._threads: dict[socket.socket, threading.Thread] = {}

    def admit(self, sock: socket.socket) -> None:
        with self._lock:
            self._threads[sock] = threading.Thread(target=self._serve, args=(sock,), name="kvferry-tcp", daemon=True)
            self._threads[sock].start()

    def _serve(self, sock: socket.socket) -> None:
        request = memoryview(bytearray(_REQUEST.size))
        with suppress(OSError):  # the control link is what reports a lost peer
            _tune(sock)
            sock.sendall(b"1")
            while True:
                _fill(sock, request)
                offset, size_bytes = _REQUEST.unpack(request)
                if (end := offset + size_bytes) > self._staging.size_bytes:
                    break
                while offset < end:
                    offset += os.sendfile(sock.fileno(), self._staging.fd, offset, end - offset)
        with self._lock:
            del self._threads[sock]
            sock.close()

    def close(self) -> None:
        """Blocks until the threads have ended, which they do at once."""
        with self._lock:
            threads = list(self._threads.values())
            for sock in self._threads:
                _shut(sock)
        for thread in threads:
            thread.join()


class TcpReader:
    def __init__(self, sockets: list[socket.socket], staging: SharedMemory) -> None:
        self._sockets = sockets
        self._staging = staging.array.data
        self._idle: SimpleQueue[socket.socket] = SimpleQueue()
        self._threads = ThreadPoolExecutor(len(sockets), "kvferry-tcp")
        for sock in sockets:
            _tune(sock)
            self._idle.put(sock)

    @classmethod
    async def connect(cls, address: Tcp, token: bytes, staging: SharedMemory) -> Self:
        with ExitStack() as stack:
            sockets = [stack.enter_context(await knock(address, token)) for _ in range(STREAMS)]
            for sock in sockets:
                await read_exactly(sock, 1)
            reader = cls(sockets, staging)
            stack.pop_all()
        return reader

    def read(self, offset: int, size_bytes: int, into: int) -> Future[None]:
        return self._threads.submit(self._read, offset, self._staging[into : into + size_bytes])

    def _read(self, offset: int, target: memoryview) -> None:
        sock = self._idle.get()
        try:
            sock.sendall(_REQUEST.pack(offset, len(target)))
            _fill(sock, target)
        except OSError:
            _shut(sock)  # its stream is out of step
            raise
        finally:
            self._idle.put(sock)

    def close(self) -> None:
        for sock in self._sockets:
            _shut(sock)
        self._threads.submit(self._release)
        self._threads.shutdown(wait=False)

    def _release(self) -> None:
        """Runs after every read has begun, and closes each socket once its thread has let go of it."""
        sockets = [self._idle.get() for _ in self._sockets]
        for sock in sockets:
            sock.close()
            self._idle.put(sock)


def _tune(sock: socket.socket) -> None:
    sock.setblocking(True)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 3, socket.TCP_KEEPINTVL: 1}
    for option, value in (options | {socket.TCP_USER_TIMEOUT: SILENCE_S * 1000}).items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


def _fill(sock: socket.socket, target: memoryview) -> None:
    while target:
        if not (count := sock.recv_into(target, len(target), socket.MSG_WAITALL)):
            raise ConnectionError("the peer closed the data connection")
        target = target[count:]


def _shut(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
