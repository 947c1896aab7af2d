"""Tensors over memory that a host describes only by its address."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import torch

from kvferry.engine.layout.buffers import Buffer
from kvferry.engine.layout.checks import require_int

_MAX_ADDRESS = (1 << 63) - 1


class AddressSpace:
    """One device's memory, as this process sees it now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._writable = _writable_ranges() if device.type == "cpu" else []

    def view(self, buffer: Buffer, address: int, shape: Sequence[int], strides: Sequence[int] | None) -> torch.Tensor:
        """`shape` is [block, row, head], and `strides` has the bytes between two of each. The default has no gaps."""
        name, item = f"buffer {buffer.name!r}", buffer.dtype.itemsize
        if strides is None:
            strides = shape[1] * shape[2] * buffer.head_bytes, shape[2] * buffer.head_bytes, buffer.head_bytes
        if not isinstance(strides, Sequence) or len(strides) != 3:
            raise ValueError(f"{name} needs the strides of a block, a row and a head, not {strides!r}")
        address = require_int(f"the address of {name}", address, 1, _MAX_ADDRESS)
        strides = [require_int(f"each stride of {name}", stride, 0, _MAX_ADDRESS) for stride in strides]
        if any(value % item for value in (address, *strides)):
            raise ValueError(f"the address and strides of {name} must be multiples of {item}, the size of its dtype")
        size = buffer.head_bytes + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
        flat = self._bytes(name, address, size).view(buffer.dtype)
        return flat.as_strided((*shape, buffer.width), (*(stride // item for stride in strides), 1))

    def _bytes(self, name: str, address: int, size: int) -> torch.Tensor:
        if self._device.type == "cpu":
            if not any(start <= address and address + size <= stop for start, stop in self._writable):
                raise ValueError(f"{name} needs {size:,} bytes at {address:#x}, which this process can't write")
            return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        flat = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._device)
        if flat.data_ptr() != address:  # torch has made a copy
            raise ValueError(f"{name} is at {address:#x}, which is not memory of {self._device}")
        return flat


def _writable_ranges() -> list[tuple[int, int]]:
    """Neighbours are joined, since one allocation can span several mappings."""
    ranges: list[tuple[int, int]] = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions = line.split()[:2]
        if permissions.startswith(b"rw"):
            start, stop = (int(end, 16) for end in span.split(b"-"))
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == start else start, stop))
    return ranges
