"""Where a back end really keeps an attention layer's bytes.

Every back end's tensor is shaped [block, head, row, content], but only some keep their bytes that way.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

_STATIC = "NONE", "FP8_PER_TENSOR"  # static scales come with the weights
_PER_TOKEN = "FP8_PER_TOKEN_HEAD", "INT4_PER_TOKEN_HEAD", "INT8_PER_TOKEN_HEAD"
_SPARSE_FIELDS = "cache_role", "is_index_group_leader", "topk_buffer_width"  # they change no byte
_NVFP4_FIELDS = "num_head_slots", "state_content_bytes", "kv_head_major_slots"
_SCALE_BYTES = {132: 4, 68: 4, 72: 8, 584: 8}  # of a row, by its size with them


class Pages(NamedTuple):
    """One rank's tensor of a layer, with vLLM's spec and module. `slides` says that only its last rows are kept."""

    tensor: torch.Tensor
    spec: Any
    module: Any
    slides: bool

    @property
    def quantization(self) -> str:
        return str(self.spec.kv_quant_mode.name)


class Packing(NamedTuple):
    """Views that cover a layer's bytes, each indexed [block, row, head, width], by the suffix of their names.

    `fields` are those of the spec that it has accounted for. With `opaque`, a row is a whole block. `variant` tells it
    from other packings of the same back end and cache dtype.
    """

    views: dict[str, torch.Tensor]
    fields: Collection[str] = ()
    opaque: bool = False
    variant: str = ""
    replicated: bool = False


def by_token(pages: Pages, modes: Collection[str] = _STATIC, fields: Collection[str] = ()) -> Packing:
    _require_mode(pages, modes)
    return Packing({"": pages.tensor.transpose(1, 2)}, fields)


def triton(pages: Pages) -> Packing:
    """Per-token scales lie in their rows."""
    if pages.quantization in _PER_TOKEN:
        return by_token(pages, _PER_TOKEN, ["state_content_bytes"])
    return by_token(pages)


def latent(pages: Pages) -> Packing:
    """So do the scales of DeepSeek's own formats, which a layer can choose whatever the instance was given."""
    if (dtype := pages.spec.cache_dtype_str) in ("fp8_ds_mla", "nvfp4_ds_mla"):
        packing = by_token(pages, (*_STATIC, "NVFP4_DS_MLA"), ("state_content_bytes", *_SPARSE_FIELDS))
        return packing._replace(variant=dtype)
    return by_token(pages, fields=_SPARSE_FIELDS)


def indexer(pages: Pages) -> Packing:
    """The keys by which sparse attention chooses its rows. Every rank has them all."""
    fields = ("tokens_per_state", *_SPARSE_FIELDS)
    packing = _scales_last(pages, fields) if pages.tensor.dtype == torch.uint8 else by_token(pages, fields=fields)
    return packing._replace(replicated=True)


def deepseek_v4(pages: Pages) -> Packing:
    fields = ("tokens_per_state", "state_content_bytes", "model_version", *_SPARSE_FIELDS)
    return _scales_last(pages, fields) if pages.tensor.dtype == torch.uint8 else by_token(pages, fields=fields)


def flashinfer(pages: Pages) -> Packing:
    """An NVFP4 block holds K's values, K's scales, V's values and V's scales, each of them head by head."""
    if pages.quantization != "NVFP4":
        return by_token(pages)
    page, heads, size = _whole_blocks(pages), pages.spec.num_kv_heads, pages.spec.head_size
    if pages.spec.head_size_v != size or pages.tensor.shape[3] != size // 2 + size // 16:
        raise ValueError(f"shape {tuple(pages.tensor.shape)} is not NVFP4 with K and V of {size} values")
    rows = heads * pages.tensor.shape[2]
    parts = page.split_with_sizes([rows * size // 2, rows * size // 16] * 2, dim=2)
    views = {name: it.view(len(it), 1, heads, -1) for name, it in zip((".k", ".ks", ".v", ".vs"), parts, strict=True)}
    return Packing(views, _NVFP4_FIELDS, opaque=True, variant="fa2" if pages.module.impl.nvfp4_fa2 else "trtllm")


def minimax_m3(pages: Pages) -> Packing:
    """An NVFP4 block holds all of one head, and then all of the next."""
    if pages.quantization != "NVFP4":
        return by_token(pages, fields=_SPARSE_FIELDS)
    view = torch.unflatten(_whole_blocks(pages), 2, (pages.spec.num_kv_heads, -1))
    return Packing({"": view}, (*_NVFP4_FIELDS, *_SPARSE_FIELDS), opaque=True)


def cpu(pages: Pages) -> Packing:
    """Each head of a block is K and then V, in an order that depends on the instruction set."""
    tensor, isa = pages.tensor, pages.module.isa
    _require_mode(pages, _STATIC)
    if not tensor[0, 0].is_contiguous():
        raise ValueError(f"strides {tensor.stride()} do not keep a block's head together")
    blocks, heads, rows, _ = tensor.shape
    if not pages.slides:
        return Packing({"": tensor.view(blocks, heads, 1, -1).transpose(1, 2)}, opaque=True, variant=isa)
    if isa not in ("vec", "vec16") or pages.spec.head_size != pages.spec.head_size_v:
        raise ValueError(f"CPU_ATTN's blocks for {isa} can't be cut at a window; try --disable-hybrid-kv-cache-manager")
    keys, values = tensor.view(blocks, heads, 2, -1).unbind(2)
    views = {".k": keys.view(blocks, heads, -1, rows).permute(0, 3, 1, 2)}
    return Packing(views | {".v": values.view(blocks, heads, rows, -1).transpose(1, 2)}, variant=isa)


def _scales_last(pages: Pages, fields: Collection[str]) -> Packing:
    """A block holds the values of all its rows, and then their scales."""
    _require_mode(pages, _STATIC)
    blocks, heads, rows, size = pages.tensor.shape
    if heads != 1 or size not in _SCALE_BYTES:
        raise ValueError(f"its rows have {heads} heads of {size} bytes, which is no known format")
    values, scales = _flat_blocks(pages).tensor_split([rows * (size - _SCALE_BYTES[size])], dim=1)
    return Packing({"": values.view(blocks, rows, 1, -1), ".scales": scales.view(blocks, rows, 1, -1)}, fields)


def _whole_blocks(pages: Pages) -> torch.Tensor:
    """NVFP4 interleaves the scales of several tokens, so it moves in whole blocks."""
    if pages.slides:
        raise ValueError("NVFP4 blocks can't be cut at a window; try --disable-hybrid-kv-cache-manager")
    if pages.tensor.shape[1] != 2 * pages.spec.num_kv_heads:
        raise ValueError(f"shape {tuple(pages.tensor.shape)} does not have a slot for each head's K and V")
    return _flat_blocks(pages).unsqueeze(1)


def _flat_blocks(pages: Pages) -> torch.Tensor:
    tensor = pages.tensor
    if not tensor[0].is_contiguous():
        raise ValueError(f"strides {tensor.stride()} do not keep a head together; set VLLM_KV_CACHE_LAYOUT=LBHNC")
    if (rows := pages.module.kv_cache.shape[-2]) != tensor.shape[2]:
        raise ValueError(f"its kernel cuts a block of {tensor.shape[2]} rows into pages of {rows}; lower --block-size")
    return tensor.view(len(tensor), -1)


def _require_mode(pages: Pages, modes: Collection[str]) -> None:
    if pages.quantization not in modes:
        raise ValueError(f"its cache is quantized as {pages.quantization}, which is not known for its back end")
