import os
from contextlib import ExitStack

import pytest
from sglang_servers import Server


def pytest_runtest_setup(item):
    if item.get_closest_marker("sglang") and not os.environ.get("SGLANG_PYTHON"):
        pytest.skip("needs SGLANG_PYTHON to name an interpreter that has SGLang")


@pytest.fixture(scope="class")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sglang")


@pytest.fixture(scope="class")
def launch(folder):
    """Starts a `Server`, which lasts as long as the test's class, or the test if it has none."""
    with ExitStack() as stack:

        def launch(model, role=None, **options):
            server = Server(folder, model, role, **options)
            stack.callback(server.kill)
            return server

        yield launch


@pytest.fixture
def seeds():
    """SGLANG_SEEDS=0:20 makes the seeded runs longer."""
    return range(*map(int, os.environ.get("SGLANG_SEEDS", "0:2").split(":")))
