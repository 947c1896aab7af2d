"""One rank's model runner: it follows the scheduler's output, and runs the toy model on vLLM's own tensors."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from caches.layers import block_tokens_of
from caches.models import MAX_TOKENS
from caches.packings import attention_parts, local_heads, state_parts
from host_simulation.toy_model import LayerRows, ToyRequest, WrongRow, foreign_rows
from vllm.lora.request import LoRARequest
from vllm.v1.worker.utils import allocate_kv_cache, copy_kv_cache_blocks_inplace

ADAPTER_FILE = "adapter_model.safetensors"
GUESS = 2  # what a prefill instance samples after a prompt that was cut short


class Script(NamedTuple):
    """All that decides a request's KV. `tokens` goes on past the prompt, with those that the model will sample."""

    tokens: list[int]
    prompt_tokens: int
    salt: str | None = None
    adapter: bool = False
    media: tuple[tuple[int, int, str], ...] = ()  # the offset, length and content of each


class Held(NamedTuple):
    """A request in a worker, with a table of blocks for each cache group."""

    script: Script
    prompt_tokens: int  # as the scheduler has it
    adapter: LoRARequest | None
    toy: ToyRequest
    tables: list[list[int]]


class ToyRunner:
    """`caches` has this rank's, by name, each with its number in the model and whether it is the draft model's."""

    def __init__(self, config, cache_config, caches, tp):
        self.model, self.setup = config.additional_config["model"], config.additional_config["setup"]
        self.resumed_at, self.step_ends = {}, {}
        self.rows_checked = self.block_copies = 0
        self.preempted = []
        self.expects_zeros = False  # the scheduler decides, and a worker's own configuration may disagree
        self.admitted = {}  # by request: how many tokens it held, before its next step, when the weights changed
        self._requests, self._adapters = {}, {}
        self._cache_config, groups = cache_config, cache_config.kv_cache_groups
        self._block_tokens = [block_tokens_of(group) for group in groups]
        # Unless a block's hash covers the lookahead, vLLM's own cache may give the block of another continuation.
        blind = self.setup.prefix_caching and not getattr(config, "num_hash_lookahead_tokens", 0)
        unit = self.setup.match_unit or math.gcd(*self._block_tokens)
        self._cuts = range(unit, MAX_TOKENS + 1, unit) if self.model.lookahead and blind else ()
        self._parts = [
            self.setup.block_parts if any(caches[name][0].kind != "state" for name in group.layer_names) else 1
            for group in groups
        ]
        kernel_tokens = [tokens // parts for tokens, parts in zip(self._block_tokens, self._parts, strict=True)]
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self.tensors = allocate_kv_cache(cache_config, torch.device("cpu"), layout, kernel_tokens)
        self._attention = [tensor for name, tensor in self.tensors.items() if caches[name][0].kind != "state"]
        self._layers = [
            (index, rows)
            for index, group in enumerate(groups)
            for name in group.layer_names
            for rows in self._layers_of(self.tensors[name], tp, *caches[name])
        ]

    def _layers_of(self, tensor, tp, cache, number, draft):
        if cache.kind == "state":
            parts = state_parts(cache, tensor, tp, self.model.conv_layout, self.setup.draft_tokens)
        else:
            parts = attention_parts(cache, tensor, local_heads(1 if cache.latent else self.model.heads, tp))
        for part, (heads, view) in enumerate(parts):
            yield LayerRows(4 * number + part, cache.kind, cache.tokens, heads, view, (), draft * self.model.lookahead)

    def add_lora(self, adapter):
        self._adapters[adapter.lora_int_id] = Path(adapter.lora_path, ADAPTER_FILE).read_text()

    def prepare_blocks(self, step):
        count = self._cache_config.num_blocks
        for tensor in self._attention if step.new_block_ids_to_zero else ():
            tensor.unflatten(0, (count, -1))[step.new_block_ids_to_zero] = 0
        if step.kv_cache_block_copies:
            copy_kv_cache_blocks_inplace(self.tensors.values(), count, step.kv_cache_block_copies)
            self.block_copies += len(step.kv_cache_block_copies)

    def forward(self, step, weights):
        """A request may hit blocks that another fills in the same step, so rows are written before any is read.

        State is read first, from the block of the last step's last token. vLLM's runner copies it from there to the
        block of this step's last token, where the kernels update it.
        """
        batch, sampled = [], {}
        for name, start, output_tokens in self._update_requests(step):
            held, end = self._requests[name], start + step.num_scheduled_tokens[name]
            known = held.prompt_tokens + output_tokens
            sampled[name] = [held.toy.tokens[end]] if end >= known else []
            held.toy.known_tokens = max(known, end) + len(sampled[name])
            self.step_ends.setdefault(name, []).append(end)
            self._check(held.toy, self._states(held.tables, start) if start else [], start, weights)
            batch.append((held, self._rows(held.tables), start, end))
        for held, rows, start, end in batch:
            held.toy.write(rows + self._states(held.tables, end), start, end, weights=weights)
            if self.expects_zeros:
                self._check_rest_of_block(held.toy.name, rows, end)
        for held, rows, start, _ in batch:
            self._check(held.toy, rows, start, weights)
        return sampled

    def holds_first_row(self, script, tables, weights):
        """Whether a layer whose rows are all kept has the script's first row in these blocks."""
        toy = self._toy("a reader", script, script.prompt_tokens, None)
        growing = [layer for layer in self._rows(tables) if layer.kind in ("full", "compressed")]
        return any(not toy.check([layer], layer.tokens, weights=weights) for layer in growing)

    def _check(self, toy, layers, start, weights):
        toy.rows_checked = 0
        if wrong := toy.check(layers, start, weights=weights):
            raise WrongRow("\n".join(wrong))
        self.rows_checked += toy.rows_checked

    def _check_rest_of_block(self, name, layers, end):
        """Attention reads a block's empty rows too. Bytes of another dtype could be NaN, so vLLM zeroes new blocks.

        A page that is moved or copied whole brings along later rows of the same layer, which are numbers.
        """
        for layer in layers:
            index, row = divmod(end // layer.tokens if layer.kind == "compressed" else end, layer.view.shape[1])
            if not row:
                continue
            block, rest = layer.table[index], np.arange(row, layer.view.shape[1])
            if self.model.moves_whole_pages or self.setup.match_unit:
                dirty = foreign_rows(layer, block, rest).size
            else:
                dirty = layer.view[np.full(len(rest), block), rest].any()
            if dirty:
                raise WrongRow(f"{name} has bytes after its {end} tokens in layer {layer.layer}")

    def _update_requests(self, step):
        """Returns the name, the first token to compute and the count of output tokens of each request of the batch."""
        for name in step.finished_req_ids:
            self._requests.pop(name, None)
        self.preempted += step.preempted_req_ids or ()
        batch = []
        for new in step.scheduled_new_reqs:  # the newer runner gets a preempted request as a new one
            script, prompt_tokens = new.sampling_params.extra_args["script"], len(new.prompt_token_ids)
            self.resumed_at.setdefault(new.req_id, new.num_computed_tokens)
            self._begin(new.req_id, script, prompt_tokens, new.lora_request, new.block_ids)
            known = prompt_tokens if new.prefill_token_ids is None else len(new.prefill_token_ids)
            batch.append((new.req_id, new.num_computed_tokens, known - prompt_tokens))
        old = step.scheduled_cached_reqs
        for name, blocks in zip(old.req_ids, old.new_block_ids, strict=True):
            held = self._requests[name]
            if name in getattr(old, "resumed_req_ids", ()):
                self._begin(name, held.script, held.prompt_tokens, held.adapter, blocks)
            elif blocks is not None:
                for table, more in zip(held.tables, blocks, strict=True):
                    table += more
        return [*batch, *zip(old.req_ids, old.num_computed_tokens, old.num_output_tokens, strict=True)]

    def _begin(self, name, script, prompt_tokens, adapter, blocks):
        toy = self._toy(name, script, prompt_tokens, adapter)
        for tokens, weights in self.admitted.pop(name, ()):
            toy.admit(tokens, weights)
        self._requests[name] = Held(script, prompt_tokens, adapter, toy, [*map(list, blocks)])

    def _toy(self, name, script, prompt_tokens, adapter):
        if adapter is not None and adapter.lora_int_id not in self._adapters:
            self.add_lora(adapter)
        salt = repr((script.salt, adapter and self._adapters[adapter.lora_int_id])).encode()
        media = {at: content for at, _, content in script.media}
        if prompt_tokens == script.prompt_tokens:
            return ToyRequest(name, script.tokens, salt=salt, media=media, cuts=self._cuts)
        assert self.model.has_state, f"{name} has {prompt_tokens} of its {script.prompt_tokens} tokens"
        tokens = [*script.tokens[:prompt_tokens], *[GUESS] * 4]
        return ToyRequest(name, tokens, salt=salt, media=media, cuts=[prompt_tokens, *self._cuts])

    def _rows(self, tables):
        tables = [
            [block * parts + part if block else -1 for block in table for part in range(parts)]
            for table, parts in zip(tables, self._parts, strict=True)
        ]
        return [layer._replace(table=tables[group]) for group, layer in self._layers if layer.kind != "state"]

    def _states(self, tables, tokens):
        """The state layers, at the block that holds the state after this many tokens."""
        return [
            layer._replace(table=[tables[group][(tokens - 1) // self._block_tokens[group]] or -1])
            for group, layer in self._layers
            if layer.kind == "state"
        ]
