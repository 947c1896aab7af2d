"""What the scheduler half tells the worker halves. Every rank gets the same commands in the same order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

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
    """Fetch an extent from the store, or without `store_id` from the request's claim. It fails if there is none."""

    request: str
    extent: RequestBlocks
    store_id: str | None = None


class Drop(NamedTuple):
    """Give up a claim or a load, which frees the producer. A load is still reported, once its copies have stopped."""

    request: str


class HandOver(NamedTuple):
    """A request has ended. Report it once it has been offered and saved; each of those is an id and an extent.

    Its blocks are written once the instance's first `passes` forward passes have run.
    """

    request: str
    offer: tuple[str, RequestBlocks] | None
    save: tuple[str, RequestBlocks] | None
    passes: int | None = None


class ChangeWeights(NamedTuple):
    """The weights have this name from now on. Every transfer that has not been reported fails."""

    name: str


Command: TypeAlias = QueueReceive | Load | Drop | HandOver | ChangeWeights


@dataclass
class StepCommands:
    """`passes` counts the forward passes of earlier steps. `early` need not wait until this step's has been queued."""

    passes: int
    early: list[HandOver]
    late: list[Command]

    @classmethod
    def of(cls, passes: int, commands: list[Command]) -> Self:
        if any(isinstance(command, ChangeWeights) for command in commands):  # then their order matters
            return cls(passes, [], commands)
        early = [command for command in commands if isinstance(command, HandOver)]
        return cls(passes, early, [command for command in commands if not isinstance(command, HandOver)])
