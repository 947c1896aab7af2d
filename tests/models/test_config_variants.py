"""A family's other names and spellings, its draft layers, and the fingerprints that peers and stores rely on."""

import re
from pathlib import Path

import pytest
import transformers
from small_configs import GQA, GQA_BYTES, SMALL, multimodal, text
from tiny_models import saved_config

from kvferry.engine import CacheSpec
from kvferry.engine.layout.hf.families import FAMILIES
from kvferry.engine.layout.hf.names import WRAPPERS

M3, V4, NEMOTRON, MIMO = (SMALL[name].config for name in ("minimax_m3", "deepseek_v4", "nemotron_h", "mimo_v2_flash"))
GEMMA4 = SMALL["gemma4"].config["text_config"]
STEP = text("step3p5", 2, **GQA, sliding_window=12, layer_types=["full_attention", "sliding_attention"])
ONE_DRAFT = {"num_nextn_predict_layers": 1}

FINGERPRINTS = {
    "llama": "c9700364c3ca5073",
    "qwen3": "85d8d9f037be7b27",
    "qwen3_vl": "4e9cb817d8aee302",
    "deepseek_v3": "6d8e47741fa37f8d",
    "deepseek_v32": "bace53b9a7f88ffa",
    "glm_moe_dsa": "4f9e46e9ba634599",
    "deepseek_v4": "097ee51ee3a40fbf",
    "minimax_m3": "88f7e119c461856a",
    "gpt_oss": "d5c242c177305728",
    "qwen3_5": "719b58b9d5d3514e",
    "kimi_k3": "09a2f44b51dc9919",
    "nemotron_h": "5ba53623c6b3304a",
}


def spec_of(config, **options):
    return CacheSpec.from_hf_config(config, model="m", **options)


def named(config, model_type, architecture, **fields):
    return config | {"model_type": model_type, "architectures": [architecture]} | fields


def nas(*attentions):
    blocks = [{"attention": attention, "ffn": {"ffn_mult": 2.5}} for attention in attentions]
    return named(text("", len(blocks)), "nemotron-nas", "DeciLMForCausalLM", block_configs=blocks)


def shapes(spec, layer):
    return [(b.name.partition(".")[2], b.group, b.heads, b.width, b.dtype) for b in spec.buffers if b.layer == layer]


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_fingerprints_stay(name):
    assert spec_of(SMALL[name].config).fingerprint[:16] == FINGERPRINTS[name]


@pytest.mark.parametrize(
    ("variant", "plain"),
    [
        (named(M3, "minimax_m3", "MiniMaxM3ForCausalLM"), M3),
        (named(M3, "minimax_m3_text", "MiniMaxM3SparseForCausalLM"), M3),
        (named(M3, "minimax_m3_vl_text", "MiniMaxM3VLForCausalLM"), M3),
        (named(M3, None, "MiniMaxM3SparseForCausalLM"), M3),
        (
            named(
                {},
                "minimax_m3_vl",
                "MiniMaxM3SparseForConditionalGeneration",
                text_config=named(M3, None, "MiniMaxM3SparseForCausalLM"),
            ),
            M3,
        ),
        (named(V4, "deepseek_ref", "DeepseekV4ForCausalLM"), V4),
        (NEMOTRON | {"head_dim": None, "attention_head_dim": 32}, NEMOTRON),
        (named({}, "NemotronH_Nano_VL_V2", "NemotronH_Nano_VL_V2", llm_config=NEMOTRON), NEMOTRON),
        (named({}, "nemotron_h_omni", "NemotronH_Omni_Reasoning_V3", text_config=NEMOTRON), NEMOTRON),
        (named({}, "internvl_chat", "InternVLChatModel", llm_config=SMALL["qwen3"].config), SMALL["qwen3"].config),
        (named(SMALL["qwen3"].config, "mimo", "MiMoForCausalLM"), SMALL["qwen3"].config),
        (named(MIMO, "mimo_v2", "MiMoV2OmniForCausalLM"), MIMO),
        (named(GEMMA4, "gemma4_text", "Gemma4ForCausalLM", use_bidirectional_attention="vision"), GEMMA4),
        (GEMMA4 | {"global_head_dim": None, "per_layer_config": {"05": {"head_dim": 64}}}, GEMMA4),
        (named(STEP, "step3p7", "Step3p7FlashForCausalLM"), STEP),
        (named({}, "step3p7", "Step3p7ForConditionalGeneration", text_config=STEP), STEP),
        (named(STEP, "step3p5", "Step3p5ForCausalLM", num_key_value_heads=None, num_attention_groups=3), STEP),
        (
            multimodal("step3_vl", text("step3_text", 2, head_dim=8)),
            text("llama", 2, head_dim=8, num_key_value_heads=1),
        ),
        (
            named(text("", 2, attention_head_dim=8), "hunyuan_v1_moe", "HunYuanMoEV1ForCausalLM"),
            text("llama", 2, head_dim=8),
        ),
        (
            named(saved_config("bailing_hybrid"), "bailing_hybrid", "BailingMoeV3ForCausalLM"),
            saved_config("bailing_hybrid"),
        ),
    ],
)
def test_other_names_and_spellings_give_the_same_spec(variant, plain):
    assert spec_of(variant) == spec_of(plain)


def test_searched_blocks_have_heads_of_their_own():
    spec = spec_of(
        nas({"n_heads_in_group": 2}, {"no_op": True}, {"replace_with_linear": True}, {"n_heads_in_group": 6})
    )
    assert [(b.name, b.heads, b.width) for b in spec.buffers] == [
        ("0.k", 3, 16),
        ("0.v", 3, 16),
        ("3.k", 1, 16),
        ("3.v", 1, 16),
    ]


def test_sliding_layers_take_the_shape_that_the_publisher_gives_them():
    other = {"attention_type": "sliding_attention", "num_attention_groups": 2, "head_dim": 8}
    step = spec_of(STEP | {"attention_other_setting": other})
    assert (step.bytes_per_token, step.fixed_bytes) == (GQA_BYTES, 12 * 2 * 2 * 8 * 2)
    mimo = spec_of(MIMO | {"hybrid_layer_pattern": [1, 0, 0], "swa_num_key_value_heads": 2, "swa_v_head_dim": 8})
    assert [shape[:4] for shape in shapes(mimo, 0)] == [("k", "window", 2, 32), ("v", "window", 2, 8)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GEMMA4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention to 'all'"),
        (GEMMA4 | {"num_kv_shared_layers": 1}, "num_kv_shared_layers must be few enough"),
        (GEMMA4 | {"num_kv_shared_layers": 9}, "num_kv_shared_layers must be few enough"),
        (GEMMA4 | {"per_layer_config": {"1": {"sliding_window": 4}}}, r"sets per_layer_config\.1\.sliding_window"),
        (GEMMA4 | {"per_layer_config": {"last": {}}}, "keys are layer numbers"),
        (MIMO | {"layer_types": ["full_attention"] * 3}, "hybrid_layer_pattern must be"),
        (MIMO | {"hybrid_layer_pattern": [0, 2, 1]}, "hybrid_layer_pattern=2"),
        (STEP | {"layer_types": None}, "no layer_types"),
        (nas({"n_heads_in_group": 4}), r"block_configs\[0\]\.attention\.n_heads_in_group must be a divisor"),
        (nas({"n_heads_in_group": 2, "window_length": 8}), "sets block_configs.*window_length"),
        (nas({"no_op": True}) | {"num_hidden_layers": 2}, "an object for each layer"),
        (V4 | {"model_type": "deepseek_ref"}, "'deepseek_ref'"),
        (named(GEMMA4, "gemma4_text", "MiniMaxM3SparseForCausalLM"), "MiniMaxM3SparseForCausalLM with"),
        (text("hunyuan_v1_moe", 2, use_cla=True), "sets use_cla"),
        (SMALL["qwen4_moe"].config | {"ple_layer_ids": [4]}, "ple_layer_ids must be linear-attention layers"),
        (SMALL["qwen4_moe"].config | {"partial_rotary_factor": "half"}, "partial_rotary_factor must be"),
    ],
)
def test_variants_whose_cache_is_not_known_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        spec_of(config)


def test_a_flat_file_that_transformers_misread_is_refused():
    config = transformers.AutoConfig.for_model(**STEP | {"model_type": "step3p7"})
    with pytest.raises(ValueError, match=r"the same as its text_config\.layer_types"):
        spec_of(config)


@pytest.mark.parametrize(
    ("config", "like"),
    [
        (SMALL["deepseek_v32"].config | ONE_DRAFT, {3: 0}),
        (SMALL["glm_moe_dsa"].config | ONE_DRAFT, {4: 0}),
        (V4 | ONE_DRAFT | {"compress_ratios": [0, 4, 128, 4, 0]}, {4: 0}),
        (M3 | ONE_DRAFT | {"num_mtp_modules": 2}, {3: 1, 4: 1}),
        (MIMO | ONE_DRAFT, {3: 1}),
        (SMALL["qwen3_5"].config["text_config"] | {"mtp_num_hidden_layers": 1}, {4: 3}),
        (SMALL["kimi_k3"].config["text_config"] | ONE_DRAFT, {4: 2}),
        (NEMOTRON | {"num_nextn_predict_layers": 2, "mtp_hybrid_override_pattern": "*E"}, {6: 2, 8: 2}),
        (NEMOTRON | ONE_DRAFT | {"mtp_layers_block_type": ["attention", "moe"]}, {6: 2}),
        (NEMOTRON, {}),
        (SMALL["deepseek_v3"].config | {"num_nextn_predict_layers": 0}, {}),
        (SMALL["llama"].config, {}),
    ],
)
def test_each_draft_layer_is_like_one_of_the_models_own(config, like):
    own, spec = spec_of(config, kv_dtype="fp8"), spec_of(config, kv_dtype="fp8", draft_layers=True)
    assert spec.buffers[: len(own.buffers)] == own.buffers
    drafts = {buffer.layer for buffer in spec.buffers[len(own.buffers) :]}
    assert {n: shapes(spec, n) for n in drafts} == {n: shapes(own, model) for n, model in like.items()}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (text("minimax_m2", 2, **GQA, num_mtp_modules=3), "draft layers that this model's num_mtp_modules declares"),
        (multimodal("inkling_mm_model", saved_config("inkling_text")) | {"mtp_config": ONE_DRAFT}, "draft layers"),
        (MIMO, "no num_nextn_predict_layers"),
        (MIMO | {"num_mtp_layers": 10**12}, "num_mtp_layers must be at most"),
        (STEP | ONE_DRAFT, "layer_types covers 2 layers, not all 3"),
        (V4 | ONE_DRAFT, "draft layers that compress"),
    ],
)
def test_unknown_drafts_are_refused_only_on_request(config, message):
    assert spec_of(config).buffers
    with pytest.raises(ValueError, match=message):
        spec_of(config, draft_layers=True)


def test_a_number_of_draft_layers_is_not_taken_for_true():
    with pytest.raises(ValueError, match="draft_layers must be True or False, not 2"):
        spec_of(SMALL["deepseek_v3"].config, draft_layers=2)


def test_the_manual_names_every_type():
    documented = set(re.findall(r"`([\w-]+)`", (Path(__file__).parents[2] / "docs" / "models.md").read_text()))
    outer = {name for name in (*FAMILIES, *WRAPPERS) if not name.endswith("_text")}
    assert outer - documented == set()
