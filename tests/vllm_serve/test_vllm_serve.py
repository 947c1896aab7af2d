"""The connector inside real `vllm serve` processes. Every answer is compared with that of a plain instance."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from support import doctor_paths
from vllm_serve.vllm_models import random_model
from vllm_serve.vllm_servers import BLOCK_BYTES, BLOCK_TOKENS, START_S, blocks, completion, prompt, route, until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3 * START_S)]

FAULTS = {"chances": dict.fromkeys(["flip_bit", "misroute", "skip", "stale"], 0.12), "seed": 1}
CHUNK_BYTES = BLOCK_BYTES // 2


@pytest.fixture(scope="module")
def shared(rig):
    with ExitStack() as stack:
        plain = rig.serve(stack, "plain")
        prefill = rig.serve(stack, "prefill", "kv_producer", chunk_bytes=CHUNK_BYTES, lease_s=120)
        yield plain.ready(), prefill.ready()


@pytest.fixture(scope="module")
def plain(shared):
    return shared[0]


@pytest.fixture(scope="module")
def prefill(shared):
    return shared[1]


def check_transfer(plain, prefill, decode, tokens, cached_tokens=0):
    """The right answer, from exactly the blocks that the decode instance lacked."""
    size_bytes = blocks(len(tokens) - cached_tokens) * BLOCK_BYTES
    sent, received, verified = prefill.moved("send"), decode.moved("receive"), decode.ended("receive")
    assert decode.answer(tokens, **prefill.prefill(tokens)).matches(plain.answer(tokens))
    prefill.drain()
    decode.drain()
    assert (prefill.moved("send") - sent, decode.moved("receive") - received) == (size_bytes, size_bytes)
    assert decode.ended("receive") == verified + 1


def check_sixteen_with_aborts(plain, prefill, decode, seed):
    """Of every four requests one is dropped by its client: at once, a little later, or after its first token."""
    prompts = [prompt(40 + 17 * n, seed + n % 12) for n in range(16)]
    received, expired = decode.moved("receive"), prefill.ended("send", "expired")

    def ask(n):
        ticket = prefill.prefill(prompts[n])
        if n % 4 < 3:
            return decode.answer(prompts[n], max_tokens=40, **ticket)
        body = completion(prompts[n], max_tokens=200, stream=True, **ticket)
        with closing(decode.open("POST", "/v1/completions", body)) as connection:
            response = connection.getresponse()
            if n < 12:
                time.sleep(0.02 * (n // 4))
            else:
                assert response.readline().startswith(b"data:")
            response.close()
        return None

    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(ask, range(16)))
    kept = [(tokens, answer) for tokens, answer in zip(prompts, answers, strict=True) if answer]
    assert [answer.matches(plain.answer(tokens, max_tokens=40)) for tokens, answer in kept] == [True] * 12
    decode.drain()
    prefill.drain()
    assert decode.moved("receive") - received >= 12 * BLOCK_BYTES
    assert prefill.ended("send", "expired") == expired
    assert decode.ended("receive", "content") == decode.ended("receive", "coverage") == 0


class TestOneToOne:
    """The policy is `fail`, so no right answer can come from computing the prompt again."""

    @pytest.fixture(scope="class")
    @classmethod
    def decode(cls, rig):
        with ExitStack() as stack:
            small = "--kv-cache-memory-bytes", 25 * BLOCK_BYTES
            yield rig.serve(stack, "decode", "kv_consumer", *small, transfer={"kv_load_failure_policy": "fail"}).ready()

    @pytest.mark.parametrize("length", [1, 31, 32, 33, 300])
    def test_tokens_equal_a_single_instances(self, plain, prefill, decode, length):
        check_transfer(plain, prefill, decode, prompt(length, seed=length))

    def test_a_partial_hit_moves_only_the_rest(self, plain, prefill, decode):
        check_transfer(plain, prefill, decode, prompt(100, seed=2))
        check_transfer(plain, prefill, decode, prompt(200, seed=2), cached_tokens=3 * BLOCK_TOKENS)

    def test_sixteen_concurrent_requests_with_aborts(self, plain, prefill, decode):
        check_sixteen_with_aborts(plain, prefill, decode, seed=1000)

    def test_preempted_requests_resume(self, plain, prefill, decode):
        prompts = [prompt(100, seed) for seed in range(1100, 1105)]  # 20 of the 24 blocks, growing to 35
        tickets, before = [prefill.prefill(tokens) for tokens in prompts], decode.metric("num_preemptions_total")
        with ThreadPoolExecutor(5) as threads:
            answers = threads.map(lambda n: decode.answer(prompts[n], max_tokens=120, **tickets[n]), range(5))
            assert all(got.matches(plain.answer(p, max_tokens=120)) for p, got in zip(prompts, answers, strict=True))
        decode.drain()
        assert decode.metric("num_preemptions_total") > before

    def test_samples_of_one_request_share_one_transfer(self, plain, prefill, decode):
        tokens, sampled, before = prompt(100, seed=3), {"temperature": 1, "top_k": 1}, decode.moved("receive")
        answers = decode.answers(tokens, n=3, **sampled, **prefill.prefill(tokens))
        assert [answer.matches(plain.answer(tokens)) for answer in answers] == [True] * 3
        decode.drain()
        assert decode.moved("receive") - before == 4 * BLOCK_BYTES

    def test_samples_lists_and_aborts_leave_no_offer_and_no_warning(self, plain, prefill, decode):
        warnings, verified = prefill.warnings() + decode.warnings(), decode.ended("receive")
        sampled, expired = {"temperature": 1, "top_k": 1}, prefill.ended("send", "expired")

        def ask(n):
            prompts, samples = [prompt(40 + n, seed=5000 + 3 * n + k) for k in range(1 + n % 3)], 1 + n % 2 * 2
            return prompts, {"n": samples, **sampled, **prefill.prefill(prompts, n=samples, **sampled)}

        def answer(n):
            prompts, fields = ask(n)
            expected = [it for tokens in prompts for it in [plain.answer(tokens)] * fields["n"]]
            assert all(it.matches(right) for it, right in zip(decode.answers(prompts, **fields), expected, strict=True))
            return len(prompts)

        def leave(n):
            """While prefill runs, or at once on decode, or a little later."""
            if n % 4:
                prompts, fields = ask(n)
                server, body = decode, completion(prompts, max_tokens=200, stream=n % 4 > 1, **fields)
            else:
                prompts, asked = [prompt(500, seed=6000 + n + k) for k in range(3)], {"do_remote_decode": True}
                server, body = prefill, completion(prompts, max_tokens=1, kv_transfer_params=asked)
            with closing(server.open("POST", "/v1/completions", body)):
                time.sleep(0.02 * (n % 3))

        with ThreadPoolExecutor(6) as threads:
            assert sum(threads.map(answer, range(6))) == 12
            decode.drain()
            assert decode.ended("receive") == verified + 12
            list(threads.map(lambda n: (leave if n % 5 else answer)(n), range(6, 26)))
        decode.drain()
        prefill.drain()
        assert prefill.ended("send", "expired") == expired
        assert prefill.warnings() + decode.warnings() == warnings

    def test_another_cache_salt_is_refused(self, plain, prefill, decode):
        tokens = prompt(100, seed=4)
        body = completion(tokens, cache_salt="b", **prefill.prefill(tokens, cache_salt="a"))
        assert decode.call("POST", "/v1/completions", body)[0] == 500
        until(lambda: decode.ended("receive", "prompt_mismatch") == 1)
        assert "prompt_mismatch" in "".join(decode.warnings())
        ticket = prefill.prefill(tokens, cache_salt="b")
        assert decode.answer(tokens, cache_salt="b", **ticket).matches(plain.answer(tokens))

    def test_a_rejected_request_frees_the_prefill_instance(self, prefill, decode):
        tokens = prompt(100, seed=5)
        ticket, cancelled = prefill.prefill(tokens), prefill.ended("send", "cancelled")
        until(lambda: prefill.metric("kv_cache_usage_perc") > 0)
        assert decode.call("POST", "/v1/completions", completion(tokens, max_tokens=9999, **ticket))[0] == 400
        prefill.drain()
        assert prefill.ended("send", "cancelled") == cancelled + 1

    def test_bad_parameters_fail_only_their_request(self, plain, prefill, decode):
        tokens = prompt(100, seed=6)
        body = completion(tokens, kv_transfer_params={"do_remote_prefill": True, "remote_port": "eighty"})
        assert decode.call("POST", "/v1/completions", body)[0] == 500
        assert "bad kv_transfer_params" in decode.log.read_text()
        check_transfer(plain, prefill, decode, tokens)


class TestOneToTwo:
    @pytest.fixture(scope="class", params=["tensor", "pipeline"])
    @classmethod
    def decode(cls, rig, request):
        with ExitStack() as stack:
            flags, strict = (f"--{request.param}-parallel-size", 2), {"kv_load_failure_policy": "fail"}
            yield rig.serve(stack, request.param, "kv_both", *flags, transfer=strict, transport="tcp").ready()

    def test_tokens_equal_a_single_instances(self, plain, prefill, decode):
        check_transfer(plain, prefill, decode, prompt(100, seed=10))
        check_transfer(plain, prefill, decode, prompt(300, seed=10), cached_tokens=3 * BLOCK_TOKENS)

    def test_the_doctor_checks_both_and_leaves_an_offer_alone(self, plain, prefill, decode):
        tokens, warnings = prompt(100, seed="doctor"), prefill.warnings()
        ticket = prefill.prefill(tokens)
        addresses = (re.search(r"kvferry listens at (\S+)", it.log.read_text())[1] for it in (prefill, decode))
        assert doctor_paths(*addresses) == [[0], [0, 1]]
        assert decode.answer(tokens, **ticket).matches(plain.answer(tokens))
        prefill.drain()
        decode.drain()
        assert prefill.warnings() == warnings

    def test_sixteen_concurrent_requests_with_aborts(self, plain, prefill, decode):
        check_sixteen_with_aborts(plain, prefill, decode, seed=2000)


def answers_after_faults(plain, prefill, decode):
    """Whether each transfer gives the right answer, and whether later requests that hit its prefix do."""
    first, later = [], []
    for seed in range(3000, 3006):
        tokens, longer = prompt(200, seed), prompt(230, seed)
        first.append(decode.answer(tokens, **prefill.prefill(tokens)).matches(plain.answer(tokens)))
        hits = decode.metric("prefix_cache_hits_total")
        later.append(decode.answer(longer).matches(plain.answer(longer)))
        decode.drain()
        assert decode.metric("prefix_cache_hits_total") - hits == 6 * BLOCK_TOKENS
    prefill.drain()
    assert decode.metric("kvferry_repairs_total") > 0
    assert decode.metric("kvferry_tokens_refused_total") > 0
    return first, later


def test_faults_that_repair_cannot_mend(rig, stack, plain, prefill):
    hidden = {"kv_connector": "Unguarded", "kv_connector_module_path": "vllm_unguarded"}
    decode = rig.serve(stack, "faulty", "kv_consumer", faults=FAULTS, chunk_bytes=CHUNK_BYTES)
    control = rig.serve(stack, "control", "kv_consumer", faults=FAULTS, chunk_bytes=CHUNK_BYTES, transfer=hidden)
    assert answers_after_faults(plain, prefill, decode.ready()) == ([True] * 6, [True] * 6)
    assert decode.metric("kvferry_tokens_admitted_total") > 0  # so vLLM went on from verified prefixes, too
    first, later = answers_after_faults(plain, prefill, control.ready())
    assert not all(first)
    assert not all(later)


class TestMidTransfer:
    """Each chunk takes a second, so the KV of 450 tokens takes 30."""

    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, rig):
        with ExitStack() as stack:
            slow = {"chances": {"delay": 1}, "delay_s": 1}
            prefill = rig.serve(stack, "doomed", "kv_producer", transport="tcp", chunk_bytes=CHUNK_BYTES)
            decode = rig.serve(stack, "slow", "kv_consumer", faults=slow, chunk_bytes=CHUNK_BYTES)
            yield prefill.ready(), decode.ready()

    def test_the_request_is_aborted(self, plain, pair):
        (prefill, decode), tokens = pair, prompt(450, seed=21)
        with closing(decode.open("POST", "/v1/completions", completion(tokens, **prefill.prefill(tokens)))):
            until(lambda: decode.metric("kv_cache_usage_perc") > 0)
            time.sleep(3)
        decode.drain()
        prefill.drain()
        assert decode.ended("receive", "cancelled") == prefill.ended("send", "cancelled") == 1
        assert decode.answer(tokens).matches(plain.answer(tokens))
        decode.drain()

    def test_the_prefill_instance_is_killed(self, plain, pair):
        (prefill, decode), tokens, longer = pair, prompt(450, seed=20), prompt(480, seed=20)
        ticket, received = prefill.prefill(tokens), decode.moved("receive")
        with ThreadPoolExecutor(1) as thread:
            answer = thread.submit(decode.answer, tokens, **ticket)
            until(lambda: decode.metric("kv_cache_usage_perc") > 0)
            time.sleep(8)
            prefill.kill()
            assert answer.result().matches(plain.answer(tokens))
        hits = decode.metric("prefix_cache_hits_total")
        assert decode.answer(longer).matches(plain.answer(longer))
        decode.drain()
        assert decode.metric("prefix_cache_hits_total") - hits == 14 * BLOCK_TOKENS
        assert decode.ended("receive", "peer_lost") == 1
        assert 0 < decode.moved("receive") - received < blocks(450) * BLOCK_BYTES


def test_a_restarted_instance_hits_the_disk_store(rig, stack, plain, tmp_path):
    """The second life has two ranks. Then the files are damaged, which must cost time and nothing else."""
    store = {"store_path": str(tmp_path), "store_max_bytes": 1 << 30}
    tokens, other = prompt(300, seed=30), prompt(300, seed=31)
    first = rig.serve(stack, "first-life", "kv_both", **store).ready()
    cold = first.answer(tokens)
    first.answer(other)
    first.drain()
    assert (first.ended("save"), first.moved("load")) == (2, 0)
    first.kill()

    second = rig.serve(stack, "second-life", "kv_both", "--tensor-parallel-size", 2, **store).ready()
    warm = second.answer(tokens)
    assert warm.matches(cold)
    assert warm.matches(plain.answer(tokens))
    second.drain()
    assert (second.ended("load"), second.moved("load")) == (1, 9 * BLOCK_BYTES)
    assert second.answer(other, cache_salt="tenant").matches(plain.answer(other))
    second.drain()
    assert second.ended("load") == 1

    for path in tmp_path.rglob("entries/*/*"):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 0x40
        path.write_bytes(data)
    assert second.answer(other).matches(plain.answer(other))
    second.drain()
    assert second.ended("load") == 1
    assert second.metric("kvferry_tokens_refused_total") > 0


def test_weights_that_change_in_place(rig, stack, plain, tmp_path):
    new = random_model(tmp_path / "new", seed=1)
    store = {"store_path": str(tmp_path / "store"), "store_max_bytes": 1 << 30}
    prefill = rig.serve(stack, "reloaded", "kv_both", **store)
    decode = rig.serve(stack, "reloaded-later", "kv_consumer", "--tensor-parallel-size", 2)
    started_new = rig.serve(stack, "started-new", "kv_both", model=new)
    tokens, other = prompt(200, seed=40), prompt(200, seed=41)
    old_answer, new_answer = plain.answer(tokens), started_new.ready().answer(tokens)
    assert not old_answer.matches(new_answer)

    def loads_for(answer):
        before = prefill.ended("load")
        assert prefill.answer(tokens).matches(answer)
        prefill.drain()
        return prefill.ended("load") - before

    def pause_and_resume():
        prefill.post("/pause", None)
        prefill.post("/resume", None)

    prefill.ready()
    assert loads_for(old_answer) == 0
    pause_and_resume()
    assert loads_for(old_answer) == 1

    prefill.reload(new)  # with no pause, no reset and no version
    assert loads_for(new_answer) == 0
    assert decode.ready().answer(tokens, **prefill.prefill(tokens)).matches(old_answer)
    until(lambda: decode.ended("receive", "incompatible") == 1)
    pause_and_resume()
    assert loads_for(new_answer) == 1

    decode.post("/pause", None)
    decode.reload(new)
    decode.post("/update_weight_version", {"new_version": "1"})
    decode.post("/resume", None)
    assert decode.answer(tokens, **prefill.prefill(tokens)).matches(new_answer)
    assert started_new.answer(other, **prefill.prefill(other)).matches(decode.answer(other))
    until(lambda: decode.ended("receive") == started_new.ended("receive") == 1)

    prefill.reload(rig.model)
    assert loads_for(old_answer) == 1


def test_a_typo_stops_the_start_before_the_model_loads(rig, stack):
    server = rig.serve(stack, "typo", "kv_both", lease=5)
    assert server.process.wait(START_S) != 0
    log = server.log.read_text()
    assert "Did you mean 'lease_s'?" in "".join(log.splitlines()[-5:])
    assert "EngineCore" not in log


def test_vllm_router_drives_a_real_model(rig, stack):
    """The quick start of docs/vllm.md, and then with streaming and faults."""
    from huggingface_hub import snapshot_download

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    snapshot_download(model, ignore_patterns=["onnx/*", "runs/*", "*.bin"])
    strict = {"model": model, "transfer": {"kv_load_failure_policy": "fail"}}
    servers = (
        rig.serve(stack, "routed-plain", model=model),
        rig.serve(stack, "routed-prefill", "kv_producer", **strict),
        rig.serve(stack, "routed-decode", "kv_consumer", **strict),
        rig.serve(stack, "routed-stream", "kv_producer", stream=True, chunk_bytes=1 << 20, **strict),
        rig.serve(stack, "routed-faulty", "kv_consumer", faults=FAULTS, model=model),
    )
    plain, prefill, decode, streaming, faulty = (server.ready() for server in servers)

    def ask(router, prefill, decode, words):
        text = f"{'Some words. ' * words}What is the capital of France?"
        body = {"model": "model", "messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 12}
        routed, alone = (it.post("/v1/chat/completions", body)["choices"][0]["message"] for it in (router, plain))
        assert routed["content"] == alone["content"]
        prefill.drain()
        decode.drain()
        return routed["content"]

    assert "Paris" in ask(route(rig, stack, prefill, decode), prefill, decode, 0)
    assert decode.ended("receive") == 1
    assert prefill.moved("send") == decode.moved("receive") > 0

    router = route(rig, stack, streaming, decode)
    ask(router, streaming, decode, 20)  # the router learns from this ticket that it may call both at once
    streaming.post("/pause?mode=keep", None)
    with ThreadPoolExecutor(1) as thread:
        asked = thread.submit(ask, router, streaming, decode, 140)
        try:
            until(lambda: decode.metric("kv_cache_usage_perc") > 0)
        finally:
            streaming.post("/resume", None)
        asked.result()
    assert decode.ended("receive") == 3

    router = route(rig, stack, streaming, faulty)
    for words in 10, 60:
        ask(router, streaming, faulty, words)
    assert faulty.metric("kvferry_repairs_total") > 0
