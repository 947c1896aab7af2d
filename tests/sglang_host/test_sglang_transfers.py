"""Senders and receivers, with real engines and sockets, called as SGLang's queues call them."""

import json
import logging
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sglang_standins import (
    BOOTSTRAPPING,
    FAILED,
    SUCCESS,
    TRANSFERRING,
    WAITING,
    Instance,
    SWAKVPool,
    allocate,
    reaches,
    request,
    rows,
    same,
    until,
)

from kvferry.engine.hosts.sglang.transfer.routes import read_replicas

FROM, TO = [9, 3, 7, 1, 20], [2, 11, 5, 30, 8]


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda *pool, **settings: stack.enter_context(Instance(*pool, **settings))


@pytest.fixture
def prefill(start):
    return start().serve()


@pytest.fixture
def decode(start):
    return start()


def error_of(transfer):
    until(lambda: transfer.poll() == FAILED)
    with pytest.raises(Exception) as caught:
        transfer.failure_exception()
    return caught.value.failure_reason


def ferry(prefill, decode, offered=None, wanted=None):
    """Both ends of a request of 20 tokens, once SGLang has done its part."""
    offered = offered or request()
    sender, receiver = prefill.sender(offered), decode.receiver(wanted or offered, prefill.port)
    if reaches(receiver, WAITING):
        receiver.send_metadata(np.array(TO), 2, [], decode_prefix_len=0)
    sender.send(np.array(FROM), [], num_kv_tokens=20)
    return sender, receiver


def arrives(prefill, decode, *requests):
    ends = ferry(prefill, decode, *requests)
    return all(reaches(end, SUCCESS) for end in ends) and same(rows(prefill.pool, FROM), rows(decode.pool, TO))


def test_chunks_stream_once_decode_has_pages_and_the_first_token_comes_last(prefill, decode, caplog):
    caplog.set_level(logging.WARNING)
    sender = prefill.sender(each := request())
    receiver = decode.receiver(each, prefill.port)
    assert reaches(receiver, WAITING)
    until(lambda: decode.engine.stats()["peers"])
    time.sleep(0.05)  # for the claim, which must not start the prefill
    assert sender.poll() == BOOTSTRAPPING
    allocate(receiver, TO)
    assert reaches(sender, WAITING)

    sender.send(np.array(FROM[:3]), None, num_kv_tokens=12)
    until(lambda: same(rows(prefill.pool, FROM[:3]), rows(decode.pool, TO[:3])))
    assert (sender.poll(), receiver.poll()) == (WAITING, TRANSFERRING)
    prefill.metadata.output_ids[1, 0], prefill.metadata.logprobs[1] = 77, torch.randn(4)
    sender.send(np.array(FROM[3:]), [], num_kv_tokens=8)
    assert reaches(receiver, SUCCESS) and reaches(sender, SUCCESS)
    receiver.clear()
    assert same(rows(prefill.pool, FROM), rows(decode.pool, TO))
    assert decode.metadata.output_ids[:, 0].tolist() == [0, 0, 77, 0]
    assert torch.equal(decode.metadata.logprobs[2], prefill.metadata.logprobs[1])
    assert caplog.records == []


@pytest.mark.parametrize("has_window", [True, False])
def test_a_window_arrives_in_whole_pages_after_decode_s_own_prefix(start, has_window):
    prefill, decode = start(SWAKVPool()).serve(), start(SWAKVPool())
    sender, before = prefill.sender(each := request()), rows(decode.pool.full_kv_pool, TO[:2])
    allocate(receiver := decode.receiver(each, prefill.port), TO[2:], [np.array([6, 4])], prefix=8)
    sender.send(np.array(FROM), [np.array([12 if has_window else 0, 13])], num_kv_tokens=20)
    assert reaches(receiver, SUCCESS) == has_window
    if has_window:
        assert same(rows(prefill.pool.swa_kv_pool, [12, 13]), rows(decode.pool.swa_kv_pool, [6, 4]))
        assert same(rows(prefill.pool.full_kv_pool, FROM[2:]), rows(decode.pool.full_kv_pool, TO[2:]))
    else:
        assert "has a hole" in error_of(sender)
    assert same(rows(decode.pool.full_kv_pool, TO[:2]), before)


def test_a_failed_request_s_pages_are_wiped_and_no_others(prefill, start):
    decode = start(faults={"chances": {"flip_bit": 1.0}})
    others = [page for page in range(32) if page not in TO]
    before = rows(decode.pool, others)
    for end in ferry(prefill, decode):
        assert "not verified (content)" in error_of(end)
        assert not end.failed_by_requested_abort()
    assert not any(each.any() for each in rows(decode.pool, TO))
    assert same(rows(decode.pool, others), before)
    assert not decode.metadata.output_ids.any()


@pytest.mark.parametrize("allocated", [False, True])
@pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
def test_an_abort_ends_both_sides(prefill, decode, side, allocated):
    ends = prefill.sender(each := request()), decode.receiver(each, prefill.port)
    assert reaches(ends[1], WAITING)
    if allocated:
        allocate(ends[1], TO)
        ends[0].send(np.array(FROM[:2]), None, num_kv_tokens=8)
    ends[side].abort()
    ends[side].clear()
    assert (prefill, decode)[side].engine.stats()["pending"] == 0  # so SGLang may free the pages
    assert error_of(ends[side]) == "Aborted by AbortReq."
    assert "cancelled" in error_of(ends[1 - side])
    assert ends[0].failed_by_requested_abort()
    assert arrives(prefill, decode)


def test_an_abort_reaches_a_prefill_instance_that_decode_has_not_met(prefill, decode):
    sender, receiver = prefill.sender(each := request()), decode.receiver(each, prefill.port)
    receiver.abort()
    receiver.clear()
    assert "cancelled" in error_of(sender)


@pytest.mark.parametrize(
    "field",
    [
        {"origin_input_ids": [*range(19), 0]},
        {"origin_input_ids": list(range(17))},
        {"extra_key": "other"},
        {"_user_cache_salt": "tenant"},
        {"token_type_ids": [1] * 20},
        {"input_embeds": [[0.5]] * 20},
        {"positional_embed_overrides": SimpleNamespace(positions=[3], embeds=torch.ones(1, 2))},
        {"multimodal_inputs": SimpleNamespace(mm_items=[SimpleNamespace(cache_key=b"image")])},
    ],
    ids=lambda field: next(iter(field)),
)
def test_all_that_decides_the_kv_must_agree(prefill, decode, field):
    offered = request()
    _, receiver = ferry(prefill, decode, offered, request(bootstrap_room=offered.bootstrap_room, **field))
    assert "prompt_mismatch" in error_of(receiver)


def test_a_room_serves_one_request(prefill, decode):
    each = request()
    assert arrives(prefill, decode, each)
    for end in ferry(prefill, decode, each):
        assert "its own bootstrap_room" in error_of(end)
    for end in ferry(prefill, decode, request(bootstrap_room=0)):
        assert "other than 0" in error_of(end)


def test_unequal_metadata_buffers_fail_the_request(prefill, start):
    assert "metadata buffers differ in ['logprobs']" in error_of(ferry(prefill, start(logprobs=8))[1])


def test_decode_finds_the_replica_that_has_the_request(start, decode):
    first = start().serve(replicas=2)
    assert "not ready" in error_of(decode.receiver(request(), first.port))
    second = start().serve(first.port, replica=1, replicas=2)
    assert arrives(first, decode, request(bootstrap_room=1000))
    assert arrives(second, decode, request(bootstrap_room=1001))
    assert arrives(second, decode, request(bootstrap_room=1002, disagg_prefill_dp_rank=1))
    assert "decode will ask replica 0" in error_of(second.sender(request(bootstrap_room=1004)))
    assert "disagg_prefill_dp_rank" in error_of(decode.receiver(request(disagg_prefill_dp_rank=2), first.port))
    with pytest.raises(RuntimeError, match="its own --disaggregation-bootstrap-port"):
        start().serve(first.port, replica=1, replicas=2)


def test_a_restarted_prefill_instance_serves_the_next_request(start, prefill, decode):
    assert arrives(prefill, decode)
    allocate(pending := decode.receiver(request(), prefill.port), TO)
    prefill.close()
    assert "peer_lost" in error_of(pending)
    until(lambda: "can't use the prefill instance" in error_of(decode.receiver(request(), prefill.port)))
    assert arrives(start().serve(prefill.port), decode)


def test_another_back_end_s_bootstrap_server_is_named(decode):
    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Other) as server:
        threading.Thread(target=server.handle_request).start()
        assert "does not use --disaggregation-transfer-backend kvferry" in error_of(
            decode.receiver(request(), server.server_port)
        )
    assert "bootstrap_port" in error_of(decode.receiver(request(), 70_000))
    assert decode.refused == [20, 20]  # for the metrics, since no transfer has counted these tokens


def test_an_engine_on_another_machine_needs_a_secret():
    """Only the answer is read here. Nothing is dialled."""
    replica = {"number": 0, "count": 1, "address": "tcp://192.0.2.1:9", "incarnation": "0" * 16, "http_port": 9}
    assert read_replicas(json.dumps([replica]), beyond_loopback=True)[0].address == replica["address"]
    for answer, message in ([replica], "KVFERRY_SECRET"), ([], "length"), ([replica | {"incarnation": 1}], "incarn"):
        with pytest.raises(ValueError, match=message):
            read_replicas(json.dumps(answer), beyond_loopback=False)


def test_new_weights_end_old_transfers_and_need_a_flush_and_a_peer_that_has_them(prefill, decode):
    def update(instance):
        instance.manager.weights.changing()
        instance.model.weight += 1
        instance.manager.weights.rename()

    pending = prefill.sender(request())
    update(prefill)
    assert "changed its weights" in error_of(pending)
    sender, receiver = ferry(prefill, decode)
    assert "call /flush_cache" in error_of(sender) and error_of(receiver)
    prefill.manager.weights.flushed()
    assert "incompatible" in error_of(ferry(prefill, decode)[1])
    update(decode)
    sender, receiver = ferry(prefill, decode)
    assert "call /flush_cache" in error_of(receiver) and error_of(sender)
    decode.manager.weights.flushed()
    assert arrives(prefill, decode)
    prefill.manager.weights.changing()  # an update that is refused, and writes nothing
    prefill.manager.weights.rename()
    assert arrives(prefill, decode)


def test_nothing_is_sent_while_an_update_is_under_way(prefill, decode):
    prefill.manager.weights.changing()
    assert "the weights are being updated" in error_of(ferry(prefill, decode)[0])


def test_kv_that_arrived_before_an_update_is_not_decoded_after_it(prefill, decode):
    _, receiver = ferry(prefill, decode)
    assert reaches(receiver, SUCCESS)
    decode.manager.weights.changing()
    decode.model.weight += 1
    decode.manager.weights.rename()
    assert "the weights changed after" in error_of(receiver)
