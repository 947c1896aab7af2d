"""A send to a store. The driver does the writing; every rank must succeed for the save to count."""

from __future__ import annotations

from kvferry.engine.extent import Snapshot
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import SavePrefix
from kvferry.engine.protocol.lifecycle import SAVE, Event, State
from kvferry.engine.protocol.messages import Ballot, Outcome
from kvferry.engine.protocol.transfer import OUTDATED, Transfer
from kvferry.engine.verdict import Evidence, Reason


class Save(Transfer):
    table = SAVE
    first_state = State.COPYING

    _prompt: bytes | None = None
    _written = Outcome(0, None)

    def start(self, link: int, mismatch: Evidence | None, snapshot: Snapshot, tokens: int) -> None:
        """`mismatch` is how the store's spec differs from the engine's."""
        windows = (snapshot.spec.group(name).rows(tokens).start < row for name, row in snapshot.held_from.items())
        if snapshot.epoch.over:
            self.abort(Reason.CANCELLED, OUTDATED)
        elif mismatch is not None:
            self.abort(Reason.INCOMPATIBLE, f"the store has another {mismatch.what}", (mismatch,))
        elif tokens and any(windows):
            self.abort(Reason.COVERAGE, f"a receive skipped rows of the window at token {tokens}")
        else:
            self._prompt = snapshot.prompt.key(tokens)
            self.start_clock()
            self.copies += 1
            self.context.actions.append(SavePrefix(self.key, link, snapshot, tokens))

    def saved(self, outcome: Outcome, size_bytes: int) -> None:
        self._written = outcome._replace(detail=outcome.detail[: limits.MAX_DETAIL_CHARS])
        self.size_bytes = size_bytes
        self.context.counters["bytes_saved"] += size_bytes
        judged = self.state is State.COPYING
        self.copy_ended()
        if judged:
            self.move(Event.JUDGED)
            self.vote()

    def ballot(self) -> Ballot:
        return Ballot(self.failure or self._written, prompt=self._prompt)

    def waiting_for(self) -> str:
        return "the store"
