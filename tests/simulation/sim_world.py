"""One seed's run: two groups, a few requests and many faults; then calm, in which everything must end."""

import heapq
import itertools
import random
import re
from collections import Counter, defaultdict

from sim_hosts import Decode, Prefill, Request
from sim_model import MAX_TOKENS, SPECS, Pool, Text, shards
from sim_network import Network
from sim_process import Process
from sim_referee import Referee, Violation

from kvferry.engine.protocol.context import Config
from kvferry.engine.protocol.messages import Area

TIMEOUT_S = 1.0
LAYOUTS = [(1, 1)] * 7 + [(2, 1)] * 6 + [(1, 2)] * 4 + [(3, 1), (4, 1), (2, 2)]  # tensor ranks, pipeline stages
_MISHAPS = *["cancel"] * 3, *["cut", "freeze"] * 2, "crash", "restart", "restart", "close", "settle"
_FOREVER_S = 120


class Side:
    """The prefill group or the decode group, through all its lives."""

    def __init__(self, world, name, layout):
        self._world, self.name, self.address = world, name, f"{name}0"
        self.shards = shards(*layout)
        self._block_tokens = world.pick((4, 8))
        self._moves = world.random() < 0.5  # whether a rank's address changes when it restarts
        self.processes = [None] * len(self.shards)

    def boot(self, rank):
        world, incarnation = self._world, next(self._world.serials) + 1
        if self.processes[rank] is not None:
            self.processes[rank].kill()
        pool = Pool(world.spec, self.shards[rank], self._block_tokens, world.random)
        config = Config(
            spec=world.spec,
            shard=self.shards[rank],
            block_rows=pool.block_rows,
            address=f"{self.name}{rank}" + (f".{incarnation}" if rank and self._moves else ""),
            incarnation=incarnation,
            rank=rank,
            size=len(self.shards),
            leader=self.address,
            timeout_s=TIMEOUT_S,
            lease_s=world.lease_s,
            max_repairs=world.max_repairs,
            source_timeout_s=TIMEOUT_S / 4,
            chunk_bytes=world.chunk_bytes,
            direct_chunk_bytes=2 * world.chunk_bytes,
            device_chunk_bytes=world.device_chunk_bytes,
            staging_areas=frozenset(world.staging_areas),
        )
        self.processes[rank] = Process(world, self, config, pool)

    def restart(self, spread_s):
        for rank, process in enumerate(self.processes):
            if process is not None:
                process.kill()
            self._world.at(spread_s * self._world.random(), self.boot, rank)

    def each(self, after_s, call, *arguments, **keywords):
        """Have every rank make a call at about this time."""
        for rank in range(len(self.processes)):
            if not self._world.fault(self._world.frame_faults, ("missed call",)):
                late_s = self._world.pause_s() if self._world.fault(self._world.frame_faults, ("late call",)) else 0
                self._world.at(
                    after_s + late_s + 0.004 * self._world.random(), self._call, rank, call, arguments, keywords
                )

    def _call(self, rank, call, arguments, keywords):
        def host():
            if not process.closing:
                call(process, *arguments, **keywords)

        if (process := self.processes[rank]) is None:
            self._world.at(0.005, self._call, rank, call, arguments, keywords)
        else:
            process.step(host, ())

    @property
    def whole(self):
        return all(each.alive and each.node.group.broken is None for each in self.processes)


class World:
    shares = False  # whether every process has a cache that peers may read

    def __init__(self, seed, *, trace=False):
        self.random, self.trace = random.Random(seed).random, trace
        self.now_s, self.serials, self.counts = 0.0, itertools.count(), Counter()
        self._events, self._steps = [], 0
        self.spec = self.pick(SPECS)
        self.lease_s, self.max_repairs = self.pick((0.4, 1.0, 1.0)), self.pick((0, 1, 2, 2))
        self.chunk_bytes = self.pick((256, 256, 512, 1024, 4096, 4096))
        self.device_chunk_bytes, self.staging_areas = 3 * self.chunk_bytes, (Area.HOST_STAGING, Area.DEVICE_STAGING)
        # Each seed has its own mix, so that rare faults are not always hidden behind common ones.
        self._calm = self.random() < 0.08
        sparing = self.pick((0, 0, 0.5, 0.75))
        self._spared = defaultdict(lambda: self.random() < sparing)
        self.chunk_faults = 0 if self._calm else self.pick((0, 0.03, 0.1, 0.25)) / (1.2 - sparing)
        self.twin_faults = 0 if self._calm else self.pick((0, 0, 0.3))
        self.copy_faults = 0 if self._calm else self.pick((0, 0, 0.02, 0.1))
        self.frame_faults = 0 if self._calm else self.pick((1e-9, 1e-9, 0.01, 0.04))
        self._mishaps = {int(100 * self.random()) for _ in range(0 if self._calm else self.pick((0, 1, 1, 2, 4)))}
        self.network, self.referee = Network(self), Referee(self)
        self.prefill, self.decode = self._sides = [Side(self, name, self.pick(LAYOUTS)) for name in "PD"]

    def pick(self, choices):
        return choices[int(self.random() * len(choices))]

    def pause_s(self):
        """Brief, or close to a lease or a deadline, or beyond every grace."""
        return self.pick((0.01, 0.01, 0.05, self.lease_s, TIMEOUT_S, 1.25 * TIMEOUT_S, 4)) * (
            0.98 + 0.04 * self.random()
        )

    def fault(self, chance, kinds):
        """One of these kinds, counted, with this chance, unless this world is spared that kind."""
        if not chance or self.random() >= chance:
            return None
        kind = self.pick(kinds)
        if chance < 1 and self._spared[kind]:
            return None
        self.counts[f"fault: {kind}"] += 1
        if self.trace:
            self.say("fault:", kind)
        return kind

    def say(self, *words):
        print(f"{self.now_s:9.4f}", *(re.sub(" at 0x[0-9a-f]+", "", str(word))[:400] for word in words))

    def at(self, delay_s, event, *arguments):
        heapq.heappush(self._events, (self.now_s + delay_s, next(self.serials), event, arguments))

    def run(self):
        if self.trace:
            self.say(self.spec, *(f"{side.name}: {side.shards}" for side in self._sides))
        for side in self._sides:
            side.restart(self.pick((0.001, 0.001, 0.02)))
        for number in range(self.pick((1, 2, 2, 3))):
            self._request(f"r{number}", self.pick((0, 0.01, 0.03)) * number, clean=self._calm)
        self.drain(until_s=3 * TIMEOUT_S)
        self.chunk_faults = self.twin_faults = self.copy_faults = self.frame_faults = 0
        self._mishaps = ()
        self.drain()
        self._judge(self.referee.all_ended)
        for end in self.network.lossy:  # a real link that loses a frame is cut
            self.network.cut(end)
        self.drain()
        self._judge(self.referee.caches_agree)
        self._judge(self.referee.nothing_leaked)
        if self.random() < 0.5:
            self._one_more()
        self.counts["steps"] = self._steps
        return self.counts

    def _one_more(self):
        """Whatever happened, the next request works, once a broken group has been started anew."""
        for side in self._sides:
            if not side.whole:
                side.restart(0.001)
        self.drain()
        text = self._text()
        self._submit(Request("last", text, text, must_verify=True), 0)
        self.drain()
        self._judge(self.referee.all_ended)
        self._judge(self.referee.nothing_leaked)

    def drain(self, until_s=_FOREVER_S):
        events = self._events
        while events and events[0][0] < until_s:
            self.now_s, _, event, arguments = heapq.heappop(events)
            event(*arguments)
            self._steps += 1
            if self._steps in self._mishaps:
                self._mishap()
        if events and until_s == _FOREVER_S:
            raise Violation(f"no end: the engines are still busy after {_FOREVER_S} s")

    def _judge(self, check):
        for side in self._sides:
            for process in side.processes:
                if process.alive:
                    check(process)

    def _text(self):
        """Prompts share prefixes, and often end on a block's edge, where recurrent state can be cached."""
        length = 1 + int(self.random() * MAX_TOKENS) if self.random() < 0.6 else self.pick((16, 24, 32, 48))
        shared, branch = self.pick((12, 32, MAX_TOKENS, MAX_TOKENS)), self.pick((100, 200))
        return Text([n if n < shared else n + branch for n in range(length)])

    def _request(self, name, after_s, *, clean):
        offered = wanted = self._text()
        match None if clean else self.fault(0.08, ("other salt", "shorter prompt", "shorter prompt")):
            case "other salt":
                wanted = Text(offered.tokens, b"x")
            case "shorter prompt":
                wanted = Text(offered.tokens[: 1 + int(self.random() * len(offered.tokens))])
        length, chance = len(wanted.tokens), self.random
        request = Request(name, offered, wanted, streamed=chance() < 0.25, retried=chance() < 0.08, must_verify=clean)
        if chance() < 0.2:
            request.queued_s = self.pick((0.005, 0.02, 1.5 * self.lease_s))
        if chance() < 0.3:
            request.computed = min(length, self.pick((8, 16, 24, 1 + int(chance() * length), length)))
        if chance() < 0.2:
            request.stored = self.pick((length, int(chance() * length) // 8 * 8))
            request.queued_s = request.queued_s and 0.005  # nothing would keep the offer's lease alive meanwhile
        self._submit(request, after_s)
        if chance() < 0.05:
            self.counts["transfers"] += 1
            self.prefill.each(after_s, Prefill, request, name + "save", saving=True)

    def _submit(self, request, after_s):
        self.counts["transfers"] += 1 + request.retried + (request.stored is not None)
        self.prefill.each(after_s + 0.005 * self.random(), Prefill, request, request.id)
        self.decode.each(after_s + 0.005 * self.random(), Decode, request)
        if request.retried:
            self.prefill.each(after_s + (request.queued_s or 0) + 0.01, Prefill, request, request.id + "again")

    def _mishap(self):
        side, kind = self.pick(self._sides), self.pick(_MISHAPS)
        process = self.pick(side.processes)
        if process is None or not process.alive:
            return
        links = [end for end in self.network.links if end.open]
        if (kind == "cancel" and not process.calls) or (kind == "cut" and not links):
            return
        match self.fault(1, (kind,)) if kind != "settle" else kind:
            case "cancel":
                process.step(process.node.cancel, (self.pick(list(process.calls)),))
            case "cut":
                self.network.cut(self.pick(links))
            case "freeze":
                process.freeze(self.pause_s())
            case "close":
                process.step(process.close, ())
            case "crash":
                process.kill()
            case "restart" if self.random() < 0.3:
                side.boot(process.config.rank)
            case "restart":
                side.restart(self.pick((0.001, 0.02)))
            case "settle":
                side.each(0, _settle)
                side.each(self.pick((0.005, 0.05, TIMEOUT_S)), _settle)


def _settle(process):
    finished = sorted(process.finished, key=lambda finish: finish.number)
    tags = [int.from_bytes(finish.key.id.encode(), "little") for finish in finished]
    process.rounds[number := next(process.round_numbers)] = tags
    process.node.settle(number, tags)
