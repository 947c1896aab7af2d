"""What a receive and a fetch share: after a failed check, they read back the cached blocks that they build on.

A write that strays leaves its own place wrong, so a failed check is its only sign, and it may have landed in any block
of the request. Cached blocks are read once, after the last write and before the vote, however the transfer ends.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from kvferry.engine.extent import Snapshot
from kvferry.engine.index import CachedBlock
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import CheckCached, Finish
from kvferry.engine.protocol.context import Context
from kvferry.engine.protocol.group.barrier import Barrier
from kvferry.engine.protocol.group.membership import Membership
from kvferry.engine.protocol.lifecycle import Event, State
from kvferry.engine.protocol.messages import Ballot, Decision, Key, Outcome
from kvferry.engine.protocol.transfer import Transfer
from kvferry.engine.verdict import CACHED_BLOCK, Evidence, Reason, damaged_ends

_STOPPING = State.DRAINING, State.CLOSING


class InboundTransfer(Transfer):
    def __init__(
        self, context: Context, barrier: Barrier, key: Key, on_done: Callable[[Key], None], group: Membership
    ) -> None:
        super().__init__(context, barrier, key, on_done)
        self.suspect = False
        """Whether a check has failed, so that a stray write may have spoilt any of the request's rows."""
        self._group = group
        self._checked = False
        self._damage: Outcome | None = None

    @property
    def snapshot(self) -> Snapshot | None:
        raise NotImplementedError

    def findings(self) -> Ballot:
        """The ballot, if the cached blocks are sound."""
        raise NotImplementedError

    def ballot(self) -> Ballot:
        ballot = self.findings()
        if self._damage is None:
            return ballot
        return ballot._replace(outcome=self._with_damage(ballot.outcome), reached=None, floor=0)

    def checked(self, damaged: Sequence[CachedBlock]) -> None:
        if damaged:
            first = min(damaged, key=lambda block: block.tokens)
            tokens = first.tokens - first.tokens // (first.index + 1), first.tokens
            evidence = Evidence(self.config.rank, CACHED_BLOCK, "its recorded digests", "others", None, tokens)
            detail = f"cached block {first.id} of group {first.group!r:.100} no longer equals its digests"
            self._damage = Outcome(0, Reason.CONTENT, detail, (evidence,))
        stopping = self.state in _STOPPING
        self.copy_ended()
        if not stopping:
            self._conclude()

    def finish(self, decision: Decision) -> Finish:
        decided = damaged_ends(decision.outcome.evidence)
        own = [] if self._damage is None else damaged_ends(self._damage.evidence)
        if late := bool(own) and all(end > own[0] for end in decided):
            decision = replace(decision, outcome=self._with_damage(decision.outcome))
        # A rank drops a damaged block as it commits this verdict, which one that never started does not do.
        if self.config.size > 1 and (late or (decided and (self.snapshot is None or not decision.unanimous))):
            detail = f"{self.key.id!r} met a damaged cached block, and not every rank may have dropped it"
            fail = partial(self._group.fail, Reason.RANK_LOST, detail)
            self.context.timers.set(("damage", self.key), self.context.now_s, fail)
        return super().finish(decision)._replace(suspect=self.suspect)

    def _conclude(self) -> None:
        """Nothing more will be written."""
        if not self._check_cached():
            self.move(Event.JUDGED)
            self.vote()

    def _after_copies(self) -> None:
        if not self.copies and self.state in _STOPPING and not self._check_cached():
            super()._after_copies()

    def _check_cached(self) -> bool:
        """Whether the transfer must now wait for `checked`."""
        if self._checked or not self.suspect:
            return False
        self._checked, snapshot = True, self.snapshot
        if snapshot is None or snapshot.cached is None or (recorded := snapshot.cached()) is None:
            return False
        self.copies += 1
        self.context.actions.append(CheckCached(self.key, recorded))
        return True

    def _with_damage(self, outcome: Outcome) -> Outcome:
        """A transfer that had failed already keeps its reason, which may be a veto."""
        assert self._damage is not None
        if outcome.reason in (None, Reason.MISS):
            outcome = outcome._replace(reason=self._damage.reason, detail=self._damage.detail)
        evidence = *self._damage.evidence, *outcome.evidence[: limits.MAX_EVIDENCE - 1]
        return outcome._replace(tokens=0, evidence=evidence)
