"""A store's lookup does no more work than its job."""

from support import spec_with
from work_meter import metered

from kvferry.engine import DiskStore, Engine, Extent, Group, KVPool


async def test_a_match_that_finds_no_whole_window_is_linear(tmp_path):
    async def calls(blocks):
        spec, tokens = spec_with(Group("full"), Group("window", "window", 12 * blocks)), list(range(16 * blocks))
        store = DiskStore(tmp_path, spec)
        async with Engine(KVPool.allocate(spec, blocks)) as engine:
            extent = Extent(
                tokens, {"full": range(blocks), "window": [-1] * (blocks // 4) + [*range(blocks * 3 // 4)]}, salt=b""
            )
            assert await engine.send("a", extent, to=store)
        assert store.match(tokens, salt=b"") == len(tokens)
        with metered() as spent:
            assert store.match([*tokens[:-1], 7], salt=b"") == 0
        return spent.calls

    assert await calls(200) < 15 * await calls(20)
