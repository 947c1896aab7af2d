"""A receive from a sender that is known to be gone fails without waiting for its timeout. Any other waits."""

import asyncio

import pytest
from support import ferry, free_port, make_extent, make_pool, open_side, prompt

from kvferry.engine import Engine

FOR_EVER = {"timeout_s": 3600}


async def fetch(decode, id, address, *, queued=False, **options):
    [engine] = decode.engines
    async with asyncio.timeout(20):
        return await engine.receive(
            id, None if queued else make_extent(engine.pool, prompt(40)), source=address, **options
        )


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("scheme", ["ipc", "tcp"])
async def test_a_named_incarnation_that_was_never_met_is_known_to_be_gone(scheme, queued, tmp_path):
    address = f"ipc://{tmp_path}/prefill" if scheme == "ipc" else f"tcp://127.0.0.1:{free_port()}"
    async with Engine(make_pool(), listen=address) as prefill:
        pass
    async with open_side(**FOR_EVER) as decode:
        for id in "ab":
            verdict = await fetch(decode, id, address, queued=queued, incarnation=prefill.incarnation)
            assert (verdict.reason, "has gone" in verdict.detail) == ("peer_lost", True)


@pytest.mark.parametrize("met", [False, True])
async def test_a_sender_at_its_default_address_needs_no_name(met):
    async with open_side(**FOR_EVER) as decode:
        async with open_side() as prefill:
            assert not met or await ferry(prefill, decode)
        assert [(await fetch(decode, id, prefill.address)).reason for id in "ab"] == ["peer_lost"] * 2


async def test_a_sender_that_was_met_at_a_free_port_needs_no_name():
    async with open_side(**FOR_EVER) as decode:
        async with open_side(listen="tcp://127.0.0.1:0") as prefill:
            assert await ferry(prefill, decode)
        assert [(await fetch(decode, id, prefill.address)).reason for id in "ab"] == ["peer_lost"] * 2


@pytest.mark.parametrize("met", [False, True])
async def test_a_receive_waits_for_a_sender_at_a_chosen_address(met):
    address = f"tcp://127.0.0.1:{free_port()}"
    async with open_side(**FOR_EVER) as decode:
        async with open_side(listen=address) as first:
            assert not met or await ferry(first, decode)
        await asyncio.sleep(0.2)
        early = asyncio.create_task(fetch(decode, "early", address))
        assert (
            await fetch(decode, "old", address, queued=True, incarnation=first.engines[0].incarnation)
        ).reason == "peer_lost"
        async with open_side(listen=address) as second:
            second.send("early", second.extents(prompt(40)))
            assert await early


async def test_an_offer_of_an_earlier_incarnation_is_not_awaited_from_the_next(tmp_path):
    address = f"ipc://{tmp_path}/prefill"
    async with Engine(make_pool(), listen=address) as first:
        pass
    async with open_side(listen=address) as second, open_side(**FOR_EVER) as decode:
        [engine] = second.engines
        assert await ferry(second, decode)
        waiting = asyncio.create_task(fetch(decode, "new", address, incarnation=engine.incarnation))
        for id in "ab":
            verdict = await fetch(decode, id, address, queued=True, incarnation=first.incarnation)
            assert (verdict.reason, "restarted" in verdict.detail) == ("peer_lost", True)
        second.send("new", second.extents(prompt(40)))
        assert await waiting


async def test_a_receive_meant_for_an_earlier_incarnation_leaves_the_next_ones_offer_alone(tmp_path):
    address = f"ipc://{tmp_path}/prefill"
    async with Engine(make_pool(), listen=address) as first:
        pass
    async with open_side(listen=address) as second, open_side() as stale, open_side() as rightful:
        [sent] = second.send("a", second.extents(prompt(40)))
        assert (await fetch(stale, "a", address, incarnation=first.incarnation)).reason == "peer_lost"
        assert await ferry(second, stale)  # so the sender has read whatever that engine said
        assert await fetch(rightful, "a", address)
        assert await sent


async def test_all_ranks_name_one_incarnation_and_a_wrong_name_is_refused():
    async with open_side(tp=2) as prefill, open_side() as decode:
        assert await ferry(prefill, decode)
        assert len({engine.incarnation for engine in [*prefill.engines, *decode.engines]}) == 2
        for wrong in 7, "", "f" * 16, prefill.address:
            with pytest.raises(ValueError, match="incarnation must be"):
                await fetch(decode, "a", prefill.address, incarnation=wrong)
