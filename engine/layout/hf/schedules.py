"""Which layer is of which type, for configs that describe this in a way of their own instead of `layer_types`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kvferry.engine.layout.buffers import MAX_INDEX
from kvferry.engine.layout.hf.fields import Fields

FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
LINEAR = "linear_attention"
INDEXED = "indexed_attention"
SPARSE = "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"

_OLDER_NAMES = {"attention": FULL, "mamba": LINEAR, "deepseek_sparse_attention": INDEXED, "minimax_m3_sparse": INDEXED}

Schedule = Callable[[Fields], list[str]]


def count(config: Fields) -> int:
    layers = config.number("num_hidden_layers", "n_layer")
    if layers > MAX_INDEX:
        raise config.complaint("num_hidden_layers", f"at most {MAX_INDEX}")
    return layers


def listed(config: Fields) -> list[str]:
    name = "layers_block_type" if config.get("layers_block_type") and not config.get("layer_types") else "layer_types"
    return [_OLDER_NAMES.get(kind, str(kind)) for kind in _per_layer(config, name)]


def uniform(kind: str) -> Schedule:
    return lambda config: [kind] * count(config)


def every(period: int, others: str, field: str = "") -> Schedule:
    """Each `period`th layer is full attention. `field` may give another period."""

    def schedule(config: Fields) -> list[str]:
        step = config.number(field, default=period)
        return [others if (n + 1) % step else FULL for n in range(count(config))]

    return schedule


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
    return [SLIDING if _slides(config) and not rotary else FULL for rotary in _rotary(config)]


def llama4(config: Fields) -> list[str]:
    chunks = config.get("attention_chunk_size") is not None
    return [CHUNKED if rotary and chunks else FULL for rotary in _rotary(config)]


def bamba(config: Fields) -> list[str]:
    full = config.items("attn_layer_indices") if config.get("attn_layer_indices") else []
    return [FULL if n in full else LINEAR for n in range(count(config))]


def nemotron_h(config: Fields) -> list[str]:
    letters = {"M": LINEAR, "*": FULL, "E": "moe", "-": "mlp"}
    return [letters.get(letter, letter) for letter in _per_layer(config, "hybrid_override_pattern")]


def kimi_linear(config: Fields) -> list[str]:
    linear = config.section("linear_attn_config")
    full, delta, numbers = linear.items("full_attn_layers"), linear.items("kda_layers"), range(1, count(config) + 1)
    if any((n in full) == (n in delta) for n in numbers):
        raise linear.complaint("kda_layers", f"those of layers 1 to {count(config)} that full_attn_layers leaves out")
    return [FULL if n in full else LINEAR for n in numbers]


def minimax_m3(config: Fields) -> list[str]:
    sparse = config.section("sparse_attention_config")
    flags = _per_layer(sparse, "sparse_attention_freq", count(config))
    keys_only = flags
    if sparse.get("sparse_disable_index_value") is not None:
        keys_only = _per_layer(sparse, "sparse_disable_index_value", count(config))
    return [
        (INDEXED if plain else "indexed_attention with index values") if flag else FULL
        for flag, plain in zip(flags, keys_only, strict=True)
    ]


def deepseek_v4(config: Fields) -> list[str]:
    kinds = {0: SLIDING, 4: SPARSE, 128: HEAVY}
    return [kinds.get(ratio, f"compress_ratios={ratio}") for ratio in _per_layer(config, "compress_ratios")]


def own_indexes(config: Fields) -> list[bool]:
    """Whether each sparse layer keeps an index. The others reuse an earlier layer's choice of tokens."""
    for name in "indexer_types", "index_topk_pattern":
        if config.get(name) is not None:
            marks = _per_layer(config, name)
            if not set(marks) <= {"full", "F", "shared", "S"}:
                raise config.complaint(name, "'full' or 'shared' for each layer")
            return [mark in ("full", "F") for mark in marks]
    period = max(1, config.number("index_topk_freq", default=1, least=0))
    offset = config.number("index_skip_topk_offset", default=2, least=0)
    return [max(0, n + 1 - offset) % period == 0 for n in range(count(config))]


def _slides(config: Fields) -> bool:
    return config.flag("use_sliding_window") and config.get("sliding_window") is not None


def _rotary(config: Fields) -> list[bool]:
    if config.get("no_rope_layers"):  # despite the name, 1 marks a layer that has RoPE
        return [bool(flag) for flag in _per_layer(config, "no_rope_layers")]
    period = config.number("no_rope_layer_interval", default=4)
    return [(n + 1) % period != 0 for n in range(count(config))]


def _per_layer(config: Fields, name: str, layers: int | None = None) -> list[Any]:
    """A list with an entry per layer, less the entries of speculative layers."""
    items = config.items(name)
    if layers is None:
        # Nemotron-H, as transformers saves it, has only the list.
        layers = len(items) if name == "layers_block_type" and not config.get("num_hidden_layers") else count(config)
    if len(items) < layers:
        raise ValueError(f"the config's {config.prefix}{name} covers {len(items)} layers, not all {layers}")
    return items[:layers]
