"""transformers' own classes at a tiny size, with random weights."""

import functools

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


def saved_config(model_type):
    """The config as its publisher would write it."""
    fields = {
        name: value for name, value in (BASE | (OPTIONS | SPARSE_OPTIONS)[model_type]).items() if value is not None
    }
    return {"model_type": model_type, **fields}


def build(model_type, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**saved_config(model_type) | changes)
    if model_type == "mistral4":  # which the auto class doesn't list
        model = transformers.Mistral4ForCausalLM(config).eval()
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
