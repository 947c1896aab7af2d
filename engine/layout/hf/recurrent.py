"""What the layers with recurrent state cache."""

from __future__ import annotations

import math

import torch

from kvferry.engine.layout.buffers import Group
from kvferry.engine.layout.hf.fields import Fields
from kvferry.engine.layout.hf.layers import FULL, Part, Parts, Precision, attention, head_shape, quotient, window

STATE = Group("state", "state")
MAX_SLICES = 16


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


def gated_delta_net_with_embeddings(config: Fields, precision: Precision) -> Parts:
    """Qwen4: the layer also embeds the last n-gram of tokens, and runs a dilated convolution over the result."""
    ngram = config.number("ngram_size", least=2)
    inputs = (config.number("ple_conv_kernel_size", least=2) - 1) * ngram
    channels = config.number("hc_count") * config.number("hidden_size")
    yield from gated_delta_net(config, precision)
    yield Part("ple_conv", STATE, 1, channels * inputs, precision.model, replicated=True)
    yield Part("ple_tokens", STATE, 1, ngram - 1, torch.int64, replicated=True)


def short_conv(config: Fields, precision: Precision) -> Parts:
    """LFM2: a convolution, with no state besides its inputs."""
    slices, channels = _slices(config.number("hidden_size"))
    yield Part("conv_x", STATE, slices, channels * (config.number("conv_L_cache", least=2) - 1), precision.model)


def attention_with_convs(config: Fields, precision: Precision, group: Group = FULL) -> Parts:
    """Inkling: FP32 convolutions over K, V and the outputs of the attention and of the MLP."""
    inputs = config.number("conv_kernel_size", least=2) - 1
    heads, hidden = head_shape(config), _slices(config.number("hidden_size"))
    yield from attention(config, precision, group)
    for name, (count, channels) in {"k": heads, "v": heads, "attention": hidden, "mlp": hidden}.items():
        yield Part(f"sconv_{name}", STATE, count, channels * inputs, torch.float32)


def windowed_with_convs(config: Fields, precision: Precision) -> Parts:
    return attention_with_convs(config, precision, window(config, "sliding_window_size"))


def mamba(config: Fields, precision: Precision) -> Parts:
    """transformers prefers a saved `intermediate_size` to the one that `expand` implies."""
    if config.get("intermediate_size") is None:
        inner = config.number("expand") * config.number("hidden_size")
    else:
        inner = config.number("intermediate_size")
    return _selective_scan(config, precision, inner, "conv_kernel", "state_size")


def jamba_mamba(config: Fields, precision: Precision) -> Parts:
    inner = config.number("mamba_expand") * config.number("hidden_size")
    return _selective_scan(config, precision, inner, "mamba_d_conv", "mamba_d_state")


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
        width = quotient("mamba_d_ssm", config.number("mamba_d_ssm"), heads)
    else:
        inner = config.number("mamba_expand") * config.number("hidden_size")
        width = quotient("mamba_expand * hidden_size", inner, heads)
    return _ssm(config, precision, heads, width, ("mamba_n_groups",), ("mamba_d_state",), ("mamba_d_conv",))


def attention_beside_mamba2(config: Fields, precision: Precision) -> Parts:
    yield from attention(config, precision)
    yield from bamba_mamba2(config, precision)


def _selective_scan(config: Fields, precision: Precision, inner: int, kernel_field: str, size_field: str) -> Parts:
    slices, channels = _slices(inner)
    kernel, width = config.number(kernel_field, least=2), channels * config.number(size_field)
    return _recurrent(config, precision, kernel, {"x": (slices, channels)}, slices, width)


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


def _slices(channels: int) -> tuple[int, int]:
    """Heads for a layer that has only channels: equal runs of them, so that up to 16 ranks each hold whole runs."""
    slices = math.gcd(channels, MAX_SLICES)
    return slices, channels // slices
