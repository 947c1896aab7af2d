"""Stand-ins for the vLLM objects that the connector reads, and an instance that calls its halves as vLLM does."""

import random
import time
from collections import Counter
from types import SimpleNamespace as Object

import numpy as np
import torch

from kvferry.engine.hosts.vllm import layout
from kvferry.engine.hosts.vllm.scheduler import SchedulerHalf
from kvferry.engine.hosts.vllm.settings import Settings
from kvferry.engine.hosts.vllm.worker import Place, WorkerHalf

BLOCK, BLOCKS, HEADS, WIDTH = 16, 48, 4, 8
ASK = {"do_remote_decode": True}


def settings(role="kv_both", policy="recompute", **extra):
    return Settings.read(Object(kv_role=role, kv_load_failure_policy=policy, kv_connector_extra_config=extra))


class Request:
    def __init__(self, length, params=None, *, seed=0, **fields):
        self.request_id = f"request-{random.getrandbits(64)}"
        self.all_token_ids = [1000 * seed + position for position in range(length)]
        self.num_tokens = self.num_prompt_tokens = length
        self.num_computed_tokens = self.num_in_flight_tokens = 0
        self.kv_transfer_params = params
        self.lora_request = self.cache_salt = self.prompt_embeds = self.prompt_is_token_ids = None
        self.mm_features = []
        self.blocks = []
        vars(self).update(fields)


def cache_spec(kind="FullAttentionSpec", **fields):
    known = {"block_size": BLOCK, "num_heads": HEADS, "num_kv_heads": HEADS, "tokens_per_state": 1}
    known |= {"kv_quant_mode": Object(name="NONE"), "max_tp_shards": None, "extra_retained_tokens": 0}
    return type(kind, (Object,), {})(**known | fields)


def window_spec(tokens, **fields):
    return cache_spec("SlidingWindowSpec", sliding_window=tokens, **fields)


def rank_of(specs, *, backend="FLASH_ATTN", isa="vec", tp=1, total_heads=HEADS, parts=1, cache_dtype="auto"):
    """The arguments of `read_pages`: two layers of noise for each group, token-major in memory as on a GPU."""
    groups, tensors = [], {}
    for index, spec in enumerate(specs):
        names = [f"layers.{index + step * len(specs)}.attn" for step in range(2)]
        groups.append(Object(layer_names=names, kv_cache_spec=spec, host_resident=False, enable_kv_transfer=True))
        for name in names:
            shape = BLOCKS * parts, spec.block_size // parts, spec.num_heads, WIDTH
            tensor = torch.rand(shape).add(1).transpose(1, 2)
            tensors[name] = tensor.contiguous() if backend == "CPU_ATTN" else tensor
    module = Object(get_attn_backend=lambda: Object(get_name=lambda: backend), isa=isa)
    config = Object(
        compilation_config=Object(static_forward_context=dict.fromkeys(tensors, module)),
        cache_config=Object(cache_dtype=cache_dtype),
        model_config=Object(max_model_len=4096, get_total_num_kv_heads=lambda: total_heads),
        parallel_config=Object(tensor_parallel_size=tp),
    )
    return config, Object(kv_cache_groups=groups, num_blocks=BLOCKS), tensors


def spec_of(*rank, weights="tiny@1"):
    return layout.whole_spec(weights, "", [part.layer for part in layout.read_pages(*rank)])


class Instance:
    """A scheduler half and a worker half for each rank. `windows` has an entry for each cache group."""

    def __init__(self, chosen, *, tp=1, windows=(None,), block=BLOCK, weights="tiny@1", **options):
        sizes = {"block_size": block, "num_heads": HEADS // tp, "num_kv_heads": HEADS // tp}
        specs = [window_spec(tokens, **sizes) if tokens else cache_spec(**sizes) for tokens in windows]
        self.block, self.windows, self.workers, self.tensors, gathered = block, windows, [], [], []
        for rank in range(tp):
            arguments = rank_of(specs, tp=tp, **options)
            spec = spec_of(*arguments, weights=weights)
            pool = layout.wrap_pages(spec, layout.read_pages(*arguments), rank, tp)
            place = Place(rank, tp, 0, lambda value: gathered.append(value) or gathered)
            self.workers.append(WorkerHalf(chosen, pool, place, [block] * len(specs)))
            self.tensors.append(arguments[2])
        self.scheduler = SchedulerHalf(chosen, spec, gathered[0], "engine", [block] * len(specs))
        self.free = random.sample(range(1, BLOCKS), BLOCKS - 1)
        self.reports, self.samples = Counter(), Counter()
        self.failed, self.bad_blocks = set(), set()

    def close(self):
        for worker in self.workers:
            worker.engine.close()

    def step(self):
        commands = self.scheduler.take_commands()
        for worker in self.workers:
            worker.run(commands)
            progress = worker.poll()
            self.reports.update([*progress.handed_over, *progress.loaded])
            self.failed |= progress.failed
            self.bad_blocks |= progress.bad_blocks
            for name, labels, value in worker.meter.take():
                self.samples[name, *labels] += value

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

    def schedule(self, request, cached_tokens=0):
        tokens = self.scheduler.match(request, cached_tokens)
        self.scheduler.allocated(request, request.blocks, tokens)
        return tokens

    def finish(self, request, status="FINISHED_LENGTH_CAPPED"):
        request.status = Object(name=status)
        for table, window in zip(request.blocks, self.windows, strict=False):
            skipped = max(0, request.num_computed_tokens - window + 1) // self.block if window else 0
            table[:skipped] = [0] * skipped
        return self.scheduler.finished(request, request.blocks)

    def prefill(self, request):
        """Run a request from start to end. Returns its `kv_transfer_params`."""
        assert self.admit(request) == 0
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

    def _cells(self, request, tokens, needed_only):
        for rank, tensors in enumerate(self.tensors):
            for name, tensor in tensors.items():
                layer, (_, heads, rows, _), array = int(name.split(".")[1]), tensor.shape, tensor.numpy()
                group = layer % len(self.windows)
                truth = np.random.default_rng([layer, request.all_token_ids[0]]).random((tokens, HEADS, WIDTH), "f")
                window = needed_only and self.windows[group]
                for position in range(max(0, tokens - window + 1) if window else 0, tokens):
                    slot = request.blocks[group][position // self.block] * self.block + position % self.block
                    yield array[slot // rows, :, slot % rows], truth[position, rank * heads : (rank + 1) * heads]
