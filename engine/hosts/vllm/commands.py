"""What the scheduler half tells the worker halves, and what they answer beside vLLM's own reports.

Every rank gets the same commands in the same order. Wherever a command has `passes`, its blocks are written once the
instance's first `passes` forward passes have run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeAlias

from kvferry.engine.hosts.vllm.tiers import Tier

NULL_BLOCK = 0
"""What vLLM puts in a block table where a sliding window has moved on."""


class RequestBlocks(NamedTuple):
    """An extent in vLLM's terms: a table of the scheduler's block ids for each cache group.

    With `whole_blocks`, a load fills each block of a window group, and not only the window's rows.
    """

    tokens: list[int]
    blocks: Sequence[list[int]]
    salt: bytes
    valid_tokens: int
    whole_blocks: bool = False


class QueueReceive(NamedTuple):
    """A request is queued: claim its offer, which keeps the lease alive."""

    request: str
    id: str
    source: str
    incarnation: str | None


class Load(NamedTuple):
    """Fetch an extent from `sources` under `id`, or without them from the request's claim. It fails if there is none.

    A source is a tier's store or a peer's address. With `whole`, a load that fails keeps nothing.
    """

    request: str
    extent: RequestBlocks
    whole: bool = False
    id: str = ""
    sources: Sequence[str] = ()


class Drop(NamedTuple):
    """Give up a claim or a load, which frees the producer. A load is still reported, once its copies have stopped.

    A request that goes on without its offer names the `needless` extent. Its offer is then not cancelled, which would
    tell the producer that the client has gone.
    """

    request: str
    needless: RequestBlocks | None = None


class Stream(NamedTuple):
    """Offer the first `ready` tokens of a request that is still running. Only its first command needs `extent`."""

    request: str
    id: str
    extent: RequestBlocks | None
    blocks: Sequence[list[int]]
    ready: int
    passes: int | None


class Save(NamedTuple):
    """Put an extent in these tiers. Unless it is part of a `HandOver`, every rank then names its id in `Ended`."""

    id: str
    extent: RequestBlocks
    tiers: Sequence[Tier]
    passes: int | None
    request: str | None = None


class HandOver(NamedTuple):
    """A request has ended. Report it once it has been offered, as an id and an extent, and saved.

    The offer completes the request's stream, if it has one. With no offer, that stream is cancelled.
    """

    request: str
    offer: tuple[str, RequestBlocks] | None
    save: Save | None
    passes: int | None = None


class Withdraw(NamedTuple):
    """Cancel a request's offer, if it has one. A stream has ended before the next forward pass is queued."""

    request: str


class Decline(NamedTuple):
    """Tell whoever asks for this offer that it will never come. The extent has no blocks."""

    id: str
    extent: RequestBlocks
    request: str | None = None


class Unshare(NamedTuple):
    """These blocks are about to be written, or their cache was reset."""

    blocks: list[int]


class ChangeWeights(NamedTuple):
    """The weights have this name from now on. Every transfer that has not been reported fails."""

    name: str


SendCommand: TypeAlias = Stream | HandOver | Withdraw | Decline | Save | Unshare
Command: TypeAlias = QueueReceive | Load | Drop | SendCommand | ChangeWeights


@dataclass
class StepCommands:
    """`passes` counts the forward passes of earlier steps. `early` need not wait until this step's has been queued."""

    passes: int
    early: list[Command]
    late: list[Command]

    @classmethod
    def of(cls, passes: int, commands: list[Command]) -> Self:
        if any(isinstance(command, ChangeWeights) for command in commands):  # then their order matters
            return cls(passes, [], commands)
        early: list[Command] = [command for command in commands if isinstance(command, SendCommand)]
        return cls(passes, early, [command for command in commands if not isinstance(command, SendCommand)])


@dataclass
class Ended:
    """`saves` counts the ranks that have ended each `Save`. `cancelled` has the requests whose offers were.

    `stored` has the id and the tier of each save that a store took whole. `entries` has the change in the number of
    ranks whose memory holds each key. `damaged` says that a shared block has failed its digests.
    """

    saves: Counter[str] = field(default_factory=Counter)
    cancelled: set[str] = field(default_factory=set)
    stored: set[tuple[str, Tier]] = field(default_factory=set)
    entries: Counter[bytes] = field(default_factory=Counter)
    damaged: bool = False

    def __bool__(self) -> bool:
        return bool(self.saves or self.cancelled or self.stored or self.entries or self.damaged)

    def __add__(self, other: Ended) -> Ended:
        entries = self.entries.copy()
        entries.update(other.entries)  # `+` would drop what is negative
        cancelled, stored = self.cancelled | other.cancelled, self.stored | other.stored
        return Ended(self.saves + other.saves, cancelled, stored, entries, self.damaged or other.damaged)
