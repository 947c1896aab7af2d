"""One engine's whole protocol, with no socket, thread or clock in it.

Set the time, report calls and events, then carry out `take_actions()` and wake at `next_deadline_s()`.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

from kvferry.engine.extent import Snapshot
from kvferry.engine.index import BlockIndex, CachedBlock
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.protocol import limits
from kvferry.engine.protocol import messages as m
from kvferry.engine.protocol.actions import Action, Gather, Hints, Job
from kvferry.engine.protocol.context import Config, Context
from kvferry.engine.protocol.group.barrier import Barrier
from kvferry.engine.protocol.group.membership import Membership
from kvferry.engine.protocol.group.settle import Settlement
from kvferry.engine.protocol.lifecycle import State
from kvferry.engine.protocol.messages import Decision, Key, Message, Outcome, Role
from kvferry.engine.protocol.receive.receive import Receive
from kvferry.engine.protocol.receive.search import Search
from kvferry.engine.protocol.receive.senders import Reading, Senders
from kvferry.engine.protocol.send.offer import Offer
from kvferry.engine.protocol.send.save import Save
from kvferry.engine.protocol.send.server import OfferServer
from kvferry.engine.protocol.transfer import Transfer
from kvferry.engine.verdict import Reason
from kvferry.kernels.table import Digests


class Node:
    def __init__(self, config: Config, shared: BlockIndex | None = None) -> None:
        """Peers may read the blocks in `shared`."""
        self.context = context = Context(config)
        self.transfers: dict[Key, Transfer] = {}
        self.group = Membership(context, self._group_changed)
        self.barrier = Barrier(context, self.group, self._decided)
        self.settlement = Settlement(context, self.group)
        self.scrubs = Settlement(context, self.group, scrub=True)
        self.senders = Senders(context)
        self.server = OfferServer(context, self.group, self.barrier, self.transfers, shared)
        self._used: OrderedDict[Key, None] = OrderedDict()

    def set_time(self, now_s: float) -> None:
        self.context.now_s = now_s

    def take_actions(self) -> list[Action]:
        self.barrier.decide_complete()
        actions, self.context.actions = self.context.actions, []
        return actions

    def next_deadline_s(self) -> float | None:
        return self.context.timers.next_s()

    def fire_timers(self) -> None:
        """Report every message that has arrived first: a vote in the inbox is not a missing vote."""
        self.context.timers.fire(self.context.now_s)

    def holdings(self) -> dict[str, int]:
        """What transfers hold in each table. All of it is 0 once they have ended."""
        server, senders = self.server, self.senders.all()
        return {
            "transfers": len(self.transfers),
            "polls": len(self.barrier.polls),
            "rounds": self.settlement.pending + self.scrubs.pending,
            "reads": len(server.shared.reads),
            "receives": sum(len(sender.users) for sender in senders),
            "claims": sum(len(client.offers) for client in server.clients.values()),
            "parked": len(server.parked),
            "parked_bytes": server.parked_bytes,
            "streams": server.chunks.pending,
            "in_flight": len(server.chunks.in_flight),
            "staging_bytes": sum(arena.used_bytes for arena in server.chunks.staging.values()),
        }

    # The caller's side. A key must not be `used` yet.

    def used(self, key: Key) -> bool:
        return key in self.transfers or key in self._used

    def asked_in_vain(self, transfer_id: str) -> bool:
        """Whether a receiver waits, or has given up waiting, for an offer that this rank has not made."""
        key = Key(Role.SEND, transfer_id)
        return not self.used(key) and (transfer_id in self.server.parked or key in self.barrier.decisions)

    def fetching(self, key: Key) -> bool:
        """It changes nothing, so any thread may ask."""
        offer = self.transfers.get(key)
        return isinstance(offer, Offer) and offer.state is State.COPYING

    def send(self, transfer_id: str, snapshot: Snapshot, ready: int, meta: bytes | None) -> None:
        key = Key(Role.SEND, transfer_id)
        offer = Offer(self.context, self.barrier, key, self._finished, self.server.chunks.close, snapshot)
        offer.advance(ready, meta)
        if self._admit(offer):
            offer.end_if_outdated()
            self.server.offered(transfer_id)

    def advance(self, transfer_id: str, ready: int, meta: bytes | None, snapshot: Snapshot | None = None) -> None:
        """A `snapshot` may have more blocks than the offer's."""
        offer = self.transfers.get(Key(Role.SEND, transfer_id))
        if isinstance(offer, Offer) and offer.open:
            offer.snapshot = snapshot or offer.snapshot
            offer.advance(ready, meta)
            self.server.chunks.advanced(offer)

    def receive(
        self, transfer_id: str, address: str, snapshot: Snapshot | None, incarnation: int | None = None
    ) -> None:
        key = Key(Role.RECEIVE, transfer_id)
        receive = Receive(
            self.context, self.barrier, key, self._finished, self.group, self.senders, address, incarnation, snapshot
        )
        if self._admit(receive):
            receive.connect() if snapshot is None else receive.start(snapshot)

    def start(self, transfer_id: str, snapshot: Snapshot) -> None:
        receive = self.transfers.get(Key(Role.RECEIVE, transfer_id))
        if isinstance(receive, Receive):
            receive.start(snapshot)

    def fetch(self, transfer_id: str, sources: Sequence[str | Hints], snapshot: Snapshot) -> None:
        """A source is the address of a peer, or of a store that has been added."""
        key = Key(Role.RECEIVE, transfer_id)
        search = Search(self.context, self.barrier, key, self._finished, self.group, self.senders, snapshot)
        if self._admit(search):
            search.start(sources)

    def add_store(self, address: str, spec: CacheSpec) -> int:
        """Returns the link on which the store is asked, and answers."""
        return self.senders.add_store(address, spec)

    def remove_store(self, link: int) -> None:
        """Once no transfer uses it."""
        self.senders.lose(link, Reason.CANCELLED, "it was closed")

    def save(self, transfer_id: str, address: str, snapshot: Snapshot, tokens: int) -> None:
        save = Save(self.context, self.barrier, Key(Role.SEND, transfer_id), self._finished)
        if self._admit(save):
            store = self.senders.get(address)
            save.start(store.links[0], store.mismatch, snapshot, tokens)

    def cancel(self, key: Key, why: str = "was cancelled") -> None:
        if key in self.transfers:
            side = "sender" if key.role is Role.SEND else "receiver"
            detail = f"the {side}'s rank {self.context.config.rank} {why}"
            self.transfers[key].abort(Reason.CANCELLED, detail)
            if key in self.transfers and not self.group.leads and ("cancel", key) not in self.context.timers:
                when_s = self.context.now_s + limits.CANCEL_GRACE_S
                self.context.timers.set(("cancel", key), when_s, partial(self._end_cancelled, key, detail))

    def _end_cancelled(self, key: Key, detail: str) -> None:
        """Rank 0 has not answered, and the caller wants its pages back."""
        transfer = self.transfers[key]
        if transfer.state is State.DRAINING:
            transfer.vote()
        self.barrier.abandon(key, Outcome(transfer.floor, Reason.CANCELLED, detail))

    def new_epoch(self, spec: CacheSpec) -> None:
        """The pool's cache was cleared, or its weights became those that `spec` names."""
        why = "cleared its cache" if spec.model == self.context.spec.model else "changed its weights"
        self.context.spec = spec
        self.server.shared.new_epoch()
        for key in list(self.transfers):
            self.cancel(key, why)

    def settle(self, number: int, tags: list[int], scrub: bool = False) -> None:
        """Every rank numbers its rounds from 0, and those of its scrubs apart from the others."""
        (self.scrubs if scrub else self.settlement).begin(number, tags)

    def leave(self, detail: str) -> None:
        """Stop waiting for the other ranks, and fail whatever is pending."""
        self.group.fail(Reason.RANK_LOST, detail)

    # The driver's side.

    def handle(self, link: int, message: Message) -> None:
        if link in self.group.ranks:
            self._from_rank(link, message)
        elif link in self.senders.by_link:
            self._from_sender(link, message)
        elif link < 0:  # hung up since
            self.context.counters["frames_late"] += 1
        elif isinstance(message, m.ToSender):
            self.server.handle(link, message)
        elif isinstance(message, m.Join):
            self.group.on_join(link, message)
        else:
            self.context.drop()

    def link_lost(self, link: int, detail: str, reason: Reason = Reason.PEER_LOST) -> None:
        if link in self.group.ranks:
            self.group.link_lost(link, reason, detail)
        elif link in self.senders.by_link:
            self.senders.link_lost(link, reason, detail)
        elif link in self.server.clients:
            self.server.link_lost(link, detail)

    def attached(self, link: int, area: m.Area, *, in_place: bool) -> None:
        """A link's data plane reads this area. Unless it does so in place, chunks must fit this side's staging."""
        config = self.context.config
        self.senders.attached(link, Reading(area, config.most_bytes(area) if in_place else config.chunk_bytes))

    def copied(self, job: Job, digests: Digests | None) -> None:
        """A job has stopped touching pages. No digests means that it failed or was revoked."""
        if isinstance(job, Gather):
            self.server.chunks.gathered(job, digests)
        else:
            receive = self.transfers[job.key]
            assert isinstance(receive, Receive | Search)
            receive.copied(job, digests)

    def checked(self, key: Key, damaged: Sequence[CachedBlock]) -> None:
        receive = self.transfers[key]
        assert isinstance(receive, Receive | Search)
        receive.checked(damaged)

    def located(self, key: Key, addresses: Sequence[str]) -> None:
        if isinstance(search := self.transfers.get(key), Search):
            search.located(addresses)

    def recorded(self) -> None:
        """Shared blocks have got their digests."""
        self.server.shared.recorded()

    def saved(self, key: Key, outcome: Outcome, size_bytes: int) -> None:
        save = self.transfers[key]
        assert isinstance(save, Save)
        save.saved(outcome, size_bytes)

    def _from_rank(self, link: int, message: Message) -> None:
        leads = self.group.leads
        match message:
            case m.Vote() if leads:
                self.barrier.on_vote(link, message)
            case m.Decision() if not leads:
                self.barrier.on_decision(message)
            case m.Scrub():
                self.scrubs.on_settle(link, message)
            case m.Settle():
                self.settlement.on_settle(link, message)
            case m.Joined() if not leads:
                self.group.on_joined(message)
            case m.Broken() if not leads:
                self.group.on_broken(message)
            case _:
                self.context.drop()

    def _from_sender(self, link: int, message: Message) -> None:
        sender, rank = self.senders.heard(link)
        match message:
            case m.Result() | m.Done() | m.Refuse():
                receive = self.transfers.get(Key(Role.RECEIVE, message.id))
                receive = receive.part if isinstance(receive, Search) else receive
                if not isinstance(receive, Receive) or receive.sender is not sender:
                    self.context.counters["frames_late"] += 1
                    if isinstance(message, m.Result):
                        self.context.send(link, m.Ack(message.chunk))
                elif isinstance(message, m.Result):
                    receive.on_result(link, rank, message)
                elif isinstance(message, m.Done):
                    receive.on_done(rank, message)
                else:
                    receive.on_refuse(message)
            case m.Found():
                if isinstance(search := self.transfers.get(Key(Role.RECEIVE, message.id)), Search):
                    search.on_found(sender, rank, message)
            case m.Welcome():
                self.senders.on_welcome(link, message)
            case m.Bye():
                self.senders.lose(link, message.reason, message.detail)
            case _:
                self.context.drop()

    def _admit(self, transfer: Transfer) -> bool:
        """Register a new transfer. False if its fate is known already."""
        key, broken = transfer.key, self.group.broken
        assert not self.used(key)
        self.transfers[key] = transfer
        if (decision := self.barrier.decisions.get(key)) is not None:
            transfer.decide(decision)
        elif broken is not None:
            self.barrier.abandon(key, Outcome(transfer.floor, broken.reason, broken.detail))
        elif len(self.transfers) > limits.MAX_PENDING:
            transfer.abort(Reason.OVERLOADED, f"the limit of {limits.MAX_PENDING} pending transfers is reached")
        else:
            return True
        return False

    def _decided(self, decision: Decision) -> None:
        transfer = self.transfers.get(decision.key)
        if transfer is not None and transfer.state is not State.CLOSING:
            transfer.decide(decision)
        if decision.key.role is Role.SEND:
            self.server.offered(decision.key.id)

    def _finished(self, key: Key) -> None:
        del self.transfers[key]
        self.context.timers.cancel(("cancel", key))
        self._used[key] = None
        if len(self._used) > limits.MAX_REMEMBERED:
            oldest, _ = self._used.popitem(last=False)
            self.barrier.decisions.pop(oldest, None)  # or the id's next transfer would adopt it

    def _group_changed(self) -> None:
        self.server.greet()
        if (broken := self.group.broken) is None:
            self.settlement.resume()
            self.scrubs.resume()
            for sender in self.senders.all():
                sender.wake()
            return
        for key in [*self.transfers, *self.barrier.polls]:
            floor = self.transfers[key].floor if key in self.transfers else 0
            self.barrier.abandon(key, Outcome(floor, broken.reason, broken.detail))
        for transfer_id in list(self.server.parked):
            self.server.offered(transfer_id)
        self.settlement.abandon()
        self.scrubs.abandon()
