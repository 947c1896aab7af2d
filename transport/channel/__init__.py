"""Control links in ZeroMQ's protocol: those of the peers that call in, and one DEALER for each that is dialled.

A link is one connection. When it drops it is reported lost and never comes back, although ZeroMQ would
quietly reconnect.
"""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Generic, Protocol, TypeVar

import zmq

from kvferry.transport.address import Ipc, Listener, parse
from kvferry.transport.channel.callers import Callers
from kvferry.transport.channel.dial import Dial
from kvferry.transport.channel.router import RouterCallers
from kvferry.transport.channel.sockets import CLOSED, LINGER_MS, ZmqSockets
from kvferry.transport.channel.unix import UnixCallers
from kvferry.transport.codec import Codec, M, PeerError, VersionError
from kvferry.transport.security import Keys

SILENCE_S = 15
"""A TCP peer whose kernel does not answer for this long is lost. The probes are the kernel's, and cost no CPU here."""

_START_DESCRIPTORS = 12
_WARN_EVERY_S = 60  # anybody can call, and must not fill the log

log = logging.getLogger("kvferry")

Heard = TypeVar("Heard", contravariant=True)


class Events(Protocol[Heard]):
    def heard(self, link: int, messages: Sequence[Heard]) -> None: ...

    def refused(self, link: int) -> None:
        """Nothing listens where this link is dialled. That is told again about every 0.2 s, as the dial goes on."""

    def lost(self, link: int, detail: str, *, compatible: bool) -> None: ...

    def other_version(self, link: int | None, error: VersionError) -> Iterable[bytes]:
        """The frames with which to answer one of another version. `link` is None if the peer called in."""

    def idle(self) -> None:
        """The reports are over for now: a good time to act on them."""


class ControlSockets(Generic[M]):
    """Accepted links are numbered from 1 upwards. The caller numbers the ones it dials, below zero."""

    def __init__(self, codec: Codec[M], events: Events[M], listener: Listener, keys: Keys | None) -> None:
        self._codec = codec
        self._events = events
        self._listener = listener
        self._keys = keys
        self._dials: dict[int, Dial] = {}
        self._links: dict[bytes, int] = {}
        self._identities: dict[int, bytes] = {}
        self._numbers = itertools.count(1)
        self.frames_dropped = self.wrong_secrets = 0
        self._warned_s = -math.inf
        _require_descriptors(listener)
        self._sockets = ZmqSockets(events.idle, SILENCE_S)
        try:
            self._callers: Callers = (
                UnixCallers(listener, self)
                if isinstance(listener.address, Ipc) and keys is None
                else RouterCallers(self._sockets, listener, keys, self)
            )
        except (zmq.ZMQError, OSError) as error:
            self._sockets.abandon()
            raise OSError(error.errno, f"can't listen at {listener.address}: {error.strerror}") from None

    def dial(self, link: int, address: str) -> None:
        try:
            self._dials[link] = Dial(
                self._sockets,
                parse(address),
                self._keys,
                heard=partial(self._answered, link),
                refused=partial(self._refused, link),
                lost=partial(self._dial_lost, link),
            )
        except (ValueError, zmq.ZMQError) as error:  # the process may be out of descriptors, which may pass
            self._events.lost(link, f"can't connect: {error}", compatible=True)

    def send(self, link: int, messages: Sequence[M]) -> None:
        """Never blocks. A link that can't take the messages is cut, so nothing is dropped in silence."""
        try:
            if (dial := self._dials.get(link)) is not None:
                dial.send(self._codec.encode(messages))
            elif (identity := self._identities.get(link)) is not None:
                self._callers.send(identity, self._codec.encode(messages))
        except ConnectionError as error:
            self.cut(link, str(error))

    def cut(self, link: int, detail: str, *, compatible: bool = True) -> None:
        """Close a link and report it lost."""
        if link in self._dials or link in self._identities:
            self.hangup(link)
            self._events.lost(link, detail, compatible=compatible)

    def hangup(self, link: int, linger_ms: int = 0) -> None:
        if (identity := self._identities.pop(link, None)) is not None:
            del self._links[identity]
        elif (dial := self._dials.pop(link, None)) is not None:
            dial.close(linger_ms)

    def poll(self) -> None:
        """Report what has arrived, without waiting for the selector."""
        self._sockets.poll()
        self._callers.poll()

    async def close(self) -> None:
        """Give the last frames a moment to leave, then free everything."""
        for link in list(self._dials):
            self.hangup(link, LINGER_MS)
        self._identities.clear()
        self._callers.close()
        self._sockets.close_all(LINGER_MS)
        self._listener.close()
        await self._sockets.wait_closed()
        await self._callers.wait_closed()

    # What the listening side reports.

    def arrived(self, identity: bytes, frame: bytes | None) -> None:
        link = self._links.get(identity)
        try:
            messages = self._decode(frame)
        except PeerError as error:
            if isinstance(error, VersionError) and link is None:
                with suppress(ConnectionError):
                    self._callers.send(identity, self._events.other_version(None, error))
            return
        if link is None:
            link = self._links[identity] = next(self._numbers)
            self._identities[link] = identity
        self._events.heard(link, messages)

    def left(self, identity: bytes) -> None:
        if identity in self._links:
            self.cut(self._links[identity], CLOSED)

    def wrong_secret(self) -> None:
        self.wrong_secrets += 1
        if (now_s := time.monotonic()) >= self._warned_s + _WARN_EVERY_S:
            self._warned_s = now_s
            cause = "has a `secret`, and this engine has none" if self._keys is None else "lacks this engine's `secret`"
            log.warning(
                "turned away a caller of %s that %s (%d so far)", self._listener.address, cause, self.wrong_secrets
            )

    def check_callers(self) -> None:
        for link in list(self._identities):
            self.send(link, [])

    def idle(self) -> None:
        self._events.idle()

    # What a dial reports.

    def _answered(self, link: int, frame: bytes | None) -> None:
        try:
            messages = self._decode(frame)
        except VersionError as error:
            with suppress(ConnectionError):
                self._dials[link].send(self._events.other_version(link, error))
            self.hangup(link, LINGER_MS)
            self._events.lost(link, f"it sent a bad frame: {error}", compatible=False)
        except PeerError as error:
            self.cut(link, f"it sent a bad frame: {error}")
        else:
            self._events.heard(link, messages)

    def _refused(self, link: int) -> None:
        self._events.refused(link)
        self._events.idle()

    def _dial_lost(self, link: int, detail: str) -> None:
        self.cut(link, detail)
        self._events.idle()

    def _decode(self, frame: bytes | None) -> list[M]:
        try:
            if frame is None:
                raise PeerError("a frame has one part")
            return self._codec.decode(frame)
        except PeerError:
            self.frames_dropped += 1
            raise


def _require_descriptors(listener: Listener) -> None:
    """ZeroMQ aborts the whole process if they run out while it starts its threads."""
    with ExitStack() as spares:
        try:
            for _ in range(_START_DESCRIPTORS):
                spares.enter_context(listener.socket.dup())
        except OSError as error:
            raise OSError(error.errno, f"can't listen at {listener.address}: {error.strerror}") from None
