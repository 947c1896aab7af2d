"""The reader for vLLM 0.35, where a group's manager says which rows are kept, and a spec has only their bytes."""

from __future__ import annotations

from typing import Any

from kvferry.engine.hosts.vllm.layout.description import LayerCache, require_defaults, window_of

_ATTENTION = "AttentionSpec", "MLAAttentionSpec"
_STATE_PARAMS = "enable_prefix_caching", "num_speculative_blocks", "num_prefill_checkpoint_blocks"


def block_tokens(group: Any) -> int:
    return int(group.block_size)


def layer_cache(group: Any, name: str) -> LayerCache:
    spec, params = group.kv_cache_specs[name], group.manager_config.params
    match manager := group.manager_cls.__name__, kind := type(spec).__name__:  # each subclass adds rules of its own
        case "FullAttentionManager", _ if kind in _ATTENTION:
            require_defaults(params, ())
            return LayerCache("full", 1, spec)
        case "SlidingWindowManager", _ if kind in _ATTENTION:
            require_defaults(params, ("sliding_window", "extra_retained_tokens"))
            return LayerCache("window", window_of(params), spec)
        case "ChunkedLocalAttentionManager", "AttentionSpec":
            require_defaults(params, ["attention_chunk_size"])
            return LayerCache("chunked", params.attention_chunk_size, spec)
        case "MambaManager", "MambaSpec":
            require_defaults(params, (*_STATE_PARAMS, "prefill_checkpoint_alignment"))
            return LayerCache("state", 1, spec)
    raise ValueError(f"its cache is a {kind} under a {manager}, which kvferry does not understand")
