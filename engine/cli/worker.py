"""Run a function in a fresh process, and talk to it in plain data."""

from __future__ import annotations

import contextlib
import ctypes
import json
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Coroutine
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from kvferry.engine.cli.errors import CommandError, UsageError

GRACE_S = 10.0
"""How long a worker has to clean up before it is killed."""

_PR_SET_PDEATHSIG = 1


class Link:
    """One end of the line between a command and its worker. Messages are whatever JSON can hold."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def fileno(self) -> int:
        """Readable when `receive` would not wait."""
        return self._connection.fileno()

    def send(self, message: Any) -> None:
        self._post(message=message)

    def receive(self) -> Any:
        """The next message. Raises EOFError once the other end has closed, or the error that it failed with."""
        try:
            frame = json.loads(self._connection.recv_bytes())
        except ConnectionError:
            raise EOFError from None
        if "error" in frame:
            raise (UsageError if frame["status"] == UsageError.status else CommandError)(frame["error"])
        return frame["message"]

    async def next(self) -> Any:
        """`receive`, leaving the event loop free meanwhile."""
        import asyncio

        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        while not self._connection.poll():
            loop.add_reader(self._connection.fileno(), readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(self._connection.fileno())
                os.set_blocking(self._connection.fileno(), True)  # uvloop's add_reader turns this off
            readable.clear()
        return self.receive()

    def _post(self, **frame: Any) -> None:
        # If the other end is gone, the next `receive` says why.
        with contextlib.suppress(ConnectionError):
            self._connection.send_bytes(json.dumps(frame).encode())


class Worker(Link):
    """`target(link, *args)` in a spawned process, for the length of a `with` block. An async target runs on uvloop.

    Leaving the block closes the link, so that the worker's `receive` raises EOFError, which ends it quietly. If the
    block raised or the command dies, the worker is interrupted too. Its stdout goes to stderr.
    """

    def __init__(self, target: Callable[..., object], *args: object, name: str = "worker") -> None:
        context = multiprocessing.get_context("spawn")
        ours, self._theirs = context.Pipe()
        super().__init__(ours)
        self.name = name
        self.process = context.Process(target=_main, args=(self._theirs, target, args), name=name)

    def __enter__(self) -> Self:
        # Ctrl-C reaches the whole process group. Workers inherit SIG_IGN and leave it to the command to stop them.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            self.process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
            self._theirs.close()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._connection.close()
        try:
            if failure:
                self.process.terminate()
            self.process.join(GRACE_S)
        finally:
            self.process.kill()
            self.process.join()

    def receive(self, timeout_s: float | None = None) -> Any:
        """The worker's next message. Raises CommandError if it has failed, died or taken too long."""
        if not wait([self._connection], timeout_s):
            raise CommandError(f"the {self.name} process did not answer in {timeout_s:g} s")
        try:
            return super().receive()
        except EOFError:
            self.process.join(GRACE_S)
            status = self.process.exitcode or 0
            how = f"was stopped by signal {-status}" if status < 0 else f"ended with status {status}"
            hint = " (out of memory?)" if status == -signal.SIGKILL else ""
            raise CommandError(f"the {self.name} process {how}{hint}") from None


def _main(connection: Connection, target: Callable[..., object], args: tuple[object, ...]) -> None:
    link = Link(connection)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    try:
        result = _interruptible(lambda: target(link, *args))
        if isinstance(result, Coroutine):
            import uvloop

            uvloop.run(_cancellable(result))
    except (EOFError, KeyboardInterrupt):
        pass
    except CommandError as error:
        link._post(error=str(error), status=error.status)
    except Exception as error:
        traceback.print_exc()
        link._post(error=f"the {multiprocessing.current_process().name} process failed: {error!r}", status=1)


def _interruptible(call: Callable[[], object]) -> object:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return call()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


async def _cancellable(work: Coroutine[Any, Any, object]) -> None:
    import asyncio

    task = asyncio.create_task(work)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task
