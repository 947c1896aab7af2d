"""The TCP plane: a few plain sockets for each peer, served with sendfile and received straight into staging."""

from __future__ import annotations

import os
import socket
import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Self

import torch

from kvferry.transport.address import Tcp
from kvferry.transport.auth import connect_with_token, read_exactly
from kvferry.transport.channel import SILENCE_S
from kvferry.transport.memory import SharedMemory

STREAMS = 2
"""Sockets for each peer: one chunk is asked for while another arrives."""

_REQUEST = struct.Struct("<QQ")  # offset, size
_GULP_BYTES = 512 << 10  # saves a tenth of both sides' CPU time over loopback


class TcpServer:
    """Serves reads of staging, with a thread for each connection, so that a stalled peer blocks only its own."""

    def __init__(self, staging: SharedMemory) -> None:
        self._staging = staging
        self._lock = threading.Lock()
        self._threads: dict[socket.socket, threading.Thread] = {}

    def admit(self, sock: socket.socket) -> None:
        with self._lock:
            try:
                self._threads[sock] = _start(self._serve, sock)
            except OSError:
                sock.close()
                raise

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
    """A `StagingReader`, with a thread for each socket."""

    def __init__(self, sockets: list[socket.socket], staging: SharedMemory) -> None:
        self._sockets = sockets
        self._staging = staging  # most reads land there, so it must outlive the threads
        self._reads: SimpleQueue[tuple[int, memoryview, Future[None]] | None] = SimpleQueue()
        for sock in sockets:
            _tune(sock)
        self._threads: list[threading.Thread] = []
        try:
            for sock in sockets:
                self._threads.append(_start(self._serve, sock))
        except OSError:
            self.close()
            raise

    @classmethod
    async def connect(cls, address: Tcp, token: bytes, staging: SharedMemory) -> Self:
        with ExitStack() as stack:
            try:
                sockets = [stack.enter_context(await connect_with_token(address, token)) for _ in range(STREAMS)]
                for sock in sockets:
                    await read_exactly(sock, 1)
            except OSError as error:
                raise OSError(f"its data port at {address} is out of reach: {error}") from None
            reader = cls(sockets, staging)
            stack.pop_all()
        return reader

    def read(self, offset: int, into: torch.Tensor) -> Future[None]:
        future: Future[None] = Future()
        if self._sockets:
            self._reads.put((offset, into.numpy().data, future))
        else:
            future.set_exception(ConnectionError("the link is closed"))
        return future

    def close(self) -> None:
        sockets, self._sockets = self._sockets, []
        for sock in sockets:
            _shut(sock)
        for _ in sockets:  # only now may a thread close its socket
            self._reads.put(None)

    def join(self) -> None:
        """After `close`, block until the threads have closed their sockets, which they do at once."""
        for thread in self._threads:
            thread.join()

    def _serve(self, sock: socket.socket) -> None:
        with sock:
            for offset, target, future in iter(self._reads.get, None):
                if future.set_running_or_notify_cancel():
                    try:
                        sock.sendall(_REQUEST.pack(offset, len(target)))
                        _fill_in_gulps(sock, target)
                    except OSError as error:
                        _shut(sock)  # its stream is out of step
                        future.set_exception(error.with_traceback(None))
                    else:
                        future.set_result(None)
                del target, future  # or spare memory would stay until the next read


def _start(serve: Callable[[socket.socket], None], sock: socket.socket) -> threading.Thread:
    thread = threading.Thread(target=serve, args=(sock,), name="kvferry-tcp", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise OSError(f"there is no thread for a data connection: {error}") from None
    return thread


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


def _fill_in_gulps(sock: socket.socket, target: memoryview) -> None:
    """Wake for each gulp, not each packet. The last is read without the threshold, which it might never reach."""
    if len(target) > 2 * _GULP_BYTES:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _GULP_BYTES)
        _fill(sock, target[:-_GULP_BYTES])
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        target = target[-_GULP_BYTES:]
    _fill(sock, target)


def _shut(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
