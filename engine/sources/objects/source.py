"""The object store's reading side."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvferry.engine.copy.memory import Bytes
from kvferry.engine.extent import Prompt
from kvferry.engine.sources.entries.catalog import Catalog, Chain, Share
from kvferry.engine.sources.entries.reading import ReadPlanner
from kvferry.engine.sources.entries.records import RecordPrefix, UnreadableShare
from kvferry.engine.sources.entries.scheme import Scheme
from kvferry.engine.sources.objects.bucket import Bucket, in_parallel
from kvferry.engine.sources.objects.listing import Headers, Listing, Location

log = logging.getLogger("kvferry")


class ObjectSource:
    def __init__(self, bucket: Bucket, scheme: Scheme) -> None:
        self.bucket, self.scheme = bucket, scheme
        self.catalog, self.headers = Catalog(scheme), Headers(bucket, scheme)
        self._planner = ReadPlanner(scheme)

    def listing(self, prompt: Prompt, limit: int) -> Listing:
        return Listing(self.bucket, self.scheme, self.headers, prompt, limit)

    def find(self, prompt: Prompt, limit: int, usable: Callable[[int], bool]) -> ObjectPrefix:
        listing = self.listing(prompt, limit)
        return ObjectPrefix(self.bucket, listing, self._planner, self.catalog.longest(listing, prompt, limit, usable))

    def match(self, prompt: Prompt, limit: int) -> int:
        try:
            return self.find(prompt, limit, bool).tokens
        except OSError as error:
            log.warning("the bucket matches nothing for now: %s", error)
            return 0


@dataclass
class _Range:
    """One request, for the neighbouring spans that start with a span of `share`."""

    share: Share
    name: str
    start: int
    stop: int


class ObjectPrefix(RecordPrefix):
    def __init__(self, bucket: Bucket, listing: Listing, planner: ReadPlanner, chain: Chain) -> None:
        super().__init__(planner, chain)
        self._bucket, self._locations = bucket, listing.locations

    def mark_used(self) -> None:
        """A bucket expires objects by their age, whatever their use."""

    def _fetch(self, spans: Sequence[tuple[Share, int, int]]) -> list[Bytes]:
        ranges: list[_Range] = []
        latest: dict[str, int] = {}  # each object's last range
        places = []
        for share, start, stop in spans:
            name, offset = self._location(share)
            if name not in latest or ranges[latest[name]].stop != offset + start:
                latest[name] = len(ranges)
                ranges.append(_Range(share, name, offset + start, offset + start))
            own = ranges[latest[name]]
            places.append((latest[name], slice(own.stop - own.start, offset + stop - own.start)))
            own.stop = offset + stop
        fetched = in_parallel(self._get, ranges)
        return [fetched[number][span] for number, span in places]

    def _get(self, wanted: _Range) -> Bytes:
        if (data := self._bucket.read(wanted.name, wanted.start, wanted.stop)) is None:
            raise UnreadableShare(wanted.share)
        return data

    def _discard(self, shares: Sequence[Share]) -> int:
        dropped = 0
        for name in {self._location(share).name for share in shares}:
            try:
                self._bucket.delete(name)
                dropped += 1
            except FileNotFoundError:
                pass
            except OSError as error:
                log.warning("the damaged object %s stays in the bucket: %s", name, error)
        return dropped

    def _location(self, share: Share) -> Location:
        return self._locations[share.key][share.part]
