"""A fetch gets the longest prefix that its sources hold, and nothing that it should not."""

import random

import pytest
from fleet import TOKENS, open_instance
from support import RECURRENT, SPEC, WINDOWED, spec_with

from kvferry.engine import DiskStore, Group

HYBRID = spec_with(Group("packed", "opaque", 8), Group("small", "compressed", 4), Group("window", "window", 32))


@pytest.mark.parametrize("seed", range(12))
async def test_a_prefix_crosses_any_sharding_and_block_size(seed):
    rng = random.Random(seed)
    spec, transport = (SPEC, WINDOWED, RECURRENT, HYBRID)[seed % 4], rng.choice(["shm", "tcp"])

    def side():
        tp, stages = rng.choice([(1, None), (2, None), (3, None), (1, [[0], range(1, spec.layers)])])
        pool = {"block_tokens": rng.choice([8, 16, 32]), "wrapped": rng.random() < 0.3}
        return open_instance(spec, tp, stages, pool=pool, transport=transport, chunk_bytes=rng.choice([3000, None]))

    async with side() as first, side() as second, side() as third:
        first.compute(TOKENS[:128])
        second.compute(TOKENS[: rng.choice([8, 24, 40])])
        verdict = await second.fetch(TOKENS, [first.address])
        assert (verdict.reason, verdict.verified_tokens, verdict.repairs) == ("miss", 128, 0)
        verdict = await third.fetch(TOKENS[:128], [second.address])  # what was fetched is shared in turn
        assert (verdict.verified, verdict.repairs) == (True, 0)
        for each in first, second, third:
            assert (await each.scrub()).dropped_blocks == 0


@pytest.mark.parametrize("spec", [SPEC, WINDOWED, RECURRENT], ids=["full", "window", "state"])
async def test_each_part_comes_from_the_first_source_that_has_it(spec, tmp_path):
    disk = DiskStore(tmp_path, spec)
    async with open_instance(spec) as short, open_instance(spec) as long, open_instance(spec, 2) as asker:
        short.compute(TOKENS[:32])
        for length in 96, 160:
            long.compute(TOKENS[:length])
        assert await long.save(TOKENS[:96], disk)
        assert await asker.fetch(TOKENS, [short.address, disk, long.address, short.address, asker.address])
        sources = asker.engines[1].stats()["sources"]
        assert {name: each["tokens"] for name, each in sources.items()} == {
            short.address: 32,
            disk.address: 64,
            long.address: 64,
        }
        assert asker.match(TOKENS) == 160
        assert (await asker.scrub()).dropped_blocks == 0
