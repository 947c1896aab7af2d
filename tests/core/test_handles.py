"""Handles: queueing, streaming, settling, prompts that differ, and the caller's own mistakes."""

import asyncio
import pickle

import numpy as np
import pytest
import seam.limits
import seam.state
import torch
from oracle import Truth, photograph, same
from support import (
    RECURRENT,
    SPEC,
    WINDOWED,
    agreed,
    ferry,
    make_extent,
    make_pool,
    open_side,
    prompt,
    spec_with,
    until,
)

from kvferry.engine import BlockingEngine, Engine, Extent, Group, KVPool, PrefixCache

pytestmark = pytest.mark.both_loops

TOKENS, TRUTH = prompt(100), Truth(SPEC, 100)


@pytest.mark.parametrize("spec", [SPEC, WINDOWED, RECURRENT])
async def test_a_stream_moves_what_is_ready_and_windows_and_state_last(spec):
    truth = Truth(spec, 100)
    async with open_side(spec) as prefill, open_side(spec, tp=2) as decode:
        extents, cache = decode.extents(TOKENS), PrefixCache(prefill.pools[0])
        handles = decode.receive("a", extents, prefill.address)

        def received():
            return sum(engine.stats()["bytes_received"] for engine in decode.engines)

        with cache.reserve(TOKENS, salt=b"") as source:
            [send] = prefill.send("a", [source], ready=0, meta="early")
            for start, end in (0, 37), (37, 64), (64, 100):
                await until(lambda start=start: received() >= start * spec.bytes_per_token)
                assert received() == start * spec.bytes_per_token
                with pytest.raises(ValueError, match=f"only {start} tokens of this extent are valid"):
                    send.advance(end)
                truth.write(cache.pool, source, start, end)
                cache.commit_computed(source, start=start, end=end)
                send.advance(end, meta="late" if end == 100 else None)
            verdict = await agreed(handles)
        assert (verdict.verified, verdict.meta, verdict.repairs) == (True, "late", 0)
        assert decode.holds(truth, extents)


@pytest.mark.parametrize("spec", [SPEC, WINDOWED, RECURRENT])
async def test_a_stream_takes_its_blocks_as_the_host_allocates_them(spec):
    truth = Truth(spec, 100)
    async with open_side(spec) as prefill, open_side(spec, tp=2) as decode:
        [whole], extents = prefill.extents(TOKENS, truth), decode.extents(TOKENS)
        tables = whole.blocks if isinstance(whole.blocks, dict) else {"full": whole.blocks}

        def first(count):
            return {name: table[:count] if name == "full" else [] for name, table in tables.items()}

        handles = decode.receive("a", extents, prefill.address)
        [send] = prefill.send("a", [Extent(TOKENS, first(2), salt=b"")], ready=32)
        await until(lambda: sum(engine.stats()["bytes_received"] for engine in decode.engines))
        with pytest.raises(ValueError, match="64 tokens need 4 blocks in group 'full', but the extent has 2"):
            send.advance(64)
        send.advance(64, blocks=first(4))
        with pytest.raises(ValueError, match="100 tokens need"):
            send.advance(100, blocks=first(6))
        send.advance(100, blocks=tables)
        verdict = await agreed(handles)
        assert (verdict.verified, verdict.repairs) == (True, 0)
        assert decode.holds(truth, extents)


async def test_a_block_that_joins_a_stream_is_guarded_like_its_others():
    async with open_side() as side, open_side() as other:
        [send] = side.send("a", [Extent(TOKENS, [0, 1], salt=b"")], ready=32)
        side.receive("b", [Extent(TOKENS[:16], [3], salt=b"")], other.address)
        with pytest.raises(ValueError, match="another receive is writing block 3"):
            send.advance(48, blocks=[0, 1, 3])
        send.advance(48, blocks=[0, 1, 2])
        with pytest.raises(ValueError, match="a send is still reading block 2"):
            side.receive("c", [Extent(TOKENS[:16], [2], salt=b"")], other.address)


async def test_blocks_in_parts_clash_with_another_groups_whole_ones():
    spec, memory = spec_with(Group("full"), Group("state", "state")), torch.zeros(8, 2, 16, 4, 11, dtype=torch.float16)
    parts = memory.flatten(0, 1)
    views = {
        "0.a": parts[..., :8],
        "0.b": parts[..., 8:],
        "1.a": memory[:, 0, :1, :, :8],
        "1.b": memory[:, 0, :1, :, 8:],
    }
    pool = KVPool.wrap(spec, views, block_parts={"full": 2})
    with pytest.raises(ValueError, match="its host.s own block manager"):
        PrefixCache(pool)
    async with Engine(pool) as engine, open_side(spec) as other:
        with pytest.raises(ValueError, match="block id 1 is repeated"):
            engine.receive("a", Extent(TOKENS[:32], {"full": [2, 3], "state": [1]}, salt=b""), source=other.address)
        truth, extent = Truth(spec, 32), Extent(TOKENS[:32], {"full": [2, 3], "state": [2]}, salt=b"")
        other.send("a", other.extents(TOKENS[:32], truth))
        assert (await engine.receive("a", extent, source=other.address)).verified
        assert truth.holds(pool, extent)


async def test_a_queued_receive_starts_later_or_learns_that_the_offer_is_gone():
    async with open_side() as prefill, open_side() as decode:
        cache = PrefixCache(decode.pools[0])
        sources = prefill.extents(TOKENS, TRUTH)
        _, [withdrawn] = prefill.send("kept", sources), prefill.send("gone", sources)
        [kept], [gone] = (decode.receive(id, [None], prefill.address) for id in ("kept", "gone"))
        withdrawn.cancel()
        assert (await gone).reason == "cancelled"
        for handle, valid in (gone, 0), (kept, 100):
            with cache.reserve(TOKENS, salt=b"") as extent:
                handle.start(extent)
                with pytest.raises(ValueError, match="only once"):
                    handle.start(extent)
                cache.commit(extent, await handle)
                assert extent.valid_tokens == valid
        assert TRUTH.holds(cache.pool, extent)


@pytest.mark.parametrize(
    ("spec", "tokens", "salt", "reason"),
    [
        (SPEC, TOKENS[:41], b"", None),
        (WINDOWED, TOKENS[:41], b"", None),
        (RECURRENT, TOKENS[:41], b"", "prompt_mismatch"),
        (SPEC, [*TOKENS, 1], b"", "prompt_mismatch"),
        (SPEC, [*TOKENS[:99], -1], b"", "prompt_mismatch"),
        (SPEC, TOKENS, b"adapter", "prompt_mismatch"),
    ],
)
async def test_the_receivers_prompt_must_be_the_offers_or_a_prefix_that_it_can_resume(spec, tokens, salt, reason):
    truth = Truth(spec, 100)
    async with open_side(spec) as prefill, open_side(spec) as decode:
        extents, before = decode.extents(tokens, salt=salt), photograph(decode.pools[0])
        sends = prefill.send("a", prefill.extents(TOKENS, truth))
        verdict = await agreed(decode.receive("a", extents, prefill.address))
        assert verdict.reason == (await agreed(sends)).reason == reason
        assert verdict.verified_tokens == (0 if reason else 41)
        assert same(photograph(decode.pools[0]), before) if reason else decode.holds(truth, extents, 41)


async def test_ranks_that_were_given_different_prompts_admit_nothing():
    async with open_side() as prefill, open_side(tp=2) as decode:
        prefill.send("a", prefill.extents(TOKENS, TRUTH))
        extents = [make_extent(pool, TOKENS[:length]) for pool, length in zip(decode.pools, (64, 100), strict=True)]
        verdict = await agreed(decode.receive("a", extents, prefill.address))
        assert (verdict.reason, verdict.verified_tokens) == ("prompt_mismatch", 0)


async def test_an_id_is_used_once_and_its_first_use_is_unharmed():
    async with open_side() as prefill, open_side() as decode:
        sources = prefill.extents(TOKENS, TRUTH)
        first = prefill.send("a", sources)
        assert (await agreed(prefill.send("a", sources))).reason == "duplicate_id"
        assert await agreed(decode.receive("a", decode.extents(TOKENS), prefill.address))
        assert await agreed(first)
        assert (await agreed(decode.receive("a", decode.extents(TOKENS), prefill.address))).reason == "duplicate_id"


async def test_settle_gives_every_rank_the_same_finished_handles_in_the_same_order():
    async with open_side() as prefill, open_side(tp=3) as decode:
        sources, ids = prefill.extents(TOKENS, TRUTH), ["a", "b", "c", "never"]
        handles = [decode.receive(id, decode.extents(TOKENS, first=7 * n), prefill.address) for n, id in enumerate(ids)]
        for n in 2, 0, 1:
            prefill.send(ids[n], sources)
            await agreed(handles[n])
        by_rank = [[each[rank] for each in handles] for rank in range(3)]
        by_rank[0].reverse()
        for expected in ["c", "a", "b"], ["c", "b"]:
            settled = await asyncio.gather(*(e.settle(own) for e, own in zip(decode.engines, by_rank, strict=True)))
            assert [[handle.id for handle in each] for each in settled] == [expected] * 3
            del by_rank[1][0]


async def test_an_engine_can_send_to_itself_and_meta_keeps_its_shape():
    meta = {"token": np.int64(5), 7: [1.5, None, b"\0"], "top": torch.tensor([1, 2])}
    async with open_side() as both:
        both.send("a", both.extents(TOKENS, TRUTH), meta=meta)
        [extent] = both.extents(TOKENS, first=7)
        copy = pickle.loads(pickle.dumps(extent))
        verdict = await agreed(both.receive("a", [copy], both.address))
        assert verdict.meta == {"token": 5, 7: [1.5, None, b"\0"], "top": [1, 2]}
        assert both.holds(TRUTH, [extent])


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda e: e.send("a", Extent(TOKENS[:32], [3, 3], salt=b"")), ValueError, "block id 3 is repeated"),
        (lambda e: e.send("a", Extent(TOKENS[:32], [3, 64], salt=b"")), ValueError, "block id 64 is out of range"),
        (lambda e: e.send("a", Extent(TOKENS[:32], [3, -2], salt=b"")), ValueError, "block id -2 is out of range"),
        (lambda e: e.send("a", Extent(TOKENS[:32], [3, -1], salt=b"")), ValueError, "hole at block 1"),
        (lambda e: e.send("a", Extent(TOKENS[:33], [3, 4], salt=b"")), ValueError, "33 tokens need 3 blocks"),
        (lambda e: e.send("a", Extent([1], {"ful": [3]}, salt=b"")), ValueError, "not for 'full'"),
        (lambda e: e.send("a", Extent([1.5], [3], salt=b"")), ValueError, "tokens must be"),
        (lambda e: e.send("a", Extent([1], [3], salt=b"", valid_tokens=2)), ValueError, "valid_tokens is 2"),
        (lambda e: e.send("a", Extent([1], [3])), TypeError, "salt"),
        (lambda e: e.send("a", Extent([1], [3], salt=b""), ready=2), ValueError, "from 0 to 1, not 2"),
        (lambda e: e.send("a", Extent([1], [3], salt=b""), meta=object()), ValueError, "not this object"),
        (lambda e: e.send("a", Extent([1], [3], salt=b""), meta=bytes(2 << 20)), ValueError, "limit is 1,048,576"),
        (lambda e: e.send("a", Extent([1], [3], salt=b""), meta=nested(40)), ValueError, "limit of 32"),
        (lambda e: e.send(7, Extent([1], [3], salt=b"")), TypeError, "an id is a string"),
        (lambda e: e.send("a", None), TypeError, "expected an Extent"),
        (lambda e: e.receive("a", None, source="localhost:5555"), ValueError, "an address is"),
    ],
)
async def test_a_callers_mistake_raises_and_costs_nothing(call, error, cause):
    async with open_side() as prefill, open_side() as decode:
        with pytest.raises(error, match=cause):
            call(prefill.engines[0])
        assert (await ferry(prefill, decode, "a")).verified


async def test_a_forgotten_id_does_not_inherit_its_old_verdict(monkeypatch):
    seam.limits.lower(monkeypatch, MAX_REMEMBERED=4)
    async with open_side() as prefill, open_side(timeout_s=2) as decode:
        # Decode's send of "late" is decided before "old" and ends after it, so the two orders differ.
        [early] = prefill.receive("late", [None], decode.address)
        early.cancel()
        await until(lambda: seam.state.remembered_decisions(decode.engines[0]))
        assert await ferry(prefill, decode, "old")
        await agreed(decode.send("late", decode.extents(TOKENS)))
        for name in "xyz":
            assert await ferry(prefill, decode, name)
        verdict = await agreed(decode.receive("old", decode.extents(prompt(100, seed=1)), prefill.address))
        assert (verdict.verified, verdict.verified_tokens) == (False, 0)


async def test_blocks_in_use_by_one_transfer_are_refused_to_another():
    async with open_side() as side:
        [engine], nobody = side.engines, side.address
        writing = engine.receive("w", Extent(TOKENS[:32], [1, 2], salt=b""), source=nobody)
        engine.send("r", Extent(TOKENS[:20], [5, 6], salt=b""))  # its last block is only partly filled
        with pytest.raises(ValueError, match="another receive is writing block 2"):
            engine.receive("x", Extent(TOKENS[:32], [3, 2], salt=b""), source=nobody)
        with pytest.raises(ValueError, match="another receive is writing block 1"):
            engine.send("x", Extent(TOKENS[:32], [1, 3], salt=b""))
        with pytest.raises(ValueError, match="a send is still reading block 6"):
            engine.receive("x", Extent(TOKENS[:32], [3, 6], salt=b""), source=nobody)
        writing.cancel()
        await writing
        assert not engine.receive("x", Extent(TOKENS[:32], [3, 2], salt=b""), source=nobody).done()


@pytest.mark.parametrize(
    "options", [{"transport": "rdma"}, {"kernels": "cuda"}, {"timeout_s": 0}, {"max_repairs": -1}, {"verify": False}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        Engine(make_pool(), **options)


def test_a_blocking_engine_makes_progress_between_calls():
    with BlockingEngine(make_pool()) as prefill, BlockingEngine(make_pool()) as decode:
        source, extent = make_extent(prefill.pool, TOKENS), make_extent(decode.pool, TOKENS, seed=1)
        TRUTH.write(prefill.pool, source)
        handle = decode.receive("a", None, source=prefill.address)
        send = prefill.send("a", source, ready=50)
        with pytest.raises(TimeoutError):
            handle.result(timeout=0.01)
        handle.start(extent)
        send.advance(100, meta=42)
        assert send.result().verified
        assert handle.result().meta == 42
        assert decode.settle([handle]) == [handle]
        assert TRUTH.holds(decode.pool, extent)
    with pytest.raises(RuntimeError, match="is closed"):
        prefill.send("b", source)
