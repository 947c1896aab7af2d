"""Describes SGLang's device pools. Classes are matched exactly, since a subclass may store its rows in another way."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from kvferry.engine.layout.buffers import Buffer, Group
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import CacheSpec

FULL, WINDOW, STATE = "full", "window", "state"

_PLAIN_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2


class Layout:
    """One rank's part of a pool. Raises ValueError for a pool that it does not recognise.

    `window_tokens` is how many tokens SGLang keeps of a window layer.
    """

    def __init__(self, pool: Any, model_config: Any, shard: Shard, window_tokens: int | None = None) -> None:
        self.shard = shard
        self.page_tokens: int = pool.page_size
        self.buffers: list[Buffer] = []
        self.groups: dict[str, Group] = {}
        self.regions: dict[str, list[int]] = {}
        """For each group, the addresses that SGLang's own back ends would send from."""
        self._pointers: dict[str, int] = {}
        self._strides: dict[str, tuple[int, int, int]] = {}
        self._blocks: dict[str, int] = {}
        self._encoding: dict[str, object] = {}
        heads = model_config.get_total_num_kv_heads()
        match type(pool).__name__:
            case "SWAKVPool" if window_tokens:
                layers = sorted(pool.layers_mapping.items(), key=lambda item: item[1])
                self._add_attention(Group(FULL), pool.full_kv_pool, [n for n, (_, swa) in layers if not swa], heads)
                window, heads = Group(WINDOW, "window", window_tokens), model_config.get_swa_num_kv_heads(1)
                self._add_attention(window, pool.swa_kv_pool, [n for n, (_, swa) in layers if swa], heads)
                self._encoding["page_size"] = self.page_tokens  # a window begins with a whole page
            case "HybridLinearKVPool":
                indices = pool.full_attention_layer_id_mapping
                self._add_attention(Group(FULL), pool.full_kv_pool, sorted(indices, key=indices.get), heads)
                self._add_state(pool.mamba_pool)
            case _:
                self._add_attention(Group(FULL), pool, None, heads)

    def spec(self, weights: str, numerics: Mapping[str, object]) -> CacheSpec:
        """`numerics` has the flags that make the same weights give other KV."""
        encoding = json.dumps({"host": "sglang", **self._encoding, **numerics}, sort_keys=True, default=str)
        return CacheSpec(weights, self.buffers, self.groups.values(), encoding)

    def pool(self, spec: CacheSpec, device: torch.device) -> KVPool:
        return KVPool.from_pointers(
            spec, self._pointers, self._blocks, self.page_tokens, shard=self.shard, strides=self._strides, device=device
        )

    def require_all(self, regions: Iterable[tuple[str, Sequence[int]]]) -> None:
        """Raises ValueError unless these groups and addresses, which SGLang says a request needs, are all described."""
        described = dict(self.regions)
        for name, addresses in regions:
            if sorted(addresses) != sorted(described.pop(name, ())):
                raise ValueError(f"kvferry does not support this model's cache: it has unknown {name!r} buffers")
        if described:
            raise ValueError(f"kvferry does not support this model's cache: SGLang would not send {list(described)}")

    def _add_attention(self, group: Group, pool: Any, layers: Sequence[int] | None, heads: int) -> None:
        match type(pool).__name__:
            case "MHATokenToKVPool" if pool.kv_cache_layout == "nhd":
                widths, replicated = {"k": pool.head_dim, "v": pool.v_head_dim}, False
            case "MHATokenToKVPool":
                raise ValueError(f"kvferry does not support SGLang's KV layout {pool.kv_cache_layout!r}")
            case "MLATokenToKVPool":
                widths, heads, replicated = {"latent": pool.kv_cache_dim}, 1, True
            case other:
                raise ValueError(f"kvferry does not support SGLang's {other}")
        if pool.dtype not in _PLAIN_DTYPES:
            raise ValueError(f"kvferry does not support a cache of {pool.dtype} (--kv-cache-dtype)")
        buffers = [
            Buffer(f"{layer}.{role}", layer, group.name, heads, width, pool.dtype, replicated)
            for role, width in widths.items()
            for layer in (range(pool.layer_num) if layers is None else layers)
        ]
        addresses, sizes, page_sizes = pool.get_contiguous_buf_infos()
        expected = [self.page_tokens * len(self.shard.heads(buffer)) * buffer.head_bytes for buffer in buffers]
        if list(page_sizes) != expected or not all(sizes):
            raise ValueError(
                f"kvferry does not support this {type(pool).__name__}: it expects {len(expected)} buffers with pages "
                f"of {sorted(set(expected))} bytes, and finds {sum(map(bool, sizes))} with {sorted(set(page_sizes))}"
            )
        for buffer, address, size, page_bytes in zip(buffers, addresses, sizes, page_sizes, strict=True):
            self._add(group, buffer, address, size // page_bytes)
            self.regions.setdefault(group.name, []).append(address)

    def _add_state(self, pool: Any) -> None:
        if (kind := type(pool).__name__) != "MambaPool":
            raise ValueError(f"kvferry does not support SGLang's {kind}")
        state, ranks = pool.mamba_cache, self.shard.tp_size
        heads = state.temporal.shape[2] * ranks if state.temporal.numel() else 0
        for role, tensor in {f"conv{n}": each for n, each in enumerate(state.conv)}.items():
            # Ranks split each part of the channels by itself. Unless SGLang lists the parts, only equal TP will do.
            channels = pool.conv_shard_groups or ()
            if heads and pool.conv_slice_axis == 0 and sum(channels) == tensor.shape[2] * ranks:
                parts = [(math.gcd(count, heads), count * math.prod(tensor.shape[3:])) for count in channels]
            else:
                parts = [(ranks, math.prod(tensor.shape[2:]) * ranks)]
            self._add_slots(role, tensor, pool.mamba_layer_ids, parts)
        if heads:
            parts = [(heads, math.prod(state.temporal.shape[2:]) * ranks)]
            self._add_slots("temporal", state.temporal, pool.mamba_layer_ids, parts)

    def _add_slots(self, role: str, tensor: torch.Tensor, layers: Sequence[int], parts: list[tuple[int, int]]) -> None:
        """`tensor` is [layer, slot, ...]. A slot is a run of parts, each given by its heads and items on all ranks."""
        ranks = self.shard.tp_size
        if not tensor.is_contiguous() or any(heads % ranks for heads, _ in parts):
            raise ValueError(f"kvferry does not support this layout of the {role} state: {tuple(tensor.shape)}")
        for layer, slots in zip(layers, tensor, strict=True):
            self.regions.setdefault(STATE, []).append(address := slots.data_ptr())
            for number, (heads, items) in enumerate(parts):
                buffer = Buffer(f"{layer}.{role}.{number}", layer, STATE, heads, items // heads, tensor.dtype)
                self._add(Group(STATE, "state"), buffer, address, len(slots))
                self._strides[buffer.name] = slots[0].nbytes, slots[0].nbytes, buffer.head_bytes
                address += buffer.row_bytes // ranks

    def _add(self, group: Group, buffer: Buffer, address: int, blocks: int) -> None:
        self.groups[group.name] = group
        self.buffers.append(buffer)
        self._pointers[buffer.name] = address
        self._blocks[group.name] = min(blocks, self._blocks.get(group.name, blocks))
