"""Real servers on loopback, for the tests of the directory and of the object store."""

import importlib.util
import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import free_port


class Server:
    """A process that listens on `port`. It can be stopped, and started again on the same port."""

    def __init__(self, port, command, **options):
        self.port, self._command, self._options = port, [str(word) for word in command], options

    def start(self):
        self.process = subprocess.Popen(
            self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **self._options
        )
        deadline_s = time.monotonic() + 60
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            if self.process.poll() is not None or time.monotonic() > deadline_s:
                self.stop()
                pytest.fail(f"{self._command[0]} did not start")
            time.sleep(0.01)

    def stop(self, *_):
        self.process.kill()
        self.process.wait()

    __enter__, __exit__ = start, stop


def valkey_server(folder):
    """Skips the test if there is none. Use it in a `with`, and find it at `.url`."""
    pytest.importorskip("valkey")
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        pytest.skip("needs valkey-server or redis-server on PATH")
    port = free_port()
    server = Server(port, [program, "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder])
    server.url = f"redis://127.0.0.1:{port}"
    return server


def s3_server(kind, folder):
    """SeaweedFS or moto, which keeps its data under `folder`. Skips the test if it is not installed."""
    pytest.importorskip("obstore")
    port = free_port()
    if kind == "moto":
        if importlib.util.find_spec("moto") is None:
            pytest.skip("needs moto[server]")
        return Server(port, [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port])
    if not (weed := shutil.which("weed")):
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    identity = {"name": "test", "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, {"name": "anonymous", "actions": ["Admin"]}]}))
    ports = [f"-{part}.port{grpc}={free_port()}" for part in ("master", "volume", "filer") for grpc in ("", ".grpc")]
    s3 = ["-s3", f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0", "-s3.config=s3.json"]
    local = ["-ip=127.0.0.1", "-master.telemetry=false", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
    return Server(port, [weed, "server", f"-dir={folder}", "-volume.max=64", *ports, *s3, *local], cwd=folder)


def request(port, method, path, body=None, headers=None):
    """Returns the response, with its `body`."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        response.body = response.read()
    return response


def s3_options(port):
    """With no endpoint or keys, obstore would look for a cloud's."""
    return {
        "endpoint": f"http://127.0.0.1:{port}",
        "region": "us-east-1",
        "access_key_id": "dummy",
        "secret_access_key": "dummy",
        "client_options": {"allow_http": True},
    }


class Proxy(ThreadingHTTPServer):
    """Stands before an S3 server, and lists each request's method (or LIST) and path in `seen`.

    `fault(method, path)` may block, and may return a status to answer with, or "cut" to hang up halfway.
    """

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream, self.seen, self.fault = upstream, [], lambda method, path: None
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that gives up is no news."""


class _Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        method, size = "LIST" if "list-type" in self.path else self.command, int(self.headers["Content-Length"] or 0)
        self.server.seen.append((method, self.path))
        fault = self.server.fault(method, self.path)
        if fault == "cut" and size:
            self.rfile.read(size // 2)
            return
        body = self.rfile.read(size)
        if isinstance(fault, int):
            self.send_error(fault)
            return
        response = request(self.server.upstream, self.command, self.path, body, dict(self.headers))
        self.send_response(response.status)
        for name in "Content-Range", "ETag", "Last-Modified":
            if response.headers[name]:
                self.send_header(name, response.headers[name])
        self.send_header("Content-Length", str(len(response.body)))
        self.end_headers()
        self.wfile.write(response.body[: len(response.body) // 2] if fault else response.body)

    do_GET = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass
