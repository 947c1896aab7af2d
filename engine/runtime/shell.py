"""Drives one protocol node from an asyncio loop: feeds it events, and carries out its actions."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Protocol

from kvferry.engine.layout.pool import KVPool
from kvferry.engine.protocol import actions as a
from kvferry.engine.protocol import version1
from kvferry.engine.protocol.context import Config, slot_bytes
from kvferry.engine.protocol.limits import CHUNK_BYTES, DIRECT_CHUNK_BYTES
from kvferry.engine.protocol.messages import TAGS, WIRE_VERSION, Key, Message
from kvferry.engine.protocol.node import Node
from kvferry.engine.runtime import device as devices
from kvferry.engine.runtime.copier import Copier
from kvferry.engine.runtime.injector import Injector
from kvferry.engine.runtime.mover import Mover
from kvferry.engine.runtime.options import Options
from kvferry.engine.runtime.planes import Planes
from kvferry.engine.runtime.worker import Worker
from kvferry.engine.verdict import Reason
from kvferry.kernels import select
from kvferry.kernels.table import Digests
from kvferry.transport.address import Listener, Tcp
from kvferry.transport.channel import Switchboard
from kvferry.transport.codec import Codec, VersionError
from kvferry.transport.security import Keys
from kvferry.transport.threads import in_thread

log = logging.getLogger("kvferry")

_TICK_S = 0.001  # uvloop rounds timers to this, and may fire them that much early
_STALL_S = 0.1
_CATCH_UP_S = 0.05


class LocalPeer(Protocol):
    """The far end of a link, played in this process. It answers through `Shell.heard` and `Shell.idle`."""

    def tell(self, messages: Sequence[Message]) -> None: ...

    def save(self, request: a.Store) -> None: ...

    def revoke(self, key: Key) -> None: ...

    def cut(self, detail: str) -> None: ...


class Shell:
    """Events are queued, then fed to the node one at a time, so the node is never entered twice.

    An exception from the node is a broken invariant: `on_crash` is told, and nothing more is fed to it.
    """

    def __init__(
        self,
        pool: KVPool,
        options: Options,
        on_finish: Callable[[a.Finish | a.Settled], None],
        on_crash: Callable[[Exception], None],
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.pool = pool
        self.options = options
        self._on_finish = on_finish
        self._on_crash = on_crash
        self._events: deque[Callable[[], object]] = deque()
        self._outbox: dict[int, list[Message]] = {}
        self._attaching: dict[int, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_s = 0.0
        self._busy = True  # until it is open, and once it has stopped
        self.local_peers: dict[int, LocalPeer] = {}
        self.injector: Injector | None = None

    async def open(self, stack: AsyncExitStack) -> None:
        """Allocate, compile and listen. Closing the stack undoes it."""
        pool, options, group = self.pool, self.options, self.options.group
        chunk_bytes = options.chunk_bytes or CHUNK_BYTES
        slot = slot_bytes(pool.spec, chunk_bytes)
        where = await in_thread(options.locate)
        listener = Listener(where.control)
        stack.callback(listener.close)
        public = where.public
        if isinstance(public, Tcp) and isinstance(listener.address, Tcp):
            public = Tcp(public.host, public.port or listener.address.port)
        self.kernels = await in_thread(partial(select.load, options.kernels, pool.device))
        self.device = devices.open_device(pool.device, slot)
        stack.callback(self.device.close)
        self.planes = await in_thread(partial(Planes, pool, self.device, options.transport, slot))
        keys = None if options.secret is None else await in_thread(partial(Keys, options.secret))
        config = Config(
            spec=pool.spec,
            shard=pool.shard,
            block_rows=pool.block_rows,
            address=str(public),
            life=1 + secrets.randbits(62),
            rank=group.rank if group else 0,
            size=group.size if group else 1,
            leader=group.leader if group else "",
            timeout_s=options.timeout_s,
            lease_s=options.offer_lease_s,
            max_repairs=options.max_repairs,
            chunk_bytes=chunk_bytes,
            direct_chunk_bytes=options.chunk_bytes or DIRECT_CHUNK_BYTES,
            access=await self.planes.open(stack, listener.address, where.data, guarded=options.guarded),
        )
        self.address = group.leader if group and not group.leader.endswith((":0", ":*")) else config.address
        self.node = Node(config)
        self.board: Switchboard[Message] = Switchboard(Codec(WIRE_VERSION, TAGS), self, listener, keys)
        stack.push_async_callback(self.board.close)
        if options.faults is not None:
            self.injector = Injector(options.faults, self._post, self.cut)
        on_cpu = self.kernels.name == "cpu" and self.device.bounce is None
        # Through staging, both sides' copies already run at once, and a second thread each measured 10% slower.
        direct = stack.enter_context(select.paired()) if on_cpu else self.kernels
        copier = Copier(pool, self.kernels, direct, self.device, readback=options.readback)
        worker = Worker(self.idle, short_cuts=on_cpu)
        stack.push_async_callback(worker.close)
        self.mover = Mover(
            copier,
            worker,
            self.planes,
            self.injector,
            options.timeout_s,
            report=self.copied,
            cut=self.cut,
            on_idle=self.idle,
        )
        stack.push_async_callback(self.mover.close)
        stack.push_async_callback(self._stop)
        self._busy = False
        self.idle()

    async def _stop(self) -> None:
        self._busy = True
        if self._timer is not None:
            self._timer.cancel()
        for task in self._attaching.values():
            task.cancel()
        await asyncio.gather(*self._attaching.values(), return_exceptions=True)

    def release(self) -> None:
        """Once closed, or after `open` failed: let go of all memory now, since cycles keep this object alive."""
        self._events.clear()
        self.local_peers.clear()
        for name in "planes", "mover":
            if (part := vars(self).pop(name, None)) is not None:
                part.release()
        del self.pool, self.injector, self._on_finish, self._on_crash

    # Events. Whoever reports some calls `idle` afterwards.

    def report(self, event: Callable[..., object], *arguments: Any) -> None:
        self._events.append(partial(event, *arguments))

    def call(self, event: Callable[..., object], *arguments: Any) -> None:
        self.report(event, *arguments)
        self.idle()

    def heard(self, link: int, messages: Sequence[Message]) -> None:
        for message in messages if self.injector is None else self.injector.filter(link, messages):
            self.report(self.node.handle, link, message)

    def lost(self, link: int, detail: str, *, compatible: bool = True) -> None:
        self.report(self.node.link_lost, link, detail, Reason.PEER_LOST if compatible else Reason.INCOMPATIBLE)

    def other_version(self, link: int | None, error: VersionError) -> list[bytes]:
        config = self.node.context.config
        if error.version != version1.VERSION:  # an empty frame tells a caller this side's version
            return list(Codec(WIRE_VERSION, TAGS).encode([])) if link is None else []
        if link is None:
            frames, releases = version1.answer_receiver(error.body, config)
            for release in releases:
                self.report(self.node.serving.release, release)
            return frames
        users = self.node.sources.by_link[link][0].users if link in self.node.sources.by_link else {}
        return version1.answer_sender([user.key.id for user in users], self.node.group.owner or config.life)

    def copied(self, job: a.Job, digests: Digests | None) -> None:
        self.report(self.node.copied, job, digests)

    def cut(self, link: int, detail: str) -> None:
        if link in self.local_peers:
            self.local_peers[link].cut(detail)
        else:
            self.board.cut(link, detail)

    def idle(self) -> None:
        """Run the node until it has nothing more to say, then send its messages, one frame for each link."""
        if self._busy:
            return
        self._busy = True
        node, events = self.node, self._events
        try:
            self.mover.worker.new_turn()
            while events or self._outbox or node.context.actions:
                node.set_time(time.monotonic())
                while events:
                    events.popleft()()
                for action in node.take_actions():
                    self._perform(action)
                if not events:
                    self._flush()
        except Exception as error:
            log.exception("the engine stops, because of a bug")
            self._on_crash(error)
            return
        self._busy = False
        if self.injector is not None:
            self.injector.forget()
        when_s = node.next_deadline_s()
        if when_s is not None and (self._timer is None or when_s < self._timer_s):
            self._arm(when_s)

    def _perform(self, action: a.Action) -> None:
        match action:
            case a.Send():
                self._post(action.link, action.message)
            case a.Job():
                self.mover.run(action)
            case a.Finish() | a.Settled():
                self._on_finish(action)
            case a.Revoke():
                self.mover.revoke(action.key)
                for peer in self.local_peers.values():
                    peer.revoke(action.key)
            case a.Store():
                self.local_peers[action.link].save(action)
            case a.Dial():
                self.board.dial(action.link, action.address)
            case a.Attach():
                self._attaching[action.link] = task = self.loop.create_task(self._attach(action))
                task.add_done_callback(partial(lambda link, _: self._attaching.pop(link), action.link))
            case a.Hangup():
                self.board.hangup(action.link)
                self.mover.inflow.detach(action.link)
                self.mover.copier.forget_peers()
                if action.link in self._attaching:
                    self._attaching[action.link].cancel()

    def _post(self, link: int, message: Message) -> None:
        self._outbox.setdefault(link, []).append(message)

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, {}
        for link, messages in outbox.items():
            if link in self.local_peers:
                self.local_peers[link].tell(messages)
            else:
                self.board.send(link, messages)

    async def _attach(self, request: a.Attach) -> None:
        try:
            inlet = await self.planes.attach(request)
        except Exception as error:  # it acts on the peer's words, so whatever goes wrong costs only that link
            detail = str(error) or "its data plane did not answer in time"
            self.lost(request.link, detail, compatible=isinstance(error, OSError))
        else:
            self.mover.inflow.inlets[request.link] = inlet
            self.planes.attached.add(inlet.plane)
            self.report(partial(self.node.attached, request.link, direct=inlet.pool is not None))
        self.idle()

    def _arm(self, when_s: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_s = when_s
        self._timer = self.loop.call_later(max(0.0, when_s - time.monotonic()) + _TICK_S, self._wake)

    def _wake(self, *, caught_up: bool = False) -> None:
        """Read the inbox before firing timers. After a stall, ZeroMQ's own thread needs a moment to fill it."""
        if not caught_up and time.monotonic() - self._timer_s > _STALL_S:
            self._timer = self.loop.call_later(_CATCH_UP_S, partial(self._wake, caught_up=True))
            return
        self.board.poll()
        self._timer = None
        self.call(self.node.fire_timers)
