"""A write that strays into rows which the request had from its own cache."""

import asyncio
import contextlib

import pytest
import seam.bugs
import seam.copies
import seam.state
from sharing_support import TOKENS, flip, open_instance, truth_of
from support import RECURRENT, SPEC, WINDOWED, agreed, make_extent, make_pool, open_side, until

from kvferry.engine import Engine, Extent, MemoryStore, PrefixDamaged, Scheduler, SharedBlocks

WANTED = TOKENS[:100]


def full_table(extent):
    return extent.blocks["full"] if isinstance(extent.blocks, dict) else extent.blocks


@contextlib.asynccontextmanager
async def open_sender(spec, *ids, **options):
    async with open_side(spec) as sender:
        extents = sender.extents(WANTED, truth_of(spec, WANTED))
        sender.offers = [sender.send(id, extents, **options)[0] for id in ids]
        yield sender


def receive(instance, extents, sender, id="a"):
    pairs = zip(instance.engines, extents, strict=True)
    return [engine.receive(id, extent, source=sender.address) for engine, extent in pairs]


async def committed(instance, extents, handles):
    verdict = await agreed(handles)
    for cache, extent, handle in zip(instance.caches, extents, handles, strict=True):
        cache.commit(extent, handle.result())
        assert extent.valid_tokens == verdict.verified_tokens
    return verdict


def commit_raises(cache, extent, verdict):
    with pytest.raises(PrefixDamaged, match="reserve the prompt again"):
        cache.commit(extent, verdict)
    with pytest.raises(ValueError, match="was released"):
        cache.commit_computed(extent, start=0, end=100)


def exact(instance, extents):
    pairs = zip(instance.pools, extents, strict=True)
    return all(truth_of(pool.spec, WANTED).holds(pool, extent, extent.valid_tokens) for pool, extent in pairs)


def compute_the_rest(instance, extents):
    for cache, extent in zip(instance.caches, extents, strict=True):
        cache.prepare_step(extent, len(WANTED))
        truth_of(cache.pool.spec, WANTED).write(cache.pool, extent, extent.valid_tokens)
        cache.commit_computed(extent, start=extent.valid_tokens, end=len(WANTED))


async def cache_with_digests(instance, tokens):
    instance.compute(tokens)
    assert (await instance.scrub()).dropped_blocks == 0


# State is cached only at the end of TOKENS, so a request for WANTED resumes at 0 and reuses 96 rows.


@pytest.mark.parametrize("guarded", [True, False])
@pytest.mark.parametrize("tp", [1, 2])
async def test_reused_rows_are_fetched_after_a_failed_check(tp, guarded, monkeypatch):
    if not guarded:
        seam.bugs.trust_reused_rows(monkeypatch)
    async with open_sender(RECURRENT, "a") as sender, open_instance(RECURRENT, tp, share=False) as decode:
        decode.compute(TOKENS)
        with decode.reserved(WANTED) as extents:
            seam.copies.misdirect_one_write(monkeypatch, 96, full_table(extents[0])[1])
            verdict = await committed(decode, extents, receive(decode, extents, sender))
            assert (verdict.verified, verdict.repairs) == (True, 1)
            assert exact(decode, extents) == guarded


async def test_reused_rows_do_not_count_if_they_can_not_be_fetched(monkeypatch):
    async with open_sender(WINDOWED) as sender, open_instance(WINDOWED, max_repairs=0) as decode:
        sender.send("long", sender.extents(TOKENS, truth_of(WINDOWED, TOKENS)))
        with decode.reserved(TOKENS) as extents:  # it caches every full row, but only the last window
            assert await committed(decode, extents, receive(decode, extents, sender, "long"))
        tokens = TOKENS[:20]  # within one window, so a failed receive keeps the rows before its first bad one
        sender.send("a", sender.extents(tokens, truth_of(WINDOWED, tokens)))
        with decode.reserved(tokens) as extents:
            seam.copies.misdirect_one_write(monkeypatch, 16, full_table(extents[0])[0])
            verdict = await committed(decode, extents, receive(decode, extents, sender))
            assert (verdict.reason, verdict.verified_tokens) == ("content", 0)


async def test_rows_that_were_taken_over_are_not_reused_after_a_failed_check(monkeypatch):
    options = {"pool": {"num_blocks": {"full": 10, "state": 4}}, "max_repairs": 0}
    async with open_sender(RECURRENT, "a", "b") as sender, open_instance(RECURRENT, **options) as decode:
        cached = decode.compute(TOKENS)["full"][:]
        with decode.reserved(WANTED, trim_windows=True) as extents:
            assert full_table(extents[0])[4] == cached[4]
            flip(decode.pools[0], full_table(extents[0])[6], "full")  # or it may hold the right rows already
            seam.copies.misdirect_one_write(monkeypatch, 96, cached[4])
            assert not await committed(decode, extents, receive(decode, extents, sender))
            assert await committed(decode, extents, receive(decode, extents, sender, "b"))
            assert exact(decode, extents)


@pytest.mark.parametrize("earlier_part", [False, True])
async def test_a_fetch_gives_up_its_reused_rows_too(earlier_part, monkeypatch):
    short, long = (MemoryStore(RECURRENT, max_bytes=1 << 22) for _ in range(2))
    async with open_side(RECURRENT) as saver, open_instance(RECURRENT) as decode:
        for store, tokens in (short, TOKENS[:64]), (long, WANTED):
            extents = saver.extents(tokens, truth_of(RECURRENT, tokens))
            assert await agreed(saver.send(f"save {len(tokens)}", extents, to=store))
        decode.compute(TOKENS)
        with decode.reserved(WANTED) as extents:
            strayed = seam.copies.misdirect_one_write(monkeypatch, 96, full_table(extents[0])[1])
            handle = decode.engines[0].fetch("a", extents[0], sources=[short, long] if earlier_part else [long])
            assert await committed(decode, extents, [handle])
            assert strayed and exact(decode, extents)


# With 64 tokens cached, a request for WANTED shares their blocks, and its first write is at row 64.


async def test_without_the_guard_a_damaged_cached_block_is_admitted(monkeypatch):
    seam.bugs.trust_cached_blocks(monkeypatch)
    async with open_sender(SPEC, "a") as sender, open_instance() as decode:
        await cache_with_digests(decode, TOKENS[:64])
        with decode.reserved(WANTED) as extents:
            seam.copies.misdirect_one_write(monkeypatch, 64, extents[0].blocks[2])
            assert await committed(decode, extents, receive(decode, extents, sender))
            assert not exact(decode, extents)


@pytest.mark.parametrize("by_content", [False, True], ids=["receive", "fetch"])
@pytest.mark.parametrize(
    ("spec", "tp", "trim"),
    [(SPEC, 1, False), (SPEC, 2, False), (WINDOWED, 2, False), (WINDOWED, 1, True), (RECURRENT, 2, False)],
)
async def test_a_damaged_cached_block_fails_the_transfer_and_is_dropped(spec, tp, trim, by_content, monkeypatch):
    store = MemoryStore(spec, max_bytes=1 << 22)
    async with open_sender(spec, "a") as sender, open_instance(spec, tp) as decode:
        assert await agreed(sender.send("save", sender.extents(WANTED, truth_of(spec, WANTED)), to=store))
        await cache_with_digests(decode, TOKENS[:64])
        free = decode.caches[0].free_blocks
        with decode.reserved(WANTED), decode.reserved(WANTED, trim_windows=trim) as extents:
            seam.copies.misdirect_one_write(monkeypatch, 64, full_table(extents[0])[2])
            pairs = zip(decode.engines, extents, strict=True)
            fetches = [engine.fetch("a", extent, sources=[store]) for engine, extent in pairs if by_content]
            verdict = await agreed(handles := fetches or receive(decode, extents, sender))
            for cache, extent, handle in zip(decode.caches, extents, handles, strict=True):
                commit_raises(cache, extent, handle.result())
            assert (verdict.reason, verdict.verified_tokens) == ("content", 0)
            assert (verdict.evidence[0].what, verdict.evidence[0].tokens) == ("cached block", (32, 48))
            assert decode.stat("blocks_damaged") == 1 and decode.match(WANTED, salt=b"") <= 32
        assert not any(engine.broken for engine in decode.engines)
        with decode.reserved(WANTED, trim_windows=trim) as extents:
            compute_the_rest(decode, extents)
            assert exact(decode, extents)
        assert decode.caches[0].free_blocks == free
        assert (await decode.scrub()).dropped_blocks == 0
        with decode.reserved(WANTED) as extents:
            assert extents[0].valid_tokens == (0 if spec is RECURRENT else 96) and exact(decode, extents)


@pytest.mark.parametrize("stray", [False, True])
async def test_cached_blocks_are_read_only_after_a_failed_check(stray, monkeypatch):
    async with open_sender(SPEC, "a") as sender, open_instance() as decode:
        await cache_with_digests(decode, TOKENS[:64])
        first_rows = []
        seam.copies.before_copy(monkeypatch, "digest", lambda role, id, first_row: first_rows.append(first_row))
        with decode.reserved(WANTED) as extents:
            if stray:
                seam.copies.misdirect_one_write(monkeypatch, 64, 63)  # a free block
            assert await committed(decode, extents, receive(decode, extents, sender))
            assert exact(decode, extents) and first_rows.count(0) == stray


@pytest.mark.parametrize("tp", [1, 2])
async def test_a_transfer_that_is_cancelled_after_the_stray_write_checks_too(tp, monkeypatch):
    async with open_sender(SPEC, "a", ready=80) as sender, open_instance(tp=tp) as decode:
        await cache_with_digests(decode, TOKENS[:64])
        with decode.reserved(WANTED) as extents:
            seam.copies.misdirect_one_write(monkeypatch, 64, extents[0].blocks[2])
            handles = receive(decode, extents, sender)
            await until(lambda: all(engine.stats()["bytes_received"] for engine in decode.engines))
            spoilt = [not truth_of(SPEC, WANTED).holds(pool, extents[0], 64) for pool in decode.pools].index(True)
            handles[1 - spoilt if tp > 1 else 0].cancel()
            await asyncio.gather(*handles)
            verdict, cache, extent = handles[spoilt].result(), decode.caches[spoilt], extents[spoilt]
            assert (verdict.reason, verdict.verified_tokens) == ("cancelled", 0)
            with pytest.raises(ValueError, match="found the valid prefix damaged"):
                cache.commit_computed(extent, start=64, end=100)
            with pytest.raises(ValueError, match="found the valid prefix damaged"):
                decode.engines[spoilt].send("b", extent)
            commit_raises(cache, extent, verdict)
            assert (extent.valid_tokens, cache.match(WANTED, salt=b"")) == (0, 32)
            if tp > 1:  # the other rank's cancel was decided without this one's finding
                await until(lambda: all(engine.broken for engine in decode.engines))


async def test_a_group_breaks_if_a_rank_had_not_started(monkeypatch):
    async with open_sender(SPEC, "a") as sender, open_instance(tp=2) as decode:
        await cache_with_digests(decode, TOKENS[:64])
        with decode.reserved(WANTED) as extents:
            seam.copies.misdirect_one_write(monkeypatch, 64, extents[0].blocks[2])
            handles = receive(decode, [None, None], sender)
            handles[0].start(extents[0])
            await until(lambda: decode.stat("blocks_damaged"))
            handles[0].cancel()
            await asyncio.gather(*handles)
            await until(lambda: all(engine.broken for engine in decode.engines))


async def test_a_group_breaks_if_a_rank_had_ended_alone(monkeypatch):
    async with open_sender(SPEC, "a") as sender, open_instance(tp=2) as decode:
        await cache_with_digests(decode, TOKENS[:64])
        with decode.reserved(WANTED) as extents:
            seam.copies.misdirect_one_write(monkeypatch, 64, extents[0].blocks[2], decode.engines[0])
            count_votes, handles = (
                seam.state.hold_votes(monkeypatch, decode.engines[0]),
                receive(decode, extents, sender),
            )
            await until(lambda: decode.stat("blocks_damaged") and decode.engines[1].stats()["bytes_received"])
            handles[1].cancel()
            assert (await handles[1]).evidence == ()
            count_votes()
            assert (await handles[0]).evidence[0].what == "cached block"
            await until(lambda: all(engine.broken for engine in decode.engines))


async def test_a_rank_keeps_its_own_finding_if_that_is_of_an_earlier_block(monkeypatch):
    async with open_sender(SPEC, "a", ready=80) as sender, open_instance(tp=2) as decode:
        await cache_with_digests(decode, TOKENS[:64])
        with decode.reserved(WANTED) as extents:
            for engine, extent, index in zip(decode.engines, extents, (3, 1), strict=True):
                seam.copies.misdirect_one_write(monkeypatch, 64, extent.blocks[index], engine)
            handles = receive(decode, extents, sender)
            await until(lambda: all(engine.stats()["bytes_received"] for engine in decode.engines))
            handles[0].cancel()
            commit_raises(decode.caches[1], extents[1], await handles[1])
            assert decode.caches[1].match(WANTED, salt=b"") == 16
            await handles[0]
            await until(lambda: all(engine.broken for engine in decode.engines))


@pytest.mark.parametrize("found", ["before", "after"])
async def test_a_damaged_block_does_not_come_back_through_a_copy(found, monkeypatch):
    """With state cached only at token 64, a shorter prompt copies the first three blocks."""
    short = TOKENS[:60]
    truth = truth_of(RECURRENT, short)
    async with open_sender(RECURRENT, "a") as sender, open_instance(RECURRENT) as decode:
        for id in "copy", "later":
            sender.send(id, sender.extents(short, truth))
        await cache_with_digests(decode, TOKENS[:64])
        with decode.reserved(WANTED) as extents, decode.reserved(short) as copies:
            if found == "before":
                seam.copies.misdirect_one_write(monkeypatch, 64, full_table(extents[0])[1])
                assert (await agreed(receive(decode, extents, sender))).evidence[0].what == "cached block"
            else:
                flip(decode.pools[0], full_table(extents[0])[1], "full")
            await agreed(handles := receive(decode, copies, sender, "copy"))
            assert truth.holds(decode.pools[0], copies[0], 60) == (found == "before")
            assert (await decode.scrub()).dropped_blocks
            await committed(decode, copies, handles)
        with decode.reserved(short) as extents:
            assert await committed(decode, extents, receive(decode, extents, sender, "later"))
            assert truth.holds(decode.pools[0], extents[0], 60)


async def test_a_scheduler_waits_for_room_and_computes_the_prompt(monkeypatch):
    async with open_sender(SPEC, "a") as sender, open_instance(pool={"num_blocks": 8}) as decode:
        await cache_with_digests(decode, TOKENS[:64])
        [cache] = decode.caches

        def forward(extent, start, end):
            truth_of(SPEC, WANTED).write(cache.pool, extent, start, end)
            return 7

        async def serve():
            async with scheduler.receive("a", WANTED, salt=b"", source=sender.address) as generation:
                return generation.verdict.reason, exact(decode, [generation.extent])

        scheduler = Scheduler(decode.engines[0], cache, forward)
        with decode.reserved(TOKENS[:65]) as [other]:
            seam.copies.misdirect_one_write(monkeypatch, 64, other.blocks[2])
            serving = asyncio.create_task(serve())
            await until(lambda: scheduler.stats()["waiting"])
        assert await serving == ("content", True)


async def test_a_hosts_own_shared_blocks_are_checked(monkeypatch):
    shared = SharedBlocks(pool := make_pool())
    async with open_sender(SPEC, "a") as sender, Engine(pool, share=shared) as engine:
        extent = make_extent(pool, WANTED, valid_tokens=64)
        truth_of(SPEC, WANTED).write(pool, extent, 0, 64)
        await until(shared.add(Extent(WANTED[:64], extent.blocks[:4], salt=b"")).done)
        seam.copies.misdirect_one_write(monkeypatch, 64, extent.blocks[2])
        verdict = await engine.receive("a", extent, source=sender.address)
        assert (verdict.reason, verdict.verified_tokens) == ("content", 0)
        assert list(shared.take_damaged().values()) == [[extent.blocks[2]]]
