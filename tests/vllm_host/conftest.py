from contextlib import ExitStack

import pytest
from vllm_standins import Instance, settings


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(extra=(), role="kv_both", **options):
            instance = Instance(
                settings(role, **{"chunk_bytes": 4096, "timeout_s": 120, "source_timeout_s": 60} | dict(extra)),
                **options,
            )
            stack.callback(instance.close)
            return instance

        yield start


@pytest.fixture
def store(tmp_path):
    return {"store_path": str(tmp_path / "store"), "store_max_bytes": 1 << 26}
