"""Drives one protocol node from an asyncio loop: feeds it the inbox's events, and carries out its actions."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from kvferry.engine.copy.queue import CopyQueue
from kvferry.engine.driver.inbox import Inbox
from kvferry.engine.driver.recorder import Recorder
from kvferry.engine.driver.transfers import Transfers
from kvferry.engine.planes.connections import Connections
from kvferry.engine.protocol import actions as a
from kvferry.engine.protocol.messages import Message
from kvferry.engine.protocol.node import Node
from kvferry.engine.sources.hints import Directories
from kvferry.engine.sources.server import StoreServer
from kvferry.transport.channel import ControlSockets

log = logging.getLogger("kvferry")

_TICK_S = 0.001  # uvloop rounds timers to this, and may fire them that much early
_STALL_S = 0.1
_CATCH_UP_S = 0.05


class Driver:
    """Events are fed to the node one at a time, so the node is never entered twice.

    An exception from the node is a broken invariant: `on_crash` is told, and nothing more is fed to it.
    """

    def __init__(
        self,
        node: Node,
        inbox: Inbox,
        sockets: ControlSockets[Message],
        connections: Connections,
        copies: CopyQueue,
        stores: StoreServer,
        directories: Directories,
        recorder: Recorder,
        transfers: Transfers,
        on_crash: Callable[[], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._node, self._inbox, self._sockets, self._connections = node, inbox, sockets, connections
        self._copies, self._stores, self._transfers, self._on_crash = copies, stores, transfers, on_crash
        self._directories, self._recorder = directories, recorder
        self._outbox: dict[int, list[Message]] = {}
        self._attaching: dict[int, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_s = 0.0
        self._running = False

    def start(self) -> None:
        self._inbox.on_idle = self._run
        self._run()

    async def stop(self) -> None:
        self._inbox.on_idle = None
        if self._timer is not None:
            self._timer.cancel()
        for task in self._attaching.values():
            task.cancel()
        await asyncio.gather(*self._attaching.values(), return_exceptions=True)

    def _run(self) -> None:
        """Run the node until it has nothing more to say, then send its messages, one frame for each link."""
        if self._running:
            return
        self._running = True
        node, events = self._node, self._inbox.events
        try:
            while events or self._outbox or node.context.actions:
                node.set_time(time.monotonic())
                while events:
                    events.popleft()()
                for action in node.take_actions():
                    self._perform(action)
                if not events:
                    self._flush()
        except Exception:
            log.exception("the engine stops, because of a bug")
            self._on_crash()
            return
        self._running = False
        when_s = node.next_deadline_s()
        if when_s is not None and (self._timer is None or when_s < self._timer_s):
            self._arm(when_s)

    def _perform(self, action: a.Action) -> None:
        match action:
            case a.Send():
                self._outbox.setdefault(action.link, []).append(action.message)
            case a.Job():
                self._copies.run(action)
            case a.Finish():
                self._transfers.finish(action)
            case a.Settled():
                self._transfers.settled(action)
            case a.Revoke():
                self._copies.revoke(action.key)
                self._stores.revoke(action.key)
            case a.SavePrefix():
                self._stores.save(action)
            case a.CheckCached():
                self._recorder.check(action.recorded, partial(self._inbox.call, self._node.checked, action.key))
            case a.Locate():
                self._directories.locate(action)
            case a.Dial():
                self._sockets.dial(action.link, action.address)
            case a.Attach():
                self._attaching[action.link] = task = self._loop.create_task(self._attach(action))
                task.add_done_callback(partial(lambda link, _: self._attaching.pop(link), action.link))
            case a.Hangup():
                self._sockets.hangup(action.link)
                self._connections.hangup(action.link)
                if action.link in self._attaching:
                    self._attaching[action.link].cancel()

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, {}
        for link, messages in outbox.items():
            (self._stores if link in self._stores.by_link else self._sockets).send(link, messages)

    async def _attach(self, request: a.Attach) -> None:
        try:
            connection = await self._connections.connect(request, self._copies.digest_sample)
        except Exception as error:  # it acts on the peer's words, so whatever goes wrong costs only that link
            detail = str(error) or "its data plane did not answer in time"
            self._inbox.lost(request.link, detail, compatible=isinstance(error, OSError))
        else:
            self._inbox.report(
                partial(self._node.attached, request.link, connection.area, in_place=connection.in_place)
            )
        self._inbox.idle()

    def _arm(self, when_s: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_s = when_s
        self._timer = self._loop.call_later(max(0.0, when_s - time.monotonic()) + _TICK_S, self._wake)

    def _wake(self, *, caught_up: bool = False) -> None:
        """Read the sockets before firing timers. After a stall, ZeroMQ's own thread needs a moment to fill them."""
        if not caught_up and time.monotonic() - self._timer_s > _STALL_S:
            self._timer = self._loop.call_later(_CATCH_UP_S, partial(self._wake, caught_up=True))
            return
        self._sockets.poll()
        self._timer = None
        self._inbox.call(self._node.fire_timers)
