"""A host's own tensors for Llama-3-8B, with contents that the other process can work out."""

from __future__ import annotations

import numpy as np
import torch

from benchmarks.contenders.kvferry_engine import SPEC
from benchmarks.gpu.machine import synchronize
from benchmarks.work import BLOCK_TOKENS, HEAD_DIM, HEADS
from kvferry.engine import Extent, KVPool

BLOCK_BYTES = BLOCK_TOKENS * SPEC.bytes_per_token
PAGE_BYTES = BLOCK_BYTES // len(SPEC.buffers)

_ODD = 0x2545F4914F6CDD1D


class HostPages:
    """`words` is [buffer, block, word]."""

    def __init__(self, size_bytes: int, device: torch.device) -> None:
        shape = len(SPEC.buffers), size_bytes // BLOCK_BYTES, PAGE_BYTES // 8
        self.words = torch.empty(shape, dtype=torch.int64, device=device)

    def wrap(self) -> KVPool:
        views = self.words.view(torch.bfloat16).unflatten(2, (BLOCK_TOKENS, HEADS, HEAD_DIM))
        return KVPool.wrap(SPEC, {buffer.name: view for buffer, view in zip(SPEC.buffers, views, strict=True)})

    def blocks(self, size_bytes: int, run: int, *, sending: bool) -> np.ndarray:
        """Shuffled anew for each run and side."""
        return np.random.default_rng([run, sending]).permutation(self.words.shape[1])[: size_bytes // BLOCK_BYTES]

    def extent(self, size_bytes: int, run: int, *, sending: bool) -> Extent:
        blocks = self.blocks(size_bytes, run, sending=sending)
        return Extent(list(range(len(blocks) * BLOCK_TOKENS)), blocks, salt=b"")

    def fill(self, *, sending: bool) -> None:
        every = torch.arange(self.words.shape[1], device=self.words.device)
        for index, buffer in enumerate(self.words):
            buffer.copy_(self._senders(index, every)) if sending else buffer.zero_()
        synchronize(self.words.device)

    def check(self, source: np.ndarray, target: np.ndarray) -> None:
        """Raise unless these target blocks hold those of the sender."""
        source_ids, target_ids = (torch.from_numpy(ids).to(self.words.device) for ids in (source, target))
        for index, buffer in enumerate(self.words):
            if not torch.equal(buffer[target_ids], self._senders(index, source_ids)):
                raise AssertionError(f"buffer {index} holds wrong bytes")

    def check_run(self, size_bytes: int, run: int) -> None:
        self.check(*(self.blocks(size_bytes, run, sending=sending) for sending in (True, False)))

    def _senders(self, buffer: int, blocks: torch.Tensor) -> torch.Tensor:
        _, count, width = self.words.shape
        return ((buffer * count + blocks[:, None]) * width + torch.arange(1, width + 1, device=blocks.device)) * _ODD
