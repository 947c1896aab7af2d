"""What a real layer would tell vLLM about a toy cache: its module, its back end, and its spec in each release."""

import dataclasses
import functools
import importlib
from types import SimpleNamespace

import torch
from caches.models import KDA_MIXERS, MAX_TOKENS
from vllm.model_executor.layers.attention.chunked_local_attention import create_chunked_local_attention_backend
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator as Shapes
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers

HAS_LAYER_CONFIGS = hasattr(specs, "KVCacheLayerConfig")  # from 0.35 on, a spec does not say which rows are kept

_V1, _V4, _M3 = "vllm.v1.attention.backends", "vllm.models.deepseek_v4", "vllm.models.minimax_m3"
_BACK_ENDS = {
    "CPU_ATTN": f"{_V1}.cpu_attn.CPUAttentionBackend",
    "FLASH_ATTN": f"{_V1}.flash_attn.FlashAttentionBackend",
    "FLASH_ATTN_DIFFKV": f"{_V1}.flash_attn_diffkv.FlashAttentionDiffKVBackend",
    "FLASHINFER": f"{_V1}.flashinfer.FlashInferBackend",
    "TRITON_ATTN": f"{_V1}.triton_attn.TritonAttentionBackend",
    "TRITON_ATTN_DIFFKV": f"{_V1}.triton_attn_diffkv.TritonAttentionDiffKVBackend",
    "TRITON_FLASH_ATTN": f"{_V1}.triton_flash_attn.TritonFlashAttentionBackend",
    "TRITON_FLASHINFER": f"{_V1}.triton_flashinfer.TritonFlashInferBackend",
    "TRITON_MLA": f"{_V1}.mla.triton_mla.TritonMLABackend",
    "TOKENSPEED_MLA": f"{_V1}.mla.tokenspeed_mla.TokenspeedMLABackend",
    "FLASH_ATTN_MLA_SPARSE": f"{_V1}.mla.flashattn_mla_sparse.FlashAttnMLASparseBackend",
    "FLASHMLA_SPARSE": f"{_V1}.mla.flashmla_sparse.FlashMLASparseBackend",
    "FLASHINFER_MLA_SPARSE": f"{_V1}.mla.flashinfer_mla_sparse.FlashInferMLASparseTRTLLMBackend",
    "DEEPSEEK_V32_INDEXER": f"{_V1}.mla.indexer.DeepseekV32IndexerBackend",
    "DEEPSEEK_V4_INDEXER": f"{_V1}.mla.indexer.DeepseekV4IndexerBackend",
    "FLASHMLA_SPARSE_DSV4": f"{_V4}.sparse_mla.DeepseekV4FlashMLABackend",
    "DEEPSEEK_SPARSE_SWA": f"{_V4}.nvidia.flashmla.DeepseekSparseSWAFlashMLABackend",
    "CompressorBackend": f"{_V4}.compressor.CompressorBackend",
    "MINIMAX_M3_SPARSE": f"{_M3}.common.sparse_attention.MiniMaxM3SparseBackend",
    "MINIMAX_M3_SPARSE/nvfp4": f"{_M3}.nvidia.sparse_attention_msa.MiniMaxM3SparseMSANvfp4Backend",
    "MINIMAX_M3_SPARSE_INDEXER": f"{_M3}.common.indexer.MiniMaxM3IndexerBackend",
    "MINIMAX_M3_SPARSE_INDEXER/nvfp4": f"{_M3}.nvidia.indexer_nvfp4.MiniMaxM3IndexerNvfp4Backend",
    "MAMBA2_ATTN": f"{_V1}.mamba2_attn.Mamba2AttentionBackend",
    "GDN_ATTN": f"{_V1}.gdn_attn.GDNAttentionBackend",
    "KIMI_K3_KDA": "vllm.models.kimi_k3.nvidia.kda_metadata.KimiK3KDAAttentionBackend",
}


@functools.cache
def back_end(key):
    """vLLM's own class, or one with its names if that needs a GPU's libraries."""
    module, _, name = _BACK_ENDS[key].rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except Exception:  # each library fails in its own way
        return type(name, (), {"__module__": module, "get_name": staticmethod(lambda: key.partition("/")[0])})


def module_of(name, cache, model):
    """With what a connector may read of the real one, but for `kv_cache`."""
    if cache.kind == "state":
        module = type(cache.mixer, (torch.nn.Module,), {})()
        keys = {"MambaMixer2": "MAMBA2_ATTN", "KimiK3DeltaAttention": "KIMI_K3_KDA"}
        backend = back_end(keys.get(cache.mixer, "GDN_ATTN"))
        setattr(module, "conv_size" if cache.mixer in KDA_MIXERS else "conv_kernel_size", cache.kernel)
        if cache.mixer == "MambaMixer2":
            module.norm = SimpleNamespace(n_groups=cache.groups)
    else:
        module, backend = torch.nn.Module(), back_end(cache.backend)
        module.layer_name = name
        if cache.kind == "chunk":
            backend = create_chunked_local_attention_backend(backend, cache.tokens)
        if cache.backend == "CPU_ATTN":
            module.isa = "vec"
        if cache.backend == "FLASHINFER":
            module.impl = SimpleNamespace(nvfp4_fa2=False)
        if cache.backend.partition("/")[0] == "MINIMAX_M3_SPARSE":
            module.total_num_kv_heads = model.heads
    module.get_attn_backend = lambda: backend
    return module


def describe(cache, model, setup, *, draft):
    """A layer config from 0.35 on, and a spec before."""
    if cache.kind == "state":
        return _describe_state(cache, model, setup)
    fields = _attention_fields(cache, model, setup)
    rule = {"window": {"sliding_window": cache.tokens}, "chunk": {"attention_chunk_size": cache.tokens}}
    rule = rule.get(cache.kind, {})
    if HAS_LAYER_CONFIGS:
        spec = _spec(specs.MLAAttentionSpec if cache.latent else specs.AttentionSpec, fields)
        manager = {"window": managers.SlidingWindowManager, "chunk": managers.ChunkedLocalAttentionManager}
        config = manager.get(cache.kind, managers.FullAttentionManager).layer_config(spec, **rule)
        return dataclasses.replace(config, is_draft=draft)
    if cache.latent:
        return _spec(specs.SlidingWindowMLASpec if rule else specs.MLAAttentionSpec, fields | rule)
    kinds = {"window": specs.SlidingWindowSpec, "chunk": specs.ChunkedLocalAttentionSpec}
    return _spec(kinds.get(cache.kind, specs.FullAttentionSpec), fields | rule)


def spec_of(description):
    return description.spec if HAS_LAYER_CONFIGS else description


def specs_of_group(group):
    if HAS_LAYER_CONFIGS:
        return group.kv_cache_specs
    return {
        it: getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(it, group.kv_cache_spec) for it in group.layer_names
    }


def block_tokens_of(group):
    return group.block_size if HAS_LAYER_CONFIGS else group.kv_cache_spec.block_size


def state_block_tokens(setup):
    return setup.block_tokens if setup.prefix_caching else MAX_TOKENS


def _spec(kind, fields):
    """Leaves out the fields that only later releases have."""
    known = {field.name for field in dataclasses.fields(kind)}
    newer = {"topk_buffer_width", "kv_head_major_slots"} - known
    spec = kind(**{name: value for name, value in fields.items() if name not in newer})
    return back_end("TRITON_ATTN").customize_spec(spec) if spec.kv_quant_mode.is_per_token_head else spec


def _attention_fields(cache, model, setup):
    heads = 1 if cache.latent else max(1, model.heads // setup.tp)
    fields = {"block_size": cache.block_tokens or setup.block_tokens, "num_kv_heads": heads}
    fields |= {"head_size": cache.size, "dtype": cache.dtype}
    fields |= {"max_tp_shards": 1} if cache.latent else {"head_size_v": cache.size_v or cache.size}
    fields |= dict(cache.fields)
    if not cache.latent or "cache_dtype_str" in fields:
        fields["kv_quant_mode"] = specs.get_kv_quant_mode(model.cache_dtype)
    if "cache_role" in fields:
        fields["cache_role"] = specs.SparseCacheRole(fields["cache_role"])
    if cache.kind == "compressed":
        fields["tokens_per_state"] = cache.tokens
    if cache.packing.startswith("nvfp4"):  # as the back ends' `customize_spec`
        fields |= {"num_head_slots": 2 * heads, "state_content_bytes": sum(cache.planes)}
        fields["kv_head_major_slots"] = cache.packing == "nvfp4_m3"
    return fields


def _describe_state(state, model, setup):
    """vLLM pads the state's page to that of the attention layers."""
    sizes = state.kernel, setup.draft_tokens
    if state.mixer == "MambaMixer2":
        inner = state.heads * state.head_size
        shapes = Shapes.mamba2_state_shape(
            setup.tp, inner, state.groups, state.heads, state.head_size, state.state_size, *sizes
        )
    elif state.mixer in KDA_MIXERS:
        shapes = Shapes.kda_state_shape(setup.tp, state.heads, state.head_size, None, None, *sizes)
    else:
        shapes = Shapes.gated_delta_net_state_shape(
            setup.tp, state.groups, state.heads, state.state_size, state.head_size, *sizes
        )
    attention = next(cache for cache in model.caches if cache.kind != "state")
    fields = {
        "shapes": shapes,
        "dtypes": state.dtypes,
        "block_size": state_block_tokens(setup),
        "page_size_padded": spec_of(describe(attention, model, setup, draft=False)).page_size_bytes,
        "mamba_type": MambaAttentionBackendEnum["MAMBA2" if state.mixer == "MambaMixer2" else "GDN_ATTN"],
    }
    rule = {"num_speculative_blocks": setup.draft_tokens}
    if HAS_LAYER_CONFIGS:
        spec = specs.MambaSpec(**fields, block_stride_alignment=1)
        return managers.MambaManager.layer_config(spec, enable_prefix_caching=setup.prefix_caching, **rule)
    return specs.MambaSpec(**fields, **rule, mamba_cache_mode="align" if setup.prefix_caching else "none")
