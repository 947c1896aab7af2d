"""Toy workers for vLLM's engine core: each rank is a thread, with a toy runner and a real connector.

A worker calls the connector's hooks in the order of vLLM's model runners.
"""

import copy
import pickle
import threading
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch
from caches.layers import describe, module_of
from caches.packings import local_heads
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.worker_base import WorkerBase
from vllm_runner import ToyRunner

WAIT_S = 30

current = threading.local()
"""Its `worker` stands for what vLLM keeps in the globals of a worker's process."""


class RankGroup:
    """One rank's end of a process group."""

    def __init__(self, rank, slots, barrier):
        self.rank_in_group, self.world_size, self.cpu_group = rank, len(slots), self
        self._slots, self._barrier = slots, barrier

    @classmethod
    def ends(cls, size):
        slots, barrier = [None] * size, threading.Barrier(size, timeout=WAIT_S)
        return [cls(rank, slots, barrier) for rank in range(size)]

    def all_gather_object(self, parts, value):
        self._slots[self.rank_in_group] = pickle.dumps(value)
        self._barrier.wait()
        parts[:] = map(pickle.loads, self._slots)
        self._barrier.wait()


class ToyWorker(WorkerBase):
    def __init__(self, config, tp, pp):
        self.vllm_config, self.tp, self.pp = config, tp, pp
        self.model, self.setup = config.additional_config["model"], config.additional_config["setup"]
        self.connector = self.runner = None
        self._polled = KVConnectorOutput()
        self._heads = local_heads(self.model.heads, tp)
        self._caches, self._modules = {}, (torch.nn.ModuleDict(), torch.nn.ModuleDict())
        count = len(self.model.layers)
        for index in range(pp.rank_in_group * count // pp.world_size, (pp.rank_in_group + 1) * count // pp.world_size):
            self._add_layer(index, draft=bool(self.model.lookahead) and index == count - 1)
        self.update_weights(Path(config.model_config.model).name)

    def _add_layer(self, index, *, draft):
        layer = self._modules[draft][str(index)] = torch.nn.Module()
        layer.weight = torch.nn.Parameter(torch.empty(len(self._heads), 2))
        first = sum(map(len, self.model.layers[:index]))
        for number, cache in enumerate(self.model.layers[index], first):
            name = f"model.layers.{index}.{cache.suffix}"
            self._caches[name] = cache, number, draft
            module = module_of(name, cache, self.model)
            self.vllm_config.compilation_config.static_forward_context[name] = module
            layer.add_module(f"cache{number}", parent := torch.nn.ModuleDict({"cache": module}))
            if cache.kind != "state" and not cache.latent:
                parent["qkv_proj"] = torch.nn.Module()
                parent["qkv_proj"].total_num_kv_heads = self.model.heads

    def get_kv_cache_spec(self):
        return {
            name: describe(it, self.model, self.setup, draft=draft) for name, (it, _, draft) in self._caches.items()
        }

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_supported_kv_cache_layouts(self):
        return [self.setup.layout]

    def set_kv_cache_layout(self, name, *_):
        self.vllm_config.cache_config.kv_cache_layout = name

    def determine_available_memory(self):
        """The instance overrides the number of blocks."""
        return 1 << 30

    def initialize_from_config(self, configs):
        cache_config = configs[self.pp.rank_in_group * self.tp.world_size + self.tp.rank_in_group]
        self.connector = KVConnectorFactory.create_connector(self.vllm_config, KVConnectorRole.WORKER, cache_config)
        self.runner = ToyRunner(self.vllm_config, cache_config, self._caches, self.tp)
        for name, tensor in self.runner.tensors.items():
            self.vllm_config.compilation_config.static_forward_context[name].kv_cache = tensor
        self.connector.register_kv_caches(dict(self.runner.tensors))

    def compile_or_warm_up_model(self):
        return SimpleNamespace(language_model=0, encoder=0)

    def get_kv_connector_handshake_metadata(self):
        return {(self.pp.rank_in_group, self.tp.rank_in_group): self.connector.get_handshake_metadata()}

    def reload_weights(self, weights_path):
        self.vllm_config.model_config.model = weights_path
        self.update_weights(Path(weights_path).name)

    def update_weights(self, name):
        """As from a trainer, with no file. Each rank holds another part."""
        self.weights = name
        for index, layer in (item for module in self._modules for item in module.items()):
            values = [[zlib.crc32(name.encode()) % 4096, 10 * int(index) + head] for head in self._heads]
            layer.weight.data[:] = torch.tensor(values)

    def get_model(self):
        return self._modules[0]

    def get_draft_model(self):
        return self._modules[1]

    def add_lora(self, adapter):
        self.runner.add_lora(adapter)
        return True

    def execute_model(self, step):
        assert not (step.has_sync_kv_loads or step.scheduled_spec_decode_tokens)
        self.runner.prepare_blocks(step)
        connector, metadata = self.connector, pickle.loads(pickle.dumps(step.kv_connector_metadata))
        connector.handle_preemptions(metadata)
        connector.bind_connector_metadata(metadata)
        sampled = self.runner.forward(step, self.weights)
        connector.start_load_kv(None)
        connector.wait_for_save()
        self._collect(step.finished_req_ids, polling=False)
        report, self._polled = self._polled, KVConnectorOutput()
        report.kv_connector_stats = connector.get_kv_connector_stats()
        connector.clear_connector_metadata()
        output = {"req_ids": list(sampled), "sampled_token_ids": list(sampled.values()), "kv_connector_output": report}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # the older releases
            output["req_id_to_index"] = {name: index for index, name in enumerate(sampled)}
        return ModelRunnerOutput(**output)

    def poll(self):
        """Between steps, as the GPU's runner does from 0.35 on. The results travel with the next step's."""
        if self.setup.polls and getattr(self.connector, "supports_transfer_polling", False):
            self._collect(set(), polling=True)

    def _collect(self, finished, *, polling):
        results, report = self.connector.get_transfer_results(finished), self._polled
        found = {name: getattr(results, name) for name in ("finished_sending", "finished_recving", "failed_recving")}
        found["invalid_block_ids"] = self.connector.get_block_ids_with_load_errors()
        for name, more in found.items():
            setattr(report, name, {*(getattr(report, name) or ()), *(more or ())})
        if (any(found.values()) or not polling) and (meta := self.connector.build_connector_worker_meta()) is not None:
            meta, earlier = pickle.loads(pickle.dumps(meta)), report.kv_connector_worker_meta
            report.kv_connector_worker_meta = meta if earlier is None else earlier.aggregate(meta)

    def synchronize_device(self):
        """The toy model has no work in flight, and no caches for media."""

    reset_mm_cache = reset_encoder_cache = notify_kv_cache_ready = synchronize_device

    def shutdown(self):
        if self.connector is not None:
            self.connector.shutdown()


class ToyExecutor(Executor):
    def _init_executor(self):
        tp, pp = self.parallel_config.tensor_parallel_size, self.parallel_config.pipeline_parallel_size
        stages, lanes = [RankGroup.ends(tp) for _ in range(pp)], [RankGroup.ends(pp) for _ in range(tp)]
        self.workers = [
            ToyWorker(own_copy(self.vllm_config), stages[stage][lane], lanes[lane][stage])
            for stage in range(pp)
            for lane in range(tp)
        ]
        self._threads = ThreadPoolExecutor(len(self.workers))
        self._output = None

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        def call(worker):
            current.worker = worker
            return run_method(worker, method, args, kwargs or {})

        others = [self._threads.submit(call, worker) for worker in self.workers[1:]]
        return [call(self.workers[0]), *(other.result() for other in others)]

    def execute_model(self, step, non_block=False):
        self._output = Future()
        self._output.set_result(self.kv_output_aggregator.aggregate(self.collective_rpc("execute_model", args=(step,))))
        return self._output

    def sample_tokens(self, grammar_output, non_block=False):
        return self._output

    def check_health(self):
        """A rank that fails raises in the caller."""

    def shutdown(self):
        super().shutdown()
        self._threads.shutdown()


def own_copy(config):
    """As another process would hold it. Building a configuration takes longer than a seed, and so does a deep copy."""
    config = copy.copy(config)
    for part in "model", "cache", "scheduler", "parallel", "compilation":
        setattr(config, f"{part}_config", copy.copy(getattr(config, f"{part}_config")))
    config.compilation_config.static_forward_context = {}
    return config
