"""Which layer is of which type, for configs that describe this in a way of their own instead of `layer_types`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kvferry.engine.layout.hf.fields import MAX_LAYERS, Fields, unknown

FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
LINEAR = "linear_attention"
INDEXED = "indexed_attention"
SPARSE = "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"
CONV = "conv"
HYBRID = "hybrid"
HYBRID_SLIDING = "hybrid_sliding"
UNCACHED = "a layer with no cache of its own"
INDEX_ONLY = "indexed_attention over another layer's KV"
ROPELESS = " without RoPE"
EMBEDDING = "linear_attention with n-gram embeddings"

_OLDER_NAMES = {"attention": FULL, "mamba": LINEAR, "deepseek_sparse_attention": INDEXED, "minimax_m3_sparse": INDEXED}

_NEMOTRON_LETTERS = {"M": LINEAR, "*": FULL, "E": "moe", "-": "mlp"}

Schedule = Callable[[Fields], list[str]]


def count(config: Fields) -> int:
    return config.number("num_hidden_layers", "n_layer", most=MAX_LAYERS)


def per_layer(config: Fields, name: str, layers: int | None = None) -> list[Any]:
    """A list with an entry per layer, less the entries of speculative layers."""
    items = config.items(name)
    if layers is None:
        # Nemotron-H, as transformers saves it, has only the list.
        layers = len(items) if name == "layers_block_type" and not config.get("num_hidden_layers") else count(config)
    if len(items) < layers:
        raise ValueError(f"the config's {config.prefix}{name} covers {len(items)} layers, not all {layers}")
    return items[:layers]


def listed(config: Fields) -> list[str]:
    name = "layers_block_type" if config.get("layers_block_type") and not config.get("layer_types") else "layer_types"
    return [_OLDER_NAMES.get(kind, str(kind)) for kind in per_layer(config, name)]


def uniform(kind: str) -> Schedule:
    return lambda config: [kind] * count(config)


def every(period: int, others: str, field: str = "") -> Schedule:
    """Each `period`th layer is full attention. `field` may give another period."""

    def schedule(config: Fields) -> list[str]:
        step = config.number(field, default=period)
        return [others if (n + 1) % step else FULL for n in range(count(config))]

    return schedule


def first_of_four(config: Fields) -> list[str]:
    return [SLIDING if n % 4 else FULL for n in range(count(config))]


def last_of_four(config: Fields) -> list[str]:
    """Counted back from the last layer."""
    return first_of_four(config)[::-1]


def sliding_if_set(config: Fields) -> list[str]:
    return [FULL if config.get("sliding_window") is None else SLIDING] * count(config)


def mistral(config: Fields) -> list[str]:
    if "sliding_window" not in config.values:  # transformers would take 4,096, which most Mistral models don't use
        raise config.complaint("sliding_window", "the window's size, or null for full attention")
    return sliding_if_set(config)


def qwen(config: Fields) -> list[str]:
    if not _slides(config):
        return [FULL] * count(config)
    first = config.number("max_window_layers", least=0)
    return [SLIDING if n >= first else FULL for n in range(count(config))]


def qwen2_moe(config: Fields) -> list[str]:
    stop = config.number("max_window_layers", least=0) if _slides(config) else 0
    return [SLIDING if n % 2 == 0 and n < stop else FULL for n in range(count(config))]


def qwen3_moe(config: Fields) -> list[str]:
    return [SLIDING if _slides(config) else FULL] * count(config)


def smollm3(config: Fields) -> list[str]:
    return [SLIDING if _slides(config) and not rotary else FULL for rotary in has_rope(config)]


def llama4(config: Fields) -> list[str]:
    chunks = config.get("attention_chunk_size") is not None
    return [CHUNKED if rotary and chunks else FULL for rotary in has_rope(config)]


def bamba(config: Fields) -> list[str]:
    full = config.items("attn_layer_indices") if config.get("attn_layer_indices") else []
    return [FULL if n in full else LINEAR for n in range(count(config))]


def jamba(config: Fields) -> list[str]:
    period, offset = config.number("attn_layer_period"), config.number("attn_layer_offset", least=0)
    return [FULL if n % period == offset else LINEAR for n in range(count(config))]


def lfm2(config: Fields) -> list[str]:
    full = config.items("full_attn_idxs")
    return [FULL if n in full else CONV for n in range(count(config))]


def exaone4(config: Fields) -> list[str]:
    if "sliding_window" in config.values and config.get("sliding_window") is None:
        return [FULL] * count(config)
    return every(4, SLIDING, "sliding_window_pattern")(config)


def dots1(config: Fields) -> list[str]:
    first = config.number("max_window_layers", least=0) if SLIDING in mistral(config) else count(config)
    return [SLIDING if n >= first else FULL for n in range(count(config))]


def longcat(config: Fields) -> list[str]:
    """Each of `num_layers` has two attention blocks, which count as a layer each."""
    return [FULL, FULL] * config.number("num_layers", most=MAX_LAYERS // 2)


def inkling(config: Fields) -> list[str]:
    if config.get("local_layer_ids") is None:
        return [HYBRID_SLIDING if (n + 1) % 6 else HYBRID for n in range(count(config))]
    local = config.items("local_layer_ids")
    return [HYBRID_SLIDING if n in local else HYBRID for n in range(count(config))]


def mimo_v2(config: Fields) -> list[str]:
    if config.get("hybrid_layer_pattern") is None:
        return [FULL, *every(6, SLIDING)(config)[1:]]
    kinds = {0: FULL, 1: SLIDING}
    return [kinds.get(mark, f"hybrid_layer_pattern={mark}") for mark in per_layer(config, "hybrid_layer_pattern")]


def step3p5(config: Fields) -> list[str]:
    """Implementations disagree on which layers slide if the config doesn't say."""
    return [FULL] * count(config) if config.get("sliding_window") is None else listed(config)


def nemotron_h(config: Fields) -> list[str]:
    return [nemotron_block(letter) for letter in per_layer(config, "hybrid_override_pattern")]


def nemotron_block(name: str) -> str:
    return (_NEMOTRON_LETTERS | _OLDER_NAMES).get(name, name)


def nemotron_nas(config: Fields) -> list[str]:
    def kind(attention: Fields) -> str:
        if attention.flag("no_op") or attention.flag("replace_with_linear"):
            return UNCACHED
        for name in "window_length", "num_sink_tokens":
            if attention.get(name):
                raise unknown(f"a model that sets {attention.prefix}{name}")
        return FULL

    return [kind(config.entry("block_configs", n).section("attention")) for n in range(count(config))]


def kimi_linear(config: Fields) -> list[str]:
    linear = config.section("linear_attn_config")
    full, delta, numbers = linear.items("full_attn_layers"), linear.items("kda_layers"), range(1, count(config) + 1)
    if any((n in full) == (n in delta) for n in numbers):
        raise linear.complaint("kda_layers", f"those of layers 1 to {count(config)} that full_attn_layers leaves out")
    return [FULL if n in full else LINEAR for n in numbers]


def minimax_m3(config: Fields) -> list[str]:
    sparse = config.section("sparse_attention_config")
    flags = per_layer(sparse, "sparse_attention_freq", count(config))
    keys_only = flags
    if sparse.get("sparse_disable_index_value") is not None:
        keys_only = per_layer(sparse, "sparse_disable_index_value", count(config))
    return [
        (INDEXED if plain else "indexed_attention with index values") if flag else FULL
        for flag, plain in zip(flags, keys_only, strict=True)
    ]


def deepseek_v4(config: Fields) -> list[str]:
    kinds = {0: SLIDING, 4: SPARSE, 128: HEAVY}
    return [kinds.get(ratio, f"compress_ratios={ratio}") for ratio in per_layer(config, "compress_ratios")]


def _slides(config: Fields) -> bool:
    return config.flag("use_sliding_window") and config.get("sliding_window") is not None


def has_rope(config: Fields) -> list[bool]:
    if config.get("no_rope_layers"):  # despite the name, 1 marks a layer that has RoPE
        return [bool(flag) for flag in per_layer(config, "no_rope_layers")]
    period = config.number("no_rope_layer_interval", default=4)
    return [(n + 1) % period != 0 for n in range(count(config))]
