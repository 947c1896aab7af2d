"""torch.distributed's gloo: pack, send and unpack, overlapped through a few buffers."""

from __future__ import annotations

from collections import deque

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.contenders.base import Contender, Packer
from benchmarks.work import BLOCK_TOKENS, LAYERS

_BUFFERS = 4


class Gloo(Contender):
    """Settings: a message holds `layers` layers of `blocks` blocks."""

    async def connect(self) -> None:
        dist.init_process_group("gloo", f"file://{self.scratch}/gloo", rank=int(self.sends), world_size=2)
        self.packer = Packer(self.layers, self.case.heads)
        layers, self.step = self.settings["layers"], self.settings["blocks"]
        parts = range(self.case.tokens // BLOCK_TOKENS // self.step)
        self.messages = [(layer, part) for layer in range(0, LAYERS, layers) for part in parts]
        self.buffers = [self.packer.empty(layers, self.step) for _ in range(_BUFFERS)]
        self.wires = [buffer.view(torch.uint8) for buffer in self.buffers]

    async def move(self, source: np.ndarray, target: np.ndarray) -> None:
        indices = [self.packer.index(part) for part in (source if self.sends else target).reshape(-1, self.step)]
        if self.sends:
            posted = deque()
            for number, (layer, part) in enumerate(self.messages):
                if number >= _BUFFERS:
                    posted.popleft().wait()
                self.packer.pack(indices[part], layer, self.buffers[number % _BUFFERS])
                posted.append(dist.isend(self.wires[number % _BUFFERS], 0))
            for work in posted:
                work.wait()
            return
        posted = deque(dist.irecv(wire, 1) for wire in self.wires[: len(self.messages)])
        for number, (layer, part) in enumerate(self.messages):
            posted.popleft().wait()
            self.packer.unpack(indices[part], layer, self.buffers[number % _BUFFERS])
            if number + _BUFFERS < len(self.messages):
                posted.append(dist.irecv(self.wires[number % _BUFFERS], 1))

    async def close(self) -> None:
        dist.destroy_process_group()
