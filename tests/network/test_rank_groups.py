"""`RankGroup.minimum` and `RankGroup.from_torch_distributed`."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from oracle import Truth
from support import SPEC, free_port, make_extent, make_pool, prompt

from kvferry.engine import BlockingEngine, KVPool, RankGroup, Shard


@pytest.fixture(params=["ipc", "tcp"])
def leader(request, tmp_path):
    return f"ipc://{tmp_path}/leader" if request.param == "ipc" else f"tcp://localhost:{free_port()}"


def together(*calls):
    """Each call's result or exception."""
    with ThreadPoolExecutor(len(calls)) as threads:
        futures = [threads.submit(call) for call in calls]
    return [future.exception() or future.result() for future in futures]


def rank(number, size, leader, value=1, **options):
    return lambda: RankGroup(number, size, leader).minimum(value, **{"timeout_s": 20} | options)


@pytest.mark.parametrize("late", [0, 2])
def test_every_rank_gets_the_least_in_round_after_round(leader, late):
    rounds = [[5, 3, 9], [-(1 << 63), 0, (1 << 63) - 1], [7, 8, 2], [4, 4, 4]]

    def play(number):
        time.sleep(0.2 * (number == late))
        return [rank(number, 3, leader, values[number])() for values in rounds]

    assert together(*(lambda number=number: play(number) for number in range(3))) == [[3, -(1 << 63), 2, 4]] * 3


def test_pools_agree_and_engines_then_open_at_the_same_address(leader):
    tokens, truth, source = prompt(100), Truth(SPEC, 100), make_pool()
    offered = make_extent(source, tokens)
    truth.write(source, offered)

    def decode(number):
        group = RankGroup(number, 2, leader)
        pool = KVPool.allocate(SPEC, shard=Shard(number, 2), max_tokens=[4096, 320][number], agree=group.minimum)
        with BlockingEngine(pool, group=group) as engine:
            extent = make_extent(pool, tokens)
            verdict = engine.receive("a", extent, source=prefill.address).result()
            return pool.num_blocks, verdict.verified, truth.holds(pool, extent)

    with BlockingEngine(source) as prefill:
        prefill.send("a", offered)
        assert together(lambda: decode(0), lambda: decode(1)) == [(20, True, True)] * 2


async def test_it_can_be_called_where_a_loop_is_running(leader):
    other = asyncio.get_running_loop().run_in_executor(None, rank(1, 2, leader, 4))
    assert rank(0, 2, leader, 6)() == await other == 4


def test_all_who_came_are_told_who_did_not(leader):
    errors = together(rank(0, 4, leader, timeout_s=1), rank(2, 4, leader))
    assert [type(error) for error in errors] == [TimeoutError] * 2
    assert all("ranks [1, 3] did not call" in str(error) for error in errors)


def test_a_missing_rank_0_is_named(leader):
    with pytest.raises(TimeoutError, match=f"rank 0 did not call `minimum` at {leader[:6]}"):
        rank(1, 2, leader, timeout_s=0.2)()


def test_a_rank_that_gave_up_can_call_again(leader):
    def impatient():
        with pytest.raises(TimeoutError):
            rank(1, 3, leader, 1, timeout_s=0.3)()
        return together(rank(1, 3, leader, 5), lambda: time.sleep(0.2) or rank(2, 3, leader, 6)())

    assert together(rank(0, 3, leader, 7), impatient) == [5, [5, 5]]


@pytest.mark.parametrize(("others", "cause"), [([(1, 2)], "one of 2"), ([(1, 3), (1, 3)], "are rank 1")])
def test_ranks_that_do_not_make_a_group_all_hear_why(leader, others, cause):
    errors = together(rank(0, 3, leader), *(rank(number, size, leader) for number, size in others))
    assert all(isinstance(error, ValueError) and cause in str(error) for error in errors), errors


@pytest.mark.parametrize("wrong", ["another", None])
def test_a_caller_without_the_secret_has_no_say(wrong):
    leader = f"tcp://127.0.0.1:{free_port()}"

    def stranger_and_then_rank_1():
        with pytest.raises(PermissionError, match="same `secret`"):
            rank(1, 2, leader, 1, secret=wrong)()
        return rank(1, 2, leader, 8, secret="right")()

    assert together(rank(0, 2, leader, 9, secret="right"), stranger_and_then_rank_1) == [8, 8]


@pytest.mark.parametrize(
    ("value", "options", "cause"),
    [(1.5, {}, "integer"), (1 << 63, {}, "64 bits"), (1, {"timeout_s": 0}, "timeout_s"), (1, {}, "with a port")],
)
def test_bad_arguments(value, options, cause):
    with pytest.raises(ValueError, match=cause):
        RankGroup(0, 2, "tcp://127.0.0.1:0").minimum(value, **options)


def test_from_torch_distributed_takes_a_host_and_a_port(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with pytest.raises(RuntimeError, match="init_process_group"):
        RankGroup.from_torch_distributed()
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        alone = RankGroup.from_torch_distributed()
        assert (alone.rank, alone.size, alone.leader[:6], alone.minimum(3)) == (0, 1, "ipc://", 3)
        assert RankGroup.from_torch_distributed(host="::1", port=7000).leader == "tcp://[::1]:7000"
        assert int(RankGroup.from_torch_distributed(host="localhost").leader.removeprefix("tcp://localhost:")) > 0
        with pytest.raises(ValueError, match="at most 65535"):
            RankGroup.from_torch_distributed(port=70000)
    finally:
        dist.destroy_process_group()
