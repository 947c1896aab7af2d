"""Every kind of fault is caught, and would have done harm if it were not."""

import pytest
import seam.bugs
import seam.copies
from oracle import Truth
from support import BLOCK_BYTES, SPEC, agreed, ferry, open_side, prompt

from kvferry.transport.faults import KINDS, FaultPlan

CORRUPTING = ["skip", "truncate", "skip_and_duplicate", "misroute", "flip_bit", "stale"]


@pytest.mark.parametrize(("wrapped", "readback"), [(False, True), (True, False)])
@pytest.mark.parametrize("max_repairs", [0, 8])
@pytest.mark.parametrize("kind", KINDS)
async def test_every_admitted_token_equals_the_source(kind, max_repairs, wrapped, readback):
    faults = FaultPlan({kind: 0.15}, seed=3, delay_s=0.005)
    options = {"faults": faults, "max_repairs": max_repairs, "readback": readback, "chunk_bytes": BLOCK_BYTES // 2}
    async with open_side(pool={"wrapped": wrapped}, timeout_s=2) as prefill, open_side(tp=2, **options) as decode:
        verdicts = [await ferry(prefill, decode, f"r{seed}", seed=seed) for seed in range(4)]  # it checks the bytes
    assert faults.injected[kind]
    if kind == "disconnect":
        assert "peer_lost" in [verdict.reason for verdict in verdicts]
    elif kind == "delay" or max_repairs:
        assert all(verdicts)
        assert any(verdict.repairs for verdict in verdicts) == (kind != "delay")
    else:
        failed = [verdict for verdict in verdicts if not verdict]
        assert {verdict.reason for verdict in failed} == {"coverage" if "skip" in kind or "dup" in kind else "content"}
        assert all(verdict.verified_tokens == min(e.tokens[0] for e in verdict.evidence) for verdict in failed)


@pytest.mark.parametrize("kind", CORRUPTING)
async def test_without_the_checks_the_same_faults_are_admitted(kind, monkeypatch):
    seam.bugs.check_nothing(monkeypatch)
    tokens, truth = prompt(100), Truth(SPEC, 100)
    async with open_side() as prefill, open_side(faults=FaultPlan({kind: 0.5}, 3), chunk_bytes=BLOCK_BYTES) as decode:
        extents = decode.extents(tokens)
        prefill.send("a", prefill.extents(tokens, truth))
        assert (await agreed(decode.receive("a", extents, prefill.address))).verified
        assert not decode.holds(truth, extents)


@pytest.mark.parametrize("kind", [*CORRUPTING, "duplicate"])
async def test_a_fault_that_never_lets_up_ends_after_max_repairs(kind):
    async with open_side() as prefill, open_side(faults=FaultPlan({kind: 1.0}), chunk_bytes=BLOCK_BYTES) as decode:
        verdict = await ferry(prefill, decode)
    assert (verdict.verified, verdict.verified_tokens, verdict.repairs) == (False, 0, 2)


async def test_only_the_failed_range_is_fetched_again_and_the_evidence_names_it():
    async with open_side() as prefill, open_side(faults=FaultPlan({"flip_bit": 1.0}, limit=1)) as decode:
        verdict = await ferry(prefill, decode, length=96)
        assert prefill.engines[0].stats()["bytes_sent"] == 96 * SPEC.bytes_per_token + BLOCK_BYTES
    [evidence] = verdict.evidence
    assert (verdict.verified, verdict.repairs, evidence.rank, evidence.what) == (True, 1, 0, "content")
    assert evidence.buffer in {"0.k", "0.v", "1.k", "1.v"}
    assert evidence.tokens[1] - evidence.tokens[0] == 16
    assert evidence.expected != evidence.seen


async def test_a_write_that_strays_onto_a_verified_block_is_found_by_the_second_reading(monkeypatch):
    tokens, truth = prompt(100), Truth(SPEC, 100)
    async with open_side() as prefill, open_side(chunk_bytes=BLOCK_BYTES, max_repairs=0) as decode:
        extents = decode.extents(tokens)
        seam.copies.misdirect_one_write(monkeypatch, first_row=48, block=extents[0].blocks[1])
        prefill.send("a", prefill.extents(tokens, truth))
        verdict = await agreed(decode.receive("a", extents, prefill.address))
    assert (verdict.reason, verdict.verified_tokens) == ("content", 16)
    assert sorted(item.tokens for item in verdict.evidence) == [(16, 32), (48, 64)]


@pytest.mark.parametrize(("chances", "cause"), [({"flip": 0.1}, "unknown fault 'flip'"), ({"skip": 2}, "from 0 to 1")])
def test_a_bad_fault_plan_names_its_mistake(chances, cause):
    with pytest.raises(ValueError, match=cause):
        FaultPlan(chances)
