"""The numba and reference back ends against the oracle."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import kernel_cases as cases
import numpy as np
import pytest
import seam.kernels
import torch
from hypothesis import given, settings
from kernel_cases import Case, Lane, Layout, Side
from kernel_oracle import mix

from kvferry.kernels.select import load, paired
from kvferry.kernels.table import Rows


@pytest.fixture(scope="module", params=["cpu", "reference"])
def kernels(request):
    return load(request.param, torch.device("cpu"))


@pytest.fixture(scope="module")
def cpu():
    return load("cpu", torch.device("cpu"))


def test_the_oracle_mixes_as_splitmix64_does():
    assert mix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # the generator's first output from seed 0


@pytest.mark.parametrize("name", cases.CASES)
def test_named_geometries(kernels, name):
    cases.check_case(kernels, cases.CASES[name])


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(case=cases.cases(most_rows=24, most_items=70))
def test_any_geometry(kernels, case):
    cases.check_case(kernels, case)


@pytest.mark.parametrize("name", cases.CASES)
def test_two_threads_share_a_call(name, monkeypatch):
    seam.kernels.share_every_call(monkeypatch)
    with paired() as kernels:
        cases.check_case(kernels, cases.CASES[name])


def test_a_shared_call_waits_for_its_helper():
    helping, walked = threading.Event(), []

    def walk(first, stop):
        if threading.current_thread() is threading.main_thread():
            assert helping.wait(30)
        else:
            helping.set()
            time.sleep(0.1)
        walked.extend(range(first, stop))

    with paired() as kernels:
        seam.kernels.share_walk(kernels, walk, lanes=5)
        assert sorted(walked) == [0, 1, 2, 3, 4]


def test_every_width_up_to_three_lines(kernels):
    cases.check_case(kernels, Case(tuple(Lane(1, width, 1) for width in range(1, 194)), Rows(0, 2, 2)))


def test_recurrent_state(cpu):
    cases.check_case(cpu, cases.STATE)


def test_blocks_longer_than_a_piece(cpu):
    big = Layout(block_rows=64)
    cases.check_case(cpu, Case(cases.LLAMA[:1], Rows(0, 70, 128), big, big))


def test_staging(kernels):
    cases.check_staging(kernels)


def test_readback_loads_the_target(kernels):
    cases.check_readback_loads_the_target(kernels)


def test_offsets_past_4_gib(kernels):
    cases.check_far_offsets(kernels, cases.mapping(cases.FAR_BYTES))


@pytest.mark.parametrize("width", [1, 4, 7, 63, 64, 100, 256])
def test_no_access_outside_the_rows(kernels, width):
    cases.check_stays_inside_rows(kernels, width)


def test_read_only_block_ids_and_numpy_integers(kernels):
    case = cases.CASES["nhd"]
    side = Side(case, case.source, np.random.default_rng(0), "cpu")
    pages = side.pages._replace(blocks=np.frombuffer(side.pages.blocks.tobytes(), np.int64), first=np.int32(0))
    assert kernels.digest(pages, Rows(*np.array(case.rows))).tolist() == cases.expected_digests(case, side)


@pytest.mark.parametrize("name", ["gather", "scatter", "readback"])
@pytest.mark.parametrize("width", [256, 250])
def test_a_changing_source_is_digested_as_it_was_stored(cpu, name, width):
    memories = cases.noise(1 << 16), cases.noise(1 << 16, seed=1)
    source, target = (cases.one_lane(m, 0, (0, 256, 0, 1), width=width, blocks=[0], block_rows=256) for m in memories)
    rows, seen, stop = Rows(0, 256, 256), set(), threading.Event()

    def scribble():
        words = memories[0].numpy().view(np.uint64)
        while not stop.is_set():
            words += np.uint64(0x0101010101010101)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(scribble)
        try:
            while len(seen) < 100:
                digests = cases.call(cpu, name, source, target, rows)
                assert digests == cpu.digest(target, rows).tolist()
                seen.add(digests[0][0])
        finally:
            stop.set()


def test_threads_share_one_instance(cpu):
    def work(name):
        case = cases.CASES[name]
        rng = np.random.default_rng(0)
        source, target = Side(case, case.source, rng, "cpu"), Side(case, case.target, rng, "cpu")
        expected = cases.expected_digests(case, source)
        return all(cases.call(cpu, "readback", source.pages, target.pages, case.rows) == expected for _ in range(500))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, ["nhd", "wide", "padded", "strided width"]))
