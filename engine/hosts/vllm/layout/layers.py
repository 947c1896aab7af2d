"""Each layer's buffers, and the spec and the pool that all layers make together."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from kvferry.engine.hosts.vllm.layout import back_ends, states
from kvferry.engine.hosts.vllm.layout.description import SPEC_FIELDS, LayerCache, Reader, require_defaults
from kvferry.engine.hosts.vllm.layout.packings import Pages
from kvferry.engine.layout.buffers import Buffer, Group
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import CacheSpec


class Layer(NamedTuple):
    """One layer, as all the ranks that hold it describe it. `buffers` has the name, heads, width and dtype of each."""

    name: str
    group: Group
    buffers: tuple[tuple[str, int, int, torch.dtype], ...]
    packing: str


class Platform(NamedTuple):
    """What a cache's spec leaves out.

    That is the meaning of an FP8 byte, some layers' KV heads over all ranks, and the order of a convolution's state.
    """

    fp8_dtype: torch.dtype
    layer_heads: Mapping[str, int]
    channels_first: bool = False


class LayerViews(NamedTuple):
    """One rank's part of a layer. A back end may split each of the scheduler's blocks into `block_parts` of its own."""

    layer: Layer
    views: dict[str, torch.Tensor]
    block_parts: int


class _Buffers(NamedTuple):
    """`parts` has the suffix, the heads over all ranks and the view of each."""

    group: Group
    parts: list[tuple[str, int, torch.Tensor]]
    packing: str


def group_index(group: Group) -> int:
    """Which of vLLM's cache groups has this one's block table. Layers that share one can differ in their rows."""
    return int(group.name.partition(".")[0])


def heads_of_layers(models: Iterable[Any]) -> dict[str, int]:
    """Each attention layer's KV heads over all ranks, from the projection beside it that splits them."""
    heads: dict[str, int] = {}
    for parent in (module for model in models for module in model.modules()):
        family = [parent, *(getattr(child, "base_layer", child) for child in parent.children())]  # under a LoRA layer
        counts = {module.total_num_kv_heads for module in family[1:] if hasattr(module, "total_num_kv_heads")}
        if len(counts) == 1:
            heads |= {module.layer_name: min(counts) for module in family if hasattr(module, "layer_name")}
    return heads


def read_layers(
    reader: Reader, config: Any, cache_config: Any, tensors: Mapping[str, torch.Tensor], platform: Platform
) -> list[LayerViews]:
    """This rank's layers, from a `VllmConfig`, a `KVCacheConfig` and the tensors that vLLM registers."""
    layers = []
    for index, vllm_group in enumerate(cache_config.kv_cache_groups):
        for name in vllm_group.layer_names:
            try:
                if vllm_group.host_resident or not vllm_group.enable_kv_transfer:
                    raise ValueError("vLLM keeps its group out of transfers")
                cache = reader.layer_cache(vllm_group, name)
                block_parts = _block_parts(tensors[name], cache, cache_config.num_blocks)
                read = _read_state if cache.kind == "state" else _read_attention
                group, parts, packing = read(config, platform, name, str(index), cache, tensors[name])
            except ValueError as error:
                raise ValueError(f"kvferry can't transfer layer {name!r}: {error}") from None
            buffers = tuple((name + suffix, heads, view.shape[3], view.dtype) for suffix, heads, view in parts)
            views = {name + suffix: view for suffix, _, view in parts}
            layers.append(LayerViews(Layer(name, group, buffers, packing), views, block_parts))
    return layers


def _block_parts(tensor: torch.Tensor, cache: LayerCache, num_blocks: int) -> int:
    spec, shape = cache.spec, tuple(tensor.shape)
    rows = 1 if cache.kind == "state" else spec.block_size / spec.tokens_per_state
    if (
        len(shape) != 4
        or shape[0] % num_blocks
        or (shape[0] * shape[2], shape[1]) != (num_blocks * rows, spec.num_heads)
    ):
        raise ValueError(
            f"shape {shape} is not {num_blocks} blocks of {spec.num_heads} heads, {spec.block_size} tokens"
        )
    return shape[0] // num_blocks


def _read_state(
    config: Any, platform: Platform, name: str, index: str, cache: LayerCache, tensor: torch.Tensor
) -> _Buffers:
    require_defaults(cache.spec, {*SPEC_FIELDS, *cache.fields, *states.FIELDS})
    module, ranks = config.compilation_config.static_forward_context[name], config.parallel_config.tensor_parallel_size
    parts = list(states.state_views(tensor, cache.spec, module, ranks, channels_first=platform.channels_first))
    order = "DS" if platform.channels_first else "SD"
    # A CPU's kernels keep the gated delta net's matrices transposed.
    return _Buffers(Group(index, "state"), parts, f"{type(module).__name__}/{tensor.device.type}/{order}")


def _read_attention(
    config: Any, platform: Platform, name: str, index: str, cache: LayerCache, tensor: torch.Tensor
) -> _Buffers:
    spec, module = cache.spec, config.compilation_config.static_forward_context[name]
    backend, packer = back_ends.recognise(module.get_attn_backend())
    longest = config.model_config.max_model_len
    slides = cache.kind != "full" and (
        cache.tokens + 1 < longest if cache.kind == "window" else cache.tokens <= longest
    )
    packed = packer(Pages(tensor, spec, module, slides))
    require_defaults(spec, {*SPEC_FIELDS, *cache.fields, *packed.fields})
    packing = f"{backend}/{config.cache_config.cache_dtype}"
    if spec.kv_quant_mode.name != "NONE" and platform.fp8_dtype != torch.float8_e4m3fn:
        packing += f"/{platform.fp8_dtype}"  # the tensor is bytes, and on AMD's MI300 a byte means half as much
    packing += packed.variant and f"/{packed.variant}"
    if (ratio := spec.tokens_per_state) != 1:
        if slides or packed.opaque or not isinstance(ratio, int):
            raise ValueError(f"it has a row for each {ratio} tokens, which is not known for its kind of cache")
        group = Group(f"{index}.{ratio}", "compressed", ratio)
    elif packed.opaque:
        group = Group(f"{index}.blocks", "opaque", tensor.shape[2])
    else:
        group = Group(index, cache.kind, cache.tokens) if slides else Group(index)
    heads = 1 if packed.replicated else _all_heads(config, name, spec, platform)
    return _Buffers(group, [(suffix, heads, view) for suffix, view in packed.views.items()], packing)


def _all_heads(config: Any, name: str, spec: Any, platform: Platform) -> int:
    """A rank with one head may share it with its neighbours. A rank with more does not."""
    ranks: int = config.parallel_config.tensor_parallel_size
    if spec.num_kv_heads > 1:
        return int(spec.num_kv_heads) * ranks
    if heads := spec.max_tp_shards or platform.layer_heads.get(name):
        return min(ranks, int(heads))
    # Too few heads would put one rank's KV in another's place. Too many only keep other TP sizes from matching.
    model = config.model_config
    alike = not (config.speculative_config or model.model_arch_config.per_layer_overrides)
    return min(ranks, int(model.get_total_num_kv_heads())) if alike else ranks


def whole_spec(weights: str, numerics: str, layers: Iterable[Layer]) -> CacheSpec:
    """The instance's spec, from the layers of all its ranks. It does not depend on how they are sharded."""
    by_name: dict[str, Layer] = {}
    for layer in layers:
        if by_name.setdefault(layer.name, layer) != layer:
            raise ValueError(f"two ranks hold one layer differently: {by_name[layer.name]} and {layer}")
    ordered = sorted(by_name.values(), key=lambda layer: re.sub(r"\d+", lambda n: n[0].zfill(8), layer.name))
    buffers = [
        Buffer(name, index, layer.group.name, heads, width, dtype)
        for index, layer in enumerate(ordered)
        for name, heads, width, dtype in layer.buffers
    ]
    groups = sorted({layer.group for layer in ordered}, key=lambda group: (group_index(group), group.name))
    packings = "+".join(dict.fromkeys(layer.packing for layer in ordered))
    return CacheSpec(weights, buffers, groups, f"vllm {packings} {numerics}")


def wrap_layers(spec: CacheSpec, held: list[LayerViews], tp_rank: int, tp_size: int) -> KVPool:
    views = {name: view for each in held for name, view in each.views.items()}
    shard = Shard(tp_rank, tp_size, [buffer.layer for buffer in spec.buffers if buffer.name in views])
    return KVPool.wrap(spec, views, shard=shard, block_parts={each.layer.group.name: each.block_parts for each in held})
