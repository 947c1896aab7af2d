"""The Triton kernel compiles for real GPUs, with none present."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

TARGETS = ["sm_80", "sm_90", "sm_100", "gfx942"]


def compile_for(targets):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("triton_targets.py")
    done = subprocess.run([sys.executable, script, *targets], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def builds():
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(compile_for, [TARGETS[::2], TARGETS[1::2]])
    return first | second


@pytest.mark.parametrize("target", TARGETS)
def test_every_variant_compiles_and_needs_no_scratch_memory(builds, target):
    assert {build["tile"]["unit"] for build in builds[target]} == {16, 4, 1}
    for build in builds[target]:
        assert build["binary_bytes"] > 0
        assert build["scratch_bytes"] == 0


@pytest.mark.parametrize("target", TARGETS)
def test_aligned_tiles_are_loaded_once_and_stored_once_in_16_byte_accesses(builds, target):
    threads = 4 * (64 if target.startswith("gfx") else 32)
    aligned = [build for build in builds[target] if build["tile"]["unit"] == 16]
    assert len(aligned) == 2
    for build in aligned:
        tile_bytes = build["tile"]["rows"] * build["tile"]["words"] * 8
        assert build["loads"] == build["stores"] == tile_bytes // (16 * threads)
