"""PoolExhausted says whether waiting can help, and gives the numbers."""

import pickle
import random

import pytest
from support import RECURRENT, SPEC, WINDOWED, make_pool, prompt

from kvferry.engine import PoolExhausted, PrefixCache


def refusal(call, *arguments, **options):
    with pytest.raises(PoolExhausted) as caught:
        call(*arguments, **options)
    return caught.value


def numbers(error):
    return error.can_fit, error.group, error.needed_blocks, error.held_blocks, error.free_blocks, error.num_blocks


def test_full_for_now_and_never():
    cache = PrefixCache(make_pool(num_blocks=8))
    with cache.reserve(prompt(80), salt=b"") as held:
        cache.commit_computed(held, start=0, end=80)
        now = refusal(cache.reserve, prompt(128, 1), salt=b"")
        shared = refusal(cache.reserve, prompt(129), salt=b"")  # only 4 new blocks, on top of the 5 that it shares
        grown = refusal(cache.extend, held, [0] * 49)
    assert numbers(now) == (True, "full", 8, 0, 3, 8)
    assert numbers(shared) == numbers(grown) == (False, "full", 4, 5, 3, 8)
    assert str(now) == "group 'full' needs 8 blocks, but 3 of 8 are free: the pool is full for now"
    assert str(grown) == "group 'full' needs 4 blocks, but 3 of 8 are free: a request of 9 blocks can never fit"
    copy = pickle.loads(pickle.dumps(grown))
    assert (numbers(copy), str(copy)) == (numbers(grown), str(grown))


def test_a_group_that_can_never_fit_is_named_before_one_that_is_full_for_now():
    cache = PrefixCache(make_pool(WINDOWED, {"full": 8, "window": 4}))
    with cache.reserve(prompt(64), salt=b""):
        assert numbers(refusal(cache.reserve, prompt(80, 1), salt=b"")) == (False, "window", 5, 0, 0, 4)


@pytest.mark.parametrize("trim_windows", [False, True])
@pytest.mark.parametrize("spec", [SPEC, WINDOWED, RECURRENT], ids=["full", "window", "state"])
def test_can_fit_says_whether_the_call_succeeds_once_the_others_have_gone(spec, trim_windows):
    rng, seen = random.Random(0), set()
    for _ in range(150):
        cache = PrefixCache(make_pool(spec, {group.name: rng.randint(3, 8) for group in spec.groups}))
        extents = []

        def reserve(length, seed, cache=cache, extents=extents):
            extents.append(cache.reserve(prompt(length, seed), salt=b"", trim_windows=trim_windows))

        try:
            while True:
                own, call = None, (reserve, rng.randint(1, 90), len(extents))
                if extents and rng.random() < 0.6:
                    own = rng.choice(extents)
                    call = rng.choice([(cache.extend, own, [0] * 30), (cache.prepare_step, own, len(own.tokens))])
                call[0](*call[1:])
        except PoolExhausted as error:
            can_fit = error.can_fit
        seen.add(can_fit)
        for extent in extents:
            if extent is not own:
                extent.release()
        if can_fit:
            call[0](*call[1:])
        else:
            assert not refusal(*call).can_fit
    assert seen == {False, True}
