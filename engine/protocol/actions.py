"""What the core asks of its driver, as plain data. A link is the number of one connection, and is never used twice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from kvferry.engine.extent import Prompt, Snapshot
from kvferry.engine.index import Arrived, Recorded
from kvferry.engine.layout.plan import Route
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.protocol.lifecycle import State
from kvferry.engine.protocol.messages import Area, Key, Message, Outcome, Result
from kvferry.kernels.table import Int64s, Rows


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


class Job(Struct, frozen=True, eq=False):
    """Work on rows of this rank's `blocks`. The driver reports each job to `Node.copied`, exactly once."""

    key: Key
    route: Route
    rows: Rows
    blocks: Int64s

    @property
    def size_bytes(self) -> int:
        return (self.rows.stop - self.rows.start) * self.route.row_bytes


class Gather(Job, frozen=True):
    """Digest the rows of a chunk, and copy them to this offset in the area if that is staging.

    The digests of the `margins`, which are not copied, follow those of the rows.
    """

    chunk: int
    area: Area
    offset: int | None
    margins: tuple[Job, ...] = ()


class Scatter(Job, frozen=True):
    """Copy the bytes that a result names into the pages, and digest what was stored."""

    link: int
    result: Result
    by_head: bool = False


class Audit(Job, frozen=True):
    """Digest the rows from the pages again."""

    by_head: bool = False


class Hints(NamedTuple):
    """A directory among the sources of a fetch. The core does not look into `directory`."""

    address: str
    directory: object


class Locate(NamedTuple):
    """Ask a directory which peers hold more of a prompt than its first `have` tokens, then call `Node.located`."""

    key: Key
    hints: Hints
    prompt: Prompt
    have: int


class SavePrefix(NamedTuple):
    """Write the first `tokens` to the store on this link, then call `Node.saved`."""

    key: Key
    link: int
    snapshot: Snapshot
    tokens: int


class CheckCached(NamedTuple):
    """Read these cached blocks, then call `Node.checked` with those that differ from their digests. Never revoked."""

    key: Key
    recorded: Recorded


class Revoke(NamedTuple):
    """Report this transfer's jobs as failed at once, except those that are touching its pages now."""

    key: Key


@dataclass
class SourceUse:
    """What one fetch got from one source on this rank. `failed` says that the source was dead, slow or wrong."""

    address: str
    hit: bool = False
    tokens: int = 0
    size_bytes: int = 0
    seconds: float = 0.0
    bad_blocks: int = 0
    failed: bool = False
    trouble: str = ""


class Finish(NamedTuple):
    """The transfer has its outcome, and nothing touches its pages any more. `history` is when it entered each state."""

    key: Key
    number: int
    outcome: Outcome
    size_bytes: int
    history: list[tuple[State, float]]
    arrived: Sequence[Arrived] = ()
    sources: Sequence[SourceUse] = ()
    receiver: str = ""
    suspect: bool = False
    """Whether a check of what it wrote has failed."""


class Settled(NamedTuple):
    round: int
    tags: list[int]
    scrub: bool = False


Action: TypeAlias = Dial | Hangup | Send | Attach | Job | SavePrefix | CheckCached | Locate | Revoke | Finish | Settled
