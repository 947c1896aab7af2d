"""After a cache is cleared or weights change, nothing that was made before is admitted or shared."""

import asyncio

import pytest
from oracle import Truth
from support import SPEC, agreed, ferry, make_pool, open_side, prompt, until

from kvferry.engine import BlockingEngine, DiskStore, Engine, PrefixCache

TOKENS, OLD, NEW = prompt(64), Truth(SPEC, 64, seed=1), Truth(SPEC, 64, seed=2)


def computed(cache, truth=OLD):
    extent = cache.reserve(TOKENS, salt=b"")
    truth.write(cache.pool, extent)
    cache.commit_computed(extent, start=0, end=len(TOKENS))
    return extent


def change(side, model):
    for engine in side.engines:
        engine.change_weights(model)


@pytest.mark.parametrize("cleared", ["source", "target", "both"])
async def test_an_offer_or_a_claim_from_before_a_clear_admits_nothing(cleared):
    source, target = PrefixCache(make_pool()), PrefixCache(make_pool())
    async with Engine(source.pool) as prefill, Engine(target.pool) as decode:
        sent = prefill.send("a", computed(source))
        queued = decode.receive("a", None, source=prefill.address)
        await until(lambda: decode.stats()["peers"])
        for cache in {"source": [source], "target": [target], "both": [source, target]}[cleared]:
            cache.clear()
        with target.reserve(TOKENS, salt=b"") as extent:
            queued.start(extent)
            target.commit(extent, verdict := await queued)
        assert (verdict.reason, (await sent).reason, target.match(TOKENS, salt=b"")) == ("cancelled", "cancelled", 0)
        assert "cleared its cache" in verdict.detail


def test_a_clear_reaches_an_engine_on_another_thread():
    source, target = PrefixCache(make_pool()), PrefixCache(make_pool())
    with BlockingEngine(source.pool) as prefill, BlockingEngine(target.pool) as decode:
        sent = prefill.send("a", computed(source))
        source.clear()
        assert sent.result(10).reason == "cancelled"
        with target.reserve(TOKENS, salt=b"") as extent:
            assert decode.receive("a", extent, source=prefill.address).result(10).verified_tokens == 0


async def test_an_extent_from_before_a_clear_is_neither_sent_nor_saved_after_it(tmp_path):
    cache, store = PrefixCache(make_pool()), DiskStore(tmp_path, SPEC)
    async with Engine(cache.pool) as prefill, open_side() as decode:
        await agreed(
            [
                prefill.send("first", old := computed(cache)),
                *decode.receive("first", decode.extents(TOKENS), prefill.address),
            ]
        )
        early = decode.receive("a", decode.extents(TOKENS), prefill.address)
        await asyncio.sleep(0.05)
        cache.clear()
        verdicts = await asyncio.gather(prefill.send("a", old), prefill.send("b", old, to=store), *early)
        assert [(verdict.reason, verdict.verified_tokens) for verdict in verdicts] == [("cancelled", 0)] * 3
        assert store.match(TOKENS, salt=b"") == 0
        assert (await prefill.send("c", computed(cache), to=store)).verified


@pytest.mark.parametrize("first", ["sender", "receiver"])
async def test_peers_work_together_exactly_while_they_have_the_same_weights(first):
    async with open_side(tp=2) as prefill, open_side(tp=4) as decode, open_side(SPEC.with_model("tiny@2")) as fresh:
        assert (await ferry(prefill, decode, "before")).verified
        ahead, behind = (prefill, decode) if first == "sender" else (decode, prefill)
        change(ahead, "tiny@2")
        sends = prefill.send("between", prefill.extents(TOKENS, NEW))
        verdict = await agreed(decode.receive("between", decode.extents(TOKENS), prefill.address))
        assert (verdict.reason, verdict.verified_tokens, (await agreed(sends)).reason) == (
            "incompatible",
            0,
            "incompatible",
        )
        assert all(name in verdict.detail for name in ("model", "'tiny@1'", "'tiny@2'"))
        change(behind, "tiny@2")
        assert (await ferry(prefill, decode, "after")).verified
        assert (await ferry(prefill, fresh, "started with them")).verified


async def test_one_sending_rank_that_kept_the_old_weights_fails_the_transfer():
    async with open_side(tp=2) as prefill, open_side() as decode:
        change(decode, "tiny@2")
        prefill.engines[0].change_weights("tiny@2")
        assert (await ferry(prefill, decode)).reason == "incompatible"


async def test_a_change_of_weights_clears_the_cache_and_misses_in_the_store(tmp_path):
    cache, old = PrefixCache(make_pool()), DiskStore(tmp_path, SPEC)
    async with Engine(cache.pool) as engine:
        with computed(cache) as extent:
            assert (await engine.send("save", extent, to=old)).verified
            pending = engine.send("offer", extent)
        engine.change_weights("tiny@2")
        assert ((await pending).reason, cache.match(TOKENS, salt=b"")) == ("cancelled", 0)
        for store, reason in (old, "incompatible"), (DiskStore(tmp_path, cache.pool.spec), "miss"):
            with cache.reserve(TOKENS, salt=b"") as extent:
                verdict = await engine.receive(reason, extent, source=store)
                assert (verdict.reason, verdict.verified_tokens) == (reason, 0)
        with computed(cache, NEW) as extent:
            assert (await engine.send("old store", extent, to=old)).reason == "incompatible"
            assert (await engine.send("new store", extent, to=store)).verified
        for model, source, truth in ("tiny@1", old, OLD), ("tiny@2", store, NEW):
            engine.change_weights(model)
            with cache.reserve(TOKENS, salt=b"") as extent:
                assert (await engine.receive(model, extent, source=source)).verified
                assert truth.holds(cache.pool, extent)


async def test_a_hosts_own_extent_from_before_a_change_of_weights_is_neither_sent_nor_saved(tmp_path):
    async with open_side() as prefill, open_side(SPEC.with_model("tiny@2")) as decode:
        old, store = prefill.extents(TOKENS, OLD), DiskStore(tmp_path, SPEC.with_model("tiny@2"))
        change(prefill, "tiny@2")
        handles = [*prefill.send("a", old), *prefill.send("b", old, to=store)]
        verdicts = await asyncio.gather(*handles, *decode.receive("a", decode.extents(TOKENS), prefill.address))
        assert [(verdict.reason, verdict.verified_tokens) for verdict in verdicts] == [("cancelled", 0)] * 3
        assert (await agreed(prefill.send("c", prefill.extents(TOKENS, NEW), to=store))).verified


async def test_a_bad_name_changes_nothing():
    cache = PrefixCache(make_pool())
    async with Engine(cache.pool) as engine:
        computed(cache).release()
        with pytest.raises(ValueError, match="must name the weights"):
            engine.change_weights("")
        assert (cache.pool.spec.model, cache.match(TOKENS, salt=b"")) == ("tiny@1", 64)
