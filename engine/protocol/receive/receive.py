"""One rank's receive: fetch what it lacks, check it, repair what failed, and vote."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from kvferry.engine.extent import Snapshot, blocks_of
from kvferry.engine.layout.plan import Route
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Audit, Finish, Job, Scatter
from kvferry.engine.protocol.context import Config, Context, chunk_stop
from kvferry.engine.protocol.group.barrier import Barrier
from kvferry.engine.protocol.group.membership import Membership
from kvferry.engine.protocol.lifecycle import RECEIVE, Event, State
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
    salt_tag,
)
from kvferry.engine.protocol.receive.fetch import PeerFetch
from kvferry.engine.protocol.receive.inbound import InboundTransfer
from kvferry.engine.protocol.receive.ledger import Ledger
from kvferry.engine.protocol.receive.senders import Senders
from kvferry.engine.verdict import Evidence, Reason
from kvferry.kernels.table import Digests, Int64s, Rows

_FETCHING = State.COPYING, State.SUSPECT


class Receive(InboundTransfer):
    table = RECEIVE
    first_state = State.QUEUED
    by_content = False

    def __init__(
        self,
        context: Context,
        barrier: Barrier,
        key: Key,
        on_done: Callable[[Key], None],
        group: Membership,
        senders: Senders,
        address: str,
        incarnation: int | None,
        snapshot: Snapshot | None,
    ) -> None:
        super().__init__(context, barrier, key, on_done, group)
        self.sender = senders.get(address, incarnation)
        self.incarnation = incarnation
        self._senders = senders
        self._snapshot = snapshot
        self._prompt_key = b""
        self._target = 0  # the tokens being fetched: all of them, unless a store has fewer
        self._ledgers: dict[Route, Ledger] = {}
        self._attempts: list[dict[int, PeerFetch]] = []  # each by the sender's rank
        self._attempt = -1
        self._repairs = 0
        self._metas: dict[int, bytes] = {}
        self._evidence: list[Evidence] = []
        self.sender.add(self)

    @property
    def snapshot(self) -> Snapshot | None:
        """None while the receive is queued."""
        return self._snapshot

    @property
    def floor(self) -> int:
        return 0 if self._snapshot is None else self._snapshot.floor

    @property
    def _fetches(self) -> dict[int, PeerFetch]:
        return self._attempts[-1] if self._attempts else {}

    @property
    def _doubts_reused(self) -> bool:
        """Rows that were copied from the cache are in no ledger, so no audit can clear them. They must be fetched."""
        return self.suspect and self._snapshot is not None and bool(self._snapshot.reused)

    def start(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot  # even after a vote: the outcome must speak of this extent's cached prefix
        self._aim(len(snapshot.prompt))
        if self.move(Event.START):
            self.start_clock()
            self.connect()

    def abort(self, reason: Reason, detail: str, evidence: tuple[Evidence, ...] = ()) -> None:
        if self.state in (State.SUSPECT, State.AUDITING):
            self._doubt_everything()
        super().abort(reason, detail, evidence)

    def _aim(self, tokens: int) -> None:
        assert self._snapshot is not None
        self._target, self._prompt_key = tokens, self._snapshot.prompt.key(tokens)

    def connect(self) -> None:
        """Go on, if the sender and this rank's group are both ready."""
        sender, owner = self.sender, self._group.owner
        if self.state not in (State.QUEUED, State.CONNECTING):
            return
        if self._senders.replaced(sender, self.incarnation):
            found = f"its incarnation is {sender.incarnation:016x}, not {self.incarnation:016x}"
            self.abort(Reason.PEER_LOST, f"sender {sender.address} has restarted, or is another engine: {found}")
        elif (mismatch := sender.mismatch) is not None:
            self._incompatible(mismatch)
        elif sender.ready and owner is not None:
            if self.state is State.CONNECTING:
                self._plan(Event.FETCH)
            for rank, link in sender.links.items():
                if rank not in self._fetches:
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

    def _plan(self, event: Event) -> None:
        assert self._snapshot is not None
        if self._doubts_reused:
            self._snapshot = replace(self._snapshot, reused={})
        lacking = ((route, self._snapshot.lacking(route.group, self._target)) for route in self.sender.routes)
        sizes = self.config.block_rows if self._snapshot.keeps_digests else {}
        self._ledgers = {
            route: Ledger(self.config.spec, route, rows, sizes.get(route.group.name)) for route, rows in lacking if rows
        }
        # The sender's rank 0 is asked even for nothing, since it checks the prompt and has the meta.
        ask_anyway = self.config.rank == 0 or not self._ledgers
        self._fetch(event, ((ledger, ledger.rows) for ledger in self._ledgers.values()), [0] if ask_anyway else [])

    def _fetch(self, event: Event, spans: Iterable[tuple[Ledger, range]], also: Iterable[int] = ()) -> None:
        assert not self.copies
        assert self._snapshot is not None
        self.move(event)
        fetches = defaultdict(PeerFetch, {rank: PeerFetch() for rank in also})
        for ledger, rows in spans:
            fetches[ledger.route.sender].spans.append((ledger, rows))
        self._attempts.append(dict(fetches))
        self._attempt += 1
        for rank, fetch in fetches.items():
            link = self.sender.links[rank]
            area, chunk_bytes = self.sender.reading(link)
            message = Fetch(
                id=self.key.id,
                owner=self._group.owner or self.config.incarnation,
                fingerprint=self.context.spec.fingerprint,
                attempt=self._attempt,
                tokens=self._target,
                key=self._prompt_key,
                area=area,
                chunk_bytes=min([chunk_bytes, *(ledger.most_bytes for ledger, _ in fetch.spans)]),
                spans=fetch.wire(),
                salt_tag=b"" if self.by_content else salt_tag(self._snapshot.prompt),
            )
            self._request(link, message)

    def _request(self, link: int, fetch: Fetch) -> None:
        self.context.send(link, fetch)

    def _open_fetch(self, rank: int, attempt: int) -> PeerFetch | None:
        """The unfinished fetch that a frame belongs to. An older attempt's frames belong to none."""
        fetch = self._fetches.get(rank)
        if self.state in _FETCHING and attempt == self._attempt and fetch and fetch.total_bytes is None:
            return fetch
        self.context.counters["frames_late"] += 1
        return None

    def on_result(self, link: int, rank: int, result: Result) -> None:
        fetch = self._open_fetch(rank, result.attempt)
        most_bytes = max(self.config.slot_bytes, self.sender.reading(link).chunk_bytes)
        place = None if fetch is None else fetch.place(result, most_bytes)
        if place is None:
            self.context.send(link, Ack(result.chunk))
            return
        assert self._snapshot is not None
        ledger, (start, stop, _) = place
        rows, by_head = ledger.job_rows(start, stop)
        blocks = _blocks(self.config, self._snapshot, ledger, rows)
        self._submit(Scatter(self.key, ledger.route, rows, blocks, link, result, by_head))

    def on_done(self, rank: int, done: Done) -> None:
        if (fetch := self._open_fetch(rank, done.attempt)) is not None:
            fetch.total_bytes = done.size_bytes
            if done.meta is not None and len(done.meta) <= limits.MAX_META_BYTES:
                self._metas[rank] = done.meta
            if self.sender.is_store:
                assert self._snapshot is not None
                fetch.held_tokens = max(done.tokens, self._snapshot.valid)
            self._review()

    def _submit(self, job: Job) -> None:
        self.copies += 1
        self.context.actions.append(job)

    def copied(self, job: Job, seen: Digests | None) -> None:
        if isinstance(job, Scatter):
            self._scattered(job, seen)
        elif seen is not None and self.state is State.AUDITING:
            self._ledgers[job.route].record_audit(job.rows, seen)
        self.copy_ended()
        self._review()
        self._judge()

    def _scattered(self, job: Scatter, seen: Digests | None) -> None:
        ledger = self._ledgers[job.route]
        if self.sender.links:
            self.context.send(job.link, Ack(job.result.chunk))
        if seen is not None:
            self.size_bytes += job.size_bytes
            self.context.counters["bytes_received"] += job.size_bytes
            expected = np.frombuffer(job.result.digests, dtype=np.uint64).reshape(-1, len(job.route.lanes))
            if not ledger.record(job.rows, expected, seen):
                self._mismatch()
        elif self.state in _FETCHING:  # not revoked, so it failed, perhaps half-way
            self._mismatch()
        else:  # revoked or failed: the driver does not say which
            ledger.doubt(job.rows)

    def _mismatch(self) -> None:
        self.suspect = True
        if self.state in _FETCHING:
            self.move(Event.MISMATCH)
        else:
            self._doubt_everything()

    def _doubt_everything(self) -> None:
        """No audit will tell which rows a stray write has spoilt."""
        for ledger in self._ledgers.values():
            ledger.doubt(ledger.rows)

    def _review(self) -> None:
        """Once an attempt is over: vote if it was clean, or else read everything back."""
        fetches = self._fetches
        if self.state not in _FETCHING or self.copies or any(each.total_bytes is None for each in fetches.values()):
            return
        for fetch in fetches.values():
            if fetch.held_tokens is not None and fetch.held_tokens < self._target:
                self._aim(fetch.held_tokens)
                self._plan(Event.RESTART)
                return
        for rank, fetch in fetches.items():
            if not fetch.adds_up():
                self._mismatch()
                if not fetch.explained():
                    self._disown(rank, fetch)
        if self.state is State.COPYING and all(ledger.clean() for ledger in self._ledgers.values()):
            self._conclude()
        else:
            self._audit()

    def _disown(self, rank: int, fetch: PeerFetch) -> None:
        """The sender's totals are wrong and no one range is to blame, so none of them counts."""
        attested = fetch.total_bytes if fetch.attested_bytes == fetch.expected_bytes else fetch.attested_bytes
        what = f"bytes attested by sender rank {rank}"
        self._evidence.append(Evidence(self.config.rank, what, fetch.expected_bytes, min(attested or 0, 1 << 62)))
        for ledger, rows in fetch.spans:
            ledger.reopen(rows)

    def _audit(self) -> None:
        self._mismatch()
        self.move(Event.AUDIT)
        assert self._snapshot is not None
        for ledger in self._ledgers.values():
            for job in audit_jobs(self.config, self.key, self._snapshot, ledger):
                self._submit(job)
        self._judge()

    def _judge(self) -> None:
        """Once an audit is over, the ledgers say what the pages hold: repair, or vote."""
        if self.state is not State.AUDITING or self.copies:
            return
        ledgers = self._ledgers.values()
        failed = [(ledger, rows) for ledger in ledgers for rows in ledger.failed()]
        found = chain.from_iterable(ledger.evidence(self.config.rank, self._target) for ledger in ledgers)
        self._evidence = [*islice(found, limits.MAX_EVIDENCE), *self._evidence][: limits.MAX_EVIDENCE]
        wrong = bool(failed) or self._doubts_reused
        if wrong and self._repairs < self.config.max_repairs:
            self._repairs += 1
            self.context.counters["repairs"] += 1
            self._repair(failed)
            return
        if wrong:
            reason = Reason.CONTENT if all(ledger.covered() for ledger in ledgers) else Reason.COVERAGE
            self.failure = Outcome(0, reason, f"failed ranges: {len(failed)}, repairs tried: {self._repairs}")
        self._conclude()

    def _repair(self, failed: list[tuple[Ledger, range]]) -> None:
        if self._doubts_reused:
            self._plan(Event.FETCH)
            return
        for ledger, rows in failed:
            ledger.reopen(rows)
        self._fetch(Event.FETCH, failed)

    def findings(self) -> Ballot:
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
            firsts = [(route.group, rows) for route, ledger in self._ledgers.items() for rows in ledger.failed()[:1]]
            intact = min([intact, *(rows.start * group.row_tokens for group, rows in firsts)])
            intact = intact if self._attempts and not self._doubts_reused else 0
        elif self._ledgers or not any(fetch.placed for attempt in self._attempts for fetch in attempt.values()):
            # Otherwise a longer load was given up, after writing over the state.
            reached = self._target
        if self.failure is None and self._target < length:
            detail = f"the store had {self._target} of {length} tokens"
            if snapshot.trimmed:
                detail += " that end where the extent has window blocks, which prepare_load adds"
            outcome = outcome._replace(reason=Reason.MISS, detail=detail)
        outcome = outcome._replace(tokens=snapshot.resumable(intact, self._target))
        prompt = self._prompt_key if self._target == length else snapshot.prompt.key(length)
        return Ballot(outcome, reached=reached, floor=snapshot.floor, anchors=snapshot.anchors, prompt=prompt)

    def adopt(self, decision: Decision) -> Outcome:
        outcome = own_outcome(decision, self._snapshot)
        self._senders.leave(self.sender, self)
        if not self._senders.replaced(self.sender, self.incarnation):  # or the id may be another request's there
            owner = self._group.owner or self.config.incarnation
            self.sender.tell(Release(self.key.id, owner, outcome.with_meta(None)))
        return outcome

    def finish(self, decision: Decision) -> Finish:
        arrived = [part for ledger in self._ledgers.values() for part in ledger.arrived()]
        return super().finish(decision)._replace(arrived=arrived)

    def time_out(self) -> None:
        if self.state is State.CONNECTING and self._group.owner is not None:
            self._senders.timed_out(
                self.sender, [rank for rank, link in self.sender.links.items() if link not in self.sender.greeted]
            )
        elif self.state in _FETCHING:
            self._senders.timed_out(
                self.sender, [rank for rank, each in self._fetches.items() if each.total_bytes is None]
            )
        super().time_out()

    def waiting_for(self) -> str:
        if self._group.owner is None:
            return f"rank 0 at {self.config.leader}"
        if self.state is State.CONNECTING:
            return f"a connection to every rank of {self.sender.address}"
        awaited = "the rest of its bytes" if self.size_bytes else "an offer or its first bytes"
        return f"{awaited} from {self.sender.address}"


def own_outcome(decision: Decision, snapshot: Snapshot | None) -> Outcome:
    """A decision that does not rest on every ballot may speak of a longer cached prefix than this rank has."""
    outcome = decision.outcome
    if decision.unanimous:
        return outcome
    floor, anchored = (0, ()) if snapshot is None else (snapshot.floor, snapshot.anchors)
    return outcome._replace(tokens=0 if anchored and outcome.tokens < floor else min(outcome.tokens, floor))


def audit_jobs(config: Config, key: Key, snapshot: Snapshot, ledger: Ledger) -> Iterator[Audit]:
    """Makes the ledger forget what it has seen, and yields the jobs that find that out again."""
    ledger.forget_seen()
    start, size_bytes = ledger.rows.start, min(config.chunk_bytes, ledger.most_bytes)
    while start < ledger.rows.stop:
        stop = chunk_stop(ledger.route, start, ledger.rows.stop, ledger.cell, size_bytes)
        (rows, by_head), start = ledger.job_rows(start, stop), stop
        yield Audit(key, ledger.route, rows, _blocks(config, snapshot, ledger, rows), by_head)


def _blocks(config: Config, snapshot: Snapshot, ledger: Ledger, rows: Rows) -> Int64s:
    name = ledger.route.group.name
    return blocks_of(snapshot.tables[name], range(rows.start, rows.stop), config.block_rows[name])
