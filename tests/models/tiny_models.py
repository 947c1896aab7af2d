"""transformers' own classes at a tiny size, with random weights."""

import copy
import functools
import importlib

import torch
import transformers

VOCAB = 97

BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,  # at the default, the logits hardly depend on the cache
}
MOE = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
EXPERTS = MOE | {"num_experts": 4}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED = MOE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 20,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 10,
}
WIDE = {"head_dim": 16}
WINDOW = {"sliding_window": 10}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 3}
MHA = {"num_key_value_heads": None}
DELTA = WIDE | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "linear_conv_kernel_dim": 4,
}
MAMBA = {
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 6,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_chunk_size": 16,
}
MAMBA1 = MHA | {"expand": 2, "conv_kernel": 3, "state_size": 5}
UNGROUPED = {"n_group": 1, "topk_group": 1}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA = WIDE | WINDOW | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 4}
GLOBAL = {"global_head_dim": 32, "num_global_key_value_heads": 1}

OPTIONS = {
    "llama": WIDE,
    "gpt2": MHA,
    "gptj": MHA | {"rotary_dim": 4},
    "gpt_neox": MHA | {"rotary_pct": 0.5},
    "opt": MHA | {"ffn_dim": 32},
    "phi": {},
    "phi3": WINDOW,
    "phimoe": LOCAL_EXPERTS,
    "olmo": {},
    "olmo2": {},
    "olmo3": WINDOW,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "granite": {},
    "granitemoe": LOCAL_EXPERTS,
    "granitemoeshared": LOCAL_EXPERTS,
    "cohere": {},
    "cohere2": WINDOW,
    "nemotron": {},
    "stablelm": {"partial_rotary_factor": 0.5},
    "starcoder2": WINDOW,
    "smollm3": WINDOW | {"use_sliding_window": True},
    "seed_oss": WIDE,
    "ernie4_5": WIDE,
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 8},
    "minimax_m2": WIDE | LOCAL_EXPERTS,
    "glm": WIDE,
    "glm4": WIDE,
    "glm4_moe": WIDE | ROUTED,
    "mistral": WINDOW,
    "ministral": WIDE | WINDOW,
    "ministral3": WIDE,
    "mixtral": LOCAL_EXPERTS,
    "qwen2": QWEN_WINDOW,
    "qwen2_moe": QWEN_WINDOW | EXPERTS | {"shared_expert_intermediate_size": 8},
    "qwen3": WIDE | QWEN_WINDOW,
    "qwen3_moe": EXPERTS,
    "gemma": WIDE,
    "gemma2": WIDE | WINDOW,
    "gemma3_text": WIDE | WINDOW | {"sliding_window_pattern": 3},
    "gpt_oss": WIDE | WINDOW | LOCAL_EXPERTS,
    "llama4_text": WIDE | {"attention_chunk_size": 10, "num_local_experts": 2, "intermediate_size_mlp": 32},
    "deepseek_v2": LATENT | ROUTED,
    "deepseek_v3": LATENT | ROUTED,
    "glm4_moe_lite": LATENT | ROUTED,
    "mistral4": LATENT | ROUTED,
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 8},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS | {"shared_expert_intermediate_size": 8},
    "kimi_linear": LATENT
    | {"moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_token": 2}
    | {
        "linear_attn_config": {
            "kda_layers": [1, 2, 4],
            "full_attn_layers": [3],
            "num_heads": 3,
            "head_dim": 8,
            "short_conv_kernel_size": 4,
        }
    },
    "nemotron_h": WIDE
    | {"hybrid_override_pattern": "M-*M", "mamba_num_heads": 4, "mamba_head_dim": 10}
    | {"n_groups": 2, "ssm_state_size": 6, "conv_kernel": 3, "chunk_size": 16},
    "bamba": MAMBA | {"attn_layer_indices": [2]},
    "granitemoehybrid": MAMBA
    | LOCAL_EXPERTS
    | {"layer_types": ["mamba", "attention", "mamba", "mamba"], "shared_intermediate_size": 8},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 32},
    "mamba2": MHA
    | {"num_heads": 8, "head_dim": 12, "n_groups": 2, "state_size": 6, "conv_kernel": 3, "chunk_size": 16},
    "lfm2": {"full_attn_idxs": [2], "conv_L_cache": 3},
    "lfm2_moe": EXPERTS | {"layer_types": ["conv", "full_attention", "conv", "conv"], "conv_L_cache": 4},
    "olmo_hybrid": DELTA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "bailing_hybrid": LATENT
    | EXPERTS
    | UNGROUPED
    | {"head_dim": 6, "short_conv_kernel_size": 3, "layer_group_size": 3},
    "gemma3n_text": GEMMA
    | {"num_hidden_layers": 7, "num_kv_shared_layers": 2, "laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 7},
    "gemma4_text": GEMMA | GLOBAL | {"num_hidden_layers": 8, "num_kv_shared_layers": 2, "attention_k_eq_v": True},
    "gemma4_unified_text": WIDE | WINDOW | GLOBAL,
    "mimo_v2_flash": WIDE
    | ROUTED
    | {"head_dim": 24, "v_head_dim": 10, "sliding_window": 9, "sliding_window_size": 9}
    | {"swa_num_key_value_heads": 4, "swa_head_dim": 24, "swa_v_head_dim": 10, "hybrid_layer_pattern": [0, 1, 1, 1]},
    "afmoe": WIDE | WINDOW | EXPERTS | {"global_attn_every_n_layers": 3},
    "apertus": {},
    "arcee": WIDE,
    "axk1": LATENT | ROUTED,
    "cohere2_moe": WIDE | WINDOW | EXPERTS | {"layer_types": ["full_attention", "sliding_attention"] * 2},
    "cwm": WIDE | WINDOW,
    "dots1": WINDOW | ROUTED | {"max_window_layers": 3, "n_shared_experts": 1},
    "exaone4": WINDOW,
    "exaone_moe": WINDOW | EXPERTS | {"sliding_window_pattern": 3},
    "flex_olmo": {"num_experts": 4, "num_experts_per_tok": 2},
    "granite_swa": WINDOW,
    "hunyuan_v1_dense": WIDE,
    "hunyuan_v1_moe": WIDE | {"num_experts": 2},
    "hy_v3": WIDE | EXPERTS,
    "internlm3": WIDE,
    "laguna": WIDE | WINDOW | EXPERTS | ALTERNATING | {"shared_expert_intermediate_size": 8},
    "longcat_flash": LATENT
    | {"num_hidden_layers": None, "num_layers": 2, "head_dim": 8, "ffn_hidden_size": 8, "expert_ffn_hidden_size": 8}
    | {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 2},
    "mellum": WIDE | WINDOW | EXPERTS | ALTERNATING,
    "minicpm3": LATENT,
    "sarvam_mla": LATENT | EXPERTS | UNGROUPED,
    "sarvam_moe": WIDE | EXPERTS | UNGROUPED,
    "solar_open": WIDE | ROUTED,
}

INDEX = {"index_head_dim": 12, "index_n_heads": 2, "index_topk": 8}
SPARSE_OPTIONS = {
    "deepseek_v32": LATENT | ROUTED | INDEX,
    "glm_moe_dsa": LATENT | ROUTED | INDEX | {"index_topk_pattern": "FSFS"},
    "deepseek_v4": WIDE
    | WINDOW
    | INDEX
    | MOE
    | {"n_routed_experts": 4, "num_key_value_heads": 1, "qk_rope_head_dim": 4, "compress_ratios": [0, 4, 128, 4]}
    | {"q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2},
    "minimax_m3_vl_text": WIDE
    | LOCAL_EXPERTS
    | {"dense_intermediate_size": 8, "shared_intermediate_size": 8, "index_n_heads": 2}
    | {"sparse_attention_config": {"sparse_attention_freq": [0, 1, 1, 0], "sparse_index_dim": 16}},
}

KDA = {"linear_attn_config": {"num_heads": 3, "head_dim": 8, "short_conv_kernel_size": 4}}
QWEN4 = (
    DELTA
    | {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 12, "indexer_budget": 8}
    | {"indexer_compress_ratio": 4, "hc_count": 2, "hc_lowrank": 4}
    | {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
)
NGRAMS = {"ple_layer_ids": [2], "ple_conv_kernel_size": 3, "ngram_size": 4, "heads_per_ngram": 2}
QWEN4_MOE = QWEN4 | EXPERTS | NGRAMS | {"shared_expert_intermediate_size": 8, "ngram_vocab_size_base": 50}
INKLING = (
    WIDE
    | MOE
    | {"n_routed_experts": 4, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 8}
    | {"sliding_window_size": 10, "conv_kernel_size": 3}
)
MROPE = {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 1.0, "mrope_section": [2, 2, 2]}}

# These have no causal language model class, or a cache that `PagedModel` refuses.
DECODER_OPTIONS = {
    "mamba": MAMBA1,
    "falcon_mamba": MAMBA1,
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 2}
    | {"mamba_expand": 2, "mamba_d_conv": 3, "mamba_d_state": 5},
    "axk2": LATENT | ROUTED | INDEX,
    "hy_v4": LATENT | ROUTED | INDEX,
    "mistral_large4_text": LATENT
    | ROUTED
    | INDEX
    | {
        "num_hidden_layers": 6,
        "no_rope_layer_interval": 3,
        "kv_source_layers": [0, 0, 2, 0, 4, 5],
        "index_topk_pattern": "FSFFSS",
    },
    "glm5_next_text": LATENT | ROUTED | INDEX | KDA | {"qk_rope_head_dim": 0, "index_kpool": 4},
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4_MOE,
    "qwen4_exp_text": QWEN4_MOE,
    "inkling_text": INKLING | {"local_layer_ids": [0, 2]},
    "inkling2_text": INKLING | {"num_hidden_layers": 6},
    "step3p5": WIDE
    | WINDOW
    | ROUTED
    | {"num_key_value_heads": None, "num_attention_groups": 2, "share_expert_dim": 8, "num_nextn_predict_layers": 2}
    | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"] * 2}
    | {"attention_other_setting": {"attention_type": "sliding_attention", "num_attention_heads": 6}},
    "muse_glimmer_text": WIDE | WINDOW | {"num_hidden_layers": 6},
    "muse_spark_text": WIDE | WINDOW | LOCAL_EXPERTS | {"moe_hidden_size": 8, "moe_intermediate_size": 8},
    "glm4v_text": MROPE,
    "glm4v_moe_text": MROPE | ROUTED,
    "ernie4_5_vl_moe_text": MROPE | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": [8, 8]},
}


def saved_config(model_type):
    """The config as its publisher would write it."""
    options = (OPTIONS | SPARSE_OPTIONS | DECODER_OPTIONS)[model_type]
    fields = {name: copy.deepcopy(value) for name, value in (BASE | options).items() if value is not None}
    return {"model_type": model_type, **fields}


def build(model_type, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**saved_config(model_type) | changes)
    if model_type == "mistral4":  # which the auto class doesn't list
        model = transformers.Mistral4ForCausalLM(config).eval()
    elif model_type in DECODER_OPTIONS:
        module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
        model = getattr(module, type(config).__name__.removesuffix("Config") + "Model")(config).eval()
    else:
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.state_dict().items():
        if name.endswith(("A_log", "dt_bias")):  # recurrent state that takes in much and forgets slowly
            weight.uniform_(-2, 0)
    return model


tiny_model = functools.cache(build)


def prompt(length, seed=0):
    return torch.randint(3, VOCAB, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def logits_in_place(model, tokens):
    """The oracle: the logits after each token, from one plain call that has no cache to go wrong."""
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def assert_same_logits(seen, expected):
    torch.testing.assert_close(seen, expected, atol=2e-4, rtol=2e-4)
