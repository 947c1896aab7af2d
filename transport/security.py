"""A shared secret, as CURVE keys. Both ends derive the same two key pairs, and each checks the other's."""

from __future__ import annotations

import hashlib
import hmac

import zmq
from zmq.utils import z85

from kvferry.transport.address import Address, Tcp

ZAP_ADDRESS = "inproc://zeromq.zap.01"


def check_secret(secret: object) -> None:
    if secret is not None and not (isinstance(secret, str | bytes) and secret):
        raise ValueError("secret must be text or bytes, and not empty")


def require_guard(resolved: Address, named: Address, *, guarded: bool) -> None:
    if isinstance(resolved, Tcp) and not resolved.loopback and not guarded:
        raise ValueError(
            f"listening at {named} would let in any machine that reaches it: "
            "pass the same `secret` on every rank of both sides, or insecure=True on a network that you trust"
        )


class Keys:
    def __init__(self, secret: str | bytes) -> None:
        """Takes some tens of milliseconds, on purpose: it slows the guessing of a weak secret."""
        raw = secret.encode(errors="surrogateescape") if isinstance(secret, str) else secret
        seed = hashlib.scrypt(raw, salt=b"kvferry curve 1", n=1 << 14, r=8, p=1, dklen=96)
        self._server, self._client = z85.encode(seed[:32]), z85.encode(seed[32:64])
        self.token = seed[64:]
        """For a listener that has no control link to hand out a token of its own."""
        self._server_public, self._client_public = zmq.curve_public(self._server), zmq.curve_public(self._client)

    def serve(self, sock: zmq.Socket[bytes]) -> None:
        sock.curve_secretkey = self._server
        sock.curve_server = True
        sock.zap_domain = b"kvferry"

    def dial(self, sock: zmq.Socket[bytes]) -> None:
        sock.curve_secretkey = self._client
        sock.curve_publickey = self._client_public
        sock.curve_serverkey = self._server_public

    def answer(self, request: list[bytes]) -> list[bytes]:
        """The reply to a ZAP request (ZeroMQ RFC 27)."""
        known = request[5] == b"CURVE" and hmac.compare_digest(z85.encode(request[6]), self._client_public)
        return [b"1.0", request[1], b"200" if known else b"400", b"", b"", b""]
