"""What a bucket has of one prompt, found by listing the folders in which a segment of it can start.

Those are the first entry of each stride, the entry after the last one that a segment shares with the prompt, and
wherever a pointer leads. A save writes only what is lacking, so prompts that diverge go on in folders of their own, and
the folder of a popular prefix stays small.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice, takewhile
from typing import NamedTuple

from kvferry.engine.extent import Prompt
from kvferry.engine.sources.entries.layout import Layout
from kvferry.engine.sources.entries.scheme import Scheme
from kvferry.engine.sources.objects import format
from kvferry.engine.sources.objects.bucket import Bucket, in_parallel
from kvferry.engine.sources.objects.format import KEY_BYTES, KEYS_OFFSET, Segment

log = logging.getLogger("kvferry")

_MAX_DIVERGING = 4  # of one layout in one folder, whose headers are read. Only writers that raced leave more than one.
_MAX_HEADERS = 4096


class Location(NamedTuple):
    name: str
    offset: int


class _Listed(NamedTuple):
    segment: Segment
    size_bytes: int


class Headers:
    """Remembers what it reads from the front of segments. A name decides that, so it can't go out of date."""

    def __init__(self, bucket: Bucket, scheme: Scheme) -> None:
        self._bucket, self._scheme = bucket, scheme
        self.layouts: dict[str, Layout] = {}
        self._keys: dict[tuple[bytes, bytes], bytes] = {}

    def keys(self, segment: Segment) -> bytes:
        """The start of each entry's key, which all layouts share. Empty if the object is gone."""
        if (keys := self._keys.get(ends := (segment.first_key, segment.last_key))) is None:
            if not (keys := self._read(segment, KEYS_OFFSET, segment.layout_offset(self._scheme))):
                return keys
            if len(self._keys) >= _MAX_HEADERS:
                self._keys.clear()
            self._keys[ends] = keys
        return keys

    def layout(self, segment: Segment, size_bytes: int) -> Layout | None:
        """None if the object is gone, or its header is damaged."""
        if segment.layout_id not in self.layouts:
            front, start = self._read(segment, 0, KEYS_OFFSET), segment.layout_offset(self._scheme)
            if front.startswith(format.MAGIC) and start < (stop := start + int.from_bytes(front[8:], "little")):
                with suppress(RecursionError, TypeError, ValueError):
                    layout = Layout.parse(self._read(segment, start, stop).decode() if stop < size_bytes else "")
                    if (layout.id, layout.fingerprint) == (segment.layout_id, self._scheme.spec.fingerprint):
                        self.layouts[layout.id] = layout
        return self.layouts.get(segment.layout_id)

    def _read(self, segment: Segment, start: int, stop: int) -> bytes:
        return b"" if (data := self._bucket.read(segment.name, start, stop)) is None else data.tobytes()


class Listing:
    """The `EntryIndex` of one prompt's first `limit` tokens. Making it blocks, and raises OSError."""

    def __init__(self, bucket: Bucket, scheme: Scheme, headers: Headers, prompt: Prompt, limit: int) -> None:
        self._bucket, self._scheme, self._headers, self._prompt, self._limit = bucket, scheme, headers, prompt, limit
        step = scheme.entry_tokens
        self._keys: list[bytes] = []
        self._more_keys = scheme.keys(prompt, range(0, limit + 1, step))
        self._tail_key = lru_cache(None)(lambda position: next(scheme.keys(prompt, [position])))
        self._stride = format.stride_tokens(scheme)
        self._tails: set[int] = set()
        self.locations: dict[bytes, dict[str, Location]] = {}
        """Of each part of each entry."""
        self.damaged: list[Segment] = []
        strides = range(step, limit + 1, self._stride)
        todo = {0} if scheme.has_tails and limit else set()
        self.starts = {*todo, *strides}
        """The positions whose folders a lookup lists, if it gets that far."""

        grows = any(family.group.rules.grows for family in scheme.families)
        ahead, count = iter(strides), 1 if grows else len(strides)  # most misses are at the start
        while todo := todo | set(batch := list(islice(ahead, count))):
            todo = self._visit(sorted(todo)) - self.starts
            self.starts |= todo
            count = 8 * count if batch and self._key(batch[-1]) in self.locations else 0

    def parts(self, keys: Sequence[bytes]) -> dict[bytes, str]:
        return {key: " ".join(sorted(self.locations[key])) for key in keys if key in self.locations}

    def tails(self, bases: Sequence[bytes]) -> list[int]:
        return sorted(self._tails)

    def layout(self, layout_id: str) -> Layout:
        return self._headers.layouts[layout_id]

    def _key(self, position: int) -> bytes:
        number, beyond = divmod(position, self._scheme.entry_tokens)
        if beyond:
            return self._tail_key(position)
        self._keys += islice(self._more_keys, max(0, number + 1 - len(self._keys)))
        return self._keys[number]

    def _visit(self, positions: Sequence[int]) -> set[int]:
        """Take in these folders, and return the positions that they lead to."""
        leads: set[int] = set()
        whole: list[_Listed] = []
        diverging: defaultdict[tuple[int, str], list[_Listed]] = defaultdict(list)
        folders = in_parallel(self._bucket.objects, [format.folder(self._key(position)) for position in positions])
        for position, objects in zip(positions, folders, strict=True):
            for each in sorted(objects, key=lambda each: each["path"][-2 * KEY_BYTES :]):
                if (name := format.NAME.fullmatch(each["path"])) is None:
                    continue
                if name["pointer"]:
                    leads.add(int(name["pointer"]))
                    continue
                last, last_key = int(name["last"]), bytes.fromhex(name["key"])
                segment = Segment(self._key(position), position, name["layout"], int(name["rows"]), last, last_key)
                if not 0 < position <= last < position + self._stride:
                    continue
                if each["size"] <= segment.layout_offset(self._scheme):
                    self.damaged.append(segment)
                elif last <= self._limit and self._key(last).startswith(last_key):
                    whole.append(_Listed(segment, each["size"]))
                elif len(own := diverging[position, segment.layout_id]) < _MAX_DIVERGING:
                    own.append(_Listed(segment, each["size"]))
        partly = [listed for own in diverging.values() for listed in own]
        self._read_headers(whole + partly, partly)
        for listed in whole:
            leads.add(self._enter(listed, listed.segment.positions(self._scheme)))
        for listed in partly:
            leads.add(self._enter(listed, self._shared(listed.segment)))
        return {position for position in leads if 0 < position <= self._limit}

    def _read_headers(self, listed: Iterable[_Listed], diverging: Iterable[_Listed]) -> None:
        """All at once, where otherwise each would be read as it is needed."""
        headers = self._headers
        unknown = {each.segment.layout_id: each for each in listed if each.segment.layout_id not in headers.layouts}
        in_parallel(lambda each: headers.layout(*each), list(unknown.values()))
        in_parallel(headers.keys, list({segment.last_key: segment for segment, _ in diverging}.values()))

    def _shared(self, segment: Segment) -> list[int]:
        """The entries that a segment has in common with the prompt."""
        keys, ends = self._headers.keys(segment), segment.positions(self._scheme)
        stored = {end: keys[KEY_BYTES * n : KEY_BYTES * (n + 1)] for n, end in enumerate(ends)}
        return list(takewhile(lambda end: end <= self._limit and self._key(end)[:KEY_BYTES] == stored[end], ends))

    def _enter(self, listed: _Listed, ends: Sequence[int]) -> int:
        """Note a segment's first entries, and return the position of the next entry after them, or 0."""
        segment, step = listed.segment, self._scheme.entry_tokens
        layout = self._headers.layout(*listed)
        shares = segment.shares(self._scheme, layout) if layout else []
        if not shares or (offsets := format.offsets(shares))[-1] != listed.size_bytes:
            log.warning("%s is gone, cut short or damaged, so it counts as a miss", segment.name)
            self.damaged.append(segment)
            return 0
        name = segment.name
        for end, share, offset in zip(ends, shares, offsets, strict=False):
            self.locations.setdefault(self._key(end), {}).setdefault(share.part, Location(name, offset))
            if end % step:
                self._tails.add(end)
        return ends[-1] // step * step + step if ends else 0
