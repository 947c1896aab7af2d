"""Which process may fill a pool whose memory stays shared across a fork."""

from __future__ import annotations

import fcntl
import os
import weakref


class Ownership:
    """Each process has its own copy of the allocator, so two of them would hand out the same blocks.

    The owner holds a POSIX lock, which a child does not inherit and which ends with its process.
    """

    def __init__(self) -> None:
        self._fd = os.memfd_create("kvferry-owner", os.MFD_CLOEXEC)
        self._pid: int | None = None
        weakref.finalize(self, os.close, self._fd).atexit = False

    def claim(self) -> bool:
        """Become the owner, or raise RuntimeError. True if this process has just taken over from another."""
        if self._pid == os.getpid():
            return False
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise RuntimeError(
                "this pool's memory is shared with another process since a fork, and that process keeps KV in it; "
                "allocate a new pool in this process"
            ) from None
        self._pid, owned_before = os.getpid(), os.fstat(self._fd).st_size > 0
        os.ftruncate(self._fd, 1)
        return owned_before
