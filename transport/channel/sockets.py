"""ZeroMQ sockets that are read straight from the loop's selector: a round trip costs no task or future."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterable

import zmq

from kvferry.transport import forks
from kvferry.transport.codec import MAX_FRAME_BYTES
from kvferry.transport.threads import in_thread

MAX_QUEUED_FRAMES = 1 << 16
LINGER_MS = 300
"""How long a close gives the last frames to leave."""

QUEUE_FULL = f"it has left {MAX_QUEUED_FRAMES} frames unread, or is gone"
CLOSED = "the connection closed"

_FRAMES_PER_TURN = 64  # then the loop gets its turn
# Plain ints: arithmetic on pyzmq's enums costs more than the calls themselves.
_EVENTS, _POLLIN, _NOBLOCK, _RCVMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.RCVMORE)
_FIRST_PART = int(zmq.NOBLOCK | zmq.SNDMORE)

Socket = zmq.Socket[bytes]


class ZmqSockets:
    """One context's sockets. `idle` is called after each run of reads."""

    def __init__(self, idle: Callable[[], None], silence_s: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._idle = idle
        self._silence_s = silence_s
        self._context: zmq.Context[Socket] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 1 << 14)
        self._readers: dict[Socket, Callable[[], object]] = {}
        self._numbers = itertools.count()
        self._context.socket(zmq.PAIR).close()  # starts ZeroMQ's threads now, while there are descriptors for them

    def open(self, kind: int, read_one: Callable[[], object]) -> Socket:
        sock = self._context.socket(kind)
        sock.linger, sock.maxmsgsize, sock.sndhwm, sock.rcvhwm = 0, MAX_FRAME_BYTES, MAX_QUEUED_FRAMES, 256
        sock.tcp_keepalive, sock.tcp_keepalive_idle, sock.tcp_keepalive_intvl = 1, 3, 1
        sock.tcp_maxrt, sock.connect_timeout = self._silence_s * 1000, 2000
        self._readers[sock] = read_one
        self._loop.add_reader(sock.fileno(), self.drain, sock)
        return sock

    def monitor(self, sock: Socket, events: int, read_one: Callable[[], object]) -> Socket:
        address = f"inproc://monitor-{next(self._numbers)}"
        monitor = self.open(zmq.PAIR, read_one)  # first, so that ZeroMQ never has events and no reader
        monitor.rcvhwm = 0  # ZeroMQ's own thread would block on a full monitor
        try:
            sock.monitor(address, events)
        except zmq.ZMQError:
            self.close(monitor)
            raise
        monitor.connect(address)
        self._loop.call_soon(self.drain, monitor)
        return monitor

    def send(self, sock: Socket, frames: Iterable[bytes], identity: bytes | None = None) -> None:
        """Never blocks. Raises ConnectionError if a frame can't be queued."""
        try:
            for frame in frames:
                if identity is not None:
                    sock.send(identity, _FIRST_PART)
                sock.send(frame, _NOBLOCK)
        except zmq.ZMQError as error:
            raise ConnectionError(QUEUE_FULL if isinstance(error, zmq.Again) else CLOSED) from None
        finally:
            if self._readable(sock):  # a send can swallow the selector's one notice of an arrival
                self._loop.call_soon(self.drain, sock)

    def drain(self, sock: Socket, most: int = _FRAMES_PER_TURN) -> None:
        count = 0
        while self._readable(sock):
            if count == most:
                self._loop.call_soon(self.drain, sock)
                break
            self._readers[sock]()
            count += 1
        if count:
            self._idle()

    def poll(self) -> None:
        for sock in list(self._readers):
            self.drain(sock, MAX_QUEUED_FRAMES)

    def close(self, sock: Socket, linger_ms: int = 0) -> None:
        del self._readers[sock]
        forks.release(sock)
        self._loop.remove_reader(sock.fileno())
        sock.disable_monitor()  # ZeroMQ's own thread would block on a monitor that has no reader
        sock.close(linger_ms)

    def close_all(self, linger_ms: int) -> None:
        for sock in list(self._readers):
            self.close(sock, linger_ms)

    def abandon(self) -> None:
        """For a start that has failed."""
        self.close_all(0)
        self._context.term()

    async def wait_closed(self) -> None:
        await in_thread(self._context.term)

    def _readable(self, sock: Socket) -> bool:
        return sock in self._readers and bool(sock.get(_EVENTS) & _POLLIN)  # type: ignore[operator]


def receive(sock: Socket) -> bytes | None:
    """The rest of the next message, or None if that has several parts."""
    frame: bytes | None = sock.recv(_NOBLOCK)
    while sock.get(_RCVMORE):
        sock.recv(_NOBLOCK)
        frame = None
    return frame
