"""One rank's pool for a timed transfer, and the bytes that it should hold. The check uses no kernel or digest."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from kvferry.engine import CacheSpec, Extent, KVPool, Shard
from kvferry.engine.extent import HOLE
from kvferry.engine.layout import sizing

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class RequestPool:
    """A pool just large enough for one request, whose blocks are in a random order."""

    def __init__(
        self, spec: CacheSpec, shard: Shard, tokens: int, block_tokens: int, device: torch.device, *, wrapped: bool
    ) -> None:
        self._tokens = tokens
        self._random = np.random.default_rng()
        self._positions = {}
        for name, size in sizing.block_rows(spec, block_tokens).items():
            rows = spec.group(name).rows(tokens)
            self._positions[name] = range(rows.start // size, -(-rows.stop // size))
        counts = {name: max(1, len(positions)) for name, positions in self._positions.items()}
        self.pool = KVPool.allocate(spec, counts, block_tokens, shard=shard, device=device)
        if wrapped:
            if self.pool.nbytes > sizing.free_bytes(device):
                raise MemoryError(f"{device} has no room for a private copy of {self.pool.nbytes:,} bytes")
            views = {name: view.clone() for name, view in self.pool.views.items()}
            self.pool = KVPool.wrap(spec, views, shard=shard, block_tokens=block_tokens, num_blocks=counts)
        self.shuffle()

    def shuffle(self) -> None:
        """Give the request another block table."""
        tables = {
            name: [HOLE] * positions.start + self._random.permutation(len(positions)).tolist()
            for name, positions in self._positions.items()
        }
        self.extent = Extent(range(self._tokens), self.pool.by_group(tables), salt=b"")

    def fill(self) -> None:
        for _, view, index, truth in self._heads():
            view[index] = truth

    def wrong_buffer(self) -> str | None:
        """The first buffer that differs from what `fill` writes, on any rank of any sharding."""
        return next((name for name, view, index, truth in self._heads() if not torch.equal(view[index], truth)), None)

    def _heads(self) -> Iterator[tuple[str, torch.Tensor, tuple[torch.Tensor, torch.Tensor], torch.Tensor]]:
        """Each head that this rank holds: its pages, where the request's rows are, and their random bits."""
        pool, index = self.pool, {}
        for group in pool.held_groups:
            rows, size = group.rows(self._tokens), pool.block_rows[group.name]
            numbers = torch.arange(rows.start, rows.stop, device=pool.device)
            table = torch.tensor(self.extent.table(group.name), dtype=torch.int64, device=pool.device)
            index[group.name] = table[numbers // size], numbers % size
        for number, buffer in enumerate(pool.spec.buffers):
            for local, head in enumerate(pool.shard.heads(buffer)):
                view = pool.views[buffer.name][:, :, local].view(torch.uint8)
                view = view.view(_WORDS[min(8, buffer.head_bytes & -buffer.head_bytes)])
                if count := len(index[buffer.group][0]):
                    bits = np.random.SFC64([number, head]).random_raw(-(-count * buffer.head_bytes // 8))
                    truth = torch.from_numpy(bits.view(np.uint8)[: count * buffer.head_bytes]).view(view.dtype)
                    yield buffer.name, view, index[buffer.group], truth.view(count, -1).to(pool.device)
