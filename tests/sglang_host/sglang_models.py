"""A tiny random model for each kind of cache, and the answers that transformers gives."""

import functools
import random
from typing import NamedTuple

import pytest
import torch

VOCABULARY = 384

BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,  # at the default, an answer hardly depends on the cache
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 512}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
KINDS = {
    "full": {"model_type": "llama"},
    "window": {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 64,
        "sliding_window": 32,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "mla": {
        "model_type": "deepseek_v3",
        "kv_lora_rank": 128,
        "q_lora_rank": 64,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
        "rope_parameters": YARN,  # SGLang has no other for this model on a CPU
        "first_k_dense_replace": 4,
        "moe_layer_freq": 1,
        "num_nextn_predict_layers": 0,
    },
    "gdn": {
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "full_attention_interval": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
}


def prompt(length, seed):
    """Prompts of one seed are prefixes of each other."""
    rng = random.Random(seed)
    return [rng.randrange(3, VOCABULARY) for _ in range(length)]


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]

    def matches(self, other):
        """Log-probabilities show damage that is too small to change a token."""
        return self.tokens == other.tokens and self.logprobs == pytest.approx(other.logprobs, abs=2e-3)


class Model:
    """The weights in a folder."""

    def __init__(self, path):
        self.path = path

    @classmethod
    def tiny(cls, kind, folder, seed=0):
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**BASE | KINDS[kind]))
        for name, weight in model.state_dict().items():
            if name.endswith(("A_log", "dt_bias")):  # recurrent state that forgets slowly
                weight.uniform_(-3, -1)
        model.save_pretrained(path := folder / f"{kind}-{seed}")
        return cls(path)

    @functools.cached_property
    def module(self):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.path, dtype=torch.float32).eval()

    @torch.no_grad()
    def gave(self, tokens, answer):
        """Whether this is the greedy answer, by one pass that has no cache. A near tie may go either way."""
        logits = self.module(torch.tensor([[*tokens, *answer.tokens[:-1]]]), use_cache=False).logits[0]
        logprobs = logits[len(tokens) - 1 :].log_softmax(-1)
        chosen = logprobs[range(len(answer.tokens)), answer.tokens].tolist()
        return all(each == pytest.approx(chosen, abs=2e-3) for each in (answer.logprobs, logprobs.amax(-1).tolist()))
