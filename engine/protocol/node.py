"""One engine's whole protocol, with no socket, thread or clock in it.

Set the time, report calls and events, then carry out `take_actions()` and wake at `next_deadline_s()`.
"""

from __future__ import annotations

from collections import OrderedDict

from kvferry.engine.extent import Snapshot
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.protocol import limits
from kvferry.engine.protocol import messages as m
from kvferry.engine.protocol.actions import Action, Job
from kvferry.engine.protocol.barrier import Barrier
from kvferry.engine.protocol.context import Config, Context
from kvferry.engine.protocol.lifecycle import State
from kvferry.engine.protocol.membership import Membership
from kvferry.engine.protocol.messages import Decision, Key, Message, Outcome, Role
from kvferry.engine.protocol.offer import Offer
from kvferry.engine.protocol.receive import Receive
from kvferry.engine.protocol.save import Save
from kvferry.engine.protocol.serving import Serving
from kvferry.engine.protocol.settle import Settlement
from kvferry.engine.protocol.sources import Sources
from kvferry.engine.protocol.transfer import OUTDATED, Transfer
from kvferry.engine.verdict import Reason
from kvferry.kernels.table import Digests


class Node:
    def __init__(self, config: Config) -> None:
        self.context = context = Context(config)
        self.transfers: dict[Key, Transfer] = {}
        self.group = Membership(context, self._group_changed)
        self.barrier = Barrier(context, self.group, self._decided)
        self.settlement = Settlement(context, self.group)
        self.sources = Sources(context)
        self.serving = Serving(context, self.group, self.barrier, self.transfers)
        self._used: OrderedDict[Key, None] = OrderedDict()

    def set_time(self, now_s: float) -> None:
        self.context.now_s = now_s

    def take_actions(self) -> list[Action]:
        actions, self.context.actions = self.context.actions, []
        return actions

    def next_deadline_s(self) -> float | None:
        return self.context.timers.next_s()

    def fire_timers(self) -> None:
        """Report every message that has arrived first: a vote in the inbox is not a missing vote."""
        self.context.timers.fire(self.context.now_s)

    def holdings(self) -> dict[str, int]:
        """What transfers hold in each table. All of it is 0 once they have ended."""
        serving, sources = self.serving, self.sources.by_address.values()
        return {
            "transfers": len(self.transfers),
            "polls": len(self.barrier.polls),
            "rounds": self.settlement.pending,
            "receives": sum(len(source.users) for source in sources),
            "claims": sum(len(client.offers) for client in serving.clients.values()),
            "parked": len(serving.parked),
            "parked_bytes": serving.parked_bytes,
            "streams": serving.outflow.pending,
            "tickets": len(serving.outflow.tickets),
            "staging_bytes": serving.outflow.staging.used_bytes,
        }

    # The caller's side. A key must not be `used` yet.

    def used(self, key: Key) -> bool:
        return key in self.transfers or key in self._used

    def send(self, transfer_id: str, snapshot: Snapshot, ready: int, meta: bytes | None) -> None:
        key = Key(Role.SEND, transfer_id)
        offer = Offer(self.context, self.barrier, key, self._finished, self.serving.outflow.close, snapshot)
        offer.advance(ready, meta)
        if self._admit(offer):
            offer.end_if_outdated()
            self.serving.offered(transfer_id)

    def advance(self, transfer_id: str, ready: int, meta: bytes | None) -> None:
        offer = self.transfers.get(Key(Role.SEND, transfer_id))
        if isinstance(offer, Offer) and offer.open:
            offer.advance(ready, meta)
            self.serving.outflow.advanced(offer)

    def receive(self, transfer_id: str, address: str, snapshot: Snapshot | None) -> None:
        key = Key(Role.RECEIVE, transfer_id)
        receive = Receive(
            self.context, self.barrier, key, self._finished, self.group, self.sources.get(address), snapshot
        )
        if self._admit(receive):
            receive.connect() if snapshot is None else receive.start(snapshot)

    def start(self, transfer_id: str, snapshot: Snapshot) -> None:
        receive = self.transfers.get(Key(Role.RECEIVE, transfer_id))
        if isinstance(receive, Receive):
            receive.start(snapshot)

    def add_store(self, address: str, spec: CacheSpec) -> int:
        return self.sources.add_store(address, spec)

    def save(self, transfer_id: str, address: str, snapshot: Snapshot, tokens: int) -> None:
        save, store = (
            Save(self.context, self.barrier, Key(Role.SEND, transfer_id), self._finished),
            self.sources.get(address),
        )
        if not self._admit(save):
            return
        if snapshot.epoch.over:
            save.abort(Reason.CANCELLED, OUTDATED)
        elif (mismatch := store.mismatch) is not None:
            save.abort(Reason.INCOMPATIBLE, f"the store has another {mismatch.what}", (mismatch,))
        elif any(
            snapshot.spec.group(name).rows(tokens).start < row for name, row in snapshot.held_from.items() if tokens
        ):
            save.abort(Reason.COVERAGE, f"a receive skipped rows of the window at token {tokens}")
        else:
            save.start(store.links[0], snapshot, tokens)

    def cancel(self, key: Key, why: str = "was cancelled") -> None:
        if key in self.transfers:
            side = "sender" if key.role is Role.SEND else "receiver"
            self.transfers[key].abort(Reason.CANCELLED, f"the {side}'s rank {self.context.config.rank} {why}")

    def new_epoch(self, spec: CacheSpec) -> None:
        """The pool's cache was cleared, or its weights became those that `spec` names."""
        why = "cleared its cache" if spec.model == self.context.spec.model else "changed its weights"
        self.context.spec = spec
        for key in list(self.transfers):
            self.cancel(key, why)

    def settle(self, tags: list[int]) -> int:
        return self.settlement.begin(tags)

    def leave(self, detail: str) -> None:
        """Stop waiting for the other ranks, and fail whatever is pending."""
        self.group.fail(Reason.RANK_LOST, detail)

    # The shell's side.

    def handle(self, link: int, message: Message) -> None:
        if link in self.group.ranks:
            self._from_rank(link, message)
        elif link in self.sources.by_link:
            self._from_sender(link, message)
        elif link < 0:  # hung up since
            self.context.counters["frames_late"] += 1
        elif isinstance(message, m.ToSender):
            self.serving.handle(link, message)
        elif isinstance(message, m.Join):
            self.group.on_join(link, message)
        else:
            self.context.drop()

    def link_lost(self, link: int, detail: str, reason: Reason = Reason.PEER_LOST) -> None:
        if link in self.group.ranks:
            self.group.link_lost(link, reason, detail)
        elif link in self.sources.by_link:
            self.sources.lose(link, reason, detail)
        elif link in self.serving.clients:
            self.serving.link_lost(link, detail)

    def attached(self, link: int, *, direct: bool) -> None:
        self.sources.attached(link, direct)

    def copied(self, job: Job, digests: Digests | None) -> None:
        """A job has stopped touching pages. No digests means that it failed or was revoked."""
        job.on_done(job, digests)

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
            case m.Settle():
                self.settlement.on_settle(link, message)
            case m.Joined() if not leads:
                self.group.on_joined(message)
            case m.Broken() if not leads:
                self.group.fail(message.reason, message.detail)
            case _:
                self.context.drop()

    def _from_sender(self, link: int, message: Message) -> None:
        source, rank = self.sources.by_link[link]
        match message:
            case m.Result() | m.Done() | m.Refuse():
                receive = self.transfers.get(Key(Role.RECEIVE, message.id))
                if not isinstance(receive, Receive) or receive.source is not source:
                    self.context.counters["frames_late"] += 1
                    if isinstance(message, m.Result):
                        self.context.send(link, m.Ack(message.ticket))
                elif isinstance(message, m.Result):
                    receive.on_result(link, rank, message)
                elif isinstance(message, m.Done):
                    receive.on_done(rank, message)
                else:
                    receive.on_refuse(message)
            case m.Welcome():
                self.sources.on_welcome(link, message)
            case m.Bye():
                self.sources.lose(link, message.reason, message.detail)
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
            self.barrier.abandon(key, Outcome(transfer.floor, *broken))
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
            self.serving.offered(decision.key.id)

    def _finished(self, key: Key) -> None:
        del self.transfers[key]
        self._used[key] = None
        if len(self._used) > limits.MAX_REMEMBERED:
            oldest, _ = self._used.popitem(last=False)
            self.barrier.decisions.pop(oldest, None)  # or the id's next transfer would adopt it

    def _group_changed(self) -> None:
        self.serving.greet()
        if (broken := self.group.broken) is None:
            for source in list(self.sources.by_address.values()):
                source.wake()
            return
        for key in [*self.transfers, *self.barrier.polls]:
            self.barrier.abandon(key, Outcome(self.transfers[key].floor if key in self.transfers else 0, *broken))
        for transfer_id in list(self.serving.parked):
            self.serving.offered(transfer_id)
        self.settlement.abandon()
