"""What a store has of one prompt, and where that lets the prompt resume."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvferry.engine.extent import Prompt
from kvferry.engine.sources.entries.layout import Layout
from kvferry.engine.sources.entries.scheme import Family, Scheme

_FIRST_BATCH = 8  # most misses are at the start, and should cost little
_MAX_CONTENTS = 4096


class BrokenIndex(OSError):
    """The index is missing or damaged."""


class EntryIndex(Protocol):
    """What a catalog asks of a store."""

    def parts(self, keys: Sequence[bytes]) -> dict[bytes, str]:
        """For each of these entries that is stored, the `part` of each of its shares, with spaces between."""

    def tails(self, bases: Sequence[bytes]) -> list[int]:
        """The positions, in order, at which some prompt that went through these entries has a tail."""

    def layout(self, layout_id: str) -> Layout: ...


class Share(NamedTuple):
    """What one writer stores of the entry `key`, which ends at `position`: its last rows, of one layout."""

    key: bytes
    position: int
    layout: Layout
    rows: range

    @property
    def part(self) -> str:
        """What tells an entry's shares apart."""
        return f"{self.layout.id}-{len(self.rows)}"


class Part(NamedTuple):
    """A share, whatever its entry."""

    layout: Layout
    rows: int
    mask: int


@dataclass(eq=False)
class Contents:
    """The parts of an entry, longest first. Most entries have the same, and share one of these."""

    parts: dict[Family, list[Part]] = field(default_factory=dict)
    complete_rows: dict[Family, int] = field(default_factory=dict)

    def cover(self, family: Family, mask: int, rows: int) -> bool:
        """Whether the parts hold the last `rows` rows of these heads."""
        for part in self.parts.get(family, ()):
            mask &= ~part.mask if part.rows >= rows else -1
        return not mask


@dataclass
class Chain:
    """Entries of one prompt, by the position at which they end."""

    scheme: Scheme
    tokens: int = 0
    keys: dict[int, bytes] = field(default_factory=dict)
    contents: dict[int, Contents] = field(default_factory=dict)

    def share(self, position: int, part: Part) -> Share:
        stop = self.scheme.rows(self.scheme.family_of[part.layout.tensors[0].buffer], position).stop
        return Share(self.keys[position], position, part.layout, range(stop - part.rows, stop))

    def shares(self, position: int) -> list[Share]:
        return [self.share(position, part) for own in self.contents[position].parts.values() for part in own]

    def ends(self, suspects: Iterable[range]) -> list[int]:
        """The entries that hold these ranges of tokens."""
        step = self.scheme.entry_tokens
        starts = (range(each.start // step * step, min(each.stop, self.tokens), step) for each in suspects)
        return sorted({min(start + step, self.tokens) for own in starts for start in own})

    def pieces(self, family: Family, rows: range, tokens: int) -> Iterator[tuple[int, range]]:
        """The entry that has each run of these rows, last first, for a prompt that resumes after `tokens`."""
        scheme, position = self.scheme, tokens
        if not family.group.rules.one_position:
            position = min(tokens, scheme.base(rows.stop * family.group.row_tokens) + scheme.entry_tokens)
        while rows:
            held = scheme.rows(family, position)
            if held:
                yield position, range(max(rows.start, held.start), rows.stop)
                rows = range(rows.start, held.start)
            position = scheme.base(position)

    def holds(self, position: int, family: Family, rows: range) -> bool:
        held = self.contents[position].complete_rows.get(family, 0)
        return self.scheme.rows(family, position).stop - held <= rows.start or not rows

    @property
    def path(self) -> list[int]:
        return self.scheme.positions(self.tokens)


class Catalog:
    """`heads` is a mask of the heads that an entry must have. By default it needs them all."""

    def __init__(self, scheme: Scheme, heads: int = -1) -> None:
        self.scheme, self.heads = scheme, heads
        self._known: dict[str, Contents] = {}

    def longest(self, index: EntryIndex, prompt: Prompt, limit: int, usable: Callable[[int], bool] = bool) -> Chain:
        """The longest prefix within the limit from which every head that is needed can resume."""
        scheme, step = self.scheme, self.scheme.entry_tokens
        chain, reached = Chain(scheme), 0
        growing = [family for family in scheme.families if family.group.rules.grows]
        keys = scheme.keys(prompt, range(0, limit + 1, step))
        chain.keys[0], batch, whole = next(keys), _FIRST_BATCH, True
        while whole and (positions := range(reached + step, min(limit, reached + batch * step) + 1, step)):
            self._fetch(index, chain, dict(zip(positions, keys, strict=False)))
            batch *= 4
            for position in positions:
                rows = chain.contents[position].complete_rows
                if not (whole := all(rows.get(family) == family.entry_rows for family in growing)):
                    break
                reached = position
        ends = list(range(step, reached + 1, step))
        if scheme.has_tails:
            tails = [end for end in index.tails([chain.keys[base] for base in (0, *ends)]) if end <= limit]
            tails = [end for end in tails if end > 0 and scheme.base(end) <= reached]
            self._fetch(index, chain, dict(zip(tails, scheme.keys(prompt, tails), strict=True)))
            ends = sorted(ends + tails)
        for end in reversed(ends):
            if end <= limit and usable(end):
                if (gap := self._gap(chain, end)) is None:
                    chain.tokens = end
                    break
                limit = gap - 1  # the ends in between need the same rows
        return chain

    def exactly(self, index: EntryIndex, prompt: Prompt, tokens: int) -> Chain:
        """Whatever there is of the entries that lead up to this many tokens."""
        chain = Chain(self.scheme, tokens)
        positions = [0, *chain.path]
        self._fetch(index, chain, dict(zip(positions, self.scheme.keys(prompt, positions), strict=True)))
        return chain

    def _gap(self, chain: Chain, tokens: int) -> int | None:
        """An entry that lacks rows for resuming here, given that the growing families are whole up to the last one."""
        for family in self.scheme.families:
            needed = self.scheme.rows(family, tokens) if family.group.rules.grows else family.group.rows(tokens)
            for position, rows in chain.pieces(family, needed, tokens):
                if not chain.holds(position, family, rows):
                    return position
        return None

    def _fetch(self, index: EntryIndex, chain: Chain, keys: dict[int, bytes]) -> None:
        found = index.parts(list(keys.values()))
        chain.keys |= keys
        for position, key in keys.items():
            parts = found.get(key, "")
            chain.contents[position] = self._known.get(parts) or self._parse(index, parts)

    def _parse(self, index: EntryIndex, parts: str) -> Contents:
        scheme, contents = self.scheme, Contents()
        for part in str(parts).split():
            layout_id, _, rows = part.partition("-")
            layout = index.layout(layout_id)
            if layout.fingerprint != scheme.spec.fingerprint or not rows.isdecimal():
                raise BrokenIndex(f"the store's index lists a file {part!r} that can't be this entry's")
            family = scheme.family_of[layout.tensors[0].buffer]
            contents.parts.setdefault(family, []).append(Part(layout, int(rows), scheme.mask(layout)))
        for family in scheme.families:
            own, mask = contents.parts.get(family, []), family.mask & self.heads
            own.sort(key=lambda part: -part.rows)
            whole = (part.rows for part in own if contents.cover(family, mask, part.rows))
            contents.complete_rows[family] = next(whole, 0) if mask else family.entry_rows
        if len(self._known) >= _MAX_CONTENTS:
            self._known.clear()
        self._known[parts] = contents
        return contents
