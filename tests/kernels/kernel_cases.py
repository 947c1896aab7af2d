"""Geometries, and the checks that every back end must pass on them, on any device."""

import ctypes
import mmap
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st
from kernel_oracle import MASK, row_digest

from kvferry.kernels.table import Pages, Rows, Table

CALLS = ("digest", "gather", "scatter", "readback")


@dataclass(frozen=True)
class Lane:
    heads: int
    items: int
    item_bytes: int = 2
    buffer: int = 3
    first_head: int = 1


@dataclass(frozen=True)
class Layout:
    order: str = "brhi"  # block, row, head, item: outermost first
    block_rows: int = 4
    first: int = 0
    padding: int = 0  # bytes after each step of every axis but the innermost
    skew: int = 0  # bytes past a 64-byte boundary


@dataclass(frozen=True)
class Case:
    lanes: tuple[Lane, ...]
    rows: Rows
    source: Layout = Layout()
    target: Layout = Layout()


LLAMA = (Lane(8, 128, buffer=0, first_head=0), Lane(8, 128, buffer=1, first_head=0))
CASES = {
    "nhd": Case(LLAMA, Rows(16, 32, 8), Layout(block_rows=8), Layout(block_rows=8)),
    "nhd to hnd, partial blocks and cells": Case(LLAMA, Rows(5, 16, 3), Layout(first=1), Layout("bhri", 6, first=5)),
    "padded": Case((Lane(2, 64),), Rows(0, 7, 4), Layout(padding=16), Layout("hbri", padding=64)),
    "unaligned": Case((Lane(2, 77, 1),), Rows(0, 7, 4), Layout(skew=3), Layout(skew=9, padding=1)),
    "aligned rows, unaligned target": Case((Lane(2, 64),), Rows(0, 5, 4), target=Layout(skew=16)),
    "scales beside values": Case((Lane(2, 128, 1), Lane(2, 1, 4, buffer=4), Lane(1, 328, buffer=5)), Rows(2, 9, 4)),
    "strided width": Case((Lane(3, 9), Lane(2, 5, 4), Lane(1, 3, 16)), Rows(0, 5, 2), Layout("bihr"), Layout("brih")),
    "odd items": Case((Lane(2, 7, 3),), Rows(0, 3, 2), target=Layout("birh")),
    "wide": Case((Lane(2, 4200, 4),), Rows(7, 8, 1), Layout(block_rows=1), Layout(block_rows=1)),
    "wide, ragged": Case((Lane(1, 2051, 4), Lane(1, 8195, 1)), Rows(0, 1, 1), Layout(block_rows=1)),
    "largest indices": Case((Lane(2, 8, buffer=2**15 - 1, first_head=2**16 - 2),), Rows(2**32 - 5, 2**32, 3)),
    "one huge cell": Case((Lane(1, 8),), Rows(9, 14, 2**40)),
    "the edge of a huge cell": Case((Lane(1, 8),), Rows(2**31 - 2, 2**31 + 3, 2**31)),
    "many tiles": Case((Lane(3, 8),), Rows(3, 70, 24), Layout(block_rows=16, first=3), Layout(block_rows=64)),
    "empty": Case(LLAMA, Rows(5, 5, 4)),
}
STATE = Case((Lane(48, 16384, 4),), Rows(0, 1, 1), Layout(block_rows=1), Layout(block_rows=1))


@st.composite
def cases(draw, *, most_rows, most_items):
    def layout():
        block_rows = draw(st.integers(1, 9))
        order = draw(st.sampled_from(["brhi", "brhi", "bhri", "hbri", "rbhi", "bhir", "ibrh"]))
        padding, skew = (draw(st.sampled_from([0, 0, 0, 64, 16, 4, 1])) for _ in range(2))
        return Layout(order, block_rows, draw(st.integers(0, block_rows - 1)), padding, skew)

    lane = st.builds(
        Lane,
        heads=st.integers(1, 4),
        items=st.integers(1, most_items) | st.sampled_from([16, 32, 64]),
        item_bytes=st.sampled_from([1, 2, 3, 4, 8]),
        buffer=st.integers(0, 2**15 - 1),
        first_head=st.integers(0, 1000),
    )
    start = draw(st.integers(0, 2**32 - most_rows))
    rows = Rows(start, start + draw(st.integers(1, most_rows)), draw(st.integers(1, 20)))
    return Case(tuple(draw(st.lists(lane, min_size=1, max_size=3))), rows, layout(), layout())


class Side:
    """Random memory laid out for a case, with spare blocks, and the offset of every byte that a call describes."""

    def __init__(self, case, layout, rng, device):
        count = case.rows.stop - case.rows.start
        used = -(-(layout.first + count) // layout.block_rows)
        blocks = rng.permutation(used + 2)[:used]
        positions = layout.first + np.arange(count)
        descriptors, self.offsets, end = [], [], 64
        for lane in case.lanes:
            sizes = {"b": used + 2, "r": layout.block_rows, "h": lane.heads, "i": lane.items}
            strides, step = {}, lane.item_bytes
            for axis in reversed(layout.order):
                strides[axis], step = step, step * sizes[axis] + layout.padding
            begin = end + layout.skew
            end = (begin + step + 127) // 64 * 64
            key = lane.buffer << 48 | lane.first_head << 32
            descriptors.append([begin, *(strides[a] for a in "brhi"), lane.heads, lane.items, lane.item_bytes, key])
            rows = blocks[positions // layout.block_rows] * strides["b"] + positions % layout.block_rows * strides["r"]
            within = (np.arange(lane.items)[:, None] * strides["i"] + np.arange(lane.item_bytes)).ravel()
            self.offsets.append(begin + rows[:, None, None] + np.arange(lane.heads)[:, None] * strides["h"] + within)

        self.before = rng.integers(0, 256, end, np.uint8)
        self.memory = torch.tensor(self.before, device=device)
        address = self.memory.data_ptr()
        assert address % 64 == 0
        lanes = np.array(descriptors)
        lanes[:, 0] += address
        bounds = address, address + end
        table = Table(lanes, block_rows=layout.block_rows, block_count=used + 2, bounds=bounds, owner=self.memory)
        self.pages = Pages(table, blocks, layout.first)

    def now(self):
        return self.memory.cpu().numpy()


def expected_digests(case, side):
    start, stop, cell = map(int, case.rows)
    cells = {token // cell: [0] * len(case.lanes) for token in range(start, stop)}
    for number, (lane, offsets) in enumerate(zip(case.lanes, side.offsets, strict=True)):
        for token, heads in enumerate(side.before[offsets], start):
            for head, data in enumerate(heads, lane.first_head):
                cells[token // cell][number] += row_digest(data.tobytes(), lane.buffer, head, token)
    return [[total & MASK for total in totals] for totals in cells.values()]


def expected_by_head(case, side):
    start, stop, cell = map(int, case.rows)
    cells = {token // cell: {} for token in range(start, stop)}
    for number, (lane, offsets) in enumerate(zip(case.lanes, side.offsets, strict=True)):
        for token, heads in enumerate(side.before[offsets], start):
            for head, data in enumerate(heads, lane.first_head):
                totals = cells[token // cell]
                totals[number, head] = totals.get((number, head), 0) + row_digest(
                    data.tobytes(), lane.buffer, head, token
                )
    return [[total & MASK for total in totals.values()] for totals in cells.values()]


def call(kernels, name, source, target, rows, by_head=False):
    """Make a call and wait for it."""
    if name == "digest":
        digests = kernels.digest(source, rows, by_head=by_head)
    elif name == "gather":
        digests = kernels.gather(source, target, rows)
    else:
        digests = kernels.scatter(source, target, rows, readback=name == "readback", by_head=by_head)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    assert digests.dtype == np.uint64
    assert digests.shape == (rows.cells, source.table.heads if by_head else len(source.table.lanes))
    return digests.tolist()


def check_case(kernels, case, calls=CALLS, device="cpu"):
    """Digests equal the oracle's, the described bytes arrive, and no other byte changes."""
    rng = np.random.default_rng(0)
    source = Side(case, case.source, rng, device)
    digests = expected_digests(case, source)
    for name in calls:
        target = Side(case, case.target, rng, device)
        wanted = target.before.copy()
        if name != "digest":
            for origins, places in zip(source.offsets, target.offsets, strict=True):
                wanted[places] = source.before[origins]
        assert call(kernels, name, source.pages, target.pages, case.rows) == digests, name
        assert np.array_equal(target.now(), wanted), name
        assert np.array_equal(source.now(), source.before), name
    name = next(name for name in ("readback", "scatter", "digest") if name in (*calls, "digest"))
    assert call(kernels, name, source.pages, target.pages, case.rows, by_head=True) == expected_by_head(case, source)


def one_lane(memory, offset, strides, *, width, blocks, heads=1, block_rows=1):
    """Pages over a uint8 tensor, for one lane of 1-byte items with key 0. The strides are block, row, head and item."""
    address = memory.data_ptr()
    lanes = np.array([[address + offset, *strides, heads, width, 1, 0]])
    bounds = address, address + len(memory)
    table = Table(lanes, block_rows=block_rows, block_count=max(blocks) + 1, bounds=bounds, owner=memory)
    return Pages(table, np.array(blocks))


def noise(size, device="cpu", seed=0):
    return torch.tensor(np.random.default_rng(seed).integers(0, 256, size, np.uint8), device=device)


def to_bytes(tensor):
    return tensor.cpu().numpy().tobytes()


def mapping(size):
    """Memory that takes no room until it is touched."""
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    return torch.from_numpy(np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | no_reserve), np.uint8))


def check_staging(kernels, device="cpu"):
    """Pages to a packed run in the middle of a ring, and on to pages of another layout."""
    case = CASES["scales beside values"]
    rng = np.random.default_rng(0)
    source, target = Side(case, case.source, rng, device), Side(case, Layout("bhri", 3, first=2), rng, device)
    ring = noise(1 << 14, device)
    before, run = to_bytes(ring), b"".join(source.before[offsets].tobytes() for offsets in source.offsets)
    packed = source.pages.table.packed(7, address=ring.data_ptr(), size_bytes=len(ring), owner=ring)
    slot = Pages(packed, np.array([5]))

    assert call(kernels, "gather", source.pages, slot, case.rows) == expected_digests(case, source)
    assert to_bytes(ring) == before[:320] + run + before[320 + len(run) :]
    assert call(kernels, "readback", slot, target.pages, case.rows) == expected_digests(case, source)
    assert b"".join(target.now()[offsets].tobytes() for offsets in target.offsets) == run


def check_readback_loads_the_target(kernels, device="cpu"):
    """A target whose items all share one byte cannot hold the row. Only reading it back shows that."""
    data, landing = noise(64, device), noise(64, device, seed=1)
    source = one_lane(data, 0, (0, 0, 0, 1), width=64, blocks=[0])
    target = one_lane(landing, 0, (0, 0, 0, 0), width=64, blocks=[0])
    assert call(kernels, "scatter", source, target, Rows(0, 1, 1)) == [[row_digest(to_bytes(data), 0, 0, 0)]]
    seen = call(kernels, "readback", source, target, Rows(0, 1, 1))
    assert seen == [[row_digest(to_bytes(landing[:1]) * 64, 0, 0, 0)]]


FAR_BYTES = (9 << 29) + 4096


def check_far_offsets(kernels, memory):
    """Each stride in turn carries a row past 2 GiB and another past 4 GiB, of FAR_BYTES of `memory`."""
    step = 9 << 28
    geometries = [
        ((1 << 20, 0, 0, 1), {"blocks": [0, step >> 20, step >> 19]}, 3),
        ((0, step, 0, 1), {"blocks": [0], "block_rows": 3}, 3),
        ((0, 0, step, 1), {"blocks": [0], "heads": 3}, 1),
    ]
    for seed, (strides, sizes, tokens) in enumerate(geometries):
        data = noise(3 * 128, memory.device, seed).view(3, 128)
        for k in range(3):
            memory[k * step :][:128] = data[k]
        source, target = (one_lane(memory, offset, strides, width=128, **sizes) for offset in (0, 1024))
        digest = sum(row_digest(to_bytes(data[k]), 0, k // tokens, k % tokens) for k in range(3)) & MASK
        assert call(kernels, "readback", source, target, Rows(0, tokens, 4)) == [[digest]]
        assert all(torch.equal(memory[k * step + 1024 :][:128], data[k]) for k in range(3))

    row = bytes(int(memory[k * step]) for k in range(3))
    source, target = (one_lane(memory, offset, (0, 0, 0, step), width=3, blocks=[0]) for offset in (0, 2048))
    assert call(kernels, "readback", source, target, Rows(0, 1, 1)) == [[row_digest(row, 0, 0, 0)]]
    assert bytes(int(memory[k * step + 2048]) for k in range(3)) == row


def check_stays_inside_rows(kernels, width, calls=CALLS):
    """Rows touch pages that fault on any access, on either side, and the source is read-only."""
    page = mmap.PAGESIZE
    memory = mapping(5 * page)
    memory.copy_(noise(5 * page))
    mprotect = ctypes.CDLL(None).mprotect
    for number, protection in ((0, 0), (1, mmap.PROT_READ), (2, 0), (4, 0)):
        assert mprotect(ctypes.c_void_p(memory.data_ptr() + number * page), ctypes.c_size_t(page), protection) == 0
    source, target = (one_lane(memory, n * page, (page - width, 0, 0, 1), width=width, blocks=[1, 0]) for n in (1, 3))
    rows = [to_bytes(memory[at : at + width]) for at in (2 * page - width, page)]
    for name in calls:
        expected = [[row_digest(row, 0, 0, token)] for token, row in enumerate(rows)]
        assert call(kernels, name, source, target, Rows(0, 2, 1)) == expected
