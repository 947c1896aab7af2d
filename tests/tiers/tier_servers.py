"""Real servers on loopback, for the tests of the directory and of the object store."""

import shutil
import socket
import subprocess
import time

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
