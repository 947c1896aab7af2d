"""The reader for vLLM 0.32 to 0.34, where a spec's class says which rows are kept."""

from __future__ import annotations

from typing import Any

from kvferry.engine.hosts.vllm.layout.description import LayerCache, window_of

_WINDOW_FIELDS = "sliding_window", "extra_retained_tokens"
_STATE_FIELDS = "mamba_cache_mode", "num_speculative_blocks", "num_prefill_checkpoint_blocks"


def block_tokens(group: Any) -> int:
    return int(group.kv_cache_spec.block_size)


def layer_cache(group: Any, name: str) -> LayerCache:
    spec = getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(name, group.kv_cache_spec)
    match type(spec).__name__:  # not isinstance: each subclass adds rules of its own
        case "FullAttentionSpec" | "MLAAttentionSpec":
            if spec.non_causal:  # vLLM turns its own prefix cache off, but would still take the store's hits
                raise ValueError("it attends to later tokens, so a prefix's KV differs from prompt to prompt")
            return LayerCache("full", 1, spec, (*_WINDOW_FIELDS, "attention_chunk_size"))  # such a layer keeps all
        case "SlidingWindowSpec" | "SlidingWindowMLASpec":
            return LayerCache("window", window_of(spec), spec, _WINDOW_FIELDS)
        case "ChunkedLocalAttentionSpec":
            return LayerCache("chunked", spec.attention_chunk_size, spec, ["attention_chunk_size"])
        case "MambaSpec" if spec.mamba_cache_mode in ("none", "align"):
            return LayerCache("state", 1, spec, (*_STATE_FIELDS, "prefill_checkpoint_alignment"))
    raise ValueError(f"its cache is a {type(spec).__name__}, which kvferry does not understand")
