"""Kernels follow raw addresses, so a bad table or call must be refused before a byte moves."""

import kernel_cases as cases
import numpy as np
import pytest
import torch

from kvferry.kernels.select import load
from kvferry.kernels.table import MAX_BLOCKS, MAX_DIGESTS, MAX_LANES, Column, Pages, Rows, Table

LANE = [4096, 64, 16, 8, 2, 2, 4, 2, 0]  # 4 blocks of 4 rows fill bytes 4096 to 4352


def table(lane):
    return Table(np.array([lane]), block_rows=4, block_count=4, bounds=(4096, 4352), owner=None)


def test_a_lane_may_fill_its_memory():
    assert table(LANE).row_bytes == 16


@pytest.mark.parametrize("column", list(Column)[: Column.KEY])
@pytest.mark.parametrize("excess", [1, 2**62])
def test_a_lane_may_not_leave_its_memory(column, excess):
    lane = list(LANE)
    lane[column] += excess
    with pytest.raises(ValueError, match="lane 0 reaches outside"):
        table(lane)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [(Column.ADDRESS, 4095, "outside"), (Column.ROW_STRIDE, -16, "not negative"), (Column.HEADS, 0, "positive sizes")],
)
def test_bad_descriptors(column, value, message):
    with pytest.raises(ValueError, match=message):
        table([*LANE[:column], value, *LANE[column + 1 :]])


def repeated(pages, lanes):
    memory = pages.table.owner
    bounds = memory.data_ptr(), memory.data_ptr() + len(memory)
    many = Table(pages.table.lanes.repeat(lanes, 0), block_rows=4, block_count=2, bounds=bounds, owner=memory)
    return Pages(many, pages.blocks)


BAD_PAGES = {
    "an id past the end": (lambda p: p._replace(blocks=np.array([0, 2])), "block id lies outside"),
    "a negative id": (lambda p: p._replace(blocks=np.array([0, -1])), "block id lies outside"),
    "too few blocks": (lambda p: p._replace(blocks=p.blocks[:1]), "do not hold"),
    "a late first row": (lambda p: p._replace(first=1), "do not hold"),
    "a negative first row": (lambda p: p._replace(first=-1), "do not hold"),
    "32-bit ids": (lambda p: p._replace(blocks=p.blocks.astype(np.int32)), "contiguous int64"),
    "strided ids": (lambda p: p._replace(blocks=p.blocks[::-1]), "contiguous int64"),
    "too many ids": (lambda p: p._replace(blocks=np.zeros(MAX_BLOCKS + 1, np.int64)), "block ids a side"),
    "other lanes": (lambda p: repeated(p, 2), "different lanes"),
}


@pytest.fixture(scope="module", params=["cpu", "reference", "triton"])
def kernels(request):
    if request.param == "triton" and torch.cuda.is_available():
        return load("triton", torch.device("cuda"))  # no call here gets as far as the memory
    return load(request.param, torch.device("cpu"))


@pytest.fixture
def sides():
    memories = cases.noise(128), cases.noise(128, seed=1)
    yield [cases.one_lane(m, 0, (64, 16, 0, 1), width=16, blocks=[1, 0], block_rows=4) for m in memories]
    assert torch.equal(memories[1], cases.noise(128, seed=1))


@pytest.mark.parametrize("name", BAD_PAGES)
def test_bad_pages(kernels, sides, name):
    spoil, message = BAD_PAGES[name]
    source, target = sides
    for call in cases.CALLS[1:]:
        for pair in ((spoil(source), target), (source, spoil(target))):
            with pytest.raises(ValueError, match=message):
                cases.call(kernels, call, *pair, Rows(0, 8, 4))


@pytest.mark.parametrize("rows", [Rows(-1, 4, 4), Rows(4, 3, 4), Rows(0, 4, 0), Rows(2**32 - 1, 2**32 + 1, 4)])
def test_bad_rows(kernels, sides, rows):
    for call in cases.CALLS:
        with pytest.raises(ValueError, match="bad row range"):
            cases.call(kernels, call, *sides, rows)


def test_too_much_for_one_call(kernels, sides):
    with pytest.raises(ValueError, match=f"{MAX_LANES} lanes"):
        kernels.digest(repeated(sides[0], MAX_LANES + 1), Rows(0, 1, 1))
    with pytest.raises(ValueError, match=f"{MAX_DIGESTS} digests"):
        kernels.digest(sides[0], Rows(0, MAX_DIGESTS + 1, 1))
