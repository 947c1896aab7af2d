"""Control links over ZeroMQ: one ROUTER for the peers that call in, and one DEALER for each that is dialled.

A link is one connection. When it drops it is reported lost and never comes back, although ZeroMQ would
quietly reconnect. Sockets are read straight from the loop's selector: a round trip costs no task or future.
"""

from __future__ import annotations

import asyncio
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, Protocol, TypeVar

import zmq
from zmq.utils.monitor import parse_monitor_message

from kvferry.transport import forks
from kvferry.transport.address import Address, Ipc, Listener, Tcp, parse
from kvferry.transport.codec import MAX_FRAME_BYTES, Codec, M, PeerError, VersionError
from kvferry.transport.security import ZAP_ADDRESS, Keys
from kvferry.transport.threads import in_thread

SILENCE_S = 15
"""A TCP peer whose kernel does not answer for this long is lost. The probes are the kernel's, and cost no CPU here."""

MAX_QUEUED_FRAMES = 1 << 16

_FRAMES_PER_TURN = 64  # then the loop gets its turn
_LINGER_MS = 300
_START_DESCRIPTORS = 12
_PROBE_GAPS_S = 0.0, 0.02, 0.1, 0.4, 1.5
# Plain ints: arithmetic on pyzmq's enums costs more than the calls themselves.
_EVENTS, _POLLIN, _NOBLOCK, _RCVMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.RCVMORE)
_FIRST_PART = int(zmq.NOBLOCK | zmq.SNDMORE)

Heard = TypeVar("Heard", contravariant=True)
Socket = zmq.Socket[bytes]


class Events(Protocol[Heard]):
    def heard(self, link: int, messages: Sequence[Heard]) -> None: ...

    def lost(self, link: int, detail: str, *, compatible: bool) -> None: ...

    def other_version(self, link: int | None, error: VersionError) -> Iterable[bytes]:
        """The frames with which to answer one of another version. `link` is None if the peer called in."""

    def idle(self) -> None:
        """The reports are over for now: a good time to act on them."""


@dataclass
class _Dialled(Generic[M]):
    socket: Socket
    monitor: Socket
    greeted: bool = False
    resolving: asyncio.Task[None] | None = None
    backlog: list[M] = field(default_factory=list)


class ControlSockets(Generic[M]):
    """Accepted links are numbered from 1 upwards. The caller numbers the ones it dials, below zero."""

    def __init__(self, codec: Codec[M], events: Events[M], listener: Listener, keys: Keys | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._codec = codec
        self._events = events
        self._listener = listener
        self._keys = keys
        _require_descriptors(listener)
        self._context: zmq.Context[Socket] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 1 << 14)
        self._readers: dict[Socket, Callable[[], object]] = {}
        self._dialled: dict[int, _Dialled[M]] = {}
        self._links: dict[bytes, int] = {}
        self._identities: dict[int, bytes] = {}
        self._numbers = itertools.count(1)
        self._next_probe: asyncio.Handle | None = None
        self.frames_dropped = 0
        try:
            self._listen(listener, keys)
        except zmq.ZMQError as error:
            for sock in list(self._readers):
                self._close(sock, 0)
            self._context.term()
            raise OSError(error.errno, f"can't listen at {listener.address}: {error.strerror}") from None

    def _listen(self, listener: Listener, keys: Keys | None) -> None:
        self._router = router = self._socket(zmq.ROUTER, self._read_router)
        router.router_mandatory = True
        if keys is not None:
            keys.serve(router)
            gate = self._socket(zmq.REP, lambda: gate.send_multipart(keys.answer(gate.recv_multipart())))
            gate.bind(ZAP_ADDRESS)
            self._drain(gate)
        if isinstance(listener.address, Ipc) and listener.address.abstract:  # it has no file mode to guard it
            router.set(zmq.IPC_FILTER_UID, os.getuid())
        self._monitor = self._watch(router, zmq.EVENT_DISCONNECTED, self._read_disconnect)
        router.ipv6 = isinstance(listener.address, Tcp) and ":" in listener.address.host
        router.set(zmq.USE_FD, listener.socket.fileno())
        router.bind(str(listener.address))
        listener.socket.detach()
        self._drain(router)

    def dial(self, link: int, address: str) -> None:
        sock, events = None, zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
        try:
            sock = self._socket(zmq.DEALER, partial(self._read_dealer, link))
            self._dialled[link] = _Dialled(sock, self._watch(sock, events, partial(self._read_event, link)))
        except zmq.ZMQError as error:  # the process is out of descriptors, which may pass
            if sock is not None:
                self._close(sock, 0)
            self._events.lost(link, f"can't connect: {error}", compatible=True)
            return
        sock.reconnect_ivl, sock.reconnect_ivl_max = 10, 200
        if self._keys is not None:
            self._keys.dial(sock)
        try:
            target = parse(address)
            if isinstance(target, Tcp) and target.ip is None:
                self._dialled[link].resolving = self._loop.create_task(self._resolve(link, target))
            else:
                self._connect(sock, target)
        except (ValueError, zmq.ZMQError) as error:
            self.cut(link, f"can't connect: {error}")

    async def _resolve(self, link: int, target: Tcp) -> None:
        dialled = self._dialled[link]
        try:
            self._connect(dialled.socket, await in_thread(target.resolve))
        except (OSError, zmq.ZMQError) as error:
            self.cut(link, str(error))
            self._events.idle()
        else:
            dialled.resolving = None
            self.send(link, dialled.backlog)

    def _connect(self, sock: Socket, target: Address) -> None:
        sock.ipv6 = isinstance(target, Tcp) and ":" in target.host
        forks.claim(sock, target if isinstance(target, Tcp) else target.sockaddr)
        sock.connect(str(target))

    def send(self, link: int, messages: Sequence[M]) -> None:
        """Never blocks. A link that can't take the messages is cut, so nothing is dropped in silence."""
        dialled, identity = self._dialled.get(link), self._identities.get(link)
        if dialled is None and identity is None:
            return
        if dialled is not None and dialled.resolving is not None:
            dialled.backlog += messages
            return
        sock = self._router if dialled is None else dialled.socket
        try:
            for frame in self._codec.encode(messages):
                if identity is not None:
                    sock.send(identity, _FIRST_PART)
                sock.send(frame, _NOBLOCK)
        except zmq.Again:
            self.cut(link, f"it has left {MAX_QUEUED_FRAMES} frames unread, or is gone")
        except zmq.ZMQError:
            self.cut(link, "the connection closed")
        if self._readable(sock):  # a send can swallow the selector's one notice of an arrival
            self._loop.call_soon(self._drain, sock)

    def cut(self, link: int, detail: str, *, compatible: bool = True) -> None:
        """Close a link and report it lost."""
        if link in self._dialled or link in self._identities:
            self.hangup(link)
            self._events.lost(link, detail, compatible=compatible)

    def hangup(self, link: int, linger_ms: int = 0) -> None:
        if (identity := self._identities.pop(link, None)) is not None:
            del self._links[identity]
        elif (dialled := self._dialled.pop(link, None)) is not None:
            if dialled.resolving is not None:
                dialled.resolving.cancel()
            self._close(dialled.socket, linger_ms)
            self._close(dialled.monitor, 0)

    def poll(self) -> None:
        """Report what has arrived, without waiting for the selector."""
        for sock in list(self._readers):
            self._drain(sock, MAX_QUEUED_FRAMES)

    async def close(self) -> None:
        """Give the last frames a moment to leave, then free everything."""
        if self._next_probe is not None:
            self._next_probe.cancel()
        for link in list(self._dialled):
            self.hangup(link, _LINGER_MS)
        self._identities.clear()
        for sock in list(self._readers):
            self._close(sock, _LINGER_MS)
        self._listener.close()
        await in_thread(self._context.term)

    def _socket(self, kind: int, read_one: Callable[[], object]) -> Socket:
        sock = self._context.socket(kind)
        sock.linger, sock.maxmsgsize, sock.sndhwm, sock.rcvhwm = 0, MAX_FRAME_BYTES, MAX_QUEUED_FRAMES, 256
        sock.tcp_keepalive, sock.tcp_keepalive_idle, sock.tcp_keepalive_intvl = 1, 3, 1
        sock.tcp_maxrt, sock.connect_timeout = SILENCE_S * 1000, 2000
        self._readers[sock] = read_one
        self._loop.add_reader(sock.fileno(), self._drain, sock)
        return sock

    def _watch(self, sock: Socket, events: int, read_one: Callable[[], object]) -> Socket:
        address = f"inproc://monitor-{next(self._numbers)}"
        sock.monitor(address, events)
        monitor = self._socket(zmq.PAIR, read_one)
        monitor.rcvhwm = 0  # ZeroMQ's own thread would block on a full monitor
        monitor.connect(address)
        self._loop.call_soon(self._drain, monitor)
        return monitor

    def _close(self, sock: Socket, linger_ms: int) -> None:
        del self._readers[sock]
        forks.release(sock)
        self._loop.remove_reader(sock.fileno())
        sock.disable_monitor()  # ZeroMQ's own thread would block on a monitor that has no reader
        sock.close(linger_ms)

    def _readable(self, sock: Socket) -> bool:
        return sock in self._readers and bool(sock.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    def _drain(self, sock: Socket, most: int = _FRAMES_PER_TURN) -> None:
        count = 0
        while self._readable(sock):
            if count == most:
                self._loop.call_soon(self._drain, sock)
                break
            self._readers[sock]()
            count += 1
        if count:
            self._events.idle()

    def _decode(self, sock: Socket) -> list[M]:
        frame, parts = sock.recv(_NOBLOCK), 1
        while sock.get(_RCVMORE):
            sock.recv(_NOBLOCK)
            parts += 1
        if parts > 1:
            raise PeerError("a frame has one part")
        return self._codec.decode(frame)

    def _read_router(self) -> None:
        identity = self._router.recv(_NOBLOCK)
        link = self._links.get(identity)
        try:
            messages = self._decode(self._router)
        except PeerError as error:
            self.frames_dropped += 1
            if isinstance(error, VersionError) and link is None:
                self._answer(self._router, [identity], self._events.other_version(None, error))
            return
        self._events.heard(link or self._accept(identity), messages)

    def _accept(self, identity: bytes) -> int:
        link = self._links[identity] = next(self._numbers)
        self._identities[link] = identity
        return link

    def _read_dealer(self, link: int) -> None:
        try:
            messages = self._decode(self._dialled[link].socket)
        except VersionError as error:
            self.frames_dropped += 1
            self._answer(self._dialled[link].socket, [], self._events.other_version(link, error))
            self.hangup(link, _LINGER_MS)
            self._events.lost(link, f"it sent a bad frame: {error}", compatible=False)
        except PeerError as error:
            self.frames_dropped += 1
            self.cut(link, f"it sent a bad frame: {error}")
        else:
            self._events.heard(link, messages)

    def _answer(self, sock: Socket, envelope: list[bytes], frames: Iterable[bytes]) -> None:
        with suppress(zmq.ZMQError):  # it has gone
            for frame in frames:
                sock.send_multipart([*envelope, frame], _NOBLOCK)

    def _read_event(self, link: int) -> None:
        dialled = self._dialled[link]
        if parse_monitor_message(dialled.monitor.recv_multipart())["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            dialled.greeted = True
            return
        self._drain(dialled.socket, MAX_QUEUED_FRAMES)  # its last words come first
        hint = "" if dialled.greeted else " during the handshake; do both sides have the same `secret`?"
        self.cut(link, f"the connection closed{hint}")

    def _read_disconnect(self) -> None:
        """A ROUTER does not say who left. A send to that peer fails, once its last frames have been read."""
        self._monitor.recv_multipart()
        self._probe_after(_PROBE_GAPS_S)

    def _probe_after(self, gaps_s: Sequence[float]) -> None:
        """One at a time, so that a stall can't spend them all before ZeroMQ's own thread has caught up."""
        if self._next_probe is not None:
            self._next_probe.cancel()
        self._next_probe = self._loop.call_later(gaps_s[0], self._probe, gaps_s[1:]) if gaps_s else None

    def _probe(self, gaps_s: Sequence[float]) -> None:
        self._probe_after(gaps_s)
        self._drain(self._router, MAX_QUEUED_FRAMES)
        for link in list(self._identities):
            self.send(link, [])
        self._events.idle()


def _require_descriptors(listener: Listener) -> None:
    """ZeroMQ aborts the whole process if they run out while it starts its threads."""
    with ExitStack() as spares:
        try:
            for _ in range(_START_DESCRIPTORS):
                spares.enter_context(listener.socket.dup())
        except OSError as error:
            raise OSError(error.errno, f"can't listen at {listener.address}: {error.strerror}") from None
