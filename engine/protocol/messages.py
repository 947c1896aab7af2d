"""Everything that engines say to each other. Times are durations, so clocks need not agree."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple, TypeAlias

from kvferry.engine.verdict import Evidence, Reason

WIRE_VERSION = 2


class Role(StrEnum):
    SEND = "send"
    RECEIVE = "receive"


class Key(NamedTuple):
    """Names a transfer within a group. An engine may send and receive under the same id."""

    role: Role
    id: str


class Member(NamedTuple):
    """One rank of a group. `life` is drawn anew each time an engine starts."""

    address: str
    life: int
    tp_rank: int
    tp_size: int
    layers: tuple[int, ...] | None


class Outcome(NamedTuple):
    """A verdict on the wire. No reason means verified."""

    tokens: int
    reason: Reason | None
    detail: str = ""
    evidence: tuple[Evidence, ...] = ()
    repairs: int = 0
    meta: bytes | None = None


# From a receiver to a sender. `owner` is the life of the receiver's rank 0: an offer serves one group only.


# Each request carries its spec's `fingerprint`, because either side's weights can change while a link is open.


class Hello(NamedTuple):
    """Opens a link."""


class Claim(NamedTuple):
    """Keep this offer's lease alive for as long as this link is heard from."""

    id: str
    owner: int
    fingerprint: str


class Span(NamedTuple):
    """Rows of a route's lanes, with a digest for each lane of each `cell` rows."""

    lanes: bytes
    start: int
    stop: int
    cell: int


class Fetch(NamedTuple):
    """Claim an offer and ask for spans of it. `key` is the chained hash of the salt and the first `tokens`."""

    id: str
    owner: int
    fingerprint: str
    attempt: int
    tokens: int
    key: bytes
    direct: bool  # the receiver has mapped the sender's pool, and needs only digests and block ids
    chunk_bytes: int
    spans: tuple[Span, ...]


class Ack(NamedTuple):
    """The receiver has finished with a result's bytes."""

    ticket: int


class Renew(NamedTuple):
    """Keeps a quiet link's claims alive."""


class Release(NamedTuple):
    """The receiving group has decided."""

    id: str
    owner: int
    outcome: Outcome


# From a sender to a receiver.


class Welcome(NamedTuple):
    """Only rank 0 lists `members`. `access` tells the receiver's shell how to reach the bytes."""

    life: int
    spec: bytes
    members: tuple[Member, ...]
    lease_s: float
    access: bytes


class Result(NamedTuple):
    """Attests one chunk, once it has been read. A submission that failed has `size_bytes` 0.

    The bytes lie at `offset` in the sender's staging or, for a direct fetch, in `blocks` of its pool.
    """

    id: str
    attempt: int
    span: int
    start: int
    stop: int
    size_bytes: int
    digests: bytes
    ticket: int
    offset: int
    blocks: bytes


class Done(NamedTuple):
    """Ends an attempt. `size_bytes` totals its results. A store may hold fewer `tokens` than were asked for."""

    id: str
    attempt: int
    size_bytes: int
    tokens: int
    meta: bytes | None


class Refuse(NamedTuple):
    """`model` names the sender's weights, if the fingerprints differ."""

    id: str
    reason: Reason
    detail: str
    model: str | None = None


class Bye(NamedTuple):
    """This link will not be served. Hang up."""

    reason: Reason
    detail: str


# Between rank 0 and the other ranks of a group.


class Join(NamedTuple):
    rank: int
    size: int
    spec: bytes
    member: Member


class Joined(NamedTuple):
    life: int


class Weight(StrEnum):
    VOTE = "vote"  # counts with the others
    VETO = "veto"  # a no that need not wait for them
    RELAY = "relay"  # the end of an offer, which any sending rank can report


class Ballot(NamedTuple):
    """What one rank found.

    `reached` is where it can resume if every rank got exactly as far, `outcome.tokens` where it can
    otherwise, and `floor` where it can even if some rank is never heard from.
    """

    outcome: Outcome
    weight: Weight = Weight.VOTE
    reached: int | None = None
    floor: int = 0
    anchors: tuple[int, ...] = ()
    prompt: bytes | None = None


class Vote(NamedTuple):
    """`patience_s` is what remains until the voter's deadline."""

    key: Key
    ballot: Ballot
    patience_s: float


class Decision(NamedTuple):
    """`unanimous` says that every rank's ballot was counted."""

    key: Key
    number: int
    outcome: Outcome
    unanimous: bool


class Broken(NamedTuple):
    reason: Reason
    detail: str


class Settle(NamedTuple):
    """A rank's finished transfers or, from rank 0, those that all ranks have, in order. Each is 8 bytes."""

    round: int
    tags: bytes


ToSender: TypeAlias = Hello | Claim | Fetch | Ack | Renew | Release
ToReceiver: TypeAlias = Welcome | Result | Done | Refuse | Bye
InGroup: TypeAlias = Join | Joined | Vote | Decision | Broken | Settle
Message: TypeAlias = ToSender | ToReceiver | InGroup

TAGS: dict[int, type[Message]] = {
    1: Hello,
    2: Claim,
    3: Fetch,
    4: Ack,
    5: Renew,
    6: Release,
    10: Welcome,
    11: Result,
    12: Done,
    13: Refuse,
    14: Bye,
    20: Join,
    21: Joined,
    22: Vote,
    23: Decision,
    24: Broken,
    25: Settle,
}
