"""A stand-in for a model, whose KV follows from a block's prefix. It checks pages without the engine's digests."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from kvferry.engine import CacheSpec, KVPool
from kvferry.engine.cli.replay.trace import TraceRequest


class SyntheticModel:
    """One layer, with a 32-bit K and V for each head and token."""

    def __init__(self, heads: int, block_tokens: int) -> None:
        self.spec = CacheSpec.attention("replay", layers=1, kv_heads=heads, head_dim=1, dtype=torch.int32)
        self.block_tokens = block_tokens
        shape = len(self.spec.buffers), block_tokens, heads, 1
        self._factors = np.random.default_rng(0).integers(1 << 32, size=shape, dtype=np.uint32) | np.uint32(1)

    def tokens(self, request: TraceRequest) -> list[int]:
        """Each block opens with the number of its prefix, so prompts agree exactly as far as their ids do."""
        tokens = [0] * request.length
        tokens[:: self.block_tokens] = request.prefixes
        return tokens

    def kv(self, request: TraceRequest, pool: KVPool) -> ExpectedKV:
        """What this rank's pages should hold for a request.

        A value is the product of two odd numbers, one for its prefix and one for its place in the block.
        So it is never 0, and it differs from the value at that place under every other prefix.
        """
        heads = pool.shard.heads(self.spec.buffers[0])
        keys = np.array(request.prefixes, dtype=np.uint32) * np.uint32(2) + np.uint32(1)
        return ExpectedKV(pool, keys[:, None, None, None] * self._factors[:, None, :, heads.start : heads.stop])


class ExpectedKV:
    """One request's KV on one rank, indexed [buffer, block, token, head, 1], beside the pool that should hold it."""

    def __init__(self, pool: KVPool, values: npt.NDArray[np.uint32]) -> None:
        self._views = [view.numpy().view(np.uint32) for view in pool.views.values()]
        self._values = values

    def write(self, blocks: Sequence[int], first: int = 0) -> None:
        """Compute the blocks of a table from position `first` on."""
        for view, values in zip(self._views, self._values, strict=True):
            view[blocks[first:]] = values[first:]

    def erase(self, blocks: Sequence[int], first: int) -> None:
        """So that a lost write can't be hidden by what a block held before."""
        for view in self._views:
            view[blocks[first:]] = 0

    def wrong(self, blocks: Sequence[int], start: int, stop: int) -> set[int]:
        """The positions in a table of the blocks that hold a wrong value for one of tokens `start` to `stop`."""
        size = self._values.shape[2]
        first, end = start // size, -(-stop // size)
        found: set[int] = set()
        for view, values in zip(self._views, self._values, strict=True):
            differs = view[blocks[first:end]] != values[first:end]
            if differs.any():
                tokens = np.flatnonzero(differs.any(axis=(2, 3))) + first * size
                found.update((tokens[(start <= tokens) & (tokens < stop)] // size).tolist())
        return found
