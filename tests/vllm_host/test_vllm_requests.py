"""Calls with several samples or prompts, aborts, and KV that streams during prefill. No test waits for a lease."""

import asyncio
from types import SimpleNamespace as Object

import pytest
from vllm_standins import ASK, Request

from kvferry.engine.hosts.vllm.front_end import watch_streams


def call(prompts, samples=1, params=ASK, name="call", length=40):
    """The requests that vLLM makes of one HTTP call."""
    names = [f"cmpl-{name}-{index}-0000000{index}" for index in range(prompts)]
    return [
        Request(length, params, seed=index, request_id=f"{sample}_{names[index]}" if samples > 1 else names[index])
        for index in range(prompts)
        for sample in range(samples)
    ]


def outcomes(instance, direction):
    return {key[2]: count for key, count in instance.samples.items() if key[:2] == ("transfers", direction)}


def test_samples_share_one_offer_and_a_late_one_does_not_ask_again(start):
    prefill, decode, offered = start(), start(), call(1, samples=3)
    first, *others = [prefill.prefill(request) for request in offered]
    assert others == [first, first]
    loaded, _, late = call(1, samples=3, params=first)
    assert decode.admit(loaded) == 40
    decode.wait(loaded)
    decode.scheduler.allocated(loaded, (), 0)
    decode.finish(loaded)
    assert decode.admit(late, cached_tokens=32) == 0
    prefill.wait(offered[0])
    assert not prefill.reports
    assert outcomes(prefill, "send") == outcomes(decode, "receive") == {"verified": 1}


def test_each_prompt_of_a_list_moves_with_the_first_ones_ticket(start):
    prefill, decode, offered = start(), start(tp=2), call(3)
    ticket = [prefill.prefill(request) for request in reversed(offered)][-1]
    for request, source in zip(call(3, params=ticket), offered, strict=True):
        assert decode.admit(request) == 40
        decode.wait(request)
        assert decode.holds(request, 40)
        prefill.wait(source)
    assert outcomes(prefill, "send") == {"verified": 3}


@pytest.mark.parametrize("how", ["a prompt is aborted", "the client leaves after the end", "decode rejects the call"])
def test_a_call_that_fails_frees_all_of_its_offers(start, how):
    prefill, decode, (*ended, last) = start(), start(), call(3)
    ticket, _ = [prefill.prefill(request) for request in ended]
    prefill.admit(last)
    if how == "a prompt is aborted":
        assert prefill.finish(last, "FINISHED_ABORTED") == (
            False,
            {"do_remote_prefill": False, **dict.fromkeys(ASK, False)},
        )
    elif how == "the client leaves after the end":
        prefill.scheduler.abandoned([ended[1].request_id])
    else:
        decode.scheduler.added(marker := Request(1, ticket))
        decode.finish(marker, "FINISHED_ABORTED")
        decode.step()
    for request in ended:
        prefill.wait(request)
    assert outcomes(prefill, "send") == {"cancelled": 2}


def streaming(start, **options):
    """Two instances with a prompt of 100 tokens each, as a router that calls both at once leaves them."""
    prefill, decode = start({"stream": True}, **options), start(**options)
    earlier = prefill.prefill(*call(1, name="earlier"))
    assert earlier["transfer_mode"] == "push"
    known = {key: earlier[key] for key in ("remote_engine_id", "remote_host", "remote_port", "do_remote_prefill")}
    (offered,), (request,) = call(1, length=100), call(1, params=known | {"remote_request_id": "call"}, length=100)
    decode.admit(request)
    decode.step()
    prefill.admit(offered)
    prefill.step(offered, tokens=48)
    prefill.compute(offered, 48)
    prefill.step(offered, tokens=32)
    return prefill, decode, offered, request


@pytest.mark.parametrize("windows", [(None,), (None, 32)])
def test_kv_moves_while_prefill_runs(start, windows):
    prefill, decode, offered, request = streaming(start, windows=windows)
    decode.step_until(lambda: decode.workers[0].engine.stats()["bytes_received"])
    assert not decode.reports
    prefill.compute(offered, 80)
    prefill.step(offered)
    prefill.compute(offered, 100)
    prefill.finish(offered)
    prefill.wait(offered)
    decode.wait(request)
    assert outcomes(decode, "receive") == {"verified": 1}
    assert decode.holds(request, 101 - len(windows))


@pytest.mark.parametrize("how", ["preempted", "aborted"])
def test_a_stream_that_breaks_off_leaves_nothing(start, how):
    prefill, decode, offered, request = streaming(start)
    decode.step_until(lambda: decode.holds(request, 48))
    if how == "preempted":
        prefill.workers[0].before_forward(prefill.scheduler.take_commands({}, [offered.request_id]))
    else:
        assert prefill.finish(offered, "FINISHED_ABORTED")[0]
        prefill.wait(offered)
    decode.wait(request)
    assert decode.bad_blocks == set(request.blocks[0])


@pytest.mark.parametrize(
    ("chunks", "read", "released"),
    [(["data: {}"], True, False), (['data: {"error": 1}', "data: [DONE]"], True, True), (["data: {}"], False, True)],
)
async def test_a_streamed_answer_that_never_starts_gives_up_its_ticket(chunks, read, released):
    told, ticket = asyncio.Queue(), {"do_remote_prefill": True}

    class Serving:
        engine_client = Object(notify_kv_transfer_request_rejected=lambda _, params, **__: told.put(params))

        async def _with_kv_transfer_rejection_cleanup(self, awaitable, request, raw_request):
            return await awaitable

        def _get_data_parallel_rank(self, raw_request):
            return None

        async def create(self):
            request = Object(kv_transfer_params=ticket)
            return await self._with_kv_transfer_rejection_cleanup(asyncio.sleep(0, answer()), request, None)

    async def answer():
        for chunk in chunks:
            yield chunk

    watch_streams(Serving)
    stream = await Serving().create()
    if read:
        assert [chunk async for chunk in stream] == chunks
        await asyncio.sleep(0)
    if released:
        assert await told.get() == ticket
    assert told.empty()
