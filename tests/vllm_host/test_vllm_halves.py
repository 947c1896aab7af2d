"""The connector's two halves, with real engines and sockets, and no vLLM."""

import shutil
import time
from pathlib import Path

import pytest
from vllm_standins import ASK, BLOCK, HEADS, WIDTH, Request

TOKEN_BYTES = 2 * HEADS * WIDTH * 4
STALE = {"chances": {"stale": 1}}


def pages(instance, blocks):
    return [tensor[blocks] for tensors in instance.tensors for tensor in tensors.values()]


@pytest.mark.parametrize(
    ("sender", "receiver", "moved_tokens"),
    [
        ({}, {}, 68),
        ({}, {"tp": 2}, 68),
        ({"tp": 4}, {"tp": 2}, 68),
        ({"block": 8}, {"block": 32, "parts": 2}, 68),
        ({"backend": "CPU_ATTN"}, {"backend": "CPU_ATTN", "tp": 2}, 80),
    ],
)
def test_a_decode_instance_loads_what_it_lacks(start, sender, receiver, moved_tokens):
    prefill, decode, offered = start(**sender), start(**receiver), Request(100, ASK)
    request = Request(100, prefill.prefill(offered))
    assert decode.admit(request, cached_tokens=32) == 68
    assert not decode.holds(request, 100)
    decode.wait(request)
    prefill.wait(offered)
    assert decode.holds(request, 100)
    assert not decode.bad_blocks
    assert prefill.samples["bytes", "send"] == decode.samples["bytes", "receive"] == moved_tokens * TOKEN_BYTES
    assert (decode.samples["transfers", "receive", "verified"], decode.samples["tokens_admitted",]) == (1, 68)
    decode.scheduler.allocated(request, (), 0)
    assert decode.finish(request) == (False, None)


def test_a_loaded_prompt_of_one_token_is_not_sent_back_to_the_queue_with_its_block(start):
    prefill, decode = start(), start()
    request = Request(1, prefill.prefill(Request(1, ASK)))
    assert decode.admit(request) == 1
    decode.wait(request)
    decode.cache.held[request.request_id] = request.blocks
    assert decode.scheduler.match(request, 0) == 0


def test_a_window_ends_before_the_token_that_is_computed_again(start):
    prefill, decode = start(windows=(None, 32)), start(windows=(None, 32), tp=2)
    request = Request(100, prefill.prefill(Request(100, ASK)))
    assert decode.admit(request) == 99
    decode.wait(request)
    assert decode.holds(request, 99)
    assert not decode.failed


@pytest.mark.parametrize("length", [20, 40, 100, 112, 113])
@pytest.mark.parametrize(("sender", "receiver"), [(16, {}), (32, {"block": 8}), (8, {"block": 32, "parts": 2})])
def test_every_row_that_vllm_caches_of_a_window_was_loaded(start, sender, receiver, length):
    prefill, decode = start(windows=(None, 32), block=sender), start(windows=(None, 32), **receiver)
    request = Request(length, prefill.prefill(Request(length, ASK)))
    assert decode.admit(request) == length - 1
    decode.wait(request)
    assert not decode.failed
    assert decode.holds(request, length - 1)
    assert decode.holds_cached(request, length - 1)
    if sender >= decode.block:  # no block had to be kept out of the cache
        assert not decode.cache.single_type_managers[1].num_cached_block


@pytest.mark.parametrize("starts", [None, "x", [[31]], [[[], 0]]])
def test_a_ticket_that_names_no_window_start_still_loads(start, starts):
    prefill, decode = start(windows=(32,)), start(windows=(32,))
    request = Request(100, prefill.prefill(Request(100, ASK)) | {"remote_window_starts": starts})
    decode.admit(request)
    decode.wait(request)
    assert decode.holds(request, 99)
    assert decode.holds_cached(request, 99)


@pytest.mark.parametrize(("block", "offered"), [(32, True), (8, False)])
def test_a_block_that_was_loaded_in_part_is_not_offered_on(start, block, offered):
    prefill, middle = start(windows=(32,), block=block), start(windows=(32,), block=32)
    request = Request(110, prefill.prefill(Request(110, ASK)) | ASK)
    middle.admit(request)
    middle.wait(request)
    middle.scheduler.allocated(request, (), 0)
    request.num_computed_tokens = 110
    assert middle.finish(request)[1]["do_remote_prefill"] is offered


def test_a_window_is_held_until_it_has_moved_though_vllm_frees_its_start(start):
    prefill, decode, offered = start(windows=(None, 32)), start(windows=(None, 32)), Request(95, ASK)
    request = Request(95, prefill.prefill(offered))
    assert offered.blocks[1][3] == 0  # and the window of the 95th token starts in that block
    assert prefill.cache.references.total() == 3
    assert decode.admit(request) == 94
    decode.wait(request)
    prefill.wait(offered)
    assert decode.holds(request, 94)
    assert not any(prefill.cache.references.values())


def test_failed_blocks_are_reported_and_wiped_and_no_others(start):
    prefill, decode, offered = start(), start({"faults": STALE}, tp=2), Request(100, ASK)
    request = Request(100, prefill.prefill(offered))
    decode.admit(request, cached_tokens=32)
    others = pages(decode, [0, *decode.free])
    decode.wait(request)
    prefill.wait(offered)
    assert decode.bad_blocks == set(request.blocks[0][2:])
    assert not any(part.any() for part in pages(decode, request.blocks[0][2:]))
    assert decode.holds(request, 32)
    assert all(old.equal(new) for old, new in zip(others, pages(decode, [0, *decode.free]), strict=True))
    assert (decode.samples["transfers", "receive", "content"], decode.samples["tokens_refused",]) == (1, 68)
    assert decode.schedule(request, 32) == 0  # or the load would repeat for ever


def test_the_verified_prefix_of_a_failed_load_is_kept(start):
    faults = {"chances": {"flip_bit": 0.3}, "seed": 0}
    prefill, decode = start(), start({"faults": faults, "max_repairs": 0})
    request = Request(300, prefill.prefill(Request(300, ASK)))
    decode.admit(request)
    decode.wait(request)
    kept = len(request.blocks[0]) - len(decode.bad_blocks)
    assert 0 < kept < len(request.blocks[0])
    assert decode.bad_blocks == set(request.blocks[0][kept:])
    assert decode.holds(request, kept * BLOCK)


def test_with_several_groups_the_whole_request_fails(start):
    prefill, decode = start(windows=(None, 32)), start({"faults": STALE}, windows=(None, 32))
    request = Request(100, prefill.prefill(Request(100, ASK)))
    decode.admit(request)
    decode.wait(request)
    assert (decode.failed, decode.bad_blocks) == ({request.request_id}, set())
    assert not any(
        decode.tensors[0][f"layers.{n}.attn"][[b for b in request.blocks[n % 2] if b]].any() for n in range(4)
    )


@pytest.mark.parametrize(
    ("options", "fields", "reason"),
    [({}, {"cache_salt": "b"}, "prompt_mismatch"), ({"weights": "tiny@2"}, {}, "incompatible")],
)
def test_kv_that_was_made_otherwise_is_refused(start, options, fields, reason):
    prefill, decode = start(), start(**options)
    request = Request(40, prefill.prefill(Request(40, ASK)), **fields)
    decode.admit(request)
    decode.wait(request)
    assert decode.bad_blocks == set(request.blocks[0])
    assert decode.samples["transfers", "receive", reason] == 1


def test_an_abort_while_loading_is_reported_once_by_each_rank(start):
    prefill, decode = start(), start({"faults": {"chances": {"delay": 1}, "delay_s": 0.2}}, tp=2)
    request = Request(300, prefill.prefill(offered := Request(300, ASK)))
    decode.admit(request)
    decode.step()
    assert decode.finish(request, "FINISHED_ABORTED") == (False, None)
    decode.wait(request)
    prefill.wait(offered)
    assert decode.samples["transfers", "receive", "cancelled"] == 1


@pytest.mark.parametrize("why", ["aborted in the queue", "vLLM discards the match"])
def test_a_request_that_loads_nothing_frees_the_producer_and_is_not_reported(start, why):
    prefill, decode, offered = start(tp=2), start(tp=2), Request(40, ASK)
    request = Request(40, prefill.prefill(offered))
    decode.scheduler.added(request)
    if why == "aborted in the queue":
        decode.finish(request, "FINISHED_ABORTED")
    else:
        assert decode.scheduler.match(request, 0) == 40
        decode.scheduler.allocated(request, (), 0)
    decode.step()
    prefill.wait(offered)
    decode.step()
    assert not decode.reports


def test_an_offer_that_nobody_takes_expires(start):
    prefill, offered = start({"lease_s": 0.05}), Request(40, ASK)
    prefill.prefill(offered)
    prefill.wait(offered)
    assert prefill.samples["transfers", "send", "expired"] == 1


def test_samples_of_one_request_wait_for_the_first(start):
    prefill, decode = start(), start()
    first, second = Request(40, params := prefill.prefill(Request(40, ASK))), Request(40, params)
    decode.admit(first)
    decode.scheduler.added(second)
    decode.wait(first)
    assert decode.scheduler.match(second, 0) is None
    decode.scheduler.allocated(first, (), 0)
    assert decode.scheduler.match(second, 32) == 0


def test_a_failed_request_does_not_wait_for_a_late_holder_of_its_ticket(start):
    prefill, decode = start(), start({"faults": STALE})
    failed, late = Request(40, params := prefill.prefill(Request(40, ASK))), Request(40, params)
    decode.admit(failed)
    decode.wait(failed)
    assert decode.scheduler.match(failed, 0) is None
    decode.scheduler.added(late)
    assert (decode.scheduler.match(late, 0), decode.scheduler.match(failed, 0)) == (0, 0)  # the ticket is used up


def test_a_ticket_of_a_dead_instance_fails_without_waiting_for_the_timeout(start):
    prefill, decode = start(), start({"timeout_s": 3600}, tp=2)
    request = Request(40, prefill.prefill(Request(40, ASK)))
    prefill.close()
    decode.admit(request)
    decode.wait(request)
    assert decode.samples["transfers", "receive", "peer_lost"] == 1
    assert decode.bad_blocks == set(request.blocks[0])


def test_a_bad_ticket_is_a_failed_load(start, caplog):
    decode, request = start(), Request(40, {"do_remote_prefill": True})
    assert decode.admit(request) == 40
    decode.wait(request)
    assert decode.bad_blocks == set(request.blocks[0])
    assert "remote_request_id must be" in caplog.text


def test_a_load_that_cannot_start_fails_only_its_request(start, caplog):
    prefill, decode, offered = start(), start(), Request(40, ASK)
    request = Request(40, prefill.prefill(offered), blocks=[[1, 2, 999]])
    decode.scheduler.added(request)
    decode.schedule(request)
    decode.wait(request)
    prefill.wait(offered)
    assert decode.bad_blocks == {1, 2, 999}
    assert "out of range" in caplog.text


@pytest.mark.parametrize(
    ("role", "status", "computed", "in_flight"),
    [
        ("kv_consumer", "FINISHED_STOPPED", 40, 0),
        ("kv_producer", "FINISHED_ABORTED", 40, 0),
        ("kv_producer", "FINISHED_ERROR", 40, 0),
        ("kv_producer", "FINISHED_STOPPED", 39, 0),
        ("kv_producer", "FINISHED_STOPPED", 40, 8),
    ],
)
def test_only_a_producers_finished_prompt_is_offered(start, role, status, computed, in_flight):
    prefill, request = start(role=role), Request(40, ASK, num_in_flight_tokens=in_flight)
    prefill.admit(request)
    prefill.compute(request, computed)
    assert prefill.finish(request, status) == (False, {"do_remote_prefill": False, "do_remote_decode": False})
    assert not prefill.scheduler.has_commands()


def saved(start, store, length=100):
    first, request = start(store), Request(length)
    assert first.prefill(request) is None
    first.wait(request)
    assert first.samples["transfers", "save", "verified"] == 1
    return first


def test_a_later_instance_loads_from_the_store(start, store):
    saved(start, store).close()
    later, request = start(store, tp=2), Request(120)
    assert later.admit(request, cached_tokens=16) == 80
    assert later.scheduler.loads_from_store(request)
    later.wait(request)
    assert later.holds(request, 96)
    assert later.samples["bytes", "load"] == 80 * TOKEN_BYTES
    assert later.admit(Request(120, cache_salt="tenant")) == 0
    assert later.admit(Request(96)) == 80  # the last token is computed


def test_a_store_hit_ends_on_the_edge_of_both_a_block_and_an_entry(start, store):
    instance, request = start(store, block=12), Request(100)
    instance.prefill(request)
    instance.wait(request)
    request = Request(94)
    assert instance.admit(request) == 48
    instance.wait(request)
    assert instance.samples["transfers", "load", "verified"] == 1
    assert instance.holds(request, 48)


def test_what_is_stored_is_not_saved_again(start, store):
    instance, request = saved(start, store), Request(100)
    assert instance.admit(request, cached_tokens=96) == 0
    instance.compute(request, 100)
    written = instance.samples["bytes", "save"]
    instance.finish(request)
    instance.wait(request)
    assert instance.samples["transfers", "save", "verified"] == 2
    assert instance.samples["bytes", "save"] == written == 96 * TOKEN_BYTES


def test_a_prefill_instance_offers_and_saves_before_one_report(start, store):
    prefill, decode, offered = start(store), start(), Request(100, ASK)
    request = Request(100, prefill.prefill(offered))
    decode.admit(request)
    decode.wait(request)
    prefill.wait(offered)
    assert prefill.samples["transfers", "save", "verified"] == prefill.samples["transfers", "send", "verified"] == 1


def test_an_aborted_load_saves_nothing(start, store):
    prefill, decode = start(), start(store | {"faults": STALE})
    request = Request(100, prefill.prefill(Request(100, ASK)))
    request.num_computed_tokens = decode.admit(request)  # as vLLM sets it, before any byte arrives
    assert decode.finish(request, "FINISHED_ABORTED") == (False, None)
    decode.wait(request)
    assert decode.admit(Request(100)) == 0


def test_a_failed_transfer_falls_back_on_the_store(start, store):
    decode, request = saved(start, store), Request(100, {"do_remote_prefill": True})
    assert decode.admit(request) == 100
    decode.wait(request)
    assert decode.schedule(request) == 96
    decode.wait(request)
    assert decode.holds(request, 96)


def test_no_load_waits_for_the_room_that_a_failed_one_still_reserves(start, store):
    decode, request = saved(start, store), Request(100, {"do_remote_prefill": True})
    decode.admit(request)
    decode.wait(request)
    assert [decode.scheduler.match(request, 0), decode.match(request), decode.match(request)] == [None, 96, 0]
    decode.scheduler.added(other := Request(100))
    for _ in range(100):  # also once its lookup has ended
        assert decode.scheduler.match(other, 0) is None
        time.sleep(0.002)
    decode.scheduler.allocated(request, (), 0)
    assert decode.match(other) == 96


def test_a_prefix_that_vanishes_after_its_match_is_tried_once(start, store):
    instance, request = saved(start, store), Request(100)
    assert instance.admit(request) == 96
    shutil.rmtree(store["store_path"])
    instance.wait(request)
    assert instance.bad_blocks >= set(request.blocks[0][:6])
    assert instance.schedule(request) == 0


def test_damaged_files_are_counted(start, store):
    instance, request = saved(start, store), Request(100)
    next(Path(store["store_path"]).rglob("*.safetensors")).write_bytes(b"junk")
    assert instance.admit(request) == 96
    instance.wait(request)
    assert instance.samples["files_damaged",] == 1


@pytest.mark.parametrize("length", [17, 96, 97, 111])
def test_a_window_model_is_saved_as_its_prefill_passes_the_last_whole_block(start, store, length):
    first, tokens = start(store, windows=(None, 32), tp=2), (length - 1) // BLOCK * BLOCK
    first.prefill(Request(length))
    assert any(first.cache.references.values())
    first.step_until(lambda: not first.scheduler.has_commands())
    assert not any(first.cache.references.values())
    later, request = start(store, windows=(None, 32)), Request(length)
    assert later.admit(request) == tokens
    later.wait(request)
    assert later.holds(request, tokens)
    assert later.holds_cached(request, tokens)
