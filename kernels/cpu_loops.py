"""The loops of the CPU back end, which numba compiles into one function.

A *piece* is a run of one lane's rows that stays inside one source block, one target block and one cell. `walk` cuts a
call into pieces, `_piece` visits each row of one, and `_row` moves and sums a row a cache line at a time.

Addresses, sizes and indices are int64, and digests uint64. Mixing the two gives a float, so each crossing is a cast.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64

from kvferry.kernels import cpu_intrinsics as cpu
from kvferry.kernels import formula
from kvferry.kernels.cpu_intrinsics import LINE_BYTES, inline
from kvferry.kernels.cpu_prefetch import PLAN_LINES, Ahead, Shape, make_plan, prefetch_line, prefetch_rest
from kvferry.kernels.table import Digests, Int64s

# What to do with a row: sum it; sum it and store it, through the cache or past it; or store it and sum the target.
DIGEST, STORE, STREAM, READBACK = range(4)

_GOLDEN, _MIX_FIRST, _MIX_SECOND = map(np.uint64, (formula.GOLDEN, formula.MIX_FIRST, formula.MIX_SECOND))
_KEYS = formula.word_keys(1024)  # wider rows compute the rest as they go
_KEYED_BYTES = _KEYS.nbytes
_PIECE_BYTES = 32 << 10  # so that a piece and the next, on both sides, fit any second-level cache
_WIDE_AHEAD_BYTES = 4096


class _Lane(NamedTuple):
    """A descriptor in registers: the fields of `Column`, in order."""

    address: int
    block_stride: int
    row_stride: int
    head_stride: int
    item_stride: int
    heads: int
    items: int
    item_bytes: int
    key: int


class _Side(NamedTuple):
    lanes: Int64s
    blocks: Int64s
    block_rows: int
    first: int


def walk(
    mode: int,
    source_lanes: Int64s,
    source_blocks: Int64s,
    source_block_rows: int,
    source_first: int,
    target_lanes: Int64s,
    target_blocks: Int64s,
    target_block_rows: int,
    target_first: int,
    start: int,
    stop: int,
    cell: int,
    digests: Digests,
    by_head: int,
    first_lane: int,
    stop_lane: int,
) -> None:
    """Add some lanes of a checked call to `digests`. The arguments are flat because numba unpacks those fastest."""
    source = _Side(source_lanes, source_blocks, source_block_rows, source_first)
    target = _Side(target_lanes, target_blocks, target_block_rows, target_first)
    count, most_rows = stop - start, _PIECE_BYTES
    for lane in range(first_lane, stop_lane):
        one = _lane(source, lane)
        most_rows = min(most_rows, max(1, _PIECE_BYTES // (one.heads * one.items * one.item_bytes)))

    first_column = 0
    for lane in range(first_lane):
        first_column += _lane(source, lane).heads if by_head else 1

    source_plan, target_plan = cpu.stack_words(PLAN_LINES), cpu.stack_words(PLAN_LINES)
    source_shape = target_shape = Shape(0, 0, 0, 0, 0)
    source_lines = target_lines = 0

    index = 0
    while index < count:
        rows = min(most_rows, count - index, cell - (start + index) % cell, _room(source, index), _room(target, index))
        sums = int64(digests[(start + index) // cell - start // cell].ctypes.data) + 8 * first_column
        for lane in range(first_lane, stop_lane):
            # Lanes come innermost, so the next piece nearly always has this one's shape.
            next_lane, next_index = (lane + 1, index) if lane + 1 < stop_lane else (first_lane, index + rows)
            source_ahead = target_ahead = Ahead(0, 0, 0)
            if next_index < count:
                shape = _shape(_lane(source, next_lane), rows)
                if shape != source_shape:
                    source_shape, source_lines = shape, make_plan(source_plan, shape)
                source_ahead = Ahead(_locate(source, next_lane, next_index), source_plan, source_lines)
                address = _locate(target, next_lane, next_index)
                if _mode_for(mode, _lane(target, next_lane), address) in (STORE, READBACK):  # these read the line first
                    shape = _shape(_lane(target, next_lane), rows)
                    if shape != target_shape:
                        target_shape, target_lines = shape, make_plan(target_plan, shape)
                    target_ahead = Ahead(address, target_plan, target_lines)

            work = (source, target, lane, index, rows, start + index, source_ahead, target_ahead, sums, 8 * by_head)
            if mode == DIGEST:  # each branch gets its own copy of the loops, with no test of the mode left inside
                _piece(DIGEST, *work)
            elif mode == READBACK:
                _piece(READBACK, *work)
            elif _mode_for(mode, _lane(target, lane), _locate(target, lane, index)) == STREAM:
                _piece(STREAM, *work)
            else:
                _piece(STORE, *work)
            sums += 8 * (_lane(source, lane).heads if by_head else 1)
        index += rows
    if mode == STREAM:
        cpu.fence()


@inline
def _lane(side: _Side, lane: int) -> _Lane:
    d = side.lanes[lane]
    return _Lane(d[0], d[1], d[2], d[3], d[4], d[5], d[6], d[7], d[8])


@inline
def _room(side: _Side, index: int) -> int:
    """The rows from the call's `index`-th to the end of its block."""
    return side.block_rows - (side.first + index) % side.block_rows


@inline
def _locate(side: _Side, lane: int, index: int) -> int:
    """The address of the call's `index`-th row. The block id is loaded anew each time."""
    one = _lane(side, lane)
    position, row = divmod(side.first + index, side.block_rows)
    block: int = int64(cpu.load64(int64(side.blocks.ctypes.data) + 8 * position))
    return one.address + block * one.block_stride + row * one.row_stride


@inline
def _dense(lane: _Lane) -> bool:
    return lane.items == 1 or lane.item_stride == lane.item_bytes


@inline
def _shape(lane: _Lane, rows: int) -> Shape:
    return Shape(
        rows, lane.row_stride, lane.heads, lane.head_stride, lane.item_bytes * (lane.items if _dense(lane) else 1)
    )


@inline
def _mode_for(mode: int, target: _Lane, address: int) -> int:
    """Only rows of whole, aligned lines can be streamed."""
    ragged = (address | target.row_stride | target.head_stride | target.items * target.item_bytes) % LINE_BYTES
    return STORE if mode == STREAM and ragged else mode


@inline
def _piece(
    mode: int,
    source_side: _Side,
    target_side: _Side,
    lane: int,
    index: int,
    rows: int,
    token: int,
    source_ahead: Ahead,
    target_ahead: Ahead,
    sums: int,
    sums_stride: int,
) -> None:
    """Digest `rows` rows of a lane, from the call's `index`-th, whose global index is `token`.

    Each head's digest is added to the word at `sums + head * sums_stride`.
    """
    source, target = _lane(source_side, lane), _lane(target_side, lane)
    read_from, write_to = _locate(source_side, lane, index), _locate(target_side, lane, index)
    read_back_from = _locate(target_side, lane, index)
    width = source.items * source.item_bytes
    body = width - width % LINE_BYTES if _dense(source) and _dense(target) else 0
    nothing = Ahead(0, 0, 0)
    step = 0
    for row in range(rows):
        for head in range(source.heads):
            origin = read_from + row * source.row_stride + head * source.head_stride
            offset = row * target.row_stride + head * target.head_stride
            target_now = target_ahead if mode in (STORE, READBACK) else nothing
            total = _row(mode, source, target, origin, write_to + offset, body, source_ahead, target_now, step)
            if mode == READBACK:
                total = _row(DIGEST, target, target, read_back_from + offset, 0, body, nothing, nothing, 0)
            digest = _mix(total + uint64(source.key + (head << 32) + token + row) * _GOLDEN)
            cpu.store64(sums + head * sums_stride, cpu.load64(sums + head * sums_stride) + digest)
            step += min(body, _KEYED_BYTES) // LINE_BYTES
    prefetch_rest(source_ahead, step)
    prefetch_rest(target_ahead, step)


@inline
def _row(
    mode: int,
    source: _Lane,
    target: _Lane,
    origin: int,
    to: int,
    body: int,
    source_ahead: Ahead,
    target_ahead: Ahead,
    step: int,
) -> Any:
    """The sum `s` of the row at `origin`, stored at `to` as the mode says. Its first `body` bytes are whole lines."""
    sums = cpu.zero_line()
    keys = int64(_KEYS.ctypes.data)
    at = 0
    while at < min(body, _KEYED_BYTES):
        prefetch_line(source_ahead, step)
        prefetch_line(target_ahead, step)
        line = _move_line(mode, origin + at, to + at)
        if mode != READBACK:
            sums = cpu.absorb_line(sums, line, cpu.load_line(keys + at))
        at += LINE_BYTES
        step += 1
    while at < body:  # a row this wide outruns its plan, and is its own next piece
        cpu.prefetch(origin + at + _WIDE_AHEAD_BYTES)
        if mode in (STORE, READBACK):
            cpu.prefetch(to + at + _WIDE_AHEAD_BYTES)
        sums = cpu.absorb_line(sums, _move_line(mode, origin + at, to + at), cpu.line_keys(at >> 3))
        at += LINE_BYTES
    total = cpu.sum_line(sums)
    if body < source.items * source.item_bytes:
        total += _tail(mode != DIGEST, source, target, origin, to, body)
    return total


@inline
def _move_line(mode: int, origin: int, to: int) -> Any:
    line = cpu.load_line(origin)
    if mode == STREAM:
        cpu.stream_line(to, line)
    elif mode != DIGEST:
        cpu.store_line(to, line)
    return line


@inline
def _tail(store: bool, source: _Lane, target: _Lane, origin: int, to: int, at: int) -> Any:
    """The share of a row's sum from byte `at`: what is left of a contiguous row, or the whole of any other."""
    width = source.items * source.item_bytes
    run = width if _dense(source) and _dense(target) else source.item_bytes
    unit = min(run & -run, 8)  # the widest access that straddles neither two runs nor two words
    total = word = uint64(0)
    within = at
    while at < width:
        value = _move_unit(store, origin + within, to + within, unit)
        word |= value << uint64(8 * (at & 7))
        at += unit
        within += unit
        if within == run:
            origin, to, within = origin + source.item_stride, to + target.item_stride, 0
        if at & 7 == 0 or at == width:
            x = word ^ _mix(uint64((at + 7) >> 3) * _GOLDEN)
            total += (x & uint64(0xFFFFFFFF)) * (x >> uint64(32)) + x
            word = uint64(0)
    return total


@inline
def _move_unit(store: bool, origin: int, to: int, unit: int) -> Any:
    if unit == 8:
        value = cpu.load64(origin)
        if store:
            cpu.store64(to, value)
    elif unit == 4:
        value = cpu.load32(origin)
        if store:
            cpu.store32(to, value)
    elif unit == 2:
        value = cpu.load16(origin)
        if store:
            cpu.store16(to, value)
    else:
        value = cpu.load8(origin)
        if store:
            cpu.store8(to, value)
    return value


@inline
def _mix(z: Any) -> Any:
    z = (z ^ (z >> uint64(30))) * _MIX_FIRST
    z = (z ^ (z >> uint64(27))) * _MIX_SECOND
    return z ^ (z >> uint64(31))
