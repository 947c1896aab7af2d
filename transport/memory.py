"""Memory that a local peer can map: a sealed memfd, on huge pages where the kernel grants them.

A memfd has no name to leave behind and does not count against /dev/shm. Its size is sealed, so a
mapping of it never meets SIGBUS.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import weakref
from typing import Any, Self

import numpy as np
import numpy.typing as npt

HUGE_PAGE_BYTES = 2 << 20

_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # Linux 6.1: makes huge pages even where shmem_enabled says "never"
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class SharedMemory:
    """A mapped memfd. It is unmapped when the last array or table that refers to it is gone."""

    def __init__(self, fd: int, *, writable: bool) -> None:
        """Map the whole of `fd`, and take it over."""
        try:
            self.size_bytes = os.fstat(fd).st_size
            if fcntl.fcntl(fd, fcntl.F_GET_SEALS) & _SEALS != _SEALS:
                raise OSError("shared memory whose size is not sealed could vanish under a copy")
            # The mmap module can't choose an address, and huge pages need an aligned one.
            span = self.size_bytes + HUGE_PAGE_BYTES
            area = _map(0, span, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        except OSError:
            os.close(fd)
            raise
        weakref.finalize(self, _release, area, span, fd).atexit = False
        self.fd = fd
        self.writable = writable
        self.address = area + -area % HUGE_PAGE_BYTES
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        _map(self.address, self.size_bytes, protection, mmap.MAP_SHARED | _MAP_FIXED, fd)

    @classmethod
    def create(cls, size_bytes: int, name: str) -> Self:
        """Zeroed memory, which takes no space until it is touched or committed."""
        fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.fchmod(fd, 0o400)  # or a peer could open its read-only descriptor anew, for writing
            os.ftruncate(fd, size_bytes)
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS | fcntl.F_SEAL_SEAL)
        except OSError as error:
            os.close(fd)
            raise _shortage(size_bytes, error) from None
        return cls(fd, writable=True)

    def commit(self, size_bytes: int) -> None:
        """Back the first `size_bytes` now, so that a shortage is an error here and not a stall in a transfer."""
        huge_bytes = size_bytes - size_bytes % HUGE_PAGE_BYTES
        try:
            for offset in range(0, huge_bytes, HUGE_PAGE_BYTES):
                os.posix_fallocate(self.fd, offset, 1)  # the kernel collapses only ranges that have a page
            _libc.madvise(self.address, huge_bytes, _MADV_COLLAPSE)  # a refusal only costs speed
            os.posix_fallocate(self.fd, 0, size_bytes)
        except OSError as error:
            raise _shortage(size_bytes, error) from None

    def open_read_only(self) -> int:
        """A new descriptor, through which the memory can't be written."""
        return os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY | os.O_CLOEXEC)

    @property
    def array(self) -> npt.NDArray[np.uint8]:
        return np.asarray(self)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self.size_bytes,), "typestr": "|u1", "data": (self.address, not self.writable)}


def _shortage(size_bytes: int, error: OSError) -> OSError:
    return OSError(error.errno, f"can't make {size_bytes:,} bytes of shared memory: {error.strerror}")


def _map(address: int, size_bytes: int, protection: int, flags: int, fd: int) -> int:
    mapped: int = _libc.mmap(address, size_bytes, protection, flags, fd, 0)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), f"can't map {size_bytes:,} bytes: {os.strerror(ctypes.get_errno())}")
    return mapped


def _release(address: int, size_bytes: int, fd: int) -> None:
    _libc.munmap(address, size_bytes)
    os.close(fd)
