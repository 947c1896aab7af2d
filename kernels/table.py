"""The descriptor table that every back end reads, and the calls that every back end offers.

A *lane* is a range of heads of one buffer. A table has one descriptor per lane, however many blocks a
call touches: the kernel finds each row through a list of block ids. So tables are built once and reused.

    address = ADDRESS + block * BLOCK_STRIDE + row * ROW_STRIDE + head * HEAD_STRIDE + item * ITEM_STRIDE

Kernels follow raw addresses, so everything is bounds-checked here first.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

Int64s: TypeAlias = npt.NDArray[np.int64]
Digests: TypeAlias = npt.NDArray[np.uint64]

MAX_DIGESTS = 1 << 16
"""Digests that one call returns. A device back end allocates room for this many at start-up."""

MAX_LANES = 1 << 10
"""Lanes in one call."""

MAX_BLOCKS = 1 << 16
"""Block ids on each side of one call."""

CALLS_IN_FLIGHT = 3
"""Calls that may be queued on a device at once, each with host buffers of its own."""

ALIGN_BYTES = 64


class Column(IntEnum):
    """The fields of a descriptor. Addresses and strides are in bytes."""

    ADDRESS = 0
    BLOCK_STRIDE = 1
    ROW_STRIDE = 2
    HEAD_STRIDE = 3
    ITEM_STRIDE = 4
    HEADS = 5
    ITEMS = 6
    ITEM_BYTES = 7
    KEY = 8  # buffer << 48 | first head << 32, both global indices


class Table:
    """Descriptors for lanes that share one list of blocks."""

    def __init__(self, lanes: Int64s, *, block_rows: int, block_count: int, bounds: npt.ArrayLike, owner: object):
        """Check that no lane leaves `bounds`: a (first address, end address) pair for all lanes, or one for each.

        `owner` is whatever keeps that memory alive.
        """
        if lanes.dtype != np.int64 or lanes.ndim != 2 or lanes.shape[1] != len(Column) or not len(lanes):
            raise ValueError(f"descriptors must be int64 [lanes, {len(Column)}], not {lanes.dtype} {lanes.shape}")
        if block_rows < 1 or block_count < 1 or (lanes < 0).any() or (lanes[:, Column.HEADS : Column.KEY] < 1).any():
            raise ValueError("descriptors need positive sizes, and strides that are not negative")
        wide = lanes.astype(object)  # a peer chose some of these numbers, and int64 would wrap
        end = (
            wide[:, Column.ADDRESS]
            + (block_count - 1) * wide[:, Column.BLOCK_STRIDE]
            + (block_rows - 1) * wide[:, Column.ROW_STRIDE]
            + (wide[:, Column.HEADS] - 1) * wide[:, Column.HEAD_STRIDE]
            + (wide[:, Column.ITEMS] - 1) * wide[:, Column.ITEM_STRIDE]
            + wide[:, Column.ITEM_BYTES]
        )
        limits = np.asarray(bounds, dtype=np.int64).reshape(-1, 2)
        outside = (lanes[:, Column.ADDRESS] < limits[:, 0]) | (end > limits[:, 1])
        if outside.any():
            raise ValueError(f"lane {int(outside.argmax())} reaches outside its memory")
        self.lanes = np.array(lanes, order="C")
        self.block_rows = block_rows
        self.block_count = block_count
        self.owner = owner
        self.shape = self.lanes[:, Column.HEADS :].tobytes()
        self.row_bytes = int(self.lanes[:, Column.HEADS : Column.KEY].prod(axis=1).sum())
        self.heads = int(self.lanes[:, Column.HEADS].sum())

    def columns(self, *, by_head: bool) -> int:
        """The digests that a call makes for each cell."""
        return self.heads if by_head else len(self.lanes)

    def packed(self, rows: int, *, address: int, size_bytes: int, owner: object, by_buffer: bool = False) -> Table:
        """The same lanes as one dense run, [lane][row][head][item], anywhere in the given memory.

        The run is a single block, whose id is its offset over ALIGN_BYTES. With `by_buffer`, neighbouring lanes of
        one buffer lie together, as if they were one lane.
        """
        lanes = self.lanes.copy()
        lanes[:, Column.ITEM_STRIDE] = lanes[:, Column.ITEM_BYTES]
        lanes[:, Column.HEAD_STRIDE] = lanes[:, Column.ITEMS] * lanes[:, Column.ITEM_BYTES]
        lanes[:, Column.BLOCK_STRIDE] = ALIGN_BYTES
        widths = lanes[:, Column.HEADS] * lanes[:, Column.HEAD_STRIDE]
        before = np.cumsum(widths) - widths
        begins = np.diff(lanes[:, Column.KEY] >> 48, prepend=-1) != 0 if by_buffer else np.ones(len(lanes), np.bool_)
        firsts, run = np.flatnonzero(begins), np.cumsum(begins) - 1
        lanes[:, Column.ROW_STRIDE] = np.add.reduceat(widths, firsts)[run]
        lanes[:, Column.ADDRESS] = address + before[firsts][run] * (rows - 1) + before
        places = (size_bytes - rows * self.row_bytes) // ALIGN_BYTES + 1
        return Table(lanes, block_rows=rows, block_count=places, bounds=(address, address + size_bytes), owner=owner)


class Rows(NamedTuple):
    """Rows `start` to `stop` of every lane, by global index. Row r adds to the digest of cell r // cell."""

    start: int
    stop: int
    cell: int

    @property
    def cells(self) -> int:
        return (self.stop - 1) // self.cell - self.start // self.cell + 1 if self.stop > self.start else 0


class Pages(NamedTuple):
    """Where a call's rows lie: its i-th row is row (first + i) % block_rows of blocks[(first + i) // block_rows]."""

    table: Table
    blocks: Int64s
    first: int = 0


def fold(digests: Digests, rows: Rows, cell: int) -> Digests:
    """The digests of these rows, added up into cells of a multiple of their size."""
    if cell == rows.cell:
        return digests
    step = cell // rows.cell
    return np.add.reduceat(digests, [0, *range(step - rows.start // rows.cell % step, len(digests), step)])


def check(rows: Rows, source: Pages, target: Pages | None = None, *, by_head: bool = False) -> None:
    """Refuse a call that would leave its tables' memory. Every back end runs this first."""
    if not (0 <= rows.start <= rows.stop <= 1 << 32 and rows.cell > 0):
        raise ValueError(f"bad row range: {rows}")
    if len(source.table.lanes) > MAX_LANES:
        raise ValueError(f"one call takes at most {MAX_LANES} lanes")
    if rows.cells * source.table.columns(by_head=by_head) > MAX_DIGESTS:
        raise ValueError(f"one call makes at most {MAX_DIGESTS} digests")
    if target is not None and target.table.shape != source.table.shape:
        raise ValueError("the source and the target describe different lanes")
    for table, blocks, first in (source,) if target is None else (source, target):
        if blocks.dtype != np.int64 or blocks.ndim != 1 or not blocks.flags.c_contiguous:
            raise ValueError("block ids must be a contiguous int64 vector")
        if len(blocks) > MAX_BLOCKS:
            raise ValueError(f"one call takes at most {MAX_BLOCKS} block ids a side")
        if not 0 <= first < table.block_rows or first + rows.stop - rows.start > len(blocks) * table.block_rows:
            raise ValueError(f"{len(blocks)} blocks of {table.block_rows} rows do not hold {rows} from row {first}")
        ids = blocks.tolist()
        if ids and not 0 <= min(ids) <= max(ids) < table.block_count:
            raise ValueError(f"a block id lies outside 0 to {table.block_count - 1}")


class Kernels(Protocol):
    """A back end. Each call returns digests as uint64 [cells, lanes], or with `by_head` as [cells, heads of all lanes].

    On a device a call only queues work on the current stream: the result is valid once that work has
    completed, and until CALLS_IN_FLIGHT more calls have been made.
    Use one instance from one thread at a time.
    """

    name: str

    def digest(self, source: Pages, rows: Rows, *, by_head: bool = False) -> Digests:
        """Digest the rows where they lie."""

    def gather(self, source: Pages, target: Pages, rows: Rows) -> Digests:
        """Copy pages to staging that is about to be read, and digest each value as it is loaded."""

    def scatter(self, source: Pages, target: Pages, rows: Rows, *, readback: bool, by_head: bool = False) -> Digests:
        """Copy into pages, and digest what was stored.

        With `readback` the digests come from loading the target again, addressed afresh from its block
        ids. Without it each value is loaded once, and that same value is both stored and digested.
        """
