"""Decoding from a transferred cache gives the logits of decoding in place."""

import pytest
from tiny_models import assert_same_logits, logits_in_place, prompt, tiny_model

from kvferry.engine import Engine
from kvferry.engine.hosts.transformers import PagedModel
from kvferry.transport.faults import FaultPlan

pytestmark = pytest.mark.parametrize(
    "model_type", ["llama", "deepseek_v3", "gemma2", "mistral", "qwen3_5_text", "kimi_linear", "nemotron_h"]
)

ANSWER = prompt(6, seed=9)


@pytest.fixture
def sides(model_type):
    model = tiny_model(model_type)
    prefill = PagedModel.allocate(model, name="tiny", num_blocks=40, block_tokens=4)
    decode = PagedModel.allocate(model, name="tiny", num_blocks=24, block_tokens=8, layout="HND")
    for view in [*prefill.pool.views.values(), *decode.pool.views.values()]:
        view.normal_()
    return prefill, decode


async def serve(sides, tokens, fault=None):
    """One request, with its logits checked. Returns the verdict, and the tokens that decode had cached."""
    prefill, decode = sides
    expected = logits_in_place(decode.model, tokens + ANSWER)[len(tokens) - 1 :]
    options = {"faults": FaultPlan({fault: 1.0}, seed=1), "max_repairs": 0} if fault else {}
    async with Engine(prefill.pool, **options) as sender, Engine(decode.pool, **options) as receiver:
        with prefill.cache.reserve(tokens, salt=b"") as source, decode.cache.reserve(tokens, salt=b"") as target:
            cached = target.valid_tokens
            prefill.prefill(source)
            sending = sender.send("request", source)
            verdict = await receiver.receive("request", target, source=sender.address)
            await sending
            decode.cache.commit(target, verdict)
            assert target.valid_tokens == verdict.verified_tokens
            if not verdict.verified:
                assert_same_logits(decode.prefill(target), expected[0])
            for token, logits in zip(ANSWER, expected[1:], strict=True):
                assert_same_logits(decode.decode(target, token), logits)
    return verdict, cached


async def test_decoding_from_a_transferred_cache(sides):
    verdict, cached = await serve(sides, prompt(26))
    assert (verdict.verified, verdict.verified_tokens, cached) == (True, 26, 0)
    # The next turn builds on what was received and on what was decoded.
    verdict, cached = await serve(sides, prompt(26) + ANSWER + prompt(19, seed=1))
    assert (verdict.verified, verdict.verified_tokens, cached) == (True, 51, 32)


@pytest.mark.parametrize("fault", ["flip_bit", "skip"])
async def test_recomputing_after_a_fault(sides, fault):
    assert (await serve(sides, prompt(26)))[0].verified
    second = prompt(26) + ANSWER + prompt(13, seed=1)
    verdict, cached = await serve(sides, second, fault)
    assert not verdict.verified
    assert 32 == cached <= verdict.verified_tokens < 45
    verdict, cached = await serve(sides, second + prompt(5, seed=2))
    assert verdict.verified
    assert cached == 40
