"""The window blocks of a request that holds only those which it can still read. The rest of its tables are holes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest

from kvferry.engine.extent import HOLE
from kvferry.engine.layout.buffers import Group
from kvferry.engine.reuse.allocator import Allocator
from kvferry.engine.reuse.sealed import SealedList


class TrimmedWindow:
    """One window group of one request.

    Once a request has been sent, no block ahead of its valid prefix may move: the send will look for its rows there.
    """

    def __init__(self, group: Group, block_tokens: int, table: SealedList, blocks: Allocator) -> None:
        self._group, self._size, self._table, self._blocks = group, block_tokens, table, blocks
        self._trimmed = 0  # every block before this index is a hole, or is in `_spared`
        self._spared: list[int] = []

    def window(self, tokens: int) -> range:
        """The indices of the blocks that a request needs to resume after these tokens."""
        return self._indices(self._group.rows(tokens))

    def holes(self, rows: range) -> list[int]:
        return [index for index in self._indices(rows) if self._table[index] == HOLE]

    def unwritten(self, after: int, length: int) -> list[int]:
        """The indices of the last window's blocks that lie wholly after a token."""
        last = self.window(length)
        return [index for index in last[max(0, -(-after // self._size) - last.start) :] if self._table[index] != HOLE]

    def fill(self, holes: list[int], spare: list[int]) -> None:
        """With the blocks at the indices in `spare`, and then with new ones, of which enough must be available."""
        for index, origin in zip_longest(holes, spare):
            self._table.put(index, self._blocks.take() if origin is None else self._table[origin])
            if origin is not None:
                self._table.put(origin, HOLE)
        if holes:
            self._trimmed = min(self._trimmed, holes[0])

    def trim(self, valid: int, fallback: int) -> Iterator[int]:
        """Take out, and yield, the blocks before the window at `valid`, except those of the window at `fallback`."""
        first, needed = self.window(valid).start, self.window(fallback)
        passed = [*(index for index in self._spared if index < self._trimmed), *range(self._trimmed, first)]
        self._trimmed, self._spared = first, []
        for index in passed:
            if index < first and (block := self._table[index]) != HOLE:
                if index in needed:
                    self._spared.append(index)
                else:
                    self._table.put(index, HOLE)
                    yield block

    def _indices(self, rows: range) -> range:
        return range(rows.start // self._size, -(-rows.stop // self._size)) if rows else range(0)
