"""Tells peers what this rank's cache holds, and serves their reads. No rank votes on that, and no transfer ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from kvferry.engine.extent import HOLE
from kvferry.engine.index import KEY_BYTES, TAG_BYTES, BlockIndex, CachedBlock
from kvferry.engine.layout.plan import Route
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.context import Context
from kvferry.engine.protocol.messages import Find, Found, Read, Refuse
from kvferry.engine.protocol.send.chunks import ChunkScheduler
from kvferry.engine.protocol.send.offer import Client, Refusal
from kvferry.engine.protocol.send.read import SharedRead
from kvferry.engine.verdict import Reason


class _Asked:
    """The blocks that a peer's tags or keys name."""

    def __init__(self, index: BlockIndex, have: int, keys: bytes, width: int) -> None:
        self._index, self._keys, self._width = index, keys, width
        self.first = have - have % index.grain + index.grain
        self.last = self.first + (min(len(keys) // width, limits.MAX_KEYS) - 1) * index.grain

    def block(self, group: str, end: int) -> CachedBlock | None:
        if not self.first <= end <= self.last or end % self._index.grain:
            return None
        at = (end - self.first) // self._index.grain * self._width
        block = self._index.find(group, self._keys[at : at + self._width])
        return block if block is not None and block.tokens == end and not block.damaged else None


class SharedServer:
    def __init__(self, context: Context, chunks: ChunkScheduler, index: BlockIndex | None) -> None:
        self._context, self._chunks, self._index = context, chunks, index
        self.grain = 0 if index is None else index.grain
        self.reads: dict[tuple[Client, str], SharedRead] = {}
        self._waiting: dict[SharedRead, None] = {}  # for digests

    def find(self, client: Client, find: Find) -> None:
        ends = bytearray()
        if self._index is not None and find.fingerprint == self._context.spec.fingerprint:
            asked = _Asked(self._index, find.have, find.tags, TAG_BYTES)
            for end in self._ends(self._index, asked, find.have):
                ends += bytes((end - asked.first) // self.grain - len(ends)) + b"\1"
        self._context.send(client.link, Found(find.id, find.attempt, bytes(ends)))

    def _ends(self, index: BlockIndex, asked: _Asked, have: int) -> Iterator[int]:
        """Where a request that has `have` tokens could resume with this rank's blocks."""
        limit, lacking, groups = asked.last, {}, index.pool.held_groups
        for group in (group for group in groups if group.rules.grows):
            size = index.block_tokens[group.name]
            ends = range(have - have % size + size, limit + 1, size)
            limit = next((end - 1 for end in ends if asked.block(group.name, end) is None), limit)
        for group in (group for group in groups if group.rules.slides):
            size = index.block_tokens[group.name]
            ends = range(have - have % size + size, limit + 1, size)
            lacking[group] = [0, *accumulate(asked.block(group.name, end) is None for end in ends)]
        states = [group.name for group in groups if group.rules.one_position]
        for end in range(have - have % index.step + index.step, limit + 1, index.step):
            windows = ((holes, index.block_tokens[g.name], g.rows(end, have).start) for g, holes in lacking.items())
            if all(asked.block(name, end) for name in states) and all(
                holes[start // size - have // size] == holes[end // size - have // size]
                for holes, size, start in windows
            ):
                yield end

    def read(self, client: Client, read: Read, routes: Sequence[Route]) -> None:
        """Raises Refusal."""
        context, index, known = self._context, self._index, self.reads.get((client, read.id))
        if known is not None and (last := known.fetches[client]) is not None and read.attempt <= last.attempt:
            return
        self.end(client, read.id)
        if index is None or read.fingerprint != context.spec.fingerprint:
            raise Refusal(Reason.MISS, "it shares no KV of these weights")
        if len(self.reads) >= limits.MAX_PENDING:
            raise Refusal(Reason.OVERLOADED, f"the limit of {limits.MAX_PENDING} reads of shared blocks is reached")
        blocks = self._blocks(index, read, routes)
        tables = {}
        for name in {route.group.name for route in routes}:
            ids = {place: block.id for (group, place), block in blocks.items() if group == name}
            tables[name] = np.full(max(ids) + 1, HOLE)
            tables[name][list(ids)] = list(ids.values())
        refuse = partial(self._refuse, client, read.id)
        shared = self.reads[client, read.id] = SharedRead(index, client, read, tables, blocks, refuse)
        too_slow = partial(refuse, Reason.TIMEOUT, f"the read was not over after {context.config.timeout_s:g} s")
        context.timers.set(shared, context.now_s + context.config.timeout_s, too_slow)
        if shared.unrecorded:
            self._waiting[shared] = None
        self._chunks.serve(client, shared, read, list(routes))

    def _blocks(self, index: BlockIndex, read: Read, routes: Sequence[Route]) -> dict[tuple[str, int], CachedBlock]:
        asked, blocks = _Asked(index, read.have, read.key, KEY_BYTES), {}
        for span, route in zip(read.spans, routes, strict=True):
            name, within = route.group.name, span.start < span.stop <= route.group.rows(read.tokens).stop
            if not within or not 0 < span.cell <= 1 << 32 or route.row_bytes > self._context.config.slot_bytes:
                raise Refusal(Reason.COVERAGE, f"rows {span.start} to {span.stop} of {name!r} are outside the prefix")
            rows = index.pool.block_rows[name]
            for place in range(span.start // rows, -(-span.stop // rows)):
                end = (place + 1) * index.block_tokens[name] if name in index.block_tokens else read.tokens
                if (block := asked.block(name, end)) is None:
                    raise Refusal(Reason.MISS, f"it no longer has the block that ends at token {end}")
                blocks[name, place] = block
        return blocks

    def recorded(self) -> None:
        """More blocks have their digests, or will never get them."""
        for read in list(self._waiting):
            while read.unrecorded and read.unrecorded[-1].digests is not None:
                read.unrecorded.pop()
            if not read.unrecorded:
                del self._waiting[read]
                self._chunks.advanced(read)
            elif read.unrecorded[-1].gone or read.unrecorded[-1].damaged:
                read.abort(Reason.MISS, "a block was evicted before it was read")

    def end(self, client: Client, transfer_id: str) -> None:
        if (read := self.reads.pop((client, transfer_id), None)) is not None:
            read.fetches.clear()
            self._waiting.pop(read, None)
            self._context.timers.cancel(read)
            self._chunks.close(read)

    def link_lost(self, client: Client) -> None:
        mine = [transfer_id for owner, transfer_id in self.reads if owner is client]
        for transfer_id in mine:  # first, so that ending one read starts no chunk of the next
            self.reads[client, transfer_id].fetches.clear()
        for transfer_id in mine:
            self.end(client, transfer_id)

    def new_epoch(self) -> None:
        for read in list(self.reads.values()):
            read.end_if_outdated()

    def _refuse(self, client: Client, transfer_id: str, reason: Reason, detail: str) -> None:
        self._context.send(client.link, Refuse(transfer_id, reason, detail[: limits.MAX_DETAIL_CHARS]))
        self.end(client, transfer_id)
