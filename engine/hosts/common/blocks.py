"""Cleans up after a failed receive."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from kvferry.engine.extent import HOLE
from kvferry.engine.layout.pool import KVPool

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def wipe(pool: KVPool, tables: Mapping[str, Sequence[int]]) -> None:
    """Servers reuse blocks as they are. Attention weights their unwritten slots by 0, which can't hide a NaN."""
    for group, table in tables.items():
        blocks = torch.tensor([block for block in table if block != HOLE], dtype=torch.int64, device=pool.device)
        for buffer in pool.spec.buffers:
            if buffer.group == group and buffer.name in pool.views:
                pool.views[buffer.name].view(_INTEGERS[buffer.dtype.itemsize]).index_fill_(0, blocks, 0)
