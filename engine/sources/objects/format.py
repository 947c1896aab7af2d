"""Version 1 of a bucket's format. docs/reuse/tiers.md describes it.

Every object lies in the folder of one entry, and its name says what it holds, so a listing is all the index there is.
A *segment* has one layout's shares of some neighbouring entries, and lies in the folder of the first. A *pointer* is
empty, and says that a segment starts at a later position, where a lookup would not otherwise look.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from kvferry.engine.sources.entries.catalog import Share
from kvferry.engine.sources.entries.layout import Layout
from kvferry.engine.sources.entries.records import aligned, size_of
from kvferry.engine.sources.entries.scheme import Scheme

ROOT = "kvferry-v1"
MAGIC = b"kvferry1"
KEYS_OFFSET = 16
KEY_BYTES = 16

_STRIDE_BYTES = 32 << 20
_LEAST_STRIDE_TOKENS, _MOST_STRIDE_TOKENS = 256, 4096

NAME = re.compile(
    ROOT + r"/[0-9a-f]{64}/(?:at-(?P<pointer>[0-9]{1,8})"
    r"|(?P<layout>[0-9a-f]{16})-(?P<rows>[0-9]{1,8})-(?P<last>[0-9]{1,8})-(?P<key>[0-9a-f]{32}))"
)


def stride_tokens(scheme: Scheme) -> int:
    """No segment crosses a multiple of this, so a lookup can ask about all of a prompt's strides at once."""
    families = [(buffer, scheme.family_of[index]) for index, buffer in enumerate(scheme.spec.buffers)]
    size_bytes = sum(b.row_bytes * family.entry_rows for b, family in families if not family.group.rules.one_position)
    tokens = scheme.entry_tokens
    while tokens < _LEAST_STRIDE_TOKENS or (2 * tokens <= _MOST_STRIDE_TOKENS and 2 * size_bytes <= _STRIDE_BYTES):
        tokens, size_bytes = 2 * tokens, 2 * size_bytes
    return tokens


def folder(key: bytes) -> str:
    return f"{ROOT}/{key.hex()}"


def pointer_name(key: bytes, position: int) -> str:
    return f"{folder(key)}/at-{position}"


@dataclass(frozen=True)
class Segment:
    """The entries that end from `first` to `last`. Only the first may lack some rows: it has `first_rows`."""

    first_key: bytes
    first: int
    layout_id: str
    first_rows: int
    last: int
    last_key: bytes

    @classmethod
    def of(cls, shares: Sequence[Share]) -> Self:
        first, last = shares[0], shares[-1]
        return cls(first.key, first.position, first.layout.id, len(first.rows), last.position, last.key[:KEY_BYTES])

    @property
    def name(self) -> str:
        return f"{folder(self.first_key)}/{self.layout_id}-{self.first_rows}-{self.last}-{self.last_key.hex()}"

    def positions(self, scheme: Scheme) -> list[int]:
        return [*range(self.first, self.last, scheme.entry_tokens), self.last]

    def layout_offset(self, scheme: Scheme) -> int:
        return KEYS_OFFSET + KEY_BYTES * len(self.positions(scheme))

    def shares(self, scheme: Scheme, layout: Layout) -> list[Share]:
        """Without their keys. Empty if the entries can't have such rows."""
        family = scheme.family_of[layout.tensors[0].buffer]
        shares = [Share(b"", end, layout, scheme.rows(family, end)) for end in self.positions(scheme)]
        if not 0 < self.first_rows <= len(shares[0].rows) or not all(share.rows for share in shares):
            return []
        return [shares[0]._replace(rows=shares[0].rows[-self.first_rows :]), *shares[1:]]


def header(shares: Sequence[Share]) -> bytes:
    text = shares[0].layout.text.encode()
    front = MAGIC + len(text).to_bytes(8, "little") + b"".join(share.key[:KEY_BYTES] for share in shares) + text
    return front.ljust(aligned(len(front)), b"\0")


def offsets(shares: Sequence[Share]) -> list[int]:
    """Where each of a segment's shares starts, and then the segment's size."""
    header_bytes = aligned(KEYS_OFFSET + KEY_BYTES * len(shares) + len(shares[0].layout.text.encode()))
    return list(accumulate(map(size_of, shares), initial=header_bytes))
