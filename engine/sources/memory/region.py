"""A memory store's bytes, and how the kernels reach them."""

from __future__ import annotations

import logging
import os
import threading
import weakref

import torch

from kvferry.engine.copy.memory import Mapped, Region
from kvferry.engine.layout.geometry import Geometry, Place
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.sources.entries.layout import Layout
from kvferry.kernels.table import ALIGN_BYTES

log = logging.getLogger("kvferry")

_PORTABLE_AND_MAPPED = 0x01 | 0x02  # cudaHostRegisterPortable and cudaHostRegisterMapped


class HostRegion:
    """It takes memory as it is touched, or all at once when it is pinned."""

    def __init__(self, size_bytes: int) -> None:
        if size_bytes > (machine_bytes := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            log.warning("a MemoryStore of %d bytes can outgrow this machine's %d", size_bytes, machine_bytes)
        self._tensor = Region.private(min(size_bytes, machine_bytes)).tensor
        self.bytes = self._tensor.numpy()
        self.reachable = True
        """Whether the kernels of every pool that uses the store can read it. A GPU's can once it is pinned."""
        self._lock = threading.Lock()
        self._pinning: threading.Thread | None = None

    def pin(self, device: torch.device, *, wait: bool) -> None:
        """Once, and on a thread of its own: CUDA keeps a thread's last error, which its next kernel would raise."""
        if device.type != "cuda":
            return
        with self._lock:
            if self._pinning is None:
                self.reachable = False
                pinning = threading.Thread(target=self._pin, args=(device,), name="kvferry-pin", daemon=True)
                pinning.start()
                self._pinning = pinning
        if wait:
            self._pinning.join()

    def mapped(self, spec: CacheSpec, layout: Layout) -> Mapped:
        """As a pool whose blocks are this layout's whole records. A block's id is its rows' offset over ALIGN_BYTES."""
        first, size_bytes, rows = self._tensor.data_ptr(), len(self.bytes), layout.digest_rows
        count, places = (size_bytes - rows * layout.row_offsets[-1]) // ALIGN_BYTES + 1, {}
        for tensor, offset in zip(layout.tensors, layout.row_offsets, strict=False):
            strides = tensor.heads * tensor.head_bytes, tensor.head_bytes, spec.buffers[tensor.buffer].dtype.itemsize
            head_0 = first + rows * offset - tensor.head * tensor.head_bytes
            places[tensor.buffer] = Place(head_0, ALIGN_BYTES, *strides, rows, count)
        return Mapped(Geometry(spec, Shard(), places, dict.fromkeys(places, (first, first + size_bytes)), self))

    def _pin(self, device: torch.device) -> None:
        address, size_bytes = self._tensor.data_ptr(), len(self.bytes)
        try:
            with torch.cuda.device(device):
                runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
                torch.cuda.check_error(runtime.cudaHostRegister(address, size_bytes, _PORTABLE_AND_MAPPED))
        except RuntimeError as error:
            log.warning("can't pin a MemoryStore of %d bytes, so its loads take one more copy: %s", size_bytes, error)
        else:
            weakref.finalize(self, _unpin, self._tensor, device).atexit = False
            self.reachable = True


def _unpin(tensor: torch.Tensor, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())  # type: ignore[no-untyped-call]
