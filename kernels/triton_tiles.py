"""Which compiled variant of the Triton kernel each lane takes, and on what grid."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from kvferry.kernels.table import Column, Int64s, Table

INDEX_LIMIT = 1 << 30
"""The kernel's indices are 32-bit. Below this, the sum of any two of them fits."""

BUSY_PROGRAMS = 1024
"""About eight for each multiprocessor of a large GPU. A launch of wide rows with fewer splits the rows."""

_WIDE_BYTES = 2048


class Tile(NamedTuple):
    """The kernel's compile-time arguments: bytes in an access, and the rows and words that a program takes at once."""

    unit: int
    rows: int
    words: int


# For narrow rows and for wide ones. These sizes follow from a program's 128 threads; no GPU has timed them.
TILES = (Tile(16, 32, 32), Tile(16, 1, 512), Tile(4, 32, 16), Tile(4, 1, 512), Tile(1, 32, 16), Tile(1, 1, 256))


class Launch(NamedTuple):
    """Lanes that share a tile: `lanes` of them from `first` in the launch order, and the largest one's size."""

    tile: Tile
    first: int
    lanes: int
    heads: int
    width: int

    def grid(self, tokens: int) -> tuple[int, int, int]:
        tiles = -(-tokens * self.heads // self.tile.rows)
        steps = -(-self.width // (8 * self.tile.words))
        segments = min(steps, -(-BUSY_PROGRAMS // (tiles * self.lanes))) if self.tile.rows == 1 else 1
        return tiles, self.lanes, segments


def plan(source: Table, target: Table) -> tuple[Int64s, list[Launch]]:
    """The lane numbers in launch order, and the launches. Most tables need one."""
    return _plan(source.lanes.tobytes(), target.lanes.tobytes())


@functools.lru_cache(maxsize=128)  # by value, so that it keeps no table's memory alive
def _plan(*descriptors: bytes) -> tuple[Int64s, list[Launch]]:
    source, target = (np.frombuffer(side, np.int64).reshape(-1, len(Column)) for side in descriptors)
    width = source[:, Column.ITEMS] * source[:, Column.ITEM_BYTES]
    unit = np.minimum(_unit(source), _unit(target))
    choice = np.select([unit == 16, unit == 4], [0, 2], 4) + (width > _WIDE_BYTES)
    order = np.argsort(choice, kind="stable")
    launches, first = [], 0
    for number, tile in enumerate(TILES):
        chosen = choice == number
        if lanes := int(chosen.sum()):
            launches.append(
                Launch(tile, first, lanes, int(source[chosen, Column.HEADS].max()), int(width[chosen].max()))
            )
            first += lanes
    return order, launches


def _unit(lanes: Int64s) -> Int64s:
    """The widest access that is aligned everywhere in each lane, and never leaves a row."""
    items, item_bytes, item_stride = (lanes[:, c] for c in (Column.ITEMS, Column.ITEM_BYTES, Column.ITEM_STRIDE))
    dense = (items == 1) | (item_stride == item_bytes)
    offsets = np.bitwise_or.reduce(lanes[:, : Column.ITEM_STRIDE], axis=1)
    offsets |= np.where(dense, items * item_bytes, item_bytes | item_stride)
    return np.select([dense & (offsets % 16 == 0), offsets % 4 == 0], [16, 4], 1)
