"""Real SGLang servers with kvferry's storage. Each class starts its own, and shares them between its tests."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from sglang_models import Model, prompt
from sglang_servers import Pair, Server
from storage_servers import BACKEND, StorageServer, on_disk, whole_pages
from stored_files import DAMAGES, ending_at, files, metadata, zero
from tier_servers import request, s3_options, s3_server

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(1200)]

BOUNDARIES = 15, 16, 17, 32, 33, 47, 48, 49, 63, 64, 65, 96, 127, 128, 129, 200


@pytest.fixture(scope="class")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("storage")


@pytest.fixture(scope="class")
def launch(folder):
    """Starts a server on the class's store, unless it is given another."""
    with ExitStack() as stack:

        def launch(model, layout="page_first_direct", store=None, **options):
            server = StorageServer(folder, model, store or on_disk(folder / "store"), layout, **options)
            stack.callback(server.kill)
            return server

        yield launch


def save(server, folder, tokens):
    """Returns the files that a new prompt added."""
    server.flush()
    before = files(folder / "store")
    assert server.ask_afresh(tokens) == (True, 0)
    return files(folder / "store") - before


def seeded_run(server, folder, seed, rounds=24):
    """Batches with shared prefixes and boundary lengths, between flushes and damage. Returns the tokens loaded."""
    rng, loaded = random.Random(seed), 0
    for turn in range(rounds):
        batch = []
        for length in rng.choices(BOUNDARIES, k=4):
            shared = rng.choice([length, length, rng.randrange(length + 1)])
            batch.append(prompt(shared, f"{seed} {rng.randrange(2)}") + prompt(length - shared, rng.random()))
        with ThreadPoolExecutor(len(batch)) as threads:
            outcomes = list(threads.map(server.ask, batch))
        assert all(right for right, _ in outcomes), (seed, turn, outcomes)
        loaded += sum(tokens for _, tokens in outcomes)
        if rng.random() < 0.7:
            server.flush()
            for path in rng.sample(stored := sorted(files(folder / "store")), min(len(stored), 2)):
                rng.choice(DAMAGES)(path)
    return loaded


class TestFullAttention:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, launch, folder):
        return launch(Model.tiny("full", folder), bugs=True).ready()

    def test_a_flushed_prompt_comes_back(self, server, folder):
        tokens, before = prompt(200, "back"), server.metric("kvferry_tokens_admitted_total")
        save(server, folder, tokens)
        assert server.ask_afresh(tokens) == (True, 192)
        assert server.metric("kvferry_tokens_admitted_total") == before + 192
        assert server.metric("kvferry_bytes_total", direction="load") >= 192 * 4 * 2 * 4 * 64 * 4
        assert server.ask_afresh(tokens, cache_salt="another tenant") == (True, 0)

    def test_the_rest_follows_a_prefix_in_memory(self, server, folder):
        tokens = prompt(150, "rest")
        save(server, folder, tokens)
        assert server.ask(tokens[:70] + prompt(30, "branch")) == (True, 64)
        assert server.ask(tokens) == (True, 144 - 64)
        assert server.ask_afresh(tokens[:70] + prompt(30, "branch")) == (True, 96)

    @pytest.mark.parametrize("damage", DAMAGES)
    def test_a_damaged_page_is_a_miss_and_is_saved_again(self, server, folder, damage):
        tokens, before = prompt(100, damage.__name__), server.metric("kvferry_files_damaged_total")
        damage(*ending_at(save(server, folder, tokens), 64))
        assert server.ask(tokens) == (True, 48)
        assert server.ask([*tokens, 5]) == (True, 0)  # from the radix cache
        assert server.ask_afresh(tokens) == (True, 96)
        assert server.metric("kvferry_files_damaged_total") == before + 1

    def test_without_the_checks_a_damaged_page_poisons_the_radix_cache(self, server, folder):
        tokens = prompt(100, "control")
        right = server.generate(tokens)
        server.flush()
        server.admin("POST", "/hicache/storage-backend/clear")
        zero(*ending_at(save(server, folder, tokens), 64))
        (server.switches / "unchecked").touch()
        outcome = server.ask(tokens)
        (server.switches / "unchecked").unlink()
        assert outcome == (False, 96)
        assert server.generate(tokens).tokens != right.tokens
        assert server.ask_afresh(tokens) == (True, 48)

    def test_a_seeded_run_is_never_wrong(self, server, folder):
        assert seeded_run(server, folder, 0) > 500

    def test_old_weights_never_come_back(self, server, folder):
        tokens, new = prompt(100, "weights"), Model.tiny("full", folder, seed=1)
        save(server, folder, tokens)
        server.load(new)
        assert server.ask_afresh(tokens, new) == (True, 0)
        assert server.ask_afresh(tokens, new) == (True, 96)
        (server.switches / "one_name").touch()
        outcome = server.ask_afresh(tokens, new)
        (server.switches / "one_name").unlink()
        assert outcome == (False, 96)
        server.load(server.model)
        assert server.ask_afresh(tokens) == (True, 96)

    def test_storage_pauses_while_the_radix_cache_has_old_weights(self, server, folder):
        tokens, new = prompt(100, "unflushed"), Model.tiny("full", folder, seed=2)
        assert server.ask(tokens[:50]) == (True, 0)
        before = len(server.log.read_text())
        server.load(new, flush_cache=False)
        assert server.ask(tokens, new) == (False, 0)  # SGLang was told to keep its cache
        assert "storage is paused" in server.log.read_text()[before:]
        assert server.ask_afresh(tokens[:50], new) == (True, 0)
        assert server.ask_afresh(tokens, new) == (True, 48)
        server.load(server.model)

    def test_clearing_empties_the_store(self, server, folder):
        assert save(server, folder, tokens := prompt(50, "clear"))
        assert server.admin("POST", "/hicache/storage-backend/clear")[0] == 200
        assert not files(folder / "store")
        assert server.ask_afresh(tokens) == (True, 0)

    def test_it_cannot_join_a_running_server(self, server, folder):
        assert server.admin("DELETE", "/hicache/storage-backend")[0] == 200
        config = {"hicache_storage_backend_extra_config_json": json.dumps(BACKEND | on_disk(folder / "store"))}
        status, text = server.admin("PUT", "/hicache/storage-backend", hicache_storage_backend="dynamic", **config)
        assert status == 400 and "can't join a running server" in text
        assert server.ask(prompt(50, "clear")) == (True, 0)


class TestRestart:
    def test_pages_outlive_their_server_and_its_layout(self, launch, folder):
        model, tokens = Model.tiny("full", folder), prompt(200, "restart")
        first = launch(model, "layer_first").ready()
        saved = save(first, folder, tokens[:120])
        first.kill()
        zero(*ending_at(saved, 96))
        second, third = launch(model, "page_first", bugs=True), launch(model, "page_first_direct")
        assert second.ready().ask_afresh(tokens) == (True, 80)
        assert third.ready().ask_afresh(tokens) == (True, 192)


class TestWindows:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, launch, folder):
        return launch(Model.tiny("window", folder)).ready()

    def test_a_damaged_window_is_a_miss_and_is_saved_again(self, server, folder):
        saved = save(server, folder, tokens := prompt(100, "window"))
        assert server.ask_afresh(tokens) == (True, 96)
        full = metadata(*ending_at(saved, 96))["spec"]
        windows = [path for path in saved if metadata(path)["spec"] != full]
        assert len(windows) >= 2
        for path in windows:
            zero(path)
        assert server.ask_afresh(tokens) == (True, 0)
        assert server.ask_afresh(tokens) == (True, 96)

    def test_a_seeded_run_is_never_wrong(self, server, folder):
        assert seeded_run(server, folder, 1) > 300


class TestTwoRanks:
    def test_one_ranks_damage_is_a_miss_on_both(self, launch, folder):
        server, tokens = launch(Model.tiny("full", folder), tp_size=2).ready(), prompt(100, "ranks")
        pair = ending_at(save(server, folder, tokens), 48)
        assert len({metadata(path)["spec"] for path in pair}) == 2
        assert server.ask_afresh(tokens) == (True, 96)
        for path in pair:
            zero(path)
            assert server.ask_afresh(tokens) == (True, 32)
            assert server.ask_afresh(tokens) == (True, 96)


class TestLatentInABucket:
    def test_two_ranks_save_and_one_loads(self, launch, folder):
        from obstore.store import from_url

        model, tokens, url = Model.tiny("mla", folder), prompt(150, "bucket"), "s3://bucket/kv"
        with s3_server("moto", folder) as s3:
            assert request(s3.port, "PUT", "/bucket").status == 200
            options = s3_options(s3.port)
            bucket = from_url(url, **options)
            keys = {f"AWS_{name.upper()}": options.pop(name) for name in ("access_key_id", "secret_access_key")}
            store = {"url": url, "options": options}
            two = launch(model, store=store, environment=dict(keys), tp_size=2)
            one = launch(model, "layer_first", store=store, environment=dict(keys))
            assert two.ready().ask_afresh(tokens) == (True, 0)
            assert one.ready().ask_afresh(tokens) == (True, 144)
            (name,) = [each["path"] for each in bucket.list().collect() if each["path"].split("-")[-2] == "128"]
            bucket.put(name, bytes(bucket.get(name).bytes())[:-4096] + bytes(4096))
            right, loaded = two.ask_afresh(tokens)
            assert right and 64 <= loaded < 128
            assert one.ask_afresh(tokens) == (True, 144)
        assert one.ask_afresh(tokens) == (True, 0)  # the bucket has gone


class TestPrefill:
    def test_stored_pages_reach_a_decode_instance(self, launch, folder):
        model, tokens = Model.tiny("full", folder), prompt(100, "prefill")
        prefill, decode = launch(model, role="prefill", plugins=["kvferry"]), Server(folder, model, "decode")
        try:
            pair = Pair(model, prefill.ready(), decode.ready())
            assert pair.is_right(tokens)
            prefill.flush()
            zero(*ending_at(files(folder / "store"), 64))
            assert pair.is_right(tokens)
            assert prefill.metric("kvferry_tokens_admitted_total") == 48
            assert prefill.metric("kvferry_transfers_total", direction="send", outcome="verified") == 2
        finally:
            decode.kill()


class TestPretrained:
    @pytest.mark.model
    def test_smollm2_answers_from_storage(self, launch, folder):
        from huggingface_hub import snapshot_download

        path = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
        server, tokens = launch(Model(path), page_size=64).ready(), prompt(200, "pretrained")
        saved = save(server, folder, tokens)
        assert server.ask_afresh(tokens) == (True, whole_pages(tokens))
        zero(*ending_at(saved, 96))  # within the second page
        assert server.ask_afresh(tokens) == (True, 64)


class TestRefusals:
    def test_a_server_that_cannot_be_served_does_not_start(self, launch, folder):
        full, gdn = Model.tiny("full", folder), Model.tiny("gdn", folder)
        state = {"max_mamba_cache_size": 32, "mamba_radix_cache_strategy": "no_buffer", "page_size": 1}
        servers = {
            "does not support SGLang's MambaPoolHost": launch(gdn, **state),
            "needs a multiple of 16 as --page-size, not 8": launch(full, page_size=8),
            "(--hicache-host-memory-mode)": launch(full, hicache_host_memory_mode="buffer_only"),
        }
        for message, server in servers.items():
            assert message in server.refusal()

    def test_it_is_never_silently_off_or_untested(self, launch, folder):
        model = Model.tiny("full", folder)
        untested = launch(model, bugs=True, environment={"SGLANG_TEST_RELEASE": "1.0.2"})
        unused = launch(model, plugins=["kvferry"], enable_hierarchical_cache=False)
        assert "and this is 1.0.2" in untested.refusal()
        assert "needs --enable-hierarchical-cache" in unused.refusal()
