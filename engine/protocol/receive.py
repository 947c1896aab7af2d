"""One rank's receive: fetch what it lacks, check it, repair what failed, and vote."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice

import numpy as np

from kvferry.engine.extent import Snapshot, blocks_of
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Audit, Job, Scatter
from kvferry.engine.protocol.attempt import Order
from kvferry.engine.protocol.barrier import Barrier
from kvferry.engine.protocol.context import Context, chunk_stop
from kvferry.engine.protocol.ledger import Ledger
from kvferry.engine.protocol.lifecycle import RECEIVE, Event, State
from kvferry.engine.protocol.membership import Membership
from kvferry.engine.protocol.messages import (
    Ack,
    Ballot,
    Claim,
    Decision,
    Done,
    Fetch,
    Key,
    Outcome,
    Refuse,
    Release,
    Result,
)
from kvferry.engine.protocol.sources import Source
from kvferry.engine.protocol.transfer import Transfer
from kvferry.engine.verdict import Evidence, Reason
from kvferry.kernels.table import Digests, Int64s, Rows


class Receive(Transfer):
    table = RECEIVE
    first_state = State.QUEUED

    def __init__(
        self,
        context: Context,
        barrier: Barrier,
        key: Key,
        on_done: Callable[[Key], None],
        group: Membership,
        source: Source,
        snapshot: Snapshot | None,
    ) -> None:
        super().__init__(context, barrier, key, on_done)
        self.source = source
        self._group = group
        self._snapshot = snapshot
        self._prompt_key = b""
        self._target = 0  # the tokens being fetched: all of them, unless a store has fewer
        self._available = 0
        self._ledgers: list[Ledger] = []
        self._orders: dict[int, Order] = {}  # by the sender's rank
        self._attempt = -1
        self._repairs = 0
        self._suspect = False  # something failed a check, so a stray write may have spoilt rows that had passed
        self._wrote = False  # a copy that failed counts, since it may have got half-way
        self._metas: dict[int, bytes] = {}
        self._evidence: list[Evidence] = []
        source.add(self)

    @property
    def snapshot(self) -> Snapshot | None:
        """None while the receive is queued."""
        return self._snapshot

    @property
    def floor(self) -> int:
        return 0 if self._snapshot is None else self._snapshot.floor

    def start(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot  # even after a vote: the outcome must speak of this extent's cached prefix
        self._target = self._available = len(snapshot.prompt)
        self._prompt_key = snapshot.prompt.key(self._target)
        if self.move(Event.START):
            self.start_clock()
            self.connect()

    def connect(self) -> None:
        """Go on, if the source and this rank's group are both ready."""
        source, owner = self.source, self._group.owner
        if self.state not in (State.QUEUED, State.CONNECTING):
            return
        if (mismatch := source.mismatch) is not None:
            self._incompatible(mismatch)
        elif source.ready and owner is not None:
            if self.state is State.CONNECTING:
                self._plan()
            for rank, link in source.links.items():
                if rank not in self._orders:
                    self.context.send(link, Claim(self.key.id, owner, self.context.spec.fingerprint))

    def _incompatible(self, mismatch: Evidence) -> None:
        detail = f"{mismatch.what} is {mismatch.expected!r} on the receiver and {mismatch.seen!r} on the sender"
        self.abort(Reason.INCOMPATIBLE, detail, (mismatch,))

    def on_refuse(self, refuse: Refuse) -> None:
        if refuse.model is None:
            self.abort(refuse.reason, refuse.detail)
        else:
            models = (model[: limits.MAX_DETAIL_CHARS] for model in (self.context.spec.model, refuse.model))
            self._incompatible(Evidence(self.config.rank, "model", next(models), next(models)))

    def _plan(self) -> None:
        assert self._snapshot is not None
        lacking = ((route, self._snapshot.lacking(route.group, self._target)) for route in self.source.routes)
        self._ledgers = [Ledger(self.config.spec, route, rows) for route, rows in lacking if rows]
        # The sender's rank 0 is asked even for nothing, since it checks the prompt and has the meta.
        ask_anyway = self.config.rank == 0 or not self._ledgers
        self._fetch(((ledger, ledger.rows) for ledger in self._ledgers), [0] if ask_anyway else [])

    def _fetch(self, spans: Iterable[tuple[Ledger, range]], also: Iterable[int] = ()) -> None:
        assert self._group.owner is not None
        assert not self.copies
        self.move(Event.FETCH)
        self._attempt += 1
        orders = defaultdict(Order, {rank: Order() for rank in also})
        for ledger, rows in spans:
            orders[ledger.route.sender].spans.append((ledger, rows))
        self._orders = dict(orders)
        head = (
            self.key.id,
            self._group.owner,
            self.context.spec.fingerprint,
            self._attempt,
            self._target,
            self._prompt_key,
        )
        for rank, order in orders.items():
            link = self.source.links[rank]
            direct = self.source.direct.get(link, False)
            self.context.send(link, Fetch(*head, direct, self.config.most_bytes(direct), order.wire()))

    def _order(self, rank: int, attempt: int) -> Order | None:
        """The open order that a frame belongs to. An older attempt's frames belong to none."""
        order = self._orders.get(rank)
        if self.state is State.COPYING and attempt == self._attempt and order and order.total_bytes is None:
            return order
        self.context.counters["frames_late"] += 1
        return None

    def on_result(self, link: int, rank: int, result: Result) -> None:
        order = self._order(rank, result.attempt)
        most_bytes = max(self.config.slot_bytes, self.config.most_bytes(self.source.direct.get(link, False)))
        place = None if order is None else order.place(result, most_bytes)
        if place is None:
            self.context.send(link, Ack(result.ticket))
            return
        ledger, rows = place
        self._wrote = True
        done = partial(self._scattered, ledger)
        self._submit(Scatter(self.key, ledger.route, rows, self._blocks(ledger, rows), done, link, result))

    def on_done(self, rank: int, done: Done) -> None:
        if (order := self._order(rank, done.attempt)) is not None:
            order.total_bytes = done.size_bytes
            if done.meta is not None and len(done.meta) <= limits.MAX_META_BYTES:
                self._metas[rank] = done.meta
            if self.source.is_store:
                assert self._snapshot is not None
                self._available = min(self._available, max(done.tokens, self._snapshot.valid))
            self._review()

    def _blocks(self, ledger: Ledger, rows: Rows) -> Int64s:
        assert self._snapshot is not None
        name = ledger.route.group.name
        return blocks_of(self._snapshot.tables[name], range(rows.start, rows.stop), self.config.block_rows[name])

    def _submit(self, job: Job) -> None:
        self.copies += 1
        self.context.actions.append(job)

    def _scattered(self, ledger: Ledger, job: Scatter, seen: Digests | None) -> None:
        if self.source.links:
            self.context.send(job.link, Ack(job.result.ticket))
        if seen is not None:
            self.size_bytes += job.size_bytes
            self.context.counters["bytes_received"] += job.size_bytes
            expected = np.frombuffer(job.result.digests, dtype=np.uint64).reshape(seen.shape)
            self._suspect |= not ledger.record(job.rows, expected, seen)
        elif self.state is State.COPYING:  # not revoked, so it failed, perhaps half-way
            self._suspect = True
        else:  # revoked or failed: the shell does not say which
            ledger.doubt(job.rows)
        self.copy_ended()
        self._review()

    def _review(self) -> None:
        """Once an attempt is over: vote if it was clean, or else read everything back."""
        if self.state is not State.COPYING or self.copies or any(o.total_bytes is None for o in self._orders.values()):
            return
        if self._available < self._target:
            assert self._snapshot is not None
            self._target = self._available
            self._prompt_key, self._suspect = self._snapshot.prompt.key(self._target), False
            self._plan()
            return
        for rank, order in self._orders.items():
            if not order.adds_up():
                self._suspect = True
                if not order.explained():
                    self._disown(rank, order)
        if not self._suspect and all(ledger.clean() for ledger in self._ledgers):
            self.move(Event.JUDGED)
            self.vote()
        else:
            self._audit()

    def _disown(self, rank: int, order: Order) -> None:
        """The sender's totals are wrong and no one range is to blame, so none of them counts."""
        attested = order.total_bytes if order.attested_bytes == order.expected_bytes else order.attested_bytes
        what = f"bytes attested by sender rank {rank}"
        self._evidence.append(Evidence(self.config.rank, what, order.expected_bytes, min(attested or 0, 1 << 62)))
        for ledger, rows in order.spans:
            ledger.reopen(rows)

    def _audit(self) -> None:
        self.move(Event.MISMATCH)
        self._suspect = True
        for ledger in self._ledgers:
            ledger.forget_seen()
            start, done = ledger.rows.start, partial(self._audited, ledger)
            while start < ledger.rows.stop:
                stop = chunk_stop(ledger.route, start, ledger.rows.stop, ledger.cell, self.config.chunk_bytes)
                rows, start = Rows(start, stop, ledger.cell), stop
                self._submit(Audit(self.key, ledger.route, rows, self._blocks(ledger, rows), done))
        self._judge()

    def _audited(self, ledger: Ledger, job: Audit, seen: Digests | None) -> None:
        if seen is not None:
            ledger.record_audit(job.rows, seen)
        self.copy_ended()
        self._judge()

    def _judge(self) -> None:
        """Once an audit is over, the ledgers say what the pages hold: repair, or vote."""
        if self.state is not State.AUDITING or self.copies:
            return
        failed = [(ledger, rows) for ledger in self._ledgers for rows in ledger.failed()]
        found = chain.from_iterable(ledger.evidence(self.config.rank, self._target) for ledger in self._ledgers)
        self._evidence = [*islice(found, limits.MAX_EVIDENCE), *self._evidence][: limits.MAX_EVIDENCE]
        if failed and self._repairs < self.config.max_repairs:
            self._repairs += 1
            self.context.counters["repairs"] += 1
            for ledger, rows in failed:
                ledger.reopen(rows)
            self._fetch(failed)
            return
        self._suspect = False
        if failed:
            reason = Reason.CONTENT if all(ledger.covered() for ledger in self._ledgers) else Reason.COVERAGE
            self.failure = Outcome(0, reason, f"failed ranges: {len(failed)}, repairs tried: {self._repairs}")
        self.move(Event.JUDGED)
        self.vote()

    def ballot(self) -> Ballot:
        snapshot, outcome = self._snapshot, self.failure or Outcome(0, None)
        outcome = outcome._replace(
            evidence=(*outcome.evidence, *self._evidence)[: limits.MAX_EVIDENCE],
            repairs=self._repairs,
            meta=self._metas[min(self._metas)] if self._metas else None,
        )
        if snapshot is None:
            return Ballot(outcome)
        reached, intact, length = None, self._target, len(snapshot.prompt)
        if self.failure is not None:
            firsts = [(ledger.route.group, rows) for ledger in self._ledgers for rows in ledger.failed()[:1]]
            intact = min([intact, *(rows.start * group.row_tokens for group, rows in firsts)])
            intact = 0 if self._suspect or self._attempt < 0 else intact
        elif self._ledgers or not self._wrote:  # else a longer load was given up, after writing over the state
            reached = self._target
        if self.failure is None and self._target < length:
            outcome = outcome._replace(reason=Reason.MISS, detail=f"the store had {self._target} of {length} tokens")
        outcome = outcome._replace(tokens=snapshot.resumable(intact, self._target))
        prompt = self._prompt_key if self._target == length else snapshot.prompt.key(length)
        return Ballot(outcome, reached=reached, floor=snapshot.floor, anchors=snapshot.anchors, prompt=prompt)

    def adopt(self, decision: Decision) -> Outcome:
        outcome = decision.outcome
        if not decision.unanimous:  # it may speak of a longer cached prefix than this rank has
            anchored = self._snapshot is not None and self._snapshot.anchors
            tokens = 0 if anchored and outcome.tokens < self.floor else min(outcome.tokens, self.floor)
            outcome = outcome._replace(tokens=tokens)
        del self.source.users[self]
        self.source.tell(Release(self.key.id, self._group.owner or self.config.life, outcome._replace(meta=None)))
        return outcome

    def waiting_for(self) -> str:
        if self._group.owner is None:
            return f"rank 0 at {self.config.leader}"
        if self.state is State.CONNECTING:
            return f"a connection to every rank of {self.source.address}"
        return f"{'the rest of its bytes' if self.size_bytes else 'an offer'} from {self.source.address}"
