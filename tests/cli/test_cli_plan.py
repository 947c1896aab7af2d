import json

import huggingface_hub.constants
import pytest
import torch

from kvferry.engine import CacheSpec
from kvferry.engine.cli.main import main

LLAMA = {"model_type": "llama", "num_hidden_layers": 5, "num_key_value_heads": 4, "head_dim": 16}
HEAD_BYTES = 2 * 16 * 2  # K and V of one head, layer and token


@pytest.fixture
def plan(tmp_path, capsys):
    def run(config, *options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        status = main(["plan", str(tmp_path), *options])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in options and not status else out, err

    return run


def test_who_sends_what_to_uneven_stages(plan):
    status, report, err = plan(LLAMA, "--tokens", "1k", "--prefill", "tp=4", "--decode", "tp=2,pp=2", "--json")
    assert (status, err) == (0, "")
    assert report["bytes_per_token"] == 5 * 4 * HEAD_BYTES
    assert report["total_bytes"] == report["moved_bytes"] == 1024 * 5 * 4 * HEAD_BYTES
    assert report["transfers"] == [
        {
            "prefill_rank": head,
            "decode_rank": 2 * stage + head // 2,
            "bytes": 1024 * len(layers) * HEAD_BYTES,
            "layers": layers,
            "heads": {"k": [head], "v": [head]},
        }
        for stage, layers in enumerate([[0, 1, 2], [3, 4]])
        for head in range(4)
    ]


def test_a_latent_goes_to_every_rank_from_all_senders(plan):
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 4, "kv_lora_rank": 24, "qk_rope_head_dim": 8}
    _, report, _ = plan(config, "--tokens", "10", "--prefill", "tp=4", "--decode", "tp=2", "--json")
    assert (report["total_bytes"], report["moved_bytes"]) == (10 * 4 * 64, 2 * 10 * 4 * 64)
    assert {transfer["prefill_rank"] for transfer in report["transfers"]} == {0, 1, 2, 3}


@pytest.mark.parametrize(("tokens", "rows"), [(5, 5), (100, 8)])
def test_only_the_window_moves(plan, tokens, rows):
    _, report, _ = plan(LLAMA | {"model_type": "mistral", "sliding_window": 8}, "--tokens", str(tokens), "--json")
    assert report["moved_bytes"] == rows * 5 * 4 * HEAD_BYTES


def test_the_table(plan):
    status, out, _ = plan(LLAMA, "--tokens", "4,096", "--decode", "pp=2", "--kv-dtype", "fp8")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0
    assert lines[:2] == ["llama, 5 layers: 800 bytes a token.", "The cache of 4,096 tokens is 3.1 MiB."]
    assert "k_scale full 5 4,096 4 1 float32 320.0 KiB" in lines
    assert lines[-1] == "0 1 1.2 MiB 3-4 0-3 of k, k_scale, v, v_scale"


def test_a_declared_spec_can_be_planned(plan):
    spec = CacheSpec.attention("mine", layers=5, kv_heads=4, head_dim=16, dtype=torch.bfloat16)
    assert plan(spec.to_dict(), "--json")[1] == plan(LLAMA, "--json")[1] | {"model": "mine"}


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (LLAMA, ["--decode", "tp=2,cp=2"], "context parallelism (cp=2) is not supported"),
        (LLAMA, ["--prefill", "pp=6"], "pp=6 is more stages than"),
        (LLAMA, ["--tokens", "0"], "not a positive whole number"),
        (LLAMA, ["--dtype", "int8"], "dtype must be"),
        (LLAMA | {"model_type": "rwkv7"}, [], "'rwkv7'"),
        (LLAMA | {"num_hidden_layers": None}, [], "no num_hidden_layers"),
    ],
)
def test_mistakes_are_explained_on_stderr(plan, config, options, message):
    status, out, err = plan(config, "--json", *options)
    assert (status, out) == (2, "")
    assert message in err


def test_draft_layers_join_the_last_stage(plan):
    config = LLAMA | {"model_type": "glm4_moe", "num_hidden_layers": 4, "num_nextn_predict_layers": 1}
    assert plan(config, "--json")[1]["bytes_per_token"] == 4 * 4 * HEAD_BYTES
    status, report, err = plan(config, "--draft-layers", "--decode", "pp=2", "--json")
    assert (status, err, report["layers"], report["bytes_per_token"]) == (0, "", 5, 5 * 4 * HEAD_BYTES)
    assert [transfer["layers"] for transfer in report["transfers"]] == [[0, 1], [2, 3, 4]]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"num_nextn_predict_layers": 1}, "does not know the cache of the draft layers"),
        (CacheSpec.from_hf_config(LLAMA, model="m").to_dict(), "a saved spec already lists"),
    ],
)
def test_draft_layers_that_are_not_known_are_refused(plan, config, message):
    status, out, err = plan(config, "--draft-layers")
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (LLAMA | {"num_hidden_layers": 30_000}, [], "num_hidden_layers must be at most 2,048"),
        (LLAMA | {"num_hidden_layers": 2000, "num_key_value_heads": 30_000}, [], "120,000,000 heads in all"),
        (LLAMA | {"head_dim": 10**12}, [], "4 heads of 1,000,000,000,000 values"),
        (LLAMA | {"head_dim": 10**400}, [], "head_dim must be at most"),
        (LLAMA | {"layer_types": ["full_attention"] * 10**5}, [], "layer_types must be at most 4,096 entries long"),
        (LLAMA | dict.fromkeys(map(str, range(10**5))), [], "at most 4,096 fields"),
        (LLAMA | {"model_type": "glm4_moe", "num_nextn_predict_layers": 30_000}, ["--draft-layers"], "at most 64"),
        (LLAMA | {"num_hidden_layers": 1000}, ["--prefill", "1024", "--decode", "1024"], "too many to plan"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_absurd_numbers_are_refused(plan, config, options, message):
    status, out, err = plan(config, *options)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(("field", "message"), [("layer", "layers, and the most is"), ("width", "check the sizes")])
def test_absurd_numbers_in_a_saved_spec_are_refused(plan, field, message):
    saved = CacheSpec.from_hf_config(LLAMA, model="m").to_dict()
    saved["buffers"][0][field] = 10**15
    status, _, err = plan(saved, "--decode", "pp=2")
    assert (status, message in err) == (2, True)


@pytest.mark.model
def test_a_hub_name_stands_for_its_config_unless_a_folder_has_that_name(capsys, tmp_path, monkeypatch):
    def bytes_per_token(name):
        assert main(["plan", name, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["bytes_per_token"]

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    monkeypatch.chdir(tmp_path)
    assert bytes_per_token(name) == 30 * 2 * 3 * 64 * 2
    (tmp_path / name).mkdir(parents=True)
    (tmp_path / name / "config.json").write_text(json.dumps(LLAMA))
    assert bytes_per_token(name) == 5 * 4 * HEAD_BYTES


@pytest.mark.parametrize(
    ("name", "asks_the_hub"), [("owner/absent", True), ("./absent", False), ("absent.json", False), ("a/b/c", False)]
)
def test_only_what_could_be_a_hub_name_is_asked_of_the_hub(name, asks_the_hub, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert main(["plan", name]) == 2
    err = capsys.readouterr().err
    assert ("does not exist" in err, "the hub does not give it" in err) == (True, asks_the_hub)
