"""Real instances that share prefixes through each other, a directory, host memory and a bucket."""

from contextlib import ExitStack
from urllib.request import Request, urlopen

import msgpack
import pytest
import zmq
from support import free_port
from tiers.tier_servers import s3_options, s3_server, valkey_server
from vllm_serve.vllm_servers import BLOCK_TOKENS, START_S, completion, prompt, until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3 * START_S)]


def fetched(server, scheme):
    """Tokens so far, from the sources of this kind."""
    lines = server.call("GET", "/metrics")[1].splitlines()
    wanted = (it for it in lines if it.startswith("vllm:kvferry_source_tokens_total") and f'source="{scheme}:' in it)
    return sum(float(line.rpartition(" ")[2]) for line in wanted)


def hits(server, scheme, tokens, expected, **fields):
    before = fetched(server, scheme)
    assert server.answer(tokens, **fields).matches(expected)
    server.drain()
    return fetched(server, scheme) - before


@pytest.fixture(scope="module")
def fleet(rig, tmp_path_factory):
    """Two instances with a directory, of which the first has memory and the second TP 2, and one that has neither."""
    with ExitStack() as stack:
        folder, port = tmp_path_factory.mktemp("fleet"), free_port()
        shared = {"directory": stack.enter_context(valkey_server(folder)).url, "source_timeout_s": 30}
        publish = f'{{"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": "tcp://127.0.0.1:{port}"}}'
        events = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.SUB))
        events.subscribe(b"")
        events.bind(f"tcp://127.0.0.1:{port}")
        first = rig.serve(stack, "first", "kv_both", "--kv-events-config", publish, memory_max_bytes=1 << 23, **shared)
        second = rig.serve(
            stack, "second", "kv_both", "--tensor-parallel-size", 2, bidirectional_kv_xfer=True, **shared
        )
        third = rig.serve(stack, "third", "kv_both", share=True, source_timeout_s=30)
        yield first.ready(), second.ready(), third.ready(), events


def test_a_prompt_that_one_instance_served_is_a_hit_on_another(fleet):
    first, second, third, _ = fleet
    for seed, (one, other) in enumerate([(first, second), (second, first)]):
        tokens = prompt(300, seed)
        answer = third.answer(tokens)
        assert hits(one, "tcp", tokens, answer) == 0
        assert hits(other, "tcp", tokens, answer) == 9 * BLOCK_TOKENS
    assert first.warnings() + second.warnings() == []


def test_prefill_takes_the_previous_turn_from_decode(fleet):
    first, decode, prefill, _ = fleet
    tokens = prompt(100, seed=10)
    turn = decode.post("/v1/completions", completion(tokens, max_tokens=100, **prefill.prefill(tokens)))
    decode.drain()
    longer, before = tokens + turn["choices"][0]["token_ids"] + prompt(20, seed=11), fetched(prefill, "tcp")
    body = completion(longer, max_tokens=1, kv_transfer_params=turn["kv_transfer_params"])
    ticket = {"kv_transfer_params": prefill.post("/v1/completions", body)["kv_transfer_params"]}
    assert decode.answer(longer, **ticket).matches(first.answer(longer, cache_salt="alone"))
    prefill.drain()
    assert fetched(prefill, "tcp") - before == 3 * BLOCK_TOKENS


def test_memory_outlasts_vllms_cache_and_routers_hear_of_it(fleet):
    first, _, third, socket = fleet
    events = []

    def hashes(kind, medium):
        while socket.poll(0):
            events.extend(msgpack.unpackb(socket.recv_multipart()[2])[1])
        return {
            it
            for event in events
            if (event["type"], event.get("medium")) == (kind, medium)
            for it in event["block_hashes"]
        }

    earlier, tokens = hashes("BlockStored", "CPU"), prompt(300, seed=20)
    answer = third.answer(tokens)
    assert hits(first, "memory", tokens, answer) == 0
    until(lambda: len(hashes("BlockStored", "CPU") - earlier) >= 9)
    stored = hashes("BlockStored", "CPU") - earlier
    assert stored <= hashes("BlockStored", "GPU")
    first.post("/reset_prefix_cache", None)
    assert hits(first, "memory", tokens, answer) == 9 * BLOCK_TOKENS
    for seed in range(21, 25):  # the memory holds 32 blocks
        first.answer(prompt(400, seed))
    until(lambda: stored <= hashes("BlockRemoved", "CPU"))


def test_instances_meet_in_a_bucket(rig, stack, tmp_path):
    server = stack.enter_context(s3_server("moto", tmp_path))
    urlopen(Request(f"http://127.0.0.1:{server.port}/bucket", method="PUT")).close()
    bucket = {"object_url": "s3://bucket/kv", "object_options": s3_options(server.port), "source_timeout_s": 30}
    first, second = (rig.serve(stack, name, "kv_both", **bucket) for name in ("saver", "loader"))
    tokens = prompt(300, seed=30)
    answer = first.ready().answer(tokens)
    first.drain()
    assert hits(second.ready(), "s3", tokens, answer) == 9 * BLOCK_TOKENS
