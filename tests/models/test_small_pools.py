"""Window and hybrid models give `generate`'s tokens in a pool near their planned size, while they share a prefix."""

import pytest
import torch
from tiny_models import assert_same_logits, logits_in_place, prompt, tiny_model

from kvferry.engine import CacheSpec, Engine
from kvferry.engine.hosts.transformers import PagedModel

SHARED, OWN, ANSWER, BLOCK = 300, 30, 24, 4
LENGTH = SHARED + OWN + ANSWER


def small_pool(model):
    """One request's blocks, with room for the windows of a step and for copies of the state."""
    spec = CacheSpec.from_hf_config(model.config, model="tiny", dtype=model.dtype)
    sizes = {"full": -(-LENGTH // BLOCK), "window": 14, "state": 3}
    paged = PagedModel.allocate(
        model, name="tiny", num_blocks={g.name: sizes[g.name] for g in spec.groups}, block_tokens=BLOCK
    )
    assert paged.pool.nbytes <= 1.5 * (spec.bytes_per_token * LENGTH + spec.fixed_bytes)
    for view in paged.pool.views.values():
        view.normal_()
    return paged


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text", "gpt_oss", "qwen3_5_text", "nemotron_h"])
async def test_the_tokens_are_those_of_generate(model_type):
    model = tiny_model(model_type)
    prefill, decode = small_pool(model), small_pool(model)
    async with Engine(prefill.pool) as sender, Engine(decode.pool) as receiver:
        moved = []
        receiver.observe(lambda report: moved.append(report.size_bytes))
        for number in range(3):
            tokens = prompt(SHARED) + prompt(OWN, seed=1 + number)
            options = {"do_sample": False, "max_new_tokens": ANSWER, "eos_token_id": None}
            ids = torch.tensor([tokens])
            expected = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(tokens) :].tolist()
            with (
                prefill.cache.reserve(tokens, salt=b"", trim_windows=True) as source,
                decode.cache.reserve(tokens, salt=b"", trim_windows=True) as target,
            ):
                sending = sender.send(str(number), source, meta=int(prefill.prefill(source).argmax()))
                verdict = await receiver.receive(str(number), target, source=sender.address)
                decode.cache.commit(target, verdict)
                assert (await sending).verified
                answer = [verdict.meta]
                while len(answer) < ANSWER:
                    answer.append(int(decode.decode(target, answer[-1]).argmax()))
            assert answer == expected
    spec = decode.pool.spec
    assert moved == [spec.bytes_per_token * count + spec.fixed_bytes for count in (SHARED + OWN, OWN, OWN)]


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_rejected_drafts_leave_no_trace_in_the_logits(model_type):
    model, tokens = tiny_model(model_type), prompt(60)
    expected = logits_in_place(model, tokens)
    paged = PagedModel.allocate(model, name="tiny", num_blocks=32, block_tokens=BLOCK)
    with paged.cache.reserve(tokens[:20], salt=b"", trim_windows=True) as extent:
        paged.prefill(extent)
        while (start := extent.valid_tokens) < 60:
            paged.cache.extend(extent, [*tokens[start : start + 3], *prompt(6, seed=start)])
            paged.forward(extent, start, start + 9)
            paged.cache.truncate(extent, start + 3)
            paged.cache.commit_computed(extent, start=start, end=start + 3)
            assert_same_logits(paged.decode(extent, tokens[start + 3]), expected[start + 3])
