"""Gives a GPU's resources back off the loop, since unmapping or unpinning can wait for all of the device's work."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

log = logging.getLogger("kvferry")


class Releases:
    def __init__(self) -> None:
        self._due: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # its `put` is safe in a finalizer
        self._watches: list[weakref.finalize[..., object]] = []
        self._lock = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="kvferry-release", daemon=True)
        self._thread.start()

    def add(self, user: object, release: Callable[[], None]) -> None:
        """Call `release` once nothing refers to `user`, or at the latest in `close`."""
        with self._lock:
            if not self._closed:
                self._watches = [watch for watch in self._watches if watch.alive]
                self._watches.append(weakref.finalize(user, self._due.put, release))
                self._watches[-1].atexit = False
                return
        release()  # its maker was abandoned on a thread

    def close(self) -> None:
        """Blocks until everything is released."""
        with self._lock:
            self._closed = True
        for watch in self._watches:
            watch()
        self._due.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while (release := self._due.get()) is not None:
            try:
                release()
            except Exception as error:  # the others must still go
                log.warning("could not release some of the GPU's memory: %s", error)
            del release
