"""A receive writes only some rows of a sliding window's blocks. The others never count as KV."""

import pytest
from oracle import Truth
from support import WINDOWED, agreed, open_side, prompt

from kvferry.engine import DiskStore, Extent

TRUTH = Truth(WINDOWED, 100)


async def received(sender, receiver, id, length=100):
    sends = sender.send(id, sender.extents(prompt(length), Truth(WINDOWED, length)))
    extents = receiver.extents(prompt(length))
    assert await agreed(receiver.receive(id, extents, sender.address))
    await agreed(sends)
    return extents


@pytest.mark.parametrize(("length", "reason"), [(100, None), (99, "prompt_mismatch"), (40, "prompt_mismatch")])
async def test_a_received_window_is_sent_on_only_where_it_is_whole(length, reason):
    async with open_side(WINDOWED) as first, open_side(WINDOWED, tp=2) as second, open_side(WINDOWED) as third:
        extents = await received(first, second, "a")
        second.send("b", [Extent(extent.tokens, extent.blocks, salt=b"") for extent in extents])
        verdict = await agreed(third.receive("b", wanted := third.extents(prompt(length)), second.address))
        assert (verdict.reason, verdict.verified_tokens) == (reason, 0 if reason else length)
        assert third.holds(TRUTH, wanted, verdict.verified_tokens)


async def test_a_prefix_of_a_received_window_is_neither_sent_nor_saved(tmp_path):
    store = DiskStore(tmp_path, WINDOWED)
    async with open_side(WINDOWED) as first, open_side(WINDOWED) as second:
        [extent] = await received(first, second, "a")
        shorter = Extent(prompt(80), extent.blocks, salt=b"")
        second.send("b", [shorter])
        assert (await agreed(first.receive("b", first.extents(prompt(80)), second.address))).reason == "prompt_mismatch"
        assert (await agreed(second.send("save", [shorter], to=store))).reason == "coverage"
        assert store.match(prompt(80), salt=b"") == 0


@pytest.mark.parametrize("seed", [0, 1], ids=["the same prompt", "another"])
async def test_blocks_that_the_host_has_computed_since_serve_any_prefix(seed):
    async with open_side(WINDOWED) as first, open_side(WINDOWED) as second:
        await received(first, second, "a")
        second.send("b", second.extents(prompt(100, seed), truth := Truth(WINDOWED, 100, seed)))
        assert await agreed(first.receive("b", wanted := first.extents(prompt(40, seed), seed=1), second.address))
        assert first.holds(truth, wanted, 40)


async def test_a_later_receive_fills_what_an_earlier_one_skipped():
    async with open_side(WINDOWED) as first, open_side(WINDOWED) as second:
        await received(first, second, "a")
        second.send("c", await received(first, second, "b", length=30))
        assert await agreed(first.receive("c", wanted := first.extents(prompt(20), seed=1), second.address))
        assert first.holds(TRUTH, wanted, 20)


def with_holes(extent, holes, **options):
    window = [-1] * holes + extent.blocks["window"][holes:]
    return Extent(extent.tokens, extent.blocks | {"window": window}, salt=b"", **options)


@pytest.mark.parametrize(("sender_holes", "reason"), [(0, None), (6, None), (7, "prompt_mismatch")])
async def test_whole_blocks_are_filled_from_their_first_row_or_refused(sender_holes, reason):
    async with open_side(WINDOWED, pool={"block_tokens": 8}) as prefill, open_side(WINDOWED) as decode:
        prefill.send("a", [with_holes(*prefill.extents(prompt(100), TRUTH), sender_holes)])
        wanted = with_holes(*decode.extents(prompt(100)), 3, whole_blocks=True)
        assert (await agreed(decode.receive("a", [wanted], prefill.address))).reason == reason
        assert decode.holds(TRUTH, [wanted], 80) is (reason is None)  # the window of rows 48 to 80


async def test_a_store_cannot_fill_whole_blocks(tmp_path):
    async with open_side(WINDOWED) as decode:
        with pytest.raises(ValueError, match="whole_blocks"):
            decode.receive("a", decode.extents(prompt(100), whole_blocks=True), DiskStore(tmp_path, WINDOWED))
