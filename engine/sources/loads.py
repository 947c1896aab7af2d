"""Answers fetches from a source, as a sender would. It attests the saved digests, so the receiver checks the store."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial

from kvferry.engine.copy.device import Device
from kvferry.engine.copy.memory import Mapped
from kvferry.engine.extent import Snapshot
from kvferry.engine.layout.plan import parse_route
from kvferry.engine.protocol.context import Context, chunk_stop
from kvferry.engine.protocol.messages import Ack, Done, EndRead, Fetch, Message, Outcome, Refuse, Result
from kvferry.engine.sources.interface import InPlace, Store, StoredPrefix, Unreadable
from kvferry.engine.sources.io_pool import IoPool
from kvferry.engine.sources.turns import Turns
from kvferry.engine.verdict import Reason
from kvferry.kernels.table import ALIGN_BYTES, Rows

log = logging.getLogger("kvferry")

_SLOTS = 8  # all of which one load may use, so that a thread finds its next read without waiting for the loop
_MAX_ANSWERS = 64  # further loads wait their turn, so that the first ones of a flood end before their deadlines


@dataclass
class _Load:
    """One receive, from its start to its end."""

    snapshot: Snapshot
    task: asyncio.Task[None] | None = None
    prefix: StoredPrefix | None = None


@dataclass
class _Answer:
    """One fetch, as far as it has been answered."""

    fetch: Fetch
    size_bytes: int = 0
    unreadable: bool = False
    chunks: Iterator[tuple[int, Rows]] = field(init=False)


class Loads:
    """`reply` passes a message to the receiver."""

    def __init__(
        self,
        context: Context,
        device: Device,
        store: Store,
        reply: Callable[[Message], None],
        on_quiet: Callable[[], None],
    ) -> None:
        self._config = config = context.config
        self._counters = context.counters
        self._source, self._address, self._reply = store.source(), store.address, reply
        slot_bytes = config.slot_bytes + -config.slot_bytes % ALIGN_BYTES
        self._io = IoPool("load", store.load_threads, device, _SLOTS * slot_bytes, on_quiet)
        self._turns = Turns(_MAX_ANSWERS)
        self.staging = self._io.staging
        self._route = lru_cache(1024)(partial(parse_route, spec=config.spec, shard=config.shard))
        self._loads: dict[str, _Load] = {}
        self._numbers = itertools.count()
        self._staged: dict[int, tuple[str, int]] = {}  # the load and the offset of each chunk in staging
        self.in_place: dict[int, Mapped] = {}  # where those chunks are that left their staging empty
        self._offsets: asyncio.LifoQueue[int] = asyncio.LifoQueue()  # the last one freed is still in the CPU's cache
        for slot in reversed(range(_SLOTS)):
            self._offsets.put_nowait(slot * slot_bytes)

    @property
    def quiet(self) -> bool:
        return self._io.quiet

    def expect(self, transfer_id: str, snapshot: Snapshot) -> None:
        """A fetch names its prompt only by a hash, and a source needs the tokens."""
        self._loads[transfer_id] = _Load(snapshot)

    def handle(self, message: Message) -> None:
        if isinstance(message, Ack):
            self._free(message.chunk)
        elif isinstance(message, Fetch) and (load := self._loads.get(message.id)):
            load.task = self._io.spawn(self._serve(load, _Answer(message)))
        elif isinstance(message, EndRead) and (load := self._loads.get(message.id)):
            self.forget(message.id, message.outcome)
            self.expect(message.id, load.snapshot)  # its fetch may come back

    def forget(self, transfer_id: str, outcome: Outcome) -> None:
        """For a receive that has ended."""
        if (load := self._loads.pop(transfer_id, None)) is None or load.task is None:
            return
        load.task.cancel()
        if outcome.reason is Reason.CONTENT and load.prefix is not None:  # no repair was left to find the damage
            mine = (item for item in outcome.evidence if item.rank == self._config.rank)
            self._io.spawn(self._drop_damaged(load.prefix, [range(*item.tokens) for item in mine if item.tokens]))
        for number in [number for number, (owner, _) in self._staged.items() if owner == transfer_id]:
            self._free(number)

    async def close(self) -> None:
        await self._io.close()

    def _free(self, number: int) -> None:
        self.in_place.pop(number, None)
        if number in self._staged:
            self._offsets.put_nowait(self._staged.pop(number)[1])

    async def _serve(self, load: _Load, answer: _Answer) -> None:
        fetch = answer.fetch
        try:
            async with self._turns:
                tokens = await self._answer(load, answer) if fetch.spans else fetch.tokens
        except Exception as error:
            if not isinstance(error, OSError):
                log.exception("loading %r failed", fetch.id)
            self._reply(
                Refuse(id=fetch.id, reason=Reason.IO_ERROR, detail=f"loading from {self._address} failed: {error}")
            )
        else:
            self._reply(
                Done(id=fetch.id, attempt=fetch.attempt, size_bytes=answer.size_bytes, tokens=tokens, meta=None)
            )

    async def _answer(self, load: _Load, answer: _Answer) -> int:
        """Send what was asked for, or else return the fewer tokens that the receiver should ask for."""
        fetch, prefix = answer.fetch, load.prefix
        usable = partial(load.snapshot.has_blocks_for, block_rows=self._config.block_rows)
        find = partial(self._source.find, load.snapshot.prompt, usable=usable)
        if prefix is not None and prefix.tokens == fetch.tokens:  # a repair: the store may be to blame
            if (intact := await self._drop_damaged(prefix, self._tokens_asked(fetch))) < fetch.tokens:
                return (await self._io.run(find, intact)).tokens
        elif (prefix := await self._io.run(find, fetch.tokens)).tokens < fetch.tokens:
            return prefix.tokens
        load.prefix, answer.chunks = prefix, self._chunks(prefix, fetch)
        readers = [self._read_chunks(prefix, answer) for _ in range(_SLOTS)]
        for result in await asyncio.gather(self._io.run(prefix.mark_used), *readers, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
        if answer.unreadable:
            return (await self._io.run(find, await self._drop_damaged(prefix, []))).tokens
        return fetch.tokens

    async def _read_chunks(self, prefix: StoredPrefix, answer: _Answer) -> None:
        fetch = answer.fetch
        while not answer.unreadable and (chunk := next(answer.chunks, None)):
            span, rows = chunk
            route = self._route(fetch.spans[span].lanes)
            size, offset = (rows.stop - rows.start) * route.row_bytes, await self._offsets.get()
            target, free = self._io.bytes[offset : offset + size], partial(self._offsets.put_nowait, offset)
            reading = self._io.run(prefix.read, route, rows, target, abandoned=free)
            try:
                found = await reading
            except BaseException as error:
                if not reading.cancelled():  # or else the thread may still be writing there
                    free()
                if not isinstance(error, Unreadable):
                    raise
                answer.unreadable = True
            else:
                self._staged[number := next(self._numbers)] = fetch.id, offset
                if isinstance(found, InPlace):
                    self.in_place[number], blocks, digests = found.memory, found.blocks.tobytes(), found.digests
                else:
                    blocks, digests = b"", found
                answer.size_bytes += size
                self._reply(
                    Result(
                        id=fetch.id,
                        attempt=fetch.attempt,
                        span=span,
                        start=rows.start,
                        stop=rows.stop,
                        size_bytes=size,
                        digests=digests.tobytes(),
                        chunk=number,
                        offset=offset,
                        blocks=blocks,
                    )
                )

    def _chunks(self, prefix: StoredPrefix, fetch: Fetch) -> Iterator[tuple[int, Rows]]:
        """Each ends where a stored digest does. State comes last, so that a load which stops early leaves it alone."""
        routes = [self._route(span.lanes) for span in fetch.spans]
        for index in sorted(range(len(routes)), key=lambda index: routes[index].group.rules.one_position):
            route, (_, start, end, cell) = routes[index], fetch.spans[index]
            run = prefix.digest_rows(route)
            while start < end:
                stop = chunk_stop(route, start, end, run, max(fetch.chunk_bytes, run * route.row_bytes))
                yield index, Rows(start, stop, cell)
                start = stop

    def _tokens_asked(self, fetch: Fetch) -> Iterator[range]:
        for span in fetch.spans:
            yield self._route(span.lanes).group.rules.tokens_of(range(span.start, span.stop), fetch.tokens)

    async def _drop_damaged(self, prefix: StoredPrefix, suspects: Iterable[range]) -> int:
        damage = await self._io.run(prefix.drop_damaged, list(suspects))
        self._counters["files_damaged"] += damage.dropped
        return damage.intact_tokens
