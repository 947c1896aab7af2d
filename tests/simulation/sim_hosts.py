"""What a prefill host and a decode host do with one request on one rank. Each method is one step of its process."""

from dataclasses import dataclass

import numpy as np
from sim_model import BLOCKS, Text, needed
from sim_process import STORE

from kvferry.engine import PrefixCache, PrefixDamaged, Verdict
from kvferry.engine.extent import HOLE, Prompt, Snapshot, owner_of
from kvferry.engine.protocol.messages import Key, Role


@dataclass
class Request:
    id: str
    offered: Text
    wanted: Text
    streamed: bool = False
    queued_s: float | None = None
    computed: int = 0  # tokens that the decode side computes before it receives
    stored: int | None = None  # tokens in the decode side's store, which it tries first
    retried: bool = False  # offered again under another id, for what the first receive leaves
    must_verify: bool = False
    source: str | None = None  # the prefill side's address by default


class Call:
    """One transfer on one process, as the referee sees it."""

    def __init__(self, process, request, role, transfer_id):
        self.process, self.request, self.key = process, request, Key(role, transfer_id)
        self.pool = process.pool
        self.snapshot = self.outcome = self.started = None
        self.copies, self.longest_copy_s, self.attempt = 0, 0.0, -1
        self.must_verify = request.must_verify
        process.calls[self.key] = self

    def start_clock(self):
        self.started = self.started or (self.process.world.now_s, self.process.frozen_s)


class Prefill(Call):
    """A host with its own block manager, which hands its blocks to another request as soon as it may."""

    def __init__(self, process, request, transfer_id, *, saving=False):
        super().__init__(process, request, Role.SEND, transfer_id)
        text, pool, self.blocks, self.saving = request.offered, self.pool, {}, saving
        length, tables = len(text.tokens), {}
        for group in pool.held_groups:
            rows, size = needed(group, length), pool.block_rows[group.name]
            holes = rows.start // size if request.wanted is text else 0
            free = _free_blocks(process)[group.name]
            self.blocks[group.name] = [free.pop() for _ in range(holes, -(-rows.stop // size))]
            tables[group.name] = np.array([HOLE] * holes + self.blocks[group.name], dtype=np.int64)
        self.snapshot = Snapshot(pool.spec, Prompt(text.tokens, text.salt), tables, 0, 0, {})
        self._compute(int(process.random() * length) if request.streamed and not saving else length)
        if saving:
            process.open_store()
            process.node.save(transfer_id, STORE, self.snapshot, length)
        else:
            process.node.send(transfer_id, self.snapshot, self.ready, self._meta())

    def _meta(self):
        return self.key.id.encode() if self.ready == len(self.snapshot.prompt) else None

    def _compute(self, ready):
        self.ready, text = ready, self.request.offered
        for group in self.pool.held_groups:
            if ready == len(text.tokens):
                rows = needed(group, ready)
                rows = rows if self.request.wanted is text else range(rows.stop)
            else:
                rows = range(0 if group.kind in ("window", "state") else ready // group.tokens)
            self.pool.compute(text, group, self.snapshot.tables[group.name], rows, ready)
        if ready < len(text.tokens):
            self.process.post(0.01 * self.process.random(), self.advance)

    def advance(self):
        if self.outcome is None:
            self._compute(min(len(self.snapshot.prompt), self.ready + 1 + int(60 * self.process.random())))
            self.process.node.advance(self.key.id, self.ready, self._meta())

    def end(self, outcome):
        self.outcome = outcome
        for name, blocks in self.blocks.items():
            if blocks:
                self.pool.scribble(name, blocks)
                _free_blocks(self.process)[name] += blocks


def _free_blocks(process):
    if process.free_blocks is None:
        order = [(37 * n + process.config.incarnation) % BLOCKS for n in range(BLOCKS)]
        process.free_blocks = {group.name: order.copy() for group in process.pool.held_groups}
    return process.free_blocks


class Decode(Call):
    """A host on a real PrefixCache. It loads from its store, then receives, then computes what is still missing."""

    def __init__(self, process, request, stages=None, extent=None):
        if stages is None:
            stages = ["load"] * (request.stored is not None) + [""] + ["again"] * request.retried
        super().__init__(process, request, Role.RECEIVE, request.id + stages[0])
        if process.cache is None:
            process.cache = PrefixCache(process.pool)
        self.cache, self.extent, self._later, source = (
            process.cache,
            extent,
            stages[1:],
            request.source or process.world.prefill.address,
        )
        self.loading = stages[0] == "load"
        if self.loading:
            process.open_store().entries[self.key.id] = request.wanted, request.stored
            source, self.must_verify = STORE, request.must_verify and request.stored == len(request.wanted.tokens)
        process.world.referee.receives.setdefault(self.key.id, []).append(self)
        if request.queued_s is not None and extent is None:
            process.post(request.queued_s + 0.005 * process.random(), self.start)
        else:
            self._hold()
        process.node.receive(self.key.id, source, self.snapshot)

    def start(self):
        if self.outcome is None:
            self._hold()
            self.process.node.start(self.key.id, self.snapshot)

    def _hold(self):
        if self.extent is None:
            self._reserve()
        owner = owner_of(self.extent)
        self.snapshot = owner.reuse_rows(owner.snapshot(self.pool))
        owner.began(writing=True)
        self.start_clock()

    def _reserve(self):
        text, pool = self.request.wanted, self.pool
        self.extent = extent = self.cache.reserve(text.tokens, salt=text.salt)
        hit = extent.valid_tokens
        for group in pool.held_groups:
            cached = min(1, hit) if group.kind == "state" else hit // group.tokens // pool.block_rows[group.name]
            cached = hit // pool.block_rows[group.name] if group.kind == "window" else cached
            if fresh := extent.blocks[group.name][cached:]:
                pool.scribble(group.name, fresh)
        if hit:
            self.process.world.counts["cache hits"] += 1
            self.process.world.referee.resumes(self, hit, "the prefix cache gave")
        self._compute(self.request.computed)

    def _compute(self, end):
        extent, start = self.extent, self.extent.valid_tokens
        if end > start:
            for group in self.pool.held_groups:
                rows = range(0 if group.kind == "state" else start // group.row_tokens, needed(group, end).stop)
                self.pool.compute(self.request.wanted, group, extent.blocks[group.name], rows, end)
            self.cache.commit_computed(extent, start=start, end=end)

    def end(self, outcome):
        self.outcome, extent, process = outcome, self.extent, self.process
        if extent is None:
            return
        verdict = Verdict(outcome.reason is None, outcome.tokens, outcome.reason, evidence=outcome.evidence)
        owner_of(extent).received(self.pool, self.snapshot, verdict)
        try:
            self.cache.commit(extent, verdict)
        except PrefixDamaged:
            return
        process.world.referee.resumes(self, extent.valid_tokens, "commit left")
        if self._later:
            process.post(0.002 * process.random(), Decode, process, self.request, self._later, extent)
            return
        if process.random() < 0.5:
            self._compute(len(extent.tokens))
        extent.release()


class Fetcher(Decode):
    """The same host, which fetches by content."""

    loading = True

    def __init__(self, process, request, sources):
        Call.__init__(self, process, request, Role.RECEIVE, request.id)
        self.cache, self.extent, self._later = process.cache, None, ()
        process.open_store().entries[request.id] = request.wanted, request.stored
        process.world.referee.receives.setdefault(request.id, []).append(self)
        self._hold()
        process.node.fetch(request.id, sources, self.snapshot)

    def end(self, outcome):
        self.process.world.fetched(self, outcome)
        super().end(outcome)
