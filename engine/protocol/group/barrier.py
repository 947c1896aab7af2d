"""Turns each rank's ballot into one decision. Rank 0 alone decides, and a missing vote is a no."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from kvferry.engine.protocol import limits
from kvferry.engine.protocol.context import Context
from kvferry.engine.protocol.group.membership import Membership
from kvferry.engine.protocol.messages import Ballot, Decision, Key, Outcome, Role, Vote, Weight
from kvferry.engine.verdict import CACHED_BLOCK, Reason, damaged_ends

_ALONE = 1 << 62  # in the number of a decision that this rank made for itself


def tally(key: Key, ballots: Mapping[int, Ballot], size: int) -> tuple[Outcome, bool]:
    """The intersection of the ranks' ballots, and whether it rests on all of them."""
    cast = [ballot for _, ballot in sorted(ballots.items())]
    for ballot in cast:
        if ballot.weight is Weight.RELAY:
            return ballot.outcome, False
    noes = [ballot.outcome for ballot in sorted(cast, key=_precedence) if ballot.outcome.reason is not None]
    reason, detail = (noes[0].reason, noes[0].detail) if noes else (None, "")
    unanimous = len(cast) == size
    if len({ballot.prompt for ballot in cast} - {None}) > 1:
        reason, detail, unanimous = Reason.PROMPT_MISMATCH, "the ranks were given different tokens or salts", False
    elif not unanimous and reason in (None, Reason.MISS):
        silent = [rank for rank in range(size) if rank not in ballots]
        reason, detail = Reason.TIMEOUT, f"ranks {silent[:16]} did not vote on {key.id!r} in time"
    reached = cast[0].reached
    if not unanimous:
        tokens = min(ballot.floor for ballot in cast)
    elif reached is not None and all(ballot.reached == reached for ballot in cast):
        tokens = reached
    elif len({ballot.anchors for ballot in cast}) > 1:
        tokens = 0
    else:
        tokens = min(ballot.outcome.tokens for ballot in cast)
    found = (item for ballot in cast for item in ballot.outcome.evidence)
    # Every rank's cache acts on a damaged block, so that evidence must not be cut off.
    evidence = tuple(sorted(found, key=lambda item: item.what != CACHED_BLOCK))[: limits.MAX_EVIDENCE]
    repairs = max(ballot.outcome.repairs for ballot in cast)
    meta = next((ballot.outcome.meta for ballot in cast if ballot.outcome.meta is not None and unanimous), None)
    return Outcome(tokens, reason, detail[: limits.MAX_DETAIL_CHARS], evidence, repairs, meta), unanimous


def _changes_caches(decision: Decision, alone: Outcome) -> bool:
    """Whether the other ranks now admit more than one that ended alone, or drop a block."""
    outcome = decision.outcome
    admits = decision.unanimous and (outcome.reason is None or outcome.tokens > alone.tokens)
    return decision.key.role is Role.RECEIVE and (admits or bool(damaged_ends(outcome.evidence)))


def _precedence(ballot: Ballot) -> tuple[bool, bool]:
    return ballot.weight is not Weight.VETO, ballot.outcome.reason is Reason.MISS


@dataclass
class _Poll:
    closes_s: float = float("inf")
    ballots: dict[int, Ballot] = field(default_factory=dict)


class Barrier:
    """Ranks vote by transfer id, in any order. `on_decision` runs once for each id, on every rank."""

    def __init__(self, context: Context, group: Membership, on_decision: Callable[[Decision], None]) -> None:
        self._context = context
        self._group = group
        self._on_decision = on_decision
        self._numbers = itertools.count()
        self._complete: dict[Key, None] = {}
        self.polls: dict[Key, _Poll] = {}
        self.decisions: OrderedDict[Key, Decision] = OrderedDict()

    def vote(self, key: Key, ballot: Ballot, remaining_s: float) -> None:
        context = self._context
        if context.config.size == 1:  # there is nothing to intersect
            outcome = ballot.outcome if ballot.reached is None else ballot.outcome._replace(tokens=ballot.reached)
            return self.on_decision(Decision(key, next(self._numbers), outcome, unanimous=True))
        if self._group.leads:
            return self._count(0, Vote(key, ballot, remaining_s))
        self._group.tell(Vote(key, ballot, remaining_s))
        if ("leader", key) not in context.timers:
            give_up = partial(self._group.fail, Reason.RANK_LOST, f"rank 0 did not decide {key.id!r} in time")
            wait_s = remaining_s + limits.leader_grace_s(context.config.timeout_s)
            context.timers.set(("leader", key), context.now_s + wait_s, give_up)
        return None

    def on_vote(self, link: int, vote: Vote) -> None:
        decision = self.decisions.get(vote.key)
        if decision is None:
            self._count(self._group.ranks[link], vote)
        elif not decision.unanimous:  # the voter may have joined after it was announced
            self._context.send(link, decision)

    def on_decision(self, decision: Decision) -> None:
        key = decision.key
        if (earlier := self.decisions.get(key)) is not None:
            if earlier.number >= _ALONE and _changes_caches(decision, earlier.outcome):
                self._group.fail(
                    Reason.RANK_LOST, f"rank 0 decided {key.id!r} after this rank had ended it as cancelled"
                )
            return
        self.polls.pop(key, None)
        self._context.timers.cancel(("leader", key))
        # Only a rank that voted is told of a `meta`, so no late caller needs it.
        outcome = decision.outcome
        self.decisions[key] = decision if outcome.meta is None else replace(decision, outcome=outcome.with_meta(None))
        if len(self.decisions) > limits.MAX_REMEMBERED:
            self.decisions.popitem(last=False)
        self._on_decision(decision)

    def abandon(self, key: Key, outcome: Outcome) -> None:
        """Fail a transfer on this rank alone, because its group is broken or rank 0 has not confirmed a cancel."""
        self.on_decision(Decision(key, _ALONE | next(self._numbers), outcome, unanimous=False))

    def decide_complete(self) -> None:
        """Call once all that has arrived is counted. After a stall, a rank's yes may be followed by its veto."""
        while self._complete:
            complete, self._complete = self._complete, {}
            for key in complete:
                if key in self.polls:
                    self._decide(key)

    def _count(self, rank: int, vote: Vote) -> None:
        key, context = vote.key, self._context
        poll = self.polls.setdefault(key, _Poll())
        poll.ballots[rank] = vote.ballot
        closes_s = context.now_s + vote.remaining_s + limits.BARRIER_GRACE_S
        if vote.ballot.weight is not Weight.VOTE:
            self._decide(key)
        elif len(poll.ballots) == context.config.size:
            self._complete[key] = None
        elif closes_s < poll.closes_s:
            poll.closes_s = closes_s
            context.timers.set(("leader", key), closes_s, partial(self._decide, key))

    def _decide(self, key: Key) -> None:
        decision = Decision(key, next(self._numbers), *tally(key, self.polls[key].ballots, self._context.config.size))
        self._group.tell(decision)
        self.on_decision(decision)
