"""Who is in this engine's group. Rank 0 listens, the others join it, and a group that loses a rank stays broken.

A rank that is turned away has shared nothing yet, and may have met a rank 0 that is about to restart. It counts as
broken only until that rank 0 has gone, and then joins the next.
"""

from __future__ import annotations

from collections.abc import Callable

from kvferry.engine.layout.plan import plan
from kvferry.engine.layout.shard import Shard
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Hangup
from kvferry.engine.protocol.context import Context, shard_of
from kvferry.engine.protocol.messages import Broken, Join, Joined, Member, Message
from kvferry.engine.verdict import Reason

_REJOIN_S = 0.05
_OTHER_VERSION_REJOIN_S = 1.0


class Membership:
    """`on_change` runs when this rank has joined, when the group is complete, and when `broken` changes."""

    def __init__(self, context: Context, on_change: Callable[[], None]) -> None:
        self._context = context
        self._config = config = context.config
        self._on_change = on_change
        self._members = {config.rank: config.member}
        self._unsent: list[Message] = []
        self.leads = config.rank == 0
        self.ranks: dict[int, int] = {}  # by link: rank 0 has the others', and they have rank 0's
        self.owner = config.incarnation if self.leads else None
        self.broken: Broken | None = None
        if not self.leads:
            self._join()

    @property
    def roster(self) -> tuple[Member, ...] | None:
        """Every rank, in order, once rank 0 has heard from all."""
        if len(self._members) < self._config.size:
            return None
        return tuple(member for _, member in sorted(self._members.items()))

    def tell(self, message: Message) -> None:
        """Send from rank 0 to all others, or from another rank to rank 0."""
        if self.owner is None:
            self._unsent.append(message)
            return
        for link in self.ranks:
            self._context.send(link, message)

    def on_join(self, link: int, join: Join) -> None:
        if link in self.ranks:
            return self._context.drop()
        refusal = self.broken or self._objection(join)
        if refusal is not None:
            return self._context.send(link, refusal)
        self.ranks[link], self._members[join.rank] = join.rank, join.member
        self._context.send(link, Joined(self._config.incarnation))
        if (roster := self.roster) is not None:
            try:
                plan(self._config.spec, Shard(), [shard_of(member) for member in roster])
            except ValueError as error:
                return self.fail(Reason.INCOMPATIBLE, f"the group's shards do not make a whole cache: {error}")
            self._on_change()
        return None

    def _objection(self, join: Join) -> Broken | None:
        config = self._config
        try:
            mismatch = config.mismatch(config.spec, config.parse_spec(join.spec))
            if not self.leads:
                raise ValueError(f"the leader's address belongs to rank {config.rank}")
            if join.size != config.size or not join.rank < join.size:
                raise ValueError(f"rank 0 has a group of {config.size}, and rank {join.rank} one of {join.size}")
            if join.rank in self._members:
                raise ValueError(f"rank {join.rank} has joined already")
            if mismatch is not None:
                raise ValueError(f"rank {join.rank} has another spec than {mismatch}")
        except ValueError as error:
            return Broken(Reason.INCOMPATIBLE, str(error)[: limits.MAX_DETAIL_CHARS])
        return None

    def on_joined(self, joined: Joined) -> None:
        if self.owner is None:
            self.owner, self.broken = joined.incarnation, None
            unsent, self._unsent = self._unsent, []
            for message in unsent:
                self.tell(message)
            self._on_change()

    def on_broken(self, broken: Broken) -> None:
        if self.owner is None:  # the link stays open, since its end tells when that rank 0 has gone
            self._turned_away(broken)
        else:
            self.fail(broken.reason, broken.detail)

    def link_lost(self, link: int, reason: Reason, detail: str) -> None:
        rank, context = self.ranks.pop(link), self._context
        detail = f"rank {rank} is lost: {detail}"
        if not self.leads:
            context.actions.append(Hangup(link))
        if self.owner is not None:
            self.fail(Reason.RANK_LOST if reason is Reason.PEER_LOST else reason, detail)
        elif reason is Reason.PEER_LOST:
            context.timers.set("join", context.now_s + _REJOIN_S, self._join)
            if self.broken is not None:
                self.broken = None
                self._on_change()
        else:
            context.timers.set("join", context.now_s + _OTHER_VERSION_REJOIN_S, self._join)
            self._turned_away(Broken(reason, detail[: limits.MAX_DETAIL_CHARS]))

    def fail(self, reason: Reason, detail: str) -> None:
        """Break the group for good."""
        first, self.broken = self.broken is None, self.broken or Broken(reason, detail[: limits.MAX_DETAIL_CHARS])
        self._context.timers.cancel("join")
        if self.leads:
            self.tell(self.broken)
        else:
            self._context.actions += [Hangup(link) for link in self.ranks]
        self.ranks, self._unsent = {}, []
        if first:
            self._on_change()

    def _turned_away(self, broken: Broken) -> None:
        self.broken, self._unsent = broken, []
        self._on_change()

    def _join(self) -> None:
        config = self._config
        link = self._context.dial(config.leader)
        self.ranks[link] = 0
        self._context.send(link, Join(config.rank, config.size, config.spec_wire, config.member))
