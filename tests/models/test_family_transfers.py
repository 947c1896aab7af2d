"""A scaled-down form of each family moves bit for bit between unlike set-ups."""

import pytest
from small_configs import SMALL
from support import ferry, open_side

from kvferry.engine import CacheSpec

TOKENS = 301  # past two of DeepSeek-V4's longest rows, and in the middle of a block of every size


def stages(spec, first_layers):
    return [range(first_layers), range(first_layers, spec.layers)]


async def assert_moves(spec, prefill_setup, decode_setup):
    async with open_side(spec, **prefill_setup) as prefill, open_side(spec, **decode_setup) as decode:
        verdict = await ferry(prefill, decode, length=TOKENS)  # which compares every admitted byte with the source
    assert (verdict.verified, verdict.verified_tokens, verdict.repairs) == (True, TOKENS, 0)


@pytest.mark.parametrize("name", SMALL)
async def test_from_four_ranks_to_two_stages_of_three(name):
    spec = CacheSpec.from_hf_config(SMALL[name].config, model=name)
    decode = {"tp": 3, "stages": stages(spec, 1), "pool": {"block_tokens": 24, "layout": "HND"}}
    await assert_moves(spec, {"tp": 4}, decode)


@pytest.mark.parametrize(("name", "kv_dtype"), [(name, kv) for name in SMALL for kv in ("fp8", "nvfp4")])
async def test_quantised_from_two_stages_to_two_ranks(name, kv_dtype):
    spec = CacheSpec.from_hf_config(SMALL[name].config, model=name, kv_dtype=kv_dtype)
    prefill = {"stages": stages(spec, 2), "pool": {"block_tokens": 32, "layout": "HND", "wrapped": True}}
    await assert_moves(spec, prefill, {"tp": 2, "pool": {"block_tokens": 8}})
