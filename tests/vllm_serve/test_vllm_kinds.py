"""Each kind of cache, and both of vLLM's model runners, in real servers beside a plain instance."""

from contextlib import ExitStack
from typing import NamedTuple

import pytest
from vllm_serve.vllm_models import random_model
from vllm_serve.vllm_servers import START_S, Server, prompt

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3 * START_S)]

FAULTS = {"chances": dict.fromkeys(["flip_bit", "misroute", "skip", "stale"], 0.25), "seed": 1, "limit": 20}
GPU_RUNNER = {"TRITON_INTERPRET": "1"}


class Case(NamedTuple):
    kind: str
    flags: tuple = ()
    decode_flags: tuple = ()
    environment: dict | tuple = ()
    within: float = 2e-3


CASES = {
    "full on the GPU's runner": Case("full", environment=GPU_RUNNER),
    "window": Case("window"),
    "mla": Case("mla", ("--block-size", 16)),
    "mamba to TP 2": Case("mamba", ("--no-enable-prefix-caching",), ("--tensor-parallel-size", 2)),
    "gdn": Case("gdn", ("--dtype", "bfloat16"), within=0.1),
}


class Trio(NamedTuple):
    plain: Server
    prefill: Server
    decode: Server
    within: float
    ties: list

    def agrees(self, tokens, *, transfer=True):
        ticket = self.prefill.prefill(tokens) if transfer else {}
        answer = self.decode.answer(tokens, max_tokens=6, **ticket)
        expected = self.plain.answer(tokens, max_tokens=6, logprobs=4)
        for token, logprob, right, best in zip(
            answer.tokens, answer.logprobs, expected.tokens, expected.best, strict=True
        ):
            assert logprob == pytest.approx(best.get(f"token_id:{token}"), abs=self.within)
            if token != right:  # bfloat16 can break a tie either way
                assert logprob == pytest.approx(max(best.values()), abs=self.within)
                self.ties.append(len(tokens))
                break
        self.prefill.drain()
        self.decode.drain()


@pytest.fixture(scope="module", params=CASES)
def trio(request, rig, tmp_path_factory):
    if rig.release < (0, 35):
        pytest.skip("these models and the GPU's runner have run on a CPU only in vLLM 0.35")
    kind, flags, decode_flags, environment, within = CASES[request.param]
    options = {"model": random_model(tmp_path_factory.mktemp(kind), kind), "environment": environment}
    with ExitStack() as stack:
        servers = (
            rig.serve(stack, f"{kind}-plain", None, *flags, **options),
            rig.serve(stack, f"{kind}-prefill", "kv_producer", *flags, **options),
            rig.serve(stack, f"{kind}-decode", "kv_consumer", *flags, *decode_flags, faults=FAULTS, **options),
        )
        yield Trio(*(server.ready() for server in servers), within, [])


def test_tokens_equal_a_plain_instances_with_faults_and_without(trio):
    decode, faults = trio.decode, []
    while len(faults) < 2 or faults[-1] != faults[-2] or faults[-1] < FAULTS["limit"]:  # until the plan is used up
        assert len(faults) < 30
        trio.agrees(prompt(200, seed=len(faults)))
        trio.agrees(prompt(230, seed=len(faults)), transfer=False)  # it may hit what the first one left
        faults.append(decode.metric("kvferry_faults_injected_total"))
    assert decode.metric("kvferry_repairs_total") > 0
    assert decode.metric("kvferry_tokens_refused_total") > 0

    for length in 2, 64, 79, 80, 97, 300:  # beside the ends of blocks, windows and prefill's chunks
        verified, admitted = decode.ended("receive"), decode.metric("kvferry_tokens_admitted_total")
        trio.agrees(prompt(length, seed=1000 + length))
        assert decode.ended("receive") == verified + 1
        assert decode.metric("kvferry_tokens_admitted_total") - admitted >= length - 1
    assert decode.metric("kvferry_faults_injected_total") == faults[-1]
    assert len(trio.ties) <= (4 if trio.within > 0.01 else 0)
