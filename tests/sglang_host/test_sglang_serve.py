"""Real SGLang servers, from prefill to decode. Each class starts its own, and shares them between its tests."""

import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sglang_models import Model, prompt
from sglang_rows import wrong_rows
from sglang_servers import Pair, answer_of, read

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(1200)]

RADIX = {"disaggregation_decode_enable_radix_cache": True}
SMALL_CHUNKS = {"chunk_bytes": 1 << 16}
BOUNDARIES = 1, 2, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 80, 96, 112, 127, 128, 129, 160, 200


def start_pair(launch, model, prefill=(), decode=(), **both):
    prefill, decode = launch(model, "prefill", **both | dict(prefill)), launch(model, "decode", **both | dict(decode))
    return Pair(model, prefill.ready(), decode.ready())


def warnings_of(server):
    """kvferry's own lines, less the one that says it is on."""
    return [line for line in server.log.read_text().splitlines() if re.search("verified|repaired|kvferry:", line)]


def seeded_run(pair, seed, rounds=12):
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

    def test_answers_are_those_of_a_plain_instance(self, pair, plain):
        for length in 1, 16, 50, 200:
            tokens = prompt(length, seed=length)
            answer = pair.generate(tokens)
            assert answer.matches(plain.ready().generate(tokens))
            assert pair.model.gave(tokens, answer)
        assert pair.decode.metric("kvferry_transfers_total", direction="receive", outcome="verified") == 4
        assert pair.prefill.metric("kvferry_transfers_total", direction="send", outcome="verified") == 4
        assert pair.decode.metric("kvferry_tokens_admitted_total") == 1 + 16 + 50 + 200
        assert warnings_of(pair.prefill) == warnings_of(pair.decode) == []
        plain.kill()

    def test_a_seeded_run_finds_no_wrong_row(self, pair, seeds):
        for seed in seeds:
            wrong, counts = seeded_run(pair, seed)
            assert wrong == []
            assert counts["requests"] > 10
        for server in pair.prefill, pair.decode:
            server.flush()  # so no abort has left a page behind


@pytest.fixture(scope="class")
def model(request, folder):
    return Model.tiny(request.cls.kind, folder)


@pytest.fixture(scope="class")
def plain(request, launch, model):
    return launch(model, plugins=["kvferry"], **getattr(request.cls, "both", {}))


@pytest.fixture(scope="class")
def pair(request, launch, model):
    kind = request.cls
    return start_pair(
        launch, model, getattr(kind, "prefill", ()), getattr(kind, "decode", ()), **getattr(kind, "both", {})
    )


class TestFull(Kind):
    kind, prefill, decode = "full", {"tp_size": 2}, RADIX


class TestWindow(Kind):
    kind, decode = "window", RADIX


class TestMLA(Kind):
    kind, prefill, decode = "mla", {"tp_size": 2}, RADIX


class TestGatedDelta(Kind):
    kind, prefill, decode = "gdn", {"tp_size": 2}, RADIX
    both = {"max_mamba_cache_size": 96, "mamba_radix_cache_strategy": "no_buffer", "page_size": 1}
