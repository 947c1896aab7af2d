"""Remembers the window rows that receives left unwritten in a host's own blocks, so that they are never sent on."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
import torch

from kvferry.kernels.formula import GOLDEN
from kvferry.kernels.table import Int64s

_SAMPLE_ITEMS = 16


class SkippedRows:
    """The record of one window group, by block, since a host may put the same blocks in a new extent.

    kvferry does not see a host reuse a block. So an entry counts only for the prefix that the receive was for, and
    only while a sample of the block's last skipped row, taken from `view`, has not changed.
    """

    def __init__(self, view: torch.Tensor) -> None:
        self._view = view[:, :, 0, :_SAMPLE_ITEMS]
        count, self._block_rows, items = self._view.shape
        self._stops = np.zeros(count, np.int64)  # the row after the block's last skipped one, or 0
        self._prefixes = np.zeros(count, np.uint64)
        self._samples = np.zeros((count, items * view.element_size()), np.uint8)

    def record(self, table: Int64s, tokens: Int64s, salt: bytes, valid: int, written: range) -> None:
        """A receive on top of `valid` tokens has written these rows, and none between the two."""
        size = self._block_rows
        filled = table[-(-valid // size) : -(-written.stop // size)]
        self._stops[filled[filled >= 0]] = 0
        indices = np.arange(valid // size, -(-written.start // size))
        if valid < written.start and len(indices := indices[table[indices] >= 0]):
            blocks = table[indices]
            self._stops[blocks] = np.minimum((indices + 1) * size, written.start)
            self._prefixes[blocks] = _prefixes(tokens, salt)[indices * size]
            self._samples[blocks] = self._sample(blocks)

    def held_from(self, table: Int64s, tokens: Int64s, salt: bytes) -> int:
        """The row after the last one in these blocks that is known to be unwritten."""
        table = table[: -(-len(tokens) // self._block_rows)]
        indices = np.flatnonzero((table >= 0) & (table < len(self._stops)))
        if not len(indices := indices[self._stops[table[indices]] > 0]):
            return 0
        blocks = table[indices]
        if not len(blocks := blocks[self._prefixes[blocks] == _prefixes(tokens, salt)[indices * self._block_rows]]):
            return 0
        unchanged = (self._samples[blocks] == self._sample(blocks)).all(axis=1)
        return int(self._stops[blocks[unchanged]].max(initial=0))

    def _sample(self, blocks: Int64s) -> npt.NDArray[np.uint8]:
        rows = (self._stops[blocks] - 1) % self._block_rows
        items = self._view.detach()[torch.from_numpy(blocks), torch.from_numpy(rows)]
        return items.cpu().contiguous().view(torch.uint8).numpy()


def _prefixes(tokens: Int64s, salt: bytes) -> npt.NDArray[np.uint64]:
    """A hash of the tokens up to each position. It can be weak, because a collision only refuses a send."""
    weights = (2 * np.arange(len(tokens), dtype=np.uint64) + np.uint64(1)) * np.uint64(GOLDEN)
    return np.cumsum((tokens.view(np.uint64) + np.uint64(hash(salt) % 2**64)) * weights, dtype=np.uint64)
