"""The simulator's model and memory. One 64-bit word stands for one head of one row, and follows from the prompt."""

from functools import cache, cached_property

import numpy as np
import torch

from kvferry.engine import Buffer, CacheSpec, Group, Shard
from kvferry.engine.layout.pool import Epoch

MAX_TOKENS = 72
BLOCKS = 128
NOISE = np.random.default_rng(0).integers(1 << 63, size=(4096, 8), dtype=np.uint64)
_ODD = NOISE[:MAX_TOKENS] | np.uint64(1)


def _spec(name, first, second, heads=2):
    """Two layers of two buffers. `first` and `second` are the groups of each layer's buffers."""
    groups = {"0.k": first[0], "0.v": first[-1], "1.k": second[0], "1.v": second[-1]}
    buffers = [Buffer(key, int(key[0]), group.name, heads, 2, torch.float32) for key, group in groups.items()]
    return CacheSpec(name, buffers, dict.fromkeys(groups.values()))


_FULL, _WINDOW, _STATE = Group("full"), Group("window", "window", 20), Group("state", "state")
_COMPRESSED, _OPAQUE = Group("compressed", "compressed", 4), Group("opaque", "opaque", 8)
SPECS = [
    _spec("full", [_FULL], [_FULL]),
    _spec("latent", [_FULL], [_FULL], heads=1),
    _spec("window", [_FULL], [_WINDOW]),
    _spec("state", [_FULL], [_STATE]),
    _spec("compressed", [_COMPRESSED], [_FULL]),
    _spec("opaque", [_OPAQUE], [_FULL]),
    _spec("packed window", [_OPAQUE], [_WINDOW]),
    _spec("hybrid", [_COMPRESSED, _STATE], [_WINDOW]),
]


@cache
def shards(tp, pp):
    return [Shard(rank, tp, None if pp == 1 else [stage]) for stage in range(pp) for rank in range(tp)]


def needed(group, tokens):
    """The rows that a model reads to go on after so many tokens."""
    match group.kind:
        case "state":
            return range(min(1, tokens))
        case "window":
            return range(max(0, tokens - group.tokens), tokens)
        case "opaque":
            return range((tokens + group.tokens - 1) // group.tokens)
    return range(tokens // group.tokens)


class Text:
    """A prompt, and the KV that the model would compute for it."""

    def __init__(self, tokens, salt=b""):
        self.tokens, self.salt = tokens, salt
        self._chain = (NOISE[np.array(tokens), len(salt)] * _ODD[: len(tokens), 0]).cumsum()

    def kv(self, group, rows, tokens):
        """[row, column], as it is once the model has seen so many tokens."""
        if group.kind == "state":
            last = self._chain[tokens - 1 : tokens]
        elif group.row_tokens == 1:
            last = self._chain[rows.start : rows.stop]
        else:
            last = self._chain[[min(tokens, (row + 1) * group.tokens) - 1 for row in range(rows.start, rows.stop)]]
        return last[:, None] * _ODD[1]


@cache
def columns(lanes):
    """Each head's column in a row, and where each lane begins among them."""
    heads = [2 * lane.buffer + head for lane in lanes for head in range(lane.head, lane.head + lane.heads)]
    return np.array(heads), np.cumsum([0, *(lane.heads for lane in lanes[:-1])])


def digest(values, lanes, rows, by_head=False):
    """Keyed by row and head, and additive, as the kernels' digest is."""
    heads, firsts = columns(lanes)
    by_lane = np.add.reduceat(
        values * _ODD[rows.start : rows.stop].take(heads, 1), range(len(heads)) if by_head else firsts, 1
    )
    cells = [0, *range(rows.cell - rows.start % rows.cell, rows.stop - rows.start, rows.cell)]
    return np.add.reduceat(by_lane, cells, 0)


@cache
def _geometry(spec_index, shard, block_tokens):
    spec, held = SPECS[spec_index], {}
    for index, buffer in enumerate(spec.buffers):
        for head in shard.heads(buffer):
            held.setdefault(buffer.group, []).append(2 * index + head)
    rows = {g.name: 1 if g.kind in ("state", "opaque") else block_tokens // g.row_tokens for g in spec.groups}
    slots = {name: np.arange(BLOCKS * count).reshape(BLOCKS, count) for name, count in rows.items()}
    return {name: np.array(heads) for name, heads in held.items()}, rows, slots


class Pool:
    """As much of a KVPool as a PrefixCache asks for. Tables are by group, and positional."""

    device = "cpu"

    def __init__(self, spec, shard, block_tokens, random):
        self.spec, self.shard, self._random = spec, shard, random
        self.epoch, self.skipped = Epoch(), {}
        self._held, self.block_rows, self._slots = _geometry(SPECS.index(spec), shard, block_tokens)
        self.held_groups = [group for group in spec.groups if group.name in self._held]
        self.block_counts = dict.fromkeys(self.block_rows, BLOCKS)
        self.block_parts = dict.fromkeys(self.block_rows, 1)
        self.block_spaces = {name: name for name in self.block_rows}
        self.pages = {name: self.noise(BLOCKS * self.block_rows[name]).copy() for name in self._held}
        self._last_buffers = {buffer.group: buffer.name for buffer in shard.buffers(spec)}

    @cached_property
    def views(self):
        """One for each group, which holds all of its buffers. The cache copies blocks through them."""
        words = {name: torch.from_numpy(pages.view(np.int64)) for name, pages in self.pages.items()}
        return {buffer: words[group].view(BLOCKS, -1) for group, buffer in self._last_buffers.items()}

    def claim(self):
        """A simulated process never forks."""

    def by_group(self, values):
        return dict(values)

    def noise(self, count):
        start = int(self._random() * 2048)
        return NOISE[start : start + count]

    def slots(self, group, blocks, rows):
        """Where some rows lie, given the blocks from their first one on."""
        first = rows.start % self.block_rows[group]
        return self._slots[group].take(blocks, 0).ravel()[first : first + rows.stop - rows.start]

    def located(self, group, table, rows):
        return self._slots[group].take(table, 0).ravel()[rows.start : rows.stop]

    def read(self, route, blocks, rows):
        name = route.group.name
        return self.pages[name].take(self.slots(name, blocks, rows), 0).take(columns(route.lanes)[0], 1)

    def write(self, route, blocks, rows, values):
        name = route.group.name
        self.pages[name][self.slots(name, blocks, rows)[:, None], columns(route.lanes)[0]] = values

    def compute(self, text, group, table, rows, tokens):
        if rows:
            self.pages[group.name][self.located(group.name, table, rows)] = text.kv(group, rows, tokens)

    def scribble(self, group, blocks):
        slots = self._slots[group].take(blocks, 0).ravel()
        self.pages[group][slots] = self.noise(len(slots))

    def block_digests(self, block):
        """A word for each head that it holds of a cached block, from the pages."""
        name, size, heads = block.group, self.block_rows[block.group], self._held[block.group]
        weights = _ODD[block.index * size : (block.index + 1) * size].take(heads, 1)
        return (self.pages[name][self._slots[name][block.id]].take(heads, 1) * weights).sum(axis=0).tobytes()

    def flip(self, block):
        column = self._held[block.group][-1]
        self.pages[block.group][self._slots[block.group][block.id, -1], column] ^= np.uint64(1 << 9)

    def wrong_group(self, text, tables, tokens):
        """A group from which the model could not go on after so many tokens, if there is one."""
        for group in self.held_groups:
            if rows := needed(group, tokens):
                name, held = group.name, self._held[group.name]
                found = self.pages[name].take(self.located(name, tables[name], rows), 0)
                if found.take(held, 1).tobytes() != text.kv(group, rows, tokens).take(held, 1).tobytes():
                    return name
        return None
