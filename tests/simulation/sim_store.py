"""A disk store as a process sees it: a local peer that may hold fewer tokens than are asked for, or damaged ones."""

import itertools

import numpy as np
from sim_model import columns, digest

from kvferry.engine.layout.plan import parse_route
from kvferry.engine.protocol.messages import Done, Fetch, Result
from kvferry.kernels.table import Rows


class Store:
    def __init__(self, process, link):
        self._process, self._link = process, link
        self._chunks = itertools.count()
        self.entries = {}  # by transfer id: the text, and how many of its tokens are here
        self.staging = {}

    def tell(self, messages):
        for message in messages:
            if type(message) is Fetch:
                world = self._process.world
                slow = world.shares and world.fault(world.copy_faults, ("slow store",))
                self._process.post(world.pause_s() if slow else 0.002 * world.random(), self._serve, message)

    def reads_before_it_knows(self):
        """A store may find out what it lacks before it has read anything, or only afterwards."""
        return self._process.random() < 0.5

    def _serve(self, fetch):
        process, (text, tokens) = self._process, self.entries[fetch.id]
        world, config, total = process.world, process.config, 0
        if fetch.tokens and world.fault(world.chunk_faults, ("evicted from disk",)):
            tokens = min(tokens, int(process.random() * fetch.tokens) // 8 * 8)
            self.entries[fetch.id] = text, tokens
        replies = []
        for index, span in enumerate(fetch.spans if tokens >= fetch.tokens or self.reads_before_it_knows() else ()):
            route = parse_route(span.lanes, config.spec, config.shard)
            for start in range(span.start, span.stop, 24):
                rows, chunk = Rows(start, min(span.stop, start + 24), span.cell), next(self._chunks)
                values = self.staging[chunk] = text.kv(route.group, rows, fetch.tokens)[:, columns(route.lanes)[0]]
                size, digests = values.nbytes, digest(values, route.lanes, rows).tobytes()
                if world.fault(world.chunk_faults, ("damaged on disk",)):
                    values[0, 0] ^= np.uint64(1)
                replies.append(Result(fetch.id, fetch.attempt, index, *rows[:2], size, digests, chunk, chunk, b""))
                total += size
        for reply in *replies, Done(fetch.id, fetch.attempt, total, min(tokens, fetch.tokens), None):
            process.node.handle(self._link, reply)
