"""The prefix cache on its own: sharing, eviction, and groups that are not plain attention."""

import random

import pytest
import torch
from oracle import Truth
from support import RECURRENT, SPEC, WINDOWED, make_pool, prompt, spec_with

from kvferry.engine import Group, KVPool, PoolExhausted, PrefixCache


def fill(cache, tokens, truth=None, salt=b""):
    with cache.reserve(tokens, salt=salt) as extent:
        if truth is not None:
            truth.write(cache.pool, extent, extent.valid_tokens, len(tokens))
        cache.commit_computed(extent, start=extent.valid_tokens, end=len(tokens))
    return extent


def test_a_pool_serves_one_cache_at_a_time():
    first = PrefixCache(make_pool())
    second = PrefixCache(first.pool)
    fill(first, prompt(40))
    with first.reserve(prompt(40), salt=b""), pytest.raises(RuntimeError, match="another PrefixCache"):
        second.reserve(prompt(40, 1), salt=b"")
    assert first.match(prompt(40), salt=b"") == 32
    fill(second, prompt(40, 1))
    assert first.match(prompt(40), salt=b"") == 0
    fill(first, prompt(40))
    assert second.match(prompt(40, 1), salt=b"") == 0


def test_only_full_blocks_are_shared_and_the_last_tokens_block_stays_private():
    cache = PrefixCache(make_pool())
    first = fill(cache, prompt(40))
    assert [cache.match(prompt(length), salt=b"") for length in (0, 15, 16, 32, 40, 90)] == [0, 0, 16, 32, 32, 32]
    with cache.reserve(prompt(32), salt=b"") as extent:
        assert (extent.valid_tokens, extent.blocks[0]) == (16, first.blocks[0])
        assert extent.blocks[1] != first.blocks[1]


def test_the_salt_and_every_earlier_token_are_part_of_the_key():
    cache = PrefixCache(make_pool())
    fill(cache, prompt(48), salt=b"tenant")
    assert cache.match(prompt(48), salt=b"tenant") == 48
    assert cache.match(prompt(48), salt=b"") == cache.match([7, *prompt(48)[1:]], salt=b"tenant") == 0
    assert cache.match(prompt(48)[16:], salt=b"tenant") == 0
    with pytest.raises(TypeError, match="salt must be bytes"):
        cache.reserve(prompt(48), salt="tenant")


def test_the_first_commit_of_a_prefix_wins():
    cache = PrefixCache(make_pool())
    with cache.reserve(prompt(33), salt=b"") as loser, cache.reserve(prompt(33), salt=b"") as winner:
        cache.commit_computed(winner, start=0, end=33)
        cache.commit_computed(loser, start=0, end=33)
    with cache.reserve(prompt(33), salt=b"") as extent:
        assert extent.blocks[:2] == winner.blocks[:2]
    assert cache.free_blocks == 64


def test_eviction_takes_the_tail_of_the_least_recently_used_prefix():
    cache = PrefixCache(make_pool(num_blocks=7))
    old, new = prompt(48, seed=1), prompt(48, seed=2)
    fill(cache, new)
    fill(cache, old)
    fill(cache, [*new, 0])
    with cache.reserve(prompt(48, seed=3), salt=b""):
        assert (cache.match(old, salt=b""), cache.match(new, salt=b"")) == (16, 48)


def test_an_exhausted_pool_changes_nothing():
    cache = PrefixCache(make_pool(num_blocks=4))
    fill(cache, prompt(32))
    with pytest.raises(PoolExhausted, match="needs 5 blocks, but 4 of 4"):
        cache.reserve(prompt(65), salt=b"")
    assert (cache.match(prompt(32), salt=b""), cache.free_blocks) == (32, 4)
    with cache.reserve(prompt(64), salt=b"") as extent:
        with pytest.raises(PoolExhausted):
            cache.extend(extent, [1])
        assert (len(extent.tokens), len(extent.blocks), cache.free_blocks) == (64, 4, 0)


def test_what_was_reserved_before_a_clear_is_not_shared_after_it():
    cache = PrefixCache(make_pool())
    fill(cache, prompt(32))
    with cache.reserve(prompt(64), salt=b"") as extent:
        cache.clear()
        fill(cache, prompt(32))
        cache.commit_computed(extent, start=32, end=64)
    assert (cache.match(prompt(64), salt=b""), cache.free_blocks) == (32, 64)


def test_state_is_a_hit_only_where_it_was_committed_and_is_copied_both_ways():
    cache, truth = PrefixCache(make_pool(RECURRENT)), Truth(RECURRENT, 90)
    with cache.reserve(prompt(70), salt=b"") as extent:
        for start, end in (0, 32), (32, 70):
            truth.write(cache.pool, extent, start, end)
            cache.commit_computed(extent, start=start, end=end)
        with pytest.raises(ValueError, match="valid at token 70 only"):
            cache.commit_computed(extent, start=32, end=70)
    assert [cache.match(prompt(length), salt=b"") for length in (31, 32, 90)] == [0, 32, 32]
    for _ in range(2):
        with cache.reserve(prompt(90), salt=b"") as extent:
            assert truth.holds(cache.pool, extent, 32)
            truth.write(cache.pool, extent, 32, 90)


def test_a_hit_needs_its_window_and_pins_no_more_of_it():
    cache = PrefixCache(make_pool(WINDOWED, {"full": 32, "window": 8}))
    fill(cache, prompt(96))
    with cache.reserve(prompt(100), salt=b"") as extent:
        assert extent.valid_tokens == 96
        assert extent.blocks["window"][:4] == [-1] * 4
    fill(cache, prompt(128, seed=1))
    assert cache.match(prompt(100), salt=b"") == 0, "its full-attention blocks are all still there"


def test_groups_that_alias_memory_never_get_the_same_block():
    memory = {role: torch.randn(6, 16, 4, width, dtype=torch.float16) for role, width in (("a", 8), ("b", 3))}
    cache = PrefixCache(KVPool.wrap(WINDOWED, {f"{n}.{role}": view for n in (0, 1) for role, view in memory.items()}))
    with cache.reserve(prompt(48), salt=b"") as extent:
        assert sorted(extent.blocks["full"] + extent.blocks["window"]) == list(range(6))
    with pytest.raises(PoolExhausted):
        cache.reserve(prompt(49), salt=b"")


MIXED = spec_with(Group("window", "window", 10), Group("compressed", "compressed", 4), Group("state", "state"))


@pytest.mark.parametrize("spec", [SPEC, WINDOWED, RECURRENT, MIXED])
def test_under_churn_every_hit_holds_the_right_bytes(spec):
    rng, open_extents, hits = random.Random(0), [], 0
    sizes = {group.name: size for group, size in zip(spec.groups, (4, 8, 4), strict=False)}
    cache = PrefixCache(make_pool(spec, 30, sizes))
    for _ in range(200):
        if open_extents and rng.random() < 0.5:
            open_extents.pop(rng.randrange(len(open_extents))).release()
            continue
        seed, length = rng.randrange(4), rng.choice([8, 16, 21, 32, 43])
        truth = Truth(spec, length, seed)
        try:
            extent = cache.reserve(prompt(length, seed), salt=b"")
        except PoolExhausted:
            continue
        open_extents.append(extent)
        hits += extent.valid_tokens > 0
        assert truth.holds(cache.pool, extent, extent.valid_tokens)
        end = rng.choice([length, max(extent.valid_tokens, length - length % 8)])
        truth.write(cache.pool, extent, extent.valid_tokens, end)
        cache.commit_computed(extent, start=extent.valid_tokens, end=end)
    for extent in open_extents:
        extent.release()
    assert hits > 10
    assert cache.free_blocks == cache.pool.num_blocks
