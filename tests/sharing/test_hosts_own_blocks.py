"""A host with its own block manager shares its blocks, and asks peers before it allocates any."""

import asyncio
import socket

import pytest
from sharing_support import TOKENS, flip, open_instance, truth_of
from support import RECURRENT, SPEC, WINDOWED, make_extent, make_pool, prompt, until
from tiers.tier_servers import valkey_server

from kvferry.engine import BlockingEngine, Directory, DiskStore, Engine, Extent, PeerLookups, PrefixCache, SharedBlocks

SECRET = "a secret that is long enough"


def computed(pool, tokens=TOKENS):
    extent = make_extent(pool, tokens)
    truth_of(pool.spec, tokens).write(pool, extent)
    return extent


async def fetched(asker, address):
    for cache in asker.caches:
        cache.clear()
    return (await asker.fetch(TOKENS, [address])).verified_tokens


def ask(lookups, sources, **options):
    options = {"salt": b"", "block_tokens": 16} | options
    return asyncio.wrap_future(lookups.start(SPEC, TOKENS, sources=sources, **options))


@pytest.mark.parametrize(
    ("spec", "left"), [(SPEC, 96), (WINDOWED, 96), (RECURRENT, 0)], ids=["full", "window", "state"]
)
async def test_blocks_are_shared_from_add_until_remove_or_clear(spec, left):
    shared, group = SharedBlocks(make_pool(spec)), spec.groups[0].name
    with BlockingEngine(shared.pool, share=shared) as host:
        async with open_instance(spec, 2) as asker:
            extent = computed(shared.pool)
            assert await fetched(asker, host.address) == 0
            shared.add(extent)
            assert await fetched(asker, host.address) == 160
            shared.remove({group: [extent.table(group)[6]]})
            assert await fetched(asker, host.address) == left
            shared.add(extent)
            assert await fetched(asker, host.address) == 160
            shared.clear()
            assert await fetched(asker, host.address) == 0
            shared.add(extent)
            host.change_weights("tiny@2")
            host.change_weights(spec.model)
            shared.add(extent)  # it is from before the change
            assert await fetched(asker, host.address) == 0


async def test_a_stale_block_only_fails_its_digests_even_if_it_is_added_again(tmp_path):
    shared = SharedBlocks(make_pool())
    async with Engine(shared.pool, share=shared) as host, open_instance() as asker:
        shared.add(extent := computed(shared.pool))
        assert await fetched(asker, host.address) == 160
        flip(shared.pool, extent.blocks[5])
        shared.add(extent)
        assert await fetched(asker, host.address) == 80
        assert (await host.send("a", extent, to=DiskStore(tmp_path, SPEC))).reason == "content"
        assert await host.send("b", computed(shared.pool, prompt(160, 1)), to=DiskStore(tmp_path, SPEC))


async def test_what_a_host_fetches_is_shared_with_the_digests_that_it_came_with():
    shared = SharedBlocks(make_pool())
    async with Engine(shared.pool, share=shared) as host, open_instance() as peer, open_instance() as asker:
        peer.compute(TOKENS)
        extent = make_extent(shared.pool, TOKENS)
        assert await host.fetch("a", extent, sources=[peer.address])
        flip(shared.pool, extent.blocks[8])
        assert await fetched(asker, host.address) == 128
        await host.fetch("b", make_extent(shared.pool, prompt(160, 1)), sources=[])  # it may write the same blocks
        assert await fetched(asker, host.address) == 0


async def test_a_peer_need_not_hold_the_tokens_that_the_asker_has():
    shared = SharedBlocks(make_pool())
    async with Engine(shared.pool, share=shared) as host, open_instance() as asker:
        shared.add(Extent(TOKENS, [-1, -1, *computed(shared.pool).blocks[2:]], salt=b""))
        assert await fetched(asker, host.address) == 0
        asker.compute(TOKENS[:32])
        assert await asker.fetch(TOKENS, [host.address])


def test_mistakes_are_refused():
    shared = SharedBlocks(make_pool())
    with pytest.raises(ValueError, match="64 is out of range"):
        shared.add(Extent(TOKENS[:32], [0, 64], salt=b""))
    with pytest.raises(ValueError, match="from a PrefixCache"):
        shared.add(PrefixCache(shared.pool).reserve(TOKENS, salt=b""))
    with pytest.raises(ValueError, match="nameless"):
        shared.remove({"nameless": [1]})


async def test_a_scheduler_asks_peers_without_an_engine(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent, PeerLookups(secret=SECRET, timeout_s=1) as lookups:
        async with (
            open_instance(tp=2, transport="tcp", secret=SECRET) as short,
            open_instance(transport="tcp", secret=SECRET) as long,
            open_instance(transport="tcp", secret=SECRET[::-1]) as other,
        ):
            for each, tokens in (short, 48), (long, 112), (other, 160):
                each.compute(TOKENS[:tokens])
            trouble = [f"tcp://127.0.0.1:{silent.getsockname()[1]}", f"ipc://{tmp_path}/nobody", other.address]
            sources = [*trouble, short.address, long.address]
            assert await ask(lookups, sources) == (112, [long.address, short.address])
            assert await ask(lookups, sources, have=50, block_tokens=32) == (96, [long.address])
            assert await ask(lookups, sources, salt=b"other") == (0, [])
            await long.close()
            assert await ask(lookups, sources) == (48, [short.address])
    with pytest.raises(RuntimeError, match="closed"):
        await ask(lookups, [])


async def test_a_scheduler_asks_a_directory(tmp_path):
    with valkey_server(tmp_path) as server, PeerLookups(timeout_s=5) as lookups:
        async with open_instance(directory=(directory := Directory(server.url))) as peer, asyncio.timeout(10):
            peer.compute(TOKENS[:112])
            while not (found := await ask(lookups, [directory])).peers:
                await asyncio.sleep(0.01)
            assert found == (112, [peer.address])


async def test_blocks_may_be_overwritten_once_their_recording_is_done():
    shared = SharedBlocks(make_pool())
    extent = computed(shared.pool)
    assert shared.add(extent).done()  # no engine could record them, so they are not shared
    async with Engine(shared.pool, share=shared) as host, open_instance() as asker:
        assert await fetched(asker, host.address) == 0
        recordings = shared.add(extent), shared.add(extent)
        assert not any(each.done() for each in recordings)
        await until(recordings[1].done)
        flip(shared.pool, extent.blocks[9])
        assert await fetched(asker, host.address) == 144
        recording = shared.add(computed(shared.pool, prompt(160, 1)))
        shared.clear()
        assert recording.done()
