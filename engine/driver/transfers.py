"""An engine's pending transfers: holds their blocks, passes the caller's calls to the protocol, and ends them."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from kvferry.engine.copy.gate import StreamGate
from kvferry.engine.driver.active import ActiveTransfer, Hold
from kvferry.engine.driver.inbox import Inbox
from kvferry.engine.driver.meta import unpack_meta
from kvferry.engine.driver.occupancy import Occupancy
from kvferry.engine.extent import BlockOwner, Blocks, Snapshot
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.protocol.actions import Finish, Hints, Settled
from kvferry.engine.protocol.messages import Key, Outcome, Role
from kvferry.engine.protocol.node import Node
from kvferry.engine.reuse.shared import HostBlocks
from kvferry.engine.sources.directory import Directory
from kvferry.engine.sources.entries.writing import starting_at
from kvferry.engine.sources.hints import Directories
from kvferry.engine.sources.interface import Store
from kvferry.engine.sources.server import StoreServer
from kvferry.engine.sources.tail import copy_tail
from kvferry.engine.telemetry.reporting import Reporter
from kvferry.engine.verdict import Reason, Verdict

log = logging.getLogger("kvferry")


class Transfers:
    """A call that raises has changed nothing."""

    def __init__(
        self,
        pool: KVPool,
        node: Node,
        inbox: Inbox,
        gate: StreamGate,
        stores: StoreServer,
        directories: Directories,
        host: HostBlocks | None,
        reporter: Reporter,
    ) -> None:
        self._directories, self._host = directories, host
        self._pool, self._node, self._inbox = pool, node, inbox
        self._gate, self._stores, self._reporter = gate, stores, reporter
        self._occupancy = Occupancy(pool)
        self._rounds: dict[tuple[int, bool], asyncio.Future[list[int]]] = {}  # by number, and whether of a scrub
        self._round_numbers = {scrub: itertools.count() for scrub in (False, True)}
        self.pending: dict[Key, ActiveTransfer] = {}

    # The caller's side.

    def send(
        self, transfer: ActiveTransfer, owner: BlockOwner, ready: int | None, meta: bytes | None, after: Any
    ) -> None:
        self._gate.check(after)
        snapshot, transfer_id = owner.snapshot(self._pool), transfer.key.id
        transfer.length = len(snapshot.prompt) if transfer.store is None else owner.savable()
        transfer.ready = transfer.check_offer(owner, transfer.length if ready is None else ready)
        if transfer.store is not None and not snapshot.tracked and owner.extent.save_from:
            snapshot = starting_at(snapshot, owner.extent.save_from, transfer.length)
        if not self._admit(transfer, owner, snapshot):
            return
        assert transfer.hold is not None
        held = transfer.hold.snapshot
        if transfer.store is None:
            self._tell(transfer, self._node.send, transfer_id, held, transfer.ready, meta, after=after)
        else:
            after = after if held.tail is None else None  # the tail's copy was queued just now
            self._tell(transfer, self._node.save, transfer_id, transfer.peer, held, transfer.length, after=after)

    def advance(
        self, transfer: ActiveTransfer, tokens: int, meta: bytes | None, after: Any, blocks: Blocks | None
    ) -> None:
        self._gate.check(after)
        if transfer.hold is None:
            return
        owner, snapshot, use = transfer.hold
        tokens = transfer.check_offer(owner, tokens)
        if blocks is not None:
            snapshot = snapshot.with_blocks(self._pool, blocks, transfer.ready)
        if blocks is not None or use.incomplete:
            grown = self._occupancy.check(snapshot, transfer.length, writing=False, ready=tokens)
            self._occupancy.leave(use)
            self._occupancy.enter(grown)
            transfer.hold = Hold(owner, snapshot, grown)
        transfer.ready = tokens
        self._tell(transfer, self._node.advance, transfer.key.id, tokens, meta, snapshot, after=after)

    def receive(self, transfer: ActiveTransfer, owner: BlockOwner | None, incarnation: int | None) -> None:
        self._pool.claim()
        snapshot = None if owner is None else owner.snapshot(self._pool)
        if self._admit(transfer, owner, snapshot):
            held = None if transfer.hold is None else transfer.hold.snapshot
            self._tell(transfer, self._node.receive, transfer.key.id, transfer.peer, held, incarnation)

    def fetch(self, transfer: ActiveTransfer, owner: BlockOwner) -> None:
        self._pool.claim()
        if self._admit(transfer, owner, owner.snapshot(self._pool)):
            assert transfer.hold is not None
            sources = [self._named(transfer.key, source) for source in transfer.sources]
            self._stores.expect(transfer.key, transfer.hold.snapshot)
            self._tell(transfer, self._node.fetch, transfer.key.id, sources, transfer.hold.snapshot)

    def _named(self, key: Key, source: str | Store | Directory) -> str | Hints:
        if isinstance(source, Directory):
            return Hints(source.address, source)
        return source if isinstance(source, str) else self._stores.attach(key, source)

    def start(self, transfer: ActiveTransfer, owner: BlockOwner) -> None:
        snapshot = self._hold(transfer, owner, owner.snapshot(self._pool))
        self._stores.expect(transfer.key, snapshot)
        self._tell(transfer, self._node.start, transfer.key.id, snapshot)

    def cancel(self, transfer: ActiveTransfer) -> None:
        self._gate.flush(transfer.key)
        if transfer.verdict is None:
            self._inbox.call(self._node.cancel, transfer.key)

    def new_epoch(self) -> None:
        self._flush()
        self._inbox.call(self._node.new_epoch, self._pool.spec)
        self._directories.new_epoch()

    async def settle(self, finished: Sequence[ActiveTransfer]) -> list[ActiveTransfer]:
        """Those of these that have ended on every rank."""
        by_tag = {_tag(transfer): transfer for transfer in finished}
        return [by_tag[tag] for tag in await self.agree(list(by_tag), scrub=False) if tag in by_tag]

    def agree(self, tags: list[int], *, scrub: bool) -> asyncio.Future[list[int]]:
        """The tags that every rank has or, for a scrub, that any has."""
        number = next(self._round_numbers[scrub])
        agreed = self._rounds[number, scrub] = asyncio.get_running_loop().create_future()
        self._inbox.call(self._node.settle, number, tags, scrub)
        return agreed

    async def cancel_all(self, wait_s: float) -> None:
        """For closing. If rank 0 does not confirm the cancels in this time, leave the group."""
        self._flush()
        for key in list(self.pending):
            self._inbox.report(self._node.cancel, key, "closed its engine")
        self._inbox.idle()
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                for transfer in list(self.pending.values()):
                    await transfer.ended.wait()
        if self.pending or self._rounds:
            self._inbox.call(self._node.leave, f"rank {self._node.context.config.rank} closed its engine")

    def abandon(self, reason: Reason) -> None:
        """End whatever the protocol has not, once no copy can run any more."""
        for transfer in list(self.pending.values()):
            self._end(self.pending.pop(transfer.key), Outcome(0, reason, "the engine has stopped"))
        for number, scrub in list(self._rounds):
            self.settled(Settled(number, [], scrub))

    # The protocol's side.

    def finish(self, finish: Finish) -> None:
        self._gate.forget(finish.key)
        self._directories.forget(finish.key)
        self._stores.detach(finish.key, finish.outcome)
        self._end(self.pending.pop(finish.key), finish.outcome, finish)

    def settled(self, settled: Settled) -> None:
        if not (agreed := self._rounds.pop((settled.round, settled.scrub))).done():
            agreed.set_result(settled.tags)

    def _admit(self, transfer: ActiveTransfer, owner: BlockOwner | None, snapshot: Snapshot | None) -> bool:
        """Register a transfer and hold its blocks. False, with the transfer ended, if its id was used before."""
        key = transfer.key
        if key in self.pending or self._node.used(key):
            receiving = snapshot is not None and key.role is Role.RECEIVE
            tokens = snapshot.valid if snapshot is not None and receiving else 0
            transfer.started = owner is not None
            verdict = self._end(transfer, Outcome(tokens, Reason.DUPLICATE_ID, "this engine has used the id before"))
            if owner is not None and snapshot is not None and receiving:
                owner.untouched(verdict)
                self._reporter.count_tokens(verdict, range(tokens, len(snapshot.prompt)))
            return False
        if owner is not None and snapshot is not None:
            snapshot = self._hold(transfer, owner, snapshot)
        self.pending[key] = transfer
        if transfer.store is not None:
            transfer.peer = self._stores.attach(key, transfer.store)
        if snapshot is not None:
            self._stores.expect(key, snapshot)
        return True

    def _hold(self, transfer: ActiveTransfer, owner: BlockOwner, snapshot: Snapshot) -> Snapshot:
        writing = transfer.key.role is Role.RECEIVE
        if (
            writing
            and snapshot.fill_from
            and any(isinstance(each, Store) for each in (transfer.store, *transfer.sources))
        ):
            raise ValueError("a store keeps only a window's last tokens, so it can't fill an extent with whole_blocks")
        tokens, ready = (len(snapshot.prompt), None) if writing else (transfer.length, transfer.ready)
        use = self._occupancy.check(snapshot, tokens, writing=writing, ready=ready)
        if self._host is not None and not snapshot.tracked:
            recorded = None if writing else self._host.recorded(snapshot, transfer.ready)
            cached = partial(self._host.recorded, snapshot, snapshot.valid) if writing else None
            snapshot = replace(snapshot, keeps_digests=True, recorded=recorded, cached=cached)
        elif not writing and (recorded := owner.recorded()) is not None:
            snapshot = replace(snapshot, recorded=recorded)
        if transfer.store is not None and not writing:  # now, before the model can take another step
            last_entry = transfer.store.last_entry(transfer.length)
            snapshot = replace(snapshot, tail=copy_tail(self._pool, snapshot, last_entry))
        elif writing:
            snapshot = owner.reuse_rows(snapshot)
        owner.began(writing=writing)
        if writing and self._host is not None:
            self._host.writing(snapshot)
        self._occupancy.enter(use)
        transfer.hold, transfer.started = Hold(owner, snapshot, use), True
        return snapshot

    def _tell(self, transfer: ActiveTransfer, event: Callable[..., object], *arguments: Any, after: Any = None) -> None:
        """Tell the protocol of a call, whose copies must follow `after`, or else the caller's current stream."""
        run = partial(self._inbox.call, event, *arguments)
        self._gate.call(transfer.key, run, touches_pages=transfer.started, after=after)

    def _flush(self) -> None:
        for key in list(self.pending):
            self._gate.flush(key)

    def _end(self, transfer: ActiveTransfer, outcome: Outcome, finish: Finish | None = None) -> Verdict:
        tokens, reason, detail, evidence, repairs, meta = outcome
        verdict, lacked = (
            Verdict(reason is None, tokens, reason, repairs, unpack_meta(meta), evidence, detail),
            range(0),
        )
        if (hold := transfer.hold) is not None:
            self._occupancy.leave(hold.use)
            if hold.use.writing:
                if finish is None or finish.suspect:
                    hold.owner.mismatched()
                if finish is not None and finish.arrived and tokens > hold.snapshot.valid:
                    hold.owner.arrived(finish.arrived, tokens)
                    # A stream that broke off may have sent blocks that its host had taken back.
                    if self._host is not None and not hold.snapshot.tracked and (verdict.verified or transfer.sources):
                        self._host.arrived(hold.snapshot, finish.arrived, tokens)
                hold.owner.received(self._pool, hold.snapshot, verdict)
                lacked = range(hold.snapshot.valid, len(hold.snapshot.prompt))
            else:
                hold.owner.sent()
        self._reporter.finished(transfer.key, transfer.label, transfer.peer, verdict, lacked, finish)
        if reason is Reason.TIMEOUT and self._node.asked_in_vain(transfer.key.id):
            swapped = "a peer has asked this engine for %r, which it receives and never sent: are the roles swapped?"
            log.warning(swapped, transfer.key.id)
        transfer.end(verdict, None if finish is None else finish.number)
        return verdict


def in_order(transfers: Iterable[ActiveTransfer]) -> list[ActiveTransfer]:
    """Those that have ended, in the order of their decisions, which is the same on every rank."""
    ended = (transfer for transfer in transfers if transfer.verdict is not None)
    return sorted(ended, key=lambda transfer: math.inf if transfer.number is None else transfer.number)


def _tag(transfer: ActiveTransfer) -> int:
    name = f"{transfer.key.role} {transfer.number is None} {transfer.key.id}"
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)
