"""What the core asks of its shell. A link is the shell's name for one connection, and is never used twice."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from kvferry.engine.extent import Snapshot
from kvferry.engine.layout.plan import Route
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.protocol.lifecycle import State
from kvferry.engine.protocol.messages import Key, Message, Outcome, Result
from kvferry.kernels.table import Digests, Int64s, Rows


class Dial(NamedTuple):
    """Connect, and keep trying until the peer is up. Messages sent meanwhile wait."""

    link: int
    address: str


class Hangup(NamedTuple):
    """Close a dialled link, and its data plane."""

    link: int


class Send(NamedTuple):
    link: int
    message: Message


class Attach(NamedTuple):
    """Open the data plane to a sender, then call `Node.attached` or `Node.link_lost`."""

    link: int
    address: str
    access: bytes
    spec: CacheSpec
    shard: Shard


@dataclass(eq=False, slots=True)
class Job:
    """Work on rows of this rank's `blocks`. The shell reports each job to `Node.copied`, exactly once."""

    key: Key
    route: Route
    rows: Rows
    blocks: Int64s
    on_done: Callable[[Any, Digests | None], None]

    @property
    def size_bytes(self) -> int:
        return (self.rows.stop - self.rows.start) * self.route.row_bytes


@dataclass(eq=False, slots=True)
class Gather(Job):
    """Digest the rows, and copy them to this offset in staging if there is one."""

    offset: int | None


@dataclass(eq=False, slots=True)
class Scatter(Job):
    """Copy the bytes that a result names into the pages, and digest what was stored."""

    link: int
    result: Result


@dataclass(eq=False, slots=True)
class Audit(Job):
    """Digest the rows from the pages again."""


class Store(NamedTuple):
    """Write the first `tokens` to the disk store on this link, then call `Node.saved`."""

    key: Key
    link: int
    snapshot: Snapshot
    tokens: int


class Revoke(NamedTuple):
    """Report this transfer's jobs as failed at once, except one that is touching its pages now."""

    key: Key


class Finish(NamedTuple):
    """The transfer has its outcome, and nothing touches its pages any more. `history` is when it entered each state."""

    key: Key
    number: int
    outcome: Outcome
    size_bytes: int
    history: list[tuple[State, float]]


class Settled(NamedTuple):
    round: int
    tags: list[int]


Action: TypeAlias = Dial | Hangup | Send | Attach | Job | Store | Revoke | Finish | Settled
