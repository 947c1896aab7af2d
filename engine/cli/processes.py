"""Worker processes for the command and the benchmarks: starting them, talking to them in JSON, and stopping them."""

from __future__ import annotations

import contextlib
import ctypes
import json
import multiprocessing
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable, Coroutine, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Self

from kvferry.engine.cli.errors import CommandError, UsageError

_EXIT_TIMEOUT_S = 10.0
"""How long a worker has to clean up before it is killed."""

_PR_SET_PDEATHSIG = 1


class MessagePipe:
    """One end of a two-way pipe between processes. Messages are whatever JSON can hold."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @staticmethod
    def pair() -> tuple[MessagePipe, MessagePipe]:
        """Both ends of a new pipe, so that two workers can talk to each other.

        Give each end to a worker as an argument, then close it here, or a worker would not see the other one exit.
        """
        one, other = multiprocessing.Pipe()
        return MessagePipe(one), MessagePipe(other)

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def readable(self) -> bool:
        """Whether a message has arrived or the other end has closed."""
        poller = select.poll()  # `Connection.poll` builds a selector, and benchmarks call this while their clock runs
        poller.register(self.fileno(), select.POLLIN)
        return bool(poller.poll(0))

    def send(self, message: Any = None) -> None:
        self._write({"message": message})

    def send_error(self, error: CommandError) -> None:
        """Make the other end's `receive` raise this error."""
        self._write({"error": str(error), "status": error.status})

    def receive(self) -> Any:
        """The next message. Raises EOFError once the other end has closed, or the error that it sent."""
        try:
            frame = json.loads(self._connection.recv_bytes())
        except ConnectionError:
            raise EOFError from None
        if "error" in frame:
            raise (UsageError if frame["status"] == UsageError.status else CommandError)(frame["error"])
        return frame["message"]

    async def receive_async(self) -> Any:
        """`receive`, leaving the event loop free meanwhile."""
        import asyncio

        while not self.readable():
            loop, readable = asyncio.get_running_loop(), asyncio.Event()
            loop.add_reader(self.fileno(), readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(self.fileno())
                os.set_blocking(self.fileno(), True)  # uvloop's add_reader turns this off
        return self.receive()

    def exchange(self, message: Any = None) -> Any:
        """Send a message, and return the next one from the other end."""
        self.send(message)
        return self.receive()

    def _write(self, frame: dict[str, Any]) -> None:
        # If the other end is gone, the next `receive` says why.
        with contextlib.suppress(ConnectionError):
            self._connection.send_bytes(json.dumps(frame).encode())


class WorkerProcess(MessagePipe):
    """The parent's end of the pipe to a running worker. `WorkerSet.start` makes one."""

    def __init__(self, connection: Connection, process: BaseProcess) -> None:
        super().__init__(connection)
        self.process = process

    def receive(self) -> Any:
        """The worker's next message. Raises CommandError if it has failed or died."""
        try:
            return super().receive()
        except EOFError:
            self.process.join(_EXIT_TIMEOUT_S)
            status = self.process.exitcode or 0
            how = f"was stopped by signal {-status}" if status < 0 else f"ended with status {status}"
            hint = " (out of memory?)" if status == -signal.SIGKILL else ""
            raise CommandError(f"the {self.process.name} process {how}{hint}") from None


def receive_all(workers: Sequence[WorkerProcess], timeout_s: float) -> list[Any]:
    """The next message of each worker. Raises CommandError if one fails or dies, or none answers for `timeout_s`."""
    answers: dict[WorkerProcess, Any] = {}
    while waiting := [worker for worker in workers if worker not in answers]:
        # In the order that they come: a worker that dies is the cause, and the others would only time out.
        if not (ready := wait([worker.fileno() for worker in waiting], timeout_s)):
            raise CommandError(f"the {waiting[0].process.name} process did not answer in {timeout_s:g} s")
        answers |= {worker: worker.receive() for worker in waiting if worker.fileno() in ready}
    return [answers[worker] for worker in workers]


class WorkerSet:
    """Starts worker processes, and stops them all when its `with` block ends.

    Stopping closes each worker's pipe, so that its `receive` raises EOFError, which ends it quietly. If the block
    raised, each worker is also interrupted, and is killed if it has not ended `cleanup_s` later.

    A worker is a new interpreter, which is interrupted too if its parent dies. With `preload`, it is forked instead
    from a server that has imported those modules, which is much faster when many workers run one after another.
    """

    def __init__(self, *, preload: Sequence[str] = (), cleanup_s: float = _EXIT_TIMEOUT_S) -> None:
        self._preload = list(preload)
        self._cleanup_s = cleanup_s
        self._running = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.stop(error)

    def start(self, target: Callable[..., object], *args: object, name: str) -> WorkerProcess:
        """Run `target(pipe, *args)` in a new process. An async target runs on uvloop. Its stdout goes to stderr."""
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            worker = WorkerProcess(ours, _start_process((theirs, target, args), name, self._preload))
        self._running.push(lambda _kind, error, _traceback: self._stop(worker, interrupt=error is not None))
        return worker

    def stop(self, error: BaseException | None = None) -> None:
        """Stop every worker, the newest first, and interrupt them if there was an error. More may start afterwards."""
        self._running.__exit__(None if error is None else type(error), error, None)

    def _stop(self, worker: WorkerProcess, *, interrupt: bool) -> None:
        worker.close()
        try:
            if interrupt:
                worker.process.terminate()
            worker.process.join(self._cleanup_s if interrupt else _EXIT_TIMEOUT_S)
        finally:
            worker.process.kill()
            worker.process.join()


def _start_process(arguments: tuple[object, ...], name: str, preload: list[str]) -> BaseProcess:
    process: BaseProcess
    if preload:
        multiprocessing.set_forkserver_preload(preload)
        process = multiprocessing.get_context("forkserver").Process(target=_main, args=arguments, name=name)
        process.start()
        return process
    process = multiprocessing.get_context("spawn").Process(target=_main, args=arguments, name=name)
    # A new interpreter takes seconds to reach `_main`. It inherits this, so Ctrl-C can't interrupt its imports.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, handler)
    return process


def _main(connection: Connection, target: Callable[..., object], args: tuple[object, ...]) -> None:
    pipe = MessagePipe(connection)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group; the parent stops its workers
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    try:
        result = _interruptible(lambda: target(pipe, *args))
        if isinstance(result, Coroutine):
            import uvloop

            uvloop.run(_cancellable(result))
    except (EOFError, KeyboardInterrupt):
        pass
    except CommandError as error:
        pipe.send_error(error)
    except Exception as error:
        traceback.print_exc()
        pipe.send_error(CommandError(f"the {multiprocessing.current_process().name} process failed: {error!r}"))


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
