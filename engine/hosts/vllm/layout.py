"""vLLM's cache groups and tensors as a spec and a pool. Whatever is not known to be right is refused."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from kvferry.engine.layout.buffers import Buffer, Group
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import CacheSpec

# Every back end's tensor is shaped [block, head, token, content], but only these keep their bytes that way.
# A name is not enough: ROCm's AITER back end, for one, calls itself FLASH_ATTN.
_BY_TOKEN = {
    "CUTLASS_MLA": "mla.cutlass_mla.CutlassMLABackend",
    "FLASHINFER": "flashinfer.FlashInferBackend",
    "FLASHINFER_MLA": "mla.flashinfer_mla.FlashInferMLABackend",
    "FLASHMLA": "mla.flashmla.FlashMLABackend",
    "FLASH_ATTN": "flash_attn.FlashAttentionBackend",
    "FLASH_ATTN_MLA": "mla.flashattn_mla.FlashAttnMLABackend",
    "TRITON_ATTN": "triton_attn.TritonAttentionBackend",
    "TRITON_MLA": "mla.triton_mla.TritonMLABackend",
}
# Each head of a block is K and then V, in an order that depends on the instruction set.
_BY_BLOCK = {"CPU_ATTN": "cpu_attn.CPUAttentionBackend"}
_BACK_ENDS = _BY_BLOCK | _BY_TOKEN
_SPECS = "FullAttentionSpec", "MLAAttentionSpec", "SlidingWindowSpec"
_QUANTIZATIONS = "NONE", "FP8_PER_TENSOR"  # static scales come with the weights
# Any other field of a spec must have its default.
_KNOWN_FIELDS = {
    *("block_size", "num_kv_heads", "head_size", "head_size_v", "dtype", "kv_quant_mode", "cache_dtype_str"),
    *("sliding_window", "extra_retained_tokens", "max_tp_shards"),
    *("page_size_padded", "block_stride_alignment"),  # they show in the tensor's strides
    "dcp_sharded",  # it means nothing without context parallelism
}


class Layer(NamedTuple):
    """One attention layer, as all the ranks that hold it describe it. Its group is named by vLLM's index."""

    name: str
    group: Group
    heads: int
    width: int
    dtype: torch.dtype
    packing: str


class Platform(NamedTuple):
    """What a cache's spec leaves out: the meaning of an FP8 byte, and some layers' KV heads over all ranks."""

    fp8_dtype: torch.dtype
    layer_heads: Mapping[str, int]


class LayerView(NamedTuple):
    """One rank's part of a layer."""

    layer: Layer
    view: torch.Tensor


def check_parallelism(parallel: Any) -> None:
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise ValueError("kvferry does not support context parallelism: a rank must hold all tokens of its heads")
    if parallel.distributed_executor_backend == "external_launcher":
        raise ValueError("kvferry does not support the external launcher, which gives each rank its own scheduler")


def heads_of_layers(models: Iterable[Any]) -> dict[str, int]:
    """Each attention layer's KV heads over all ranks, from the projection beside it that splits them."""
    heads: dict[str, int] = {}
    for parent in (module for model in models for module in model.modules()):
        children = [getattr(child, "base_layer", child) for child in parent.children()]  # under a LoRA layer
        counts = {child.total_num_kv_heads for child in children if hasattr(child, "total_num_kv_heads")}
        if len(counts) == 1:
            heads |= {child.layer_name: min(counts) for child in children if hasattr(child, "layer_name")}
    return heads


def read_layers(
    config: Any, cache_config: Any, tensors: Mapping[str, torch.Tensor], platform: Platform
) -> list[LayerView]:
    """This rank's layers, from a `VllmConfig`, a `KVCacheConfig` and the tensors that vLLM registers."""
    views = []
    for index, group in enumerate(cache_config.kv_cache_groups):
        for name in group.layer_names:
            spec = getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(name, group.kv_cache_spec)
            try:
                if group.host_resident or not group.enable_kv_transfer:
                    raise ValueError("vLLM keeps its group out of transfers")
                _check_spec(spec)
                views.append(_read(config, platform, name, str(index), spec, tensors[name], cache_config.num_blocks))
            except ValueError as error:
                raise ValueError(f"kvferry can't transfer layer {name!r}: {error}") from None
    return views


def _check_spec(spec: Any) -> None:
    if (kind := type(spec).__name__) not in _SPECS:  # not isinstance: each subclass adds rules of its own
        raise ValueError(f"its cache is a {kind}, and the known ones are {', '.join(_SPECS)}")
    if getattr(spec, "non_causal", False):  # vLLM turns its own prefix cache off, but would still take the store's hits
        raise ValueError("it attends to later tokens, so a prefix's KV differs from prompt to prompt")
    if spec.kv_quant_mode.name not in _QUANTIZATIONS:
        raise ValueError(f"its cache is quantized as {spec.kv_quant_mode.name}")
    if spec.tokens_per_state != 1 or spec.num_heads != spec.num_kv_heads:
        raise ValueError("its cache does not have one entry for each token and KV head")
    for field in dataclasses.fields(spec):
        if field.name not in _KNOWN_FIELDS and (value := getattr(spec, field.name)) != field.default:
            raise ValueError(f"its cache sets {field.name} to {value!r}, which kvferry does not understand")


def _back_end_name(backend: Any) -> str:
    name: str = backend.get_name()
    if name not in _BACK_ENDS:
        raise ValueError(f"back end {name} packs it, and the known ones are {', '.join(_BACK_ENDS)}")
    known = f"vllm.v1.attention.backends.{_BACK_ENDS[name]}"
    if isinstance(backend, type) and (path := f"{backend.__module__}.{backend.__qualname__}") != known:
        raise ValueError(f"back end {path} packs it, which calls itself {name} but is not {known}")
    return name


def _read(
    config: Any, platform: Platform, name: str, group_name: str, spec: Any, tensor: torch.Tensor, num_blocks: int
) -> LayerView:
    module = config.compilation_config.static_forward_context[name]
    backend = _back_end_name(module.get_attn_backend())
    shape = tuple(tensor.shape)
    if len(shape) != 4 or (shape[0] * shape[2], shape[1]) != (num_blocks * spec.block_size, spec.num_heads):
        raise ValueError(
            f"shape {shape} is not {num_blocks} blocks of {spec.num_heads} heads, {spec.block_size} tokens"
        )
    packing = f"{backend}/{config.cache_config.cache_dtype}"
    if spec.kv_quant_mode.name != "NONE" and platform.fp8_dtype != torch.float8_e4m3fn:
        packing += f"/{platform.fp8_dtype}"  # the tensor is bytes, and on AMD's MI300 a byte means half as much
    windowed = type(spec).__name__ == "SlidingWindowSpec" and spec.sliding_window < config.model_config.max_model_len
    if backend in _BY_TOKEN:
        view = tensor.transpose(1, 2)
        group = Group(group_name)
        if windowed:  # a token attends to itself and to one less than the window before it
            group = Group(group_name, "window", spec.sliding_window - 1 + spec.extra_retained_tokens)
    elif windowed:
        raise ValueError(f"{backend}'s blocks can't be cut at a sliding window; try --disable-hybrid-kv-cache-manager")
    elif not tensor[0, 0].is_contiguous():
        raise ValueError(f"strides {tensor.stride()} do not keep a block's head together")
    else:
        view = tensor.view(shape[0], shape[1], 1, -1).transpose(1, 2)
        group, packing = Group(group_name, "opaque", shape[2]), f"{packing}/{module.isa}"
    heads = _all_heads(config, name, spec, platform)
    return LayerView(Layer(name, group, heads, view.shape[3], view.dtype, packing), view)


def _all_heads(config: Any, name: str, spec: Any, platform: Platform) -> int:
    """A rank with one head may share it with its neighbours. A rank with more does not."""
    ranks: int = config.parallel_config.tensor_parallel_size
    if spec.num_heads > 1:
        return int(spec.num_heads) * ranks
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
    buffers = [Buffer(it.name, index, it.group.name, it.heads, it.width, it.dtype) for index, it in enumerate(ordered)]
    groups = sorted({layer.group for layer in ordered}, key=lambda group: int(group.name))
    packings = "+".join(dict.fromkeys(layer.packing for layer in ordered))
    return CacheSpec(weights, buffers, groups, f"vllm {packings} {numerics}")


def wrap_layers(spec: CacheSpec, parts: Iterable[LayerView], tp_rank: int, tp_size: int) -> KVPool:
    views = {part.layer.name: part.view for part in parts}
    layers = [buffer.layer for buffer in spec.buffers if buffer.name in views]
    return KVPool.wrap(spec, views, shard=Shard(tp_rank, tp_size, layers))
