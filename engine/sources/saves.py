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
from kvferry.engine.index import CachedBlock, blame
from kvferry.engine.layout.plan import Route
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Job, SavePrefix
from kvferry.engine.protocol.context import Context
from kvferry.engine.protocol.messages import Key, Outcome
from kvferry.engine.sources.interface import Piece, PrefixWriter, Store
from kvferry.engine.sources.io_pool import IoPool
from kvferry.engine.sources.turns import Turns
from kvferry.engine.verdict import Reason
from kvferry.kernels.table import ALIGN_BYTES, Digests, Rows, fold
from kvferry.transport.threads import wait_uncancellable

log = logging.getLogger("kvferry")

_BATCH_PIECES = 256  # bounds how long a batch holds the copy thread and the store's lock


class _Differs(Exception):
    """Cached blocks no longer equal their digests."""


@dataclass
class _Run:
    """Pieces of a batch whose rows follow each other, so that they can be compared with whole blocks."""

    route: Route
    rows: Rows
    pieces: list[int]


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
        store: Store,
        saved: Callable[[Key, Outcome, int], None],
        on_quiet: Callable[[], None],
    ) -> None:
        self._chunk_bytes, self._counters = context.config.chunk_bytes, context.counters
        self._pool, self._copier, self._copies = pool, copier, copies
        self._sink, self._address, self._saved = store.sink(pool), store.address, saved
        slot_bytes = max(self._chunk_bytes, self._sink.largest_piece_bytes) + _BATCH_PIECES * ALIGN_BYTES
        slot_bytes += -slot_bytes % ALIGN_BYTES
        self._io = IoPool("save", store.save_threads, device, 2 * slot_bytes, on_quiet)
        self._begun = Turns(store.max_saves)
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
        except _Differs as error:
            reason, detail = error.args
            return Outcome(await run(self._sink.match, request.snapshot.prompt, request.tokens), reason, detail)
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
                    gathered, differing = await self._gather(request, pieces[start:stop], offset)
                    if writing is not None:
                        save.count(pieces, await writing)
                    if save.kept < start:
                        return
                    if differing:
                        raise _Differs(*blame(differing, self._counters))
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

    async def _gather(
        self, request: SavePrefix, pieces: Sequence[Piece], start: int
    ) -> tuple[list[tuple[Bytes, Digests]], list[CachedBlock]]:
        """Each piece's rows in staging with the digests taken as they left the pages, and the blocks that went bad."""
        snapshot, recorded = request.snapshot, request.snapshot.recorded
        tail = None if snapshot.tail is None else Mapped(snapshot.tail.geometry)
        jobs: list[tuple[Job, Staged, Mapped | None]] = []
        runs: dict[Route, list[_Run]] = {}
        for number, (route, rows, last) in enumerate(pieces):
            staged = Staged(self._io.staging, start, by_buffer=True)
            if snapshot.tail is not None and last and route.group in snapshot.tail.held_groups:
                jobs.append((Job(request.key, route, rows, np.arange(rows.stop - rows.start)), staged, tail))
            else:
                if recorded is not None:
                    rows = rows._replace(cell=recorded.cell(route, rows.cell))
                    _extend(runs.setdefault(route, []), _Run(route, rows, [number]))
                jobs.append((self._job(request, route, rows), staged, None))
            start += pieces[number].size_bytes + -pieces[number].size_bytes % ALIGN_BYTES
        pending: list[PendingDigests] = []
        checked = [run for each in runs.values() for run in each]

        def work(after: Sequence[Mark]) -> PendingDigests:
            pending.extend(self._copier.gather(job, staged, after, pool) for job, staged, pool in jobs)
            for run in checked:
                for rows in recorded.margins(run.route, *run.rows[:2]) if recorded else ():
                    run.pieces.append(len(pending))
                    pending.append(self._copier.digest(self._job(request, run.route, rows), after))
            return pending[-1]

        ended: asyncio.Future[Digests | None] = asyncio.get_running_loop().create_future()
        self._copies.submit(request.key, work, ended.set_result)
        if await wait_uncancellable(ended) is None:
            raise OSError("the pages could not be read")
        digests = [each.result() for each in pending]  # the last to be queued has completed
        differing = []
        for run in checked:
            assert recorded is not None
            differing += recorded.differing(run.route, run.rows, np.concatenate([digests[n] for n in run.pieces]))
        return [
            (self._io.bytes[staged.offset :][: job.size_bytes], fold(found, job.rows, piece.rows.cell))
            for piece, (job, staged, _), found in zip(pieces, jobs, digests, strict=False)
        ], differing

    def _job(self, request: SavePrefix, route: Route, rows: Rows) -> Job:
        table, block_rows = request.snapshot.tables[route.group.name], self._pool.block_rows[route.group.name]
        return Job(request.key, route, rows, blocks_of(table, range(rows.start, rows.stop), block_rows))


def _extend(runs: list[_Run], run: _Run) -> None:
    start, stop, cell = run.rows
    if runs and runs[-1].rows[1:] == (start, cell) and not start % cell:
        runs[-1].rows = runs[-1].rows._replace(stop=stop)
        runs[-1].pieces += run.pieces
    else:
        runs.append(run)


def _unless_abandoned(free: Callable[[], None], writing: asyncio.Future[int]) -> None:
    if not writing.cancelled():  # or else the thread may still be reading there
        free()
