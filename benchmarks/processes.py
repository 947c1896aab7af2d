"""Benchmark processes, the lines between them, and the network namespace that keeps them off the network."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import multiprocessing
import select
import socket
import subprocess
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import msgpack
import uvloop

WAIT_S = 120

_CLONE_NEWNET = 0x40000000


def isolate() -> bool:
    """Move this process and its future children to a network that has only loopback. False if that is not allowed."""
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return True
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        return False
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return True


class Line:
    """One end of a socket pair that carries msgpack."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock

    def send(self, message: Any = None) -> None:
        self._socket.sendall(msgpack.packb(message))

    def waiting(self, timeout_s: float = 0) -> bool:
        return bool(select.select([self._socket], [], [], timeout_s)[0])

    def receive(self) -> Any:
        if not self.waiting(WAIT_S):
            raise TimeoutError("the other process is silent")
        if not (data := self._socket.recv(1 << 17)):
            raise EOFError("the other process has ended")
        return msgpack.unpackb(data)

    async def next(self) -> Any:
        """`receive`, with the loop free meanwhile."""
        if self.waiting():
            return self.receive()
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._socket.fileno(), ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(self._socket.fileno())
        return self.receive()

    def swap(self, message: Any = None) -> Any:
        self.send(message)
        return self.receive()

    def close(self) -> None:
        self._socket.close()


def lines() -> tuple[Line, Line]:
    one, other = socket.socketpair(type=socket.SOCK_SEQPACKET)
    return Line(one), Line(other)


@contextlib.contextmanager
def running(main: Callable[..., Coroutine[Any, Any, None]], *arguments: Any, fresh: bool = False) -> Iterator[None]:
    """`main(*arguments)` on uvloop in a process of its own, which takes over the lines among its arguments.

    Unless it must be `fresh`, the process is forked from one that has imported torch already.
    """
    context = multiprocessing.get_context("spawn" if fresh else "forkserver")
    context.set_forkserver_preload(["torch", "numba", "kvferry.engine.api.engine"])
    process = context.Process(target=_run, args=(main, arguments))
    process.start()
    for argument in arguments:
        for each in argument if isinstance(argument, list) else [argument]:
            if isinstance(each, Line):
                each.close()
    try:
        yield
        process.join(5)
    finally:
        process.kill()
        process.join()


def _run(main: Callable[..., Coroutine[Any, Any, None]], arguments: tuple[Any, ...]) -> None:
    import torch

    torch.set_num_threads(1)
    uvloop.run(main(*arguments))
