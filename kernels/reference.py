"""The reference back end: one row of one lane at a time, in NumPy. The others must match it bit for bit."""

from __future__ import annotations

import ctypes

import numpy as np
import numpy.typing as npt

from kvferry.kernels.formula import GOLDEN, mix, word_keys
from kvferry.kernels.table import Column, Digests, Pages, Rows, check


class ReferenceKernels:
    """Plain and slow, for host memory. Stateless and thread-safe."""

    name = "reference"

    def digest(self, source: Pages, rows: Rows, *, by_head: bool = False) -> Digests:
        check(rows, source, by_head=by_head)
        return _walk(source, None, rows, by_head)

    def gather(self, source: Pages, target: Pages, rows: Rows) -> Digests:
        return self.scatter(source, target, rows, readback=False)

    def scatter(self, source: Pages, target: Pages, rows: Rows, *, readback: bool, by_head: bool = False) -> Digests:
        check(rows, source, target, by_head=by_head)
        stored = _walk(source, target, rows, by_head)
        return _walk(target, None, rows, by_head) if readback else stored


def _walk(source: Pages, target: Pages | None, rows: Rows, by_head: bool) -> Digests:
    """Digest the source, copying it to the target if there is one."""
    lanes = []
    for lane, (heads, key) in enumerate(source.table.lanes[:, [Column.HEADS, Column.KEY]].tolist()):
        digests = np.zeros((rows.cells, heads), np.uint64)
        for index, token in enumerate(range(rows.start, rows.stop)):
            values = _view(source, lane, index).copy()
            if target is not None:
                _view(target, lane, index)[...] = values
            digests[token // rows.cell - rows.start // rows.cell] += _digest_heads(
                values.reshape(heads, -1), key + token
            )
        lanes.append(digests if by_head else digests.sum(axis=1, keepdims=True))
    return np.hstack(lanes)


def _view(pages: Pages, lane: int, index: int) -> npt.NDArray[np.uint8]:
    """The call's `index`-th row of a lane where it lies, as [head, item, byte]."""
    descriptor = pages.table.lanes[lane].tolist()
    address, block_stride, row_stride, head_stride, item_stride, heads, items, item_bytes, _ = descriptor
    position, row = divmod(int(pages.first) + index, pages.table.block_rows)
    address += int(pages.blocks[position]) * block_stride + row * row_stride
    span = (heads - 1) * head_stride + (items - 1) * item_stride + item_bytes
    memory = memoryview((ctypes.c_uint8 * span).from_address(address))
    return np.ndarray((heads, items, item_bytes), np.uint8, memory, strides=(head_stride, item_stride, 1))


def _digest_heads(values: npt.NDArray[np.uint8], first_place: int) -> Digests:
    """The digests of [head, byte], where `first_place` is buffer << 48 | head << 32 | token for the first head."""
    heads, width = values.shape
    padded = np.zeros((heads, -(-width // 8) * 8), np.uint8)
    padded[:, :width] = values
    x = padded.view("<u8") ^ word_keys(padded.shape[1] // 8)
    sums = ((x & np.uint64(0xFFFFFFFF)) * (x >> np.uint64(32)) + x).sum(axis=1, dtype=np.uint64)
    places = np.uint64(first_place) + (np.arange(heads, dtype=np.uint64) << np.uint64(32))
    return mix(sums + places * np.uint64(GOLDEN))
