"""Specs against the tensors that transformers' own models leave in their caches."""

from collections import Counter

import pytest
import torch
import transformers
from tiny_models import DECODER_OPTIONS, build, prompt, saved_config, tiny_model
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from kvferry.engine import CacheSpec, KVPool
from kvferry.engine.hosts.transformers_cache import CacheBridge

TOKENS = 24  # longer than every window, and a whole number of pooled rows
UNEVEN = ["gemma3n_text", "gemma4_text", "gemma4_unified_text", "mimo_v2_flash", "lfm2", "longcat_flash"]


def kept(cache, first_layer=0):
    """By layer and part: (rows, heads, width) for what has a row per token, and the number of values for state."""
    found = {}
    for n, layer in enumerate(cache.layers, first_layer):
        if getattr(layer, "keys", None) is not None and layer.keys.numel():
            rows = layer.sliding_window if layer.is_sliding else layer.keys.shape[2]
            found[n, "k"], found[n, "v"] = ((rows, each.shape[1], each.shape[3]) for each in (layer.keys, layer.values))
        for part, streams in ("index", "compressed_states"), ("index_compressor", "compression_tails"):
            for rows in getattr(layer, streams, {}).values():
                found[n, part] = (rows.shape[1], 1, rows.shape[2])
        convs = [conv for conv in getattr(layer, "conv_states", {}).values() if conv is not None]
        if len(convs) == 3:  # Qwen4's n-gram embedding keeps just what its next step reads
            found[n, "ple_tokens"], found[n, "ple_conv"] = convs.pop().numel(), convs.pop().numel()
        if convs:  # the oldest input is never read again
            found[n, "conv"] = sum(conv[..., 1:].numel() for conv in convs)
        if (state := getattr(layer, "recurrent_states", {}).get(0)) is not None:
            found[n, "state"] = state.numel()
    return found


def declared(spec, config, first_layer=0):
    found, state = {}, Counter()
    for buffer in spec.buffers:
        n, role, group = buffer.layer, buffer.name.partition(".")[2], spec.group(buffer.group)
        rows = len(group.rows(TOKENS))
        if n < first_layer or role == "index_scale":  # transformers does not quantise an index
            continue
        if group.kind == "state":
            state[n, "conv" if role.startswith(("conv", "sconv")) else role] += buffer.heads * buffer.width
        elif role == "latent":
            found[n, "k"] = rows, buffer.heads, config.kv_lora_rank
            found[n, "v"] = rows, buffer.heads, buffer.width - config.kv_lora_rank
        else:
            found[n, role] = rows, buffer.heads, buffer.width
    return found | state


def spec_of(config, **options):
    return CacheSpec.from_hf_config(config, model="tiny", dtype="float32", **options)


@pytest.mark.parametrize("model_type", [*UNEVEN, *DECODER_OPTIONS])
def test_the_spec_declares_what_the_model_keeps(model_type, tmp_path):
    model, spec = tiny_model(model_type), spec_of(saved_config(model_type))
    with torch.no_grad():
        cache = model(torch.tensor([prompt(TOKENS)]), use_cache=True).cache
    assert declared(spec, model.config) == kept(cache)
    model.config.save_pretrained(tmp_path)
    assert spec == spec_of(model.config) == spec_of(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("deepseek_v3", {"num_nextn_predict_layers": 2}),
        ("glm4_moe", {"num_nextn_predict_layers": 1}),
        ("ernie4_5_moe", {"num_nextn_predict_layers": 1}),
        ("mellum", {"num_nextn_predict_layers": 1}),
        ("qwen4_moe_text", {"mtp_num_hidden_layers": 1}),
        ("step3p5", {}),
    ],
)
def test_draft_layers_declare_what_the_draft_model_keeps(model_type, fields):
    model, config = build(model_type, **fields), saved_config(model_type) | fields
    own, spec = spec_of(config), spec_of(config, draft_layers=True)
    assert spec == spec_of(model.config, draft_layers=True)
    assert spec.buffers[: len(own.buffers)] == own.buffers

    if not hasattr(model, "lm_head"):
        model.lm_head = torch.nn.Linear(model.config.hidden_size, model.config.vocab_size)
    drafts = MtpModel(model, model.config.num_mtp_layers).eval()
    cache = MtpCache(config=drafts.config)
    width = model.config.hidden_size * getattr(model.config, "hc_count", 1)
    with torch.no_grad():
        drafts(
            input_ids=torch.tensor([prompt(TOKENS)]),
            last_hidden_states=torch.randn(1, TOKENS, width),
            attention_mask=torch.ones(1, TOKENS, dtype=torch.long),
            position_ids=torch.arange(TOKENS)[None],
            mtp_cache=cache,
        )
    assert declared(spec, model.config, own.layers) == kept(cache, own.layers) != {}


@pytest.mark.parametrize("model_type", ["axk2", "jamba", "mamba", "glm5_next_text", "inkling_text", "qwen4_moe_text"])
def test_the_adapter_refuses_buffers_that_it_would_not_fill(model_type):
    config = transformers.AutoConfig.for_model(**saved_config(model_type))
    with pytest.raises(ValueError, match="adapter can't run a model with"):
        CacheBridge(config, KVPool.allocate(spec_of(config), num_blocks=2, block_tokens=4))
