"""Prefetch the next piece while working on this one.

One core's bandwidth depends on how many lines it has in flight. The hardware prefetcher follows each 4 KiB page
separately, so asking for a piece's lines from eight pages in turn keeps more in flight than asking in address order:
13 GB/s against 10, and 8 with no prefetch, for shuffled 32 KiB pieces on Ice Lake. Zen 3 does best with two
pages: a scatter with `readback` takes 12% less time than with eight.

A *plan* lists the offsets of a piece's lines in that order. The pieces of a call are mostly alike and share one.
"""

from __future__ import annotations

from typing import NamedTuple

from llvmlite.binding import get_host_cpu_name
from numba import int64, uint64

from kvferry.kernels.cpu_intrinsics import LINE_BYTES, inline, load64, prefetch, store64

PLAN_LINES = 1024
"""Only this many lines at the start of a piece are planned."""

_STREAMS = 2 if get_host_cpu_name().startswith("znver") else 8
_PAGE_BYTES = 4096


class Shape(NamedTuple):
    """A piece: `rows` by `heads` runs of `width` bytes."""

    rows: int
    row_stride: int
    heads: int
    head_stride: int
    width: int


class Ahead(NamedTuple):
    """The next piece's address, and where its plan lies."""

    address: int
    plan: int
    lines: int


@inline
def make_plan(plan: int, shape: Shape) -> int:
    """Write a plan for `shape` to the PLAN_LINES words at `plan`, and return its length."""
    outers, outer_stride, inners, inner_stride, run = shape
    if outer_stride < inner_stride:
        outers, outer_stride, inners, inner_stride = inners, inner_stride, outers, outer_stride
    if inner_stride == run:
        run, inners = run * inners, 1
    if inners == 1 and outer_stride == run:
        run, outers = run * outers, 1
    lines = min(outers * inners * -(-run // LINE_BYTES), PLAN_LINES)
    span = (outers - 1) * outer_stride + (inners - 1) * inner_stride + run
    streams = max(1, min(span // _PAGE_BYTES, _STREAMS, lines))
    lines -= lines % streams

    # Deal the lines out: the first stream takes slots 0, streams, 2 * streams..., the second starts from slot 1.
    slot = stream = 0
    for outer in range(outers):
        for inner in range(inners):
            for at in range(0, run, LINE_BYTES):
                store64(plan + 8 * slot, uint64(outer * outer_stride + inner * inner_stride + at))
                slot += streams
                if slot >= lines:
                    slot = stream = stream + 1
                    if stream == streams:
                        return lines
    return lines


@inline
def prefetch_line(ahead: Ahead, step: int) -> None:
    if step < ahead.lines:
        prefetch(ahead.address + int64(load64(ahead.plan + 8 * step)))


@inline
def prefetch_rest(ahead: Ahead, first_step: int) -> None:
    for step in range(first_step, ahead.lines):
        prefetch_line(ahead, step)
