"""vLLM's configuration for a toy instance, and the process-wide state that many instances must share."""

import gc
import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from caches.layers import block_tokens_of, describe, state_block_tokens
from caches.models import MAX_TOKENS
from safetensors.torch import save_file
from vllm import config as configs
from vllm.distributed import parallel_state
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched import scheduler
from vllm.v1.engine import core
from vllm_workers import current, own_copy

try:
    from vllm.v1.core.kv_cache_planning import get_kv_cache_groups
except ImportError:  # 0.32
    get_kv_cache_groups = kv_cache_utils.get_kv_cache_groups

CHECKPOINTS = "first", "second"
# A trainer sends these, so no file holds them. An update without a version leaves the last one standing.
VERSIONED = "step 1", "step 2"
UNVERSIONED = "trial 1", "trial 2"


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
        patch.object(scheduler, "MultiModalBudget", lambda *_, **__: budget),
        patch.object(core, "freeze_gc_heap", lambda: None),  # or no instance would ever be collected
    ):
        gc.freeze()
        yield config


def conv_layout(model):
    """A context in which vLLM reads this model's layout as it would from VLLM_SSM_CONV_STATE_LAYOUT."""
    return patch.object(mamba_utils, "get_conv_state_layout", lambda: model.conv_layout)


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
        prefix_match_unit=setup.match_unit,
        cache_dtype=model.cache_dtype,
        kv_cache_layout=setup.layout,
        mamba_block_size=state_block_tokens(setup) if model.has_state else None,
        mamba_cache_mode="align" if model.has_state and setup.prefix_caching else "none",  # until 0.34
    )
    vars(config.scheduler_config).update(
        async_scheduling=setup.asynchronous,
        disable_hybrid_kv_cache_manager=not model.hybrid,
        enable_chunked_prefill=True,
        max_num_batched_tokens=setup.batch_tokens,
        max_num_scheduled_tokens=setup.batch_tokens,
        max_num_seqs=setup.batch_requests,
    )
    if model.lookahead:
        config.speculative_config = _drafter(config, model.lookahead, setup.draft_tokens)
        if hasattr(config, "_resolve_num_hash_lookahead_tokens"):
            config.num_hash_lookahead_tokens = config._resolve_num_hash_lookahead_tokens()  # noqa: SLF001
    config.cache_config.num_gpu_blocks_override = _pool_blocks(config, model, setup)
    return config


def _drafter(config, lookahead, draft_tokens):
    """What the releases read of a `SpeculativeConfig` for MTP, which has a module for each token of lookahead."""
    counts = {"num_lookahead_tokens": draft_tokens, "num_scheduled_spec_tokens": draft_tokens}
    counts |= {"num_prefill_lookahead_tokens": lookahead, "num_hash_lookahead_tokens": lookahead}
    return SimpleNamespace(
        method="mtp",
        draft_model_config=config.model_config,
        speculator_config=SimpleNamespace(**counts),
        num_speculative_tokens=draft_tokens,
        num_speculative_tokens_per_batch_size=None,
        max_num_new_slots_for_drafting=0,
        uses_target_hidden_states=True,
        disable_eagle_block_drop=False,
        disable_lookahead_block_hashes=False,
        use_multi_module_mtp=lambda: lookahead > 1,
        **dict.fromkeys(["use_eagle", "use_eagle_block_drop", "needs_eagle_block_drop"], lambda: True),
        **dict.fromkeys(["use_dspark", "use_dflash", "uses_draft_model"], lambda: False),
    )


def _pool_blocks(config, model, setup):
    """Room for `pool_requests` of the longest requests, and little more."""
    layers = {
        f"{cache.kind} {index} {cache.suffix}": describe(cache, model, setup, draft=False)
        for index, layer in enumerate(model.layers)
        for cache in layer
    }
    blocks = 0
    for group in get_kv_cache_groups(config, layers):
        is_state = group.layer_names[0].startswith("state")
        each = 3 + setup.draft_tokens if is_state else -(-MAX_TOKENS // block_tokens_of(group))
        blocks += setup.pool_requests * each + 3
    return blocks
