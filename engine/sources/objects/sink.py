"""The object store's writing side: it deals what the bucket lacks into segments, and uploads each once it is full."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait

import numpy as np

from kvferry.engine.copy.memory import Bytes
from kvferry.engine.extent import Prompt, Snapshot
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.sources.entries.catalog import Share
from kvferry.engine.sources.entries.layout import Layout
from kvferry.engine.sources.entries.records import pack
from kvferry.engine.sources.entries.scheme import Scheme
from kvferry.engine.sources.entries.writing import SavePlanner
from kvferry.engine.sources.interface import Piece
from kvferry.engine.sources.objects import format
from kvferry.engine.sources.objects.format import Segment
from kvferry.engine.sources.objects.source import ObjectSource
from kvferry.kernels.table import Digests


class ObjectSink:
    def __init__(self, source: ObjectSource, pool: KVPool) -> None:
        self._source, self._planner = source, SavePlanner(source.scheme, pool)
        self.largest_piece_bytes = source.scheme.largest_share_bytes

    def begin(self, snapshot: Snapshot, tokens: int) -> ObjectWriter:
        return ObjectWriter(self._source, self._planner, snapshot, tokens)

    def match(self, prompt: Prompt, limit: int) -> int:
        return self._source.match(prompt, limit)


class _Draft:
    """A segment that is being filled. It takes memory only from its first share to its last."""

    def __init__(self, shares: list[Share]) -> None:
        self.shares, self._offsets = shares, format.offsets(shares)
        self._data = np.empty(0, np.uint8)

    def add(self, number: int, values: Bytes, digests: Digests) -> Bytes | None:
        """Returns the whole segment after its last share."""
        if number == 0:
            self._data = np.empty(self._offsets[-1], np.uint8)
            self._data[: self._offsets[0]] = np.frombuffer(format.header(self.shares), np.uint8)
        pack(self.shares[number], values, digests, self._data[self._offsets[number] :])
        if number + 1 < len(self.shares):
            return None
        data, self._data = self._data, np.empty(0, np.uint8)
        return data


class ObjectWriter:
    """For one thread at a time. Segments may land in any order, and one that follows a gap is merely not found."""

    def __init__(self, source: ObjectSource, planner: SavePlanner, snapshot: Snapshot, tokens: int) -> None:
        self._bucket, self.tokens = source.bucket, source.scheme.saved_tokens(tokens)
        listing = source.listing(snapshot.prompt, self.tokens)
        chain = source.catalog.exactly(listing, snapshot.prompt, self.tokens)
        shares = [share for share, lacking in planner.shares(chain, snapshot) if lacking]
        drafts = [_Draft(own) for own in _deal(source.scheme, shares)]
        places = {share: (draft, number) for draft in drafts for number, share in enumerate(draft.shares)}
        self._places = [places[share] for share in shares]
        self.pieces: Sequence[Piece] = [planner.piece(share, tokens) for share in shares]
        self.dropped = len({segment.name for segment in listing.damaged} & {Segment.of(d.shares).name for d in drafts})
        # A lookup finds any other segment by a pointer in the last folder that it lists before it.
        listed = sorted(start for start in listing.starts if start in chain.keys)
        self._pointers = [
            format.pointer_name(chain.keys[listed[bisect_left(listed, first) - 1]], first)
            for first in {draft.shares[0].position for draft in drafts} - listing.starts
        ]
        self._uploads: list[Future[None]] = []

    def write(self, start: int, gathered: Sequence[tuple[Bytes, Digests]]) -> int:
        for index, (values, digests) in enumerate(gathered, start):
            draft, number = self._places[index]
            if (data := draft.add(number, values, digests)) is not None:
                self._upload(Segment.of(draft.shares).name, data)
        return len(gathered)

    def finish(self) -> None:
        for name in self._pointers:
            self._upload(name, np.empty(0, np.uint8))
        self._wait()

    def _upload(self, name: str, data: Bytes) -> None:
        self._uploads = [upload for upload in self._uploads if not upload.done() or upload.exception()]
        if any(upload.done() and upload.exception() for upload in self._uploads):
            self._wait()
        self._uploads.append(self._bucket.upload(name, data))

    def _wait(self) -> None:
        """For all the uploads, so that a failed save can say how much of it landed. Raises the first failure."""
        wait(self._uploads)
        for upload in self._uploads:
            upload.result()


def _deal(scheme: Scheme, shares: Iterable[Share]) -> list[list[Share]]:
    """Into segments. A share joins the one before it if it is whole, is of the next entry, and starts no stride."""
    stride = format.stride_tokens(scheme)
    segments: list[list[Share]] = []
    latest: dict[Layout, list[Share]] = {}
    for share in shares:
        base, own = scheme.base(share.position), latest.get(share.layout)
        whole = share.rows == scheme.rows(scheme.family_of[share.layout.tensors[0].buffer], share.position)
        if own and own[-1].position == base and base % stride and whole:
            own.append(share)
        else:
            latest[share.layout] = [share]
            segments.append(latest[share.layout])
    return segments
