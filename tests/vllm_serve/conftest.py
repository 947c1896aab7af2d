from contextlib import ExitStack

import pytest
from vllm_serve.vllm_servers import Rig


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("vllm"))


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack
