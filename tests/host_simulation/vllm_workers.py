"""The toy model where vLLM has its workers: each rank is a thread, with vLLM's own tensors and a real connector.

A worker learns of requests and blocks only from the scheduler's output, and calls the connector's hooks in the order of
vLLM's model runners.
"""

import copy
import pickle
import threading
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from toy_model import LayerRows, ToyRequest, WrongRow
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.lora.request import LoRARequest
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.utils import allocate_kv_cache

MAX_TOKENS = 128
WAIT_S = 30
ADAPTER_FILE = "adapter_model.safetensors"

current = threading.local()
"""Its `worker` stands for what vLLM keeps in the globals of a worker's process."""


class Script(NamedTuple):
    """All that decides a request's KV. `tokens` goes on past the prompt, with those that the model will sample."""

    tokens: list[int]
    prompt_tokens: int
    salt: str | None = None
    adapter: bool = False
    media: tuple[tuple[int, int, str], ...] = ()  # the offset, length and content of each


class Held(NamedTuple):
    """A request in a worker, with a table of blocks for each cache group."""

    script: Script
    adapter: LoRARequest | None
    toy: ToyRequest
    tables: list[list[int]]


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


class ToyWorker:
    def __init__(self, config, tp, pp):
        self.vllm_config, self.tp, self.pp = config, tp, pp
        self.model, self.setup = config.additional_config["model"], config.additional_config["setup"]
        self.connector = None
        self.resumed_at = {}
        self.rows_checked = self.preemptions = 0
        self.admitted = {}  # by request: how many tokens it held, before its next step, when the weights changed
        self._requests, self._adapters = {}, {}
        count = len(self.model.layers)
        held = range(pp.rank_in_group * count // pp.world_size, (pp.rank_in_group + 1) * count // pp.world_size)
        self._layers = {f"model.layers.{index}.attn": index for index in held}
        first = tp.rank_in_group * self.model.heads // tp.world_size
        self._heads = range(first, first + max(1, self.model.heads // tp.world_size))
        self._module = torch.nn.ParameterDict({str(index): torch.empty(len(self._heads), 2) for index in held})
        self.update_weights(Path(config.model_config.model).name)
        backend = AttentionBackendEnum[self.model.backend].get_class()
        for name in self._layers:
            attention = SimpleNamespace(get_attn_backend=lambda: backend, isa="vec")
            config.compilation_config.static_forward_context[name] = attention

    def get_kv_cache_spec(self):
        return {name: self._spec(self.model.layers[index]) for name, index in self._layers.items()}

    def _spec(self, layer):
        shape = {"block_size": self.setup.block_tokens, "num_kv_heads": len(self._heads), "dtype": layer.dtype}
        shape["head_size"] = layer.width * 4 // layer.dtype.itemsize
        if self.model.backend.endswith("MLA"):
            return specs.MLAAttentionSpec(**shape, max_tp_shards=1)
        if layer.window:
            return specs.SlidingWindowSpec(**shape, sliding_window=layer.window)
        return specs.FullAttentionSpec(**shape)

    def get_supported_kv_cache_layouts(self):
        return [self.setup.layout]

    def set_kv_cache_layout(self, name):
        self.vllm_config.cache_config.kv_cache_layout = name

    def determine_available_memory(self):
        """Room for `pool_requests` of the longest requests, and little more."""
        page_bytes = max(self._spec(layer).page_size_bytes for layer in self.model.layers)
        blocks = self.setup.pool_requests * MAX_TOKENS // self.setup.block_tokens + 4
        return blocks * page_bytes * len(self.model.layers)

    def initialize_from_config(self, caches):
        cache = caches[self.pp.rank_in_group * self.tp.world_size + self.tp.rank_in_group]
        self.connector = KVConnectorFactory.create_connector(self.vllm_config, KVConnectorRole.WORKER, cache)
        groups, self._zeroes = cache.kv_cache_groups, cache.needs_kv_cache_zeroing
        kernel_tokens = [group.kv_cache_spec.block_size // self.setup.block_parts for group in groups]
        layout = self.vllm_config.cache_config.get_resolved_kv_cache_layout()
        tensors = allocate_kv_cache(cache, torch.device("cpu"), layout, kernel_tokens)
        self._views = [
            (index, self._layers[name], self._token_views(tensors[name].numpy()))
            for index, group in enumerate(groups)
            for name in group.layer_names
        ]
        self.connector.register_kv_caches(tensors)

    def _token_views(self, tensor):
        """The CPU back end keeps a head's K before its V, so a slice of the tensor's token axis is no token."""
        if self.model.backend != "CPU_ATTN":
            return [tensor.transpose(0, 2, 1, 3)]
        halves = tensor.reshape(*tensor.shape[:2], 2, tensor.shape[2], -1)
        return [halves[:, :, half].transpose(0, 2, 1, 3) for half in range(2)]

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
        for index, parameter in self._module.items():
            values = [[zlib.crc32(name.encode()) % 4096, 10 * int(index) + head] for head in self._heads]
            parameter.data[:] = torch.tensor(values)

    def get_model(self):
        return self._module

    def add_lora(self, adapter):
        self._adapters[adapter.lora_int_id] = Path(adapter.lora_path, ADAPTER_FILE).read_text()
        return True

    def execute_model(self, step):
        assert not (step.has_sync_kv_loads or step.kv_cache_block_copies)
        self._zero(step.new_block_ids_to_zero or [])
        connector, metadata = self.connector, pickle.loads(pickle.dumps(step.kv_connector_metadata))
        connector.handle_preemptions(metadata)
        connector.bind_connector_metadata(metadata)
        sampled = self._forward(step)
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(step.finished_req_ids)
        report = KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_stats=connector.get_kv_connector_stats(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        indexes = {name: index for index, name in enumerate(sampled)}
        return ModelRunnerOutput(list(sampled), indexes, list(sampled.values()), kv_connector_output=report)

    def _zero(self, blocks):
        parts = self.setup.block_parts
        for view in (view for *_, views in self._views for view in views) if blocks else ():
            view[[block * parts + part for block in blocks for part in range(parts)]] = 0

    def _check_rest_of_block(self, name, layers, end):
        """Attention reads a block's empty rows too. Bytes of another dtype could be NaN, so vLLM zeroes new blocks."""
        for layer in layers:
            block, row = divmod(end, layer.view.shape[1])
            if row and layer.view[layer.table[block], row:].any():
                raise WrongRow(f"{name} has bytes after its {end} tokens in layer {layer.layer}")

    def _forward(self, step):
        """A request may hit blocks that another fills in the same step, so all rows are written before any is read."""
        batch, sampled = [], {}
        for name, start, output_tokens in self._update_requests(step):
            held, end = self._requests[name], start + step.num_scheduled_tokens[name]
            batch.append((held.toy, self._rows(held.tables), start))
            held.toy.write(batch[-1][1], start, end, weights=self.weights)
            if self._zeroes:
                self._check_rest_of_block(name, batch[-1][1], end)
            sampled[name] = [held.script.tokens[end]] if end >= held.script.prompt_tokens + output_tokens else []
        for toy, layers, start in batch:
            toy.rows_checked = 0
            if wrong := toy.check(layers, start, weights=self.weights):
                raise WrongRow("\n".join(wrong))
            self.rows_checked += toy.rows_checked
        return sampled

    def _update_requests(self, step):
        """Returns the name, the first token to compute and the count of output tokens of each request of the batch."""
        for name in step.finished_req_ids:
            self._requests.pop(name, None)
        self.preemptions += len(step.preempted_req_ids)
        for new in step.scheduled_new_reqs:
            self.resumed_at[new.req_id] = new.num_computed_tokens
            self._begin(new.req_id, new.sampling_params.extra_args["script"], new.lora_request, new.block_ids)
        old = step.scheduled_cached_reqs
        for name, blocks in zip(old.req_ids, old.new_block_ids, strict=True):
            held = self._requests[name]
            if name in old.resumed_req_ids:
                self._begin(name, held.script, held.adapter, blocks)
            elif blocks is not None:
                for table, more in zip(held.tables, blocks, strict=True):
                    table += more
        new = [(new.req_id, new.num_computed_tokens, 0) for new in step.scheduled_new_reqs]
        return [*new, *zip(old.req_ids, old.num_computed_tokens, old.num_output_tokens, strict=True)]

    def _begin(self, name, script, adapter, blocks):
        if adapter is not None and adapter.lora_int_id not in self._adapters:
            self.add_lora(adapter)
        salt = repr((script.salt, adapter and self._adapters[adapter.lora_int_id])).encode()
        toy = ToyRequest(name, script.tokens, salt=salt, media={at: content for at, _, content in script.media})
        for tokens, weights in self.admitted.pop(name, ()):
            toy.admit(tokens, weights)
        self._requests[name] = Held(script, adapter, toy, [*map(list, blocks)])

    def _rows(self, tables):
        parts, rows = self.setup.block_parts, []
        tables = [
            [block * parts + part if block else -1 for block in table for part in range(parts)] for table in tables
        ]
        for group, index, views in self._views:
            window = self.model.layers[index].window
            kind = ("window", window) if window else ("full", 1)
            rows += [LayerRows(2 * index + n, *kind, self._heads, view, tables[group]) for n, view in enumerate(views)]
        return rows

    def synchronize_device(self):
        """The toy model has no work in flight, and no caches for media."""

    reset_mm_cache = reset_encoder_cache = synchronize_device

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
