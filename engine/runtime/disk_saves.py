"""Saves to a store: the copy thread gathers a batch of files from the pages, and the disk thread writes it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from kvferry.engine.extent import blocks_of
from kvferry.engine.layout.plan import Lane, Route
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.actions import Job, Store
from kvferry.engine.protocol.messages import Key, Outcome
from kvferry.engine.runtime.copier import Staged
from kvferry.engine.runtime.disk_crew import Crew
from kvferry.engine.runtime.shell import Shell
from kvferry.engine.runtime.worker import Task
from kvferry.engine.store.disk import DiskStore
from kvferry.engine.store.format import Bytes, File, Layout
from kvferry.engine.store.writer import Writer
from kvferry.engine.verdict import Reason
from kvferry.kernels.table import ALIGN_BYTES, Digests, Rows
from kvferry.transport.threads import outlast

log = logging.getLogger("kvferry")

_BATCH_FILES = 256  # bounds how long a batch holds the copy thread and the store's lock
_NEVER_ON_THE_LOOP = 1 << 62


@dataclass
class _Save:
    request: Store
    size_bytes: int = 0


class Saves:
    """Saves take turns, a batch each."""

    def __init__(self, shell: Shell, store: DiskStore) -> None:
        self._shell, self._store = shell, store
        self._config = config = shell.node.context.config
        largest = store._scheme.largest_file_bytes
        self._crew = Crew("save", 1, max(config.chunk_bytes, largest) + _BATCH_FILES * ALIGN_BYTES)
        self._route = cache(self._by_head)
        self._turn = asyncio.Lock()
        self._tasks: dict[Key, asyncio.Task[Outcome]] = {}

    def start(self, request: Store) -> None:
        save = _Save(request)
        self._tasks[request.key] = task = self._crew.spawn(self._save(save))
        task.add_done_callback(partial(self._ended, save))

    def revoke(self, key: Key) -> None:
        """The save ends once its gather has. It does not wait for the disk, which reads only staging."""
        if key in self._tasks:
            self._tasks[key].cancel()

    async def close(self) -> None:
        await self._crew.close()

    def _ended(self, save: _Save, task: asyncio.Task[Outcome]) -> None:
        key = save.request.key
        del self._tasks[key]
        if task.cancelled():
            outcome = Outcome(0, Reason.CANCELLED, "the save was stopped")
        elif (error := task.exception()) is not None:
            log.error("saving %r failed", key.id, exc_info=error)
            outcome = self._failure(0, error)
        else:
            outcome = task.result()
        self._shell.call(self._shell.node.saved, key, outcome, save.size_bytes)

    async def _save(self, save: _Save) -> Outcome:
        _, _, snapshot, tokens = save.request
        run, store = self._crew.run, self._store
        try:
            writer = await run(lambda: Writer(store, self._layouts, self._shell.pool, snapshot, tokens))
            self._shell.node.context.counters["files_damaged"] += writer.damaged
            done = 0
            while done < len(writer.files):
                async with self._turn:
                    # There is one thread, so after this a revoked save's write is no longer reading staging.
                    files = await run(writer.make_room, self._batch(writer.files, done))
                    kept = await run(writer.write, files, await self._gather(save.request, files))
                save.size_bytes += sum(file.data_bytes for file in files[:kept])
                done += kept
            await run(writer.finish)
        except OSError as error:
            return self._failure(await run(store._match, snapshot.prompt, tokens), error)
        return Outcome(writer.tokens, None)

    def _failure(self, tokens: int, error: BaseException) -> Outcome:
        detail = f"saving to {self._store.path} failed: {error}"
        return Outcome(tokens, Reason.IO_ERROR, detail[: limits.MAX_DETAIL_CHARS])

    def _batch(self, files: list[File], start: int) -> list[File]:
        stop, free = start + 1, self._config.chunk_bytes - files[start].data_bytes
        while stop < min(len(files), start + _BATCH_FILES) and (free := free - files[stop].data_bytes) >= 0:
            stop += 1
        return files[start:stop]

    async def _gather(self, request: Store, files: Sequence[File]) -> list[tuple[Bytes, Digests]]:
        """Each file's rows in staging, and the digests that were taken as they left the pages."""
        mover, gathered = self._shell.mover, []
        after = tuple(mover.marks.get(request.key, ()))

        def work() -> Digests:
            offset = 0
            for file in files:
                route = self._route(file.layout)
                name, rows = route.group.name, Rows(file.rows.start, file.rows.stop, file.layout.digest_rows)
                blocks = blocks_of(request.snapshot.tables[name], file.rows, self._config.block_rows[name])
                tail = request.snapshot.tail if file.tokens == request.tokens else None
                if tail is not None and route.group in tail.held_groups:
                    blocks = np.arange(len(file.rows))
                else:
                    tail = None
                job = Job(request.key, route, rows, blocks, lambda *_: None)
                digests = mover.copier.gather(job, Staged(self._crew.staging, offset), after, tail)
                gathered.append((self._crew.bytes[offset : offset + file.data_bytes], digests))
                offset += file.data_bytes + -file.data_bytes % ALIGN_BYTES
            return np.zeros(0, np.uint64)

        ended: asyncio.Future[Digests | None] = self._shell.loop.create_future()
        mover.submit(Task(request.key, _NEVER_ON_THE_LOOP, work, ended.set_result))
        if await outlast(ended) is None:
            raise OSError("the pages could not be read")
        return gathered

    @cached_property
    def _layouts(self) -> list[Layout]:
        return self._store._scheme.layouts(self._config.spec, self._config.shard)

    def _by_head(self, layout: Layout) -> Route:
        """A lane for each head gives a digest for each, which any other sharding can add up."""
        spec = self._config.spec
        lanes = tuple(Lane(t.buffer, t.head + n, 1) for t in layout.tensors for n in range(t.heads))
        return Route(0, spec.group(spec.buffers[lanes[0].buffer].group), lanes, layout.row_offsets[-1])
