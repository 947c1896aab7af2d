"""What the scheduler half tells the worker halves. Every rank gets the same commands in the same order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

NULL_BLOCK = 0
"""What vLLM puts in a block table where a sliding window has moved on."""


class Span(NamedTuple):
    """An extent in vLLM's terms: a table of the scheduler's block ids for each cache group."""

    tokens: list[int]
    blocks: Sequence[list[int]]
    salt: bytes
    valid_tokens: int


class Claim(NamedTuple):
    """A request is queued: keep its offer's lease alive."""

    request: str
    id: str
    source: str


class Load(NamedTuple):
    """Fetch a span from the store, or without `store_id` from the request's claim. It fails if there is none."""

    request: str
    span: Span
    store_id: str | None = None


class Drop(NamedTuple):
    """Give up a claim or a load, which frees the producer. A load is still reported, once its copies have stopped."""

    request: str


class HandOver(NamedTuple):
    """A request has ended. Report it once it has been offered and saved; each of those is an id and a span."""

    request: str
    offer: tuple[str, Span] | None
    save: tuple[str, Span] | None


Command: TypeAlias = Claim | Load | Drop | HandOver
