"""One vLLM instance without its HTTP server: the real engine core, stepped by the caller, over the toy workers."""

import hashlib
import queue

import torch
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal import inputs
from vllm.v1.engine import core
from vllm.v1.request import Request
from vllm_config import CHECKPOINTS, VERSIONED, checkpoint, configure
from vllm_workers import ToyExecutor

STOP_TOKEN = 1


class Core(core.EngineCoreProc):
    """The core of `vllm serve`, without its sockets and their threads."""

    def __init__(self, config):
        self.output_queue, self.engines_running = queue.Queue(), False
        core.EngineCore.__init__(self, config, ToyExecutor, True)
        self.scheduler.num_spec_tokens = 0  # the toy drafter writes its rows, and proposes no tokens


class Instance:
    """`ended` has the last output of each request. `counts` gains the connector's own counters."""

    def __init__(self, name, template, model, setup, weights, adapter_path, counts):
        self._template, self._adapter_path = template, str(adapter_path)
        self.name, self.setup, self.counts = name, setup, counts
        self.core = Core(configure(template, model, setup, weights))
        self.workers = self.core.model_executor.workers
        self.runner = self.workers[0].runner
        for worker in self.workers:
            worker.runner.expects_zeros = self.core.scheduler.needs_kv_cache_zeroing
        self.ended = {}
        self.media_scripts = []

    @property
    def weights(self):
        return self.workers[0].weights

    def load_weights(self, name):
        """A request that holds blocks may go on from them, as a running one does, though no worker knows it yet."""
        for request in self.core.scheduler.kv_holding_waiting:
            for worker in self.workers:
                admitted = worker.runner.admitted.setdefault(request.request_id, [])
                admitted.append((request.num_computed_tokens, self.weights))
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
        return self.runner.resumed_at.get(name)

    def number_media(self, script):
        """The front end's count of its prompts with media, once it has seen this one."""
        self.media_scripts += [script] if script.media else []
        return len(self.media_scripts)

    def add(self, name, script, max_tokens, params, media_number=0, *, abort_immediately=False):
        extra = {"script": script, "kv_transfer_params": params and dict(params)}
        request = Request(
            name,
            script.tokens[: script.prompt_tokens],
            SamplingParams(max_tokens=max_tokens, stop_token_ids=[STOP_TOKEN], extra_args=extra),
            None,
            mm_features=[self._feature(media_number, index, *item) for index, item in enumerate(script.media)],
            lora_request=LoRARequest("adapter", 1, self._adapter_path) if script.adapter else None,
            cache_salt=script.salt,
            block_hasher=self.core.request_block_hasher,
            abort_immediately=abort_immediately,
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

    def holds_first_row(self, name, script):
        """Whether a request that the model has not seen yet has been given a row. It can't tell with an adapter."""
        tables = self.core.scheduler.kv_cache_manager.get_block_ids(name)
        return all(tables) and any(it.runner.holds_first_row(script, tables, self.weights) for it in self.workers)

    def step(self):
        """One turn of the core's loop. Returns whether it `ran` the model, `waited` for a transfer, or was `idle`."""
        outputs, turn = {}, "idle"
        if self.core.has_work():
            for worker in self.workers:
                worker.poll()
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
        self.counts["preemptions"] += len(self.runner.preempted)
        self.counts["blocks copied by vLLM"] += self.runner.block_copies
        self.counts["rows checked"] += sum(worker.runner.rows_checked for worker in self.workers)
        self.core.model_executor.shutdown()
        self.core.scheduler.shutdown()
