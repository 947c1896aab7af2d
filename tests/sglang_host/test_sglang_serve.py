"""Real SGLang servers, from prefill to decode. Each class starts its own, and shares them between its tests."""

import json
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sglang_models import Model, prompt
from sglang_rows import wrong_rows
from sglang_servers import Pair, Process, answer_of, free_port, read, until
from support import doctor_paths

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(1200)]

RADIX = {"disaggregation_decode_enable_radix_cache": True}
STATES = {"max_mamba_cache_size": 96, "mamba_radix_cache_strategy": "no_buffer", "page_size": 1}
SMALL_CHUNKS = {"chunk_bytes": 1 << 16}
TCP_WITH_SECRET = {"settings": SMALL_CHUNKS | {"transport": "tcp"}, "environment": {"KVFERRY_SECRET": "test" * 8}}
BOUNDARIES = 1, 2, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 79, 80, 95, 96, 111, 127, 128, 129, 160, 200


def start_pair(launch, model, prefill=(), decode=(), **both):
    prefill, decode = launch(model, "prefill", **both | dict(prefill)), launch(model, "decode", **both | dict(decode))
    return Pair(model, prefill.ready(), decode.ready())


def warnings_of(server):
    """kvferry's own lines, less the one that says it is on."""
    return [line for line in server.log.read_text().splitlines() if re.search("verified|kvferry:", line)]


def seeded_run(pair, seed, rounds):
    """Batches of prompts with shared prefixes and boundary lengths, some of them aborted. Returns what was wrong."""
    rng, wrong, counts = random.Random(seed), [], {"requests": 0, "aborted": 0, "rows": 0}

    def serve(rid, tokens, abort):
        connections = pair.open(tokens, rid=rid)
        if abort is not None:
            time.sleep(abort[0])
            for server in abort[1]:
                server.call("/abort_request", {"rid": rid})
        _, (status, text) = map(read, connections)
        if abort is not None and (status != 200 or json.loads(text)["meta_info"]["finish_reason"]["type"] == "abort"):
            return None
        return answer_of(status, text)

    for turn in range(rounds):
        batch = []
        for number in range(rng.randint(1, 5)):
            length = rng.choice(BOUNDARIES)
            shared = rng.choice([length, length, rng.randrange(length + 1)])
            tokens = prompt(shared, f"{seed} {rng.randrange(2)}") + prompt(length - shared, rng.random())
            sides = rng.choice([[pair.prefill], [pair.decode], [pair.prefill, pair.decode]])
            abort = (rng.uniform(0.01, 0.15), sides) if rng.random() < 0.25 else None
            batch.append((f"rows-{seed}-{turn}-{number}.", tokens, abort))
        with ThreadPoolExecutor(len(batch)) as threads:
            answers = list(threads.map(lambda each: serve(*each), batch))
        for (rid, tokens, _), answer in zip(batch, answers, strict=True):
            counts["requests" if answer else "aborted"] += 1
            if answer:
                rows, places = wrong_rows(pair.rows, rid)
                counts["rows"] += rows
                if places or not pair.model.gave(tokens, answer):
                    wrong.append((rid, len(tokens), places[:4] or answer))
    print(f"seed {seed}: {counts}")
    return wrong, counts


class Kind:
    """What holds for each kind of cache."""

    rounds = 12

    def test_answers_are_those_of_a_plain_instance(self, plain, pair):
        for length in 1, 16, 50, 200:
            tokens = prompt(length, seed=length)
            answer = pair.generate(tokens)
            assert answer.matches(plain.ready().generate(tokens))
            assert pair.model.gave(tokens, answer)
        assert pair.decode.metric("kvferry_transfers_total", direction="receive", outcome="verified") == 4
        assert pair.prefill.metric("kvferry_transfers_total", direction="send", outcome="verified") == 4
        assert pair.decode.metric("kvferry_tokens_admitted_total") == 1 + 16 + 50 + 200
        assert pair.decode.metric("kvferry_transfers_pending") == 0
        assert warnings_of(pair.prefill) == warnings_of(pair.decode) == []
        assert "kvferry" not in plain.call("/metrics")[1]
        plain.kill()

    def test_a_seeded_run_finds_no_wrong_row(self, pair, seeds):
        for seed in seeds:
            wrong, counts = seeded_run(pair, seed, self.rounds)
            assert wrong == []
            assert counts["requests"] >= self.rounds
        for server in pair.prefill, pair.decode:
            server.flush()  # so no abort has left a page behind


@pytest.fixture(scope="class")
def model(request, folder):
    return Model.tiny(request.cls.kind, folder)


@pytest.fixture(scope="class")
def plain(request, launch, model):
    """kvferry is installed in it, and not asked for."""
    return launch(model, plugins=["kvferry"], **request.cls.both)


@pytest.fixture(scope="class")
def pair(request, launch, model):
    return start_pair(launch, model, request.cls.prefill, request.cls.decode, **request.cls.both)


def admitted(pair):
    return pair.decode.metric("kvferry_tokens_admitted_total")


def lines_about(server, rid):
    return [line for line in server.log.read_text().splitlines() if rid in line]


class TestFull(Kind):
    kind, prefill, decode, both = "full", {"tp_size": 2}, RADIX, {"settings": SMALL_CHUNKS}

    def test_the_first_token_comes_with_its_metadata(self, pair):
        tokens = prompt(70, "metadata")
        pair.generate(tokens[:64])
        prefill, decode = (json.loads(text)["meta_info"] for _, text in pair.call(tokens, top_logprobs_num=3))
        assert decode["output_token_logprobs"][0] == pytest.approx(prefill["output_token_logprobs"][0])
        assert [token for _, token, _ in decode["output_top_logprobs"][0]] == [
            token for _, token, _ in prefill["output_top_logprobs"][0]
        ]
        assert decode["cached_tokens"] == prefill["cached_tokens"] == 64

    def test_decode_fetches_only_what_follows_its_own_hit(self, pair):
        fetched = []
        for length in 96, 96, 130:
            before = admitted(pair)
            assert pair.is_right(prompt(length, "hit"), new_tokens=2)
            fetched.append(admitted(pair) - before)
        assert fetched == [96, 0, 34]

    @pytest.mark.parametrize("kind", ["skip", "truncate", "skip_and_duplicate", "misroute", "flip_bit", "stale"])
    def test_a_fault_is_repaired_and_logged(self, pair, kind):
        rid, before = f"rows fault={kind}:2:0", pair.decode.metric("kvferry_repairs_total")
        assert pair.is_right(prompt(150, kind), rid=rid)
        assert wrong_rows(pair.rows, rid)[1] == []
        assert pair.decode.metric("kvferry_repairs_total") > before
        (line,) = lines_about(pair.decode, rid)
        assert re.search(r"[1-9] repairs.* at tokens \d+ to \d+.*\(peer tcp://127.0.0.1:\d+\)", line)

    def test_without_the_checks_a_fault_gives_wrong_tokens_and_poisons_the_cache(self, pair):
        tokens, rid = prompt(150, "control"), "rows unchecked fault=misroute:1000:0"
        damaged = pair.generate(tokens, rid=rid)
        assert wrong_rows(pair.rows, rid)[1]
        assert not pair.is_right(tokens)
        pair.decode.flush()
        assert pair.model.gave(tokens, right := pair.generate(tokens))
        assert damaged.tokens != right.tokens

    def test_a_request_beyond_repair_fails_alone(self, pair):
        fails_alone(pair, rank=0)

    @pytest.mark.parametrize("field", ["input_ids", "cache_salt", "extra_key"])
    def test_another_prompt_in_the_same_room_is_refused(self, pair, field):
        body = pair.body(prompt(40, "mine"))
        other = body | {field: prompt(39, "mine") if field == "input_ids" else "another"}
        for status, text in map(read, [pair.prefill.open("/generate", body), pair.decode.open("/generate", other)]):
            assert status == 500 and "prompt_mismatch" in text

    def test_a_retracted_request_is_computed_again(self, pair):
        tokens, before = prompt(40, "retract"), admitted(pair)
        prefill, decode = pair.open(tokens, new_tokens=400)
        read(prefill)
        until(lambda: admitted(pair) > before)
        time.sleep(0.2)
        assert pair.decode.call("/pause_generation", {"mode": "retract"})[0] == 200
        assert pair.decode.call("/continue_generation", {})[0] == 200
        assert pair.model.gave(tokens, answer_of(*read(decode)))
        assert admitted(pair) - before > 2 * len(tokens)

    def test_old_weights_never_come_back(self, pair, folder):
        def load(server, model, **fields):
            status, text = server.call("/update_weights_from_disk", {"model_path": str(model.path), **fields})
            assert status == 200, text

        tokens, new = prompt(70, "weights"), Model.tiny("full", folder, seed=1)
        assert pair.is_right(tokens)
        load(pair.decode, new)
        status, text = pair.call(tokens)[1]
        assert status == 500 and "incompatible" in text
        load(pair.prefill, new, flush_cache=False)
        body = pair.body(tokens)
        status, text = pair.prefill.call("/generate", body)
        assert status == 500 and "call /flush_cache" in text
        pair.prefill.flush()
        assert new.gave(tokens, pair.generate(tokens))
        for server in pair.prefill, pair.decode:
            load(server, pair.model)
        decode = pair.decode.open("/generate", body := pair.body(tokens))
        time.sleep(1)  # its claim comes before prefill has had any request
        assert pair.prefill.call("/generate", body)[0] == 200
        assert pair.model.gave(tokens, answer_of(*read(decode)))

    def test_prefill_is_killed_under_load_and_restarted(self, pair, launch):
        before, prompts = admitted(pair), [prompt(400, f"load {number}") for number in range(16)]
        connections = [pair.open(tokens) for tokens in prompts]
        until(lambda: admitted(pair) > before)
        pair.prefill.kill()
        outcomes = [read(decode) for _, decode in connections]  # long before the transfers' timeout
        for tokens, (status, text) in zip(prompts, outcomes, strict=True):
            assert pair.model.gave(tokens, answer_of(status, text)) if status == 200 else "kvferry: " in text
        assert {status for status, _ in outcomes} == {200, 500}
        status, text = pair.decode.call("/generate", pair.body(prompts[0]))
        assert status == 500 and "can't use the prefill instance" in text

        port = pair.prefill.bootstrap_port
        pair.prefill = launch(pair.model, "prefill", disaggregation_bootstrap_port=port).ready()
        assert all(pair.is_right(tokens) for tokens in prompts)  # from the first, and with what decode has cached
        pair.decode.flush()


def fails_alone(pair, rank):
    tokens, rid = prompt(150, "beyond repair"), f"fault=flip_bit:1000:{rank}"
    cached = prompt(96, "neighbour")
    assert pair.is_right(cached)
    neighbour = pair.open(cached, rid="beside", new_tokens=100)  # it lacks nothing, so no fault can hit it
    for status, text in pair.call(tokens, rid=rid):
        assert status == 500 and "not verified (content)" in text
    read(neighbour[0])
    assert pair.model.gave(cached, answer_of(*read(neighbour[1])))
    assert re.search(rf"rank {rank}: .* at tokens \d+ to \d+.*\(peer tcp:", lines_about(pair.decode, rid)[0])
    before = admitted(pair)
    assert pair.is_right(tokens)
    assert admitted(pair) - before == len(tokens)  # so the radix cache had none of it


class TestWindow(Kind):
    kind, prefill, decode, both = "window", {"dp_size": 2}, RADIX, {}

    @pytest.mark.parametrize("mode", ["guarded", "without hooks"])
    def test_no_prompt_gets_a_window_page_that_a_longer_one_never_received(self, pair, mode):
        assert pair.is_right(prompt(95, mode), rid=f"{mode} 95")
        assert pair.is_right(prompt(80, mode), rid=f"{mode} 80") == (mode == "guarded")


class TestMLA(Kind):
    kind, prefill, decode, both = "mla", {"optimistic_prefill_attempts": 1}, RADIX | {"tp_size": 2}, TCP_WITH_SECRET

    def test_the_doctor_checks_both(self, pair):
        logs = (server.log.read_text() for server in (pair.prefill, pair.decode))
        addresses = (re.search(r"instance's transfers, at (\S+),", log)[1] for log in logs)
        assert doctor_paths(*addresses, **TCP_WITH_SECRET["environment"]) == [[0], [0, 1]]
        assert pair.is_right(prompt(70, "doctor"))

    def test_damage_on_one_rank_fails_the_request_on_both(self, pair):
        fails_alone(pair, rank=1)


class TestGatedDelta(Kind):
    kind, prefill, decode, both = "gdn", {"tp_size": 2}, RADIX, STATES
    rounds = 4  # its kernels are slow on a CPU

    @pytest.mark.parametrize("mode", ["guarded", "without hooks"])
    def test_a_prompt_that_decode_has_cached_whole_still_gets_its_state(self, pair, mode):
        tokens = prompt(48, mode)
        tokens += pair.generate(tokens).tokens[:-1]  # decode keeps the state where a request ends
        assert pair.is_right(prompt(20, "between"))
        before = admitted(pair)
        right = pair.is_right(tokens, rid=mode)
        assert (right, admitted(pair) > before) == ((True, True) if mode == "guarded" else (False, False))

    def test_a_next_turn_fetches_only_its_new_rows_and_the_state(self, pair):
        tokens = prompt(48, "turns")
        tokens += [*pair.generate(tokens).tokens, 5, 6]
        before = admitted(pair)
        assert pair.is_right(tokens)
        assert admitted(pair) - before < 10


class TestPretrained:
    def test_the_router_gives_a_plain_instance_s_chat(self, launch, folder):
        from huggingface_hub import snapshot_download

        model = Model(
            snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
        )
        options = {"skip_tokenizer_init": False, "skip_server_warmup": False, "plugins": ["kvferry"]}
        plain = launch(model, **options)
        pair, port = start_pair(launch, model, **options), free_port()
        command = [sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation", "--host", "127.0.0.1"]
        command += ["--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        command += ["--prefill", f"http://127.0.0.1:{pair.prefill.port}", pair.prefill.bootstrap_port]
        router = Process([*command, "--decode", f"http://127.0.0.1:{pair.decode.port}"], port, folder / "router.log")
        try:
            router.ready("/readiness")
            for question in "What is the capital of France?", "Count from one to ten. " * 20:
                body = {"model": model.path, "messages": [{"role": "user", "content": question}]}
                body |= {"max_tokens": 12, "temperature": 0}
                routed, alone = (server.call("/v1/chat/completions", body) for server in (router, plain.ready()))
                assert routed[0] == 200, routed[1]
                assert json.loads(routed[1])["choices"][0]["message"] == json.loads(alone[1])["choices"][0]["message"]
        finally:
            router.kill()
        assert pair.decode.metric("kvferry_transfers_total", direction="receive", outcome="verified") == 2
        assert warnings_of(pair.prefill) == warnings_of(pair.decode) == []
