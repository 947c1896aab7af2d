"""A prefix cache with windows and state: trimmed windows, rows that are reused by group, and dropped drafts."""

import contextlib

import pytest
import seam.cache_bugs
from oracle import Truth, photograph, same
from support import RECURRENT, SPEC, WINDOWED, make_pool, open_side, prompt, spec_with

from kvferry.engine import DiskStore, Engine, Group, PoolExhausted, PrefixCache
from kvferry.transport.faults import FaultPlan

COMPRESSED = spec_with(Group("rows", "compressed", 4), Group("window", "window", 32))
ROW_BYTES = 4 * (8 + 3) * 2  # of each group of these specs


def held(extent, group="window"):
    return sum(block != -1 for block in extent.blocks[group])


def compute(cache, extent, truth, end):
    cache.prepare_step(extent, end)
    truth.write(cache.pool, extent, start := extent.valid_tokens, end)
    cache.commit_computed(extent, start=start, end=end)


@contextlib.asynccontextmanager
async def decode_side(spec, num_blocks=64, **options):
    cache = PrefixCache(make_pool(spec, num_blocks))
    async with open_side(spec) as prefill, Engine(cache.pool, **options) as engine:
        yield prefill, engine, cache


async def receive(prefill, engine, cache, extent, truth):
    """Returns the verdict, and the bytes that moved."""
    before, id = engine.stats()["bytes_received"], str(sum(engine.stats()["receives"].values()))
    [sending] = prefill.send(id, prefill.extents(list(extent.tokens), truth))
    cache.commit(extent, verdict := await engine.receive(id, extent, source=prefill.address))
    await sending
    return verdict, engine.stats()["bytes_received"] - before


async def test_a_long_prompt_is_received_and_answered_in_the_blocks_of_its_window():
    truth, tokens = Truth(WINDOWED, 900), prompt(900)
    async with decode_side(WINDOWED, {"full": 64, "window": 4}) as (prefill, engine, cache):
        with pytest.raises(PoolExhausted):
            cache.reserve(tokens[:700], salt=b"")
        with cache.reserve(tokens[:700], salt=b"", trim_windows=True) as extent:
            assert (await receive(prefill, engine, cache, extent, Truth(WINDOWED, 700)))[0].verified
            for position in range(700, 900):
                cache.extend(extent, [tokens[position]])
                compute(cache, extent, truth, position + 1)
                assert held(extent) <= 3
            assert truth.holds(cache.pool, extent)
        assert cache.free_blocks == {"full": 64, "window": 4}
        assert cache.match(tokens, salt=b"") == 896


async def test_a_chunked_prefill_streams_from_the_blocks_of_a_few_windows():
    truth, tokens = Truth(WINDOWED, 900), prompt(900)
    cache = PrefixCache(make_pool(WINDOWED, {"full": 64, "window": 9}))
    async with Engine(cache.pool) as engine, open_side(WINDOWED) as decode:
        with cache.reserve(tokens, salt=b"", trim_windows=True) as extent:
            sending, extents = engine.send("a", extent, ready=0), decode.extents(tokens)
            [receiving] = decode.receive("a", extents, engine.address)
            for end in [*range(50, 900, 50), 900]:
                compute(cache, extent, truth, end)
                sending.advance(end)
            assert (await receiving).verified and (await sending).verified
        assert decode.holds(truth, extents)
        assert cache.free_blocks == {"full": 64, "window": 9}


async def test_a_send_keeps_the_window_that_it_offered_while_its_request_goes_on():
    truth, tokens = Truth(WINDOWED, 300), prompt(300)
    cache = PrefixCache(make_pool(WINDOWED, {"full": 64, "window": 8}))
    async with Engine(cache.pool) as engine, open_side(WINDOWED) as decode:
        with cache.reserve(tokens[:64], salt=b"", trim_windows=True) as extent:
            compute(cache, extent, truth, 64)
            sending, extents = engine.send("a", extent), decode.extents(tokens[:64])
            for position in range(64, 300):
                cache.extend(extent, [tokens[position]])
                compute(cache, extent, truth, position + 1)
            assert (await decode.receive("a", extents, engine.address)[0]).verified
            await sending
        assert decode.holds(truth, extents, 64)
        assert cache.free_blocks == {"full": 64, "window": 8}


@pytest.mark.parametrize("guard", [True, False], ids=["guarded", "unguarded"])
async def test_a_failed_receive_falls_back_to_a_window_that_was_kept_with_the_state(guard, monkeypatch):
    if not guard:
        seam.cache_bugs.the_checkpoints_window_is_trimmed(monkeypatch)
    spec = spec_with(Group("state", "state"), Group("window", "window", 32))
    options = {"faults": FaultPlan({"flip_bit": 1.0}), "max_repairs": 0}
    async with decode_side(spec, **options) as (prefill, engine, cache):
        with cache.reserve(prompt(300), salt=b"", trim_windows=True) as extent:
            for end in 64, 150:  # state is kept only where a block ends
                compute(cache, extent, truth := Truth(spec, 300), end)
            await receive(prefill, engine, cache, extent, truth)
            assert extent.valid_tokens == 64
            assert truth.holds(cache.pool, extent, 64) is guard


def test_a_step_that_wrote_to_holes_is_refused_and_nothing_that_it_may_have_spoilt_is_shared():
    cache = PrefixCache(make_pool(WINDOWED, {"full": 64, "window": 6}))
    with cache.reserve(prompt(500, seed=1), salt=b"", trim_windows=True) as careless:
        with cache.reserve(prompt(48), salt=b"") as victim:
            compute(cache, victim, truth := Truth(WINDOWED, 48), 48)
            cache.pool.views["1.a"][careless.blocks["window"][0]] = 0
            assert not truth.holds(cache.pool, victim)
        with pytest.raises(ValueError, match="call prepare_step"):
            cache.commit_computed(careless, start=0, end=16)
    assert cache.match(prompt(48), salt=b"") == 0


def test_a_full_pool_changes_nothing():
    cache = PrefixCache(make_pool(WINDOWED, {"full": 64, "window": 6}))
    with cache.reserve(prompt(500), salt=b"", trim_windows=True) as extent:
        with pytest.raises(PoolExhausted, match="'window' needs 4 blocks, but 3 of 6"):
            cache.prepare_step(extent, 112)
        with pytest.raises(ValueError, match="not within the extent's 500"):
            cache.prepare_step(extent, 501)
        assert (held(extent), extent.valid_tokens) == (3, 0)
    with pytest.raises(TypeError, match="trim_windows must be True or False"):
        cache.reserve(prompt(5), salt=b"", trim_windows="no")


async def test_a_load_that_ends_before_the_prompt_needs_its_window_prepared(tmp_path):
    store, truth = DiskStore(tmp_path, WINDOWED), Truth(WINDOWED, 200)
    async with decode_side(WINDOWED, {"full": 64, "window": 6}) as (prefill, engine, cache):
        assert (await prefill.send("a", prefill.extents(prompt(200), truth), to=store)[0]).verified
        with cache.reserve(prompt(500), salt=b"", trim_windows=True) as extent:
            cache.commit(extent, verdict := await engine.receive("unprepared", extent, source=store))
            assert (verdict.verified_tokens, "prepare_load" in verdict.detail) == (0, True)
            cache.prepare_load(extent, store.match(extent.tokens, salt=b""))
            cache.commit(extent, await engine.receive("a", extent, source=store))
            assert extent.valid_tokens == 200
            assert truth.holds(cache.pool, extent)


@pytest.mark.parametrize(("num_blocks", "trim_windows"), [(64, False), (64, True), (22, True)])
@pytest.mark.parametrize(
    ("spec", "rows"), [(WINDOWED, 44 + 32), (RECURRENT, 44 + 1), (COMPRESSED, 11 + 32)], ids=["window", "state", "rows"]
)
async def test_a_shared_prefix_is_fetched_once(spec, rows, num_blocks, trim_windows):
    async with decode_side(spec, num_blocks) as (prefill, engine, cache):
        for number in range(4):
            truth = Truth(spec, 300)
            with cache.reserve([*prompt(260), *[number] * 40], salt=b"", trim_windows=trim_windows) as extent:
                assert extent.valid_tokens == 0
                verdict, moved = await receive(prefill, engine, cache, extent, truth)
                assert verdict.verified and truth.holds(cache.pool, extent)
                assert (moved == rows * ROW_BYTES) is (number > 0)


async def test_reused_rows_are_the_requests_own_to_compute_after_a_failed_receive():
    plan = FaultPlan({"flip_bit": 1.0}, limit=0)
    async with decode_side(WINDOWED, faults=plan, max_repairs=0) as (prefill, engine, cache):
        with cache.reserve(prompt(300), salt=b"") as first:
            await receive(prefill, engine, cache, first, truth := Truth(WINDOWED, 300))
        plan.limit, tokens = 1, [*prompt(260), *[1] * 40]
        with cache.reserve(tokens, salt=b"") as extent:
            assert (await receive(prefill, engine, cache, extent, truth))[0].verified_tokens == 0
            Truth(WINDOWED, 300, seed=1).write(cache.pool, extent)  # a step that never ends
        with cache.reserve(tokens, salt=b"") as extent:
            assert (await receive(prefill, engine, cache, extent, truth))[1] == (44 + 32) * ROW_BYTES
            assert truth.holds(cache.pool, extent)


@pytest.mark.parametrize("how", ["other salt", "cleared", "cleared while open"])
async def test_rows_are_reused_only_under_the_same_salt_and_weights(how):
    async with decode_side(WINDOWED) as (prefill, engine, cache):
        with cache.reserve(prompt(300), salt=b"tenant" * (how == "other salt")) as first:
            Truth(WINDOWED, 300, seed=1).write(cache.pool, first)
            cache.commit_computed(first, start=0, end=300)
            if how == "cleared while open":
                cache.clear()
        if how == "cleared":
            cache.clear()
        with cache.reserve([*prompt(10), *prompt(300)[10:]], salt=b"") as extent:
            assert (await receive(prefill, engine, cache, extent, truth := Truth(WINDOWED, 300)))[1] == 332 * ROW_BYTES
            assert truth.holds(cache.pool, extent)


@pytest.mark.parametrize("spec", [SPEC, WINDOWED], ids=["attention", "windowed"])
def test_rejected_drafts_leave_no_block_and_no_key(spec):
    cache, tokens = PrefixCache(make_pool(spec)), prompt(100)
    with cache.reserve(tokens[:30], salt=b"", trim_windows=True) as extent:
        compute(cache, extent, truth := Truth(spec, 100), 30)
        while (valid := extent.valid_tokens) < 100:
            free = cache.free_blocks
            cache.extend(extent, [7] * 40)
            cache.truncate(extent, valid)
            assert cache.free_blocks == free
            cache.extend(extent, [*tokens[valid : valid + 5], *[7] * 40])
            cache.truncate(extent, valid + 5)
            compute(cache, extent, truth, valid + 5)
        assert extent.tokens == tokens
    assert cache.match(tokens, salt=b"") == 96
    assert cache.free_blocks == cache.pool.num_blocks


def test_a_prompt_that_is_cut_and_continued_is_cached_under_its_new_tokens():
    cache, other = PrefixCache(make_pool()), [*prompt(20), *prompt(44, seed=1)]
    with cache.reserve(prompt(200), salt=b"") as extent:
        cache.truncate(extent, 20)
        cache.extend(extent, other[20:])
        cache.commit_computed(extent, start=0, end=64)
    assert (cache.match(other, salt=b""), cache.match(prompt(200), salt=b"")) == (64, 16)


async def test_tokens_that_others_may_rely_on_are_not_dropped():
    async with decode_side(WINDOWED) as (prefill, engine, cache):
        with cache.reserve(prompt(100), salt=b"") as extent:
            before = photograph(cache.pool)
            cache.commit_computed(extent, start=0, end=40)
            with pytest.raises(ValueError, match="40 tokens are committed"):
                cache.truncate(extent, 39)
            sending = engine.send("a", extent, ready=40)
            with pytest.raises(ValueError, match="send of the first 100 tokens is pending"):
                cache.truncate(extent, 50)
            sending.cancel()
            await sending
            assert same(photograph(cache.pool), before)
            receiving = engine.receive("b", extent, source=prefill.address)
            with pytest.raises(ValueError, match="another receive is writing"):
                cache.truncate(extent, 50)
            prefill.send("b", prefill.extents(prompt(100)))
            await receiving
            with pytest.raises(ValueError, match="commit the last receive's verdict"):
                cache.truncate(extent, 50)
            assert len(extent.tokens) == 100


def test_drafts_are_dropped_from_state_only_on_the_hosts_word():
    cache = PrefixCache(make_pool(RECURRENT))
    with cache.reserve(prompt(20), salt=b"") as extent:
        with pytest.raises(ValueError, match="state_restored=True"):
            cache.truncate(extent, 18)
        cache.truncate(extent, 18, state_restored=True)
        assert extent.tokens == prompt(18)


def test_state_that_was_cached_before_its_drafts_were_dropped_is_mended():
    cache, truth = PrefixCache(make_pool(RECURRENT)), Truth(RECURRENT, 40)
    with cache.reserve(prompt(36), salt=b"") as extent:
        truth.write(cache.pool, extent, end=36)
        cache.commit_computed(extent, start=0, end=32)  # too early
        truth.write(cache.pool, extent, end=32)
        cache.truncate(extent, 32, state_restored=True)
    with cache.reserve(prompt(40), salt=b"") as later:
        assert later.valid_tokens == 32
        assert truth.holds(cache.pool, later, 32)


def test_a_pool_that_can_receive_a_prompt_can_compute_it():
    cache, truth = PrefixCache(make_pool(WINDOWED, {"full": 64, "window": 3})), Truth(WINDOWED, 300)
    with cache.reserve(prompt(300), salt=b"", trim_windows=True) as extent:
        for end in [*range(16, 300, 16), 300]:
            compute(cache, extent, truth, end)
        assert truth.holds(cache.pool, extent)
    assert cache.free_blocks == {"full": 64, "window": 3}


@pytest.mark.parametrize("trim_windows", [False, True])
def test_tokens_that_attended_to_a_hole_are_not_admitted(trim_windows):
    cache = PrefixCache(make_pool(WINDOWED))
    with cache.reserve(prompt(160), salt=b"") as first:
        cache.commit_computed(first, start=0, end=160)
    with cache.reserve(prompt(192), salt=b"", trim_windows=trim_windows) as extent:
        assert (extent.valid_tokens, extent.blocks["window"][7]) == (160, -1)
        with pytest.raises(ValueError, match="token 150 would attend to rows"):
            cache.commit_computed(extent, start=150, end=192)
        cache.commit_computed(extent, start=159, end=192)


@pytest.mark.parametrize("reuse_rows", [True, False])
async def test_a_window_models_rows_are_reused_while_their_first_request_is_open(reuse_rows):
    async with decode_side(WINDOWED) as (prefill, engine, cache):
        with cache.reserve(prompt(300), salt=b"") as first:
            await receive(prefill, engine, cache, first, truth := Truth(WINDOWED, 300))
            with cache.reserve([*prompt(260), *[1] * 40], salt=b"", reuse_rows=reuse_rows) as extent:
                _, moved = await receive(prefill, engine, cache, extent, truth)
                assert moved == ((44 if reuse_rows else 300) + 32) * ROW_BYTES
                assert truth.holds(cache.pool, extent)


@pytest.mark.parametrize("num_blocks", [64, 28], ids=["roomy", "full"])
async def test_a_host_may_wipe_its_new_blocks_before_it_receives(num_blocks):
    async with decode_side(WINDOWED, num_blocks) as (prefill, engine, cache):
        for number in range(2):
            with cache.reserve([*prompt(260), *[number] * 40], salt=b"") as extent:
                cache.pool.views["0.a"][extent.blocks["full"]] = 0
                _, moved = await receive(prefill, engine, cache, extent, truth := Truth(WINDOWED, 300))
                assert truth.holds(cache.pool, extent)
                assert (moved < 200 * ROW_BYTES) is (number > 0)


async def test_rows_that_came_with_their_blocks_are_fetched_once_a_step_may_have_written_there():
    async with decode_side(WINDOWED, 19) as (prefill, engine, cache):
        for number in range(2):
            with cache.reserve([*prompt(260), *[number] * 40], salt=b"", trim_windows=True) as extent:
                cache.prepare_step(extent, 16)
                cache.pool.views["0.a"][extent.blocks["full"]] = 0
                await receive(prefill, engine, cache, extent, truth := Truth(WINDOWED, 300))
                assert truth.holds(cache.pool, extent)
