import os

import pytest

from kvferry.transport.nixl import load


@pytest.fixture
def nixl(monkeypatch):
    """The real library, kept on loopback. Under tox, which installs it, its absence is a failure."""
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    try:
        load()
    except ImportError as error:
        if "TOX_ENV_NAME" in os.environ:
            raise
        pytest.skip(str(error))


@pytest.fixture(params=["shm", "tcp", "nixl"])
def transport(request):
    if request.param == "nixl":
        request.getfixturevalue("nixl")
    return request.param
