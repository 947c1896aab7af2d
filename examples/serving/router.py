"""The front end: starts a prefill and a decode process, and takes each request through both. It needs no torch."""

import asyncio
import multiprocessing
import os
import signal
import socket
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

import uvloop

from serving.messages import Line, Request, Settings, Update

Inbox = asyncio.Queue[dict[str, Any]]


class WorkerError(RuntimeError):
    """A worker could not serve a request."""


class Remote:
    """The router's end of a worker. It sorts the worker's replies by request."""

    def __init__(self, name: str, line: Line) -> None:
        self.name = name
        self._line = line
        self._inboxes: dict[str, Inbox] = {}
        self._listening = asyncio.create_task(self._listen())
        self._gone = {"error": f"the {name} worker has ended"}

    @contextmanager
    def order(self, id: str, job: str, **details: Any) -> Iterator[Inbox]:
        """Start a job, and cancel whatever is left of it at the end of the block."""
        inbox = self._inboxes[id] = Inbox()
        if self._listening.done():
            inbox.put_nowait(self._gone)
        try:
            self._line.send(id=id, job=job, **details)
            yield inbox
        finally:
            del self._inboxes[id]
            self._line.send(id=id, job="cancel")

    async def report(self) -> dict[str, Any]:
        """The worker's counts, once the requests that it has now are over."""
        with self.order(uuid.uuid4().hex, "report") as inbox:
            return await _expect(inbox, "report")

    async def close(self) -> None:
        self._line.close()
        await self._listening

    async def _listen(self) -> None:
        async for message in self._line:
            if (inbox := self._inboxes.get(message["id"])) is not None:
                inbox.put_nowait(message)
        for inbox in self._inboxes.values():
            inbox.put_nowait(self._gone)


class Router:
    def __init__(self, prefill: Remote, decode: Remote) -> None:
        self.prefill = prefill
        self.decode = decode

    async def generate(self, request: Request) -> AsyncIterator[Update]:
        """Stream an answer. Closing the generator, or cancelling the task that waits on it, cancels the request."""
        id = uuid.uuid4().hex  # an engine takes each id once
        with self.prefill.order(id, "prefill", request=request) as offers:
            # Decode takes blocks only after prefill has. In any order, two requests could each hold one pool and
            # wait for the other. If prefill fails or is gone, there is no sender, and decode does all the work.
            sender = (await offers.get()).get("sender")
            with self.decode.order(id, "decode", request=request, sender=sender) as updates:
                while True:
                    update = Update(**await _expect(updates, "update"))
                    if update.tokens or update.finish:
                        yield update
                    if update.finish:
                        return


async def _expect(inbox: Inbox, kind: str) -> Any:
    if "error" in (message := await inbox.get()):
        raise WorkerError(message["error"])
    return message[kind]


@asynccontextmanager
async def open_router(settings: Settings) -> AsyncIterator[Router]:
    """A router with two new worker processes, once both have loaded the model."""
    async with AsyncExitStack() as stack:
        remotes = []
        for name in "prefill", "decode":
            ours, theirs = socket.socketpair()
            process = multiprocessing.get_context("spawn").Process(target=_work, args=(theirs, settings), name=name)
            with theirs:
                process.start()
            stack.push_async_callback(_join, process)
            remotes.append(Remote(name, await Line.open(ours)))
            stack.push_async_callback(remotes[-1].close)
        for remote in remotes:
            await remote.report()
        yield Router(*remotes)


def _work(sock: socket.socket, settings: Settings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the router, which then closes the socket
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // 2)))  # half the cores each
    from serving.worker import serve

    uvloop.run(serve(sock, settings))


async def _join(process: multiprocessing.process.BaseProcess) -> None:
    await asyncio.to_thread(process.join, 30)
    process.kill()
    process.join()
