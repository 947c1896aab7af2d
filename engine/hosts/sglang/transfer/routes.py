"""How a decode instance finds a prefill instance's engines, from the bootstrap address in a request.

A rank asks once, and the server keeps that connection open. The answer holds until the connection closes, so the first
request after a restart already goes to the new engines.
"""

from __future__ import annotations

import socket
import threading
import time
from concurrent.futures import Future
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Annotated, Any

import msgspec

from kvferry.engine.api.engine import INCARNATION
from kvferry.engine.hosts.common.settings import SECRET_VARIABLE
from kvferry.transport.address import Tcp, parse

_PATH = "/kvferry/v1"
_ANSWER_S = 10
_MAX_BYTES = 1 << 20
_KEEPALIVE = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 2}


class Replica(msgspec.Struct, frozen=True):
    """One of a prefill instance's `count` data-parallel replicas."""

    number: Annotated[int, msgspec.Meta(ge=0)]
    count: Annotated[int, msgspec.Meta(ge=1)]
    address: str
    incarnation: Annotated[str, msgspec.Meta(pattern=f"^{INCARNATION.pattern}$")]
    http_port: Annotated[int, msgspec.Meta(ge=0, le=65535)]


class BootstrapServer(ThreadingHTTPServer):
    """Runs in a prefill instance's main process. Each replica registers once."""

    request_queue_size = socket.SOMAXCONN
    allow_reuse_port = False

    def __init__(self, host: str, port: int) -> None:
        self.address_family = Tcp(host, port).family
        super().__init__((host, port), _Handler)
        self.replicas: dict[int, Replica] = {}
        self.watchers: set[socket.socket] = set()
        threading.Thread(target=self.serve_forever, name="kvferry-bootstrap", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()
        for connection in list(self.watchers):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    server: BootstrapServer
    timeout = _ANSWER_S

    def do_PUT(self) -> None:
        try:
            size = max(0, min(int(self.headers.get("Content-Length", 0)), _MAX_BYTES))
            replica = msgspec.json.decode(self.rfile.read(size), type=Replica)
        except ValueError:
            return self._answer(HTTPStatus.BAD_REQUEST)
        fits = self.path == _PATH and replica.number < next(iter(self.server.replicas.values()), replica).count
        accepted = fits and self.server.replicas.setdefault(replica.number, replica) == replica
        return self._answer(HTTPStatus.OK if accepted else HTTPStatus.CONFLICT)

    def do_GET(self) -> None:
        replicas = [replica for _, replica in sorted(self.server.replicas.items())]
        if self.path != _PATH:
            return self._answer(HTTPStatus.OK if self.path == "/health" else HTTPStatus.NOT_FOUND)
        if not replicas or len(replicas) < replicas[0].count:
            return self._answer(HTTPStatus.SERVICE_UNAVAILABLE)
        self.server.watchers.add(self.connection)
        with suppress(OSError):
            self._answer(HTTPStatus.OK)
            self.wfile.write(msgspec.json.encode(replicas) + b"\n")
            _wait_until_closed(self.connection)
        return self.server.watchers.discard(self.connection)

    def _answer(self, status: HTTPStatus) -> None:
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


def register(server: Tcp, replica: Replica, timeout_s: float) -> None:
    """The server starts after the schedulers, so this waits for it."""
    deadline_s = time.monotonic() + timeout_s
    while True:
        try:
            with closing(HTTPConnection(*server, timeout=_ANSWER_S)) as connection:
                connection.request("PUT", _PATH, msgspec.json.encode(replica))
                status = connection.getresponse().status
            break
        except ConnectionRefusedError:
            if time.monotonic() > deadline_s:
                raise TimeoutError(f"no bootstrap server came up at {server} in {timeout_s:g} s") from None
            time.sleep(0.2)
    if status != HTTPStatus.OK:
        raise RuntimeError(f"{server} answers {status}: give each instance its own --disaggregation-bootstrap-port")


class Routes:
    """A decode rank's knowledge of prefill instances. Each has a thread, which sleeps once it has the answer."""

    def __init__(self, *, beyond_loopback: bool) -> None:
        self._beyond_loopback = beyond_loopback
        self._found: dict[Tcp, Future[list[Replica]]] = {}

    def find(self, server: Tcp) -> Future[list[Replica]]:
        """Does not wait. The future's exception is a ValueError that says what went wrong."""
        if (found := self._found.get(server)) is None:
            found = self._found[server] = Future()
            threading.Thread(target=self._watch, args=(server, found), name="kvferry-route", daemon=True).start()
        return found

    def _watch(self, server: Tcp, found: Future[list[Replica]]) -> None:
        failure = None
        try:
            with socket.create_connection(server, _ANSWER_S) as connection:
                found.set_result(read_replicas(_ask(connection), beyond_loopback=self._beyond_loopback))
                _wait_until_closed(connection)
        except (OSError, ValueError, HTTPException, msgspec.DecodeError) as error:
            failure = ValueError(f"can't use the prefill instance whose bootstrap address is {server}: {error}")
        del self._found[server]
        if not found.done():
            found.set_exception(failure)


def read_replicas(answer: bytes, *, beyond_loopback: bool) -> list[Replica]:
    replicas = msgspec.json.decode(answer, type=Annotated[list[Replica], msgspec.Meta(min_length=1)])
    for replica in replicas:
        # Digests show what a sender read, not that it is honest: a client must not choose who fills the radix cache.
        if not isinstance(peer := parse(replica.address), Tcp) or not (beyond_loopback or peer.loopback):
            raise ValueError(f"its engine is at {replica.address!r}, beyond loopback, and {SECRET_VARIABLE} is not set")
    return list(replicas)


def _ask(connection: socket.socket) -> bytes:
    connection.sendall(f"GET {_PATH} HTTP/1.0\r\n\r\n".encode())
    with closing(HTTPResponse(connection)) as response:
        response.begin()
        if response.status == HTTPStatus.NOT_FOUND:
            raise ValueError("it does not use --disaggregation-transfer-backend kvferry")
        if response.status != HTTPStatus.OK:
            raise ValueError(f"it is not ready, and answers {response.status}")
        return response.readline(_MAX_BYTES)


def _wait_until_closed(connection: socket.socket) -> None:
    """A machine that vanishes closes nothing, so the kernel probes it."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    connection.settimeout(None)
    connection.recv(1)
