"""One rank's save: which files the store lacks, and writing them."""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from kvferry.engine.extent import HOLE, Snapshot
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.layout.spec import Group
from kvferry.engine.store.format import Bytes, File, Layout
from kvferry.engine.store.index import Index
from kvferry.kernels.table import Digests

if TYPE_CHECKING:
    from kvferry.engine.store.disk import DiskStore


class Writer:
    """For one thread at a time. Files are written in the prompt's order, so a save that stops leaves a prefix."""

    def __init__(self, store: DiskStore, layouts: Sequence[Layout], pool: KVPool, snapshot: Snapshot, tokens: int):
        """Marks the prompt as used, and drops those of its files that have gone missing."""
        self._folder, scheme = store._folder, store._scheme
        self.tokens = tokens if scheme.has_tails else tokens - tokens % scheme.entry_tokens
        self.files: list[File] = []
        self._parents: dict[int, bytes | None] = {}

        def look(index: Index) -> int:
            self._chain = store._catalog.exactly(index, snapshot.prompt, self.tokens)
            return index.touch(self._chain.keys.values())

        self._used = self._folder.change(look)
        if damaged := self._folder.discard(store._absent(self._chain)):
            self._used = self._folder.change(look)
        self.damaged = damaged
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
                if rows > 0 and (family.group.kind != "state" or position == self.tokens):
                    parent = chain.keys[position]
                    if not chain.contents[position].cover(family, mask, rows):
                        self.files.append(chain.file(position, family, layout, rows))

    def make_room(self, files: Sequence[File]) -> Sequence[File]:
        """Those of these files, from the first, that fit under the cap. Raises OSError if none does."""
        parent = self._parents[files[0].tokens]
        count, _ = self._folder.change(lambda index: self._folder.make_room(index, files, parent, self._used))
        return files[:count] if count else self._no_room()

    def write(self, files: Sequence[File], gathered: Sequence[tuple[Bytes, Digests]]) -> int:
        """Write rows that are packed as [tensor][head][row][item]. Returns how many files were kept."""
        folder, parent = self._folder, self._parents[files[0].tokens]
        with folder.drafting() as drafts:
            for file, (values, digests) in zip(files, gathered, strict=True):
                _write(drafts / Path(file.name).name, file, values, digests)
            return (
                folder.change(lambda index: folder.publish(index, drafts, files, parent, self._used)) or self._no_room()
            )

    def finish(self) -> None:
        """Give the prompt's entries one time of use, whichever ranks wrote them and when."""
        if self.files:
            with suppress(OSError):
                self._folder.change(lambda index: index.touch(self._chain.keys.values()))

    def _no_room(self) -> NoReturn:
        cap = self._folder.read(self._folder.cap)
        raise OSError(errno.EDQUOT, f"there is no room for the whole prompt within max_bytes={cap}")


def _first_held(group: Group, pool: KVPool, snapshot: Snapshot, tokens: int) -> int:
    """The row from which a group's blocks can be trusted."""
    if group.kind != "window":
        return 0
    if not snapshot.tracked:  # a host may have reused the blocks that the window has left
        return max(group.rows(tokens).start, snapshot.held_from[group.name])
    block_rows = pool.block_rows[group.name]
    holes = np.flatnonzero(snapshot.tables[group.name][: -(-tokens // block_rows)] == HOLE)
    return max((int(holes[-1]) + 1) * block_rows if len(holes) else 0, snapshot.held_from[group.name])


def _write(path: Path, file: File, values: Bytes, digests: Digests) -> None:
    rows, offsets = len(file.rows), file.layout.row_offsets
    data = np.empty(file.data_bytes, np.uint8)
    for index, tensor in enumerate(file.layout.tensors):
        span = slice(rows * offsets[index], rows * offsets[index + 1])
        data[span].reshape(rows, tensor.heads, -1)[...] = values[span].reshape(tensor.heads, rows, -1).swapaxes(0, 1)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
        stream.write(file.header + (digests + file.seal).astype("<u8").tobytes())
        stream.write(data.data)
