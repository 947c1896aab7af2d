"""What a cache should hold, worked out with plain indexing. Shares no code with the product."""

import numpy as np
import torch


def heads_of(buffer, shard):
    if shard.layers is not None and buffer.layer not in shard.layers:
        return []
    if buffer.replicated:
        return list(range(buffer.heads))
    first = shard.tp_rank * buffer.heads // shard.tp_size
    return list(range(first, (shard.tp_rank + 1) * buffer.heads // shard.tp_size)) or [first]


def row_count(group, tokens):
    if group.kind == "state":
        return min(tokens, 1)
    if group.kind == "compressed":
        return tokens // group.tokens
    return -(-tokens // group.tokens) if group.kind == "opaque" else tokens


def whole_rows(group, tokens):
    """The rows that later tokens leave as they are."""
    return 0 if group.kind == "state" else tokens // (1 if group.kind in ("window", "chunked") else group.tokens)


def rows_to_resume(group, tokens):
    firsts = {"window": max(0, tokens - group.tokens), "chunked": tokens // group.tokens * group.tokens}
    return range(firsts.get(group.kind, 0), row_count(group, tokens))


def bits(view):
    """The same memory as integers, so that NaNs compare and every dtype can be indexed."""
    return view.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[view.element_size()])


def random_bits(rng, shape, like):
    data = bytearray(rng.bytes(int(np.prod(shape)) * like.itemsize))
    flat = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
    return bits(flat.view(like)).reshape(shape)


def scramble(pool, seed):
    """Fill a pool with noise, and return it."""
    rng = np.random.default_rng([seed, 1])
    for view in pool.views.values():
        bits(view).copy_(random_bits(rng, view.shape, view.dtype))
    return pool


def photograph(pool):
    return {name: bits(view).cpu().clone() for name, view in pool.views.items()}


class Truth:
    """Random KV for a prompt of this length. Rows depend on the seed alone, and state on the length too."""

    def __init__(self, spec, length, seed=0):
        self.spec, self.length, self.seed = spec, length, seed
        self.groups = {group.name: group for group in spec.groups}

    def rows(self, buffer, tokens):
        """[row, head, width] after this many tokens."""
        group = self.groups[buffer.group]
        position = tokens if group.kind == "state" else 0
        rng = np.random.default_rng([self.seed, position, *buffer.name.encode()])
        return random_bits(rng, (row_count(group, tokens), buffer.heads, buffer.width), buffer.dtype)

    def _parts(self, pool, extent, tokens, choose):
        """(buffer name, index into its view, the values that belong there)."""
        for buffer in self.spec.buffers:
            heads = heads_of(buffer, pool.shard)
            if heads:
                table = extent.blocks[buffer.group] if isinstance(extent.blocks, dict) else extent.blocks
                size = pool.views[buffer.name].shape[1]
                rows = [row for row in choose(self.groups[buffer.group]) if table[row // size] != -1]
                blocks = torch.tensor([table[row // size] for row in rows], dtype=torch.int64)
                rows = torch.tensor(rows, dtype=torch.int64)
                yield buffer.name, (blocks, rows % size), self.rows(buffer, tokens)[rows][:, heads]

    def write(self, pool, extent, start=0, end=None):
        """Play the model: compute tokens `start` to `end` into an extent's pages."""
        end = self.length if end is None else end

        def computed(group):
            return range(whole_rows(group, start), row_count(group, end))

        for name, index, values in self._parts(pool, extent, end, computed):
            bits(pool.views[name])[index] = values.to(pool.device)

    def holds(self, pool, extent, tokens=None):
        """Whether the pages have everything that is needed to resume after this many tokens."""
        tokens = self.length if tokens is None else tokens
        for group in self.groups.values():
            names = [buffer.name for buffer in self.spec.buffers if buffer.group == group.name]
            for view in [pool.views[name] for name in names if name in pool.views][:1]:
                table = extent.blocks[group.name] if isinstance(extent.blocks, dict) else extent.blocks
                if any(table[row // view.shape[1]] == -1 for row in rows_to_resume(group, tokens)):
                    return False
        parts = self._parts(pool, extent, tokens, lambda group: rows_to_resume(group, tokens))
        return all(torch.equal(bits(pool.views[name])[index].cpu(), values) for name, index, values in parts)

    def received(self, before, pool, extent, valid=0):
        """A photograph as it should be after a clean receive: the lacking rows written, and nothing else."""
        after = {name: view.clone() for name, view in before.items()}

        def lacking(group):
            have = whole_rows(group, valid)
            return [row for row in rows_to_resume(group, self.length) if row >= have and valid < self.length]

        for name, index, values in self._parts(pool, extent, self.length, lacking):
            after[name][index] = values
        return after


def same(photo, other):
    return photo.keys() == other.keys() and all(torch.equal(photo[name], other[name]) for name in photo)
