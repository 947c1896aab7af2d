"""A pool in shared memory stays shared after a fork, so only one process may keep KV in it."""

import pytest
from oracle import Truth
from support import SPEC, make_extent, make_pool, prompt
from test_host_process import in_child

from kvferry.engine import BlockingEngine, KVPool, PrefixCache

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def compute(cache, seed):
    with cache.reserve(prompt(64, seed), salt=b"") as extent:
        Truth(SPEC, 64, seed).write(cache.pool, extent)
        cache.commit_computed(extent, start=0, end=64)
    return "computed"


def receive(cache, seed):
    source = make_pool()
    with BlockingEngine(source) as prefill, BlockingEngine(cache.pool) as decode:
        prefill.send("a", make_extent(source, prompt(64, seed)))
        return decode.receive("a", make_extent(cache.pool, prompt(64, seed)), source=prefill.address).result()


def shared_by_torch(**options):
    views = {name: view.clone().share_memory_() for name, view in make_pool(**options).views.items()}
    return KVPool.wrap(SPEC, views)


def is_intact(cache, seed):
    with cache.reserve(prompt(49, seed), salt=b"") as extent:
        return extent.valid_tokens == 48 and Truth(SPEC, 64, seed).holds(cache.pool, extent, 48)


@pytest.mark.parametrize("fill", [compute, receive])
@pytest.mark.parametrize("make", [make_pool, shared_by_torch])
def test_a_child_cannot_fill_its_parents_pool(make, fill):
    compute(cache := PrefixCache(make(num_blocks=4)), seed=1)
    answer = in_child(lambda: fill(cache, seed=2))
    assert is_intact(cache, seed=1)
    assert "shared with another process since a fork" in answer


def test_a_child_has_its_own_copy_of_private_tensors():
    compute(cache := PrefixCache(make_pool(num_blocks=4, wrapped=True)), seed=1)
    assert in_child(lambda: compute(cache, seed=2)) == "'computed'"
    assert is_intact(cache, seed=1)


def test_a_pool_that_the_parent_only_made_serves_one_child_after_another():
    cache = PrefixCache(make_pool(num_blocks=4))
    for seed in range(2):
        assert in_child(lambda seed=seed: (compute(cache, seed), is_intact(cache, seed))) == "('computed', True)"
