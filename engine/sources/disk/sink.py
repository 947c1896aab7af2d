"""The disk store's writing side: which files one rank's save lacks, and writing them."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from kvferry.engine.copy.memory import Bytes
from kvferry.engine.extent import Prompt, Snapshot
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.sources.disk.folder import Folder
from kvferry.engine.sources.disk.format import File, file_of, files_of
from kvferry.engine.sources.disk.index import Index
from kvferry.engine.sources.entries.catalog import Catalog, Chain, Share
from kvferry.engine.sources.entries.scheme import Scheme
from kvferry.engine.sources.entries.writing import SavePlanner
from kvferry.engine.sources.interface import Piece
from kvferry.kernels.table import Digests


class DiskSink:
    def __init__(
        self, folder: Folder, scheme: Scheme, catalog: Catalog, pool: KVPool, match: Callable[[Prompt, int], int]
    ) -> None:
        self.folder, self.scheme, self.catalog = folder, scheme, catalog
        self.planner = SavePlanner(scheme, pool)
        self.largest_piece_bytes = scheme.largest_share_bytes
        self._match = match

    def begin(self, snapshot: Snapshot, tokens: int) -> DiskWriter:
        return DiskWriter(self, snapshot, tokens)

    def match(self, prompt: Prompt, limit: int) -> int:
        return self._match(prompt, limit)


class DiskWriter:
    """For one thread at a time. Each piece is a file."""

    def __init__(self, sink: DiskSink, snapshot: Snapshot, tokens: int) -> None:
        """Marks the prompt as used, and drops those of its files that have gone missing."""
        self._folder, self.tokens = sink.folder, sink.scheme.saved_tokens(tokens)
        self.dropped = 0
        self._files: list[File] = []
        self._parents: dict[int, bytes | None] = {}
        self.pieces: Sequence[Piece] = []
        exactly = partial(sink.catalog.exactly, prompt=snapshot.prompt, tokens=self.tokens)
        with suppress(OSError):  # to save what is stored needs no lock, and works in a read-only store
            self._chain = self._folder.read(exactly)
            if not any(self._lacking(sink, snapshot)) and not any(_absent(self._folder, self._chain)):
                self._folder.count_use(list(self._chain.keys.values()))
                return

        def look(index: Index) -> int:
            self._chain = exactly(index)
            return index.touch(self._chain.keys.values())

        self._used = self._folder.change(look)
        self.dropped = self._folder.discard(_absent(self._folder, self._chain))
        if self.dropped:
            self._used = self._folder.change(look)
        shares = list(self._lacking(sink, snapshot))
        self._files = [file_of(self._chain, share) for share in shares]
        self.pieces = [sink.planner.piece(share, tokens) for share in shares]

    def write(self, start: int, gathered: Sequence[tuple[Bytes, Digests]]) -> int:
        files = self._files[start : start + len(gathered)]
        folder, parent = self._folder, self._parents[files[0].tokens]
        count, _ = folder.change(lambda index: folder.make_room(index, files, parent, self._used))
        files = files[:count] or self._no_room()
        with folder.drafting() as drafts:
            for file, (values, digests) in zip(files, gathered, strict=False):
                _write(f"{drafts}/{file.name.rpartition('/')[2]}", file, values, digests)
            return (
                folder.change(lambda index: folder.publish(index, drafts, files, parent, self._used)) or self._no_room()
            )

    def finish(self) -> None:
        """Give the prompt's entries one time of use, whichever ranks wrote them and when."""
        if self._files:
            with suppress(OSError):
                self._folder.change(lambda index: index.touch(self._chain.keys.values()))

    def _lacking(self, sink: DiskSink, snapshot: Snapshot) -> Iterator[Share]:
        """The shares that this rank can add to the chain. Notes each entry's parent on the way."""
        parent = None
        for share, lacking in sink.planner.shares(self._chain, snapshot):
            if share.key != parent:
                self._parents[share.position], parent = parent, share.key
            if lacking:
                yield share

    def _no_room(self) -> NoReturn:
        cap = self._folder.read(self._folder.cap)
        raise OSError(errno.EDQUOT, f"there is no room for the whole prompt within max_bytes={cap}")


def _absent(folder: Folder, chain: Chain) -> Iterator[File]:
    """The files of a chain that are missing, or have the wrong size."""
    for position in chain.path:
        for file in files_of(chain, position):
            try:
                size_bytes = os.stat(f"{folder.entries}/{file.name}").st_size  # noqa: PTH116
            except FileNotFoundError:
                size_bytes = None
            if size_bytes != file.size_bytes:
                yield file


def _write(path: str, file: File, values: Bytes, digests: Digests) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
        stream.write(file.header + (digests + file.seal).astype("<u8").tobytes())
        stream.write(values.data)
