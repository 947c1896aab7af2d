"""Whole transfers with `kernels="triton"` under the interpreter, against the CPU kernels on the other side."""

import pytest
from support import BLOCK_BYTES, ferry, open_side

from kvferry.transport.faults import FaultPlan

pytestmark = pytest.mark.interpreter


@pytest.mark.parametrize(("sender", "receiver"), [("triton", "cpu"), ("cpu", "triton")])
async def test_a_flipped_bit_is_found_and_repaired(sender, receiver):
    options, plan = {"chunk_bytes": BLOCK_BYTES, "timeout_s": 120}, FaultPlan({"flip_bit": 1.0}, limit=1)
    async with (
        open_side(kernels=sender, pool={"wrapped": True}, **options) as prefill,
        open_side(kernels=receiver, pool={"layout": "HND"}, faults=plan, **options) as decode,
    ):
        verdict = await ferry(prefill, decode, length=20)
        assert (verdict.verified, verdict.verified_tokens, verdict.repairs) == (True, 20, 1)
        assert [side.engines[0].stats()["kernels"] for side in (prefill, decode)] == [sender, receiver]
