"""One seed's run of fetches by content, from peers that evict, go bad, freeze and die, a store and a directory."""

from contextlib import suppress

from sim_hosts import Fetcher, Request
from sim_model import Text, needed
from sim_process import STORE
from sim_referee import Violation
from sim_world import LAYOUTS, TIMEOUT_S, Side, World

from kvferry.engine import PoolExhausted
from kvferry.engine.protocol.actions import Hints
from kvferry.engine.reuse.cache import drop_prefixes, index_of

_WARM_S = 0.03  # by which every rank has started


class Fleet(World):
    shares = True

    def __init__(self, seed, *, trace=False):
        super().__init__(seed, trace=trace)
        self._peers = [self.prefill, *(Side(self, name, self.pick(LAYOUTS)) for name in "QR"[: self.pick((0, 1, 2))])]
        self._sides = [*self._peers, self.decode]
        self._peer_faults = 0 if self._calm else self.pick((0, 0.03, 0.1))
        self._mishaps = {step + 100 * self.pick((0, 1, 2)) for step in self._mishaps}
        self._expected, self._flipped, self._dropped = {}, {}, {}

    def begin(self):
        for side in self._sides:
            side.restart(0.001)
        for number in range(self.pick((1, 2, 3))):
            self._fetch(f"f{number}", _WARM_S + self.pick((0, 0.01, 0.1)) * number)
        if self.fault(self._peer_faults * 3, ("dead source",)):
            self.at(_WARM_S * (0.5 + 1.5 * self.random()), lambda: self.pick(self.pick(self._peers).processes).kill())
        if self.fault(self._peer_faults * 3, ("slow source",)):
            self.at(
                _WARM_S * (0.5 + 1.5 * self.random()), lambda: self.pick(self.pick(self._peers).processes).freeze(3)
            )

    def run(self):
        self.begin()
        self.drain(until_s=3 * TIMEOUT_S)
        self.chunk_faults = self.twin_faults = self.copy_faults = self.frame_faults = self._peer_faults = 0
        self._mishaps = ()
        self.drain()
        self._judge(self.referee.all_ended)
        for end in self.network.lossy:
            self.network.cut(end)
        self.drain()
        self._judge(self.referee.caches_agree)
        for side in filter(lambda side: side.whole, self._peers):
            side.each(0, self._scrub)
        self.drain()
        self._judge(self.referee.all_ended)
        self._judge(self.referee.nothing_leaked)
        for process in (process for side in self._peers for process in side.processes):
            self.counts.update({name: n for name, n in process.node.context.counters.items() if "blocks" in name})
        self.counts["steps"] = self._steps
        return self.counts

    def _fetch(self, name, after_s):
        text = self._text()
        length = len(text.tokens)
        request = Request(name, text, text, stored=self.pick((0, 0, length, int(self.random() * length) // 8 * 8)))
        if self.random() < 0.3:
            request.computed = min(length, self.pick((8, 16, 1 + int(self.random() * length))))
        sources = [STORE, *(side.address for side in self._peers)]
        for side in self._peers:
            held = self.pick((length, length - length % 8 or length, 1 + int(self.random() * length)))
            self.at(after_s - 0.002, self._on_all, side, _compute, Text(text.tokens[:held]))
        sources.sort(key=lambda _: self.random())
        if self.random() < 0.3:
            listed = [sources.pop() for _ in range(self.pick((1, len(sources))))]
            sources += [Hints("directory", tuple(each for each in listed if each != STORE)), STORE]
        if not self._calm and self.random() < 0.2:
            sources.insert(0, "nobody")
        self.counts["transfers"] += 1
        self.at(after_s - 0.001, self._expect, request)
        self.decode.each(after_s, Fetcher, request, sources)

    def _on_all(self, side, call, *arguments):
        """Ranks make the same calls in the same order, so their trees stay alike."""
        for process in side.processes:
            process.step(call, (process, *arguments))

    def _expect(self, request):
        held = [side.processes[0].cache.match(request.wanted.tokens, salt=b"") for side in self._peers]
        self._expected[request.id] = max(request.stored, *held)

    def fetched(self, call, outcome):
        self.counts["fetches that gained"] += outcome.tokens > call.snapshot.valid
        # Where state can be cached in mid-flight, ranks may find different positions, and then agree on none of them.
        alike = call.pool.spec.resume.grows or len(self._expected) == 1 == self.counts["transfers"]
        if self._calm and alike and outcome.tokens < self._expected[call.key.id]:
            raise Violation(f"longest prefix: {call.key.id} ends with {outcome}, not {self._expected[call.key.id]}")

    def reading_shared(self, process):
        """A peer is about to read shared blocks."""
        match self.fault(self._peer_faults, ("evicted during a read", "flipped in a cache")):
            case "evicted during a read":
                self.at(0.003 * self.random(), self._on_all, process.side, _evict)
            case "flipped in a cache":
                flipped = self._flipped.setdefault(process, [])
                if blocks := [
                    each for each in index_of(process.cache).blocks() if each.digests and each not in flipped
                ]:
                    flipped.append(self.pick(blocks))
                    process.pool.flip(flipped[-1])

    def _scrub(self, process):
        blocks = (block for block in index_of(process.cache).blocks() if block.digests is not None)
        bad = [block.number for block in blocks if block.digests != process.pool.block_digests(block)]
        process.rounds["scrub"] = bad
        process.node.settle(0, bad, scrub=True)

    def scrubbed(self, process, settled):
        del process.rounds["scrub"]
        self.counts["blocks dropped by a scrub"] += drop_prefixes(process.cache, set(settled.tags)).dropped_blocks
        if any(not block.gone for block in self._flipped.get(process, ())):
            raise Violation(f"scrub: {process.name} keeps a flipped block")
        if self._dropped.setdefault(process.side, settled.tags) != settled.tags:
            raise Violation(f"agreement: {process.name} drops other prefixes than another rank")


def _compute(process, text):
    """Only what is not cached, so that a block which has gone bad stays so."""
    length, pool = len(text.tokens), process.pool
    with process.cache.reserve(text.tokens, salt=text.salt, reuse_rows=False) as extent:
        start = extent.valid_tokens
        for group in pool.held_groups:
            rows = range(0 if group.kind == "state" else start // group.row_tokens, needed(group, length).stop)
            pool.compute(text, group, extent.blocks[group.name], rows, length)
        process.cache.commit_computed(extent, start=start, end=length)


def _evict(process):
    """Other requests take every block of some group, and write to them."""
    extents = []
    for length in 64, 8:
        with suppress(PoolExhausted):
            while True:
                extents.append(process.cache.reserve([999] * length, salt=b"other"))
    for extent in extents:
        for group in process.pool.held_groups:
            process.pool.scribble(group.name, list(extent.blocks[group.name]))
        extent.release()
