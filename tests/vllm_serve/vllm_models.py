"""Small models with random weights, one for each kind of cache that vLLM can run on a CPU."""

import torch

# Four KV heads divide among two ranks, and large weights make each answer depend on the whole prompt.
SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.1}


def _config(kind):
    import transformers as hf

    if kind == "full":
        return hf.LlamaConfig(**SIZES)
    if kind == "window":
        layers = ["full_attention" if layer % 2 else "sliding_attention" for layer in range(4)]
        return hf.Gemma3TextConfig(
            **SIZES, head_dim=64, query_pre_attn_scalar=64, sliding_window=48, layer_types=layers
        )
    gentle = SIZES | {"initializer_range": 0.05}
    if kind == "mla":  # with DeepSeek's own widths, which are the only ones that the CPU's kernel takes
        rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 512}
        dense = {"first_k_dense_replace": 4, "moe_layer_freq": 1, "num_nextn_predict_layers": 0}
        rope |= {"mscale": 1.0, "mscale_all_dim": 1.0}
        return hf.DeepseekV3Config(
            **gentle, **dense, q_lora_rank=32, rope_parameters=rope, max_position_embeddings=1024
        )
    if kind == "mamba":
        mixer = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 32, "mamba_chunk_size": 32}
        dense = {"num_local_experts": 0, "shared_intermediate_size": 256, "attention_multiplier": 0.125}
        return hf.GraniteMoeHybridConfig(**SIZES, **mixer, **dense, layer_types=["mamba", "attention"] * 2)
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    mixer = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "full_attention_interval": 2}
    layers = ["linear_attention", "full_attention"] * 2
    return hf.Qwen3NextConfig(
        **gentle, **experts, **mixer, head_dim=64, shared_expert_intermediate_size=64, layer_types=layers
    )


def random_model(folder, kind="full", seed=0):
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(_config(kind))
    if kind == "window":  # its embeddings are tied, so it would otherwise repeat its last token
        model.model.norm.weight.data.normal_(mean=-1)
    model.save_pretrained(folder)
    return folder
