"""One rank's send: blocks held for one receiving group, until that group decides or the lease runs out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kvferry.engine.extent import Snapshot, holds_rows
from kvferry.engine.index import Recorded
from kvferry.engine.layout.plan import Route
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Finish
from kvferry.engine.protocol.context import Context
from kvferry.engine.protocol.group.barrier import Barrier
from kvferry.engine.protocol.lifecycle import SEND, Event, State
from kvferry.engine.protocol.messages import Ballot, Decision, Fetch, Key, Outcome, Refuse, Span, Weight, salt_tag
from kvferry.engine.protocol.transfer import OUTDATED, Transfer
from kvferry.engine.verdict import Evidence, Reason
from kvferry.kernels.table import Int64s


@dataclass(eq=False)
class Client:
    """One receiving rank's link to this one."""

    link: int
    heard_s: float
    address: str = ""
    offers: dict[Offer, None] = field(default_factory=dict)
    parked: set[str] = field(default_factory=set)


class Refusal(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        self.reason, self.detail = reason, detail


def across(reason: Reason) -> Reason:
    """A reason as the other side should hear it. A lost rank breaks only its own group."""
    return Reason.PEER_LOST if reason is Reason.RANK_LOST else reason


def refusal(transfer_id: str, outcome: Outcome) -> Refuse:
    """What to tell a receiver about an offer that has ended."""
    if outcome.reason is None:
        return Refuse(transfer_id, Reason.DUPLICATE_ID, "this offer was delivered already")
    return Refuse(transfer_id, across(outcome.reason), outcome.detail)


class Offer(Transfer):
    table = SEND
    first_state = State.OFFERED

    def __init__(
        self,
        context: Context,
        barrier: Barrier,
        key: Key,
        on_done: Callable[[Key], None],
        on_close: Callable[[Offer], None],
        snapshot: Snapshot,
    ) -> None:
        super().__init__(context, barrier, key, on_done)
        self.snapshot = snapshot
        self.ready = 0
        self.meta: bytes | None = None
        self.owner: int | None = None
        self.receiver = ""
        self.fetches: dict[Client, Fetch | None] = {}  # the latest of each claimant
        self._on_close = on_close
        self._unchecked: dict[Client, tuple[Fetch, list[Route]]] = {}  # until the offer has its windows' blocks
        self._touched_s = context.now_s
        self._checked: tuple[int, bytes] | None = None
        self._watch_lease()

    @property
    def open(self) -> bool:
        return self.state in (State.OFFERED, State.COPYING)

    @property
    def complete(self) -> bool:
        return self.ready == len(self.snapshot.prompt)

    @property
    def tables(self) -> Mapping[str, Int64s]:
        return self.snapshot.tables

    @property
    def recorded(self) -> Recorded | None:
        return self.snapshot.recorded

    def advance(self, ready: int, meta: bytes | None) -> None:
        self.ready, self._touched_s = ready, self.context.now_s
        if meta is not None:
            self.meta = meta
        while self.complete and self._unchecked:
            client, (fetch, routes) = self._unchecked.popitem()
            if self.fetches.get(client) is fetch and (lack := self._lacking_window(fetch, routes)):
                self.fetches[client] = None
                self.context.send(client.link, Refuse(self.key.id, Reason.PROMPT_MISMATCH, lack))

    def end_if_outdated(self) -> None:
        """An epoch can end on another thread, and no request that arrives after that may be served from it."""
        if self.open and self.snapshot.epoch.over:
            self.abort(Reason.CANCELLED, OUTDATED)

    def ready_rows(self, route: Route) -> int:
        """Windows and state keep changing until the last token, so they go with it."""
        if self.complete:
            return 1 << 32
        return self.ready // route.group.row_tokens if route.group.rules.grows else 0

    def claim(self, client: Client, owner: int) -> None:
        """Rank 0 alone chooses the owner, since two receivers can reach the ranks in different orders.

        The other ranks serve whoever asks. No receiver verifies without an answer from rank 0.
        """
        if self.config.rank == 0 and self.owner not in (None, owner):
            raise Refusal(Reason.DUPLICATE_ID, "another receiver has claimed this offer")
        self.owner, self.receiver = owner, client.address
        self.fetches.setdefault(client, None)
        client.offers[self] = None

    def leave(self, client: Client, *, gave_up: bool) -> None:
        """A receiver has gone. Rank 0 says whether that ends the offer."""
        del self.fetches[client], client.offers[self]
        self._touched_s = self.context.now_s
        if gave_up and not any(self.fetches.values()):  # a duplicate must not have started the owner's deadline
            self.stop_clock()

    def accept(self, client: Client, fetch: Fetch, routes: list[Route]) -> None:
        """Check a fetch against the offer before any copy, and raise Refusal if it asks for anything else."""
        self._check_prompt(fetch.tokens, fetch.key, fetch.salt_tag)
        for span, route in zip(fetch.spans, routes, strict=True):
            self._check_span(span, route, fetch.tokens)
        if not self.complete and not self.snapshot.tracked:
            self._unchecked[client] = fetch, routes
        elif lack := self._lacking_window(fetch, routes):
            raise Refusal(Reason.PROMPT_MISMATCH, lack)
        self.fetches[client] = fetch
        self.move(Event.FETCH)
        if self.deadline_s is None:
            self.start_clock()

    def _check_prompt(self, tokens: int, key: bytes, tag: bytes) -> None:
        prompt, spec = self.snapshot.prompt, self.config.spec
        if (tokens, key) == self._checked:
            return
        if tokens > len(prompt):
            raise Refusal(Reason.PROMPT_MISMATCH, f"the receiver has {tokens} tokens, and the offer {len(prompt)}")
        if key != prompt.key(tokens):
            differs = "tokens are" if tag == salt_tag(prompt) else "salt is"
            raise Refusal(Reason.PROMPT_MISMATCH, f"the receiver's {differs} not the offer's")
        if tokens < len(prompt) and not spec.resume.serves_prefix(tokens):
            raise Refusal(Reason.PROMPT_MISMATCH, f"a cache of {len(prompt)} tokens can't resume at token {tokens}")
        self._checked = tokens, key

    def _check_span(self, span: Span, route: Route, tokens: int) -> None:
        name, offered = route.group.name, route.group.rows(tokens)
        within = span.start < span.stop <= offered.stop  # a receiver may want rows before its window, too
        if not within or not 0 < span.cell <= 1 << 32 or route.row_bytes > self.config.slot_bytes:
            raise Refusal(Reason.COVERAGE, f"rows {span.start} to {span.stop} of {name!r} are outside the offer")

    def _lacking_window(self, fetch: Fetch, routes: list[Route]) -> str | None:
        """The other kinds of group were checked for holes when they were offered."""
        for span, route in zip(fetch.spans, routes, strict=True):
            name, rows = route.group.name, range(span.start, span.stop)
            if route.group.rules.slides and (
                rows.start < self.snapshot.held_from.get(name, 0)
                or not holds_rows(self.snapshot.tables[name], rows, self.config.block_rows[name])
            ):
                detail = f"the offer no longer has the window of {name!r} at token {fetch.tokens}"
                return detail[: limits.MAX_DETAIL_CHARS]
        return None

    def release(self, outcome: Outcome) -> None:
        if self.move(Event.JUDGED):
            self.failure = outcome
            self._end()

    def abort(self, reason: Reason, detail: str, evidence: tuple[Evidence, ...] = ()) -> None:
        if self.move(Event.ABORT):
            self.failure = Outcome(0, reason, detail[: limits.MAX_DETAIL_CHARS], evidence)
            self._end()

    def _end(self) -> None:
        assert self.failure is not None
        self._close(self.failure)
        self.vote()

    def ballot(self) -> Ballot:
        assert self.failure is not None
        return Ballot(self.failure, Weight.RELAY)

    def adopt(self, decision: Decision) -> Outcome:
        self._close(decision.outcome)
        self.failure = decision.outcome
        return decision.outcome.with_meta(self.meta)

    def finish(self, decision: Decision) -> Finish:
        return super().finish(decision)._replace(receiver=self.receiver)

    def _close(self, outcome: Outcome) -> None:
        self.context.timers.cancel(("lease", self.key))
        clients, self.fetches = self.fetches, {}
        for client in clients:
            del client.offers[self]
            if outcome.reason is not None:
                self.context.send(client.link, refusal(self.key.id, outcome))
        self._on_close(self)

    def _watch_lease(self) -> None:
        """Any word from a claimant renews the lease, so it is worked out only when it might have run out."""
        ends_s = max([self._touched_s, *(client.heard_s for client in self.fetches)]) + self.config.lease_s
        if ends_s > self.context.now_s:
            self.context.timers.set(("lease", self.key), ends_s, self._watch_lease)
        else:
            self.deadline_s = self.context.now_s
            self.abort(Reason.EXPIRED, f"no receiver of {self.key.id!r} was heard for {self.config.lease_s:g} s")

    def waiting_for(self) -> str:
        return "the receiver's verdict" if self.complete else f"`advance`, with {self.ready} tokens ready,"
