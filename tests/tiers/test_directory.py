"""The directory's hints, against a real server that also stops, freezes and forgets."""

import asyncio
import os
import pickle
import signal
from contextlib import AsyncExitStack

import pytest
from seam.store import directory_client
from support import free_port
from tier_servers import valkey_server

from kvferry.engine import Directory

valkey = pytest.importorskip("valkey")

KEYS = [os.urandom(32) for _ in range(2000)]


@pytest.fixture
def server(tmp_path):
    with valkey_server(tmp_path) as server, valkey.from_url(server.url) as server.client:
        yield server


async def comes_to(expected, client, keys=KEYS):
    """Announcements are written in the background."""
    for _ in range(1000):
        if (found := await client.holders(keys)) == expected:
            break
        await asyncio.sleep(0.01)
    assert found == expected


@pytest.mark.both_loops
async def test_the_longest_holder_comes_first_and_never_the_asker(server):
    directory = Directory(server.url, timeout_s=5)
    async with (
        directory_client(directory, "a") as a,
        directory_client(directory, "b") as b,
        directory_client(directory) as asker,
    ):
        a.announce(KEYS[:1500])
        b.announce(KEYS[:3])
        await comes_to([("a", 1499), ("b", 2)], asker)
        assert await a.holders(KEYS) == [("b", 2)]
        assert await asker.holders(KEYS, most=1) == [("a", 1499)]
        assert await asker.holders(KEYS[1500:]) == await asker.holders([]) == []
        assert await asker.holders([b"other"] * 9000 + KEYS[:1], most=1) in ([("a", 9000)], [("b", 9000)])
        a.withdraw(KEYS[1:])
        await comes_to([("b", 2), ("a", 0)], asker)
        b.withdraw_all()
        await comes_to([("a", 0)], asker)
        b.announce(KEYS[1:2])
        await comes_to([("b", 1), ("a", 0)], asker)


async def test_the_holders_of_a_popular_prefix_share_its_readers(server):
    directory = Directory(server.url, timeout_s=5)
    async with AsyncExitStack() as stack:
        asker, *holders = [await stack.enter_async_context(directory_client(directory, str(n))) for n in range(4)]
        for holder in holders:
            holder.announce(KEYS[:1])
        while len(await asker.holders(KEYS[:1])) < 3:
            await asyncio.sleep(0.01)
        assert {(await asker.holders(KEYS[:1], most=1))[0].address for _ in range(100)} == {"1", "2", "3"}


async def test_entries_end_with_their_engine_and_show_no_key(server):
    directory = Directory(server.url, timeout_s=5)
    async with directory_client(directory) as asker:
        async with directory_client(directory, "a") as a:
            a.announce(KEYS[:5])
            await comes_to([("a", 4)], asker)
            names = server.client.keys()
            assert len(names) == 6
            assert all(server.client.pttl(name) > 0 for name in names)
            assert not any(key[:8] in name for key in KEYS[:5] for name in names)
        assert await asker.holders(KEYS) == []
        assert server.client.keys() == []


async def test_a_lease_is_renewed(server):
    directory = Directory(server.url, timeout_s=5, lease_s=3)
    async with directory_client(directory, "a") as a, directory_client(directory) as asker:
        a.announce(KEYS[:1])
        await comes_to([("a", 0)], asker)
        [lease] = server.client.keys("kvferry:1:engine:*")
        before_ms = 3000
        while 0 < (left_ms := server.client.pttl(lease)) <= before_ms:
            before_ms = left_ms
            await asyncio.sleep(0.02)
        assert left_ms > before_ms


async def test_an_engine_that_froze_is_forgotten_and_comes_back(server):
    directory = Directory(server.url, timeout_s=5, lease_s=0.3)
    async with directory_client(directory, "a") as a, directory_client(directory) as asker:
        a.announce(KEYS[:1])
        await comes_to([("a", 0)], asker)
        while server.client.keys("kvferry:1:engine:*"):  # this holds up the loop, so nothing renews the lease
            pass
        await comes_to([("a", 0)], asker)


async def test_a_server_that_restarts_learns_what_is_held_by_then(server, caplog):
    directory = Directory(server.url, timeout_s=5, lease_s=0.6)
    async with directory_client(directory, "a") as a, directory_client(directory) as asker:
        a.announce(KEYS[:10])
        await comes_to([("a", 9)], asker)
        server.stop()
        a.withdraw(KEYS[5:])
        assert [await asker.holders(KEYS) for _ in range(5)] == [[]] * 5
        server.start()
        await comes_to([("a", 4)], asker)
        server.client.flushall()
        await comes_to([("a", 4)], asker)
    assert 1 <= caplog.text.count("gives no hits") <= 2


async def test_a_frozen_server_holds_up_neither_lookups_nor_closing(server):
    directory = Directory(server.url, timeout_s=0.1)
    async with directory_client(directory, "a") as a, directory_client(directory) as asker:
        a.announce(KEYS[:2])
        await comes_to([("a", 1)], asker)
        server.process.send_signal(signal.SIGSTOP)
        async with directory_client(directory, "b") as b:
            b.announce(KEYS[:9])
            assert await asyncio.gather(*(asker.holders(KEYS[:1]) for _ in range(50))) == [[]] * 50
        server.process.send_signal(signal.SIGCONT)
        await comes_to([("a", 0)], asker, [KEYS[1]])  # and no late answer is taken for this one's


async def test_a_client_that_holds_nothing_sends_nothing(server):
    before = server.client.info("stats")["total_connections_received"]
    async with directory_client(Directory(server.url, lease_s=0.01), "a"):
        await asyncio.sleep(0.05)
    assert server.client.info("stats")["total_connections_received"] == before


async def test_a_password_stays_out_of_logs(caplog):
    directory = Directory(f"redis://user:hunter2@127.0.0.1:{free_port()}/1?password=hunter2")
    async with directory_client(directory) as asker:
        assert await asker.holders(KEYS) == []
    assert "gives no hits" in caplog.text
    assert "hunter2" not in caplog.text + repr(directory)
    assert pickle.loads(pickle.dumps(directory)) == directory


def test_mistakes_raise():
    with pytest.raises(ValueError, match="schemes"):
        Directory("127.0.0.1:6379")
    with pytest.raises(TypeError, match="needs a URL"):
        Directory(6379)
    with pytest.raises(ValueError, match="lease_s must be a positive"):
        Directory("redis://127.0.0.1", lease_s=0)
