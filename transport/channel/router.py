"""Callers that ZeroMQ serves: those over TCP, and those that must prove a secret."""

from __future__ import annotations

import asyncio
import select
import socket
from collections.abc import Iterable, Sequence

import zmq
from zmq.utils.monitor import parse_monitor_message

from kvferry.transport.address import REST_S, Listener, Tcp
from kvferry.transport.channel.callers import CallerEvents
from kvferry.transport.channel.relay import Relay
from kvferry.transport.channel.sockets import MAX_QUEUED_FRAMES, ZmqSockets, receive
from kvferry.transport.security import ZAP_ADDRESS, Keys

_PROBE_GAPS_S = 0.0, 0.02, 0.1, 0.4, 1.5
_SPARE_DESCRIPTORS = 8
_EVENTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_WRONG_SECRET = zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC, zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH


class RouterCallers:
    """Raises ZMQError or OSError."""

    def __init__(self, sockets: ZmqSockets, listener: Listener, keys: Keys | None, events: CallerEvents) -> None:
        self._loop = asyncio.get_running_loop()
        self._sockets, self._events = sockets, events
        self._next_probe: asyncio.Handle | None = None
        self._router = router = sockets.open(zmq.ROUTER, lambda: events.arrived(router.recv(), receive(router)))
        router.router_mandatory = True
        if keys is not None:
            keys.serve(router)
            gate = sockets.open(zmq.REP, lambda: gate.send_multipart(keys.answer(gate.recv_multipart())))
            gate.bind(ZAP_ADDRESS)
            sockets.drain(gate)
        self._monitor = sockets.monitor(router, _EVENTS, self._read_event)
        self._relay = self._spares = None
        if isinstance(listener.address, Tcp):
            router.ipv6 = ":" in listener.address.host
            router.set(zmq.USE_FD, listener.socket.fileno())
            own = listener.socket.dup()
            router.bind(str(listener.address))
            listener.socket.detach()
            self._spares = _Spares(own)
        else:
            self._relay = Relay(listener, sockets, router)
        sockets.drain(router)

    def send(self, identity: bytes, frames: Iterable[bytes]) -> None:
        self._sockets.send(self._router, frames, identity)

    def poll(self) -> None:
        """All of its sockets are ZeroMQ's."""

    def close(self) -> None:
        for part in self._relay, self._spares:
            if part is not None:
                part.close()
        self._probe_after(())

    async def wait_closed(self) -> None:
        if self._relay is not None:
            await self._relay.wait_closed()

    def _read_event(self) -> None:
        """A ROUTER does not say who left. A send to that peer fails, once its last frames have been read."""
        event = parse_monitor_message(self._monitor.recv_multipart())
        if event["event"] == zmq.EVENT_DISCONNECTED:
            self._probe_after(_PROBE_GAPS_S)
        elif event["value"] in _WRONG_SECRET:
            self._events.wrong_secret()

    def _probe_after(self, gaps_s: Sequence[float]) -> None:
        """One at a time, so that a stall can't spend them all before ZeroMQ's own thread has caught up."""
        if self._next_probe is not None:
            self._next_probe.cancel()
        self._next_probe = self._loop.call_later(gaps_s[0], self._probe, gaps_s[1:]) if gaps_s else None

    def _probe(self, gaps_s: Sequence[float]) -> None:
        self._probe_after(gaps_s)
        self._sockets.drain(self._router, MAX_QUEUED_FRAMES)
        self._events.check_callers()
        self._events.idle()


class _Spares:
    """ZeroMQ's thread spins while a TCP caller waits and the process is out of descriptors. This frees one for it."""

    def __init__(self, listening: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._listening = listening
        self._spares: list[socket.socket] = []
        self._timer: asyncio.TimerHandle | None = None
        self._check()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._loop.remove_reader(self._listening.fileno())
        for sock in self._listening, *self._spares:
            sock.close()

    def _check_after(self, delay_s: float) -> None:
        self._loop.remove_reader(self._listening.fileno())
        self._timer = self._loop.call_later(delay_s, self._check)

    def _check(self) -> None:
        try:
            while len(self._spares) <= _SPARE_DESCRIPTORS:  # one too many shows that ZeroMQ can have one too
                self._spares.append(socket.socket(socket.AF_UNIX))
        except OSError:
            waiting = select.poll()
            waiting.register(self._listening, select.POLLIN)
            if self._spares and waiting.poll(0):
                self._spares.pop().close()
            self._check_after(REST_S)
        else:
            self._spares.pop().close()
            self._loop.add_reader(self._listening.fileno(), self._check_after, REST_S)
