"""The row checker: a plugin that saves what each request's next token attends to, and the comparison of two saves.

A prefill rank saves a request when its prompt is computed. A decode rank saves it before its first pass, when the radix
cache has already put shared pages in the place of its own. Rows are read as attention reads them, with no kvferry code.
"""

import json
import os
from pathlib import Path

import torch

ROLES = "prefill", "decode"


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    prefill = "sglang.srt.disaggregation.prefill.SchedulerDisaggregationPrefillMixin"
    HookRegistry.register(f"{prefill}.checkpoint_disagg_prefill", computed, HookType.BEFORE)
    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.run_batch", about_to_run, HookType.BEFORE)


def computed(scheduler, request):
    if request.output_ids:
        save(scheduler, request, "prefill")


def about_to_run(scheduler, batch, *_, **__):
    for request in batch.reqs if batch.forward_mode.is_decode() else ():
        if len(request.output_ids) == 1:
            save(scheduler, request, "decode")


def save(scheduler, request, role):
    if not request.rid.startswith("rows"):
        return
    requests, pool = scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator.get_kvcache()
    config = json.loads(Path(scheduler.model_config.model_path, "config.json").read_text())
    slots, rows = requests.req_to_token[request.kv.req_pool_idx, : len(request.origin_input_ids)].long(), {}
    for layer, kind in enumerate(config.get("layer_types") or ["full"] * config["num_hidden_layers"]):
        if kind == "linear_attention":
            state, index = pool.mamba_pool.mamba_cache, config["layer_types"][:layer].count(kind)
            slot = requests.req_index_to_mamba_index_mapping[request.kv.req_pool_idx]
            rows[f"{layer}.conv"] = state.conv[0][index, slot][None]
            rows[f"{layer}.temporal"] = state.temporal[index, slot][None]
            continue
        read = slots
        if kind == "sliding_attention":
            read = pool.translate_loc_from_full_to_swa(slots[-(config["sliding_window"] - 1) :]).long()
        if "kv_lora_rank" in config:
            rows[f"{layer}.latent"] = pool.get_key_buffer(layer)[read]
        else:
            rows[f"{layer}.k"], rows[f"{layer}.v"] = (buffer[read] for buffer in pool.get_kv_buffer(layer))
    path = Path(os.environ["SGLANG_TEST_ROWS"], f"{request.rid}.{role}.{torch.distributed.get_rank()}")
    torch.save({name: tensor.clone() for name, tensor in rows.items()}, path)


def wrong_rows(folder, rid):
    """How many rows were compared, and the places of those that differ. Shared rows may come from another batch."""
    prefill, decode = ([torch.load(path) for path in sorted(folder.glob(f"{rid}.{role}.*"))] for role in ROLES)
    assert prefill and decode, f"{rid} was not saved"
    count, wrong = 0, []
    for name in prefill[0]:
        expected, seen = (whole(name, [rank[name] for rank in ranks]) for ranks in (prefill, decode))
        same = torch.isclose(seen, expected, atol=2e-3, rtol=2e-3).flatten(2).all(2).all(1)
        count += len(same)
        wrong += [(name, row) for row in (~same).nonzero().flatten().tolist()]
    return count, wrong


def whole(name, parts):
    """[row, head, ...]. Ranks interleave the channels of a convolution, so those are sorted."""
    if name.endswith("conv"):
        return torch.cat(parts, 1).sort(1).values
    if name.endswith("latent"):
        return torch.cat((parts * 2)[:2], 1)  # each of at most two ranks has a copy
    return torch.cat(parts, 1)
