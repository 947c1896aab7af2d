"""One vLLM instance without its HTTP server: the real engine core, stepped by the caller, over the toy workers."""

import gc
import hashlib
import json
import math
import queue
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm import config as configs
from vllm.distributed import parallel_state
from vllm.lora.request import LoRARequest
from vllm.multimodal import inputs
from vllm.v1.core.sched import scheduler
from vllm.v1.engine import core
from vllm.v1.request import Request
from vllm_workers import MAX_TOKENS, ToyExecutor, current, own_copy

CHECKPOINTS = "first", "second"
# A trainer sends these, so no file holds them. An update without a version leaves the last one standing.
VERSIONED = "step 1", "step 2"
UNVERSIONED = "trial 1", "trial 2"
STOP_TOKEN = 1


class Layer(NamedTuple):
    window: int | None
    width: int  # of K, in words of 4 bytes
    dtype: torch.dtype


class Model(NamedTuple):
    """What the instances of one deployment share."""

    backend: str
    layers: tuple[Layer, ...]
    heads: int
    hybrid: bool  # whether windows get cache groups of their own


class Setup(NamedTuple):
    """What each instance chooses for itself."""

    role: str
    policy: str
    options: dict
    tp: int
    pp: int
    block_tokens: int
    block_parts: int  # how many blocks of the back end make one of the scheduler
    layout: str
    pool_requests: int
    batch_tokens: int
    batch_requests: int
    asynchronous: bool
    prefix_caching: bool
    retention: int | None
    media_cache: str | None  # with "shm", the scheduler does not see a medium's content

    @property
    def hashes_media(self):
        """With both of its caches off, vLLM's front end names media by a counter that starts again with it."""
        return bool(self.prefix_caching or self.media_cache)


class CurrentGroup:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        return getattr(getattr(current.worker, self._name), attribute)


@contextmanager
def toy_vllm(folder):
    """Writes the checkpoints, makes vLLM's process-wide state fit for many instances, and gives a configuration."""
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 4, "vocab_size": 32000}
    for index, name in enumerate(CHECKPOINTS):
        (folder / name).mkdir()
        description = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **sizes}
        (folder / name / "config.json").write_text(json.dumps(description))
        save_file({"weight": torch.full((8, 8), float(index))}, folder / name / "model.safetensors")
    model = configs.ModelConfig(
        str(folder / CHECKPOINTS[0]),
        skip_tokenizer_init=True,
        dtype="float32",
        enforce_eager=True,
        max_model_len=MAX_TOKENS,
    )
    config = configs.VllmConfig(model_config=model, device_config=configs.DeviceConfig("cpu"))
    budget = SimpleNamespace(encoder_compute_budget=MAX_TOKENS, encoder_cache_size=8 * MAX_TOKENS)
    with (
        patch.multiple(parallel_state, _TP=CurrentGroup("tp"), _PP=CurrentGroup("pp")),
        patch.object(torch.distributed, "all_gather_object", lambda *args, group: group.all_gather_object(*args)),
        patch.object(configs.ModelConfig, "supports_multimodal_inputs", True),
        patch.object(scheduler, "MultiModalBudget", lambda *_: budget),
        patch.object(core, "freeze_gc_heap", lambda: None),  # or no instance would ever be collected
    ):
        gc.freeze()
        yield config


def checkpoint(template, weights):
    return str(Path(template.model_config.model).with_name(weights))


def configure(template, model, setup, weights):
    config = own_copy(template)
    config.additional_config = {"model": model, "setup": setup}
    config.kv_transfer_config = configs.KVTransferConfig(
        kv_connector="KVFerryConnector",
        kv_connector_module_path="kvferry.engine.hosts.vllm",
        kv_role=setup.role,
        kv_load_failure_policy=setup.policy,
        kv_connector_extra_config=setup.options,
    )
    vars(config.model_config).update(
        model=checkpoint(template, weights),
        multimodal_config=configs.MultiModalConfig(mm_processor_cache_gb=4 if setup.media_cache else 0),
        get_total_num_kv_heads=lambda: model.heads,
    )
    vars(config.parallel_config).update(
        tensor_parallel_size=setup.tp, pipeline_parallel_size=setup.pp, world_size=setup.tp * setup.pp
    )
    vars(config.cache_config).update(
        block_size=setup.block_tokens,
        enable_prefix_caching=setup.prefix_caching,
        prefix_cache_retention_interval=setup.retention,
    )
    vars(config.scheduler_config).update(
        async_scheduling=setup.asynchronous,
        disable_hybrid_kv_cache_manager=not model.hybrid,
        enable_chunked_prefill=True,
        max_num_batched_tokens=setup.batch_tokens,
        max_num_scheduled_tokens=setup.batch_tokens,
        max_num_seqs=setup.batch_requests,
    )
    return config


class Core(core.EngineCoreProc):
    """The core of `vllm serve`, without its sockets and their threads."""

    def __init__(self, config):
        self.output_queue, self.engines_running = queue.Queue(), False
        core.EngineCore.__init__(self, config, ToyExecutor, log_stats=True)


class Instance:
    """`ended` has the last output of each request. `counts` gains the connector's own counters."""

    def __init__(self, name, template, model, setup, weights, adapter_path, counts):
        self._template, self._adapter_path = template, str(adapter_path)
        self.name, self.setup, self.counts = name, setup, counts
        self.core = Core(configure(template, model, setup, weights))
        self.workers = self.core.model_executor.workers
        self.ended = {}
        self.media_scripts = []

    @property
    def weights(self):
        return self.workers[0].weights

    def load_weights(self, name):
        """A request that holds blocks may go on from them, as a running one does, though no worker knows it yet."""
        for request in self.core.scheduler.kv_holding_waiting:
            for worker in self.workers:
                worker.admitted.setdefault(request.request_id, []).append((request.num_computed_tokens, self.weights))
        if name in CHECKPOINTS:
            self.core.collective_rpc("reload_weights", kwargs={"weights_path": checkpoint(self._template, name)})
        else:
            self.core.collective_rpc("update_weights", args=(name,))
        if name in VERSIONED:
            self.core.set_weight_version(name)

    def reload_adapter(self):
        self.core.add_lora(LoRARequest("adapter", 1, self._adapter_path, load_inplace=True))

    def unfinished(self):
        return [request for request in self.core.scheduler.requests.values() if not request.is_finished()]

    def resumed_at(self, name):
        """The first token that the model computed for a request."""
        return self.workers[0].resumed_at.get(name)

    def storable(self, tokens):
        """The most that fills both vLLM's blocks and the store's entries."""
        return tokens - tokens % math.lcm(16, self.core.scheduler.block_size)

    def add(self, names, script, max_tokens, params=None):
        """One request of the front end. Each of its samples gets the same media and the same `kv_transfer_params`."""
        self.media_scripts += [script] if script.media else []
        number = len(self.media_scripts)
        adapter = LoRARequest("adapter", 1, self._adapter_path) if script.adapter else None
        for name in names:
            extra = {"script": script, "kv_transfer_params": params and dict(params)}
            request = Request(
                name,
                script.tokens[: script.prompt_tokens],
                SamplingParams(max_tokens=max_tokens, stop_token_ids=[STOP_TOKEN], extra_args=extra),
                None,
                mm_features=[self._feature(number, index, *item) for index, item in enumerate(script.media)],
                lora_request=adapter,
                cache_salt=script.salt,
                block_hasher=self.core.request_block_hasher,
            )
            self.core.add_request(request)

    def _feature(self, number, index, offset, length, content):
        image = content.encode() * length
        name = hashlib.sha256(image).hexdigest() if self.setup.hashes_media else f"renderer0-mm-{number}-image-{index}"
        fields = {"pixel_values": torch.tensor([*image])}
        if self.setup.media_cache == "shm":
            fields = {"address": 64 * index, "monotonic_id": number}
        field = inputs.MultiModalBatchedField()
        data = inputs.MultiModalKwargsItem({key: inputs.MultiModalFieldElem(it, field) for key, it in fields.items()})
        return inputs.MultiModalFeatureSpec(data, "image", name, inputs.PlaceholderRange(offset, length), name)

    def abort(self, name):
        self.core.abort_requests([name])
        self.ended.setdefault(name, None)

    def step(self):
        """One turn of the core's loop. Returns whether it `ran` the model, `waited` for a transfer, or was `idle`."""
        outputs, turn = {}, "idle"
        if self.core.has_work():
            outputs, ran = self.core.step_fn()
            turn = "ran" if ran else "waited"
        else:
            self.core._notify_idle_state_callbacks()  # noqa: SLF001
        batches = list((outputs or {}).values())
        while not self.core.output_queue.empty():
            batches.append(self.core.output_queue.get()[1])
        for batch in batches:
            self.ended |= {output.request_id: output for output in batch.outputs if output.finished}
            if batch.scheduler_stats is not None:
                self._count(batch.scheduler_stats)
        return turn

    def _count(self, stats):
        for name, labels, value in (stats.kv_connector_stats or {}).get("samples", ()):
            if name in ("transfers", "faults_injected", "repairs"):
                self.counts[" ".join([name, *labels])] += int(value)

    def check_idle(self):
        """Every block but the null block is free."""
        pool = self.core.scheduler.kv_cache_manager.block_pool
        held = [block.block_id for block in pool.blocks if block.ref_cnt and not block.is_null]
        assert not held and pool.get_num_free_blocks() == pool.num_gpu_blocks - 1, f"{self.name} leaks blocks {held}"

    def close(self):
        self.counts["preemptions"] += self.workers[0].preemptions
        self.counts["rows checked"] += sum(worker.rows_checked for worker in self.workers)
        self.core.model_executor.shutdown()
        self.core.scheduler.shutdown()
