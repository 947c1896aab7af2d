"""Plays the sender for a store. It attests the digests that were saved, so the receiver's checks cover the disk too."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial

from kvferry.engine.extent import HOLE, Snapshot, blocks_of
from kvferry.engine.layout.plan import parse_route
from kvferry.engine.protocol.context import chunk_stop
from kvferry.engine.protocol.messages import Done, Fetch, Key, Message, Refuse, Release, Result, Role
from kvferry.engine.protocol.receive import Receive
from kvferry.engine.runtime.disk_crew import Crew
from kvferry.engine.runtime.shell import Shell
from kvferry.engine.store.catalog import Chain
from kvferry.engine.store.disk import DiskStore
from kvferry.engine.store.format import File
from kvferry.engine.store.reader import Reader
from kvferry.engine.store.visit import Unreadable
from kvferry.engine.verdict import Reason
from kvferry.kernels.table import ALIGN_BYTES, Rows
from kvferry.transport.threads import outlast

log = logging.getLogger("kvferry")

_THREADS = 2  # with one, reading is the bottleneck: a load from the page cache takes a third longer
_SLOTS = 8  # all of which one load may use, so that a thread finds its next read without waiting for the loop
_PATIENCE_S = 1.0  # for the store's lock. A load can do without it


@dataclass
class _Load:
    """One receive, from its first fetch until its release."""

    snapshot: Snapshot
    task: asyncio.Task[None] | None = None
    chain: Chain | None = None


class Loads:
    def __init__(self, shell: Shell, store: DiskStore, link: int) -> None:
        self._shell, self._store, self._link = shell, store, link
        self._config = config = shell.node.context.config
        self._slot_bytes = config.slot_bytes + -config.slot_bytes % ALIGN_BYTES
        self._crew = Crew("load", _THREADS, _SLOTS * self._slot_bytes)
        self.staging = self._crew.staging
        self._reader = Reader(store._scheme, str(store._folder.entries))
        self._route = lru_cache(1024)(partial(parse_route, spec=config.spec, shard=config.shard))
        self._loads: dict[str, _Load] = {}
        self._numbers = itertools.count()
        self._tickets: dict[int, tuple[str, int]] = {}  # the load and the offset of each chunk in staging
        self._offsets = [slot * self._slot_bytes for slot in reversed(range(_SLOTS))]
        self._room = asyncio.Semaphore(_SLOTS)

    def fetch(self, fetch: Fetch) -> None:
        receive = self._shell.node.transfers.get(Key(Role.RECEIVE, fetch.id))
        if isinstance(receive, Receive) and receive.snapshot is not None:
            load = self._loads.setdefault(fetch.id, _Load(receive.snapshot))
            load.task = self._crew.spawn(self._serve(load, fetch))

    def free(self, ticket: int) -> None:
        if ticket in self._tickets:
            self._give(self._tickets.pop(ticket)[1])

    def release(self, release: Release) -> None:
        if (load := self._loads.pop(release.id, None)) is None:
            return
        if load.task is not None:
            load.task.cancel()
        for ticket in [ticket for ticket, (owner, _) in self._tickets.items() if owner == release.id]:
            self.free(ticket)
        if release.outcome.reason is Reason.CONTENT and load.chain is not None:  # no repair was left to find the file
            places = [
                item.tokens for item in release.outcome.evidence if item.tokens and item.rank == self._config.rank
            ]
            base = self._store._scheme.base
            ends = [end for end in load.chain.path if any(start < end and base(end) < stop for start, stop in places)]
            self._crew.spawn(self._inspect(load.chain, ends))

    def cut(self, detail: str) -> None:
        self._shell.heard(self._link, [Refuse(name, Reason.PEER_LOST, detail) for name in self._loads])

    async def close(self) -> None:
        await self._crew.close()

    async def _serve(self, load: _Load, fetch: Fetch) -> None:
        sizes: list[int] = []
        try:
            tokens = await self._attempt(load, fetch, sizes) if fetch.spans else fetch.tokens
        except Exception as error:
            if not isinstance(error, OSError):
                log.exception("loading %r failed", fetch.id)
            self._say(Refuse(fetch.id, Reason.IO_ERROR, f"loading from {self._store.path} failed: {error}"))
        else:
            self._say(Done(fetch.id, fetch.attempt, sum(sizes), tokens, None))

    async def _attempt(self, load: _Load, fetch: Fetch, sizes: list[int]) -> int:
        """Send what was asked for, or else return the fewer tokens that the receiver should ask for."""
        find = partial(self._store._longest, load.snapshot.prompt, usable=partial(self._fits, load.snapshot))
        bad: list[File] = []
        if (chain := load.chain) is not None and chain.tokens == fetch.tokens:  # a repair: the disk may be to blame
            bad = await self._inspect(chain, self._positions(chain, fetch))
        elif (chain := await self._crew.run(find, fetch.tokens)).tokens < fetch.tokens:
            return chain.tokens
        if not bad:
            load.chain, chunks = chain, self._chunks(fetch)
            work = [self._pump(chain, fetch, chunks, sizes, bad) for _ in range(_SLOTS)]
            for result in await asyncio.gather(self._crew.run(self._touch, chain), *work, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
            if not bad:
                return fetch.tokens
            self._count(await self._crew.run(self._discard, bad))
        return (await self._crew.run(find, min(file.tokens for file in bad) - 1)).tokens

    async def _pump(
        self, chain: Chain, fetch: Fetch, chunks: Iterator[tuple[int, Rows]], sizes: list[int], bad: list[File]
    ) -> None:
        while not bad and (chunk := next(chunks, None)):
            span, rows = chunk
            route = self._route(fetch.spans[span].lanes)
            size = (rows.stop - rows.start) * route.row_bytes
            await self._room.acquire()
            offset = self._offsets.pop()
            try:
                target = self._crew.bytes[offset : offset + size]
                digests = await outlast(self._crew.run(self._reader.read, chain, route, rows, target))
            except BaseException as error:
                self._give(offset)
                if not isinstance(error, Unreadable):
                    raise
                bad.append(error.file)
            else:
                self._tickets[ticket := next(self._numbers)] = fetch.id, offset
                sizes.append(size)
                attested = size, digests.tobytes(), ticket, offset, b""
                self._say(Result(fetch.id, fetch.attempt, span, rows.start, rows.stop, *attested))

    def _chunks(self, fetch: Fetch) -> Iterator[tuple[int, Rows]]:
        """Each ends where a stored digest does. State comes last, so that a load which stops early leaves it alone."""
        routes = [self._route(span.lanes) for span in fetch.spans]
        for index in sorted(range(len(routes)), key=lambda index: routes[index].group.kind == "state"):
            route, (_, start, end, cell) = routes[index], fetch.spans[index]
            run = self._store._scheme.family_of[route.lanes[0].buffer].digest_rows
            while start < end:
                stop = chunk_stop(route, start, end, run, max(fetch.chunk_bytes, run * route.row_bytes))
                yield index, Rows(start, stop, cell)
                start = stop

    def _positions(self, chain: Chain, fetch: Fetch) -> Iterator[int]:
        """The entries that a fetch reads."""
        for span in fetch.spans:
            family = self._store._scheme.family_of[self._route(span.lanes).lanes[0].buffer]
            yield from (position for position, _ in chain.pieces(family, range(span.start, span.stop), chain.tokens))

    def _fits(self, snapshot: Snapshot, tokens: int) -> bool:
        """Whether the extent has blocks for the windows at this position."""
        return not any(
            HOLE in blocks_of(snapshot.tables[g.name], g.rows(tokens, snapshot.valid), self._config.block_rows[g.name])
            for g in self._shell.pool.held_groups
            if g.kind == "window"
        )

    async def _inspect(self, chain: Chain, positions: Iterable[int]) -> list[File]:
        """Check these entries' files against their digests, and drop those that fail."""

        def inspect() -> tuple[list[File], int]:
            files = (file for position in sorted(set(positions)) for file in chain.files(position))
            bad = [file for file in files if self._store._folder.verify(file.name) != file]
            return bad, self._discard(bad)

        bad, dropped = await self._crew.run(inspect)
        self._count(dropped)
        return bad

    def _discard(self, files: list[File]) -> int:
        try:
            return self._store._folder.discard(files, _PATIENCE_S)
        except OSError as error:
            log.warning("a damaged file stays in the store for now: %s", error)
            return 0

    def _touch(self, chain: Chain) -> None:
        with suppress(OSError):  # a full disk can still be read
            self._store._folder.change(lambda index: index.touch(chain.keys[end] for end in chain.path), _PATIENCE_S)

    def _count(self, damaged: int) -> None:
        self._shell.node.context.counters["files_damaged"] += damaged

    def _give(self, offset: int) -> None:
        self._offsets.append(offset)
        self._room.release()

    def _say(self, message: Message) -> None:
        self._shell.heard(self._link, [message])
        self._shell.idle()
