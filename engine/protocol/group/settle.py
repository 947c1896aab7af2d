"""Agrees which transfers have finished on every rank, or which prefixes a scrub has found damaged on any.

Calls pair up by their order, as in any collective.
"""

from __future__ import annotations

from array import array
from functools import partial

from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Settled
from kvferry.engine.protocol.context import Context
from kvferry.engine.protocol.group.membership import Membership
from kvferry.engine.protocol.messages import Scrub, Settle
from kvferry.engine.verdict import Reason


class Settlement:
    def __init__(self, context: Context, group: Membership, *, scrub: bool = False) -> None:
        self._scrub, self._message = scrub, Scrub if scrub else Settle
        self._call = "scrub" if scrub else "settle"
        self._context = context
        self._group = group
        self._open: dict[int, list[int]] = {}  # this rank's own lists
        self._heard: dict[int, dict[int, list[int]]] = {}  # on rank 0, by round and rank
        self._closed = -1
        self._alone = False
        self._next = 0
        self._first = 0  # this rank's number for the group's round 0

    @property
    def pending(self) -> int:
        return len(self._open)

    def begin(self, number: int, tags: list[int]) -> None:
        """Start a round with this rank's finished transfers, in the order of their decisions."""
        context = self._context
        self._open[number], self._next = tags, number + 1
        wait_s = context.config.timeout_s + limits.leader_grace_s(context.config.timeout_s)
        give_up = partial(self._group.fail, Reason.RANK_LOST, f"a rank did not call {self._call} in time")
        context.timers.set((self._call, number), context.now_s + wait_s, give_up)
        if self._group.broken is not None:
            self.abandon()
        elif self._group.leads:
            self._hear(0, number, tags)
        else:
            self._group.tell(self._message(number - self._first, array("q", tags).tobytes()))

    def on_settle(self, link: int, settle: Settle) -> None:
        if len(settle.tags) % 8 or settle.round <= self._closed:
            self._context.drop()
        elif self._group.leads:
            self._hear(self._group.ranks[link], settle.round, array("q", settle.tags).tolist())
        elif settle.round + self._first in self._open:
            self._close(settle.round + self._first, array("q", settle.tags).tolist())

    def resume(self) -> None:
        """The group is whole. The rounds that this rank ended alone, while it was turned away, do not count."""
        if self._alone:
            self._first, self._alone = self._next, False

    def abandon(self) -> None:
        """With no group left to agree with, each round returns what finished here."""
        self._heard.clear()
        self._alone = True
        for number, tags in list(self._open.items()):
            self._close(number, tags)

    def _hear(self, rank: int, number: int, tags: list[int]) -> None:
        lists = self._heard.setdefault(number, {})
        lists[rank] = tags
        if len(lists) == self._context.config.size:
            del self._heard[number]
            self._closed = number
            if self._scrub:
                agreed = sorted(set(tags).union(*lists.values()))
            else:
                common = set(tags).intersection(*lists.values())
                agreed = [tag for tag in lists[0] if tag in common]
            self._group.tell(self._message(number, array("q", agreed).tobytes()))
            self._close(number, agreed)

    def _close(self, number: int, tags: list[int]) -> None:
        del self._open[number]
        self._context.timers.cancel((self._call, number))
        self._context.actions.append(Settled(number, tags, self._scrub))
