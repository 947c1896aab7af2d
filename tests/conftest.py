import asyncio
import logging
import os

import pytest
import torch
import uvloop

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when it is imported
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def own_log_handlers():
    """Commands and their workers set the logger up for their process, and tests run them in this one."""
    log = logging.getLogger("kvferry")
    before = list(log.handlers)
    yield
    log.handlers = before


def pytest_asyncio_loop_factories(config, item):
    plain = {"asyncio": asyncio.new_event_loop} if item.get_closest_marker("both_loops") else {}
    return {"uvloop": uvloop.new_event_loop, **plain}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("interpreter") and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs TRITON_INTERPRET=1")
