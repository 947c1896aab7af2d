"""Sockets, and the checks on who may use them."""

import threading
import time
from types import SimpleNamespace

import zmq

from kvferry.engine.api.options import Locations
from kvferry.engine.planes import descriptors
from kvferry.transport import address, auth, channel, codec, forks, nixl, tcp
from kvferry.transport.channel.sockets import ZmqSockets
from kvferry.transport.security import Keys


def give_up_silent_peers_after(seconds):
    """On both the control and the data connections."""
    channel.SILENCE_S = tcp.SILENCE_S = seconds


def stall_before_each_send(monkeypatch, seconds):
    """The loop stands still before it writes to a link that it dialled, while ZeroMQ finishes what it has begun."""
    send = ZmqSockets.send

    def stalled(self, sock, *arguments):
        for _ in range(10 if sock.type == zmq.DEALER else 0):
            time.sleep(seconds / 10)
            sock.get(zmq.EVENTS)
        send(self, sock, *arguments)

    monkeypatch.setattr(ZmqSockets, "send", stalled)


def leave_sockets_open_in_forks():
    """A child that is forked from now on keeps the sockets that are open already."""
    forks._claims.clear()


def refuse_shared_memory(monkeypatch):
    """Senders hang up on a receiver that asks for their memory."""
    monkeypatch.setattr(descriptors, "_share", lambda openers, sock: sock.close())


def keep_receivers_waiting_for_memory(monkeypatch, sockets):
    """Senders put the socket of a receiver that asks for their memory in this list, and say nothing."""
    monkeypatch.setattr(descriptors, "_share", lambda openers, sock: sockets.append(sock))


def garble_nixl_metadata(monkeypatch):
    """Senders describe a NIXL agent that UCX can't reach."""
    nobody = codec.pack(nixl.RemoteStaging("nobody", b"nothing", 0, 1 << 30, None))
    monkeypatch.setattr(nixl.NixlAgent, "describe", lambda self: nobody)


def take_engines_to_listen_on_every_address(monkeypatch):
    """For `auto`'s choice alone. They listen where they are told to."""
    monkeypatch.setattr(Locations, "on_every_address", True)


def allow_one_thread(monkeypatch, owner):
    """Only one more thread of a "TcpServer" or a "TcpReader" can start."""
    start, allowed, kind = threading.Thread.start, iter([True]), getattr(tcp, owner)

    def start_one_only(thread):
        if isinstance(getattr(thread._target, "__self__", None), kind) and not next(allowed, False):
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_one_only)


def forbid_listening(monkeypatch):
    """So that a test of addresses beyond loopback opens none of them, even if the guard that it tests is broken."""

    def never(self, where):
        raise AssertionError(f"it went on to listen at {where}")

    monkeypatch.setattr(address.Listener, "__init__", never)


def admit_any_key(monkeypatch):
    """The control port no longer checks a caller's public key."""
    monkeypatch.setattr(Keys, "answer", lambda self, request: [b"1.0", request[1], b"200", b"", b"", b""])


def admit_any_proof(monkeypatch):
    """The data port no longer checks a caller's answer to its challenge."""
    monkeypatch.setattr(auth, "hmac", SimpleNamespace(digest=auth.hmac.digest, compare_digest=lambda *_: True))


def limit_handshake(monkeypatch, seconds):
    """How long the data port waits for a caller's answer."""
    monkeypatch.setattr(auth, "HANDSHAKE_S", seconds)


def limit_unproven_callers(monkeypatch, count):
    """How many callers the data port waits for at once."""
    monkeypatch.setattr(auth, "MAX_CALLERS", count)
