"""Saves to a sink: the copy thread gathers a batch of pieces while the store's thread writes the one before."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

from kvferry.engine.copy.copier import Copier, PendingDigests
from kvferry.engine.copy.device import Device, Mark
from kvferry.engine.copy.memory import Bytes, Mapped, Staged
from kvferry.engine.copy.queue import CopyQueue
from kvferry.engine.extent import blocks_of
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Job, SavePrefix
from kvferry.engine.protocol.context import Context
from kvferry.engine.protocol.messages import Key, Outcome
from kvferry.engine.sources.interface import Piece, PrefixWriter, Sink
from kvferry.engine.sources.io_pool import IoPool
from kvferry.engine.sources.turns import Turns
from kvferry.engine.verdict import Reason
from kvferry.kernels.table import ALIGN_BYTES, Digests
from kvferry.transport.threads import wait_uncancellable

log = logging.getLogger("kvferry")

_BATCH_PIECES = 256  # bounds how long a batch holds the copy thread and the store's lock
_MAX_BEGUN = 64  # further saves wait their turn, so that the first ones of a flood end before their deadlines


@dataclass
class _Save:
    size_bytes: int = 0
    kept: int = 0  # pieces

    def count(self, pieces: Sequence[Piece], kept: int) -> None:
        self.size_bytes += sum(piece.size_bytes for piece in pieces[self.kept : self.kept + kept])
        self.kept += kept


class Saves:
    """Saves take turns, a batch each. `saved` is told each one's key, outcome and bytes."""

    def __init__(
        self,
        context: Context,
        pool: KVPool,
        device: Device,
        copier: Copier,
        copies: CopyQueue,
        sink: Sink,
        address: str,
        saved: Callable[[Key, Outcome, int], None],
        on_quiet: Callable[[], None],
    ) -> None:
        self._chunk_bytes, self._counters = context.config.chunk_bytes, context.counters
        self._pool, self._copier, self._copies = pool, copier, copies
        self._sink, self._address, self._saved = sink, address, saved
        slot_bytes = max(self._chunk_bytes, sink.largest_piece_bytes) + _BATCH_PIECES * ALIGN_BYTES
        slot_bytes += -slot_bytes % ALIGN_BYTES
        self._io = IoPool("save", 1, device, 2 * slot_bytes, on_quiet)
        self._begun = Turns(_MAX_BEGUN)
        self._offsets: asyncio.Queue[int] = asyncio.Queue()
        for offset in 0, slot_bytes:
            self._offsets.put_nowait(offset)
        self._tasks: dict[Key, asyncio.Task[Outcome]] = {}

    @property
    def quiet(self) -> bool:
        return self._io.quiet

    def start(self, request: SavePrefix) -> None:
        save = _Save()
        self._tasks[request.key] = task = self._io.spawn(self._save_in_turn(request, save))
        task.add_done_callback(partial(self._ended, request.key, save))

    def revoke(self, key: Key) -> None:
        """The save ends once its gather has. It does not wait for the store, which reads only staging."""
        if key in self._tasks:
            self._tasks[key].cancel()

    async def close(self) -> None:
        await self._io.close()

    def _ended(self, key: Key, save: _Save, task: asyncio.Task[Outcome]) -> None:
        del self._tasks[key]
        if task.cancelled():
            outcome = Outcome(0, Reason.CANCELLED, "the save was stopped")
        elif (error := task.exception()) is not None:
            log.error("saving %r failed", key.id, exc_info=error)
            outcome = self._failure(0, error)
        else:
            outcome = task.result()
        self._saved(key, outcome, save.size_bytes)

    async def _save_in_turn(self, request: SavePrefix, save: _Save) -> Outcome:
        async with self._begun:
            return await self._save(request, save)

    async def _save(self, request: SavePrefix, save: _Save) -> Outcome:
        run = self._io.run
        try:
            writer = await run(self._sink.begin, request.snapshot, request.tokens)
            self._counters["files_damaged"] += writer.dropped
            while save.kept < len(writer.pieces):
                await self._write_rest(request, writer, save)
            await run(writer.finish)
        except OSError as error:
            return self._failure(await run(self._sink.match, request.snapshot.prompt, request.tokens), error)
        return Outcome(writer.tokens, None)

    async def _write_rest(self, request: SavePrefix, writer: PrefixWriter, save: _Save) -> None:
        """Stops early if the store keeps only some of a batch."""
        start, pieces = save.kept, writer.pieces
        writing: asyncio.Future[int] | None = None
        try:
            while start < len(pieces):
                stop, offset = self._batch_stop(pieces, start), await self._offsets.get()
                with ExitStack() as held:
                    free = held.callback(partial(self._offsets.put_nowait, offset))
                    gathered = await self._gather(request, pieces[start:stop], offset)
                    if writing is not None:
                        save.count(pieces, await writing)
                    if save.kept < start:
                        return
                    writing, start = self._io.run(writer.write, start, gathered, abandoned=free), stop
                    writing.add_done_callback(partial(_unless_abandoned, free))
                    held.pop_all()
            assert writing is not None
            save.count(pieces, await writing)
        finally:
            if writing is not None:
                writing.cancel()

    def _failure(self, tokens: int, error: BaseException) -> Outcome:
        return Outcome(tokens, Reason.IO_ERROR, f"saving to {self._address} failed: {error}"[: limits.MAX_DETAIL_CHARS])

    def _batch_stop(self, pieces: Sequence[Piece], start: int) -> int:
        stop, free = start + 1, self._chunk_bytes - pieces[start].size_bytes
        while stop < min(len(pieces), start + _BATCH_PIECES) and (free := free - pieces[stop].size_bytes) >= 0:
            stop += 1
        return stop

    async def _gather(self, request: SavePrefix, pieces: Sequence[Piece], start: int) -> list[tuple[Bytes, Digests]]:
        """Each piece's rows in staging, and the digests that were taken as they left the pages."""
        tail, gathered = request.snapshot.tail, []

        def work(after: Sequence[Mark]) -> PendingDigests:
            offset = start
            for piece in pieces:
                group, rows = piece.route.group, range(piece.rows.start, piece.rows.stop)
                if tail is not None and piece.last and group in tail.held_groups:
                    pool, blocks = Mapped(tail.geometry), np.arange(len(rows))
                else:
                    pool, blocks = (
                        None,
                        blocks_of(request.snapshot.tables[group.name], rows, self._pool.block_rows[group.name]),
                    )
                job = Job(request.key, piece.route, piece.rows, blocks)
                digests = self._copier.gather(job, Staged(self._io.staging, offset, by_buffer=True), after, pool)
                gathered.append((self._io.bytes[offset : offset + piece.size_bytes], digests))
                offset += piece.size_bytes + -piece.size_bytes % ALIGN_BYTES
            return digests

        ended: asyncio.Future[Digests | None] = asyncio.get_running_loop().create_future()
        self._copies.submit(request.key, work, ended.set_result)
        if await wait_uncancellable(ended) is None:
            raise OSError("the pages could not be read")
        return [(rows, digests.result()) for rows, digests in gathered]  # the last to be queued has completed


def _unless_abandoned(free: Callable[[], None], writing: asyncio.Future[int]) -> None:
    if not writing.cancelled():  # or else the thread may still be reading there
        free()
