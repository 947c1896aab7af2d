"""The sending groups that this rank receives from.

A sender lasts as long as all of its links. When one drops, its receives fail and the next receive dials
afresh, so a frame from a peer's earlier incarnation has no link to arrive on.

Links can also go silent without dropping, as inside a proxy. Such a sender is *retired*: its receives go on to their
own deadlines, in case it was only frozen, and new ones dial afresh.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, Protocol

from kvferry.engine.layout.plan import Route, plan
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Attach, Hangup
from kvferry.engine.protocol.context import Context, shard_of
from kvferry.engine.protocol.messages import Area, Find, Hello, Key, Member, Message, Renew, Welcome
from kvferry.engine.verdict import Evidence, Reason
from kvferry.transport.address import is_single_use

_RENEWALS_PER_LEASE = 4
_RETIRED_LINGER_S = 1.0  # for the last release to leave
_MAX_GONE = 4096


class User(Protocol):
    key: Key
    incarnation: int | None
    """Of the sender that has the offer. None if that may not have started yet."""
    by_content: bool
    """Whether it is part of a fetch, which waits for no peer to start."""

    def connect(self) -> None: ...

    def abort(self, reason: Reason, detail: str, evidence: tuple[Evidence, ...] = ()) -> None: ...


class Reading(NamedTuple):
    """What a link's data plane reads, and the largest chunk that it takes."""

    area: Area
    chunk_bytes: int


class Sender:
    """A sending group, or a store, as this rank sees it."""

    def __init__(self, context: Context, address: str, link: int, *, is_store: bool = False) -> None:
        self._context = context
        self.address = address
        self.is_store = is_store
        self.links = {0: link}  # by the sender's rank
        self.readings: dict[int, Reading] = {}  # for the links whose data plane is open
        self.routes: tuple[Route, ...] = ()
        self.users: dict[User, float] = {}  # since when
        self.heard_s: dict[int, float] = {}  # by the sender's rank
        self.spec: CacheSpec | None = None
        self.members: tuple[Member, ...] = ()
        self.greeted: set[int] = set()
        self._other_layout: Evidence | None = None
        self.ready = False
        self.lease_s: float | None = None
        self.grain = 0  # of the blocks that it shares
        self.silent: set[int] = set()  # ranks that have kept a fetch waiting, until they are heard again
        self.only_fetched = not is_store

    @property
    def mismatch(self) -> Evidence | None:
        """Why no request can succeed. A peer's weights can change, so it compares those itself, for each request."""
        if self.is_store and self.spec is not None:
            return self._context.config.mismatch(self._context.spec, self.spec)
        return self._other_layout

    @property
    def incarnation(self) -> int | None:
        """None until it has answered."""
        return self.members[0].incarnation if self.members else None

    def reading(self, link: int) -> Reading:
        """A link with no data plane is asked for no rows, and needs no staging."""
        return self.readings.get(link) or Reading(Area.POOL, self._context.config.chunk_bytes)

    @property
    def read_ranks(self) -> set[int]:
        return {route.sender for route in self.routes}

    def add(self, user: User) -> None:
        self.users[user] = self._context.now_s
        self.only_fetched &= user.by_content
        self.keep_alive()

    def tell(self, message: Message) -> None:
        for link in self.links.values():
            self._context.send(link, message)

    def keep_alive(self) -> None:
        timers = self._context.timers
        if self.lease_s is not None and self.users and ("renew", self) not in timers:
            timers.set(
                ("renew", self), self._context.now_s + max(0.01, self.lease_s / _RENEWALS_PER_LEASE), self._renew
            )

    def _renew(self) -> None:
        if self.users:
            self.tell(Renew())
            self.keep_alive()

    def adopt(self, spec: CacheSpec, shards: list[Shard]) -> None:
        config = self._context.config
        renamed = spec if spec.model == config.spec.model else spec.with_model(config.spec.model)
        self.spec, self._other_layout = spec, config.mismatch(config.spec, renamed)
        if self._other_layout is None:
            self.routes = plan(config.spec, config.shard, shards, spec)

    def wake(self) -> None:
        self.ready = bool(self.routes) and all(self.links[route.sender] in self.readings for route in self.routes)
        for user in list(self.users):
            user.connect()


class Senders:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.by_address: dict[str, Sender] = {}
        self.by_link: dict[int, tuple[Sender, int]] = {}
        self._gone: OrderedDict[int | str, None] = OrderedDict()  # incarnations, and single-use addresses once met
        self._idle: OrderedDict[Sender, None] = OrderedDict()  # those that only fetches have used

    def all(self) -> list[Sender]:
        """The retired ones too."""
        return [sender for sender, rank in self.by_link.values() if rank == 0]

    def get(self, address: str, incarnation: int | None = None) -> Sender:
        known = self.by_address.get(address)
        if known and incarnation and known.incarnation not in (None, incarnation) and incarnation not in self._gone:
            self._retire(known)  # either its links or the caller's word is out of date, and a new dial will tell
        if address not in self.by_address:
            sender = self.by_address[address] = Sender(self._context, address, self._dial(address))
            self.by_link[sender.links[0]] = sender, 0
            self._watch(sender)
        return self.by_address[address]

    def add_store(self, address: str, spec: CacheSpec) -> int:
        """A sender that holds every head, on a link whose far end is in this process."""
        link = self._context.new_link()
        sender = self.by_address[address] = Sender(self._context, address, link, is_store=True)
        self.by_link[link] = sender, 0
        sender.readings[link] = Reading(Area.HOST_STAGING, self._context.config.chunk_bytes)
        sender.adopt(spec, [Shard()])
        sender.wake()
        return link

    def on_welcome(self, link: int, welcome: Welcome) -> None:
        sender, rank = self.by_link[link]
        if link in sender.greeted:
            return self._context.drop()
        sender.greeted.add(link)
        sender.lease_s = min(welcome.lease_s, sender.lease_s or welcome.lease_s)
        self._context.timers.cancel(("renew", sender))
        sender.keep_alive()
        if rank == 0:
            try:
                self._meet(sender, welcome)
            except ValueError as error:
                return self.lose(link, Reason.INCOMPATIBLE, str(error))
        elif welcome.incarnation != sender.members[rank].incarnation:
            return self.lose(link, Reason.PEER_LOST, f"its rank {rank} has restarted")
        if sender.spec is not None and any(route.sender == rank for route in sender.routes):
            address = sender.members[rank].address if rank else sender.address
            shard = shard_of(sender.members[rank])
            self._context.actions.append(Attach(link, address, welcome.access, sender.spec, shard))
        return sender.wake()

    def _meet(self, sender: Sender, welcome: Welcome) -> None:
        """Plan against the sender's ranks, and dial those that this rank reads from or answers for."""
        config = self._context.config
        if not 0 < len(welcome.members) <= limits.MAX_RANKS:
            raise ValueError("it is not rank 0 of its group; use the sender's `engine.address`")
        sender.members, sender.grain = welcome.members, welcome.grain
        self._gone.pop(sender.address, None)
        if welcome.single_use:
            self._remember(sender.address)
        sender.adopt(config.parse_spec(welcome.spec), [shard_of(member) for member in welcome.members])
        # Every sending rank, an unused replica too, needs one receiver to keep its lease alive.
        ranks = sender.read_ranks | set(range(config.rank, len(sender.members), config.size))
        for rank in sorted(ranks - {0}):
            link = sender.links[rank] = self._dial(sender.members[rank].address)
            self.by_link[link] = sender, rank

    def attached(self, link: int, reading: Reading) -> None:
        if link in self.by_link:
            sender, _ = self.by_link[link]
            sender.readings[link] = reading
            sender.wake()

    def refused(self, link: int) -> None:
        """Nothing listens where this link is dialled. Fail the receives whose sender is known to have been there."""
        if link not in self.by_link:
            return
        sender, rank = self.by_link[link]
        was_up = rank > 0 or sender.address in self._gone or is_single_use(sender.address)
        if sender.only_fetched:  # the next fetch dials afresh, and so finds it as soon as it is up
            self.lose(link, Reason.PEER_LOST, f"its rank {rank} refuses connections")
            return
        for user, since_s in list(sender.users.items()):
            waited = since_s + limits.GONE_AFTER_S <= self._context.now_s
            if user.by_content or (waited and (was_up or user.incarnation is not None)):
                user.abort(
                    Reason.PEER_LOST, f"sender {sender.address}: its rank {rank} has gone, and refuses connections"
                )

    def replaced(self, sender: Sender, incarnation: int | None) -> bool:
        """Whether another engine has answered at the address of this one."""
        if incarnation is None or sender.incarnation in (None, incarnation):
            return False
        self._remember(incarnation)
        return True

    def timed_out(self, sender: Sender, ranks: Iterable[int]) -> None:
        """A receive has waited in vain for these ranks."""
        since_s = self._context.now_s - self._context.config.timeout_s / 2
        if not sender.is_store and any(sender.heard_s.get(rank, since_s) <= since_s for rank in ranks):
            self._retire(sender)

    def leave(self, sender: Sender, user: User) -> None:
        del sender.users[user]
        self._close_if_unused(sender)
        if sender.only_fetched and sender.links and not sender.users:
            self._idle[sender] = None
            self._idle.move_to_end(sender)
            if len(self._idle) > limits.MAX_IDLE_PEERS:
                oldest, _ = self._idle.popitem(last=False)
                if oldest.only_fetched and not oldest.users:
                    self._retire(oldest)

    def fell_silent(self, sender: Sender, ranks: Iterable[int]) -> None:
        """Fetches pass a peer by until these ranks have spoken again. If they stay silent, it is dialled afresh."""
        context = self._context
        for rank in sorted(set(ranks).intersection(sender.links) - sender.silent):
            sender.silent.add(rank)
            context.send(sender.links[rank], Find("", "", 0, 0, b""))
        if sender.silent and ("silent", sender) not in context.timers:
            context.timers.set(
                ("silent", sender), context.now_s + context.config.timeout_s, partial(self._retire, sender)
            )

    def heard(self, link: int) -> tuple[Sender, int]:
        sender, rank = self.by_link[link]
        sender.heard_s[rank] = self._context.now_s
        if sender.silent:
            sender.silent.discard(rank)
            if not sender.silent:
                self._context.timers.cancel(("silent", sender))
        return sender, rank

    def _retire(self, sender: Sender) -> None:
        if self.by_address.get(sender.address) is sender:
            del self.by_address[sender.address]
            self._close_if_unused(sender)

    def _close_if_unused(self, sender: Sender) -> None:
        if sender.links and not sender.users and self.by_address.get(sender.address) is not sender:
            close = partial(self.lose, sender.links[0], Reason.TIMEOUT, "it was retired")
            self._context.timers.set(("dial", sender), self._context.now_s + _RETIRED_LINGER_S, close)

    def _remember(self, gone: int | str) -> None:
        self._gone[gone] = None
        if len(self._gone) > _MAX_GONE:
            self._gone.popitem(last=False)

    def link_lost(self, link: int, reason: Reason, detail: str) -> None:
        sender, _ = self.by_link[link]
        if sender.is_store:  # it is in this process, so only its loads fail
            for user in list(sender.users):
                user.abort(reason, detail)
        else:
            self.lose(link, reason, detail)

    def lose(self, link: int, reason: Reason, detail: str) -> None:
        sender, _ = self.by_link[link]
        if self.by_address.get(sender.address) is sender:
            del self.by_address[sender.address]
        links, sender.links, sender.ready = sender.links, {}, False
        for each in links.values():
            del self.by_link[each]
            self._context.actions.append(Hangup(each))
        for timer in "renew", "dial", "silent":
            self._context.timers.cancel((timer, sender))
        self._idle.pop(sender, None)
        for user in list(sender.users):
            user.abort(reason, f"sender {sender.address}: {detail}")

    def _dial(self, address: str) -> int:
        link = self._context.dial(address)
        self._context.send(link, Hello(self._context.config.group_address))
        return link

    def _watch(self, sender: Sender) -> None:
        when_s = self._context.now_s + self._context.config.timeout_s
        self._context.timers.set(("dial", sender), when_s, partial(self._check, sender))

    def _check(self, sender: Sender) -> None:
        """Stop dialling a peer that nobody waits for."""
        if sender.ready or sender.mismatch is not None:
            return
        if sender.users:
            self._watch(sender)
        else:
            self.lose(sender.links[0], Reason.TIMEOUT, "it did not answer")
