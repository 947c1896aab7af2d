"""One rank's fetch by content: go through the sources in order, take a part from each that has more, and vote once.

Ranks need not find the same sources. The barrier admits what all of them have reached.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from kvferry.engine.extent import Snapshot
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Finish, Hints, Job, Locate, SourceUse
from kvferry.engine.protocol.context import Context
from kvferry.engine.protocol.group.barrier import Barrier
from kvferry.engine.protocol.group.membership import Membership
from kvferry.engine.protocol.lifecycle import FETCH, Event, State
from kvferry.engine.protocol.messages import Ballot, Decision, Found, Key, Outcome
from kvferry.engine.protocol.receive.inbound import InboundTransfer
from kvferry.engine.protocol.receive.ledger import Ledger
from kvferry.engine.protocol.receive.part import Part
from kvferry.engine.protocol.receive.question import Question, tags_after
from kvferry.engine.protocol.receive.receive import audit_jobs, own_outcome
from kvferry.engine.protocol.receive.senders import Sender, Senders
from kvferry.engine.protocol.transfer import OUTDATED
from kvferry.engine.verdict import Evidence, Reason
from kvferry.kernels.table import Digests

_MAX_TURNS = 4  # of one source. A peer that loses a block in mid-read gets another, for the blocks before that one.


@dataclass(eq=False)
class _Source:
    use: SourceUse
    hints: Hints | None = None
    is_store: bool = False
    turns: int = 0
    question: Question | None = None


class Search(InboundTransfer):
    table = FETCH
    first_state = State.ASKING

    def __init__(
        self,
        context: Context,
        barrier: Barrier,
        key: Key,
        on_done: Callable[[Key], None],
        group: Membership,
        senders: Senders,
        snapshot: Snapshot,
    ) -> None:
        super().__init__(context, barrier, key, on_done, group)
        self._snapshot, self._senders = snapshot, senders
        self.part: Part | None = None
        self._sources: dict[str, _Source] = {}
        self._waiting: deque[_Source] = deque()  # the first has its turn
        self._questions: dict[int, Question] = {}
        self._tags = cache(partial(tags_after, snapshot.prompt))
        self._turn_s = context.now_s
        self._attempt = -1
        self._have = snapshot.valid
        self._givers: list[_Source] = []  # of the tokens that it has gained
        self._ledgers: list[Ledger] = []  # of their rows
        self._audits: dict[Job, Ledger] = {}
        self._overwritten = False  # whether a part has written over the state that the extent came with
        self._repairs = 0
        self._evidence: tuple[Evidence, ...] = ()
        self._troubles: list[str] = []

    @property
    def snapshot(self) -> Snapshot:
        return self._snapshot

    @property
    def floor(self) -> int:
        return self.snapshot.floor

    def start(self, sources: Sequence[str | Hints]) -> None:
        if self.snapshot.epoch.over:
            self.abort(Reason.CANCELLED, OUTDATED)
            return
        self.start_clock()
        self._waiting += self._new(sources)
        self._go_on()

    def located(self, addresses: Sequence[str]) -> None:
        """A directory's peers take its place in the line."""
        if self.state is State.ASKING:
            self._waiting[0].use.hit = bool(addresses)
            self._end_turn()
            self._waiting.extendleft(reversed(self._new(addresses)))
            self._go_on()

    def on_found(self, sender: Sender, rank: int, found: Found) -> None:
        if (question := self._questions.get(found.attempt)) is not None and question.sender is sender:
            question.on_found(rank, found)

    def _new(self, sources: Sequence[str | Hints]) -> list[_Source]:
        """Without this engine itself, and without those that are known."""
        found = []
        for source in dict.fromkeys(sources):
            address, hints = (source, None) if isinstance(source, str) else (source.address, source)
            if address not in self._sources and address != self.config.group_address:
                known = self._senders.by_address.get(address)
                self._sources[address] = _Source(SourceUse(address), hints, known is not None and known.is_store)
                found.append(self._sources[address])
        return found

    def _go_on(self) -> None:
        """Until a source keeps it waiting, or none is left."""
        while self.state is State.ASKING and not self.copies:
            if not self._waiting or self._have == len(self.snapshot.prompt):
                self._close_questions()
                self._conclude()
            elif (hints := (source := self._waiting[0]).hints) is not None:
                self.context.actions.append(Locate(self.key, hints, self.snapshot.prompt, self._have))
                return
            elif (tokens := self._offered(source)) is None:
                return
            elif tokens > self._have:
                self._take(source, tokens)
            else:
                self._end_turn()

    def _offered(self, source: _Source) -> int | None:
        """How far a source may bring the prompt, or None while it is being asked. A store finds out as it reads."""
        sender = self._senders.by_address.get(source.use.address)
        if source.is_store:
            assert sender is not None
            if sender.mismatch is None:
                return len(self.snapshot.prompt)
            self._blame(source, f"it has another {sender.mismatch.what}")
            return 0
        if source.question is None:
            self._ask_peers()
        assert source.question is not None
        if source.question.open:
            return None
        if source.question.trouble or source.question.sender is not self._senders.by_address.get(source.use.address):
            self._blame(source, source.question.trouble or "its connection has closed")
            return 0
        now = self._snapshot_now()
        ends = sorted((end for end in source.question.ends if end > self._have), reverse=True)
        return next((end for end in ends if now.has_blocks_for(end, self.config.block_rows)), 0)

    def _ask_peers(self) -> None:
        """All at once, so that many which miss or hang cost no more time than one."""
        for source in self._waiting:
            if source.question is None and source.hints is None and not source.is_store:
                number, tags, answered = (
                    len(self._questions),
                    partial(self._tags, self._have),
                    partial(self._heard, source),
                )
                source.question = self._questions[number] = Question(
                    self.context, self._senders, source.use.address, self.key, number, self._have, tags, answered
                )

    def _heard(self, source: _Source) -> None:
        if self._waiting and self._waiting[0] is source:
            self._go_on()

    def _snapshot_now(self) -> Snapshot:
        fill_from = {name: max(row, self._have) for name, row in self.snapshot.fill_from.items()}
        return replace(self.snapshot, valid=self._have, fill_from=fill_from, cached=None)

    def _take(self, source: _Source, tokens: int) -> None:
        assert self.deadline_s is not None
        self.move(Event.FETCH)
        self.copies += 1
        context, address = self.context, source.use.address
        self.part = Part(
            context, self._barrier, self.key, self._group, self._senders, address, self._snapshot_now(), self._took
        )
        others = any(
            each.question is None or each.question.open or each.question.ends for each in list(self._waiting)[1:]
        )
        self.part.begin(tokens, self._attempt, (context.now_s + self.deadline_s) / 2 if others else math.inf)

    def _took(self, ballot: Ballot) -> None:
        part, source, outcome, self.part = self.part, self._waiting[0], ballot.outcome, None
        assert part is not None
        self._attempt = part.last_attempt
        self.size_bytes += part.size_bytes
        self._repairs += outcome.repairs
        self._evidence = (*self._evidence, *outcome.evidence)[: limits.MAX_EVIDENCE]
        source.use.size_bytes += part.size_bytes
        source.use.bad_blocks += part.bad_blocks
        if part.failure is not None and self.state is State.COPYING and part.failure.reason is not Reason.MISS:
            self._blame(source, part.failure.detail)
        self._end_turn()
        if part.refused and source.turns < _MAX_TURNS:
            source.question = None
            self._waiting.appendleft(source)
        doubted = [ledger for ledger in self._ledgers if part.suspect and not ledger.route.group.rules.one_position]
        # Earlier parts have counted rows that were copied from the cache, and no audit can clear those.
        unaudited = part.suspect and bool(self.snapshot.reused) and self._have > self.snapshot.valid
        if part.suspect:
            self.suspect, self._snapshot = True, replace(self.snapshot, reused={})
        if part.wrote or ballot.reached is not None:
            self._gain(source, part, ballot)
        if doubted and not unaudited and self._ledgers and self.state is State.COPYING:
            self.move(Event.AUDIT)
            self._audits = {
                job: ledger for ledger in doubted for job in audit_jobs(self.config, self.key, self.snapshot, ledger)
            }
            self.copies += len(self._audits)
            self.context.actions += self._audits
        elif doubted or unaudited:
            self._start_over()
        self._after_turn()

    def _gain(self, source: _Source, part: Part, ballot: Ballot) -> None:
        """Keep what a part has verified, in whole cells, so that it can be audited later."""
        tokens, resume = ballot.reached, self.snapshot.spec.resume
        self._overwritten |= part.wrote
        if tokens is None:
            cell = max((ledger.cell * ledger.route.group.row_tokens for ledger in part.ledgers), default=1)
            tokens = max(self._have, ballot.outcome.tokens - ballot.outcome.tokens % cell)
            if resume.one_position or ballot.outcome.tokens < self._have:
                self._start_over()
                return
        if tokens > self._have:
            self._ledgers = [ledger for ledger in self._ledgers if not ledger.route.group.rules.one_position]
            for ledger in part.ledgers:
                if ledger.rows.start < (stop := ledger.route.group.rows(tokens).stop):
                    ledger.cut(stop)
                    self._ledgers.append(ledger)
            source.use.hit, source.use.tokens = True, source.use.tokens + tokens - self._have
            self._have = tokens
            self._givers.append(source)

    def _start_over(self) -> None:
        """What it had gained is spoilt, so those that gave it get another turn after the rest."""
        givers, self._givers = dict.fromkeys(self._givers), []
        self._have, self._ledgers = self.snapshot.valid, []
        for source in givers:
            source.use.hit, source.use.tokens = False, 0
            if source.turns < _MAX_TURNS and source not in self._waiting:
                self._waiting.append(source)
        self._close_questions()
        for source in self._waiting:
            source.question = None

    def copied(self, job: Job, seen: Digests | None) -> None:
        if self.part is not None:
            self.part.copied(job, seen)
            return
        ledger = self._audits.pop(job)
        if seen is not None:
            ledger.record_audit(job.rows, seen)
        if not self._audits and not all(ledger.clean() for ledger in self._ledgers):
            self._start_over()
        self._after_turn()

    def _after_turn(self) -> None:
        """A part or an audit's job has ended."""
        going = self.state in (State.COPYING, State.AUDITING) and not self._audits
        self.copy_ended()
        if going:
            self.move(Event.NEXT)
            self._go_on()

    def _end_turn(self) -> None:
        source = self._waiting.popleft()
        source.turns += 1
        source.use.seconds += self.context.now_s - self._turn_s
        self._turn_s = self.context.now_s

    def _blame(self, source: _Source, trouble: str) -> None:
        source.use.failed, source.use.trouble = True, trouble
        self._troubles.append(f"{source.use.address}: {trouble}")

    def _close_questions(self) -> None:
        for question in self._questions.values():
            question.close()

    def _stop_copies(self) -> None:
        self._close_questions()
        if self.part is not None:
            self.part.abort(Reason.CANCELLED, "the fetch has ended")
        super()._stop_copies()

    def findings(self) -> Ballot:
        snapshot, have, length = self.snapshot, self._have, len(self.snapshot.prompt)
        outcome = self.failure or Outcome(0, None)
        if self.failure is None and have < length:
            detail = "; ".join([f"the sources gave {have} of {length} tokens", *self._troubles[: limits.MAX_EVIDENCE]])
            outcome = Outcome(0, Reason.MISS, detail[: limits.MAX_DETAIL_CHARS])
        gained = have > snapshot.valid
        tokens = snapshot.resumable(have, have) if gained else snapshot.floor
        outcome = outcome._replace(tokens=tokens, evidence=self._evidence, repairs=self._repairs)
        reached, prompt = have if gained or not self._overwritten else None, snapshot.prompt.key(length)
        return Ballot(outcome, reached=reached, floor=snapshot.floor, anchors=snapshot.anchors, prompt=prompt)

    def adopt(self, decision: Decision) -> Outcome:
        return own_outcome(decision, self.snapshot)

    def finish(self, decision: Decision) -> Finish:
        arrived = [part for ledger in self._ledgers for part in ledger.arrived()]
        uses = [source.use for source in self._sources.values() if source.turns]
        return super().finish(decision)._replace(arrived=arrived, sources=uses)

    def waiting_for(self) -> str:
        return self._waiting[0].use.address if self._waiting else "its own pages"
