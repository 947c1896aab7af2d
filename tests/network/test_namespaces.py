"""Two machines, with two ranks a side. Every verdict's tokens are checked against the oracle, in the rank's process."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hosts import DEVICE, two_hosts
from rank_process import Ranks, ferry, half_streamed, until

SECRET = "shared by both sides"
TIMEOUT_S = 3
IN_TIME_S = TIMEOUT_S + 4  # the barrier's grace, and a busy machine
EXAMPLE = Path(__file__).parents[2] / "examples" / "torchrun_ranks.py"


@pytest.fixture
def hosts():
    with two_hosts() as both:
        yield both


@pytest.fixture
def start():
    """Starts a group, with a rank on each of these hosts."""
    with contextlib.ExitStack() as stack:

        def start_ranks(places, port=7000, **options):
            ranks = stack.enter_context(Ranks(places, UCX_TLS="tcp"))  # else UCX would find this machine's memory
            leader = f"tcp://{places[0].ip}:{port}" if len(places) > 1 else None
            ranks.open(**{"leader": leader, "secret": SECRET, "timeout_s": 20, "chunk_bytes": 1 << 17} | options)
            return ranks

        yield start_ranks


def clean(verdict):
    return verdict.verified and not verdict.repairs


def transports(*sides):
    return {stats["transport"] for side in sides for stats in side.stats()}


@pytest.mark.parametrize("transport", ["auto", "nixl"])
def test_through_loss_a_partition_and_restarts(request, hosts, start, transport):
    if transport == "nixl":
        request.getfixturevalue("nixl")
    here, there = hosts
    options = {"transport": transport, "timeout_s": TIMEOUT_S}
    prefill, decode = start([here] * 2, **options), start([there] * 2, **options)
    assert clean(ferry(prefill, decode, "clean", 8000))
    assert prefill.agreed("clean").verified
    assert transports(prefill, decode) == {"tcp" if transport == "auto" else "nixl"}

    with here.congested():
        verdict = ferry(prefill, decode, "lossy", 2000)
        assert clean(verdict) or verdict.reason in ("timeout", "peer_lost")  # TCP may back off for that long
        assert here.packets_dropped() > 0
    assert clean(ferry(prefill, decode, "after loss"))

    half_streamed(prefill, decode, "cut")
    with here.cut_off(there), there.cut_off(here):
        began_s = time.monotonic()
        prefill.advance("cut", 4000)
        verdict = decode.agreed("cut")
        assert (verdict.reason, verdict.verified_tokens) == ("timeout", 2000)
        assert prefill.agreed("cut").reason in ("timeout", "expired")
        assert time.monotonic() - began_s < IN_TIME_S
    recover(prefill, decode)

    half_streamed(prefill, decode, "orphan")
    began_s = time.monotonic()
    prefill.kill()
    assert decode.agreed("orphan").reason == "peer_lost"
    assert time.monotonic() - began_s < IN_TIME_S
    prefill = start([here] * 2, **options)
    assert clean(ferry(prefill, decode, "new sender"))

    half_streamed(prefill, decode, "widow")
    began_s = time.monotonic()
    decode.kill()
    assert not prefill.agreed("widow").verified
    assert time.monotonic() - began_s < IN_TIME_S
    decode = start([there] * 2, **options)
    assert clean(ferry(prefill, decode, "new receiver"))
    until(lambda: not any(stats["staging_used_bytes"] for stats in prefill.stats() + decode.stats()))


def recover(prefill, decode):
    """TCP has backed off during a partition, so the first request after it may still run out of time."""
    assert any(clean(ferry(prefill, decode, f"healed {n}")) for n in range(3))
    assert clean(ferry(prefill, decode, "and again"))


def test_a_partition_that_outlasts_the_connections(hosts, start, nixl):
    """The verdict is `peer_lost`, so it came from the connection and not from the deadline."""
    here, there = hosts
    pairs = [
        [start([host] * 2, port, transport=transport, timeout_s=40, silence_s=2) for host in hosts]
        for port, transport in ((7000, "tcp"), (7001, "nixl"))
    ]
    for pair in pairs:
        half_streamed(*pair, "cut")
    with here.cut_off(there), there.cut_off(here):
        assert [decode.agreed("cut").reason for _, decode in pairs] == ["peer_lost"] * 2
    for pair in pairs:
        assert clean(ferry(*pair, "healed"))


def test_groups_that_span_both_hosts_listen_on_wildcards(hosts, start):
    here, there = hosts
    advertised = {1: {"advertise": there.ip, "listen": "tcp://0.0.0.0:7001", "data_port": 7002}}
    prefill = start([here, there], listen="tcp://0.0.0.0:0", by_rank=advertised)
    decode = start([there, here], 8000, listen="tcp://*:0")
    assert prefill.address() == [f"tcp://{here.ip}:7000"] * 2
    assert {"0.0.0.0:7001", "0.0.0.0:7002", "0.0.0.0:8000"} <= there.listening()
    assert clean(ferry(prefill, decode, "across"))
    assert transports(decode) == {"tcp"}
    assert clean(ferry(decode, prefill, "back"))

    whole = start([there])  # it reads from one rank on each host
    assert clean(ferry(prefill, whole, "mixed"))
    assert transports(whole) == {"shm+tcp"}


def test_one_engine_beyond_loopback(hosts, start):
    here, there = hosts
    with Ranks([here]) as prefill:
        with pytest.raises(ValueError, match="`secret`"):
            prefill.open(listen=f"tcp://{here.ip}:0")
        assert not here.listening()
        prefill.open(listen="tcp://0.0.0.0:7000", insecure=True)
        assert prefill.address() == [f"tcp://{socket.gethostname()}:7000"]
        prefill.close()

        prefill.open(listen="tcp://0.0.0.0:0", advertise=here.ip, insecure=True)
        decode = start([there], secret=None)
        assert clean(ferry(prefill, decode, "insecure"))
        decode.close()
        decode.open(transport="shm")
        verdict = ferry(prefill, decode, "too far")
        assert verdict.reason == "peer_lost"
        assert "shared memory is out of reach" in verdict.detail


def test_an_ipv6_wildcard_takes_both_families(hosts, start):
    here, there = hosts
    if here.ip6 not in here.run("ip address"):
        pytest.skip("there is no IPv6")
    prefill, decode = start([here], listen="tcp://[::]:7000", advertise=here.ip6), start([there])
    assert prefill.address() == [f"tcp://[{here.ip6}]:7000"]
    assert clean(ferry(prefill, decode, "six"))
    prefill.send("four", 100)
    decode.receive("four", 100, f"tcp://{here.ip}:7000")
    assert clean(decode.agreed("four"))


def test_without_a_secret_nixl_listens_only_on_loopback(hosts, start, nixl):
    def addresses():
        return {address.rpartition(":")[0] for address in hosts[0].listening()}

    start(hosts[:1], transport="nixl", secret=None)
    assert addresses() == {"127.0.0.1"}
    start(hosts[:1], transport="nixl")
    assert hosts[0].ip in addresses()


def test_a_torch_group_across_hosts_gets_a_tcp_leader(hosts, start, tmp_path):
    here, there = hosts
    with Ranks(hosts, GLOO_SOCKET_IFNAME=DEVICE, MASTER_ADDR=there.ip) as prefill:
        first, second = prefill.meet(store=tmp_path / "store")
        assert (first.rank, second.rank, second.size, second.leader) == (0, 1, 2, first.leader)
        assert first.leader.startswith(f"tcp://{here.ip}:")
        with pytest.raises(ValueError, match="`secret`"):
            prefill.minimum(5)
        assert prefill.minimum(secret=SECRET, by_rank={0: {"value": 5}, 1: {"value": 3}}) == [3, 3]
        prefill.open(leader=first.leader, secret=SECRET)
        assert clean(ferry(prefill, start([there]), "a"))


def test_the_example_under_torchrun(hosts):
    """On a host of the tests' own, because torchrun listens on every address."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*hosts[0].prefix, *torchrun, "--nproc-per-node", "4", EXAMPLE]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == [
        f"decode rank {rank}: verified, 200 tokens, 0 repairs; exact: True; 64 blocks; over shm" for rank in range(2)
    ]
