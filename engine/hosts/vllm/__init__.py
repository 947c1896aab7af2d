"""kvferry as a vLLM KV connector.

    vllm serve MODEL --kv-transfer-config '{"kv_connector": "KVFerryConnector",
        "kv_connector_module_path": "kvferry.engine.hosts.vllm", "kv_role": "kv_both"}'

Only `connector` and `prometheus` import vLLM. The other modules read its objects by their attributes.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kvferry.engine.hosts.vllm.versions import reader_for

if TYPE_CHECKING:
    from kvferry.engine.hosts.vllm.connector import KVFerryConnector as KVFerryConnector
else:

    def __getattr__(name):
        if name != "KVFerryConnector":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        reader_for(import_module("vllm").__version__)  # before an import fails with no word of why
        connector = import_module(f"{__name__}.connector")
        connector.check_early(__name__)
        return connector.KVFerryConnector
