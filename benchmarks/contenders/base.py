"""The interface of a contender. Process 0 is the receiver that holds the clock, and process 1 the sender."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from benchmarks.work import BLOCKS, HEADS, TransferCase, empty_layers
from kvferry.engine.cli.processes import MessagePipe


class Contender:
    """One process's part. Process 0 has a pipe to each of the others, and they have one to it."""

    def __init__(
        self, case: TransferCase, process: int, pipes: list[MessagePipe], scratch: str, **settings: Any
    ) -> None:
        self.case = case
        self.sends = process == 1
        self.rank = max(0, process - 1)  # of a receiver
        self.heads = HEADS if self.sends else case.heads
        self.pipes = pipes
        self.pipe = pipes[0]
        self.scratch = scratch
        self.settings = settings

    @staticmethod
    def receivers(case: TransferCase) -> int:
        return 1

    def allocate(self) -> list[torch.Tensor]:
        """The pool's 64 buffers, each [block, token, head, width]."""
        self.layers = empty_layers(self.heads)
        return [buffer for layer in self.layers for buffer in layer]

    async def connect(self) -> None:
        raise NotImplementedError

    async def next_message(self) -> Any:
        """Wait for process 0's next message, in whatever way keeps this engine making progress."""
        return self.pipe.receive()

    async def move(self, source: np.ndarray, target: np.ndarray) -> None:
        """This process's part of one transfer. A receiver returns once it knows that its pages are written."""
        raise NotImplementedError

    async def close(self) -> None:
        pass


def layer_pages(blocks: np.ndarray) -> np.ndarray:
    """Where these blocks' K and V lie in a layer's tensor, counted in pages."""
    return np.concatenate([blocks, BLOCKS + blocks])


class Packer:
    """Gathers a request's pages into dense memory and scatters them from it, a layer at a time, with torch."""

    def __init__(self, layers: list[torch.Tensor], heads: int) -> None:
        # torch's indexing copies element by element, so the widest dtype is the fastest.
        self._pages = [layer.flatten(0, 1).view(torch.complex128) for layer in layers]
        self._parts = self._pages[0].shape[2] // heads  # of each token, of which the first is wanted
        self._tokens = self._pages[0].shape[1]
        self.page_shape = self._tokens, heads, self._pages[0].shape[3]

    def empty(self, layers: int, blocks: int) -> torch.Tensor:
        return torch.zeros(layers, 2 * blocks, *self.page_shape, dtype=torch.complex128)

    def index(self, blocks: np.ndarray) -> torch.Tensor:
        pages = layer_pages(blocks)
        if self._parts > 1:
            pages = (pages[:, None] * self._tokens + np.arange(self._tokens)).ravel() * self._parts
        return torch.from_numpy(pages)

    def pack(self, index: torch.Tensor, first_layer: int, dense: torch.Tensor) -> None:
        for pages, out in zip(self._pages[first_layer:], dense.view(len(dense), len(index), -1), strict=False):
            torch.index_select(pages.view(-1, out.shape[1]), 0, index, out=out)

    def unpack(self, index: torch.Tensor, first_layer: int, dense: torch.Tensor) -> None:
        for pages, values in zip(self._pages[first_layer:], dense, strict=False):
            pages.index_copy_(0, index, values)
