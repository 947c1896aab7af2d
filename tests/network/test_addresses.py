"""Addresses, ports, and how a transport is chosen. Tests that listen beyond loopback are in test_namespaces.py."""

import asyncio
import errno
import os
import re
import resource
import socket
import time

import pytest
import seam.network
from support import ferry, free_port, make_pool, open_side, until

from kvferry.engine import Engine, RankGroup


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def transports(*sides):
    return [side.engines[0].stats()["transport"] for side in sides]


@pytest.mark.both_loops
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]"])
async def test_port_0_picks_a_port_on_any_kind_of_host(host):
    if host == "[::1]" and not has_ipv6():
        pytest.skip("there is no IPv6 loopback")
    async with open_side(listen=f"tcp://{host}:0", transport="tcp") as prefill, open_side() as decode:
        assert re.fullmatch(rf"tcp://{re.escape(host)}:[1-9]\d*", prefill.address)
        assert (await ferry(prefill, decode)).verified
        assert transports(prefill, decode) == ["tcp", "tcp"]


@pytest.mark.parametrize("advertise", ["localhost", "localhost:{port}", "tcp://localhost:{port}"])
async def test_advertise_is_what_peers_dial(advertise):
    port = free_port()
    options = {"listen": f"tcp://127.0.0.1:{port}", "advertise": advertise.format(port=port), "transport": "tcp"}
    async with open_side(**options) as prefill, open_side() as decode:
        assert prefill.address == f"tcp://localhost:{port}"
        assert (await ferry(prefill, decode)).verified


async def test_a_leader_at_port_0_tells_its_port():
    async with Engine(make_pool(), group=RankGroup(0, 2, "tcp://127.0.0.1:0")) as engine:
        assert re.fullmatch(r"tcp://127\.0\.0\.1:[1-9]\d*", engine.address)


@pytest.mark.parametrize("option", ["listen", "data_port"])
async def test_a_taken_port_is_named_and_nothing_stays_open(option):
    ports = {"listen": free_port(), "data_port": free_port()}
    options = {"listen": f"tcp://127.0.0.1:{ports['listen']}", "data_port": ports["data_port"], "transport": "tcp"}
    with socket.create_server(("127.0.0.1", ports[option])):
        with pytest.raises(OSError, match=f"can't listen at tcp://127.0.0.1:{ports[option]}") as caught:
            await Engine(make_pool(), **options).start()
        assert caught.value.errno == errno.EADDRINUSE
    async with open_side(**options) as prefill, open_side() as decode:
        assert (await ferry(prefill, decode)).verified
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", ports[option]))


async def test_a_live_ipc_address_is_not_taken_over_and_a_dead_one_is(tmp_path):
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(f"{tmp_path}/engine")
    async with open_side(listen=f"ipc://{tmp_path}/engine") as prefill, open_side() as decode:
        with pytest.raises(OSError, match="in use"):
            await Engine(make_pool(), listen=prefill.address).start()
        assert (await ferry(prefill, decode)).verified
    assert not list(tmp_path.iterdir())


async def test_auto_takes_shared_memory_behind_a_tcp_address():
    async with open_side(listen="tcp://127.0.0.1:0") as prefill, open_side() as decode:
        assert transports(prefill, decode) == ["auto", "auto"]
        assert (await ferry(prefill, decode)).verified
        assert transports(prefill, decode) == ["shm", "shm"]


async def test_one_sender_serves_each_receiver_its_own_way():
    async with open_side(listen="tcp://127.0.0.1:0") as prefill, open_side() as near, open_side(transport="tcp") as far:
        assert (await ferry(prefill, near, "near")).verified
        assert (await ferry(prefill, far, "far")).verified
        assert transports(prefill, near, far) == ["shm+tcp", "shm", "tcp"]


async def test_auto_goes_on_to_tcp_when_shared_memory_is_refused(monkeypatch):
    seam.network.refuse_shared_memory(monkeypatch)
    async with open_side(listen="tcp://127.0.0.1:0", lease_s=0.5) as prefill, open_side() as decode:
        assert (await ferry(prefill, decode)).verified
        assert transports(decode) == ["tcp"]


@pytest.mark.parametrize(("sender", "receiver"), [("shm", "tcp"), ("tcp", "shm"), ("nixl", "auto"), ("auto", "nixl")])
async def test_sides_with_no_transport_in_common_say_so(request, sender, receiver):
    if "nixl" in (sender, receiver):
        request.getfixturevalue("nixl")
    async with open_side(transport=sender, lease_s=0.3) as prefill, open_side(transport=receiver) as decode:
        verdict = await ferry(prefill, decode)
        assert verdict.reason == "incompatible"
        assert f"transport is {receiver!r} on the receiver" in verdict.detail


async def test_a_data_port_out_of_descriptors_rests_and_then_serves():
    port, limits = free_port(), resource.getrlimit(resource.RLIMIT_NOFILE)
    async with open_side(transport="tcp", data_port=port) as prefill:
        with socket.socket() as caller:
            os.close(lowest_free := os.dup(0))
            resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
            try:
                caller.connect(("127.0.0.1", port))
                before_s = time.process_time()
                await asyncio.sleep(0.3)
                assert time.process_time() - before_s < 0.02
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        await until(lambda: prefill.engines[0].stats()["connections_refused"] == 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"listen": "127.0.0.1:7000"}, "'ipc://PATH' or 'tcp://HOST:PORT'"),
        ({"listen": "tcp://127.0.0.1"}, "tcp://HOST:PORT"),
        ({"listen": "tcp://::1:7000"}, "bad address"),
        ({"listen": "tcp://127.0.0.1:70000"}, "out of range"),
        ({"listen": "ipc://" + "x" * 108}, "1 to 107 bytes"),
        ({"data_port": 70000}, "at most 65535"),
        ({"advertise": "0.0.0.0"}, "a host that peers can dial"),
        ({"advertise": "localhost"}, "needs a tcp:// address"),
        ({"listen": "tcp://127.0.0.1:0", "group": RankGroup(0, 2, "ipc://@leader")}, "rank 0 can't listen"),
        ({"transport": "rdma"}, "transport must be one of"),
    ],
)
async def test_a_bad_address_is_explained(options, cause):
    with pytest.raises(ValueError, match=cause):
        await Engine(make_pool(), **options).start()


@pytest.mark.parametrize(("rank", "leader"), [(0, "tcp://0.0.0.0:7000"), (1, "tcp://127.0.0.1:0")])
def test_a_leader_must_be_dialable(rank, leader):
    with pytest.raises(ValueError, match="dial"):
        RankGroup(rank, 2, leader)
