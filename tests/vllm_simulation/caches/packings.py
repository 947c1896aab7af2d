"""Where vLLM's kernels put each byte of a row. It follows their source, and takes nothing from the connector.

Each packing gives offsets in a kernel's page, indexed [row, head, byte], for each part of a cache.
"""

import numpy as np
import torch
from host_simulation.toy_model import Scattered


def local_heads(heads, tp):
    """Ranks share a head if there are too few."""
    first = tp.rank_in_group * heads // tp.world_size
    return range(first, first + max(1, heads // tp.world_size))


def attention_parts(cache, tensor, heads):
    """The heads and the view of each part."""
    offsets = _PACKINGS[cache.packing](cache, tensor, len(heads))
    return [(heads, _scattered(tensor, offsets))]


def state_parts(state, tensor, tp, conv_layout, draft_tokens):
    """The convolution's three inputs, then the recurrent state. The columns that drafts add hold nothing lasting."""
    values, keys = local_heads(state.heads, tp), local_heads(state.groups, tp)
    inputs = [(values, state.head_size), (keys, state.state_size), (keys, state.state_size)]  # x, B and C
    if state.mixer != "MambaMixer2":
        inputs.reverse()  # Q, K and V
    channels, columns = sum(len(heads) * size for heads, size in inputs), state.kernel - 1 + draft_tokens
    conv = np.arange(channels * columns * state.dtypes[0].itemsize)
    if conv_layout == "DS":
        by_channel = conv.reshape(channels, columns, -1)
    else:
        by_channel = conv.reshape(columns, channels, -1).transpose(1, 0, 2)
    parts, first = [], 0
    for heads, size in inputs:
        parts.append((heads, by_channel[first : first + len(heads) * size, : state.kernel - 1]))
        first += len(heads) * size
    recurrent_bytes = len(values) * state.head_size * state.state_size * state.dtypes[1].itemsize
    parts.append((values, conv.size + np.arange(recurrent_bytes)))
    assert conv.size + recurrent_bytes == tensor.shape[3]
    return [(heads, _scattered(tensor, offsets.reshape(1, len(heads), -1))) for heads, offsets in parts]


def _scattered(tensor, offsets):
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    starts = (tensor.storage_offset() + np.arange(len(tensor)) * tensor.stride(0)) * tensor.itemsize
    return Scattered(memory, starts, offsets)


def _grid(*sizes):
    return np.ogrid[tuple(slice(size) for size in sizes)]


def _side_by_side(*planes):
    rows, heads, _ = np.broadcast_shapes(*((*plane.shape[:2], 1) for plane in planes))
    return np.concatenate([np.broadcast_to(plane, (rows, heads, plane.shape[2])) for plane in planes], axis=2)


def _by_token(cache, tensor, heads):
    """`reshape_and_cache_flash` and `concat_and_cache_mla`. Scales of a token and head lie in its cell."""
    row, head, byte = _grid(tensor.shape[2], heads, tensor.shape[3] * tensor.itemsize)
    return (row * tensor.stride(2) + head * tensor.stride(1)) * tensor.itemsize + byte


def _cpu_vec(cache, tensor, heads):
    """`cpu_attn_vec.hpp`: a head is K as [dim, token], then V as [token, dim]."""
    rows = tensor.shape[2]
    row, head, dim, byte = _grid(rows, heads, cache.size, tensor.itemsize)
    elements = dim * rows + row, rows * cache.size + row * cache.size + dim
    halves = ((head * tensor.stride(1) + element) * tensor.itemsize + byte for element in elements)
    return _side_by_side(*(half.reshape(rows, heads, -1) for half in halves))


def _planar(cache, tensor, heads):
    """`indexer_k_quant_and_cache` and DeepSeek V4's writers: the data of all rows, then the scales of all rows."""
    rows, (data, scales) = tensor.shape[2], cache.planes
    row, _, byte = _grid(rows, 1, data)
    return _side_by_side(row * data + byte, rows * data + row * scales + byte[:, :, :scales])


def _swizzled(row, scale, scales):
    """`swizzle_scale_offset`, which interleaves the V scales of 4 tokens."""
    group = scales // 4
    return (row // 4 * 4 + scale // group) * scales + scale % group * 4 + row % 4


def _nvfp4(cache, tensor, heads):
    """`nvfp4_kv_cache_kernels.cu`, head-major: all heads' K data, their K scales, their V data, their V scales."""
    rows, (data, scales) = tensor.shape[2], cache.planes
    row, head, byte = _grid(rows, heads, data)
    scale, side = byte[:, :, :scales], heads * rows * (data + scales)
    values, first_scale = (head * rows + row) * data + byte, heads * rows * data + head * rows * scales
    k_scales, v_scales = first_scale + row * scales + scale, first_scale + _swizzled(row, scale, scales)
    return _side_by_side(values, k_scales, side + values, side + v_scales)


def _nvfp4_m3(cache, tensor, heads):
    """MiniMax-M3's `nvfp4StoreElems`: each head has a slot for K and one for V, of data and then scales."""
    rows, (data, scales) = tensor.shape[2], cache.planes
    row, head, byte = _grid(rows, heads, data)
    scale, slot = byte[:, :, :scales], rows * (data + scales)
    k_slot, v_slot = 2 * head * slot, (2 * head + 1) * slot
    return _side_by_side(
        k_slot + row * data + byte,
        k_slot + rows * data + row * scales + scale,
        v_slot + row * data + byte,
        v_slot + rows * data + _swizzled(row, scale, scales),
    )


_PACKINGS = {"by_token": _by_token, "cpu_vec": _cpu_vec, "planar": _planar, "nvfp4": _nvfp4, "nvfp4_m3": _nvfp4_m3}
