"""What sending, receiving and saving share: one state, a deadline, a vote, and no end while a copy runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from msgspec.structs import replace

from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Finish, Revoke
from kvferry.engine.protocol.context import Context
from kvferry.engine.protocol.group.barrier import Barrier
from kvferry.engine.protocol.lifecycle import PHASES, Event, State, Table
from kvferry.engine.protocol.messages import Ballot, Decision, Key, Outcome, Weight
from kvferry.engine.verdict import Evidence, Reason

OUTDATED = "the extent is from before its cache was cleared or its weights changed"

_VETOES = Reason.CANCELLED, Reason.OVERLOADED


class Transfer:
    table: ClassVar[Table]
    first_state: ClassVar[State]

    def __init__(self, context: Context, barrier: Barrier, key: Key, on_done: Callable[[Key], None]) -> None:
        self.context = context
        self.config = context.config
        self.key = key
        self.state = self.first_state
        self.copies = 0  # jobs that the driver has not reported yet
        self.size_bytes = 0
        self.deadline_s: float | None = None
        self.failure: Outcome | None = None
        self._barrier = barrier
        self._on_done = on_done
        self._history = [(self.state, context.now_s)]
        self._decision: Decision | None = None

    @property
    def floor(self) -> int:
        """The tokens that this rank can vouch for, whatever happened."""
        return 0

    def move(self, event: Event) -> bool:
        """The one place where the state changes. False if the event came too late to matter."""
        state = self.table[self.state, event]
        if state is self.state:
            return False
        self.state = state
        if (phase := PHASES[state]) is not self._history[-1][0]:
            self._history.append((phase, self.context.now_s))
        return True

    def start_clock(self) -> None:
        self.deadline_s = self.context.now_s + self.config.timeout_s
        self.context.timers.set(("deadline", self.key), self.deadline_s, self.time_out)

    def stop_clock(self) -> None:
        self.deadline_s = None
        self.context.timers.cancel(("deadline", self.key))

    def abort(self, reason: Reason, detail: str, evidence: tuple[Evidence, ...] = ()) -> None:
        """Stop working, and vote no once the copies have stopped. Only a veto can overturn a vote already cast."""
        failure = Outcome(0, reason, detail[: limits.MAX_DETAIL_CHARS], evidence)
        overturns = reason in _VETOES and (self.failure is None or self.failure.reason not in _VETOES)
        if self.move(Event.ABORT):
            self.failure = failure
            self._stop_copies()
        elif overturns and self.state is not State.CLOSING:
            self.failure = failure
            if self.state is State.VOTED:
                self.vote()

    def decide(self, decision: Decision) -> None:
        self.move(Event.DECIDED)
        self._decision = replace(decision, outcome=self.adopt(decision))
        self.context.timers.cancel(("deadline", self.key))
        self._stop_copies()

    def copy_ended(self) -> None:
        self.copies -= 1
        self._after_copies()

    def vote(self) -> None:
        ballot = self.ballot()
        if ballot.weight is Weight.VOTE and ballot.outcome.reason in _VETOES:
            outcome = ballot.outcome._replace(tokens=ballot.floor)
            ballot = ballot._replace(outcome=outcome, weight=Weight.VETO, reached=None)
        left_s = self.config.timeout_s if self.deadline_s is None else self.deadline_s - self.context.now_s
        self._barrier.vote(self.key, ballot, max(0.0, left_s))

    def ballot(self) -> Ballot:
        raise NotImplementedError

    def adopt(self, decision: Decision) -> Outcome:
        """Act on the group's decision, and return this rank's outcome."""
        return decision.outcome

    def finish(self, decision: Decision) -> Finish:
        return Finish(self.key, decision.number, decision.outcome, self.size_bytes, self._history)

    def waiting_for(self) -> str:
        raise NotImplementedError

    def time_out(self) -> None:
        detail = f"{self.key.id!r} was waiting for {self.waiting_for()} after {self.config.timeout_s:g} s"
        self.abort(Reason.TIMEOUT, detail)

    def _stop_copies(self) -> None:
        if self.copies:
            self.context.actions.append(Revoke(self.key))
        self._after_copies()

    def _after_copies(self) -> None:
        if self.copies or self.state not in (State.DRAINING, State.CLOSING):
            return
        self.move(Event.COPIES_STOPPED)
        if self._decision is None:
            self.vote()
        else:
            self.context.actions.append(self.finish(self._decision))
            self._on_done(self.key)
