"""The work that every contender does: Llama-3-8B blocks, shuffled over a pool of 512, and the check of their bytes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

LAYERS, HEADS, HEAD_DIM = 32, 8, 128
BLOCKS, BLOCK_TOKENS = 512, 16
HEAD_BYTES = HEAD_DIM * 2

IDLE_S = 0.01
"""Before each timed transfer, so that threads fall asleep as they do in a server."""

TIMEOUT_S = 120
"""How long a benchmark waits for its processes."""


@dataclass(frozen=True)
class TransferCase:
    tokens: int
    heads: int  # of each receiver
    runs: int  # timed, in each round

    @property
    def receiver_bytes(self) -> int:
        return self.tokens * LAYERS * 2 * self.heads * HEAD_BYTES

    def blocks(self, run: int) -> tuple[np.ndarray, np.ndarray]:
        """The sender's and the receiver's block ids, new for each run."""
        rng = np.random.default_rng([self.tokens, run])
        source, target = (rng.permutation(BLOCKS)[: self.tokens // BLOCK_TOKENS] for _ in range(2))
        return source, target


CASES = {"A": TransferCase(4096, 8, runs=3), "B": TransferCase(16, 8, runs=40), "C": TransferCase(1024, 4, runs=7)}


def empty_layers(heads: int) -> list[torch.Tensor]:
    """A host's own cache: for each layer one tensor of [K or V, block, token, head, width]."""
    return [torch.empty(2, BLOCKS, BLOCK_TOKENS, heads, HEAD_DIM, dtype=torch.bfloat16) for _ in range(LAYERS)]


class PoolContents:
    """Random bytes for a pool: one random buffer, to which each of the 64 adds a random number of its own."""

    def __init__(self, seed: int, heads: int = HEADS) -> None:
        rng = np.random.default_rng(seed)
        self._base = rng.integers(1 << 64, size=(BLOCKS, BLOCK_TOKENS, heads, HEAD_BYTES // 8), dtype=np.uint64)
        self._offsets = rng.integers(1 << 64, size=2 * LAYERS, dtype=np.uint64)

    def fill(self, buffers: list[torch.Tensor]) -> None:
        for buffer, offset in zip(buffers, self._offsets, strict=True):
            np.add(self._base, offset, out=_words(buffer))

    def check(self, buffers: list[torch.Tensor], source: np.ndarray, target: np.ndarray, first_head: int) -> None:
        """Raise unless the target blocks hold these contents' source blocks."""
        wanted = self._base[source, :, first_head : first_head + buffers[0].shape[2]]
        seen = np.empty_like(wanted)
        for index in reversed(range(len(buffers))):  # the last written first, in case "done" came early
            np.take(_words(buffers[index]), target, axis=0, out=seen, mode="clip")
            if not np.array_equal(np.subtract(seen, self._offsets[index], out=seen), wanted):
                raise AssertionError(f"buffer {index} holds wrong bytes")


def _words(buffer: torch.Tensor) -> np.ndarray:
    return buffer.view(torch.int64).numpy().view(np.uint64)
