"""The demo: with its real model and new interpreters, and otherwise with a tiny model and forked processes."""

import functools
import json
import re
import shutil
import subprocess
import sys

import pytest
import seam.command
import tokenizers
import torch
import transformers

from kvferry.engine.cli.demo.inputs import make_requests
from kvferry.engine.cli.main import main
from kvferry.transport.faults import KINDS

BYTES_PER_TOKEN = 2 * 2 * 2 * 8 * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny random Llama with a byte-level tokenizer, whose checkpoint asks for sampling."""
    path = tmp_path_factory.mktemp("model")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3)
    llama = transformers.LlamaForCausalLM(config)
    llama.generation_config.update(do_sample=True, repetition_penalty=2.0)
    llama.save_pretrained(path)
    return str(path)


@pytest.fixture
def forks(monkeypatch):
    seam.command.fork_workers(monkeypatch)


@pytest.fixture(scope="module")
def real_demo(tmp_path_factory):
    """Runs the command with one store. Each set of options runs once."""
    folder = tmp_path_factory.mktemp("demo")

    @functools.cache
    def report(*options):
        command = [sys.executable, "-m", "kvferry.engine.cli", "demo", "--store=kv", "--max-new-tokens=12", "--json"]
        run = subprocess.run([*command, *options], cwd=folder, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return json.loads(run.stdout)

    return report


@pytest.mark.model
def test_the_real_model_answers_through_a_fault(real_demo):
    report = real_demo("--fault=flip_bit")
    clean, repaired, recomputed, last = requests = report["requests"]
    assert report["prefill_pid"] != report["decode_pid"]
    assert [request["matches_single_process"] for request in requests] == [True] * 4
    assert [request["verified"] for request in requests] == [True, True, False, True]
    assert [request["repairs"] for request in requests] == [0, 1, 2, 0]
    assert [request["reused_tokens"] > 100 for request in requests] == [False, True, True, True]
    assert repaired["evidence"]
    assert recomputed["reason"] == "content"
    assert recomputed["recomputed_tokens"] == recomputed["prompt_tokens"] - recomputed["verified_tokens"] > 0
    for request in clean, last:
        assert request["bytes_moved"] == (request["prompt_tokens"] - request["reused_tokens"]) * 46_080
        assert request["faults_injected"] == 0


@pytest.mark.model
def test_a_second_run_of_the_real_model_starts_from_the_disk(real_demo):
    cold = real_demo("--fault=flip_bit")["requests"][0]
    (warm,) = real_demo("--prompt", make_requests(None, faulty=False)[0].prompt)["requests"]
    length = cold["prompt_tokens"]
    assert (cold["disk"]["computed_tokens"], cold["disk"]["saved_bytes"]) == (length, length // 16 * 16 * 46_080)
    assert (warm["disk"]["computed_tokens"], warm["disk"]["saved_bytes"]) == (length % 16, 0)
    assert warm["disk"]["loaded_tokens"] > 100
    assert warm["answer_tokens"] == cold["answer_tokens"]
    assert warm["matches_single_process"]


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_every_kind_of_fault_shows(kind, folder, forks, capsys):
    assert main(["demo", "--model", folder, "--max-new-tokens=4", "--json", *["--fault", kind] * bool(kind)]) == 0
    requests = json.loads(capsys.readouterr().out)["requests"]
    assert all(request["matches_single_process"] for request in requests)
    assert [bool(request["faults_injected"]) for request in requests] == [False, bool(kind), bool(kind), False]
    outcomes = ["recomputed" if r["recomputed_tokens"] else "repaired" if r["repairs"] else "clean" for r in requests]
    harmless = ["clean", "clean"]
    middle = {None: harmless, "delay": harmless, "disconnect": ["recomputed"] * 2}.get(kind, ["repaired", "recomputed"])
    assert outcomes[:3] == ["clean", *middle]
    assert requests[3]["verified"]


def test_the_text_tells_of_repair_and_recompute_and_a_mismatch_fails(folder, forks, capfd, monkeypatch):
    seam.command.change_reference_answer(monkeypatch, number=4)
    assert main(["demo", "--model", folder, "--fault", "skip", "--transport", "tcp", "--max-new-tokens", "6"]) == 1
    out, err = capfd.readouterr()
    opening, clean, repaired, recomputed, wrong, closing = out.split("\n\n")
    assert f"{BYTES_PER_TOKEN} B of KV a token" in opening
    assert "verdict  verified\n" in clean
    assert "over tcp" in clean
    assert "verified after 1 repair" in repaired
    assert "refused (coverage) after 2 repairs, so decode recomputed" in recomputed
    assert all("caught   rank 0" in text for text in (repaired, recomputed))
    assert "DIFFERS" in wrong
    assert closing.startswith("3 of 4 answers match")
    assert "requests [4] differ" in err


def test_the_text_tells_what_the_disk_gave_and_damage_costs_only_a_recompute(folder, forks, tmp_path, capsys):
    def run(*options):
        prompt = ["--prompt", "a ferry " * 8 + "sails", "--max-new-tokens=4"]
        assert main(["demo", "--model", folder, "--store", str(tmp_path), *prompt, *options]) == 0
        return capsys.readouterr().out

    assert re.search(r"loaded 0 tokens .* computed 69; saved 16.0 KiB.*Run it again", run(), re.DOTALL)
    assert re.search(r"loaded 64 tokens .* computed 5; saved 0 B.*after 1 repair", run("--fault=flip_bit"), re.DOTALL)
    third = next(path for path in tmp_path.rglob("*.safetensors") if b'"tokens":"48"' in path.read_bytes())
    third.write_bytes(third.read_bytes()[:-4] + b"junk")
    assert re.search(r"loaded 32 tokens .* computed 37; saved 4.0 KiB", run())


def test_other_weights_under_the_same_name_do_not_get_the_stored_kv(folder, forks, tmp_path, capsys):
    copy, loaded = shutil.copytree(folder, tmp_path / "model"), []
    for tuned in False, False, True:
        if tuned:
            llama = transformers.AutoModelForCausalLM.from_pretrained(folder)
            llama.model.layers[0].self_attn.v_proj.weight.data.neg_()
            llama.save_pretrained(copy)
        options = ["--store", str(tmp_path / "kv"), "--prompt", "a ferry " * 5, "--max-new-tokens=4", "--json"]
        assert main(["demo", "--model", str(copy), *options]) == 0
        loaded.append(json.loads(capsys.readouterr().out)["requests"][0]["disk"]["loaded_tokens"])
    assert loaded == [0, 32, 0]


def test_recurrent_state_is_saved_before_the_last_token(folder, forks, tmp_path, capsys):
    torch.manual_seed(0)
    config = transformers.Mamba2Config(
        vocab_size=256, hidden_size=16, num_hidden_layers=2, num_heads=4, head_dim=8, state_size=4, n_groups=1
    )
    transformers.Mamba2ForCausalLM(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    loaded = []
    for prompt in "a ferry sails", "a ferry sails", "a ferry sail":
        options = ["--store", str(tmp_path / "kv"), "--prompt", prompt, "--max-new-tokens=3", "--json"]
        assert main(["demo", "--model", str(tmp_path), *options]) == 0
        loaded.append(json.loads(capsys.readouterr().out)["requests"][0]["disk"]["loaded_tokens"])
    assert loaded == [0, 12, 0]


def test_help_lists_every_fault(capsys):
    assert main(["demo", "--help"]) == 0
    assert set(KINDS) <= set(capsys.readouterr().out.replace(",", " ").split())


def one_line(capfd, *options):
    assert main(["demo", "--json", *options]) == 2
    out, err = capfd.readouterr()
    assert not out
    assert err.count("\n") == 1, err
    return err


def test_a_missing_extra_gets_a_remedy(capfd, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'transformers" in one_line(capfd)


def test_mistakes_get_a_remedy(folder, forks, tmp_path, capfd):
    assert "flip_bit" in one_line(capfd, "--fault", "gremlins")
    assert "there is no folder" in one_line(capfd, "--model", str(tmp_path / "absent"))
    assert "config, weights and tokenizer" in one_line(capfd, "--model", str(tmp_path))
    transformers.RwkvConfig().save_pretrained(tmp_path)
    assert "does not know the cache of model_type 'rwkv'" in one_line(capfd, "--model", str(tmp_path))
    assert "exceed the model's 2048" in one_line(capfd, "--model", folder, "--max-new-tokens", "2k")
    assert "this is a file" in one_line(capfd, "--model", folder, "--store", str(tmp_path / "config.json"))
    assert "it is empty" in one_line(capfd, "--model", folder, "--prompt", "")
