"""Copies between a pool's pages and the layers of a transformers cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig

from kvferry.engine.extent import HOLE, Extent
from kvferry.engine.layout.buffers import Buffer
from kvferry.engine.layout.hf.fields import Fields
from kvferry.engine.layout.pool import KVPool

_CONV_SECTIONS = ("conv_q", "conv_k", "conv_v", "conv_x", "conv_b", "conv_c")  # in the order of their channels
_ROLES = {"k", "v", "latent", "state", *_CONV_SECTIONS}

Roles = dict[str, Buffer]
Index = tuple[torch.Tensor, torch.Tensor]


class CacheBridge:
    """For a pool whose spec came from `config`. transformers keeps rows as [batch, head, token, width]."""

    def __init__(self, config: PreTrainedConfig, pool: KVPool) -> None:
        self._config = config
        self._fields = Fields.load(config.get_text_config(decoder=True))
        self._pool = pool
        self._layers: defaultdict[int, Roles] = defaultdict(dict)
        for buffer in pool.spec.buffers:
            role = buffer.name.partition(".")[2]
            if role not in _ROLES:
                raise ValueError(f"the transformers adapter can't run a model with {role!r} buffers ({buffer.name})")
            if len(pool.shard.heads(buffer)) != buffer.heads:
                raise ValueError(f"the transformers adapter needs the whole cache in one pool, not {pool.shard}")
            self._layers[buffer.layer][role] = buffer
        if any(roles.keys() >= {"conv_x", "state"} and "conv_b" not in roles for roles in self._layers.values()):
            raise ValueError(
                "the transformers adapter can't run a model with Mamba-1 layers: "
                "given several tokens, transformers ignores their cached state"
            )

    def read(self, extent: Extent, tokens: int, *, keep_new_rows: bool = False) -> DynamicCache:
        """The cache as it is after the first `tokens` tokens. With `keep_new_rows`, its windows drop nothing."""
        past = DynamicCache(config=self._config)

        @cache
        def index(name: str) -> Index:
            group = self._pool.spec.group(name)
            first = max(0, tokens + 1 - group.tokens) if group.rules.slides else 0  # the next token is in it too
            return self._index(extent, name, range(first, tokens))

        for n, roles in self._layers.items():
            layer: Any = past.layers[n]
            if tokens and roles.keys() & _CONV_SECTIONS:
                self._read_state(past, n, roles, self._slot(extent, roles))
                layer.cumulative_length_linear.fill_(tokens)
            if tokens and roles.keys() & {"k", "latent"}:
                layer.update(*self._read_rows(roles, index))
            if getattr(layer, "is_sliding", False):
                layer.cumulative_length, layer.record_past = tokens, keep_new_rows
        return past

    def write(self, past: DynamicCache, extent: Extent, start: int, end: int) -> None:
        """Store the rows of tokens `start` to `end`, which are the cache's last, and its recurrent state."""
        index = cache(lambda group: self._index(extent, group, range(start, end)))
        for n, roles in self._layers.items():
            layer: Any = past.layers[n]
            if roles.keys() & _CONV_SECTIONS:
                self._write_state(layer, roles, self._slot(extent, roles))
            if roles.keys() & {"k", "latent"}:
                keys, values = (rows[0, :, start - end :].transpose(0, 1) for rows in (layer.keys, layer.values))
                new = {"latent": torch.cat([keys, values], -1)} if "latent" in roles else {"k": keys, "v": values}
                for role, rows in new.items():
                    self._view(roles[role])[index(roles[role].group)] = rows

    def _read_rows(self, roles: Roles, index: Callable[[str], Index]) -> tuple[torch.Tensor, ...]:
        def rows(role: str) -> torch.Tensor:
            return self._view(roles[role])[index(roles[role].group)].transpose(0, 1)[None]

        if "latent" in roles:  # transformers keeps the latent as the key, and the rotary key as the value
            return rows("latent").tensor_split([self._fields.number("kv_lora_rank")], -1)
        return rows("k"), rows("v")

    def _read_state(self, past: DynamicCache, n: int, roles: Roles, slot: int) -> None:
        kernel = self._fields.number("linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv", "conv_L_cache")
        inputs = torch.cat([self._view(roles[s])[slot].reshape(-1, kernel - 1) for s in _CONV_SECTIONS if s in roles])
        # transformers keeps one more input than the next step reads, and fills it with zeros here.
        past.update_conv_state(inputs[None], n, conv_kernel_size=kernel)
        if "state" not in roles:
            return
        # A head's state is [key, value] in a delta net, and [channel, state] in Mamba2.
        first = roles["conv_x" if "conv_x" in roles else "conv_k"].width // (kernel - 1)
        state = roles["state"]
        past.update_recurrent_state(self._view(state)[slot].reshape(1, state.heads, first, -1), n)

    def _write_state(self, layer: Any, roles: Roles, slot: int) -> None:
        sections = [self._view(roles[section])[slot] for section in _CONV_SECTIONS if section in roles]
        inputs = layer.conv_states[0][0, :, 1:].flatten().split([section.numel() for section in sections])
        for section, values in zip(sections, inputs, strict=True):
            section.copy_(values.view_as(section))
        if "state" in roles:
            self._view(roles["state"])[slot].copy_(layer.recurrent_states[0].flatten(-2))

    def _view(self, buffer: Buffer) -> torch.Tensor:
        return self._pool.views[buffer.name]

    def _slot(self, extent: Extent, roles: Roles) -> int:
        section = roles["conv_x" if "conv_x" in roles else "conv_k"]
        return int(self._index(extent, section.group, range(1))[0])

    def _index(self, extent: Extent, group: str, rows: range) -> Index:
        """The block of each row, and its place there."""
        size, table = self._pool.block_rows[group], extent.table(group)
        blocks = -(-rows.stop // size)
        if len(table) < blocks or HOLE in table[rows.start // size : blocks]:
            raise ValueError(f"the extent lacks a block of group {group!r} for rows {rows.start} to {rows.stop}")
        positions = torch.arange(rows.start, rows.stop, device=self._pool.device)
        return torch.tensor(table, device=self._pool.device)[positions // size], positions % size
