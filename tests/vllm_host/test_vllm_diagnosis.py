"""The connector's logs name vLLM's requests, and its counters mean what the alerts say."""

import logging
from pathlib import Path

import pytest
from vllm_standins import ASK, Request


def warnings(caplog, start=""):
    found = (record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)
    return [line for line in found if line.startswith(start)]


def outcomes(instance):
    return {key[2]: count for key, count in instance.samples.items() if key[:2] == ("transfers", "receive")}


def test_a_repair_is_logged_with_the_requests_id_and_counted_by_peer(start, caplog):
    prefill, decode = start(), start({"faults": {"chances": {"flip_bit": 1}, "limit": 1}})
    ticket = prefill.prefill(offered := Request(40, ASK, request_id="cmpl-first-0"))
    assert prefill.samples["transfers_pending",] == 1
    decode.admit(request := Request(40, ticket, request_id="cmpl-second-0"))
    decode.wait(request)
    prefill.wait(offered)
    here, there = (instance.workers[0].engine.address for instance in (decode, prefill))
    [received], [sent] = warnings(caplog, "receive"), warnings(caplog, "send")
    for line, name, peer in (received, "second", there), (sent, "first", here):
        assert f"for 'cmpl-{name}-0': verified, 40 tokens, 1 repairs" in line
        assert "at tokens" in line
        assert line.endswith(f"(peer {peer})")
    assert [decode.samples[f"peer_{name}", there] for name in ("receives", "failures", "repairs")] == [1, 0, 1]
    assert decode.samples["peer_transport", there, decode.workers[0].engine.stats()["transport"]] == 1


@pytest.mark.parametrize("reason", ["peer_lost", "incompatible"])
def test_tokens_are_refused_though_the_claim_failed_while_its_request_was_queued(start, reason):
    prefill, decode = start(), start(tp=2, weights="tiny@2")
    request = Request(100, prefill.prefill(Request(100, ASK)))
    if reason == "peer_lost":
        prefill.close()
    decode.scheduler.added(request)
    decode.step_until(lambda: outcomes(decode))
    decode.allocate(request)
    decode.schedule(request, 32)
    decode.wait(request)
    assert (outcomes(decode), decode.samples["tokens_refused",]) == ({reason: 1}, 68)


def test_a_damaged_store_refuses_tokens_and_warns_with_the_requests_id(start, store, caplog):
    first = start(store)
    first.prefill(saved := Request(100, {}))
    first.wait(saved)
    for path in Path(store["store_path"]).rglob("*.safetensors"):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 0x40
        path.write_bytes(data)
    second, request = start(store), Request(100, {})
    assert second.admit(request) > 0
    second.wait(request)
    assert (second.samples["tokens_refused",], second.samples["tokens_missed",]) == (96, 0)
    assert warnings(caplog, "receive")[0].split(": ")[0].endswith(f"for {request.request_id!r}")


def test_a_bad_ticket_refuses_its_tokens(start):
    decode, request = start(tp=2), Request(40, {"do_remote_prefill": True})
    decode.admit(request)
    decode.wait(request)
    assert decode.samples["tokens_refused",] == 40


def test_a_timeout_is_no_duplicate_when_vllm_then_rejects_the_call(start):
    prefill, decode = start(), start({"timeout_s": 0.3})
    ticket = prefill.prefill(Request(40, ASK)) | {"remote_request_id": "never-offered"}
    decode.admit(request := Request(40, ticket))
    decode.wait(request)
    decode.finish(request, "FINISHED_ERROR")
    decode.scheduler.added(rejection := Request(1, ticket))
    decode.finish(rejection, "FINISHED_ABORTED")
    decode.step()
    assert outcomes(decode) == {"timeout": 1}


def test_a_client_that_leaves_raises_no_warning_and_refuses_no_tokens(start, caplog):
    prefill, decode = start(), start({"faults": {"chances": {"delay": 1}, "delay_s": 0.2}})
    request = Request(300, prefill.prefill(offered := Request(300, ASK)))
    decode.admit(request)
    decode.step()
    decode.finish(request, "FINISHED_ABORTED")
    decode.wait(request)
    prefill.wait(offered)
    assert (decode.samples["tokens_cancelled",], decode.samples["tokens_refused",]) == (300, 0)
    assert not warnings(caplog)


def test_swapped_roles_are_named_once_on_each_side(start, caplog):
    prefill, consumer, producer = start(role="kv_producer"), start(role="kv_consumer"), start(role="kv_producer")
    ticket = prefill.prefill(Request(40, ASK))
    consumer.scheduler.added(Request(40, ticket))
    assert not warnings(caplog)
    for name in "ab":
        consumer.prefill(Request(40, ASK, request_id=name))
        producer.scheduler.added(Request(40, ticket, request_id=name))
    assert warnings(caplog) == [
        "request 'a' asks this kv_consumer to prefill for another instance (1 so far): are the roles swapped?",
        "request 'a' brings a ticket to this kv_producer (1 so far): are the roles swapped?",
    ]


def test_a_save_is_labelled_with_its_request(start, store):
    instance = start(store)
    instance.workers[0].engine.observe((reports := []).append)
    instance.prefill(request := Request(40, {}))
    instance.step_until(lambda: reports)
    assert [(report.role, report.label) for report in reports] == [("send", request.request_id)]
