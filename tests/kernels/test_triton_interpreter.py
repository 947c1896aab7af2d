"""The Triton kernel on host memory, under the interpreter."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import kernel_cases as cases
import numpy as np
import pytest
import seam.kernels
import torch
from hypothesis import given, settings

from kvferry.kernels.select import load
from kvferry.kernels.table import Rows


@pytest.fixture(scope="module")
def kernels():
    if torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("this process compiles for its GPU, so another runs these")
    return load("triton", torch.device("cpu"))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="with no GPU, these tests run in this process")
def test_in_another_process():
    env = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.run([sys.executable, "-m", "pytest", "-q", __file__], env=env).returncode == 0


@pytest.mark.parametrize("name", cases.CASES)
def test_named_geometries(kernels, name):
    cases.check_case(kernels, cases.CASES[name], cases.CALLS if name == "padded" else ["scatter"])


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(case=cases.cases(most_rows=10, most_items=20))
def test_any_geometry(kernels, case):
    cases.check_case(kernels, case, ["readback"])


@pytest.mark.parametrize("programs", [1, 4])
def test_wide_rows_in_fewer_segments_than_steps(kernels, monkeypatch, programs):
    seam.kernels.set_busy_programs(monkeypatch, programs)
    cases.check_case(kernels, cases.CASES["wide"], ["readback"])


def test_staging(kernels):
    cases.check_staging(kernels)


def test_readback_loads_the_target(kernels):
    cases.check_readback_loads_the_target(kernels)


def test_offsets_past_4_gib(kernels):
    cases.check_far_offsets(kernels, cases.mapping(cases.FAR_BYTES))


@pytest.mark.parametrize("width", [7, 20, 48])
def test_no_access_outside_the_rows(kernels, width):
    cases.check_stays_inside_rows(kernels, width, ["readback"])


def test_indices_that_would_wrap_are_refused(kernels):
    pages = cases.one_lane(cases.noise(8), 0, (0, 0, 0, 1), width=8, blocks=[0], block_rows=2**31)
    with pytest.raises(ValueError, match="fewer than 1073741824 rows"):
        kernels.digest(pages, Rows(0, 2**31, 2**31))


def test_made_in_inference_mode_and_used_outside_it_with_numpy_integers(kernels):
    with torch.inference_mode():
        made = load("triton", torch.device("cpu"))
    cases.check_case(made, cases.Case((cases.Lane(1, 8),), Rows(*np.array([2, 7, 4]))), ["digest"])


def test_threads_take_turns(kernels):
    names = ["padded", "many tiles", "one huge cell"]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: cases.check_case(kernels, cases.CASES[name], ["scatter"]), names))
