"""`CacheSpec.from_hf_config`: sizes, the forms that a config takes, and refusals."""

import copy
import json

import pytest
import torch
import transformers
from small_configs import GQA, GQA_BYTES, SMALL, multimodal, text

from kvferry.engine import Buffer, CacheSpec, Group, Shard

LLAMA = SMALL["llama"].config


def spec_of(config, **options):
    return CacheSpec.from_hf_config(config, model="m", **options)


def shapes(spec, layer):
    return {b.name: (b.heads, b.width, b.dtype) for b in spec.buffers if b.layer == layer}


def without(config, field):
    return {name: value for name, value in config.items() if name != field}


@pytest.mark.parametrize("name", SMALL)
def test_sizes(name):
    config, *sizes = SMALL[name]
    untouched = copy.deepcopy(config)
    spec = spec_of(config)
    assert [spec.bytes_per_token, spec.fixed_bytes] == sizes
    assert config == untouched


@pytest.mark.parametrize("name", SMALL)
def test_a_config_is_the_same_once_transformers_has_rewritten_it(name, tmp_path):
    fields = copy.deepcopy(without(SMALL[name].config, "vision_config"))
    if name == "kimi_k3":  # transformers has a class for its language model only
        fields = fields["text_config"]
    if name == "minimax_m3":
        fields["model_type"] = "minimax_m3_vl_text"
    config = transformers.AutoConfig.for_model(**fields)
    config.save_pretrained(tmp_path)
    assert spec_of(config) == spec_of(tmp_path) == spec_of(SMALL[name].config)


@pytest.mark.parametrize(
    "wrapper",
    "gemma3 kimi_k25 llama4 llava llava_next llava_onevision minimax_m3_vl mistral3 qwen2_vl qwen2_5_vl qwen3_vl "  # noqa: SIM905
    "qwen3_vl_moe qwen3_5 qwen3_5_moe aya_vision cohere2_vision ernie4_5_vl_moe exaone4_5 gemma3n gemma4 "
    "glm46v glm4v glm5_next inkling_mm_model inkling2 internvl lfm2_vl mistral_large4 muse_glimmer muse_spark "
    "gemma4_unified nemotron_h_omni qwen4 qwen4_moe step3p7".split(),
)
def test_a_multimodal_model_has_its_language_models_cache(wrapper):
    config = transformers.AutoConfig.for_model(wrapper)
    spec = spec_of(config)
    assert spec == spec_of(config.get_text_config())
    uncached = {"gemma3n": 15, "nemotron_h_omni": 1}.get(wrapper, 0)  # the last layers of these keep nothing
    assert spec.layers + uncached == config.get_text_config().num_hidden_layers


def test_plain_attention_is_the_attention_spec():
    expected = CacheSpec.attention("m", layers=4, kv_heads=2, head_dim=16, dtype=torch.bfloat16, encoding="e")
    assert spec_of(LLAMA, encoding="e") == expected


def test_older_multimodal_forms():
    flat = text("qwen2_5_vl", 2, num_key_value_heads=3, architectures=["Qwen2_5_VLForConditionalGeneration"])
    assert spec_of(flat).bytes_per_token == 2 * 2 * 3 * 16 * 2
    sparse = spec_of(multimodal("gemma3", {"num_hidden_layers": 7, "sliding_window": 8}) | {"torch_dtype": "float16"})
    assert shapes(sparse, 5)["5.k"] == (4, 256, torch.float16)
    assert [b.layer for b in sparse.buffers if b.group == "full"] == [5, 5]


def test_conv_sections_are_split_by_their_own_heads():
    spec = spec_of(SMALL["nemotron_h"].config)
    held = {b.name: Shard(3, 4).heads(b) for b in spec.buffers if b.layer == 0}
    assert held == {"0.conv_x": range(4, 6), "0.conv_b": range(1, 2), "0.conv_c": range(1, 2), "0.state": range(4, 6)}


def test_shared_rows_are_on_every_rank():
    for name in "deepseek_v32", "deepseek_v4":
        assert all(buffer.replicated for buffer in spec_of(SMALL[name].config).buffers)
    assert [b.name for b in spec_of(SMALL["minimax_m3"].config).buffers if b.replicated] == ["1.index", "2.index"]


@pytest.mark.parametrize(
    ("kv_dtype", "data", "scale"),
    [
        ("fp8", (3, 32, torch.float8_e4m3fn), (3, 1, torch.float32)),
        ("FP8_E5M2", (3, 32, torch.float8_e5m2), (3, 1, torch.float32)),
        ("nvfp4", (3, 16, torch.uint8), (3, 2, torch.float8_e4m3fn)),
        (torch.float8_e4m3fn, (3, 32, torch.float8_e4m3fn), None),
    ],
)
def test_kv_dtype_changes_attention_rows_only(kv_dtype, data, scale):
    config = SMALL["qwen3_5"].config
    spec = spec_of(config, kv_dtype=kv_dtype)
    assert shapes(spec, 3) == {"3.k": data, "3.v": data} | ({"3.k_scale": scale, "3.v_scale": scale} if scale else {})
    assert shapes(spec, 0) == shapes(spec_of(config), 0)


def test_dtypes():
    assert spec_of(LLAMA, dtype="fp16") == spec_of(LLAMA, dtype=torch.float16) == spec_of(LLAMA | {"dtype": "float16"})
    assert spec_of(LLAMA, dtype="fp16").buffers[0].dtype == torch.float16
    halved = spec_of(SMALL["nemotron_h"].config | {"mamba_ssm_cache_dtype": "float16"})
    assert shapes(halved, 0)["0.state"] == (6, 35, torch.float16)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_as_people_save_them(encoding, tmp_path):
    unset = dict.fromkeys(["head_dim", "sliding_window", "layer_types", "text_config", "kv_lora_rank", "torch_dtype"])
    config = LLAMA | unset | {"dtype": "torch.bfloat16", "num_hidden_layers": 4.0, "_name_or_path": "modèle"}
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config, indent=2, ensure_ascii=False), encoding=encoding, newline="\r\n")
    assert spec_of(path) == spec_of(str(path)) == spec_of(tmp_path) == spec_of(LLAMA)


def test_the_class_name_serves_without_a_model_type():
    assert spec_of(without(LLAMA, "model_type")) == spec_of(LLAMA)


@pytest.mark.parametrize("name", SMALL)
def test_a_missing_field_is_named_or_plays_no_part(name):
    config = SMALL[name].config
    inner = config.get("text_config", config)
    # Leaving one of these out means something: a head per query head, an index on each layer, bfloat16, no n-grams.
    meaningful = {
        "llama": "num_key_value_heads",
        "glm_moe_dsa": "index_topk_freq",
        "qwen3_vl": "dtype",
        "qwen4_moe": "ple_layer_ids",
    }
    for field in inner.keys() - {meaningful.get(name)}:
        for changed in without(inner, field), inner | {field: None}:
            try:
                assert spec_of(changed if inner is config else config | {"text_config": changed}) == spec_of(config)
            except ValueError as error:
                assert field in str(error)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (LLAMA | {"model_type": "rwkv7", "architectures": ["Rwkv7ForCausalLM"]}, "Rwkv7ForCausalLM.*'rwkv7'"),
        (LLAMA | {"architectures": ["DeciLMForCausalLM"]}, "DeciLMForCausalLM"),
        (multimodal("mllama", LLAMA), "'mllama'"),
        (multimodal("llava", text("rwkv", 2)), "'rwkv'"),
        (LLAMA | {"layer_types": ["full_attention", "retention"] * 2}, r"'retention' \(layer 1 "),
        (LLAMA | {"kv_lora_rank": 8}, "'llama' model that sets kv_lora_rank"),
        (SMALL["deepseek_v4"].config | {"compress_ratios": [4, 16, 4, 4]}, "compress_ratios=16"),
        (SMALL["nemotron_h"].config | {"hybrid_override_pattern": "MW*M-E"}, "'W'"),
    ],
)
def test_the_unknown_is_refused_with_a_way_out(config, named):
    with pytest.raises(ValueError, match=named) as refusal:
        spec_of(config)
    scope = {"torch": torch, "Buffer": Buffer, "Group": Group, "CacheSpec": CacheSpec}
    exec("\n".join(line[4:] for line in str(refusal.value).splitlines() if line.startswith("    ")), scope)
    assert scope["spec"] == CacheSpec("my-model@r1", scope["buffers"], [Group("full")])


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (LLAMA | {"num_hidden_layers": 0}, {}, "num_hidden_layers must be a whole number of at least 1, not 0"),
        (LLAMA | {"num_hidden_layers": 10**12}, {}, "num_hidden_layers must be at most"),
        (LLAMA | {"num_key_value_heads": True}, {}, "num_key_value_heads must be"),
        (LLAMA | {"hidden_size": 100}, {}, r"hidden_size \(100\) does not divide into 6 heads"),
        (LLAMA | {"torch_dtype": "int4"}, {}, "torch_dtype must be"),
        (LLAMA | {"layer_types": ["full_attention"]}, {}, "layer_types covers 1 layers, not all 4"),
        (LLAMA | {"head_dim": 24}, {"kv_dtype": "nvfp4"}, "a head has 24"),
        (LLAMA, {"kv_dtype": "int3"}, "kv_dtype must be fp8"),
        (text("mistral", 2, **GQA), {}, "no sliding_window.*or null"),
        (multimodal("qwen3_vl", text("qwen3_vl_text", 2)), {}, "no text_config.num_key_value_heads"),
        ([LLAMA], {}, "not list"),
    ],
)
def test_bad_values_are_named(config, options, message):
    with pytest.raises(ValueError, match=message):
        spec_of(config, **options)


def test_a_null_window_is_full_attention():
    assert spec_of(text("mistral", 2, **GQA, sliding_window=None)).bytes_per_token == 2 * GQA_BYTES


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "it is empty"), ('{"a": 1,\n}', "line 2"), ("[]", "JSON list"), ("version https://git-lfs", "LFS pointer")],
)
def test_bad_files_are_named(content, message, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json does not exist"):
        spec_of(tmp_path)
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(ValueError, match=rf"config\.json .*{message}"):
        spec_of(tmp_path)
