"""Fixtures for tests that run on every data plane."""

import os

import pytest
import seam.devices
from fake_cuda import Gpu

from kvferry.transport.nixl import load


@pytest.fixture
def nixl(monkeypatch):
    """The real library, kept on loopback. Under tox or in CI, its absence is a failure."""
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    seam.devices.limit_trials(monkeypatch, 60)  # on a busy machine, UCX can take seconds to connect
    try:
        load()
    except ImportError as error:
        if os.environ.get("CI") or "TOX_ENV_NAME" in os.environ:
            raise
        pytest.skip(str(error))


@pytest.fixture(params=["shm", "tcp", "nixl"])
def transport(request):
    if request.param == "nixl":
        request.getfixturevalue("nixl")
    return request.param


@pytest.fixture(params=["cuda", "shm", "tcp", "nixl"])
def gpu_transport(request):
    """For two pools that are both on a GPU."""
    if request.param == "nixl":
        request.getfixturevalue("nixl")
    return request.param


@pytest.fixture
def gpu(monkeypatch):
    """The stand-in."""
    gpu = Gpu(monkeypatch)
    yield gpu
    for stream in gpu.default, *gpu.sides:
        stream.free.set()
