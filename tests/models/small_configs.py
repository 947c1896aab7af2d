"""A scaled-down config of each kind of cache, in its publisher's spelling, with its sizes worked out by hand."""

from typing import NamedTuple


class Small(NamedTuple):
    config: dict
    bytes_per_token: int
    fixed_bytes: int = 0


def text(model_type, layers, **fields):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": 96,
        "num_attention_heads": 6,
        **fields,
    }


def multimodal(model_type, text_config):
    return {"model_type": model_type, "text_config": text_config, "vision_config": {"num_hidden_layers": 7}}


GQA = {"num_key_value_heads": 3, "head_dim": 32}
GQA_BYTES = 2 * 3 * 32 * 2
MLA = {"kv_lora_rank": 48, "qk_rope_head_dim": 16, "num_key_value_heads": 6}
MLA_BYTES = (48 + 16) * 2
INDEX_BYTES = 24 + 4

SMALL = {
    "llama": Small(
        text("llama", 4, num_key_value_heads=2, architectures=["LlamaForCausalLM"], torch_dtype="bfloat16"),
        4 * 2 * 2 * 16 * 2,
    ),
    "qwen3": Small(text("qwen3", 3, **GQA, use_sliding_window=False, sliding_window=8), 3 * GQA_BYTES),
    "qwen3_vl": Small(multimodal("qwen3_vl", text("qwen3_vl_text", 3, **GQA, dtype="float32")), 3 * GQA_BYTES * 2),
    "deepseek_v3": Small(text("deepseek_v3", 3, **MLA, num_nextn_predict_layers=1), 3 * MLA_BYTES),
    "deepseek_v32": Small(text("deepseek_v32", 3, **MLA, index_head_dim=24), 3 * (MLA_BYTES + INDEX_BYTES)),
    "glm_moe_dsa": Small(
        text("glm_moe_dsa", 4, **MLA, index_head_dim=24, index_topk_freq=4), 4 * MLA_BYTES + 2 * INDEX_BYTES
    ),
    "deepseek_v4": Small(
        text("deepseek_v4", 4, head_dim=64, index_head_dim=24, sliding_window=12, compress_ratios=[0, 4, 128, 4, 128]),
        2 * (128 + INDEX_BYTES) // 4 + 128 // 128,
        4 * 12 * 128 + 2 * 8 * (4 * 64 + 4 * 24) * 4 + 128 * 2 * 64 * 4,
    ),
    "minimax_m3": Small(
        text(
            "minimax_m3", 3, **GQA, sparse_attention_config={"sparse_attention_freq": [0, 1, 1], "sparse_index_dim": 8}
        ),
        3 * GQA_BYTES + 2 * 8 * 2,
    ),
    "gpt_oss": Small(
        text("gpt_oss", 4, **GQA, sliding_window=12, layer_types=["sliding_attention", "full_attention"] * 2),
        2 * GQA_BYTES,
        2 * 12 * GQA_BYTES,
    ),
    "qwen3_5": Small(
        multimodal(
            "qwen3_5",
            text(
                "qwen3_5_text",
                4,
                **GQA,
                full_attention_interval=4,
                linear_conv_kernel_dim=4,
                linear_num_key_heads=2,
                linear_key_head_dim=5,
                linear_num_value_heads=6,
                linear_value_head_dim=7,
            ),
        ),
        GQA_BYTES,
        3 * ((10 + 10 + 42) * 3 * 2 + 6 * 5 * 7 * 4),
    ),
    "kimi_k3": Small(
        multimodal(
            "kimi_k3",
            text(
                "kimi_linear",
                4,
                **MLA,
                linear_attn_config={
                    "kda_layers": [1, 2, 4],
                    "full_attn_layers": [3],
                    "num_heads": 6,
                    "head_dim": 5,
                    "short_conv_kernel_size": 4,
                },
            ),
        ),
        MLA_BYTES,
        3 * (3 * 30 * 3 * 2 + 6 * 5 * 5 * 4),
    ),
    "nemotron_h": Small(
        text(
            "nemotron_h",
            6,
            **GQA,
            hybrid_override_pattern="ME*M-E",
            mamba_num_heads=6,
            mamba_head_dim=5,
            n_groups=2,
            ssm_state_size=7,
            conv_kernel=4,
        ),
        GQA_BYTES,
        2 * ((30 + 14 + 14) * 3 * 2 + 6 * 5 * 7 * 4),
    ),
    "gemma4": Small(
        multimodal("gemma4", text("gemma4_text", 6, **GQA, global_head_dim=64, sliding_window=12)),
        2 * GQA_BYTES,
        5 * 12 * GQA_BYTES,
    ),
    "mimo_v2_flash": Small(
        text("mimo_v2_flash", 3, **GQA, v_head_dim=16, sliding_window_size=12, hybrid_layer_pattern=[0, 1, 1]),
        3 * (32 + 16) * 2,
        2 * 13 * 6 * (32 + 16) * 2,
    ),
    "qwen4_moe": Small(
        text(
            "qwen4_moe_text",
            4,
            **GQA,
            linear_conv_kernel_dim=4,
            linear_num_key_heads=2,
            linear_key_head_dim=5,
            linear_num_value_heads=6,
            linear_value_head_dim=7,
            indexer_head_dim=32,
            indexer_compress_ratio=4,
            ple_layer_ids=[2],
            ple_conv_kernel_size=3,
            ngram_size=3,
            hc_count=2,
            eos_token_id=1,
        ),
        GQA_BYTES + 32 * 2 // 4,
        3 * ((10 + 10 + 42) * 3 * 2 + 6 * 5 * 7 * 4) + 4 * 3 * 32 * 2 + 2 * 96 * 6 * 2 + 2 * 8,
    ),
}
