"""A stand-in for the calls of CUDA's driver that share memory. A memfd backs it, so it works between real processes.

It takes the real bindings' types, and refuses what CUDA's documentation forbids. A mapping has only the access that it
was granted, so a write to a peer's staging kills the process.
"""

import ctypes
import itertools
import mmap
import os
import threading

from cuda.bindings import driver as real

GRANULARITY = 2 << 20

_MAP_FIXED = 0x10
_FD = real.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_PROTECTIONS = {
    real.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ: mmap.PROT_READ,
    real.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE: mmap.PROT_READ | mmap.PROT_WRITE,
}

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Bindings:
    """Stands for `cuda.bindings.driver`. `refusals` maps a call's name to the error that it gives."""

    def __init__(self):
        self.driver, self.calls, self.refusals = Driver(), [], {}

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(real, name)

        def call(*arguments):
            self.calls.append((name, arguments))
            if name in self.refusals:
                return getattr(real.CUresult, self.refusals[name]), None
            result = getattr(self.driver, name)(*arguments)
            return (real.CUresult.CUDA_SUCCESS, *([] if result is None else [result]))

        return call


class Driver:
    """Each process sees one GPU, as number 0. With `peers_read_zeros`, its link to other GPUs is silently broken."""

    def __init__(self):
        self.peers_read_zeros = False
        self.handles, self.reserved, self.mapped, self.access = {}, {}, {}, {}
        self.retained = 0
        self._numbers = itertools.count(1)
        self._thread = threading.local()

    @property
    def holds_nothing(self):
        return not (self.handles or self.reserved or self.mapped or self.retained)

    def cuInit(self, flags):
        assert flags == 0

    def cuDeviceGet(self, ordinal):
        assert ordinal == 0
        return real.CUdevice(ordinal)

    def cuDeviceGetAttribute(self, attribute, device):
        assert isinstance(attribute, real.CUdevice_attribute) and int(device) == 0
        return 1

    def cuDevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return real.CUcontext(1)

    def cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    def cuCtxPushCurrent(self, context):
        self._thread.context = context

    def cuCtxPopCurrent(self):
        return vars(self._thread).pop("context")

    def cuMemAlloc(self, size_bytes):
        address = self._reserve(size_bytes, mmap.PROT_READ | mmap.PROT_WRITE)
        return real.CUdeviceptr(address)

    def cuMemFree(self, address):
        self.cuMemAddressFree(address, self.reserved[int(address)])

    def cuMemGetAllocationGranularity(self, wanted, option):
        return GRANULARITY

    def cuMemCreate(self, size_bytes, wanted, flags):
        assert size_bytes and not size_bytes % GRANULARITY and flags == 0
        assert wanted.type == real.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        assert wanted.requestedHandleTypes == _FD
        self._require_own_gpu(wanted.location)
        os.ftruncate(fd := os.memfd_create("stand-in-gpu"), size_bytes)
        return self._handle(fd)

    def cuMemExportToShareableHandle(self, handle, kind, flags):
        assert (kind, flags) == (_FD, 0)
        return os.dup(self.handles[int(handle)])

    def cuMemImportFromShareableHandle(self, fd, kind):
        assert kind == _FD
        if not self.peers_read_zeros:
            return self._handle(os.dup(fd))
        os.ftruncate(zeros := os.memfd_create("stand-in-zeros"), os.fstat(fd).st_size)
        return self._handle(zeros)

    def cuMemRelease(self, handle):
        os.close(self.handles.pop(int(handle)))

    def cuMemAddressReserve(self, size_bytes, alignment, hint, flags):
        assert not size_bytes % mmap.PAGESIZE and flags == 0
        return real.CUdeviceptr(self._reserve(size_bytes, 0))

    def cuMemAddressFree(self, address, size_bytes):
        assert self._thread.context and int(address) not in self.mapped
        assert self.reserved.pop(int(address)) == size_bytes
        _libc.munmap(int(address), size_bytes)

    def cuMemMap(self, address, size_bytes, offset, handle, flags):
        fd, address = self.handles[int(handle)], int(address)
        assert self.reserved[address] >= size_bytes == os.fstat(fd).st_size and address not in self.mapped
        assert offset == flags == 0
        self.mapped[address] = size_bytes
        assert _libc.mmap(address, size_bytes, 0, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) == address

    def cuMemUnmap(self, address, size_bytes):
        assert self.mapped.pop(int(address)) == size_bytes
        self.access.pop(int(address), None)
        _libc.mmap(int(address), size_bytes, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0)

    def cuMemSetAccess(self, address, size_bytes, grants, count):
        [grant] = grants
        assert count == 1 and self.mapped[int(address)] == size_bytes
        self._require_own_gpu(grant.location)
        self.access[int(address)] = _PROTECTIONS[grant.flags]
        assert not _libc.mprotect(int(address), size_bytes, _PROTECTIONS[grant.flags])

    def _handle(self, fd):
        self.handles[number := next(self._numbers)] = fd
        return real.CUmemGenericAllocationHandle(number)

    def _reserve(self, size_bytes, protection):
        assert self._thread.context
        address = _libc.mmap(0, size_bytes, protection, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        self.reserved[address] = size_bytes
        return address

    def _require_own_gpu(self, location):
        assert (location.type, location.id) == (real.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 0)
