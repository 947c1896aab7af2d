"""The Triton kernel on a GPU."""

import kernel_cases as cases
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from kernel_cases import Case, Lane, Layout, Side

from kvferry.kernels.select import load
from kvferry.kernels.table import MAX_LANES, Rows

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

LARGE = {
    "recurrent state": cases.STATE,
    "one row of 4 MiB": Case((Lane(1, 1 << 20, 4),), Rows(0, 1, 1), Layout(block_rows=1), Layout(block_rows=1)),
    "too many wide rows to split": Case((Lane(2, 2056),), Rows(0, 600, 16)),
    "the most lanes and digests": Case(tuple(Lane(1, 8, buffer=n) for n in range(MAX_LANES)), Rows(0, 64, 1)),
}


@pytest.fixture(scope="module")
def kernels():
    return load("auto", torch.device("cuda"))


@pytest.mark.parametrize("name", cases.CASES | LARGE)
def test_named_geometries(kernels, name):
    cases.check_case(kernels, (cases.CASES | LARGE)[name], device="cuda")


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(case=cases.cases(most_rows=40, most_items=600))
def test_any_geometry(kernels, case):
    cases.check_case(kernels, case, device="cuda")


def test_staging(kernels):
    cases.check_staging(kernels, "cuda")


def test_readback_loads_the_target(kernels):
    cases.check_readback_loads_the_target(kernels, "cuda")


def test_offsets_past_4_gib(kernels):
    if torch.cuda.mem_get_info()[0] < 1.1 * cases.FAR_BYTES:
        pytest.skip("needs 5 GiB of free device memory")
    cases.check_far_offsets(kernels, torch.empty(cases.FAR_BYTES, dtype=torch.uint8, device="cuda"))


def test_a_call_allocates_and_compiles_nothing(kernels, monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    for case in cases.CASES.values():
        source, target = (Side(case, side, np.random.default_rng(0), "cuda") for side in (case.source, case.target))
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        cases.call(kernels, "readback", source.pages, target.pages, case.rows)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert not compiled


def test_a_call_queues_behind_the_current_stream_and_does_not_wait(kernels):
    case, rng = cases.CASES["nhd"], np.random.default_rng(0)
    source, target = Side(case, case.source, rng, "cuda"), Side(case, case.target, rng, "cuda")
    data = source.memory.clone()
    source.memory.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)  # noqa: SLF001
        source.memory.copy_(data)
        digests = kernels.scatter(source.pages, target.pages, case.rows, readback=True)
        assert not stream.query()
    stream.synchronize()
    assert digests.tolist() == cases.expected_digests(case, source)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_that_is_not_the_current_one():
    case = cases.CASES["nhd"]
    source = Side(case, case.source, np.random.default_rng(0), "cuda:1")
    digests = load("auto", torch.device("cuda:1")).digest(source.pages, case.rows)
    torch.cuda.synchronize(1)
    assert digests.tolist() == cases.expected_digests(case, source)
    assert torch.cuda.current_device() == 0
