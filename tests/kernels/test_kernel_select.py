"""Choosing a back end, and what loading one costs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvferry.kernels import select
from kvferry.kernels.select import load

# `load` reads only the device's type, so these processes spare themselves the import of torch.
PRELUDE = """
import sys, types
from kvferry.kernels.select import load
cpu = types.SimpleNamespace(type="cpu")
"""


def run(code, **variables):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | variables
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(("name", "chosen"), [("auto", "cpu"), ("cpu", "cpu"), ("reference", "reference")])
def test_names(name, chosen):
    assert load(name, torch.device("cpu")).name == chosen


@pytest.mark.parametrize(
    ("name", "device", "message"),
    [
        ("numba", "cpu", "one of auto, cpu, triton, reference"),
        ("cpu", "cuda:0", "cannot reach memory on cuda:0"),
        ("reference", "cuda", "cannot reach memory on cuda"),
        ("auto", "meta", "no kernels run on meta"),
    ],
)
def test_impossible_pairs(name, device, message):
    with pytest.raises(ValueError, match=message):
        load(name, torch.device(device))


def test_triton_on_the_cpu_is_refused_once_it_is_too_late_for_the_interpreter():
    code = """
import os, triton
os.environ["TRITON_INTERPRET"] = "1"
try:
    load("triton", cpu)
except ValueError as error:
    print(error)
"""
    assert "set TRITON_INTERPRET=1 before triton is imported" in run(PRELUDE + code).stdout


def test_a_second_process_neither_compiles_nor_imports_triton():
    load("cpu", torch.device("cpu"))
    log = run(PRELUDE + "load('auto', cpu); assert 'triton' not in sys.modules", NUMBA_DEBUG_CACHE="1").stdout
    assert "data loaded" in log
    assert "data saved" not in log


def test_the_cpu_kernels_load_with_nowhere_to_cache_them(tmp_path):
    """Files stand where numba would make its folders, which stops even root."""
    copy = tmp_path / "kvferry" / "kernels"
    shutil.copytree(Path(select.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    blocked = copy / "__pycache__"
    blocked.touch()
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r})" + PRELUDE + "print(load('cpu', cpu).name)"
    done = run(code, NUMBA_CACHE_DIR=str(blocked), XDG_CACHE_HOME=str(blocked), HOME=str(blocked))
    assert done.stdout == "cpu\n"
    assert "set NUMBA_CACHE_DIR" in done.stderr
