"""Callers of a Unix socket that has no secret. This answers their DEALERs in ZeroMQ's own framing (RFC 23).

A ROUTER would abort the process if it had no descriptor for one of them.
"""

from __future__ import annotations

import asyncio
import itertools
import socket
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

from kvferry.transport.address import Acceptor, Listener
from kvferry.transport.channel.callers import CallerEvents
from kvferry.transport.channel.sockets import CLOSED, LINGER_MS, MAX_QUEUED_FRAMES, QUEUE_FULL
from kvferry.transport.codec import MAX_FRAME_BYTES

_MORE, _LONG, _COMMAND = 1, 2, 4
_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_MECHANISM = slice(12, 32)
_READY = b"\x05READY\x0bSocket-Type\0\0\0\x06ROUTER"
_READ_BYTES = 1 << 16  # then the loop gets its turn
_POLL_READS = 256


class _Decoder:
    """Takes a stream apart into frames."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._greeted = False
        self._several_parts = False

    def feed(self, more: bytes) -> Iterator[bytes | None]:
        """None stands for a message of several parts. Raises ConnectionError for a stream that can't be read."""
        data = self._data
        data += more
        if not self._greeted:
            whole = len(data) >= len(_GREETING)
            if data[0] != _GREETING[0] or (whole and data[_MECHANISM] != _GREETING[_MECHANISM]):
                raise ConnectionError
            if not whole:
                return
            del data[: len(_GREETING)]
            self._greeted = True
        while data and len(data) >= (start := 9 if (flags := data[0]) & _LONG else 2):
            if (size := int.from_bytes(data[1:start])) > MAX_FRAME_BYTES:
                raise ConnectionError
            if len(data) < start + size:
                return
            frame = bytes(data[start : start + size])
            del data[: start + size]
            if not flags & _COMMAND:
                if not flags & _MORE:
                    yield None if self._several_parts else frame
                self._several_parts = bool(flags & _MORE)


def _encode(frame: bytes, flags: int = 0) -> bytes:
    if len(frame) < 256:
        return bytes((flags, len(frame))) + frame
    return bytes((flags | _LONG,)) + len(frame).to_bytes(8) + frame


class _Caller:
    def __init__(self, sock: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self.socket = sock
        self.decoder = _Decoder()
        self.unsent: deque[bytes | memoryview] = deque()

    def write(self, data: bytes) -> None:
        if len(self.unsent) >= MAX_QUEUED_FRAMES:
            raise ConnectionError(QUEUE_FULL)
        self.unsent.append(data)
        if len(self.unsent) == 1 and not self._flush():
            self._loop.add_writer(self.socket.fileno(), self._writable)

    def close(self) -> None:
        self._loop.remove_reader(self.socket.fileno())
        self._loop.remove_writer(self.socket.fileno())
        self.socket.close()

    def _writable(self) -> None:
        if self._flush():
            self._loop.remove_writer(self.socket.fileno())

    def _flush(self) -> bool:
        unsent = self.unsent
        try:
            while unsent:
                if (count := self.socket.send(unsent[0], socket.MSG_NOSIGNAL)) < len(unsent[0]):
                    unsent[0] = memoryview(unsent[0])[count:]
                else:
                    unsent.popleft()
        except BlockingIOError:
            return False
        except OSError:  # the reader finds the end of the stream, after the caller's last words
            unsent.clear()
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
        return True


class UnixCallers:
    def __init__(self, listener: Listener, events: CallerEvents) -> None:
        self._loop = asyncio.get_running_loop()
        self._events = events
        self._callers: dict[bytes, _Caller] = {}
        self._closing: list[_Caller] = []
        self._numbers = itertools.count()
        self._acceptor = Acceptor(listener, self._admit, own_user=True)

    def send(self, identity: bytes, frames: Iterable[bytes]) -> None:
        if (caller := self._callers.get(identity)) is None:
            raise ConnectionError(CLOSED)
        for frame in frames:
            caller.write(_encode(frame))

    def poll(self) -> None:
        for identity in list(self._callers):
            for _ in range(_POLL_READS):
                if not self._read(identity):
                    break

    def close(self) -> None:
        self._acceptor.close()
        self._closing += self._callers.values()
        self._callers.clear()
        for caller in self._closing:
            self._loop.remove_reader(caller.socket.fileno())

    async def wait_closed(self) -> None:
        deadline_s = self._loop.time() + LINGER_MS / 1000
        try:
            while any(caller.unsent for caller in self._closing) and self._loop.time() < deadline_s:
                await asyncio.sleep(0.005)
        finally:
            while self._closing:
                self._closing.pop().close()

    def _admit(self, sock: socket.socket) -> None:
        identity = next(self._numbers).to_bytes(8)
        caller = self._callers[identity] = _Caller(sock)
        self._loop.add_reader(sock.fileno(), self._read, identity)
        caller.write(_GREETING + _encode(_READY, _COMMAND))

    def _read(self, identity: bytes) -> bool:
        """Whether there may be more."""
        if (caller := self._callers.get(identity)) is None:
            return False
        try:
            if not (data := caller.socket.recv(_READ_BYTES)):
                raise ConnectionError
            for frame in caller.decoder.feed(data):
                self._events.arrived(identity, frame)
        except BlockingIOError:
            return False
        except OSError:
            self._callers.pop(identity).close()
            self._events.left(identity)
        self._events.idle()
        return True
