"""The control of the fault tests: a connector that keeps failed blocks from vLLM. Only vLLM imports it."""

from kvferry.engine.hosts.vllm import KVFerryConnector


class Unguarded(KVFerryConnector):
    def get_block_ids_with_load_errors(self):
        return set()
