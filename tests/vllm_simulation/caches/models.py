"""Describes a toy model's caches and an instance's settings, and draws a model of each family."""

from typing import NamedTuple

import torch

MAX_TOKENS = 128
DENSE = (
    *("FLASH_ATTN", "TRITON_ATTN", "TRITON_FLASH_ATTN", "TRITON_FLASHINFER"),
    *("FLASH_ATTN_DIFFKV", "TRITON_ATTN_DIFFKV", "CPU_ATTN"),
)
LATENT = "TRITON_MLA", "TOKENSPEED_MLA"
SPARSE = "FLASH_ATTN_MLA_SPARSE", "FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE"
KDA_MIXERS = "KimiGatedDeltaNetAttention", "KimiK3DeltaAttention", "Glm5NextLinearAttention"


class Attention(NamedTuple):
    """One cache of an attention layer. `packing` names its function in `packings`."""

    backend: str
    size: int  # of a head's K, in elements
    dtype: torch.dtype
    size_v: int | None = None  # 0 for a latent cache, which has one head that all ranks hold
    kind: str = "full"  # as the toy model names it
    tokens: int = 1
    packing: str = "by_token"
    planes: tuple[int, int] | None = None  # a row's bytes of data and of scales
    suffix: str = "attn"
    block_tokens: int | None = None  # if the layer chooses its own
    fields: tuple[tuple[str, object], ...] = ()  # more of vLLM's spec

    @property
    def latent(self):
        return self.size_v == 0


class State(NamedTuple):
    """A recurrent layer. `groups` are Mamba2's groups of B and C, or the others' heads of Q and K."""

    mixer: str
    heads: int
    groups: int
    head_size: int
    state_size: int
    kernel: int
    dtypes: tuple[torch.dtype, torch.dtype]
    kind: str = "state"
    tokens: int = 1
    suffix: str = "mixer"


class Model(NamedTuple):
    """What the instances of one deployment share. With a `lookahead`, the last layer is the draft model's."""

    family: str
    layers: tuple[tuple[Attention | State, ...], ...]
    heads: int = 1
    hybrid: bool = True  # whether windows and chunks get cache groups of their own
    cache_dtype: str = "auto"
    lookahead: int = 0
    conv_layout: str = "SD"

    @property
    def caches(self):
        return [cache for layer in self.layers for cache in layer]

    @property
    def has_state(self):
        return any(cache.kind == "state" for cache in self.caches)

    @property
    def has_local_group(self):
        """Whether vLLM frees a running request's old rows."""
        local = [cache for cache in self.caches if cache.kind in ("window", "chunk")]
        return (self.hybrid or len(local) == len(self.caches)) and any(cache.tokens < MAX_TOKENS for cache in local)

    @property
    def moves_whole_pages(self):
        return any(cache.packing in ("cpu_vec", "nvfp4", "nvfp4_m3") for cache in self.caches if cache.kind != "state")

    @property
    def held_back(self):
        """How many of a prompt's last tokens an instance may compute again after a load."""
        return max(1, self.lookahead)


class Setup(NamedTuple):
    """What each instance chooses for itself."""

    role: str
    policy: str
    options: dict
    tp: int
    pp: int
    block_tokens: int
    block_parts: int  # how many blocks of the back end make one of the scheduler
    layout: str
    pool_requests: int
    batch_tokens: int
    batch_requests: int
    asynchronous: bool
    prefix_caching: bool
    retention: int | None
    match_unit: int | None  # hits on state may end inside a block, which vLLM then copies
    draft_tokens: int
    polls: bool  # whether the runner asks for results between steps, if the connector allows it
    media_cache: str | None  # with "shm", the scheduler does not see a medium's content

    @property
    def hashes_media(self):
        """With both of its caches off, vLLM's front end names media by a counter that starts again with it."""
        return bool(self.prefix_caching or self.media_cache)


def draw_model(rng):
    families = {_dense: 8, _latent: 1, _chunked: 2, _recurrent: 7, _v32: 2, _v4: 2, _m3: 2, _scaled: 1, _nvfp4: 1}
    model = rng.choices(list(families), families.values())[0](rng)
    if model.family == "chunked attention" or rng.random() < 0.75:  # vLLM refuses to draft for chunks
        return model
    layers = [layer for layer in model.layers if all(cache.kind not in ("state", "compressed") for cache in layer)]
    return model._replace(layers=(*model.layers, rng.choice(layers)), lookahead=rng.choice([1, 1, 2, 3]))


def _plain(backend, words, dtype=torch.float32):
    size = words * 4 // dtype.itemsize
    if backend in LATENT:
        return Attention(backend, 2 * size, dtype, 0)
    if backend.endswith("DIFFKV"):
        return Attention(backend, size * 3 // 2, dtype, size // 2)
    return Attention(backend, size, dtype, packing="cpu_vec" if backend == "CPU_ATTN" else "by_token")


def _with_windows(rng, family, full, window, **more):
    windows, hybrid = [None, None], rng.random() < 0.85
    if rng.random() < 0.7:
        one, other = (rng.choice([rng.randint(2, 70), 16 * rng.randint(1, 3) + rng.randint(-1, 1)]) for _ in range(2))
        shapes = [one, one], [one, None], [None, one, one], [one, other, None], [one, None] * 2, [MAX_TOKENS, None]
        windows = rng.choice(shapes)
    if not hybrid:  # one group has one window and one page
        windows, window = [it and max(filter(None, windows)) for it in windows], full
    layers = tuple((window._replace(kind="window", tokens=it) if it else full,) for it in windows)
    return Model(family, layers, rng.choice([1, 2, 2, 4]), hybrid, **more)


def _dense(rng):
    """With unequal pages, vLLM gives its groups unequal block sizes."""
    backend = rng.choice([*DENSE, "FLASH_ATTN", "CPU_ATTN"])
    window = _plain(backend, rng.choice([4, 4, 4, 8]), rng.choice([torch.float32, torch.float32, torch.float16]))
    return _with_windows(rng, "dense attention", _plain(backend, 4), window)


def _latent(rng):
    return Model("MLA", ((_plain(rng.choice(LATENT), 4),),) * 2)


def _chunked(rng):
    full = _plain(rng.choice(["FLASH_ATTN", "TRITON_ATTN"]), 4)
    chunk = full._replace(kind="chunk", tokens=rng.choice([16, 32, 32, 48]))
    layers = rng.choice([(chunk, full), (chunk, chunk, chunk, full)])
    return Model("chunked attention", tuple((it,) for it in layers), rng.choice([1, 2, 4]), rng.random() < 0.85)


def _recurrent(rng):
    """The attention layers are wide enough that 8 tokens fill a page that holds the state."""
    dtypes = rng.choice([(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)])
    kernel = rng.choice([3, 4, 4])
    family, state = rng.choice(
        [
            ("Mamba2 of one group", State("MambaMixer2", 4, 1, 6, 4, kernel, dtypes)),
            ("Mamba2 of several groups", State("MambaMixer2", 4, 2, 4, 6, kernel, dtypes)),
            ("gated delta nets", State("QwenGatedDeltaNetAttention", 4, rng.choice([2, 4]), 6, 4, kernel, dtypes)),
            ("KDA", State(rng.choice(KDA_MIXERS), 4, 4, 4, 4, kernel, dtypes)),
        ]
    )
    full = _plain(rng.choice(LATENT if family == "KDA" else ["FLASH_ATTN", "TRITON_ATTN", "CPU_ATTN"]), 32)
    layers = rng.choice([(state, full), (state, state, full), (state, full, state, full)])
    heads = 1 if full.latent else rng.choice([1, 2, 4])
    return Model(family, tuple((it,) for it in layers), heads, conv_layout=rng.choice(["SD", "DS"]))


def _planar(backend, suffix, data, scales, **fields):
    cache = Attention(backend, data + scales, torch.uint8, 0, packing="planar", planes=(data, scales), suffix=suffix)
    return cache._replace(fields=tuple(fields.items()))


def _v32(rng):
    """Only some layers have an indexer."""
    main, cache_dtype = Attention(backend := rng.choice(SPARSE), 16, torch.bfloat16, 0), "auto"
    if backend == "FLASHMLA_SPARSE" and rng.random() < 0.7:
        main = Attention(backend, 576, torch.uint8, 0, fields=(("state_content_bytes", 656),))
        cache_dtype = "fp8_ds_mla"
    fields = *main.fields, ("cache_dtype_str", cache_dtype), ("cache_role", "sparse"), ("topk_buffer_width", 2048)
    leader, follower = (main._replace(fields=(*fields, ("is_index_group_leader", it))) for it in (True, False))
    indexed = _planar("DEEPSEEK_V32_INDEXER", "indexer.k_cache", 128, 4, cache_role="indexer"), leader
    return Model("DeepSeek V3.2", (indexed, rng.choice([indexed, (follower,)])), cache_dtype=cache_dtype)


def _v4(rng):
    """Blocks are an eighth of their real size, and so are the greater ratio and the compressor's rows."""
    marks = {"alignment": 576, "model_version": "deepseek_v4", "cache_dtype_str": "fp8_ds_mla"}
    rows = _planar("FLASHMLA_SPARSE_DSV4", "attn", 576, 8, state_content_bytes=584, **marks)._replace(size=512)
    window = rows._replace(backend="DEEPSEEK_SPARSE_SWA", suffix="attn.swa_cache", kind="window", block_tokens=8)
    window = window._replace(tokens=rng.choice([16, 16, 23]))
    planes = rng.choice([(128, 4), (64, 4)])
    indexer = _planar("DEEPSEEK_V4_INDEXER", "attn.indexer.k_cache", *planes, alignment=576)

    def compressed(cache, ratio, size):
        name = f"{cache.suffix.removesuffix('.k_cache')}.compressor.state_cache"
        window, block = (8, 4) if ratio == 4 else (ratio, 8)
        state = Attention("CompressorBackend", size, torch.float32, 0, "window", window, suffix=name)
        state = state._replace(block_tokens=block, fields=(("alignment", 576),))
        return cache._replace(kind="compressed", tokens=ratio), state

    sparse = window, *compressed(rows, 4, 256), *compressed(indexer, 4, 64)
    return Model("DeepSeek V4", ((window,), sparse, (window, *compressed(rows, 16, 128))), cache_dtype="fp8_ds_mla")


def _m3(rng):
    main, cache_dtype = Attention("MINIMAX_M3_SPARSE", 8, torch.bfloat16), "auto"
    index = Attention("MINIMAX_M3_SPARSE_INDEXER", 16, torch.bfloat16, 0, suffix="attn.index_cache")
    if rng.random() < 0.5:
        main = Attention("MINIMAX_M3_SPARSE/nvfp4", 128, torch.uint8, packing="nvfp4_m3", planes=(64, 8))
        cache_dtype = "nvfp4"
    if rng.random() < 0.3:
        index = _planar("MINIMAX_M3_SPARSE_INDEXER/nvfp4", index.suffix, 64, 8)
    index = index._replace(fields=(("cache_role", "indexer"), ("max_tp_shards", None)))
    family = "MiniMax-M3 in NVFP4" if cache_dtype == "nvfp4" else "MiniMax-M3"
    return Model(family, ((main, index),) * 2, rng.choice([1, 2, 4]), cache_dtype=cache_dtype)


def _scaled(rng):
    name, dtype = rng.choice([("int8", torch.int8), ("fp8", torch.uint8), ("int4", torch.uint8)])
    cache = Attention("TRITON_ATTN", 16, dtype)
    return _with_windows(rng, "per-token scales", cache, cache, cache_dtype=f"{name}_per_token_head")


def _nvfp4(rng):
    size = rng.choice([64, 128])
    cache = Attention("FLASHINFER", size, torch.uint8, packing="nvfp4", planes=(size // 2, size // 16))
    return Model("NVFP4 on FlashInfer", ((cache,),) * 2, rng.choice([1, 2, 4]), cache_dtype="nvfp4")
