"""One fetch over host memory, a disk and a bucket."""

import pytest
from oracle import Truth
from seam.store import memory_of
from store.store_support import files, flip, match, save
from support import SPEC, agreed, open_side, prompt

from kvferry.engine import DiskStore, MemoryStore


@pytest.mark.parametrize("tp", [1, 2])
async def test_each_tier_goes_on_from_a_flipped_bit_in_the_one_before(bucket, tmp_path, tp):
    ram, disk, objects = MemoryStore(SPEC, max_bytes=1 << 20), DiskStore(tmp_path, SPEC), bucket.store()
    async with open_side() as writer, open_side(tp=tp) as reader:
        await save(writer, ram, 32)
        third_entry = ram.stats()["bytes"]
        for store, length in (ram, 64), (disk, 128), (objects, 160), (objects, 176):
            await save(writer, store, length)
        memory_of(ram)[third_entry + 1000] ^= 1
        flip(files(tmp_path, 96)[0], -1)
        bucket.change(bucket.segment(176), lambda data: [*data[:-1], data[-1] ^ 1])
        extents = reader.extents(prompt(176))
        ranks = zip(reader.engines, extents, strict=True)
        verdict = await agreed([engine.fetch("a", extent, sources=[ram, disk, objects]) for engine, extent in ranks])
        assert (verdict.reason, verdict.verified_tokens) == ("miss", 160)
        assert reader.holds(Truth(SPEC, 176), extents, 160)
        used = reader.engines[-1].stats()["sources"]  # each flip is in the last head
    assert [used[store.address]["tokens"] for store in (ram, disk, objects)] == [32, 48, 80]
    assert [match(store, 176) for store in (ram, disk, objects)] == [32, 80, 160]
