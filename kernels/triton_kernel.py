"""The Triton kernel. One program moves and digests a tile of one lane: ROWS rows, WORDS words at a time.

The grid is (tiles down a lane's (token, head) rows, lanes, segments across a row). Everything but a few 32-bit
numbers comes from one int64 vector, `call`:

    global index of the first token | each lane's first column of digests | lane numbers, in launch order | two sides

where the source side comes first, and a side is its descriptors followed by its block ids.
Indices are 32-bit, and widen before they meet a stride.
"""

# Triton reads a parameter's annotation as its type on the device, so these functions can't carry Python's.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from kvferry.kernels import formula
from kvferry.kernels.table import Column

_GOLDEN = tl.constexpr(formula.GOLDEN)
_MIX_FIRST = tl.constexpr(formula.MIX_FIRST)
_MIX_SECOND = tl.constexpr(formula.MIX_SECOND)
_COLUMNS = tl.constexpr(len(Column))
_ADDRESS, _BLOCK_STRIDE, _ROW_STRIDE, _HEAD_STRIDE, _ITEM_STRIDE, _HEADS, _ITEMS, _ITEM_BYTES, _KEY = (
    tl.constexpr(int(column)) for column in Column
)

# Triton would otherwise compile again whenever one of these is 1 or a multiple of 16.
NUMBERS = (
    "lanes_at",
    "partials_at",
    "digests_at",
    "lane_count",
    "column_count",
    "by_head",
    "count",
    "cell",
    "phase",
    "source_at",
    "source_block_rows",
    "source_first",
    "target_at",
    "target_block_rows",
    "target_first",
    "store",
)


@triton.jit(do_not_specialize=NUMBERS)
def move(
    call,
    sums,
    lanes_at,
    partials_at,
    digests_at,
    lane_count,
    column_count,
    by_head,
    count,
    cell,
    phase,
    source_at,
    source_block_rows,
    source_first,
    target_at,
    target_block_rows,
    target_first,
    store,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
):
    """Add the source's digests to `sums`, which starts as zeros, and if `store` copy each loaded value to the target.

    The call's i-th token belongs to cell (phase + i) // cell. UNIT is the size of an access: 16 for contiguous rows
    aligned to that, else 4 or 1. Rows may be split into segments only when ROWS is 1.
    """
    lane = tl.load(call + lanes_at + tl.program_id(1)).to(tl.int32)
    source = call + source_at + lane * _COLUMNS
    target = call + target_at + lane * _COLUMNS
    heads = tl.load(source + _HEADS).to(tl.int32)
    first_row = tl.program_id(0) * ROWS
    if first_row < count * heads:  # the grid fits the launch's largest lane
        row = first_row + tl.arange(0, ROWS)
        live = row < count * heads
        index = row // heads
        head = row % heads
        ids = call + lane_count * _COLUMNS
        origin = _locate(source, ids + source_at, source_block_rows, source_first + index, head, live)
        to = _locate(target, ids + target_at, target_block_rows, target_first + index, head, live)
        total = _move_rows(source, target, origin, to, live, store, UNIT, ROWS, WORDS)

        place = tl.load(source + _KEY) + tl.load(call) + (head.to(tl.int64) << 32) + index
        place = place.to(tl.uint64, bitcast=True) * _GOLDEN
        digest = _mix(total + place)
        if ROWS == 1:  # noqa: SIM102 (this test is made at compile time, and the next at run time)
            if tl.num_programs(2) > 1:
                partial = sums + partials_at + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
                digest = _share_of_row(partial, total, place)
        digest = tl.where(live, digest.to(tl.int64, bitcast=True), 0)

        digests = sums + digests_at + tl.load(call + 1 + lane)
        first_cell = (phase + first_row // heads) // cell
        last_cell = (phase + tl.minimum((first_row + ROWS - 1) // heads, count - 1)) // cell
        if (first_cell == last_cell) & (by_head == 0):
            tl.atomic_add(digests + first_cell * column_count, tl.sum(digest, axis=0), sem="relaxed")
        else:
            own = (phase + index) // cell * column_count + head * by_head
            tl.atomic_add(digests + own, digest, mask=live, sem="relaxed")


@triton.jit
def _locate(lane, ids, block_rows, position, head, live):
    block = tl.load(ids + position // block_rows, mask=live, other=0)
    address = tl.load(lane + _ADDRESS) + block * tl.load(lane + _BLOCK_STRIDE)
    address += (position % block_rows).to(tl.int64) * tl.load(lane + _ROW_STRIDE)
    return address + head.to(tl.int64) * tl.load(lane + _HEAD_STRIDE)


@triton.jit
def _move_rows(source, target, origin, to, live, store, UNIT: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr):
    """Each row's sum `s`, over this program's segment of it."""
    item_bytes = tl.load(source + _ITEM_BYTES).to(tl.int32)
    width = tl.load(source + _ITEMS).to(tl.int32) * item_bytes
    source_stride = tl.load(source + _ITEM_STRIDE)
    target_stride = tl.load(target + _ITEM_STRIDE)
    terms = tl.full((ROWS, WORDS), 0, tl.uint64)
    step = tl.program_id(2)
    while step * (WORDS * 8) < width:
        word = (step * WORDS + tl.arange(0, WORDS))[None, :]
        if UNIT == 16:
            # The hints, and a bound that is plainly even, let the compiler pair the words into 16-byte accesses.
            inside = live[:, None] & (word < width // 16 * 2)
            loads = tl.multiple_of(origin.to(tl.pointer_type(tl.uint64)), 16)
            value = tl.load(loads[:, None] + word, mask=inside, other=0)
            if store != 0:
                stores = tl.multiple_of(to.to(tl.pointer_type(tl.uint64)), 16)
                tl.store(stores[:, None] + word, value, mask=inside)
        else:
            inside = live[:, None] & (word * 8 < width)
            value = tl.full((ROWS, WORDS), 0, tl.uint64)
            for shift in tl.static_range(0, 8, UNIT):
                at = word * 8 + shift
                present = live[:, None] & (at < width)
                item = (at // item_bytes).to(tl.int64)
                within = at % item_bytes
                part = tl.load(_pointer(origin[:, None] + (item * source_stride + within), UNIT), mask=present, other=0)
                if store != 0:
                    tl.store(_pointer(to[:, None] + (item * target_stride + within), UNIT), part, mask=present)
                value |= part.to(tl.uint64) << (8 * shift)
        x = value ^ _mix((word + 1).to(tl.uint64) * _GOLDEN)
        terms += tl.where(inside, (x & 0xFFFFFFFF) * (x >> 32) + x, 0)
        step += tl.num_programs(2)
    return tl.sum(terms, axis=1)


@triton.jit
def _pointer(address, UNIT: tl.constexpr):
    return address.to(tl.pointer_type(tl.uint32 if UNIT == 4 else tl.uint8))


@triton.jit
def _share_of_row(partial, total, place):
    """One segment's share of mix(s + place), where s is the sum of all the segments' totals.

    Each adds its total to `partial`, and reports how that changed the mix. In whatever order they run, the changes add
    up to mix(s + place) - mix(place), so no program waits for another. Segment 0 puts back mix(place).
    """
    before = tl.atomic_add(partial, tl.sum(total.to(tl.int64, bitcast=True), axis=0), sem="relaxed")
    before = place + before.to(tl.uint64, bitcast=True)
    return _mix(before + total) - _mix(before) + tl.where(tl.program_id(2) == 0, _mix(place), 0)


@triton.jit
def _mix(z):
    z = (z ^ (z >> 30)) * _MIX_FIRST
    z = (z ^ (z >> 27)) * _MIX_SECOND
    return z ^ (z >> 31)
