"""A cached block keeps its digests, so a bit that flips anywhere is never passed on, and a scrub drops it."""

import asyncio
import contextlib

import pytest
import seam.bugs
import seam.copies
import seam.store
from oracle import bits
from sharing_support import TOKENS, flip, open_instance, truth_of
from support import RECURRENT, SPEC, WINDOWED, open_side, prompt
from transports import gpu  # noqa: F401

from kvferry.engine import DiskStore, MemoryStore, ObjectStore


def flip_in_file(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "sqlite" not in path.name)
    data = bytearray((path := max(files, key=lambda path: path.stat().st_size)).read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("place", ["peer", "ram", "disk", "bucket"])
async def test_a_flipped_bit_is_never_admitted_and_the_next_source_fills_in(place, tmp_path):
    async with open_instance(tp=2) as first, open_instance() as second, open_instance(tp=2) as asker:
        blocks = first.compute(TOKENS)
        second.compute(TOKENS)
        if place == "peer":
            await first.scrub()
            source = first.address
            flip(first.pools[1], blocks[4])
        elif place == "ram":
            source = MemoryStore(SPEC, max_bytes=1 << 20)
            assert await first.save(TOKENS, source)
            seam.store.memory_of(source)[source.stats()["bytes"] // 2 + 3000] ^= 1
        else:
            if place == "bucket":
                pytest.importorskip("obstore")
            source = DiskStore(tmp_path, SPEC) if place == "disk" else ObjectStore(f"file://{tmp_path}", SPEC)
            assert await first.save(TOKENS, source)
            flip_in_file(tmp_path)
        assert await asker.fetch(TOKENS, [source, second.address])
        sources = [each for engine in asker.engines for each in engine.stats()["sources"].items()]
        assert sum(each["bad_blocks"] for name, each in sources if name != second.address) > 0
        assert sum(each["tokens"] for name, each in sources if name == second.address) > 0
        assert await asker.scrub() == (10, 0)
        if place == "peer":
            assert (await first.scrub(), first.match(TOKENS), first.stat("blocks_damaged")) == ((10, 6), 64, 1)


@pytest.mark.parametrize("guarded", [True, False])
@pytest.mark.parametrize("way", ["fetch", "send", "save"])
@pytest.mark.parametrize("block_tokens", [8, 64])
async def test_memory_that_went_bad_is_not_vouched_for(way, block_tokens, guarded, tmp_path, monkeypatch):
    """With blocks of 64 tokens, the flipped row shares its block with rows of other chunks and files."""
    if not guarded:
        seam.bugs.vouch_for_any_block(monkeypatch)
    tokens, options, refusal = TOKENS[:128], {"chunk_bytes": 9000}, "content" if guarded else None
    async with open_instance(pool={"block_tokens": block_tokens}, **options) as peer, open_side(**options) as reader:
        blocks = peer.compute(tokens)
        await peer.scrub()
        flip(peer.pools[0], blocks[103 // block_tokens], row=103 % block_tokens)
        [engine], [extent] = reader.engines, reader.extents(tokens)
        if way == "fetch":
            verdict = await engine.fetch("a", extent, sources=[peer.address])
        elif way == "save":
            store = DiskStore(tmp_path, SPEC)
            assert (await peer.save(tokens, store)).reason == refusal
            verdict = await engine.receive("a", extent, source=store)
        else:
            with peer.reserved([*tokens, 0]) as [cached]:
                peer.caches[0].commit_computed(cached, start=128, end=129)
                sending = peer.engines[0].send("a", cached)
                verdict = await engine.receive("a", extent, source=peer.address)
                assert (await sending).reason == verdict.reason == refusal
        assert reader.holds(truth_of(SPEC, tokens), [extent], verdict.verified_tokens) == guarded
        assert verdict.verified != guarded
        assert verdict.verified_tokens >= (0 if way == "send" else 64)


@pytest.mark.parametrize("stages", [None, [[0], [1]]], ids=["tensor", "pipeline"])
@pytest.mark.parametrize(
    ("spec", "group"), [(SPEC, None), (WINDOWED, "full"), (WINDOWED, "window"), (RECURRENT, "full")]
)
async def test_a_scrub_drops_a_bad_block_and_its_followers_on_every_rank(spec, group, stages):
    branch, sibling = TOKENS[:96] + prompt(32, 1), TOKENS[:64] + prompt(32, 2)
    async with open_instance(spec, 1 if stages else 2, stages, share=False) as instance:
        blocks = instance.compute(TOKENS)
        for tokens in TOKENS[:64], branch, sibling:
            instance.compute(tokens)
        free = instance.caches[0].free_blocks
        checked, dropped = await instance.scrub()
        assert dropped == 0
        flip(instance.pools[0 if group == "full" else 1], (blocks if group is None else blocks[group])[4], group)
        scrubbed = await instance.scrub()
        assert scrubbed.checked_blocks == checked > scrubbed.dropped_blocks >= 8
        assert [instance.match(tokens) for tokens in (TOKENS, branch, sibling)] == [64, 64, 96]
        assert all(cache.free_blocks == free for cache in instance.caches)
        assert await instance.scrub() == (checked - scrubbed.dropped_blocks, 0)
        instance.compute(TOKENS)
        assert (instance.match(TOKENS), (await instance.scrub()).dropped_blocks) == (160, 0)


@pytest.mark.parametrize("spec", [SPEC, WINDOWED, RECURRENT], ids=["full", "window", "state"])
async def test_a_received_block_has_its_digests_at_once_and_is_not_read_again(spec, monkeypatch):
    async with open_instance(spec, 2) as peer, open_instance(spec) as asker:
        peer.compute(TOKENS)
        reads = []
        with asker.reserved(TOKENS) as [extent]:
            verdict = await asker.engines[0].fetch("a", extent, sources=[peer.address])
            seam.copies.before_copy(monkeypatch, "digest", lambda *call: reads.append(call))
            asker.caches[0].commit(extent, verdict)
            for view in asker.pools[0].views.values():
                bits(view).add_(1)
        await asyncio.sleep(0.02)
        assert not reads
        checked, _ = await asker.scrub()
        assert asker.stat("blocks_damaged") == checked > 0


async def test_a_request_that_holds_a_dropped_block_shares_nothing_more(tmp_path):
    async with open_instance(WINDOWED) as instance:
        blocks = instance.compute(TOKENS[:64])
        await instance.scrub()
        flip(instance.pools[0], blocks["full"][1], "full")
        with instance.reserved(TOKENS) as [extent]:
            assert (await instance.scrub()).dropped_blocks
            truth_of(WINDOWED, TOKENS).write(instance.pools[0], extent, 64)
            instance.caches[0].commit_computed(extent, start=64, end=160)
            assert not await instance.engines[0].send("a", extent, to=DiskStore(tmp_path, WINDOWED))
        assert (instance.match(TOKENS), await instance.scrub()) == (16, (2, 0))


@pytest.mark.parametrize("share", [True, False])
async def test_a_last_token_may_be_computed_again(share, tmp_path):
    """Its row then differs in its low bits. Only a host that shares or scrubs has to say so."""
    async with open_instance() as peer, open_instance(share=share) as asker:
        peer.compute(TOKENS)
        with asker.reserved(TOKENS) as [extent]:
            asker.caches[0].commit(extent, await asker.engines[0].fetch("a", extent, sources=[peer.address]))
            flip(asker.pools[0], extent.blocks[-1], row=15)
            if share:
                asker.caches[0].commit_computed(extent, start=159, end=160)
                assert await asker.scrub() == (10, 0)
            assert await asker.engines[0].send("a", extent, to=DiskStore(tmp_path, SPEC))


async def test_a_scrub_that_is_cancelled_still_ends_alike_on_every_rank():
    async with open_instance(tp=2) as instance:
        blocks = instance.compute(TOKENS)
        await instance.scrub()
        flip(instance.pools[0], blocks[2])
        ranks = zip(instance.engines, instance.caches, strict=True)
        scrubs = [asyncio.create_task(engine.scrub(cache)) for engine, cache in ranks]
        await asyncio.sleep(0)
        scrubs[1].cancel()
        await asyncio.wait(scrubs)
        assert (scrubs[1].cancelled(), instance.match(TOKENS)) == (True, 32)


async def test_closing_ends_a_scrub_that_waits_for_another_rank():
    async with open_instance(tp=2) as instance:
        instance.compute(TOKENS)
        scrub = asyncio.create_task(instance.engines[1].scrub(instance.caches[1]))
        await asyncio.sleep(0.02)
        await instance.engines[1].close()
        with pytest.raises(RuntimeError, match="closed"):
            await scrub


async def test_on_a_gpu_a_computed_block_is_digested_after_its_step(gpu):  # noqa: F811
    async with contextlib.AsyncExitStack() as stack:
        with gpu.hosting():
            peer = await stack.enter_async_context(open_instance(pool={"wrapped": True, "block_tokens": 32}))
            asker = await stack.enter_async_context(open_instance(pool={"wrapped": True}, chunk_bytes=9000))
        with peer.reserved(TOKENS) as [extent]:
            gpu.default.free.clear()
            gpu.default.launch(lambda: truth_of(SPEC, TOKENS).write(peer.pools[0], extent))
            peer.caches[0].commit_computed(extent, start=0, end=160)
            asyncio.get_running_loop().call_later(0.1, gpu.default.free.set)
            assert await asker.fetch(TOKENS, [peer.address])
        assert (await asker.scrub(), await peer.scrub()) == ((10, 0), (5, 0))
