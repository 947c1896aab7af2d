"""vLLM's cache groups and tensors as a spec and a pool. Whatever is not known to be right is refused."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from kvferry.engine.layout.pool import KVPool
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import Buffer, CacheSpec, Group

# Every back end's tensor is shaped [block, head, token, content], but only these keep their bytes that way.
_BY_TOKEN = (
    "CUTLASS_MLA",
    "FLASHINFER",
    "FLASHINFER_MLA",
    "FLASHMLA",
    "FLASH_ATTN",
    "FLASH_ATTN_MLA",
    "TRITON_ATTN",
    "TRITON_MLA",
)
_BY_BLOCK = ("CPU_ATTN",)  # each head of a block is K and then V, in an order that depends on the instruction set
_SPECS = "FullAttentionSpec", "MLAAttentionSpec", "SlidingWindowSpec"
_QUANTIZATIONS = "NONE", "FP8_PER_TENSOR"  # static scales come with the weights


class Layer(NamedTuple):
    """One attention layer, as all the ranks that hold it describe it. Its group is named by vLLM's index."""

    name: str
    group: Group
    heads: int
    width: int
    dtype: torch.dtype
    packing: str


class Pages(NamedTuple):
    """One rank's part of a layer."""

    layer: Layer
    view: torch.Tensor


def check_parallelism(parallel: Any) -> None:
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise ValueError("kvferry does not support context parallelism: a rank must hold all tokens of its heads")
    if parallel.distributed_executor_backend == "external_launcher":
        raise ValueError("kvferry does not support the external launcher, which gives each rank its own scheduler")


def read_pages(config: Any, cache_config: Any, tensors: Mapping[str, torch.Tensor]) -> list[Pages]:
    """This rank's layers, from a `VllmConfig`, a `KVCacheConfig` and the tensors that vLLM registers."""
    pages = []
    for index, group in enumerate(cache_config.kv_cache_groups):
        for name in group.layer_names:
            spec = getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(name, group.kv_cache_spec)
            try:
                if group.host_resident or not group.enable_kv_transfer:
                    raise ValueError("vLLM keeps its group out of transfers")
                _check_spec(spec)
                pages.append(_read(config, name, str(index), spec, tensors[name], cache_config.num_blocks))
            except ValueError as error:
                raise ValueError(f"kvferry can't transfer layer {name!r}: {error}") from None
    return pages


def _check_spec(spec: Any) -> None:
    if (kind := type(spec).__name__) not in _SPECS:  # not isinstance: each subclass adds rules of its own
        raise ValueError(f"its cache is a {kind}, and the known ones are {', '.join(_SPECS)}")
    if getattr(spec, "non_causal", False):  # vLLM turns its own prefix cache off, but would still take the store's hits
        raise ValueError("it attends to later tokens, so a prefix's KV differs from prompt to prompt")
    if spec.kv_quant_mode.name not in _QUANTIZATIONS:
        raise ValueError(f"its cache is quantized as {spec.kv_quant_mode.name}")
    if spec.tokens_per_state != 1 or spec.num_heads != spec.num_kv_heads:
        raise ValueError("its cache does not have one entry for each token and KV head")


def _read(config: Any, name: str, group_name: str, spec: Any, tensor: torch.Tensor, num_blocks: int) -> Pages:
    module = config.compilation_config.static_forward_context[name]
    backend = module.get_attn_backend().get_name()
    if backend not in _BY_TOKEN + _BY_BLOCK:
        raise ValueError(f"back end {backend} packs it, and the known ones are {', '.join(_BY_BLOCK + _BY_TOKEN)}")
    shape = tuple(tensor.shape)
    if len(shape) != 4 or (shape[0] * shape[2], shape[1]) != (num_blocks * spec.block_size, spec.num_heads):
        raise ValueError(
            f"shape {shape} is not {num_blocks} blocks of {spec.num_heads} heads, {spec.block_size} tokens"
        )
    packing = f"{backend}/{config.cache_config.cache_dtype}"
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
    return Pages(Layer(name, group, _all_heads(config, spec), view.shape[3], view.dtype, packing), view)


def _all_heads(config: Any, spec: Any) -> int:
    """A rank with one head may share it with its neighbours. A rank with more does not."""
    ranks: int = config.parallel_config.tensor_parallel_size
    if spec.num_heads > 1:
        return int(spec.num_heads) * ranks
    return min(ranks, int(spec.max_tp_shards or config.model_config.get_total_num_kv_heads()))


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


def wrap_pages(spec: CacheSpec, pages: Iterable[Pages], tp_rank: int, tp_size: int) -> KVPool:
    views = {part.layer.name: part.view for part in pages}
    layers = [buffer.layer for buffer in spec.buffers if buffer.name in views]
    return KVPool.wrap(spec, views, shard=Shard(tp_rank, tp_size, layers))
