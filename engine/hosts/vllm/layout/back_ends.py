"""The attention back ends whose packing is known."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from kvferry.engine.hosts.vllm.layout import packings
from kvferry.engine.hosts.vllm.layout.packings import Packing, Pages

Packer = Callable[[Pages], Packing]

_V1, _MLA = "vllm.v1.attention.backends.", "vllm.v1.attention.backends.mla."
_V4, _M3 = "vllm.models.deepseek_v4.", "vllm.models.minimax_m3."

# A name is not enough, so each has its classes: ROCm's AITER back end, for one, calls itself FLASH_ATTN.
_BACK_ENDS: dict[str, tuple[Packer, *tuple[str, ...]]] = {
    "CPU_ATTN": (packings.cpu, _V1 + "cpu_attn.CPUAttentionBackend"),
    "FLASHINFER": (packings.flashinfer, _V1 + "flashinfer.FlashInferBackend"),
    "FLASH_ATTN": (packings.by_token, _V1 + "flash_attn.FlashAttentionBackend"),
    "FLASH_ATTN_DIFFKV": (packings.by_token, _V1 + "flash_attn_diffkv.FlashAttentionDiffKVBackend"),
    "TRITON_ATTN": (packings.triton, _V1 + "triton_attn.TritonAttentionBackend"),
    "TRITON_ATTN_DIFFKV": (packings.by_token, _V1 + "triton_attn_diffkv.TritonAttentionDiffKVBackend"),
    "TRITON_FLASHINFER": (packings.by_token, _V1 + "triton_flashinfer.TritonFlashInferBackend"),
    "TRITON_FLASH_ATTN": (packings.by_token, _V1 + "triton_flash_attn.TritonFlashAttentionBackend"),
    # Latent attention, dense and sparse.
    "CPU_MLA": (packings.latent, _MLA + "cpu_mla.CPUMLABackend"),
    "CUTLASS_MLA": (packings.latent, _MLA + "cutlass_mla.CutlassMLABackend"),
    "FLASHINFER_MLA": (packings.latent, _MLA + "flashinfer_mla.FlashInferMLABackend"),
    "FLASHMLA": (packings.latent, _MLA + "flashmla.FlashMLABackend"),
    "FLASH_ATTN_MLA": (packings.latent, _MLA + "flashattn_mla.FlashAttnMLABackend"),
    "TOKENSPEED_MLA": (packings.latent, _MLA + "tokenspeed_mla.TokenspeedMLABackend"),
    "TRITON_MLA": (packings.latent, _MLA + "triton_mla.TritonMLABackend"),
    "FLASHINFER_MLA_SPARSE": (packings.latent, _MLA + "flashinfer_mla_sparse.FlashInferMLASparseTRTLLMBackend"),
    "FLASHINFER_MLA_SPARSE_SM90": (packings.latent, _MLA + "flashinfer_mla_sparse_sm90.FlashInferMLASparseSM90Backend"),
    "FLASHINFER_MLA_SPARSE_SM120": (packings.latent, _MLA + "flashinfer_mla_sparse.FlashInferMLASparseSM120Backend"),
    "FLASHMLA_SPARSE": (packings.latent, _MLA + "flashmla_sparse.FlashMLASparseBackend"),
    "FLASH_ATTN_MLA_SPARSE": (packings.latent, _MLA + "flashattn_mla_sparse.FlashAttnMLASparseBackend"),
    "FLASH_ATTN_MLA_SPARSE_FA4": (packings.latent, _MLA + "flashattn_mla_sparse.FlashAttnMLASparseFA4Backend"),
    "DEEPSEEK_V32_INDEXER": (packings.indexer, _MLA + "indexer.DeepseekV32IndexerBackend"),
    # DeepSeek V4. V4.1 has classes of the same names in a package of its own, and other bytes.
    "CompressorBackend": (packings.by_token, _V4 + "compressor.CompressorBackend"),
    "DEEPSEEK_V4_INDEXER": (packings.indexer, _MLA + "indexer.DeepseekV4IndexerBackend"),
    "FLASHMLA_SPARSE_DSV4": (packings.deepseek_v4, _V4 + "sparse_mla.DeepseekV4FlashMLABackend"),
    "FLASHINFER_MLA_SPARSE_DSV4": (
        packings.deepseek_v4,
        _V4 + "nvidia.flashinfer_sparse.DeepseekV4FlashInferMLASparseBackend",
    ),
    "DEEPSEEK_SPARSE_SWA": (
        packings.deepseek_v4,
        _V4 + "nvidia.flashmla.DeepseekSparseSWAFlashMLABackend",
        _V4 + "nvidia.flashinfer_sparse.DeepseekSparseSWAFlashInferBackend",
    ),
    "MINIMAX_M3_SPARSE": (
        packings.minimax_m3,
        _M3 + "common.sparse_attention.MiniMaxM3SparseBackend",
        _M3 + "nvidia.sparse_attention_flashinfer.MiniMaxM3SparseFlashInferBackend",
        _M3 + "nvidia.sparse_attention_msa.MiniMaxM3SparseMSABackend",
        _M3 + "nvidia.sparse_attention_msa.MiniMaxM3SparseMSANvfp4Backend",
    ),
    "MINIMAX_M3_SPARSE_INDEXER": (
        packings.indexer,
        _M3 + "common.indexer.MiniMaxM3IndexerBackend",
        _M3 + "nvidia.indexer_flashinfer.MiniMaxM3IndexerFlashInferBackend",
        _M3 + "nvidia.indexer_msa.MiniMaxM3IndexerMSABackend",
        _M3 + "nvidia.indexer_nvfp4.MiniMaxM3IndexerNvfp4Backend",
    ),
}
# vLLM makes this subclass as it runs. Its others, as for attention that is not causal, change what the KV means.
_CHUNKED = re.compile(r"ChunkedLocalAttention_\d+_")


def recognise(backend: Any) -> tuple[str, Packer]:
    """The name of a back end's class, and what finds its bytes. Raises ValueError for one that is not known."""
    name: str = backend.get_name()
    if name not in _BACK_ENDS:
        raise ValueError(f"back end {name} packs it, and the known ones are {', '.join(sorted(_BACK_ENDS))}")
    packer, *known = _BACK_ENDS[name]
    if isinstance(backend, type):
        base = backend.__bases__[0] if _CHUNKED.match(backend.__name__) else backend
        if (path := f"{base.__module__}.{base.__qualname__}") not in known:
            raise ValueError(f"back end {path} packs it, which calls itself {name} but is not {' or '.join(known)}")
    return name, packer
