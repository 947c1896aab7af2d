"""The connector inside real `vllm serve` processes. Every answer is compared with that of a plain instance."""

import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from support import free_port
from vllm_servers import (
    BLOCK_BYTES,
    BLOCK_TOKENS,
    START_S,
    Rig,
    Server,
    blocks,
    completion,
    prompt,
    random_llama,
    until,
)

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3 * START_S)]

FAULTS = {"chances": dict.fromkeys(["flip_bit", "misroute", "skip", "stale"], 0.12), "seed": 1}
CHUNK_BYTES = BLOCK_BYTES // 2


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("vllm"))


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


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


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
    assert prefill.ended("send", "expired") - expired <= 3  # only if vLLM dropped a request before its scheduler saw it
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

    def test_another_cache_salt_is_refused(self, plain, prefill, decode):
        tokens = prompt(100, seed=4)
        body = completion(tokens, cache_salt="b", **prefill.prefill(tokens, cache_salt="a"))
        assert decode.call("POST", "/v1/completions", body)[0] == 500
        until(lambda: decode.ended("receive", "prompt_mismatch") == 1)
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
    new = random_llama(tmp_path / "new", seed=1)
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


def test_vllm_router_drives_a_real_model(rig, stack):
    """The quick start of docs/vllm.md."""
    from huggingface_hub import snapshot_download

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    snapshot_download(model, ignore_patterns=["onnx/*", "runs/*", "*.bin"])
    options = {"model": model, "transfer": {"kv_load_failure_policy": "fail"}}
    servers = [rig.serve(stack, f"routed-{role}", role, **options) for role in ("kv_producer", "kv_consumer")]
    prefill, decode = (server.ready() for server in servers)
    program = shutil.which("vllm-router") or Path(sys.executable).with_name("vllm-router")
    command = [program, "--vllm-pd-disaggregation", "--host", "127.0.0.1", "--port", port := free_port()]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), "--disable-retries"]
    command += ["--prefill", f"http://127.0.0.1:{prefill.port}", "--decode", f"http://127.0.0.1:{decode.port}"]
    router = Server(command, port, rig.folder / "router.log")
    stack.callback(router.stop)

    question = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"model": "model", "messages": question, "temperature": 0, "max_tokens": 12}
    routed = router.ready().post("/v1/chat/completions", body)["choices"][0]["message"]["content"]
    alone = prefill.post("/v1/chat/completions", body | {"cache_salt": "alone"})["choices"][0]["message"]["content"]
    assert routed == alone
    assert "Paris" in routed
    prefill.drain()
    decode.drain()
    assert decode.ended("receive") == 1
    assert prefill.moved("send") == decode.moved("receive") > 0
