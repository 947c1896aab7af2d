"""The CPU back end."""

from __future__ import annotations

import numpy as np
from numba import njit, types, uint64

from kvferry.kernels import formula
from kvferry.kernels.cpu_intrinsics import *
from kvferry.kernels.table import Column, Digests, Pages, Rows, check

DIGEST, STORE, STREAM, READBACK = range(4)
ADDRESS, BLOCK_STRIDE, ROW_STRIDE, HEAD_STRIDE, ITEM_STRIDE, HEADS, ITEMS, ITEM_BYTES, KEY = map(int, Column)
GOLDEN, MIX_FIRST, MIX_SECOND = map(np.uint64, (formula.GOLDEN, formula.MIX_FIRST, formula.MIX_SECOND))
KEYS = formula.word_keys(1024)
inline = njit(forceinline=True, error_model="numpy", _nrt=False)


@inline
def mix(z):
    z = (z ^ (z >> uint64(30))) * MIX_FIRST
    z = (z ^ (z >> uint64(27))) * MIX_SECOND
    return z ^ (z >> uint64(31))


@inline
def piece(mode, s, t, src, dst, count, token, keys, ahead):
    total = uint64(0)
    size = s[ITEM_BYTES]
    width = s[ITEMS] * size
    dense = s[ITEM_STRIDE] == size and t[ITEM_STRIDE] == size
    body = width & -64 if dense else 0
    for row in range(count):
        for head in range(s[HEADS]):
            a = src + row * s[ROW_STRIDE] + head * s[HEAD_STRIDE]
            b = dst + row * t[ROW_STRIDE] + head * t[HEAD_STRIDE]
            sums = zero_line()
            for at in range(0, body, 64):
                prefetch(a + at + ahead)
                line = load_line(a + at)
                if mode == STREAM and b & 63 == 0:
                    stream_line(b + at, line)
                elif mode != DIGEST:
                    store_line(b + at, line)
                sums = absorb_line(sums, line, load_line(keys + at) if at < 8192 else line_keys(at >> 3))
            value = sum_line(sums)
            for at in range(body, width, 8):
                word = uint64(0)
                for k in range(at, min(at + 8, width)):
                    byte = load8(a + k // size * s[ITEM_STRIDE] + k % size)
                    if mode != DIGEST:
                        store8(b + k // size * t[ITEM_STRIDE] + k % size, byte)
                    word |= byte << uint64(8 * (k - at))
                x = word ^ mix(uint64(at // 8 + 1) * GOLDEN)
                value += (x & uint64(0xFFFFFFFF)) * (x >> uint64(32)) + x
            total += mix(value + uint64(s[KEY] + (head << 32) + token + row) * GOLDEN)
    return total


@inline
def locate(lane, blocks, block_rows, index):
    return lane[ADDRESS] + blocks[index // block_rows] * lane[BLOCK_STRIDE] + index % block_rows * lane[ROW_STRIDE]


I = types.int64
SIDE = (types.Array(I, 2, "C", readonly=True), types.Array(I, 1, "C", readonly=True), I, I)


@njit(
    types.void(I, *SIDE, *SIDE, I, I, I, uint64[::1], uint64[:, ::1]),
    nogil=True,
    cache=True,
    error_model="numpy",
    _nrt=False,
)
def walk(mode, sl, sb, sr, sf, tl, tb, tr, tf, start, stop, cell, keys, out):
    k = np.int64(keys.ctypes.data)
    for lane in range(len(sl)):
        s, t = sl[lane], tl[lane]
        i = 0
        while i < stop - start:
            n = min(stop - start - i, sr - (sf + i) % sr, tr - (tf + i) % tr, cell - (start + i) % cell)
            src, dst = locate(s, sb, sr, sf + i), locate(t, tb, tr, tf + i)
            ahead = 4096
            if mode == DIGEST:
                d = piece(DIGEST, s, t, src, dst, n, start + i, k, ahead)
            else:
                d = piece(mode, s, t, src, dst, n, start + i, k, ahead)
                if mode == READBACK:
                    d = piece(DIGEST, t, t, locate(t, tb, tr, tf + i), 0, n, start + i, k, ahead)
            out[(start + i) // cell - start // cell, lane] += d
            i += n
    fence()


class CpuKernels:
    name = "cpu"

    def digest(self, source: Pages, rows: Rows) -> Digests:
        check(rows, source)
        return _run(DIGEST, source, source, rows)

    def gather(self, source: Pages, target: Pages, rows: Rows) -> Digests:
        check(rows, source, target)
        return _run(STORE, source, target, rows)

    def scatter(self, source: Pages, target: Pages, rows: Rows, *, readback: bool) -> Digests:
        check(rows, source, target)
        return _run(READBACK if readback else STREAM, source, target, rows)


def _run(mode: int, source: Pages, target: Pages, rows: Rows) -> Digests:
    out = np.zeros((rows.cells, len(source.table.lanes)), np.uint64)
    s, t = source.table, target.table
    walk(
        mode,
        s.lanes,
        source.blocks,
        s.block_rows,
        source.first,
        t.lanes,
        target.blocks,
        t.block_rows,
        target.first,
        *rows,
        KEYS,
        out,
    )
    return out
