"""One connection to another engine, tried until it succeeds."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress

import zmq
from zmq.utils.monitor import parse_monitor_message

from kvferry.transport import forks
from kvferry.transport.address import Address, Tcp, connect
from kvferry.transport.channel.sockets import CLOSED, MAX_QUEUED_FRAMES, QUEUE_FULL, ZmqSockets, receive
from kvferry.transport.security import Keys
from kvferry.transport.threads import in_thread

_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
_ASK_S = 1.0  # a refusal takes one round trip


class Dial:
    """ZeroMQ makes the attempts. After each that fails, a name is resolved again, since its host may have moved.

    Raises ZMQError if the process is out of descriptors. `refused` and `lost` may be called from a task.
    """

    def __init__(
        self,
        sockets: ZmqSockets,
        target: Address,
        keys: Keys | None,
        *,
        heard: Callable[[bytes | None], None],
        refused: Callable[[], None],
        lost: Callable[[str], None],
    ) -> None:
        self._sockets, self._keys = sockets, keys
        self._heard, self._refused, self._lost = heard, refused, lost
        self._name = target if isinstance(target, Tcp) and target.ip is None else None
        self._resolved: Address | None = None
        self._held: list[bytes] | None = None if self._name is None else []
        """Frames for a name wait here for a connection: those that ZeroMQ has queued go with their address."""
        self._connected = self._greeted = False
        self._task: asyncio.Task[None] | None = None
        if self._name is None:
            self._open(target)
        else:
            self._task = asyncio.create_task(self._resolve(self._name))

    def send(self, frames: Iterable[bytes]) -> None:
        """Raises ConnectionError."""
        if self._held is None:
            try:
                self._sockets.send(self._socket, frames)
            except ConnectionError as error:
                raise ConnectionError(self._unread_ending() or str(error)) from None
        elif len(self._held) < MAX_QUEUED_FRAMES:
            self._held += frames
        else:
            raise ConnectionError(QUEUE_FULL)

    def close(self, linger_ms: int) -> None:
        if self._task is not None:
            self._task.cancel()
        if linger_ms and self._resolved is not None:
            with suppress(ConnectionError):
                self._release()
        self._close_sockets(linger_ms)

    def _open(self, target: Address) -> None:
        sock = self._socket = self._sockets.open(zmq.DEALER, lambda: self._heard(receive(sock)))
        try:
            self._monitor = self._sockets.monitor(sock, _EVENTS, self._read_event)
        except zmq.ZMQError:
            self._sockets.close(sock)
            raise
        self._resolved = target
        sock.reconnect_ivl, sock.reconnect_ivl_max = 10, 200
        if isinstance(target, Tcp):
            sock.ipv6 = ":" in target.host
        else:
            sock.handshake_ivl = 0  # the peer's loop answers, and may be busy for long. Its death closes the socket.
        if self._keys is not None:
            self._keys.dial(sock)
        forks.claim(sock, target if isinstance(target, Tcp) else target.sockaddr)
        try:
            sock.connect(str(target))
        except zmq.ZMQError:
            self._close_sockets(0)
            raise

    def _close_sockets(self, linger_ms: int) -> None:
        if self._resolved is not None:
            self._resolved = None
            self._sockets.close(self._socket, linger_ms)
            self._sockets.close(self._monitor)

    def _release(self) -> None:
        held, self._held = self._held, None
        if held:
            self.send(held)

    def _next_event(self) -> int:
        event = parse_monitor_message(self._monitor.recv_multipart())["event"]
        self._greeted |= event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        return event

    def _ending(self) -> str:
        return CLOSED if self._greeted else f"{CLOSED} during the handshake; do both sides have the same `secret`?"

    def _unread_ending(self) -> str | None:
        """ZeroMQ refuses a frame after a failed handshake just as when the queue is full. Its monitor knows which."""
        while self._monitor.poll(0):
            if self._next_event() == zmq.EVENT_DISCONNECTED:
                return self._ending()
        return None

    def _read_event(self) -> None:
        event = self._next_event()
        if event == zmq.EVENT_CONNECT_RETRIED:
            if not self._connected and (self._task is None or self._task.done()):
                self._task = asyncio.create_task(self._explain())
        elif event == zmq.EVENT_CONNECTED:
            self._connected = True
            if self._task is not None:
                self._task.cancel()
            try:
                self._release()
            except ConnectionError as error:
                self._lost(str(error))
        elif event == zmq.EVENT_DISCONNECTED:
            self._sockets.drain(self._socket, MAX_QUEUED_FRAMES)  # its last words come first
            self._lost(self._ending())

    async def _resolve(self, name: Tcp) -> None:
        try:
            self._move(await in_thread(name.resolve))
        except OSError as error:
            self._lost(str(error))

    def _move(self, target: Tcp) -> None:
        self._close_sockets(0)
        try:
            self._open(target)
        except zmq.ZMQError as error:
            self._lost(f"can't connect: {error}")

    async def _explain(self) -> None:
        """Find out why an attempt has failed, which ZeroMQ does not say."""
        target = self._resolved
        assert target is not None
        if self._name is not None:
            with suppress(OSError):  # a name may be unknown while its host restarts
                if (moved := await in_thread(self._name.resolve)) != target:
                    self._move(moved)
                    return
        if await _refuses(target):
            self._refused()


async def _refuses(target: Address) -> bool:
    """Whether nothing listens there, as opposed to a full backlog, a silent host or no route."""
    try:
        with socket.socket(target.family) as probe:
            async with asyncio.timeout(_ASK_S):
                await connect(probe, target)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return False
