"""One simulated process: a real Node, and a stand-in that keeps the contract of its `Driver`."""

import itertools

import numpy as np
from sim_model import Pool, digest, needed
from sim_network import End
from sim_store import Store

from kvferry.engine import PrefixCache
from kvferry.engine.extent import owner_of
from kvferry.engine.protocol import actions as a
from kvferry.engine.protocol.messages import Area, Fetch, Outcome
from kvferry.engine.protocol.node import Node
from kvferry.engine.protocol.send.read import SHARING
from kvferry.engine.reuse.cache import index_of
from kvferry.engine.verdict import Reason
from kvferry.transport.arena import Arena

STORE = "store"
_TICK_S = 0.001


class Process:
    """Everything that happens to it goes through `step`, so that it can be frozen or killed between any two."""

    def __init__(self, world, side, config, pool: Pool):
        self.world, self.side, self.config, self.pool = world, side, config, pool
        self.random = random = world.random
        self.name = f"{side.name}{config.rank}.{config.incarnation}"
        self.alive = True
        self.frozen_s = 0.0
        self.calls = {}  # by key, until they finish
        self.finished = []
        self.rounds, self.round_numbers = {}, itertools.count()
        self.staging = {}
        self.store = self.cache = self.free_blocks = None
        self.closing = False
        self._held_back = None  # steps, while it is frozen
        self.skew_s = 7200 * random()
        self.ends = {}
        self._numbers = itertools.count(1)
        self._areas = {}
        self.jobs = {}  # not reported yet; True while one can still be revoked
        self.checks = []  # of cached blocks, not reported yet
        self._wake_s = None
        if world.shares:
            self.cache = PrefixCache(pool)
            index_of(self.cache).watcher = self
        self.node = Node(config, index_of(self.cache) if world.shares else None)
        if random() < 0.5:  # so small that requests compete for it
            for area in world.staging_areas:
                self.node.server.chunks.staging[area] = Arena(256 * (1 + int(8 * random())), first_byte=0)
            self.node.server.chunks.reserve_bytes = 0
        world.network.listen(config.address, self)
        self.post(0, self.node.fire_timers)

    def post(self, delay_s, event, *arguments):
        self.world.at(delay_s, self.step, event, arguments)

    def step(self, event, arguments):
        if self._held_back is not None:
            self._held_back.append((event, arguments))
        elif self.alive:
            if self.world.trace:
                self.world.say(self.name, event.__name__, *arguments)
            self.node.set_time(self.world.now_s + self.skew_s)
            event(*arguments)
            self._idle()

    def freeze(self, duration_s):
        """For ever, if the duration is None."""
        if duration_s is None:
            self._held_back = []
        elif self._held_back is None:
            self._held_back = []
            self.frozen_s += duration_s
            self.world.at(duration_s, self._thaw)

    def _thaw(self):
        steps, self._held_back = self._held_back, None
        for event, arguments in sorted(steps, key=lambda step: step[0] == self._wake):  # the inbox before the timers
            self.step(event, arguments)

    def kill(self):
        if self.alive:
            self.alive = False
            for end in self.world.network.links:
                for each in end, end.far:
                    if each.process is self and each.open:
                        self.world.network.close(each)

    def close(self):
        """As `Engine.close` does: cancel, wait a moment for rank 0, leave, and go once the copies have stopped."""
        self.closing = True
        for key in list(self.calls):
            self.node.cancel(key, "closed its engine")
        self.post(self.world.pick((0.001, 0.5)), self.node.leave, "it closed its engine")
        self.post(0.6, self.kill)

    def open_store(self):
        if self.store is None:
            self.store = Store(self, self.node.add_store(STORE, self.config.spec))
        return self.store

    def added(self, blocks):
        """As the engine's recorder does, it digests computed blocks a little later."""
        self.world.referee.cached(self, blocks)
        slow = self.world.fault(self.world.copy_faults, ("slow copy",))
        self.post(self.world.pause_s() if slow else 0.004 * self.random(), self._record, blocks)

    def removed(self, block):
        pass

    def _record(self, blocks):
        for block in blocks:
            if block.digests is None and not block.gone and block.group in self.pool.pages:
                block.digests = self.pool.block_digests(block)
        self.node.recorded()

    def heard(self, end, messages):
        if end.open and not end.deaf:
            if end.number is None:
                end.number = next(self._numbers)
                self.ends[end.number] = end
            for message in messages:
                self.world.referee.heard(self, end, message)
                self.node.handle(end.number, message)

    def lost(self, end, detail):
        if end.open:
            self.world.network.close(end)
            if end.number is not None:
                self.node.link_lost(end.number, detail)

    def _idle(self):
        outbox = {}
        while actions := self.node.take_actions():
            for action in actions:
                if self.world.trace:
                    self.world.say(self.name, "  ->", action)
                if type(action) is a.Send:
                    outbox.setdefault(action.link, []).append(action.message)
                    if isinstance(action.message, Fetch):
                        self.world.referee.fetched(self, action.message)
                else:
                    self._perform(action)
        for link, messages in outbox.items():
            if link not in self.ends:
                self.store.tell(messages)
            elif self.ends[link].open:
                self.world.network.send(self.ends[link], messages)
        when_s = self.node.next_deadline_s()
        if when_s is not None and (self._wake_s is None or when_s < self._wake_s):
            self._wake_s = when_s
            self.post(max(0.0, when_s - self.skew_s - self.world.now_s) + _TICK_S, self._wake, when_s)

    def _wake(self, when_s):
        if when_s == self._wake_s:
            self._wake_s = None
            self.node.fire_timers()

    def _perform(self, action):
        match action:
            case a.Job() | a.SavePrefix():
                self._begin(action)
            case a.Finish():
                self.world.referee.finished(self, action)
                self.finished.append(action)
                if action.suspect:
                    owner_of(self.calls[action.key].extent).mismatched()
                if action.arrived and action.outcome.tokens > self.calls[action.key].snapshot.valid:
                    owner_of(self.calls[action.key].extent).arrived(action.arrived, action.outcome.tokens)
                self.calls.pop(action.key).end(action.outcome)
            case a.CheckCached():
                self.calls[action.key].copies += 1
                self.checks.append(action)
                self.post(0.002 * self.random(), self._check, action)
            case a.Locate():
                self.post(0.003 * self.random(), self.node.located, action.key, action.hints.directory)
            case a.Dial():
                end = self.ends[action.link] = End(self, action.link)
                self.world.network.dial(end, action.address)
            case a.Attach():
                self.post(0.002 * self.random(), self._attach, self.ends[action.link])
            case a.Hangup():
                if self.ends[action.link].open:
                    self.world.network.close(self.ends[action.link])
            case a.Revoke():
                for work in [work for work in self.jobs if work.job.key == action.key and self.jobs[work]]:
                    self.jobs[work] = False
                    if self.random() < 0.7:  # the others have begun
                        work.revoked = True
                        self.post(0, self._report, work, None)
            case a.Settled(scrub=True):
                self.world.scrubbed(self, action)
            case a.Settled():
                self.world.referee.settled(self, action)

    def _check(self, action):
        self.checks.remove(action)
        self.calls[action.key].copies -= 1
        self.world.counts["cached prefixes read back"] += 1
        blocks = action.recorded.blocks()
        damaged = [each for each in blocks if each.digests != self.pool.block_digests(each)]
        self.world.counts["cached prefixes found damaged"] += bool(damaged)
        self.node.checked(action.key, damaged)

    def _attach(self, end):
        if not end.far.process.alive or self.world.fault(self.world.frame_faults, ("failed attach",)):
            self.lost(end, "its data plane did not answer")
        elif end.open:
            area = self._areas[end.number] = (
                Area.POOL if self.random() < 0.4 else self.world.pick(self.world.staging_areas)
            )
            self.node.attached(end.number, area, in_place=area is Area.POOL or self.random() < 0.5)

    def _begin(self, job):
        work, call = _Work(job), None if job.key == SHARING else self.world.referee.began(self, job)
        delay_s = 0.002 * self.random()
        if self.world.fault(self.world.copy_faults, ("slow copy",)):
            delay_s = self.world.pause_s()
        if call is None:
            self.world.reading_shared(self)
        else:
            call.copies += 1
            call.longest_copy_s = max(call.longest_copy_s, delay_s)
        self.jobs[work] = True
        self.post(delay_s, self._run, work)

    def _run(self, work):
        if not work.revoked:
            job = work.job
            if type(job) is a.Scatter:
                self._report(work, self._scatter(job))
            elif self.world.fault(self.world.copy_faults, ("failed copy",)):
                self._report(work, None)
            else:
                self._report(work, True if type(job) is a.SavePrefix else self._read(job))

    def _report(self, work, digests):
        job = work.job
        del self.jobs[work]
        if job.key != SHARING:
            self.calls[job.key].copies -= 1
        if type(job) is a.SavePrefix:
            self.node.saved(job.key, Outcome(job.tokens, None) if digests else Outcome(0, Reason.IO_ERROR), 0)
        else:
            self.node.copied(job, digests)

    def _read(self, job):
        values = self.pool.read(job.route, job.blocks, job.rows)
        if type(job) is a.Gather and job.offset is not None:
            self.staging[job.area, job.offset] = values
        digests = digest(values, job.route.lanes, job.rows, type(job) is a.Audit and job.by_head)
        return np.concatenate([digests, *map(self._read, job.margins)]) if type(job) is a.Gather else digests

    def _scatter(self, job):
        pool, route, rows = self.pool, job.route, job.rows
        far = self.ends[job.link].far.process if job.link in self.ends else self.store
        shape = rows.stop - rows.start, route.row_bytes // 8
        if (area := self._areas.get(job.link)) is Area.POOL:
            values = far.pool.read(route, np.frombuffer(job.result.blocks, dtype=np.int64), rows)
        else:
            values = far.staging[job.result.offset if far is self.store else (area, job.result.offset)]
        fault = self.world.fault(self.world.chunk_faults, ("flipped bit", "stray write", "torn write"))
        if values.shape != shape or fault in ("stray write", "torn write"):
            values = pool.noise(shape[0])[:, : shape[1]]
        elif fault:
            values = values.copy()
            values[int(self.random() * shape[0]), -1] ^= np.uint64(1 << int(self.random() * 64))
        pool.write(route, job.blocks, rows, values)
        if fault == "stray write":
            self._stray(job)
        return (
            None
            if fault == "torn write"
            else digest(pool.read(route, job.blocks, rows), route.lanes, rows, job.by_head)
        )

    def _stray(self, job):
        """Spoil some other row that this receive lacked, which may have passed its check or come from the cache.

        Or spoil a cached block of its valid prefix, if that has digests and no other request could read it meanwhile.
        """
        snapshot, group = self.calls[job.key].snapshot, job.route.group
        if self.world.counts["transfers"] == 1 and (recorded := snapshot.cached()) and self.random() < 0.7:
            block = self.world.pick(recorded.blocks())
            self.pool.scribble(block.group, [block.id])
            return
        rows = needed(group, len(snapshot.prompt))
        first = 0 if group.kind == "state" else max(rows.start, snapshot.valid // group.row_tokens)
        row = first + int(self.random() * (rows.stop - first))
        slots = self.pool.located(group.name, snapshot.tables[group.name], range(row, row + 1))
        self.pool.pages[group.name][slots] = self.pool.noise(1)


class _Work:
    def __init__(self, job):
        self.job, self.revoked = job, False

    def __repr__(self):
        return f"{type(self.job).__name__} {self.job.key.id} {getattr(self.job, 'rows', '')}"
