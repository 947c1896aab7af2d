"""Hands out ranges of a fixed amount of staging memory."""

from __future__ import annotations

from bisect import bisect

_ALIGN_BYTES = 256
FIRST_BYTE = 2048
"""Half a page. An x86 load waits for any earlier store to the same offset of another page, and torch's tensors start
64 bytes into one: from offset 0, a scatter into them runs at 6.7 GB/s instead of 9.6."""


class Arena:
    """First fit, so that a light load keeps to the same few, cache-warm bytes."""

    def __init__(self, size_bytes: int, first_byte: int = FIRST_BYTE) -> None:
        self.size_bytes = size_bytes
        self.used_bytes = 0
        self._holes = [(first_byte, size_bytes)]
        self._taken: dict[int, int] = {}

    @property
    def free_bytes(self) -> int:
        return self.size_bytes - self.used_bytes

    def take(self, size_bytes: int) -> int | None:
        """The offset of a range of this size, or None if there is no room now."""
        size_bytes += -size_bytes % _ALIGN_BYTES
        for index, (start, stop) in enumerate(self._holes):
            if (end := start + size_bytes) <= stop:
                self._holes[index : index + 1] = [(end, stop)] if end < stop else []
                self._taken[start] = end
                self.used_bytes += size_bytes
                return start
        return None

    def give(self, start: int) -> None:
        stop = self._taken.pop(start)
        self.used_bytes -= stop - start
        left = right = bisect(self._holes, (start, stop))
        if left and self._holes[left - 1][1] == start:
            left -= 1
            start = self._holes[left][0]
        if right < len(self._holes) and self._holes[right][0] == stop:
            stop = self._holes[right][1]
            right += 1
        self._holes[left:right] = [(start, stop)]
