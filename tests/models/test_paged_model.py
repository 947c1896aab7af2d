"""The specs and the adapter, against what transformers' own classes cache and compute."""

import pytest
import torch
from tiny_models import (
    OPTIONS,
    SPARSE_OPTIONS,
    assert_same_logits,
    build,
    logits_in_place,
    prompt,
    saved_config,
    tiny_model,
)

from kvferry.engine import CacheSpec, Extent, KVPool, PrefixCache, Shard
from kvferry.engine.hosts.transformers import PagedModel

ONE_OF_EACH = ["llama", "deepseek_v3", "gemma2", "qwen3_5_text"]
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}


def paged_model(model, **options):
    paged = PagedModel.allocate(model, name="tiny", num_blocks=32, block_tokens=4, **options)
    for view in paged.pool.views.values():
        view.normal_()  # nothing may rely on fresh pages being zero
    return paged


@pytest.mark.parametrize("model_type", OPTIONS)
def test_each_family_computes_the_same_logits_from_pages(model_type):
    model, tokens = tiny_model(model_type), prompt(27)
    expected = logits_in_place(model, tokens)
    paged = paged_model(model)
    assert paged.pool.spec == CacheSpec.from_hf_config(saved_config(model_type), model="tiny", dtype="float32")
    with paged.cache.reserve(tokens[:25], salt=b"") as extent:
        for end in 2, 16, 25:  # the first chunk is shorter than a conv kernel, and the second longer than a window
            assert_same_logits(paged.prefill(extent, end), expected[end - 1])
        for position in 25, 26:
            assert_same_logits(paged.decode(extent, tokens[position]), expected[position])
        sliding = paged.to_transformers(extent).is_sliding
    windows = {buffer.layer for buffer in paged.pool.spec.buffers if buffer.group == "window"}
    assert windows == {n for n, slides in enumerate(sliding) if slides}


@pytest.mark.parametrize("model_type", SPARSE_OPTIONS)
def test_sparse_families_declare_the_rows_that_transformers_keeps(model_type):
    model = tiny_model(model_type)
    spec = CacheSpec.from_hf_config(saved_config(model_type), model="tiny")
    with torch.no_grad():
        past = model(torch.tensor([prompt(256)]), use_cache=True).cache
    kept = {
        f"{n}.{'index' if name == 'indexer' else 'compressed'}": tuple(rows.shape[1:])
        for n, layer in enumerate(past.layers)
        for name, rows in getattr(layer, "compressed_states", {}).items()
    }
    declared = [buffer for buffer in spec.buffers if buffer.name.endswith((".index", ".compressed"))]
    assert kept
    assert kept == {buffer.name: (len(spec.group(buffer.group).rows(256)), buffer.width) for buffer in declared}
    with pytest.raises(ValueError, match="adapter can't run a model with"):
        paged_model(model)


@pytest.mark.parametrize("model_type", [*ONE_OF_EACH, "nemotron_h"])
def test_the_logits_depend_on_every_kind_of_buffer(model_type):
    """The control for the comparisons of logits."""
    model, tokens = tiny_model(model_type), prompt(14)
    expected = logits_in_place(model, tokens)[-1]
    paged = paged_model(model)
    for name in {
        (buffer.group, buffer.name.partition(".")[2]): buffer.name for buffer in paged.pool.spec.buffers
    }.values():
        with paged.cache.reserve(tokens[:-1], salt=name.encode()) as extent:
            paged.prefill(extent)
            paged.pool.views[name].normal_()
            with pytest.raises(AssertionError):
                assert_same_logits(paged.decode(extent, tokens[-1]), expected)


@pytest.mark.parametrize("model_type", ONE_OF_EACH)
def test_requests_take_turns_and_reuse_a_prefix(model_type):
    model, first = tiny_model(model_type), prompt(22)
    second = first + prompt(9, seed=1)
    paged = paged_model(model, layout="HND")
    with paged.cache.reserve(first, salt=b"") as one:
        paged.prefill(one)
        with paged.cache.reserve(second, salt=b"") as two:
            assert two.valid_tokens == 20
            paged.prefill(two, 26)
            assert_same_logits(paged.decode(one, 5), logits_in_place(model, [*first, 5])[-1])
            assert_same_logits(paged.prefill(two), logits_in_place(model, second)[-1])


@pytest.mark.parametrize("model_type", ONE_OF_EACH)
def test_generate_goes_on_from_the_pages(model_type):
    model, tokens = tiny_model(model_type), prompt(19)
    paged = paged_model(model)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with paged.cache.reserve(tokens, salt=b"") as extent:
        paged.prefill(extent, 18)
        seen = model.generate(torch.tensor([tokens]), cache=paged.to_transformers(extent), **options)
    assert_same_logits(seen.logits, model.generate(torch.tensor([tokens]), **options).logits)


def test_a_valid_extent_gives_its_logits_without_a_write():
    model, tokens = tiny_model("gemma2"), prompt(16)
    paged = paged_model(model)
    with paged.cache.reserve(tokens, salt=b"") as extent:
        expected = paged.prefill(extent)
        before = {name: view.clone() for name, view in paged.pool.views.items()}
        assert_same_logits(paged.prefill(extent), expected)
    assert all(torch.equal(view, before[name]) for name, view in paged.pool.views.items())


def test_a_window_too_long_to_slide_is_full_attention():
    model, tokens = build("phi3", sliding_window=512), prompt(9)
    paged = paged_model(model)
    assert paged.pool.spec.kinds == {"full"}
    with paged.cache.reserve(tokens[:-1], salt=b"") as extent:
        paged.prefill(extent)
        assert_same_logits(paged.decode(extent, tokens[-1]), logits_in_place(model, tokens)[-1])


@pytest.mark.parametrize("model_type", [*ONE_OF_EACH, "nemotron_h"])
def test_bfloat16_models_run(model_type):
    model, tokens = build(model_type, initializer_range=0.02).to(torch.bfloat16), prompt(14)
    paged = paged_model(model)
    with paged.cache.reserve(tokens[:-1], salt=b"") as extent:
        paged.prefill(extent)
        seen = paged.decode(extent, tokens[-1])
    torch.testing.assert_close(seen, logits_in_place(model, tokens)[-1], atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("phi3", {"original_max_position_embeddings": 16, "rope_parameters": LONGROPE}),
        ("llama", {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    ],
)
def test_a_rope_that_changes_with_the_length_runs_only_up_to_that_change(model_type, changes):
    model, tokens = build(model_type, **changes), prompt(17)
    expected = logits_in_place(model, tokens[:16])
    with pytest.raises(AssertionError):  # so the blocks of the shorter prompt would be wrong for the longer
        assert_same_logits(logits_in_place(model, tokens)[:16], expected)
    paged = paged_model(model)
    with paged.cache.reserve(tokens[:15], salt=b"") as extent:
        paged.prefill(extent)
        assert_same_logits(paged.decode(extent, tokens[15]), expected[15])
    with paged.cache.reserve(tokens, salt=b"") as extent, pytest.raises(ValueError, match="beyond 16 tokens"):
        paged.prefill(extent)


def test_mistakes_are_named():
    model = tiny_model("llama")
    half = CacheSpec.from_hf_config(model.config, model="tiny", dtype="float16")
    with pytest.raises(ValueError, match=r"dtype of 0\.k is 'float32' in the model, and 'float16' in the pool"):
        PagedModel(model, PrefixCache(KVPool.allocate(half, 4)))
    with pytest.raises(ValueError, match="whole cache in one pool"):
        paged_model(model, shard=Shard(0, 2))
    paged = paged_model(model)
    with pytest.raises(ValueError, match="lacks a block of group 'full' for rows 0 to 4"):
        paged.forward(Extent(prompt(8), [-1, 3], salt=b""), 4, 8)
    with paged.cache.reserve(prompt(8), salt=b"") as extent, pytest.raises(ValueError, match="8 tokens, not 9"):
        paged.prefill(extent, 9)
    paged = paged_model(tiny_model("mamba2"))
    with paged.cache.reserve(prompt(8), salt=b"") as extent:
        paged.prefill(extent)
        with pytest.raises(ValueError, match="first token in `meta`"):
            paged.prefill(extent)
