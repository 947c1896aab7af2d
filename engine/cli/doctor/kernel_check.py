"""A worker process that checks the Triton kernels against the reference, from a pool's first block to its last."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from kvferry.engine.cli.errors import CommandError
from kvferry.engine.cli.processes import MessagePipe
from kvferry.engine.layout.sizing import free_bytes
from kvferry.kernels import select
from kvferry.kernels.table import Pages, Rows, Table

_ROWS, _HEADS, _WIDTH = 4, 2, 256
_BLOCK_BYTES = _ROWS * _HEADS * _WIDTH
_POOL_BYTES = 9 << 29  # past 2^31 and 2^32, where offsets of 32 bits wrap


def serve(pipe: MessagePipe, device: str) -> None:
    try:
        pipe.send(compare(torch.device(device)))
    except (ValueError, MemoryError, ImportError, RuntimeError) as error:
        raise CommandError(str(error) or repr(error)) from None


def compare(device: torch.device) -> int:
    """Scatter to, digest and gather blocks all over a large pool, and return its size. Raises CommandError."""
    count = min(_POOL_BYTES, free_bytes(device) // 2) // _BLOCK_BYTES
    edges = {0, 1, count // 2, count - 1, *((1 << bits) // _BLOCK_BYTES - n for bits in (31, 32) for n in (0, 1))}
    blocks = np.random.default_rng().permutation([block for block in edges if block < count])
    dense, rows = np.arange(len(blocks)), Rows(0, len(blocks) * _ROWS, _ROWS)
    truth = torch.randint(256, (len(blocks), _BLOCK_BYTES), dtype=torch.uint8)
    expected = select.load("reference", torch.device("cpu")).digest(_pages(truth, dense), rows)

    kernels = select.load("triton", device)
    pool = torch.empty((count, _BLOCK_BYTES), dtype=torch.uint8, device=device)
    index, gathered = torch.from_numpy(blocks).to(device), torch.zeros_like(truth, device=device)
    source, pages = _pages(truth.to(device), dense), _pages(pool, blocks)
    calls: dict[str, Callable[[], np.ndarray]] = {
        "scatter": lambda: kernels.scatter(source, pages, rows, readback=False),
        "scatter with readback": lambda: kernels.scatter(source, pages, rows, readback=True),
        "digest": lambda: kernels.digest(pages, rows),
        "gather": lambda: kernels.gather(pages, _pages(gathered, dense), rows),
    }
    for name, call in calls.items():
        if name.startswith("scatter"):
            pool[index] = ~truth.to(device)
        digests = call()
        copied = (gathered if name == "gather" else pool[index]).cpu()  # which also waits for the kernel
        if (wrong := (copied != truth).any(dim=1).numpy() | (digests != expected).any(axis=1)).any():
            raise CommandError(f"{name} differs from the reference in block {blocks[wrong].min():,} of {count:,}")
    return pool.numel()


def _pages(memory: torch.Tensor, blocks: np.ndarray) -> Pages:
    address = memory.data_ptr()
    lane = np.array([[address, _BLOCK_BYTES, _HEADS * _WIDTH, _WIDTH, 2, _HEADS, _WIDTH // 2, 2, 0]], np.int64)
    bounds = address, address + memory.numel()
    return Pages(Table(lane, block_rows=_ROWS, block_count=len(memory), bounds=bounds, owner=memory), blocks)
