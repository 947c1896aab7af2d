"""A fetch gets the longest prefix that its sources hold, and nothing that it should not."""

import asyncio
import itertools
import random
import socket
import threading

import msgspec
import pytest
import seam.bugs
import seam.copies
import seam.limits
import seam.state
from oracle import photograph, same
from prometheus_client import CollectorRegistry
from sharing_support import TOKENS, flip, open_instance, truth_of
from support import BLOCK_BYTES, RECURRENT, SPEC, WINDOWED, make_pool, prompt, spec_with, until
from tiers.tier_servers import valkey_server

from kvferry.engine import BlockingEngine, Directory, DiskStore, Engine, Group, MemoryStore, Metrics, PrefixCache
from kvferry.engine.extent import Prompt
from kvferry.transport.faults import FaultPlan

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


async def test_a_source_that_is_not_needed_is_not_asked(tmp_path):
    ram, disk = MemoryStore(SPEC, max_bytes=1 << 20), DiskStore(tmp_path, SPEC)
    async with open_instance() as peer, open_instance() as asker:
        peer.compute(TOKENS)
        assert await peer.save(TOKENS, ram)
        assert await asker.fetch(TOKENS, [ram, peer.address, disk])
        stats = asker.engines[0].stats()
        assert (list(stats["sources"]), stats["peers"].get(peer.address)) == ([ram.address], None)


async def test_a_fetch_without_a_hit_is_a_miss_that_names_the_trouble_and_writes_nothing(tmp_path):
    other = SPEC.with_model("tiny@2")
    async with (
        open_instance() as asker,
        open_instance() as salted,
        open_instance(share=False) as private,
        open_instance(other) as newer,
        open_instance(WINDOWED) as unlike,
    ):
        salted.compute(TOKENS, b"tenant")
        for each in private, newer, unlike:
            each.compute(TOKENS)
        asker.compute(TOKENS[:20])
        before, nobody = photograph(asker.pools[0]), f"ipc://{tmp_path}/nobody"
        peers = [each.address for each in (salted, private, newer, unlike)]
        for sources in [], [nobody, *peers, DiskStore(tmp_path / "disk", other)]:
            verdict = await asker.fetch(TOKENS, sources)
            assert (verdict.reason, verdict.verified_tokens) == ("miss", 16)
        for trouble in "refuses connections", f"{private.address}: it shares nothing", "it has another model":
            assert trouble in verdict.detail
        assert same(before, photograph(asker.pools[0]))
        assert (await asker.fetch(TOKENS, peers, b"tenant")).verified


async def test_a_peer_that_lacks_a_prefix_learns_no_key_and_cannot_read_it(monkeypatch):
    async with open_instance() as asker, open_instance() as curious, open_instance() as holder:
        holder.compute(TOKENS, b"secret")
        sent = seam.bugs.record_messages(monkeypatch)
        await asker.fetch(TOKENS, [curious.address], b"secret")
        heard = b"".join(each for message in sent for each in msgspec.structs.astuple(message) if type(each) is bytes)
        keys = list(Prompt(TOKENS, b"secret").keys(range(16, 161, 16)))
        assert all(key[:16] in heard and key[16:] not in heard for key in keys)
        assert b"secret" not in heard
        seam.bugs.read_by_tags(monkeypatch)
        assert (await curious.fetch(TOKENS, [holder.address], b"secret")).verified_tokens == 0
        assert holder.stat("bytes_sent") == 0


@pytest.mark.parametrize("change", ["clear", "weights"])
@pytest.mark.parametrize("during", [False, True], ids=["before", "during"])
async def test_nothing_is_shared_from_before_a_clear_or_new_weights(change, during, monkeypatch):
    def forget():
        if not changed:
            changed.append(True)
            peer.caches[0].clear() if change == "clear" else peer.engines[0].change_weights("new")

    changed = []
    seam.copies.before_read(monkeypatch, forget)
    options = {"chunk_bytes": BLOCK_BYTES, "transport": "tcp"}
    async with open_instance(**options) as peer, open_instance(**options) as asker:
        peer.compute(TOKENS)
        if not during:
            forget()
        verdict = await asker.fetch(TOKENS, [peer.address])
        assert verdict.verified_tokens <= (48 if during else 0)  # what was on its way
        assert not any(seam.state.holdings(peer.engines[0]).values())


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_a_block_that_is_evicted_during_a_read_is_a_miss_and_not_damage(transport, monkeypatch):
    def evict():
        if peer.match(TOKENS):
            peer.compute(prompt(160, seed=1))

    seam.copies.before_read(monkeypatch, evict)
    options = {"chunk_bytes": BLOCK_BYTES, "transport": transport}
    async with (
        open_instance(pool={"num_blocks": 10}, **options) as peer,
        open_instance(**options) as spare,
        open_instance(**options) as asker,
    ):
        for each in peer, spare:
            each.compute(TOKENS)
        assert await asker.fetch(TOKENS, [peer.address, spare.address])
        assert peer.stat("blocks_evicted_in_read") > 0 == peer.stat("blocks_damaged")
        assert asker.engines[0].stats()["sources"][peer.address]["bad_blocks"] == 0
        assert (await peer.scrub()) == (10, 0)


async def test_silent_peers_cost_one_wait_together_and_then_none():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        silent = [f"tcp://127.0.0.1:{each.getsockname()[1]}" for each in (one, other)]
        async with open_instance() as peer, open_instance(source_timeout_s=1) as asker:
            reports = []
            asker.engines[0].observe(reports.append)
            for seed in range(2):
                peer.compute(prompt(32, seed))
                assert await asker.fetch(prompt(32, seed), [*silent, peer.address])
            assert [[use.failed for use in report.sources] for report in reports] == [[True, True, False]] * 2
            assert reports[0].sources[0].seconds >= 1
            assert [use.seconds for use in (reports[0].sources[1], *reports[1].sources[:2])] == [0, 0, 0]


async def test_a_peer_that_stalls_in_mid_read_is_left_for_the_next(monkeypatch):
    def stall(role, id, row):
        if row == 64 and not stalled:
            stalled.append(row)
            go_on.wait(20)

    stalled, go_on = [], threading.Event()
    seam.copies.copy_on_the_thread(monkeypatch)
    options = {"chunk_bytes": BLOCK_BYTES, "transport": "tcp", "source_timeout_s": 1}
    async with open_instance(**options) as slow, open_instance(**options) as spare, open_instance(**options) as asker:
        for each in slow, spare:
            each.compute(TOKENS)
        seam.copies.before_copy(monkeypatch, "gather", stall)
        try:
            assert await asker.fetch(TOKENS, [slow.address, spare.address])
        finally:
            go_on.set()
        sources = asker.engines[0].stats()["sources"]
        assert [(each["tokens"], each["failures"]) for each in sources.values()] == [(64, 1), (96, 0)]
        await until(lambda: not any(seam.state.holdings(slow.engines[0]).values()))


async def test_a_peer_is_found_again_as_soon_as_it_has_restarted(tmp_path):
    address = f"ipc://{tmp_path}/peer"
    async with open_instance() as asker:
        for seed in range(2):
            assert (await asker.fetch(prompt(32, seed), [address])).verified_tokens == 0
            async with open_instance(listen=address) as peer:
                peer.compute(prompt(32, seed))
                assert await asker.fetch(prompt(32, seed), [address])


@pytest.mark.parametrize("guarded", [True, False])
async def test_a_stray_write_over_an_earlier_sources_part_is_found(guarded, monkeypatch):
    if not guarded:
        seam.bugs.trust_earlier_parts(monkeypatch)
    async with open_instance() as short, open_instance() as long, open_instance() as asker:
        short.compute(TOKENS[:32])
        long.compute(TOKENS)
        with asker.reserved(TOKENS) as [extent]:
            seam.copies.misdirect_one_write(monkeypatch, 32, extent.blocks[1])
            assert await asker.engines[0].fetch("a", extent, sources=[short.address, long.address])
            assert truth_of(SPEC, TOKENS).holds(asker.pools[0], extent) == guarded


async def test_faults_on_the_way_are_repaired_and_leave_right_digests():
    faults = FaultPlan({"flip_bit": 0.1, "skip": 0.1, "duplicate": 0.1}, seed=3)
    options = {"chunk_bytes": BLOCK_BYTES // 2, "max_repairs": 9}
    async with open_instance(**options) as peer, open_instance(faults=faults, **options) as asker:
        peer.compute(TOKENS)
        verdict = await asker.fetch(TOKENS, [peer.address])
        assert verdict.verified and verdict.repairs
        assert await asker.scrub() == (10, 0)


async def test_one_ranks_cancel_ends_it_on_all():
    async def cancel(handles):
        handles[1].cancel()

    async with open_instance() as peer, open_instance(tp=2) as asker:
        peer.compute(TOKENS)
        verdict = await asker.fetch(TOKENS, [peer.address], meanwhile=cancel)
        assert (verdict.reason, verdict.verified_tokens) == ("cancelled", 0)
        engines = peer.engines + asker.engines
        await until(lambda: not any(n for each in engines for n in seam.state.holdings(each).values()))


async def test_idle_peers_are_let_go(monkeypatch):
    seam.limits.lower(monkeypatch, MAX_IDLE_PEERS=1)
    async with open_instance() as one, open_instance() as other, open_instance() as asker:
        for each in one, other:
            await asker.fetch(TOKENS, [each.address])
        await until(lambda: list(asker.engines[0].stats()["peers"]) == [other.address])


async def test_a_directory_leads_to_the_holder_until_it_evicts_clears_or_the_server_stops(tmp_path):
    def hits():
        return asker.engines[0].stats()["sources"].get(directory.address, {"hits": 0})["hits"]

    async def eventually(tokens, count):
        async with asyncio.timeout(10):
            while True:
                for cache in asker.caches:
                    cache.clear()
                before, verdict = hits(), await asker.fetch(tokens, [directory])
                if (verdict.verified_tokens, hits() > before) == (count, count > 0):
                    return

    with valkey_server(tmp_path) as server:
        directory, long = Directory(server.url, timeout_s=5), prompt(1000, seed=1)
        async with open_instance(tp=2, directory=directory) as peer, open_instance(tp=2) as asker:
            peer.compute(TOKENS[:50])
            await eventually(TOKENS, 48)
            peer.compute(long)
            await eventually(TOKENS, 16)
            await eventually(long, 992)
            peer.compute(prompt(1024, seed=2))
            await eventually(long, 0)
            await eventually(prompt(1024, seed=2), 1024)
            for cache in peer.caches:
                cache.clear()
            await eventually(prompt(1024, seed=2), 0)
            peer.compute(TOKENS)
            server.stop()
            assert await asker.fetch(TOKENS, [directory, peer.address])


def test_a_blocking_engine_shares_fetches_and_scrubs():
    caches = [PrefixCache(make_pool()) for _ in range(2)]
    with BlockingEngine(caches[0].pool, share=caches[0]) as peer, BlockingEngine(caches[1].pool) as engine:
        with caches[0].reserve(TOKENS, salt=b"") as extent:
            truth_of(SPEC, TOKENS).write(peer.pool, extent)
            caches[0].commit_computed(extent, start=0, end=160)
        with caches[1].reserve(TOKENS, salt=b"") as extent:
            caches[1].commit(extent, engine.fetch("a", extent, sources=[peer.address]).result(20))
            assert extent.valid_tokens == 160 and truth_of(SPEC, TOKENS).holds(engine.pool, extent)
        flip(engine.pool, extent.blocks[7])
        assert (engine.scrub(caches[1]), caches[1].match(TOKENS, salt=b"")) == ((10, 3), 112)
    with pytest.raises(RuntimeError, match="closed"):
        engine.scrub(caches[1])


async def test_metrics_are_by_source():
    registry = CollectorRegistry()
    async with open_instance() as bad, open_instance() as good, open_instance() as asker:
        Metrics(registry).watch(asker.engines[0])
        blocks = bad.compute(TOKENS)
        good.compute(TOKENS)
        await bad.scrub()
        flip(bad.pools[0], blocks[3])
        await asker.fetch(TOKENS, [bad.address, good.address])

        def both(name):
            labels = [{"engine": "main", "source": each.address} for each in (bad, good)]
            return [registry.get_sample_value(f"kvferry_source_{name}_total", each) for each in labels]

        assert [both(name) for name in ("asks", "hits", "tokens", "bad_blocks")] == [[1, 1], [1, 1], [48, 112], [1, 0]]
        assert both("bytes") == [3 * BLOCK_BYTES, 7 * BLOCK_BYTES]
        assert min(both("seconds")) > 0


async def test_mistakes_are_refused_and_change_nothing():
    async with open_instance() as asker:
        [engine], [cache] = asker.engines, asker.caches
        with asker.reserved(TOKENS) as [extent]:
            for sources, error, text in [
                (asker.address, TypeError, "is a list"),
                ([7], TypeError, "not a int"),
                (["nowhere"], ValueError, "nowhere"),
                (itertools.repeat(asker.address), ValueError, "at most 1024"),
            ]:
                with pytest.raises(error, match=text):
                    engine.fetch("a", extent, sources=sources)
            assert (await engine.fetch("a", extent, sources=[])).reason == "miss"
            assert (await engine.fetch("a", extent, sources=[])).reason == "duplicate_id"
        with pytest.raises(ValueError, match="another pool"):
            Engine(make_pool(), share=cache)
        with pytest.raises(ValueError, match="another pool"):
            await engine.scrub(PrefixCache(make_pool()))
        with pytest.raises(TypeError, match="PrefixCache"):
            await engine.scrub(engine.pool)
        with pytest.raises(ValueError, match="another open engine"):
            await Engine(engine.pool, share=cache).start()


async def test_the_stores_of_one_fetch_keep_their_threads_for_the_next(tmp_path):
    stores = [DiskStore(tmp_path / str(number), SPEC) for number in range(4)]
    async with open_instance() as asker:
        await asker.fetch(TOKENS, stores)
        threads = {thread for thread in threading.enumerate() if thread.name == "kvferry-load"}
        await asker.fetch(TOKENS, stores)
        assert len(threads) >= 4 and all(thread.is_alive() for thread in threads)


def test_a_directory_with_nothing_to_announce_is_refused():
    with pytest.raises(ValueError, match="`directory` announces what `share` holds"):
        Engine(make_pool(), directory=Directory("redis://127.0.0.1:1"))
