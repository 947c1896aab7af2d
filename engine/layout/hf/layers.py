"""What each kind of layer caches. A layer is a function from the config and the precision to its parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kvferry.engine.layout.buffers import Group
from kvferry.engine.layout.hf.fields import Fields

FULL = Group("full")

FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
NVFP4_VALUES_PER_SCALE = 16
INDEX_VALUES_PER_SCALE = 128


class Part(NamedTuple):
    """A buffer that has yet to be given its layer."""

    role: str
    group: Group
    heads: int
    width: int
    dtype: torch.dtype
    replicated: bool = False


Parts = Iterator[Part]


@dataclass(frozen=True)
class Precision:
    """The model's dtype, and how attention rows are kept: in a plain dtype, or in a named format with scales."""

    model: torch.dtype
    kv: torch.dtype | str

    def rows(self, role: str, group: Group, heads: int, width: int, *, replicated: bool = False) -> Parts:
        if isinstance(self.kv, torch.dtype):
            yield Part(role, group, heads, width, self.kv, replicated)
        elif self.kv in FP8:
            yield Part(role, group, heads, width, FP8[self.kv], replicated)
            yield Part(f"{role}_scale", group, heads, 1, torch.float32, replicated)
        else:
            scales, rest = divmod(width, NVFP4_VALUES_PER_SCALE)
            if rest:
                raise ValueError(f"nvfp4 scales {NVFP4_VALUES_PER_SCALE} values at a time, but a head has {width}")
            yield Part(role, group, heads, width // 2, torch.uint8, replicated)
            yield Part(f"{role}_scale", group, heads, scales, torch.float8_e4m3fn, replicated)


Layer = Callable[[Fields, Precision], Parts]


def uncached(config: Fields, precision: Precision) -> Parts:
    yield from ()


def attention(config: Fields, precision: Precision, group: Group = FULL) -> Parts:
    for role in "kv":
        yield from precision.rows(role, group, *head_shape(config))


def head_shape(config: Fields) -> tuple[int, int]:
    """The number of KV heads, and their width."""

    def query_heads() -> int:
        return config.number("num_attention_heads", "n_head")

    heads = query_heads() if config.get("num_key_value_heads") is None else config.number("num_key_value_heads")
    if config.get("head_dim") is None:
        return heads, quotient("hidden_size", config.number("hidden_size", "n_embd"), query_heads())
    return heads, config.number("head_dim")


def window(config: Fields, field: str = "sliding_window") -> Group:
    """A window that the model's longest prompt can't fill is full attention."""
    tokens = config.number(field)
    never_slides = tokens >= config.number("max_position_embeddings", default=tokens + 1)
    return FULL if never_slides else Group("window", "window", tokens)


def windowed(config: Fields, precision: Precision) -> Parts:
    return attention(config, precision, window(config))


def narrow_values(config: Fields, precision: Precision, group: Group = FULL) -> Parts:
    """MiMo-V2: a value has a width of its own."""
    heads, width = head_shape(config)
    yield from precision.rows("k", group, heads, width)
    yield from precision.rows("v", group, heads, config.number("v_head_dim"))


def windowed_narrow_values(config: Fields, precision: Precision) -> Parts:
    return narrow_values(config, precision, window(config))


def chunked(config: Fields, precision: Precision) -> Parts:
    """Attention within the current chunk, which a window of the chunk's size always covers."""
    return attention(config, precision, window(config, "attention_chunk_size"))


def indexed(config: Fields, precision: Precision) -> Parts:
    """MiniMax-M3: K and V, and one index key that all heads share."""
    sparse = config.section("sparse_attention_config")
    width = sparse.number("sparse_index_dim") if sparse.values else config.number("index_head_dim")
    yield from attention(config, precision)
    yield Part("index", FULL, 1, width, precision.model, replicated=True)


def latent(config: Fields, precision: Precision) -> Parts:
    """MLA: the compressed KV, then the rotary key."""
    width = config.number("kv_lora_rank") + config.number("qk_rope_head_dim", least=0)
    return precision.rows("latent", FULL, 1, width, replicated=True)


def indexed_latent(config: Fields, precision: Precision) -> Parts:
    """DeepSeek sparse attention."""
    yield from latent(config, precision)
    yield from _fp8_index(config, FULL)


def plain_index(config: Fields, precision: Precision) -> Parts:
    yield Part("index", FULL, 1, config.number("index_head_dim"), precision.model, replicated=True)


def plainly_indexed_latent(config: Fields, precision: Precision) -> Parts:
    """DeepSeek sparse attention, in models whose code keeps the index in the model's dtype."""
    yield from latent(config, precision)
    yield from plain_index(config, precision)


def pooled_index_latent(config: Fields, precision: Precision) -> Parts:
    """GLM-5-Next: an index row pools several tokens. The key and the gate of each are kept until its row is whole."""
    rows, inputs = _pooling(config.number("index_kpool"))
    yield from latent(config, precision)
    yield from _fp8_index(config, rows)
    yield Part("index_compressor", inputs, 1, 2 * config.number("index_head_dim"), precision.model, replicated=True)


def pooled_index_attention(config: Fields, precision: Precision) -> Parts:
    """Qwen4: as above, but what is kept of each token is its key and the cosines and sines of its position."""
    rows, inputs = _pooling(config.number("indexer_compress_ratio"))
    width = config.number("indexer_head_dim")
    yield from attention(config, precision)
    yield Part("index", rows, 1, width, precision.model, replicated=True)
    yield Part("index_compressor", inputs, 1, width + 2 * _rotary_width(config), precision.model, replicated=True)


def shared_window(config: Fields, precision: Precision) -> Parts:
    """DeepSeek-V4: one row is both the key and the value, for all heads."""
    group = Group("window", "window", config.number("sliding_window"))
    return precision.rows("kv", group, 1, config.number("head_dim"), replicated=True)


def compressed(config: Fields, precision: Precision, *, ratio: int, sparse: bool) -> Parts:
    """DeepSeek-V4: the window, a row per `ratio` tokens, and the compressor's inputs for the row that comes next.

    Those inputs are a value and a score per token, in FP32. In sparse layers each row also pools the `ratio` tokens
    before its own, which doubles both the width and the number of tokens to keep.
    """
    width, overlap = config.number("head_dim"), 2 if sparse else 1
    rows, inputs = _pooling(ratio, overlap)
    yield from shared_window(config, precision)
    yield from precision.rows("compressed", rows, 1, width, replicated=True)
    yield Part("compressor", inputs, 1, 2 * overlap * width, torch.float32, replicated=True)
    if sparse:
        yield from _fp8_index(config, rows)
        index_width = 2 * overlap * config.number("index_head_dim")
        yield Part("index_compressor", inputs, 1, index_width, torch.float32, replicated=True)


def _pooling(ratio: int, overlap: int = 1) -> tuple[Group, Group]:
    """The group of rows that each stand for `ratio` tokens, and the group of the next row's inputs."""
    kept = overlap * ratio
    return Group(f"compressed{ratio}", "compressed", ratio), Group(f"compressor{kept}", "window", kept)


def _rotary_width(config: Fields) -> int:
    name = "partial_rotary_factor"
    places = config.section("rope_scaling"), config.section("rope_parameters"), config
    place = next((place for place in places if place.get(name) is not None), config)
    share = 1 if place.get(name) is None else place.get(name)
    if type(share) not in (int, float) or not 0 < share <= 1:
        raise place.complaint(name, "a number above 0 and at most 1")
    width = int(config.number("head_dim") * share)
    return width + width % 2


def _fp8_index(config: Fields, group: Group) -> Parts:
    width = config.number("index_head_dim")
    yield Part("index", group, 1, width, torch.float8_e4m3fn, replicated=True)
    yield Part("index_scale", group, 1, -(-width // INDEX_VALUES_PER_SCALE), torch.float32, replicated=True)


def quotient(what: str, size: int, heads: int) -> int:
    if size % heads:
        raise ValueError(f"the config gives no head size, and its {what} ({size}) does not divide into {heads} heads")
    return size // heads
