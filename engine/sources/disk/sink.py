"""The disk store's writing side: which files one rank's save lacks, and writing them."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NoReturn

import numpy as np

from kvferry.engine.extent import HOLE, Prompt, Snapshot
from kvferry.engine.layout.buffers import Group
from kvferry.engine.layout.plan import Lane, Route
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.sources.disk.catalog import Catalog, Chain
from kvferry.engine.sources.disk.folder import Folder
from kvferry.engine.sources.disk.format import Bytes, File, Layout
from kvferry.engine.sources.disk.index import Index
from kvferry.engine.sources.disk.scheme import Scheme
from kvferry.engine.sources.interface import Piece
from kvferry.kernels.table import Digests, Rows


class DiskSink:
    def __init__(
        self, folder: Folder, scheme: Scheme, catalog: Catalog, pool: KVPool, match: Callable[[Prompt, int], int]
    ) -> None:
        self.folder, self.scheme, self.catalog, self.pool = folder, scheme, catalog, pool
        self.largest_piece_bytes = scheme.largest_file_bytes
        self._match = match

    def begin(self, snapshot: Snapshot, tokens: int) -> DiskWriter:
        return DiskWriter(self, snapshot, tokens)

    def match(self, prompt: Prompt, limit: int) -> int:
        return self._match(prompt, limit)

    @cached_property
    def routes(self) -> dict[Layout, Route]:
        """This rank's kinds of file. A lane for each head gives a digest for each, which any sharding can add up."""
        spec, routes = self.pool.spec, {}
        for layout in self.scheme.layouts(spec, self.pool.shard):
            lanes = tuple(Lane(t.buffer, t.head + n, 1) for t in layout.tensors for n in range(t.heads))
            routes[layout] = Route(0, spec.group(spec.buffers[lanes[0].buffer].group), lanes, layout.row_offsets[-1])
        return routes


class DiskWriter:
    """For one thread at a time. Each piece is a file."""

    def __init__(self, sink: DiskSink, snapshot: Snapshot, tokens: int) -> None:
        """Marks the prompt as used, and drops those of its files that have gone missing."""
        self._folder, scheme, layouts = sink.folder, sink.scheme, sink.routes
        self.tokens = tokens if scheme.has_tails else tokens - tokens % scheme.entry_tokens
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
        self._files = list(self._lacking(sink, snapshot))
        self.pieces = [
            Piece(
                layouts[file.layout],
                Rows(file.rows.start, file.rows.stop, file.layout.digest_rows),
                file.tokens == tokens,
            )
            for file in self._files
        ]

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

    def _lacking(self, sink: DiskSink, snapshot: Snapshot) -> Iterator[File]:
        """The files that this rank can add to the chain. Notes each entry's parent on the way."""
        scheme, pool, layouts = sink.scheme, sink.pool, sink.routes
        chain, parent = self._chain, None
        firsts = {group.name: _first_held(group, pool, snapshot, self.tokens) for group in pool.held_groups}
        masks = [scheme.mask(layout) for layout in layouts]
        for position in chain.path:
            self._parents[position] = parent
            for layout, mask in zip(layouts, masks, strict=True):
                buffer = layout.tensors[0].buffer
                family = scheme.family_of[buffer]
                whole = scheme.rows(family, position)
                rows = whole.stop - max(whole.start, firsts[pool.spec.buffers[buffer].group])
                if rows > 0 and (not family.group.rules.one_position or position == self.tokens):
                    parent = chain.keys[position]
                    if not chain.contents[position].cover(family, mask, rows):
                        yield chain.file(position, family, layout, rows)

    def _no_room(self) -> NoReturn:
        cap = self._folder.read(self._folder.cap)
        raise OSError(errno.EDQUOT, f"there is no room for the whole prompt within max_bytes={cap}")


def _absent(folder: Folder, chain: Chain) -> Iterator[File]:
    """The files of a chain that are missing, or have the wrong size."""
    for position in chain.path:
        for file in chain.files(position):
            try:
                size_bytes = os.stat(f"{folder.entries}/{file.name}").st_size  # noqa: PTH116
            except FileNotFoundError:
                size_bytes = None
            if size_bytes != file.size_bytes:
                yield file


def _first_held(group: Group, pool: KVPool, snapshot: Snapshot, tokens: int) -> int:
    """The row from which a group's blocks can be trusted."""
    if not group.rules.slides:
        return 0
    if not snapshot.tracked:  # a host may have reused the blocks that the window has left
        return max(group.rows(tokens).start, snapshot.held_from[group.name])
    block_rows = pool.block_rows[group.name]
    holes = np.flatnonzero(snapshot.tables[group.name][: -(-tokens // block_rows)] == HOLE)
    return max((int(holes[-1]) + 1) * block_rows if len(holes) else 0, snapshot.held_from[group.name])


def _write(path: str, file: File, values: Bytes, digests: Digests) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
        stream.write(file.header + (digests + file.seal).astype("<u8").tobytes())
        stream.write(values.data)
