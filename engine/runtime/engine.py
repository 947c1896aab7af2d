"""The engine: checks the caller's calls, holds their blocks, and hands them to the protocol."""

from __future__ import annotations

import asyncio
import hashlib
import operator
import os
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from kvferry.engine.extent import Extent, Snapshot
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.protocol.actions import Finish, Settled
from kvferry.engine.protocol.limits import MAX_ID_BYTES
from kvferry.engine.protocol.messages import Key, Outcome, Role
from kvferry.engine.runtime.handle import Handle
from kvferry.engine.runtime.held import HeldCalls
from kvferry.engine.runtime.meta import pack_meta, unpack_meta
from kvferry.engine.runtime.occupancy import Occupancy
from kvferry.engine.runtime.options import Keywords, Options
from kvferry.engine.runtime.reporting import Report, Reporter
from kvferry.engine.runtime.shell import Shell
from kvferry.engine.store.tail import copy_tail
from kvferry.engine.verdict import Reason, Verdict
from kvferry.transport.address import parse
from kvferry.transport.threads import outlast

if TYPE_CHECKING:
    from kvferry.engine.runtime.disk import DiskPeer
    from kvferry.engine.store.disk import DiskStore

_FAREWELL_S = 0.5  # how long `close` waits for rank 0 to confirm the cancels


class Engine:
    """Sends and receives KV for one pool, on the running loop. Open it with `async with`, or `start` and `close`.

    A transfer that fails ends in a negative `Verdict`. Only the caller's own mistakes raise.
    """

    def __init__(self, pool: KVPool, **options: Unpack[Keywords]) -> None:
        if not isinstance(pool, KVPool):
            raise TypeError(f"an engine needs a KVPool, not {type(pool).__name__}")
        if unknown := sorted(set(options) - Keywords.__optional_keys__):
            raise TypeError(f"unknown options {unknown}; an engine takes {sorted(Keywords.__optional_keys__)}")
        self.pool = pool
        self._options = Options(**options)
        self._options.check(pool)
        self._pid = os.getpid()
        self._stack = AsyncExitStack()
        self._opened: Shell | None = None
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._last_stats: dict[str, Any] | None = None
        self._crashed = False
        self._occupancy = Occupancy(pool)
        self._reporter = Reporter()
        self._handles: dict[Key, Handle] = {}
        self._lacked: dict[Key, range] = {}
        self._rounds: dict[int, asyncio.Future[list[int]]] = {}
        self._disks: dict[DiskStore, DiskPeer] = {}

    async def start(self) -> None:
        """Allocate staging, compile the kernels and listen. Does not wait for the group's other ranks.

        If it fails or is cancelled, the engine is closed by the time it raises.
        """
        if self._opening is not None or self._closing is not None:
            raise RuntimeError("an engine starts only once")
        self._opening = asyncio.create_task(self._open())
        try:
            await outlast(self._opening)  # a step that was abandoned on its thread would leak what it makes
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Cancel what is pending and free everything, in bounded time. If cancelled, it finishes first."""
        if os.getpid() != self._pid:
            return
        self._closing = self._closing or asyncio.create_task(self._close())
        await outlast(self._closing)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def address(self) -> str:
        """What a receiver passes as `source`. In a group it is the leader's, on every rank."""
        return self._shell.address

    @property
    def broken(self) -> bool:
        """Whether the group has lost a rank. Every transfer then fails, until all its ranks start anew."""
        return self._crashed or (self._opened is not None and self._opened.node.group.broken is not None)

    def stats(self) -> dict[str, Any]:
        """Counters since the start, and the transports in use."""
        return deepcopy(self._last_stats) or self._reporter.stats(self._shell, len(self._handles))

    def observe(self, observer: Callable[[Report], None]) -> None:
        """Call `observer` on the engine's loop with a report of each transfer that ends. It must not block."""
        self._reporter.observers.append(observer)

    def send(
        self, id: str, extent: Extent, *, meta: Any = None, ready: int | None = None, to: DiskStore | None = None
    ) -> Handle:
        """Offer an extent to whoever receives this id, or save its valid prefix `to` a store.

        With `ready`, only that many tokens are offered until `handle.advance`. What has been offered must
        not change until the handle is done, but prefill may go on beyond it.
        """
        shell, packed = self._running(), pack_meta(meta)
        if to is not None and (ready is not None or meta is not None):
            raise ValueError("a send to a store takes neither `ready` nor `meta`")
        snapshot = self._snapshot(extent)
        handle = Handle(self, _key(Role.SEND, id), "" if to is None else self._disk(to))
        handle._length = len(snapshot.prompt) if to is None else extent._savable()
        handle._ready = _offered(handle, extent, handle._length if ready is None else ready)
        if self._admit(handle, extent, snapshot):
            if to is None:
                self._ordered(handle, shell.node.send, id, snapshot, handle._ready, packed)
            else:
                snapshot = replace(snapshot, tail=copy_tail(self.pool, snapshot, to._scheme, handle._length))
                self._ordered(handle, shell.node.save, id, handle._peer, snapshot, handle._length)
        return handle

    def receive(self, id: str, extent: Extent | None, *, source: str | DiskStore) -> Handle:
        """Fetch what an extent lacks from a sender's address, or from a store.

        Without an extent the request is queued: it keeps the offer's lease alive until `handle.start` or `cancel`.
        """
        shell = self._running()
        self.pool.claim()
        snapshot = None if extent is None else self._snapshot(extent)
        if isinstance(source, str) and source not in shell.node.sources.by_address:
            parse(source)
        handle = Handle(self, _key(Role.RECEIVE, id), source if isinstance(source, str) else self._disk(source))
        if self._admit(handle, extent, snapshot):
            self._ordered(handle, shell.node.receive, id, handle._peer, snapshot)
        return handle

    def change_weights(self, model: str) -> None:
        """Say that the weights named `model` compute this pool's KV from now on. Every rank must call it.

        Pending transfers are cancelled, the pool's prefix cache is cleared, and `pool.spec` gets the new name.
        """
        self._running()
        self.pool.new_epoch(self.pool.spec.with_model(model))

    async def settle(self, handles: Iterable[Handle]) -> list[Handle]:
        """Those of these handles that are done on every rank, in one order. It waits for the ranks, not the transfers.

        Every rank must call it the same number of times. In a broken group each rank gets its own finished handles.
        """
        shell, handles = self._running(), list(handles)
        if any(not isinstance(handle, Handle) or handle._engine is not self for handle in handles):
            raise ValueError("settle takes handles of this engine only")
        await asyncio.sleep(0)  # so that a loop of settles lets the transfers run
        ordered = sorted((handle for handle in handles if handle.done()), key=lambda handle: handle._number)
        finished = {_tag(handle): handle for handle in ordered}
        agreed: asyncio.Future[list[int]] = shell.loop.create_future()
        if self._closing is not None:
            return ordered
        shell.call(lambda: self._rounds.update({shell.node.settle(list(finished)): agreed}))
        return ordered if self._crashed else [finished[tag] for tag in await agreed if tag in finished]

    @property
    def _shell(self) -> Shell:
        if self._opened is None:
            raise RuntimeError("the engine has not started; use `async with Engine(pool) as engine`")
        return self._opened

    def _require_own_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("this engine was opened before a fork, and belongs to the parent; make a new one")

    def _running(self) -> Shell:
        self._require_own_process()
        if self._closing is not None:
            raise RuntimeError(f"the engine {'has stopped after an internal error' if self._crashed else 'is closed'}")
        if asyncio._get_running_loop() is not self._shell.loop:
            raise RuntimeError("call an Engine from the loop that started it; other threads need a BlockingEngine")
        return self._shell

    def _snapshot(self, extent: Extent) -> Snapshot:
        if not isinstance(extent, Extent):
            raise TypeError(f"expected an Extent, not {type(extent).__name__}")
        return extent._snapshot(self.pool)

    def _disk(self, store: DiskStore) -> str:
        from kvferry.engine.runtime.disk import DiskPeer

        if store not in self._disks:
            self._disks[store] = DiskPeer(self._shell, store, self._stack)
        return self._disks[store].address

    def _admit(self, handle: Handle, extent: Extent | None, snapshot: Snapshot | None) -> bool:
        """Register a handle and hold its blocks. False, with the handle done, if its id was used before."""
        if handle._key in self._handles or self._shell.node.used(handle._key):
            tokens = snapshot.valid if snapshot is not None and handle._key.role is Role.RECEIVE else 0
            outcome = Outcome(tokens, Reason.DUPLICATE_ID, "this engine has used the id before")
            self._end(handle, Finish(handle._key, handle._number, outcome, 0, []), range(0))
            if extent is not None:
                _bind(handle, extent)
            return False
        if extent is not None and snapshot is not None:
            self._hold(handle, extent, snapshot)
        self._handles[handle._key] = handle
        return True

    def _hold(self, handle: Handle, extent: Extent, snapshot: Snapshot) -> None:
        writing = handle._key.role is Role.RECEIVE
        if writing and snapshot.fill_from and handle._peer.startswith("disk://"):
            raise ValueError("a store keeps only a window's last tokens, so it can't fill an extent with whole_blocks")
        use = self._occupancy.check(snapshot, len(snapshot.prompt) if writing else handle._length, writing=writing)
        extent._pin(writing=writing)
        self._occupancy.enter(use)
        handle._extent, handle._snapshot, handle._use, handle._started = extent, snapshot, use, True
        if writing:
            self._lacked[handle._key] = range(snapshot.valid, len(snapshot.prompt))

    def _ordered(self, handle: Handle, event: Callable[..., object], *arguments: Any) -> None:
        """Tell the protocol of a call, whose copies must follow the caller's current stream."""
        mark = self._shell.device.mark() if handle._started else None
        self._held.call(handle._key, mark, partial(self._shell.call, event, *arguments))

    def _start(self, handle: Handle, extent: Extent) -> None:
        if handle._key.role is not Role.RECEIVE or handle._started:
            raise ValueError("only a receive that was queued without an extent can be started, and only once")
        snapshot = self._snapshot(extent)
        if handle.done():
            _bind(handle, extent)
            return
        shell = self._running()
        self._hold(handle, extent, snapshot)
        self._ordered(handle, shell.node.start, handle.id, snapshot)

    def _advance(self, handle: Handle, tokens: int, meta: Any) -> None:
        if handle._key.role is not Role.SEND or handle._peer:
            raise ValueError("only a send to another engine can advance")
        packed = pack_meta(meta)
        if handle._extent is not None and self._closing is None:  # else it has ended, and its verdict says why
            shell = self._running()
            handle._ready = _offered(handle, handle._extent, tokens)
            self._ordered(handle, shell.node.advance, handle.id, handle._ready, packed)

    def _cancel(self, handle: Handle) -> None:
        if self._closing is None:
            shell = self._running()
            self._held.flush(handle._key)
            if not handle.done():
                shell.call(shell.node.cancel, handle._key)

    def _finish(self, event: Finish | Settled) -> None:
        if isinstance(event, Finish):
            self._held.forget(event.key)
            self._end(self._handles.pop(event.key), event, self._lacked.pop(event.key, range(0)))
        elif not (agreed := self._rounds.pop(event.round)).done():
            agreed.set_result(event.tags)

    def _end(self, handle: Handle, finish: Finish, lacked: range) -> None:
        tokens, reason, detail, evidence, repairs, meta = finish.outcome
        verdict = Verdict(reason is None, tokens, reason, repairs, unpack_meta(meta), evidence, detail)
        if handle._extent is not None and handle._use is not None:
            self._occupancy.leave(handle._use)
            handle._extent._unpin(verdict if handle._use.writing else None)
            if handle._use.writing and handle._snapshot is not None:
                handle._extent._received(self.pool, handle._snapshot, tokens)
        handle._extent, handle._snapshot, handle._use, handle._number = None, None, None, finish.number
        self._reporter.finished(finish, handle._peer, verdict, lacked)
        handle._end(verdict)

    def _epoch_ended(self) -> None:
        """Runs on the thread that cleared the cache or changed the weights."""
        if os.getpid() != self._pid or self._closing is not None:
            return
        if asyncio._get_running_loop() is not self._shell.loop:
            self._shell.loop.call_soon_threadsafe(self._epoch_ended)
            return
        for key in list(self._handles):
            self._held.flush(key)
        self._shell.call(self._shell.node.new_epoch, self.pool.spec)

    def _crash(self, _: Exception) -> None:
        self._crashed = True
        self._closing = self._closing or asyncio.create_task(self._close())

    async def _open(self) -> None:
        shell = Shell(self.pool, self._options, self._finish, self._crash)
        async with AsyncExitStack() as stack:
            stack.callback(shell.release)
            stack.callback(self._stopped)  # when no copy can run any more
            await shell.open(stack)
            self._held = HeldCalls(shell.device, shell.mover.marks)
            self._opened = shell
            self.pool.epoch_listeners.append(self._epoch_ended)
            stack.callback(self.pool.epoch_listeners.remove, self._epoch_ended)
            self._epoch_ended()  # in case one did while it opened
            self._stack = stack.pop_all()

    async def _close(self) -> None:
        if self._opening is not None and not self._opening.done():
            await asyncio.wait([self._opening])
        self._opening = None  # its exception would keep what a failed start had allocated
        if (shell := self._opened) is None:
            return
        async with self._stack:
            for key in list(self._handles):
                self._held.flush(key)
            for key in list(self._handles):
                shell.report(shell.node.cancel, key, "closed its engine")
            shell.idle()
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if self._crashed else _FAREWELL_S):
                    for handle in list(self._handles.values()):
                        await handle._ended.wait()
            if self._handles or self._rounds:
                shell.call(shell.node.leave, f"rank {shell.node.context.config.rank} closed its engine")

    def _stopped(self) -> None:
        outcome = Outcome(0, Reason.RANK_LOST if self._crashed else Reason.CANCELLED, "the engine has stopped")
        for key, handle in list(self._handles.items()):
            self._finish(Finish(key, handle._number, outcome, 0, []))
        for number in list(self._rounds):
            self._finish(Settled(number, []))
        if self._opened is not None:
            self._last_stats = self.stats()
        self._disks.clear()


def _key(role: Role, transfer_id: str) -> Key:
    if not isinstance(transfer_id, str):
        raise TypeError(f"an id is a string, not {type(transfer_id).__name__}")
    if not 0 < (size := len(transfer_id.encode())) <= MAX_ID_BYTES:
        raise ValueError(f"an id has 1 to {MAX_ID_BYTES} bytes, not {size}")
    return Key(role, transfer_id)


def _offered(handle: Handle, extent: Extent, tokens: int) -> int:
    if not handle._ready <= (tokens := operator.index(tokens)) <= handle._length:
        raise ValueError(f"the tokens offered must be from {handle._ready} to {handle._length}, not {tokens}")
    if tokens > extent._offerable():
        raise ValueError(f"only {extent._offerable()} tokens of this extent are valid, not {tokens}; commit them first")
    return tokens


def _bind(handle: Handle, extent: Extent) -> None:
    """Let `commit` take the verdict of a receive that ended before it touched this extent."""
    handle._started = True
    if handle._key.role is Role.RECEIVE:
        extent._accept(handle.result())


def _tag(handle: Handle) -> int:
    name = f"{handle._key.role} {handle._number == 1 << 63} {handle.id}"
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)
