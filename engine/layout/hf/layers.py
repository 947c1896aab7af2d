"""What each kind of layer caches. A layer is a function from the config and the precision to its parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kvferry.engine.layout.buffers import Group
from kvferry.engine.layout.hf.fields import Fields

FULL = Group("full")
STATE = Group("state", "state")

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
    def query_heads() -> int:
        return config.number("num_attention_heads", "n_head")

    heads = query_heads() if config.get("num_key_value_heads") is None else config.number("num_key_value_heads")
    if config.get("head_dim") is None:
        width = _quotient("hidden_size", config.number("hidden_size", "n_embd"), query_heads())
    else:
        width = config.number("head_dim")
    for role in "kv":
        yield from precision.rows(role, group, heads, width)


def windowed(config: Fields, precision: Precision, field: str = "sliding_window") -> Parts:
    """A window that the model's longest prompt can't fill is full attention."""
    tokens = config.number(field)
    never_slides = tokens >= config.number("max_position_embeddings", default=tokens + 1)
    return attention(config, precision, FULL if never_slides else Group("window", "window", tokens))


def chunked(config: Fields, precision: Precision) -> Parts:
    """Attention within the current chunk, which a window of the chunk's size always covers."""
    return windowed(config, precision, "attention_chunk_size")


def indexed(config: Fields, precision: Precision) -> Parts:
    """MiniMax-M3: K and V, and one index key that all heads share."""
    sparse = config.section("sparse_attention_config")
    width = sparse.number("sparse_index_dim") if sparse.values else config.number("index_head_dim")
    yield from attention(config, precision)
    yield Part("index", FULL, 1, width, precision.model, replicated=True)


def latent(config: Fields, precision: Precision) -> Parts:
    """MLA: the compressed KV, then the rotary key."""
    width = config.number("kv_lora_rank") + config.number("qk_rope_head_dim")
    return precision.rows("latent", FULL, 1, width, replicated=True)


def indexed_latent(config: Fields, precision: Precision) -> Parts:
    """DeepSeek sparse attention."""
    yield from latent(config, precision)
    yield from _fp8_index(config, FULL)


def shared_window(config: Fields, precision: Precision) -> Parts:
    """DeepSeek-V4: one row is both the key and the value, for all heads."""
    window = Group("window", "window", config.number("sliding_window"))
    return precision.rows("kv", window, 1, config.number("head_dim"), replicated=True)


def compressed(config: Fields, precision: Precision, *, ratio: int, sparse: bool) -> Parts:
    """DeepSeek-V4: the window, a row per `ratio` tokens, and the compressor's inputs for the row that comes next.

    Those inputs are a value and a score per token, in FP32. In sparse layers each row also pools the `ratio` tokens
    before its own, which doubles both the width and the number of tokens to keep.
    """
    width, overlap = config.number("head_dim"), 2 if sparse else 1
    rows = Group(f"compressed{ratio}", "compressed", ratio)
    inputs = Group(f"compressor{overlap * ratio}", "window", overlap * ratio)
    yield from shared_window(config, precision)
    yield from precision.rows("compressed", rows, 1, width, replicated=True)
    yield Part("compressor", inputs, 1, 2 * overlap * width, torch.float32, replicated=True)
    if sparse:
        yield from _fp8_index(config, rows)
        index_width = 2 * overlap * config.number("index_head_dim")
        yield Part("index_compressor", inputs, 1, index_width, torch.float32, replicated=True)


def gated_delta_net(config: Fields, precision: Precision) -> Parts:
    key = config.number("linear_num_key_heads"), config.number("linear_key_head_dim")
    value = config.number("linear_num_value_heads"), config.number("linear_value_head_dim")
    kernel = config.number("linear_conv_kernel_dim", least=2)
    return _recurrent(config, precision, kernel, {"q": key, "k": key, "v": value}, value[0], key[1] * value[1])


def kimi_delta(config: Fields, precision: Precision) -> Parts:
    if (linear := config.section("linear_attn_config")).values:
        heads, width = linear.number("num_heads"), linear.number("head_dim")
        kernel = linear.number("short_conv_kernel_size", least=2)
    else:
        heads, width = config.number("linear_num_heads"), config.number("linear_head_dim")
        kernel = config.number("linear_conv_kernel_dim", least=2)
    return _recurrent(config, precision, kernel, dict.fromkeys("qkv", (heads, width)), heads, width * width)


def mamba2(config: Fields, precision: Precision) -> Parts:
    heads, width = config.number("num_heads"), config.number("head_dim")
    return _ssm(config, precision, heads, width, ("n_groups",), ("state_size",), ("conv_kernel",))


def nemotron_mamba2(config: Fields, precision: Precision) -> Parts:
    heads, width = config.number("mamba_num_heads"), config.number("mamba_head_dim")
    groups, kernel = ("n_groups", "mamba_n_groups"), ("conv_kernel", "mamba_d_conv")
    return _ssm(config, precision, heads, width, groups, ("ssm_state_size",), kernel)


def bamba_mamba2(config: Fields, precision: Precision) -> Parts:
    heads = config.number("mamba_n_heads")
    if config.get("mamba_d_head") not in (None, "auto"):
        width = config.number("mamba_d_head")
    elif config.get("mamba_d_ssm") is not None:
        width = _quotient("mamba_d_ssm", config.number("mamba_d_ssm"), heads)
    else:
        inner = config.number("mamba_expand") * config.number("hidden_size")
        width = _quotient("mamba_expand * hidden_size", inner, heads)
    return _ssm(config, precision, heads, width, ("mamba_n_groups",), ("mamba_d_state",), ("mamba_d_conv",))


def attention_beside_mamba2(config: Fields, precision: Precision) -> Parts:
    yield from attention(config, precision)
    yield from bamba_mamba2(config, precision)


def _ssm(config: Fields, precision: Precision, heads: int, width: int, *spellings: tuple[str, ...]) -> Parts:
    groups, size, kernel = (config.number(*names) for names in spellings)
    sections = {"x": (heads, width), "b": (groups, size), "c": (groups, size)}
    return _recurrent(config, precision, kernel, sections, heads, width * size)


def _recurrent(
    config: Fields, precision: Precision, kernel: int, sections: dict[str, tuple[int, int]], heads: int, width: int
) -> Parts:
    """Each conv section has heads of its own, so each is a buffer of its own: channels by `kernel - 1` inputs."""
    for name, (section_heads, channels) in sections.items():
        yield Part(f"conv_{name}", STATE, section_heads, channels * (kernel - 1), precision.model)
    dtype = config.dtype("mamba_ssm_cache_dtype", "mamba_ssm_dtype") or torch.float32
    yield Part("state", STATE, heads, width, dtype)


def _fp8_index(config: Fields, group: Group) -> Parts:
    width = config.number("index_head_dim")
    yield Part("index", group, 1, width, torch.float8_e4m3fn, replicated=True)
    yield Part("index_scale", group, 1, -(-width // INDEX_VALUES_PER_SCALE), torch.float32, replicated=True)


def _quotient(what: str, size: int, heads: int) -> int:
    if size % heads:
        raise ValueError(f"the config gives no head size, and its {what} ({size}) does not divide into {heads} heads")
    return size // heads
