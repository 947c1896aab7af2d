"""The architectures whose caches are known, by `model_type`. Each follows its class in transformers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kvferry.engine.layout.hf import layers, schedules
from kvferry.engine.layout.hf.fields import Fields
from kvferry.engine.layout.hf.layers import Layer, Parts, Precision
from kvferry.engine.layout.hf.schedules import CHUNKED, FULL, HEAVY, INDEXED, LINEAR, SLIDING, SPARSE, every, uniform


@dataclass(frozen=True)
class Family:
    """How to read one architecture's config.

    `needs` are fields that other families derive, but for which this one's class has a constant: one checkpoint's
    value, and so a guess for any other. `reads` are the telltale fields of other caches that this family explains.
    """

    layers: Mapping[str, Layer]
    schedule: schedules.Schedule
    needs: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    defaults: Mapping[str, int] = field(default_factory=dict)


def _compressed(kind: str, ratio: int) -> Layer:
    def layer(config: Fields, precision: Precision) -> Parts:
        rate = config.section("compress_rates").number(kind, default=ratio)
        return layers.compressed(config, precision, ratio=rate, sparse=kind == SPARSE)

    return layer


_KV = ("num_key_value_heads",)
_KV_AND_WIDTH = ("num_key_value_heads", "head_dim")
_SLIDES: dict[str, Layer] = {FULL: layers.attention, SLIDING: layers.windowed}
_BAMBA: dict[str, Layer] = {FULL: layers.attention, LINEAR: layers.bamba_mamba2}

_PLAIN = Family({FULL: layers.attention}, uniform(FULL))
_MLA = Family({FULL: layers.latent}, uniform(FULL), reads=("kv_lora_rank",))

_BY_NAMES = {
    "llama gpt2 gptj gpt_neox opt phi olmo olmo2 olmoe granite granitemoe granitemoeshared cohere nemotron": _PLAIN,
    "glm4_moe ernie4_5_moe stablelm qwen3_vl_moe_text": replace(_PLAIN, needs=_KV),
    "gemma glm glm4 ernie4_5 minimax_m2 seed_oss qwen3_vl_text": replace(_PLAIN, needs=_KV_AND_WIDTH),
    "mistral ministral": Family(_SLIDES, schedules.mistral, _KV),
    "ministral3": Family(_SLIDES, schedules.sliding_if_set, _KV_AND_WIDTH),
    "mixtral phimoe starcoder2": Family(_SLIDES, schedules.sliding_if_set, _KV),
    "phi3": Family(_SLIDES, schedules.sliding_if_set),
    "qwen2 qwen2_vl_text qwen2_5_vl_text": Family(_SLIDES, schedules.qwen, _KV),
    "qwen3": Family(_SLIDES, schedules.qwen, _KV_AND_WIDTH),
    "qwen2_moe": Family(_SLIDES, schedules.qwen2_moe, _KV),
    "qwen3_moe": Family(_SLIDES, schedules.qwen3_moe, _KV),
    "smollm3": Family(_SLIDES, schedules.smollm3, _KV),
    "gemma2 gpt_oss": Family(_SLIDES, every(2, SLIDING), _KV_AND_WIDTH),
    "olmo3": Family(_SLIDES, every(4, SLIDING)),
    "cohere2": Family(_SLIDES, every(4, SLIDING, "sliding_window_pattern")),
    # The published Gemma 3 configs leave out whatever equals the class's default.
    "gemma3_text": Family(
        _SLIDES,
        every(6, SLIDING, "sliding_window_pattern"),
        defaults={"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096},
    ),
    "llama4_text": Family({FULL: layers.attention, CHUNKED: layers.chunked}, schedules.llama4, _KV_AND_WIDTH),
    "deepseek_v2 deepseek_v3 kimi_k2 glm4_moe_lite mistral4": _MLA,
    "deepseek_v32 glm_moe_dsa": Family(
        {INDEXED: layers.indexed_latent, FULL: layers.latent},
        uniform(INDEXED),
        reads=("kv_lora_rank", "index_head_dim"),
    ),
    "deepseek_v4": Family(
        {SLIDING: layers.shared_window, SPARSE: _compressed(SPARSE, 4), HEAVY: _compressed(HEAVY, 128)},
        schedules.deepseek_v4,
        reads=("compress_ratios", "index_head_dim"),
    ),
    "minimax_m3 minimax_m3_vl_text": Family(
        {FULL: layers.attention, INDEXED: layers.indexed},
        schedules.minimax_m3,
        _KV_AND_WIDTH,
        reads=("sparse_attention_config", "index_head_dim"),
    ),
    "qwen3_next qwen3_5_text qwen3_5_moe_text": Family(
        {FULL: layers.attention, LINEAR: layers.gated_delta_net},
        every(4, LINEAR, "full_attention_interval"),
        _KV_AND_WIDTH,
    ),
    "kimi_linear": Family(
        {FULL: layers.latent, LINEAR: layers.kimi_delta},
        schedules.kimi_linear,
        reads=("kv_lora_rank", "linear_attn_config"),
    ),
    "nemotron_h": Family(
        {FULL: layers.attention, LINEAR: layers.nemotron_mamba2, "moe": layers.uncached, "mlp": layers.uncached},
        schedules.nemotron_h,
        _KV_AND_WIDTH,
        reads=("hybrid_override_pattern",),
    ),
    "bamba": Family(_BAMBA, schedules.bamba, _KV),
    "granitemoehybrid": Family(_BAMBA, schedules.listed),
    "falcon_h1": Family({"hybrid": layers.attention_beside_mamba2}, uniform("hybrid"), _KV),
    "mamba2": Family({LINEAR: layers.mamba2}, uniform(LINEAR)),
}

FAMILIES = {name: family for names, family in _BY_NAMES.items() for name in names.split()}

WRAPPERS: Mapping[str, str | None] = {
    "gemma3": "gemma3_text",
    "kimi_k25": "deepseek_v3",
    "kimi_k3": "kimi_linear",
    "llama4": "llama4_text",
    "llava": None,
    "llava_next": None,
    "llava_onevision": None,
    "minimax_m3_vl": "minimax_m3_vl_text",
    "mistral3": None,
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""Multimodal models whose only cache is their language model's, and its type where the config needn't give it."""

TELLTALES = (
    "add_cross_attention",
    "block_configs",
    "compress_ratios",
    "cross_attention_layers",
    "hybrid_override_pattern",
    "index_head_dim",
    "is_encoder_decoder",
    "kv_lora_rank",
    "kv_sharing_modes",
    "linear_attn_config",
    "multi_query",
    "num_kv_shared_layers",
    "per_layer_config",
    "sparse_attention_config",
    "use_bidirectional_attention",
)
"""Fields that change a cache. A derived model often keeps its parent's `model_type` and adds one of these."""
