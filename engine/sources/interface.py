"""What an engine needs of anything that holds KV by content. A new kind of store implements `Store`.

A store knows nothing of frames, ranks or devices. Except where a method says otherwise, it may block, is called on a
thread, and raises OSError when the store fails. The receiver checks every byte that a source gives it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, Protocol, TypeVar

from kvferry.engine.copy.memory import Bytes, Mapped
from kvferry.engine.extent import Prompt, Snapshot
from kvferry.engine.layout.plan import Route
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.protocol.limits import MAX_SOURCES
from kvferry.kernels.table import Digests, Int64s, Rows
from kvferry.transport.address import parse

T = TypeVar("T")


class Store(ABC):
    """What users pass as `source` or `to`. Stores that compare equal share an engine's threads and staging."""

    spec: CacheSpec
    load_threads = 2  # with one, reading is the bottleneck: a load from the page cache takes a third longer
    save_threads = 1
    max_saves = 64
    """Further saves wait their turn, so that the first ones of a flood end before their deadlines."""

    @property
    @abstractmethod
    def address(self) -> str:
        """Its name in verdicts, logs and metrics, as `scheme://place`."""

    @abstractmethod
    def last_entry(self, tokens: int) -> range:
        """The tokens that the `last` pieces of a save would cover. Empty if they hold no state or unfinished row."""

    @abstractmethod
    def source(self) -> Source:
        """Its reading side, for one engine. Does not block."""

    @abstractmethod
    def sink(self, pool: KVPool) -> Sink:
        """Its writing side, for the rank that has this pool. Does not block."""


check_address = lru_cache(1024)(parse)


def checked_sources(sources: Iterable[T], *kinds: type) -> list[T]:
    """Raises unless each is an address, or of one of these kinds."""
    allowed = ", ".join(["address", *(kind.__name__ for kind in kinds)])
    if isinstance(sources, str | bytes) or not isinstance(sources, Iterable):
        raise TypeError(f"`sources` is a list, of {allowed}, and not a {type(sources).__name__}")
    if len(listed := list(islice(sources, MAX_SOURCES + 1))) > MAX_SOURCES:
        raise ValueError(f"at most {MAX_SOURCES} sources may be listed; a Directory picks among more")
    for source in listed:
        if isinstance(source, str):
            check_address(source)
        elif not isinstance(source, kinds):
            raise TypeError(f"a source is one of {allowed}, and not a {type(source).__name__}")
    return listed


class Unreadable(Exception):
    """Stored rows are missing or damaged."""


class Damage(NamedTuple):
    """A prefix is unharmed up to `intact_tokens`. `dropped` counts the files or objects that were removed."""

    intact_tokens: int
    dropped: int


class InPlace(NamedTuple):
    """Rows that the kernels can read where a store has them. Nothing holds them there, but their digests would fail."""

    memory: Mapped
    blocks: Int64s
    digests: Digests


class Source(Protocol):
    def find(self, prompt: Prompt, limit: int, usable: Callable[[int], bool]) -> StoredPrefix:
        """The longest prefix within the limit from which the prompt can resume, of a length that is `usable`."""


class StoredPrefix(Protocol):
    """What a source holds of one prompt. Several threads may read it at once."""

    tokens: int

    def digest_rows(self, route: Route) -> int:
        """A read must end at a multiple of this many rows, or at the prefix's end. Does not block."""

    def read(self, route: Route, rows: Rows, target: Bytes) -> Digests | InPlace:
        """Fill `target` as [lane][row][head][item], and return the digests that were saved, as [cells, lanes].

        Or else leave `target` alone, and say where the rows are. Raises Unreadable.
        """

    def mark_used(self) -> None:
        """Count a use, for eviction. Never raises."""

    def drop_damaged(self, suspects: Iterable[range]) -> Damage:
        """Check what holds these ranges of tokens, and what could not be read. Remove whatever fails."""


class Piece(NamedTuple):
    """Rows that a sink stores together, with a digest for each lane of each cell. `last` if they end the prefix."""

    route: Route
    rows: Rows
    last: bool

    @property
    def size_bytes(self) -> int:
        return (self.rows.stop - self.rows.start) * self.route.row_bytes


class Sink(Protocol):
    largest_piece_bytes: int

    def begin(self, snapshot: Snapshot, tokens: int) -> PrefixWriter:
        """Start to save the first `tokens`."""

    def match(self, prompt: Prompt, limit: int) -> int:
        """How many tokens a load would give. Never raises."""


class PrefixWriter(Protocol):
    """One rank's save. `pieces` is what the store lacks, in order, so that a save which stops leaves a prefix."""

    tokens: int
    """Where the saved prefix will end."""
    dropped: int
    """Files or objects of this prompt that were found damaged, and will be written again."""
    pieces: Sequence[Piece]

    def write(self, start: int, gathered: Sequence[tuple[Bytes, Digests]]) -> int:
        """Store the pieces from `start`, each packed as [buffer][row][head][item].

        Returns how many of them, from the first, there was room for. Raises OSError if none.
        """

    def finish(self) -> None:
        """Called once every piece is written."""
