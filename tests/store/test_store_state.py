"""A save keeps recurrent state as it was at the call, although prefill goes on."""

import pytest
from oracle import Truth
from support import RECURRENT, make_extent, make_pool, prompt, spec_with

from kvferry.engine import DiskStore, Engine, Extent, Group, PrefixCache

PACKED = spec_with(Group("packed", "opaque", 8), Group("state", "state"))


@pytest.mark.parametrize("spec", [RECURRENT, PACKED], ids=["full", "opaque"])
@pytest.mark.parametrize("saved", [32, 43])
@pytest.mark.parametrize("form", ["reserved", "plain", "prefix only"])
async def test_prefill_goes_on_while_a_save_is_pending(tmp_path, spec, saved, form):
    reserved = form == "reserved"
    cache, store, truth = PrefixCache(make_pool(spec)), DiskStore(tmp_path, spec), Truth(spec, 100)
    async with Engine(cache.pool) as saver, Engine(make_pool(spec)) as loader:
        extent = (
            cache.reserve(prompt(100), salt=b"")
            if reserved
            else make_extent(cache.pool, prompt(100), valid_tokens=saved)
        )
        truth.write(cache.pool, extent, 0, saved)
        if reserved:
            cache.commit_computed(extent, start=0, end=saved)
        save = saver.send(
            "save", Extent(prompt(100)[:saved], extent.blocks, salt=b"") if form == "prefix only" else extent, to=store
        )
        Truth(spec, 100, seed=1).write(cache.pool, extent, saved, 100)
        assert (await save).verified
        verdict = await loader.receive("load", loaded := make_extent(loader.pool, prompt(100)), source=store)
        assert verdict.verified_tokens == saved
        assert truth.holds(loader.pool, loaded, saved)
