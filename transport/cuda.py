"""A GPU's memory from CUDA's driver, outside torch's allocator, and its sharing between processes.

Shared memory travels as a file descriptor. The driver counts its mappings and descriptors, so it lasts until the last
of them has gone, even if the process that made it has died. Every call here may wait for the device.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any


def load() -> Any:
    """NVIDIA's bindings."""
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ModuleNotFoundError:
        raise ModuleNotFoundError("sharing a GPU's memory needs NVIDIA's bindings: pip install cuda-bindings") from None


@dataclass(frozen=True)
class DeviceMemory:
    """`fd` lets another process map it. Call `free` once, when no queued work can touch it."""

    address: int
    size_bytes: int
    free: Callable[[], None]
    fd: int | None = None

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"version": 2, "shape": (self.size_bytes,), "typestr": "|u1", "data": (self.address, False)}


class CudaDriver:
    """For the GPU that this process knows by `ordinal`. It names no other, so a peer's need not be visible.

    It raises ImportError without the bindings, and OSError for whatever the driver refuses.
    """

    def __init__(self, ordinal: int) -> None:
        self._cuda = load()
        self._ordinal = ordinal
        self._fd_type = self._cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        self._call("cuInit", 0)
        self._device = self._call("cuDeviceGet", ordinal)

    def allocate(self, size_bytes: int) -> DeviceMemory:
        """A plain allocation. UCX can share it by CUDA IPC, which torch's expandable segments silently lose."""
        with self._building() as undo:
            address = self._call("cuMemAlloc", size_bytes)
            undo.callback(self._call, "cuMemFree", address)
            return DeviceMemory(int(address), size_bytes, self._freeing(undo))

    def create_shared(self, size_bytes: int) -> DeviceMemory:
        """At least this much memory, with a descriptor."""
        cuda = self._cuda
        if not self._has(cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED):
            raise OSError("this GPU or its driver can't share memory as a file descriptor")
        wanted = cuda.CUmemAllocationProp()
        wanted.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.requestedHandleTypes = self._fd_type
        self._locate(wanted.location)
        rdma = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
        wanted.allocFlags.gpuDirectRDMACapable = int(self._has(rdma))  # NIXL may serve the same staging
        with self._building() as undo:
            finest = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            size_bytes += -size_bytes % self._call("cuMemGetAllocationGranularity", wanted, finest)
            handle = self._call("cuMemCreate", size_bytes, wanted, 0)
            undo.callback(self._call, "cuMemRelease", handle)
            address = self._map(handle, size_bytes, cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE, undo)
            fd = int(self._call("cuMemExportToShareableHandle", handle, self._fd_type, 0))
            undo.callback(os.close, fd)
            os.set_inheritable(fd, False)
            return DeviceMemory(address, size_bytes, self._freeing(undo), fd)

    def map_shared(self, fd: int, size_bytes: int) -> DeviceMemory:
        """Another process's `create_shared`, read-only. The descriptor stays the caller's."""
        with self._building() as undo:
            handle = self._call("cuMemImportFromShareableHandle", fd, self._fd_type)
            undo.callback(self._call, "cuMemRelease", handle)
            address = self._map(handle, size_bytes, self._cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ, undo)
            return DeviceMemory(address, size_bytes, self._freeing(undo))

    def _map(self, handle: Any, size_bytes: int, flags: Any, undo: ExitStack) -> int:
        address = self._call("cuMemAddressReserve", size_bytes, 0, 0, 0)
        undo.callback(self._call, "cuMemAddressFree", address, size_bytes)
        self._call("cuMemMap", address, size_bytes, 0, handle, 0)
        undo.callback(self._call, "cuMemUnmap", address, size_bytes)
        access = self._cuda.CUmemAccessDesc()
        access.flags = flags
        self._locate(access.location)
        self._call("cuMemSetAccess", address, size_bytes, [access], 1)  # fails if this GPU can't reach the other
        return int(address)

    def _locate(self, location: Any) -> None:
        location.type, location.id = self._cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, self._ordinal

    def _has(self, attribute: Any) -> bool:
        return bool(self._call("cuDeviceGetAttribute", attribute, self._device))

    @contextmanager
    def _building(self) -> Iterator[ExitStack]:
        """Makes torch's context current on this thread, and undoes the steps so far if one fails."""
        with ExitStack() as stack:
            context = self._call("cuDevicePrimaryCtxRetain", self._device)
            stack.callback(self._call, "cuDevicePrimaryCtxRelease", self._device)
            self._call("cuCtxPushCurrent", context)
            stack.callback(self._call, "cuCtxPopCurrent")
            yield stack.enter_context(ExitStack())

    def _freeing(self, undo: ExitStack) -> Callable[[], None]:
        steps = undo.pop_all()

        def free() -> None:
            with self._building():
                steps.close()

        return free

    def _call(self, name: str, *arguments: object) -> Any:
        """The bindings return a status, and then the call's result if it has one."""
        try:
            status, *results = getattr(self._cuda, name)(*arguments)
        except RuntimeError as error:  # they found no driver, or one without this call
            raise OSError(f"{name} failed: {error}") from None
        if status != self._cuda.CUresult.CUDA_SUCCESS:
            raise OSError(f"{name} failed with {status.name}")
        return results[0] if results else None
