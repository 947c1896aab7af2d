"""Nothing enters the prefix cache but what was computed here or verified by every rank."""

import copy
import dataclasses
import pickle

import pytest
import torch
from oracle import Truth, photograph, same
from support import BLOCK_BYTES, RECURRENT, SPEC, WINDOWED, Side, agreed, make_pool, open_side, prompt, spec_with

from kvferry.engine import Engine, Extent, Group, PrefixCache, Verdict
from kvferry.transport.faults import FaultPlan

pytestmark = pytest.mark.both_loops

TOKENS, TRUTH = prompt(70), Truth(SPEC, 70)


def corrupting(**options):
    return {"faults": FaultPlan({"flip_bit": 1.0}, **options), "max_repairs": 0}


def compute(cache, extent, truth, end=None):
    start, end = extent.valid_tokens, end or len(extent.tokens)
    truth.write(cache.pool, extent, start, end)
    cache.commit_computed(extent, start=start, end=end)


async def fetch(prefill, decode, id, extent, truth):
    sends = prefill.send(id, prefill.extents(extent.tokens, truth), meta="first token")
    verdict = await agreed(decode.receive(id, [extent], prefill.address))
    await agreed(sends)
    return verdict


async def test_a_verified_prompt_is_shared_and_only_the_rest_of_the_next_moves():
    async with open_side() as prefill, open_side() as decode:
        cache = PrefixCache(decode.pools[0])
        with cache.reserve(TOKENS[:50], salt=b"") as first:
            verdict = await fetch(prefill, decode, "a", first, Truth(SPEC, 50))
            assert cache.match(TOKENS, salt=b"") == 0, "not before the commit"
            cache.commit(first, verdict)
            assert (first.valid_tokens, cache.match(TOKENS, salt=b"")) == (50, 48)
        with cache.reserve(TOKENS, salt=b"") as second:
            assert (second.valid_tokens, second.blocks[:3]) == (48, first.blocks[:3])
            expected = TRUTH.received(photograph(cache.pool), cache.pool, second, valid=48)
            cache.commit(second, await fetch(prefill, decode, "b", second, TRUTH))
            assert same(photograph(cache.pool), expected)
            assert TRUTH.holds(cache.pool, second)
        assert decode.engines[0].stats()["bytes_received"] == (50 + 22) * SPEC.bytes_per_token
        assert (cache.match(TOKENS, salt=b"other"), cache.free_blocks) == (0, 64)


async def test_a_fully_cached_prompt_verifies_gets_the_meta_and_frees_the_sender():
    async with open_side(tp=2) as prefill, open_side(tp=2) as decode:
        sends = prefill.send("a", prefill.extents(TOKENS, TRUTH), meta=7)
        verdict = await agreed(decode.receive("a", decode.extents(TOKENS, valid_tokens=70), prefill.address))
        assert (verdict.verified, verdict.verified_tokens, verdict.meta) == (True, 70, 7)
        assert (await agreed(sends)).verified
        assert [engine.stats()["bytes_sent"] for engine in prefill.engines] == [0, 0]


async def test_a_missing_foreign_or_forged_verdict_commits_nothing():
    async with open_side() as prefill, open_side(**corrupting(limit=1)) as decode:
        cache = PrefixCache(decode.pools[0])
        with cache.reserve(TOKENS, salt=b"") as bad, cache.reserve(TOKENS, salt=b"") as good:
            refused = await fetch(prefill, decode, "bad", bad, TRUTH)
            verified = await fetch(prefill, decode, "good", good, TRUTH)
            assert (refused.verified, verified.verified) == (False, True)
            edited = dataclasses.replace(refused, verified=True, verified_tokens=70, reason=None)
            for verdict in None, verified, edited, Verdict(True, 70), pickle.loads(pickle.dumps(verified)):
                with pytest.raises(ValueError, match="not the verdict of this extent"):
                    cache.commit(bad, verdict)
            with pytest.raises(ValueError, match="not reserved from this cache"):
                PrefixCache(prefill.pools[0]).commit(good, verified)
            with pytest.raises(AttributeError, match="only commit"):
                bad.valid_tokens = 70
            assert (bad.valid_tokens, cache.match(TOKENS, salt=b"")) == (0, 0)


async def test_tokens_decoded_on_top_of_unverified_pages_stay_out():
    async with open_side() as prefill, open_side(**corrupting(), chunk_bytes=BLOCK_BYTES) as decode:
        cache = PrefixCache(decode.pools[0])
        with cache.reserve(TOKENS, salt=b"") as extent:
            cache.commit(extent, await fetch(prefill, decode, "a", extent, TRUTH))
            cache.extend(extent, range(10))
            with pytest.raises(ValueError, match="only 0 tokens are valid"):
                cache.commit_computed(extent, start=70, end=80)
            with pytest.raises(ValueError, match="only 0 tokens of this extent are valid"):
                decode.engines[0].send("onward", extent)
            assert cache.match(extent.tokens, salt=b"") == 0
            compute(cache, extent, Truth(SPEC, 80))
            assert cache.match(extent.tokens, salt=b"") == 80


@pytest.mark.parametrize("dissenter", [0, 2])
async def test_one_ranks_no_is_every_ranks_no(dissenter):
    async with open_side() as prefill, open_side(tp=3, by_rank={dissenter: corrupting()}, chunk_bytes=1) as decode:
        caches = [PrefixCache(pool) for pool in decode.pools]
        extents = [cache.reserve(TOKENS, salt=b"") for cache in caches]
        sends = prefill.send("a", prefill.extents(TOKENS, TRUTH))
        handles = decode.receive("a", extents, prefill.address)
        verdict = await agreed(handles)
        assert (verdict.verified, verdict.reason, verdict.verified_tokens) == (False, "content", 0)
        assert {item.rank for item in verdict.evidence} == {dissenter}
        assert (await agreed(sends)).reason == "content"
        assert TRUTH.holds(decode.pools[1], extents[1]), "its own bytes were right"
        for cache, extent, handle in zip(caches, extents, handles, strict=True):
            cache.commit(extent, handle.result())
            assert cache.match(TOKENS, salt=b"") == 0


async def test_a_transfer_pins_its_extent_past_the_with_block():
    async with open_side() as prefill, open_side() as decode:
        cache = PrefixCache(decode.pools[0])
        with cache.reserve(TOKENS, salt=b"") as extent:
            [handle] = decode.receive("a", [extent], prefill.address)
            with pytest.raises(ValueError, match="another receive is writing"):
                cache.commit_computed(extent, start=0, end=70)
        assert cache.free_blocks == 59
        handle.cancel()
        verdict = await handle
        assert cache.free_blocks == 64
        with pytest.raises(ValueError, match="was released"):
            cache.commit(extent, verdict)


@pytest.mark.parametrize("spec", [RECURRENT, WINDOWED, spec_with(Group("packed", "opaque", 16))])
async def test_after_a_failure_the_request_resumes_from_its_cached_prefix(spec):
    truth = Truth(spec, 100)
    async with open_side(spec) as prefill, open_side(spec, **corrupting(), chunk_bytes=1) as decode:
        cache = PrefixCache(decode.pools[0])
        with cache.reserve(prompt(32), salt=b"") as earlier:
            compute(cache, earlier, truth)
        with cache.reserve(prompt(100), salt=b"") as extent:
            verdict = await fetch(prefill, decode, "a", extent, truth)
            assert (verdict.verified, verdict.verified_tokens) == (False, 32)
            if spec is RECURRENT:
                assert not truth.holds(cache.pool, extent, 32), "the state was overwritten"
                with pytest.raises(ValueError, match="commit the last receive's verdict first"):
                    cache.commit_computed(extent, start=32, end=100)
            cache.commit(extent, verdict)
            assert extent.valid_tokens == 32
            assert truth.holds(cache.pool, extent, 32)


async def test_blocks_before_a_received_window_are_never_shared_or_offered():
    truth = Truth(WINDOWED, 104)
    async with open_side(WINDOWED) as prefill, open_side(WINDOWED) as decode:
        cache = PrefixCache(decode.pools[0])
        with cache.reserve(prompt(104), salt=b"") as extent:
            cache.commit(extent, await fetch(prefill, decode, "a", extent, truth))
            assert decode.engines[0].stats()["bytes_received"] == 104 * WINDOWED.bytes_per_token + WINDOWED.fixed_bytes
            assert cache.match(prompt(104), salt=b"") == 0, "a hit at 96 would need rows 64 to 72, which never came"
            decode.send("back", [extent])
            shorter = await agreed(prefill.receive("back", prefill.extents(prompt(96)), decode.address))
            assert shorter.reason == "prompt_mismatch"
            cache.extend(extent, prompt(112)[104:])
            compute(cache, extent, Truth(WINDOWED, 112))
        with cache.reserve(prompt(120), salt=b"") as later:
            assert later.valid_tokens == 112
            assert truth.holds(cache.pool, later, 112)


@pytest.mark.parametrize("spec", [SPEC, WINDOWED])
def test_a_reserved_extent_cannot_be_changed_but_its_copies_can(spec):
    extent = PrefixCache(make_pool(spec)).reserve(TOKENS, salt=b"")
    for name in "tokens", "blocks", "salt":
        with pytest.raises(AttributeError, match="read-only"):
            setattr(extent, name, getattr(extent, name))
    for field in extent.tokens, extent.blocks, extent.table("full"):
        with pytest.raises(TypeError, match="read-only"):
            field[0] = 1
        with pytest.raises(TypeError, match="read-only"):
            field.clear()
        for own in copy.deepcopy(field), pickle.loads(pickle.dumps(field)):
            assert own == field
            own.clear()
    assert Extent(extent.tokens, extent.blocks, salt=b"").tokens == TOKENS


async def test_decoding_waits_for_a_send_of_recurrent_state():
    async with open_side(RECURRENT) as prefill:
        cache = PrefixCache(prefill.pools[0])
        with cache.reserve(TOKENS, salt=b"") as extent:
            compute(cache, extent, Truth(RECURRENT, 70))
            [sent] = prefill.send("a", [extent])
            with pytest.raises(ValueError, match="a send is still reading state"):
                cache.extend(extent, [1])
            sent.cancel()
            await sent
            cache.extend(extent, [1])


async def test_tokens_computed_from_before_a_received_window_stay_out():
    async with open_side(WINDOWED) as prefill, open_side(WINDOWED) as decode:
        cache = PrefixCache(decode.pools[0])
        with cache.reserve(prompt(104), salt=b"") as extent:
            cache.commit(extent, await fetch(prefill, decode, "a", extent, Truth(WINDOWED, 104)))
            cache.extend(extent, range(8))
            with pytest.raises(ValueError, match="rows that never came"):
                cache.commit_computed(extent, start=102, end=112)
            cache.commit_computed(extent, start=103, end=112)
            assert cache.match(extent.tokens, salt=b"") == 112


async def test_a_spoilt_packed_block_never_sends_a_request_back_to_a_window_that_it_lacks():
    spec = spec_with(Group("packed", "opaque", 16), Group("window", "window", 32))
    async with open_side(spec) as prefill, open_side(spec, **corrupting(), chunk_bytes=1) as decode:
        async with Engine(decode.pools[0]) as clean:
            cache = PrefixCache(clean.pool)
            extent = cache.reserve(prompt(104), salt=b"")
            cache.commit(extent, await fetch(prefill, Side([clean]), "a", extent, Truth(spec, 104)))
        cache.extend(extent, prompt(120)[104:])
        verdict = await fetch(prefill, decode, "b", extent, Truth(spec, 120))
        cache.commit(extent, verdict)
        assert (verdict.verified_tokens, extent.valid_tokens) == (0, 0), (
            "token 96 needs rows 64 to 72, which never came"
        )
        compute(cache, extent, Truth(spec, 120))
        assert cache.match(prompt(120), salt=b"") == 112


def test_state_is_cached_from_tensors_that_were_made_in_inference_mode():
    truth = Truth(RECURRENT, 32)
    with torch.inference_mode():
        cache = PrefixCache(make_pool(RECURRENT, wrapped=True))
        extent = cache.reserve(prompt(32), salt=b"")
        truth.write(cache.pool, extent)
    cache.commit_computed(extent, start=0, end=32)
    assert truth.holds(cache.pool, cache.reserve(prompt(40), salt=b""), 32)
