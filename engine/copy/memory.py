"""The memory that a copy reads or fills besides this rank's pages: staging, and a peer's mapped pool."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from kvferry.engine.layout.geometry import Geometry
from kvferry.engine.layout.plan import Route
from kvferry.kernels.table import Table
from kvferry.transport.cuda import DeviceMemory
from kvferry.transport.memory import SharedMemory

Bytes: TypeAlias = npt.NDArray[np.uint8]

_CACHED_TABLES = 1024


class Region:
    """Flat bytes that chunks pass through. `table` describes a chunk in them, as `Table.packed` does."""

    def __init__(self, tensor: torch.Tensor, memory: SharedMemory | DeviceMemory | None = None) -> None:
        self.tensor = tensor
        self.memory = memory
        self.on_device = tensor.is_cuda
        self.table = _packed_tables(tensor.data_ptr(), len(tensor), (tensor, memory))

    @classmethod
    def shared(cls, memory: SharedMemory) -> Self:
        # torch has no read-only tensors, and warns of a read-only buffer. A peer's memory is only ever read.
        raw = (ctypes.c_uint8 * memory.size_bytes).from_address(memory.address)
        with torch.inference_mode(False):  # or the copying thread, which is outside that mode, could not write to it
            return cls(torch.frombuffer(raw, dtype=torch.uint8), memory)

    @classmethod
    def private(cls, size_bytes: int) -> Self:
        """Host memory that takes no space until it is touched."""
        memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
        with suppress(OSError):  # a refusal only costs speed
            memory.madvise(mmap.MADV_HUGEPAGE)
        with torch.inference_mode(False):
            return cls(torch.frombuffer(memory, dtype=torch.uint8))


class PeerRegion:
    """A peer's device staging. Only the kernels read it: torch would look for its GPU, which may not be visible."""

    on_device = True

    def __init__(self, memory: DeviceMemory) -> None:
        self.table = _packed_tables(memory.address, memory.size_bytes, memory)


class Staged(NamedTuple):
    """A chunk as one dense run, [lane][row][head][item], at an offset that is a multiple of ALIGN_BYTES."""

    region: Region | PeerRegion
    offset: int
    by_buffer: bool = False

    def span(self, size_bytes: int) -> torch.Tensor:
        assert isinstance(self.region, Region)
        return self.region.tensor[self.offset : self.offset + size_bytes]


class Mapped:
    """A pool, with its descriptor tables built once for each route."""

    def __init__(self, geometry: Geometry) -> None:
        self.table: Callable[[Route], Table] = lru_cache(_CACHED_TABLES)(lambda route: geometry.table(route.lanes))


Origin: TypeAlias = Staged | Mapped


def _packed_tables(address: int, size_bytes: int, owner: object) -> Callable[[Table, int, bool], Table]:
    """The cache does not refer back to its region, so the memory goes as soon as the region does."""

    @lru_cache(_CACHED_TABLES)
    def packed(table: Table, rows: int, by_buffer: bool) -> Table:
        return table.packed(rows, address=address, size_bytes=size_bytes, owner=owner, by_buffer=by_buffer)

    return packed
