"""The disk store's reading side."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from functools import partial

from kvferry.engine.copy.memory import Bytes
from kvferry.engine.extent import Prompt
from kvferry.engine.layout.plan import Route
from kvferry.engine.sources.disk.file_read import UnreadableFile
from kvferry.engine.sources.disk.folder import MEND_WAIT, Folder
from kvferry.engine.sources.disk.format import File, files_of
from kvferry.engine.sources.disk.locks import is_busy
from kvferry.engine.sources.disk.reader import ChunkReader
from kvferry.engine.sources.entries.catalog import BrokenIndex, Catalog, Chain
from kvferry.engine.sources.interface import Damage
from kvferry.kernels.table import Digests, Rows

log = logging.getLogger("kvferry")


class DiskSource:
    def __init__(self, folder: Folder, catalog: Catalog, reader: ChunkReader) -> None:
        self._folder, self._catalog, self._reader = folder, catalog, reader

    def find(self, prompt: Prompt, limit: int, usable: Callable[[int], bool]) -> DiskPrefix:
        longest = partial(self._catalog.longest, prompt=prompt, limit=limit, usable=usable)
        try:
            try:
                chain = self._folder.read(longest)
            except BrokenIndex:
                chain = self._folder.change(longest, MEND_WAIT)
        except OSError as error:
            if not is_busy(error):
                raise
            log.warning("the store matches nothing for now: %s", error)
            chain = Chain(self._catalog.scheme)
        return DiskPrefix(self._folder, self._reader, chain)


class DiskPrefix:
    def __init__(self, folder: Folder, reader: ChunkReader, chain: Chain) -> None:
        self._folder, self._reader, self._chain = folder, reader, chain
        self._unreadable: list[File] = []
        self.tokens = chain.tokens

    def digest_rows(self, route: Route) -> int:
        return self._chain.scheme.family_of[route.lanes[0].buffer].digest_rows

    def read(self, route: Route, rows: Rows, target: Bytes) -> Digests:
        try:
            return self._reader.read(self._chain, route, rows, target)
        except UnreadableFile as error:
            self._unreadable.append(error.file)
            raise

    def mark_used(self) -> None:
        self._folder.count_use([self._chain.keys[end] for end in self._chain.path])

    def drop_damaged(self, suspects: Iterable[range]) -> Damage:
        files = (file for end in self._chain.ends(suspects) for file in files_of(self._chain, end))
        bad = self._unreadable + [file for file in files if self._folder.verify(file.name) != file]
        try:
            dropped = self._folder.discard(bad, MEND_WAIT)
        except OSError as error:
            log.warning("a damaged file stays in the store for now: %s", error)
            dropped = 0
        return Damage(min((file.tokens - 1 for file in bad), default=self.tokens), dropped)
