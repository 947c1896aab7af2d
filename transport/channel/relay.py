"""Brings the callers of a Unix socket to a ROUTER, which must not accept them itself.

ZeroMQ aborts the process if it has no descriptor for such a caller, but it can safely connect. So for each caller the
ROUTER connects to a private socket, and two threads pass the bytes on. The loop can't do that: a verdict would not
leave while its host blocks the loop to wait for the ranks that need it.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import socket
import threading
import time
from contextlib import closing, suppress

import zmq

from kvferry.transport.address import REST_S, Acceptor, Ipc, Listener, peer_of
from kvferry.transport.auth import readable
from kvferry.transport.channel.sockets import LINGER_MS, Socket, ZmqSockets
from kvferry.transport.threads import in_thread

_CONNECT_S = 1.0
_READ_BYTES = 1 << 16


class Relay:
    def __init__(self, listener: Listener, sockets: ZmqSockets, router: Socket) -> None:
        self._sockets, self._router = sockets, router
        router.reconnect_ivl, router.immediate = -1, True  # a connection is made once, and goes with its peer
        self._joining: dict[asyncio.Task[None], socket.socket] = {}
        self._lock = threading.Lock()
        self._threads: dict[threading.Thread, tuple[socket.socket, socket.socket]] = {}
        self._acceptor = Acceptor(listener, self._admit, own_user=True)

    def close(self) -> None:
        self._acceptor.close()
        for task in self._joining:
            task.cancel()

    async def wait_closed(self) -> None:
        """For after the ROUTER has closed, which ends each pair of threads once its caller has read everything."""
        await asyncio.gather(*self._joining, return_exceptions=True)
        if self._threads:
            await in_thread(self._stop)

    def _admit(self, caller: socket.socket) -> None:
        task = asyncio.create_task(self._join(caller))
        self._joining[task] = caller
        task.add_done_callback(lambda task: self._joining.pop(task).close())

    async def _join(self, caller: socket.socket) -> None:
        while True:
            try:
                inner = await self._connect_router()
                break
            except (OSError, zmq.ZMQError):  # the process is out of descriptors, which may pass
                await asyncio.sleep(REST_S)
        ends = socket.socket(fileno=caller.detach()), inner
        thread = threading.Thread(target=self._serve, args=ends, name="kvferry-relay", daemon=True)
        self._threads[thread] = ends
        try:
            thread.start()
        except RuntimeError:  # out of threads: the caller sees its connection close
            self._drop(thread)

    async def _connect_router(self) -> socket.socket:
        """It tries only once, and takes the address for the connection's name. So each has an address of its own."""
        with closing(Listener(Ipc(f"@kvferry-{secrets.token_hex(16)}"))) as private:
            with private.socket.dup(), private.socket.dup():  # there is room for both ends
                pass
            self._router.connect(str(private.address))
            asyncio.get_running_loop().call_soon(self._sockets.drain, self._router)  # as after a send
            async with asyncio.timeout(_CONNECT_S):
                await readable(private.socket)
            inner, _ = private.socket.accept()
        if peer_of(inner).pid != os.getpid():
            inner.close()
            raise PermissionError
        return inner

    def _serve(self, caller: socket.socket, inner: socket.socket) -> None:
        for sock in caller, inner:
            sock.setblocking(True)
        back = threading.Thread(target=_pass_on, args=(inner, caller), name="kvferry-relay", daemon=True)
        with suppress(RuntimeError):
            back.start()
            _pass_on(caller, inner)
            back.join()
        self._drop(threading.current_thread())

    def _drop(self, thread: threading.Thread) -> None:
        with self._lock:
            for sock in self._threads.pop(thread):
                sock.close()

    def _stop(self) -> None:
        threads, deadline_s = list(self._threads), time.monotonic() + LINGER_MS / 1000
        for thread in threads:
            thread.join(deadline_s - time.monotonic())
        with self._lock:
            for ends in self._threads.values():
                for sock in ends:
                    with suppress(OSError):
                        sock.shutdown(socket.SHUT_RDWR)
        for thread in threads:
            thread.join()


def _pass_on(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(_READ_BYTES):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
