"""What a fetch takes from one source: a receive like any other, which reports to the fetch and casts no vote."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import asdict, replace

from kvferry.engine.extent import Snapshot
from kvferry.engine.protocol.actions import Job
from kvferry.engine.protocol.context import Context
from kvferry.engine.protocol.group.barrier import Barrier
from kvferry.engine.protocol.group.membership import Membership
from kvferry.engine.protocol.lifecycle import Event, State
from kvferry.engine.protocol.messages import Ballot, EndRead, Fetch, Key, Read, Refuse
from kvferry.engine.protocol.receive.ledger import Ledger
from kvferry.engine.protocol.receive.question import keys_after
from kvferry.engine.protocol.receive.receive import Receive
from kvferry.engine.protocol.receive.senders import Senders
from kvferry.engine.verdict import Reason
from kvferry.kernels.table import Digests


class Part(Receive):
    """`ended` is told once no copy runs any more, but never by `begin`."""

    by_content = True

    def __init__(
        self,
        context: Context,
        barrier: Barrier,
        key: Key,
        group: Membership,
        senders: Senders,
        address: str,
        snapshot: Snapshot,
        ended: Callable[[Ballot], None],
    ) -> None:
        super().__init__(context, barrier, key, lambda _: None, group, senders, address, None, snapshot)
        self.refused = False
        self.bad_blocks = 0
        self._start, self._ended = snapshot, ended
        self._moved_s = self._stop_s = context.now_s
        self._keys = b""

    @property
    def ledgers(self) -> list[Ledger]:
        return list(self._ledgers.values())

    @property
    def last_attempt(self) -> int:
        return self._attempt

    @property
    def wrote(self) -> bool:
        return any(fetch.placed for attempt in self._attempts for fetch in attempt.values())

    def begin(self, tokens: int, after_attempt: int, stop_s: float) -> None:
        """Fetch up to this many tokens from a source that is ready, and give up at `stop_s` or when it stalls."""
        self._attempt, self._stop_s, start = after_attempt, stop_s, self._start
        if grain := self.sender.grain:
            self._keys = b"".join(
                keys_after(start.prompt, start.valid, grain)[: tokens // grain - start.valid // grain]
            )
        self._aim(tokens)
        self.move(Event.START)
        self._plan(Event.FETCH)
        self._watch()

    def connect(self) -> None:
        """It claims nothing."""

    def on_refuse(self, refuse: Refuse) -> None:
        if self.state in (State.COPYING, State.SUSPECT):
            self.refused = refuse.reason in (Reason.MISS, Reason.CONTENT)
            self.bad_blocks += refuse.reason is Reason.CONTENT
            super().on_refuse(refuse)

    def copied(self, job: Job, seen: Digests | None) -> None:
        self._moved_s = self.context.now_s
        super().copied(job, seen)

    def vote(self) -> None:
        ballot = self.ballot()
        self.context.timers.cancel(("source", self.key))
        self._senders.leave(self.sender, self)
        self.sender.tell(EndRead(self.key.id, ballot.outcome))
        self._ended(ballot)

    def _request(self, link: int, fetch: Fetch) -> None:
        if not self.sender.is_store:
            fetch = replace(Read(**asdict(fetch), have=self._start.valid), key=self._keys)
        self.context.send(link, fetch)

    def _judge(self) -> None:
        """A peer checks its own blocks, so whatever else fails here was spoilt on the way."""
        if self.state is State.AUDITING and not self.copies and self.sender.is_store and not self._repairs:
            self.bad_blocks += sum(-(-len(rows) // each.cell) for each in self.ledgers for rows in each.failed())
        super()._judge()

    def _watch(self) -> None:
        """A source that is busy with this engine's other transfers has not stalled."""
        context, sender, wait_s = self.context, self.sender, self.config.source_timeout_s
        ranks = [rank for rank, each in self._fetches.items() if each.total_bytes is None] or list(self._fetches)
        stalls_s = max(self._moved_s, min(sender.heard_s.get(rank, 0.0) for rank in ranks)) + wait_s
        if stalls_s <= context.now_s:
            if not sender.is_store:
                self._senders.fell_silent(sender, ranks)
            self.abort(Reason.TIMEOUT, f"nothing came for {wait_s:g} s")
        elif self._stop_s <= context.now_s:
            self.abort(Reason.TIMEOUT, "it took half of the time that was left")
        else:
            context.timers.set(("source", self.key), min(stalls_s, self._stop_s), self._watch)
