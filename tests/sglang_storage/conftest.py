import os
import sys
from pathlib import Path

import pytest

sys.path += [str(Path(__file__).parents[1] / name) for name in ("sglang_host", "tiers")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("sglang") and not os.environ.get("SGLANG_PYTHON"):
        pytest.skip("needs SGLANG_PYTHON to name an interpreter that has SGLang")
