"""Stand-ins for the vLLM objects that the connector reads, and an instance that calls its halves as vLLM does."""

import copy
import dataclasses
import random
import time
from collections import Counter
from types import SimpleNamespace as Object

import numpy as np
import torch
from safetensors.torch import load_file

from kvferry.engine.hosts.vllm import scheduler
from kvferry.engine.hosts.vllm.commands import Ended
from kvferry.engine.hosts.vllm.layout import by_spec, layers
from kvferry.engine.hosts.vllm.names.identity import weights_of
from kvferry.engine.hosts.vllm.names.salts import Salts
from kvferry.engine.hosts.vllm.names.watch import WeightWatch
from kvferry.engine.hosts.vllm.settings import Settings
from kvferry.engine.hosts.vllm.worker import WorkerHalf, WorkerRank

BLOCK, BLOCKS, HEADS, WIDTH = 16, 48, 4, 8
ASK = {"do_remote_decode": True}


def settings(role="kv_both", policy="recompute", **extra):
    return Settings.read(Object(kv_role=role, kv_load_failure_policy=policy, kv_connector_extra_config=extra))


class Request:
    def __init__(self, length, params=None, *, seed=0, **fields):
        self.request_id = f"request-{random.getrandbits(64)}"
        self.all_token_ids = [1000 * seed + position for position in range(length)]
        self.num_tokens = self.num_prompt_tokens = length
        self.num_computed_tokens = self.num_in_flight_tokens = self.num_preemptions = 0
        self.max_tokens, self.status = 1, Object(name="RUNNING")
        self.kv_transfer_params = params
        self.lora_request = self.cache_salt = self.prompt_embeds = self.prompt_is_token_ids = None
        self.mm_features = []
        self.blocks = []
        vars(self).update(fields)
        self.block_hashes = []
        self.update_block_hashes()

    def is_finished(self):
        return self.status.name.startswith("FINISHED")

    def update_block_hashes(self):
        self.block_hashes.append(hash((self.cache_salt, *self.all_token_ids)))


def adapter(folder, content=None, name="tuned", **fields):
    if content is not None:
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text("{}")
        (folder / "adapter_model.safetensors").write_text(content)
    return Object(**{"lora_name": name, "lora_path": str(folder), "lora_int_id": 1, "load_inplace": False} | fields)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def cache_spec(kind="FullAttentionSpec", *, num_heads=HEADS, **fields):
    known = {"block_size": BLOCK, "num_kv_heads": HEADS, "tokens_per_state": 1}
    known |= {"kv_quant_mode": Object(name="NONE"), "max_tp_shards": None, "non_causal": False}
    known |= {"head_size": WIDTH // 2, "head_size_v": WIDTH // 2, "cache_dtype_str": None}
    defaults = {"tokens_per_state": 1, "non_causal": False}
    declared = [(name, object, defaults.get(name)) for name in known | fields]
    return dataclasses.make_dataclass(kind, declared, namespace={"num_heads": num_heads})(**known | fields)


def back_end(name, path):
    module, _, kind = f"vllm.v1.attention.backends.{path}".rpartition(".")
    return type(kind, (), {"__module__": module, "get_name": staticmethod(lambda: name)})


BACK_ENDS = {
    "AITER": back_end("FLASH_ATTN", "rocm_aiter_fa.AiterFlashAttentionBackend"),
    "CPU_ATTN": back_end("CPU_ATTN", "cpu_attn.CPUAttentionBackend"),
    "FLASHINFER": back_end("FLASHINFER", "flashinfer.FlashInferBackend"),
    "FLASHMLA": back_end("FLASHMLA", "mla.flashmla.FlashMLABackend"),
    "FLASH_ATTN": back_end("FLASH_ATTN", "flash_attn.FlashAttentionBackend"),
    "ROCM_ATTN": back_end("ROCM_ATTN", "rocm_attn.RocmAttentionBackend"),
}


def window_spec(tokens, **fields):
    return cache_spec("SlidingWindowSpec", sliding_window=tokens, extra_retained_tokens=0, **fields)


def rank_of(
    specs,
    *,
    backend="FLASH_ATTN",
    isa="vec",
    tp=1,
    total_heads=HEADS,
    parts=1,
    cache_dtype="auto",
    fp8=torch.float8_e4m3fn,
    layer_heads=(),
    per_layer=None,
):
    """The arguments of `read_layers`: two layers of noise for each group, token-major in memory as on a GPU."""
    groups, tensors = [], {}
    for index, spec in enumerate(specs):
        names = [f"layers.{index + step * len(specs)}.attn" for step in range(2)]
        groups.append(Object(layer_names=names, kv_cache_spec=spec, host_resident=False, enable_kv_transfer=True))
        for name in names:
            shape = BLOCKS * parts, spec.block_size // parts, spec.num_heads, WIDTH
            tensor = torch.rand(shape).add(1).transpose(1, 2)
            tensors[name] = tensor.contiguous() if backend == "CPU_ATTN" else tensor
    module = Object(get_attn_backend=lambda: BACK_ENDS[backend], isa=isa)
    config = Object(
        compilation_config=Object(static_forward_context=dict.fromkeys(tensors, module)),
        cache_config=Object(cache_dtype=cache_dtype),
        model_config=Object(
            max_model_len=4096,
            get_total_num_kv_heads=lambda: total_heads,
            model_arch_config=Object(per_layer_overrides=per_layer),
        ),
        speculative_config=None,
        parallel_config=Object(tensor_parallel_size=tp),
    )
    platform = layers.Platform(fp8, dict(layer_heads))
    return by_spec, config, Object(kv_cache_groups=groups, num_blocks=BLOCKS), tensors, platform


def spec_of(*rank, weights="tiny@1"):
    return layers.whole_spec(weights, "", [part.layer for part in layers.read_layers(*rank)])


def checkpoint(seed):
    """A model's tensors: one that ranks split by row, one that they split by column, and one that all of them hold."""
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(8, 16, generator=generator) for name in ("rows", "columns", "norm")}


class Worker:
    def __init__(self, rank, tp, folder):
        self.rank, self.tp, self.model = rank, tp, torch.nn.Module()
        self.vllm_config = Object(
            model_config=Object(model=str(folder), model_weights="", revision=None),
            load_config=Object(load_format="auto"),
            parallel_config=Object(enable_eplb=False),
            speculative_config=None,
        )
        self.reload_weights() if folder else self.update_weights(checkpoint(0))

    def get_model(self):
        return self.model

    def update_weights(self, tensors):
        for name, tensor in tensors.items():
            part = tensor if name == "norm" else tensor.chunk(self.tp, dim=int(name == "columns"))[self.rank]
            self.model.register_parameter(name, torch.nn.Parameter(part.clone()))

    def reload_weights(self, weights_path=None):
        config = self.vllm_config.model_config
        config.model = weights_path or config.model
        self.update_weights(load_file(f"{config.model}/model.safetensors"))

    def add_lora(self, *_):
        """Nothing that these do can be seen from the scheduler."""

    remove_lora = reset_encoder_cache = synchronize_device = execute_model = add_lora


class Core:
    """An `EngineCore`, its executor and its workers."""

    def __init__(self, tp, folder):
        self.workers, self.version = [Worker(rank, tp, folder) for rank in range(tp)], "default"
        self.model_executor = Object(collective_rpc=self._run, is_sleeping=False)
        self.paused = False

    def call(self, method, *args, **kwargs):
        return self.model_executor.collective_rpc(method, args=args, kwargs=kwargs)

    def get_weight_version(self):
        return self.version

    def is_scheduler_paused(self):
        return self.paused

    def reset_prefix_cache(self):
        return True

    def resume_scheduler(self):
        self.paused = False

    def _run(self, method, timeout=None, args=(), kwargs=None):
        method = method if callable(method) else getattr(Worker, method)
        return [method(worker, *args, **kwargs or {}) for worker in self.workers]


class CacheManager:
    """Every block starts out cached. `references` counts those that the connector holds."""

    def __init__(self, groups):
        self.blocks = [Object(block_id=block, block_hash=block or None) for block in range(BLOCKS)]
        self.single_type_managers = [Object(num_cached_block={}) for _ in range(groups)]
        self.block_pool = self.coordinator = self
        self.held, self.references = {}, Counter()

    @property
    def cached(self):
        return [block.block_id for block in self.blocks if block.block_hash]

    def get_block_ids(self, request_id):
        return self.held.get(request_id, ([],))

    def evict_blocks(self, block_ids):
        for block in block_ids:
            self.blocks[block].block_hash = None

    def touch(self, blocks):
        self.references.update(block.block_id for block in blocks)

    def free_blocks(self, blocks):
        self.references.subtract(block.block_id for block in blocks)


class Instance:
    """A scheduler half and a worker half for each rank. `windows` has an entry for each cache group."""

    def __init__(
        self, chosen, *, tp=1, windows=(None,), block=BLOCK, weights="tiny@1", folder=None, hashes_media=True, **options
    ):
        self.core, self.cache = Core(tp, folder), CacheManager(len(windows))
        weights = weights_of(self.core.workers[0].vllm_config.model_config, "auto") if folder else weights
        sizes = {"block_size": block, "num_heads": HEADS // tp, "num_kv_heads": HEADS // tp}
        specs = [window_spec(tokens, **sizes) if tokens else cache_spec(**sizes) for tokens in windows]
        self.block, self.windows, self.workers, self.tensors, gathered = block, windows, [], [], []
        for rank in range(tp):
            arguments = rank_of(specs, tp=tp, **options)
            spec = spec_of(*arguments, weights=weights)
            pool = layers.wrap_layers(spec, layers.read_layers(*arguments), rank, tp)
            place = WorkerRank(rank, tp, 0, lambda value: gathered.append(value) or gathered)
            self.workers.append(WorkerHalf(chosen, pool, place, [block] * len(specs)))
            self.tensors.append(arguments[3])
        salts = Salts(hashes_media=hashes_media)
        watch = WeightWatch(self.core, weights, salts)
        incarnation, blocks = self.workers[0].engine.incarnation, [block] * len(specs)
        instance = scheduler.Instance(spec, gathered[0], incarnation, "engine", blocks, tp, tp, lookahead=0)
        self.scheduler = scheduler.SchedulerHalf(chosen, instance, cache=self.cache, salts=salts, watch=watch)
        self.free = random.sample(range(1, BLOCKS), BLOCKS - 1)
        self.reports, self.samples = Counter(), Counter()
        self.failed, self.bad_blocks = set(), set()

    def close(self):
        for worker in self.workers:
            worker.engine.close()

    def step(self, *scheduled, tokens=None, forward=bytes):
        """`forward` queues the pass for the requests that are scheduled: for `tokens` of each, or all the rest."""
        counts = {it.request_id: tokens or it.num_tokens - it.num_computed_tokens for it in scheduled}
        self.cache.held |= {request.request_id: request.blocks for request in scheduled}
        step, ended, handed_over = self.scheduler.take_commands(counts), Ended(), []
        for worker in self.workers:
            worker.before_forward(commands := copy.copy(step))
            forward()
            worker.after_forward(commands)
            progress = worker.poll()
            self.reports.update([*progress.handed_over, *progress.loaded])
            handed_over += [name for name in progress.handed_over if self.reports[name] == len(self.workers)]
            ended += worker.take_ended()
            self.failed |= progress.failed
            self.bad_blocks |= progress.bad_blocks
            for name, labels, value in worker.meter.take():
                self.samples[name, *labels] += value
        self.scheduler.reported(handed_over, ended)

    def step_until(self, condition):
        until(lambda: self.step() or condition())

    def wait(self, request):
        """Step until each rank has reported a request. vLLM counts reports, so one more would free blocks twice."""
        deadline = time.monotonic() + 60
        while self.reports[request.request_id] < len(self.workers):
            assert time.monotonic() < deadline
            self.step()
            time.sleep(0.001)
        self.step()
        assert self.reports.pop(request.request_id) == len(self.workers)

    def allocate(self, request):
        request.blocks = [[self.free.pop() for _ in range(-(-request.num_tokens // self.block))] for _ in self.windows]

    def admit(self, request, cached_tokens=0):
        """Queue and schedule a request of which vLLM has cached some tokens. Returns how many more it loads."""
        self.scheduler.added(request)
        self.allocate(request)
        self.compute(request, cached_tokens)
        return self.schedule(request, cached_tokens)

    def match(self, request, cached_tokens=0):
        """Ask again, as vLLM does on each step, until there is an answer."""
        deadline = time.monotonic() + 60
        while (tokens := self.scheduler.match(request, cached_tokens)) is None:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return tokens

    def schedule(self, request, cached_tokens=0):
        tokens = self.match(request, cached_tokens)
        self._free_before_windows(request, cached_tokens + tokens)
        self.scheduler.allocated(request, request.blocks, tokens)
        return tokens

    def finish(self, request, status="FINISHED_LENGTH_CAPPED"):
        request.status = Object(name=status)
        self._free_before_windows(request, request.num_computed_tokens)
        return self.scheduler.finished(request, request.blocks)

    def _free_before_windows(self, request, tokens):
        for table, window in zip(request.blocks, self.windows, strict=False):
            skipped = max(0, tokens - window + 1) // self.block if window else 0
            table[:skipped] = [0] * skipped

    def prefill(self, request):
        """Run a request from start to end. Returns its `kv_transfer_params`."""
        assert self.admit(request) == 0
        self.step(request)
        self.compute(request, request.num_tokens)
        params = self.finish(request)[1]
        self.step()
        return params

    def compute(self, request, tokens):
        request.num_computed_tokens = tokens
        for cell, truth in self._cells(request, tokens, needed_only=False):
            cell[:] = truth

    def holds(self, request, tokens):
        """Whether the pages hold all that the next token attends to."""
        return all(np.array_equal(cell, truth) for cell, truth in self._cells(request, tokens, needed_only=True))

    def holds_cached(self, request, tokens):
        """Whether every row is right in every block that vLLM would cache after a load."""
        return all(np.array_equal(cell, truth) for cell, truth in self._cells(request, tokens, cached_only=True))

    def _cells(self, request, tokens, needed_only=False, cached_only=False):
        for rank, tensors in enumerate(self.tensors):
            for name, tensor in tensors.items():
                layer, (_, heads, rows, _), array = int(name.split(".")[1]), tensor.shape, tensor.numpy()
                group = layer % len(self.windows)
                truth = np.random.default_rng([layer, request.all_token_ids[0]]).random((tokens, HEADS, WIDTH), "f")
                window = needed_only and self.windows[group]
                for position in range(max(0, tokens - window + 1) if window else 0, tokens):
                    block = position // self.block
                    first_cached = self.cache.single_type_managers[group].num_cached_block.get(request.request_id, 0)
                    if cached_only and (block < first_cached or not request.blocks[group][block]):
                        continue
                    slot = request.blocks[group][position // self.block] * self.block + position % self.block
                    yield array[slot // rows, :, slot % rows], truth[position, rank * heads : (rank + 1) * heads]
