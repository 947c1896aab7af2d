"""Everything that engines say to each other. Times are durations, so clocks need not agree."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple, TypeAlias

from kvferry.engine.extent import Prompt
from kvferry.engine.verdict import Evidence, Reason
from kvferry.transport.codec import Array, Codec, Count, Record, Seconds, Text

WIRE_VERSION = 4


class Role(StrEnum):
    SEND = "send"
    RECEIVE = "receive"


class Key(NamedTuple):
    """Names a transfer within a group. An engine may send and receive under the same id."""

    role: Role
    id: Text


class Member(NamedTuple):
    """One rank of a group. `incarnation` is drawn anew each time an engine starts."""

    address: Text
    incarnation: Count
    tp_rank: Count
    tp_size: Count
    layers: Array[Count] | None


class Outcome(NamedTuple):
    """A verdict on the wire. No reason means verified."""

    tokens: Count
    reason: Reason | None
    detail: Text = ""
    evidence: Array[Evidence] = ()
    repairs: Count = 0
    meta: bytes | None = None

    def with_meta(self, meta: bytes | None) -> Outcome:
        return self if meta is self.meta else self._replace(meta=meta)


# From a receiver to a sender. `owner` is the incarnation of the receiver's rank 0: an offer serves one group only.


# Each request carries its spec's `fingerprint`, because either side's weights can change while a link is open.


class Hello(Record, frozen=True, tag=1):
    """Opens a link. `address` is that of the caller's group, and serves only to name it in logs."""

    address: Text = ""


class Claim(Record, frozen=True, tag=2):
    """Keep this offer's lease alive for as long as this link is heard from."""

    id: Text
    owner: Count
    fingerprint: Text


class Area(StrEnum):
    """Which of a sender's memory a receiver reads."""

    POOL = "pool"  # which it has mapped, so it needs only digests and block ids
    HOST_STAGING = "host"
    DEVICE_STAGING = "device"


class Span(NamedTuple):
    """Rows of a route's lanes, with a digest for each lane of each `cell` rows."""

    lanes: bytes
    start: Count
    stop: Count
    cell: Count


def salt_tag(prompt: Prompt) -> bytes:
    """Enough to tell two salts apart in a message, and too little to identify one."""
    return prompt.key(0)[:2]


class Fetch(Record, frozen=True, tag=3):
    """Claim an offer and ask for spans of it. `key` is the chained hash of the salt and the first `tokens`."""

    id: Text
    owner: Count
    fingerprint: Text
    attempt: Count
    tokens: Count
    key: bytes
    area: Area
    chunk_bytes: Count
    spans: Array[Span]
    salt_tag: bytes = b""
    """Lets the sender say whether it is the salt that differs, if the keys do."""


class Ack(Record, frozen=True, tag=4):
    """The receiver has finished with a result's bytes."""

    chunk: Count


class Renew(Record, frozen=True, tag=5):
    """Keeps a quiet link's claims alive."""


class Release(Record, frozen=True, tag=6):
    """The receiving group has decided."""

    id: Text
    owner: Count
    outcome: Outcome


class Find(Record, frozen=True, tag=7):
    """Ask what a rank shares of a prompt, beyond its first `have` tokens.

    `tags` has the tag of each longer prefix that ends at a multiple of the sender's `grain`.
    """

    id: Text
    fingerprint: Text
    attempt: Count
    have: Count
    tags: bytes


class Read(Fetch, frozen=True, tag=8):
    """A fetch of shared blocks. Its `key` has the whole key for each tag of a `Find`, up to `tokens`."""

    have: Count = 0


class EndRead(Record, frozen=True, tag=9):
    """This rank has finished with a peer's shared blocks, or with a store."""

    id: Text
    outcome: Outcome


# From a sender to a receiver.


class Welcome(Record, frozen=True, tag=10):
    """Only rank 0 lists `members`. `access` tells the receiver's planes how to reach the bytes.

    Each block that it shares ends at a multiple of `grain` tokens. That is 0 if it shares none.
    """

    incarnation: Count
    single_use: bool  # its port was drawn at random, so the sender will not come back to it
    spec: bytes
    members: Array[Member]
    lease_s: Seconds
    access: bytes
    grain: Count = 0


class Result(Record, frozen=True, tag=11):
    """Attests one chunk, once it has been read. A submission that failed has `size_bytes` 0.

    The bytes lie in the area that the fetch named: at `offset` in staging, or in `blocks` of the pool.
    """

    id: Text
    attempt: Count
    span: Count
    start: Count
    stop: Count
    size_bytes: Count
    digests: bytes
    chunk: Count
    offset: Count
    blocks: bytes


class Done(Record, frozen=True, tag=12):
    """Ends an attempt. `size_bytes` totals its results. A store may hold fewer `tokens` than were asked for."""

    id: Text
    attempt: Count
    size_bytes: Count
    tokens: Count
    meta: bytes | None


class Refuse(Record, frozen=True, tag=13):
    """`model` names the sender's weights, if the fingerprints differ."""

    id: Text
    reason: Reason
    detail: Text
    model: Text | None = None


class Bye(Record, frozen=True, tag=14):
    """This link will not be served. Hang up."""

    reason: Reason
    detail: Text


class Found(Record, frozen=True, tag=15):
    """`ends` has a byte for each tag, which is 1 if the rank can serve that prefix. Zeros at the end are left out."""

    id: Text
    attempt: Count
    ends: bytes


# Between rank 0 and the other ranks of a group.


class Join(Record, frozen=True, tag=20):
    rank: Count
    size: Count
    spec: bytes
    member: Member


class Joined(Record, frozen=True, tag=21):
    incarnation: Count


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
    reached: Count | None = None
    floor: Count = 0
    anchors: Array[Count] = ()
    prompt: bytes | None = None


class Vote(Record, frozen=True, tag=22):
    """`remaining_s` is what remains until the voter's deadline."""

    key: Key
    ballot: Ballot
    remaining_s: Seconds


class Decision(Record, frozen=True, tag=23):
    """`unanimous` says that every rank's ballot was counted."""

    key: Key
    number: Count
    outcome: Outcome
    unanimous: bool


class Broken(Record, frozen=True, tag=24):
    reason: Reason
    detail: Text


class Settle(Record, frozen=True, tag=25):
    """A rank's finished transfers or, from rank 0, those that all ranks have, in order. Each is 8 bytes."""

    round: Count
    tags: bytes


class Scrub(Settle, frozen=True, tag=26):
    """The prefixes that a rank has found damaged or, from rank 0, those that any rank has."""


ToSender: TypeAlias = Hello | Claim | Fetch | Ack | Renew | Release | Find | Read | EndRead
ToReceiver: TypeAlias = Welcome | Result | Done | Refuse | Bye | Found
InGroup: TypeAlias = Join | Joined | Vote | Decision | Broken | Settle | Scrub
Message: TypeAlias = ToSender | ToReceiver | InGroup

CODEC: Codec[Message] = Codec(WIRE_VERSION, Message)
