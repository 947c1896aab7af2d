"""The architectures whose caches are known, by `model_type`. Each follows its class in transformers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kvferry.engine.layout.hf import drafts, layers, overrides, recurrent, revisions, schedules
from kvferry.engine.layout.hf.fields import Fields
from kvferry.engine.layout.hf.layers import Layer, Parts, Precision
from kvferry.engine.layout.hf.schedules import (
    CHUNKED,
    CONV,
    EMBEDDING,
    FULL,
    HEAVY,
    HYBRID,
    HYBRID_SLIDING,
    INDEX_ONLY,
    INDEXED,
    LINEAR,
    SLIDING,
    SPARSE,
    UNCACHED,
    every,
    uniform,
)


@dataclass(frozen=True)
class Family:
    """How to read one architecture's config.

    `needs` are fields that other families derive, but for which this one's class has a constant: one checkpoint's
    value, and so a guess for any other. `reads` are the telltale fields of other caches that this family explains.
    `spellings` give the field to read if one is unset.
    """

    layers: Mapping[str, Layer]
    schedule: schedules.Schedule
    needs: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    defaults: Mapping[str, int] = field(default_factory=dict)
    spellings: Mapping[str, str] = field(default_factory=dict)
    revise: revisions.Revision = revisions.none
    override: overrides.Override = overrides.none
    drafts: schedules.Schedule = drafts.unknown_if_any


def _compressed(kind: str, ratio: int) -> Layer:
    def layer(config: Fields, precision: Precision) -> Parts:
        rate = config.section("compress_rates").number(kind, default=ratio)
        return layers.compressed(config, precision, ratio=rate, sparse=kind == SPARSE)

    return layer


def _ropeless(layer: Layer) -> Layer:
    return lambda config, precision: layer(config.with_values({"qk_rope_head_dim": 0}), precision)


_KV = ("num_key_value_heads",)
_KV_AND_WIDTH = ("num_key_value_heads", "head_dim")
_SLIDES: dict[str, Layer] = {FULL: layers.attention, SLIDING: layers.windowed}
_BAMBA: dict[str, Layer] = {FULL: layers.attention, LINEAR: recurrent.bamba_mamba2}
_DELTA: dict[str, Layer] = {FULL: layers.attention, LINEAR: recurrent.gated_delta_net}
_KDA: dict[str, Layer] = {FULL: layers.latent, LINEAR: recurrent.kimi_delta}
_GEMMA: dict[str, Layer] = {**_SLIDES, UNCACHED: layers.uncached}
_MLA_INDEX = ("kv_lora_rank", "index_head_dim")

_PLAIN = Family({FULL: layers.attention}, uniform(FULL))
_MLA = Family({FULL: layers.latent}, uniform(FULL), reads=("kv_lora_rank",))
_DSA = Family(
    {INDEXED: layers.indexed_latent, FULL: layers.latent},
    uniform(INDEXED),
    reads=_MLA_INDEX,
    revise=revisions.shared_indexes,
    drafts=drafts.uniform(INDEXED),  # a draft has an index of its own, even where most layers share one
)

_BY_NAMES = {
    "llama gpt2 gptj gpt_neox opt phi olmo olmo2 olmoe granite granitemoe granitemoeshared cohere nemotron "
    "apertus arcee flex_olmo": _PLAIN,
    "stablelm qwen3_vl_moe_text glm4v_text glm4v_moe_text ernie4_5_vl_moe_text": replace(_PLAIN, needs=_KV),
    "glm4_moe": replace(_PLAIN, needs=_KV, drafts=drafts.uniform(FULL)),
    "ernie4_5_moe": replace(_PLAIN, needs=_KV, drafts=drafts.uniform(FULL, default=0)),
    "gemma glm glm4 ernie4_5 minimax_m2 seed_oss qwen3_vl_text internlm3 solar_open sarvam_moe": replace(
        _PLAIN, needs=_KV_AND_WIDTH
    ),
    "hunyuan_v1_dense hunyuan_v1_moe": replace(_PLAIN, spellings={"head_dim": "attention_head_dim"}),
    "hy_v3": replace(_PLAIN, needs=_KV_AND_WIDTH, drafts=drafts.uniform(FULL)),
    "step3_text": replace(_PLAIN, needs=("head_dim",), override=overrides.step3),
    "nemotron-nas": Family(
        {FULL: layers.attention, UNCACHED: layers.uncached},
        schedules.nemotron_nas,
        reads=("block_configs",),
        override=overrides.nemotron_nas,
    ),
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
    "mimo": Family(_SLIDES, schedules.qwen, _KV, drafts=drafts.uniform(FULL)),
    "afmoe": Family(_SLIDES, every(4, SLIDING, "global_attn_every_n_layers"), ("head_dim",)),
    "cohere2_moe": Family(_SLIDES, schedules.listed, ("head_dim",)),
    "cwm": Family(_SLIDES, schedules.first_of_four, _KV_AND_WIDTH),
    "granite_swa": Family(_SLIDES, schedules.first_of_four, _KV),
    "dots1": Family(_SLIDES, schedules.dots1, _KV),
    "exaone4 exaone4_5_text exaone_moe": Family(_SLIDES, schedules.exaone4, _KV),
    "laguna": Family(_SLIDES, uniform(FULL), _KV_AND_WIDTH),
    "mellum": Family(_SLIDES, uniform(FULL), _KV_AND_WIDTH, drafts=drafts.listed(SLIDING, default=0)),
    "muse_glimmer_text muse_spark_text": Family(_SLIDES, schedules.last_of_four, _KV_AND_WIDTH),
    "gemma3n_text": Family(
        _GEMMA, every(5, SLIDING), _KV_AND_WIDTH, reads=("num_kv_shared_layers",), revise=revisions.gemma3n
    ),
    "gemma4_text gemma4_unified_text": Family(
        _GEMMA,
        every(6, SLIDING),
        _KV_AND_WIDTH,
        reads=("num_kv_shared_layers", "per_layer_config", "use_bidirectional_attention"),
        defaults={"num_kv_shared_layers": 0},
        revise=revisions.gemma4,
        override=overrides.gemma4,
    ),
    "mimo_v2_flash mimo_v2": Family(
        {FULL: layers.narrow_values, SLIDING: layers.windowed_narrow_values},
        schedules.mimo_v2,
        _KV_AND_WIDTH,
        revise=revisions.mimo_v2,
        override=overrides.mimo_v2,
        drafts=drafts.uniform(SLIDING),
    ),
    "step3p5": Family(
        _SLIDES,
        schedules.step3p5,
        _KV_AND_WIDTH,
        reads=("per_layer_config",),
        spellings={"num_key_value_heads": "num_attention_groups"},
        override=overrides.step3p5,
        drafts=drafts.step3p5,
    ),
    "deepseek_v2 mistral4 axk1 minicpm3 sarvam_mla": _MLA,
    "deepseek_v3 kimi_k2 glm4_moe_lite": replace(_MLA, drafts=drafts.uniform(FULL)),
    "longcat_flash": replace(_MLA, schedule=schedules.longcat),
    "deepseek_v32 glm_moe_dsa": _DSA,
    "hy_v4": replace(_DSA, defaults={"index_topk_freq": 4}),
    "axk2": Family({INDEXED: layers.plainly_indexed_latent}, uniform(INDEXED), reads=_MLA_INDEX),
    "mistral_large4_text": Family(
        {
            INDEXED: layers.plainly_indexed_latent,
            FULL: layers.latent,
            INDEXED + schedules.ROPELESS: _ropeless(layers.plainly_indexed_latent),
            FULL + schedules.ROPELESS: _ropeless(layers.latent),
            INDEX_ONLY: layers.plain_index,
            UNCACHED: layers.uncached,
        },
        uniform(INDEXED),
        reads=(*_MLA_INDEX, "kv_source_layers"),
        revise=revisions.mistral_large4,
    ),
    "deepseek_v4": Family(
        {SLIDING: layers.shared_window, SPARSE: _compressed(SPARSE, 4), HEAVY: _compressed(HEAVY, 128)},
        schedules.deepseek_v4,
        reads=("compress_ratios", "index_head_dim"),
        drafts=drafts.deepseek_v4,
    ),
    "minimax_m3 minimax_m3_text minimax_m3_vl_text": Family(
        {FULL: layers.attention, INDEXED: layers.indexed},
        schedules.minimax_m3,
        _KV_AND_WIDTH,
        reads=("sparse_attention_config", "index_head_dim"),
        revise=revisions.shared_indexes,
        drafts=drafts.uniform(INDEXED, "num_mtp_modules"),
    ),
    "qwen3_next qwen3_5_text qwen3_5_moe_text": Family(
        _DELTA, every(4, LINEAR, "full_attention_interval"), _KV_AND_WIDTH, drafts=drafts.uniform(FULL)
    ),
    "olmo_hybrid": Family(_DELTA, schedules.listed),
    "qwen4_text qwen4_moe_text qwen4_exp_text": Family(
        {
            INDEXED: layers.pooled_index_attention,
            LINEAR: recurrent.gated_delta_net,
            EMBEDDING: recurrent.gated_delta_net_with_embeddings,
        },
        every(4, LINEAR, "full_attention_interval"),
        _KV_AND_WIDTH,
        reads=("indexer_head_dim", "ple_layer_ids"),
        revise=revisions.qwen4,
        drafts=drafts.qwen4,
    ),
    "kimi_linear": Family(
        _KDA, schedules.kimi_linear, reads=("kv_lora_rank", "linear_attn_config"), drafts=drafts.uniform(FULL)
    ),
    "bailing_hybrid": Family(
        _KDA,
        every(6, LINEAR, "layer_group_size"),
        reads=("kv_lora_rank",),
        spellings={
            "linear_num_heads": "num_attention_heads",
            "linear_head_dim": "head_dim",
            "linear_conv_kernel_dim": "short_conv_kernel_size",
        },
        drafts=drafts.uniform(FULL),
    ),
    "glm5_next_text": Family(
        {**_KDA, INDEXED: layers.pooled_index_latent},
        every(4, LINEAR),
        reads=(*_MLA_INDEX, "linear_attn_config"),
        revise=revisions.glm5_next,
        drafts=drafts.uniform(INDEXED),
    ),
    "nemotron_h": Family(
        {FULL: layers.attention, LINEAR: recurrent.nemotron_mamba2, "moe": layers.uncached, "mlp": layers.uncached},
        schedules.nemotron_h,
        _KV_AND_WIDTH,
        reads=("hybrid_override_pattern",),
        spellings={"head_dim": "attention_head_dim"},
        drafts=drafts.nemotron_h,
    ),
    "bamba": Family(_BAMBA, schedules.bamba, _KV),
    "granitemoehybrid": Family(_BAMBA, schedules.listed),
    "falcon_h1": Family({HYBRID: recurrent.attention_beside_mamba2}, uniform(HYBRID), _KV),
    "mamba2": Family({LINEAR: recurrent.mamba2}, uniform(LINEAR)),
    "mamba falcon_mamba": Family({LINEAR: recurrent.mamba}, uniform(LINEAR)),
    "jamba": Family(
        {FULL: layers.attention, LINEAR: recurrent.jamba_mamba},
        schedules.jamba,
        _KV,
    ),
    "lfm2 lfm2_moe": Family({FULL: layers.attention, CONV: recurrent.short_conv}, schedules.lfm2, _KV),
    "inkling_text inkling2_text": Family(
        {HYBRID: recurrent.attention_with_convs, HYBRID_SLIDING: recurrent.windowed_with_convs},
        schedules.inkling,
        _KV_AND_WIDTH,
        spellings={"conv_kernel_size": "sconv_kernel_size", "sliding_window_size": "sliding_window"},
        override=overrides.inkling,
    ),
}

FAMILIES = {name: family for names, family in _BY_NAMES.items() for name in names.split()}

TELLTALES = (
    "add_cross_attention",
    "block_configs",
    "compress_ratios",
    "cross_attention_layers",
    "hybrid_override_pattern",
    "index_head_dim",
    "indexer_head_dim",
    "is_encoder_decoder",
    "kv_lora_rank",
    "kv_sharing_modes",
    "kv_source_layers",
    "linear_attn_config",
    "multi_query",
    "num_kv_shared_layers",
    "per_layer_config",
    "ple_layer_ids",
    "sparse_attention_config",
    "use_bidirectional_attention",
    "use_cla",
)
"""Fields that change a cache. A derived model often keeps its parent's `model_type` and adds one of these."""
