"""Waiting for a lock whose holder may be frozen."""

from __future__ import annotations

import errno
import fcntl
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_FORGET_S = 1.0  # a lock that nobody has tried for this long may have been free meanwhile


class Wait(NamedTuple):
    """How long to wait for a lock: while the store does not change, and in all."""

    stalled_s: float
    total_s: float


class Stall:
    """For how long a lock has been found held, so that the calls which queue behind one holder don't each wait anew."""

    def __init__(self) -> None:
        self._since_s = self._seen_s = -math.inf

    def remaining_s(self, wait_s: float) -> float:
        now_s = time.monotonic()
        return max(0.0, self._since_s + wait_s - now_s) if now_s - self._seen_s < _FORGET_S else wait_s

    def held(self, since_s: float) -> None:
        if since_s - self._seen_s >= _FORGET_S:
            self._since_s = since_s
        self._seen_s = time.monotonic()

    def clear(self) -> None:
        self._seen_s = -math.inf

    @contextmanager
    def attempt(self, wait_s: float) -> Iterator[float]:
        """For a lock that does its own waiting. Gives the time that is left for that."""
        start_s = time.monotonic()
        try:
            yield self.remaining_s(wait_s)
        except OSError as error:
            if is_busy(error):
                self.held(start_s)
            raise
        self.clear()


class FolderLock:
    """`progress` gives a value that changes while holders of the lock get on with their work."""

    def __init__(self, folder: Path, progress: Callable[[], object]) -> None:
        self._folder = folder
        self._progress = progress
        self._stall = Stall()
        self._last_progress: object = None

    @contextmanager
    def held(self, wait: Wait) -> Iterator[None]:
        with _opened(self._folder) as fd:
            deadline_s = time.monotonic() + wait.total_s
            while not _try_lock(fd):  # a blocking flock has no timeout
                if (progress := self._progress()) != self._last_progress:
                    self._last_progress = progress
                    self._stall.clear()
                self._stall.held(now_s := time.monotonic())
                if now_s >= deadline_s or not self._stall.remaining_s(wait.stalled_s):
                    raise TimeoutError(errno.EBUSY, "the store is locked, and stays so", str(self._folder))
                time.sleep(0.001)
            self._stall.clear()
            yield


@contextmanager
def locked_at_once(folder: Path) -> Iterator[None]:
    with _opened(folder) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def is_busy(error: OSError) -> bool:
    return error.errno == errno.EBUSY


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield fd
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # closing is not enough, if the host has forked meanwhile
        os.close(fd)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
