"""`kvferry bench` and `collect`, with real transfers between processes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import ops_support
import pandas
import pytest
import seam.command
from ops_support import TOKEN_BYTES, rows

from kvferry.engine.cli.measure import runtime
from kvferry.engine.cli.measure.timer import take_runs


def test_bench_times_a_transfer_beside_memcpy(kvferry, forks):
    row = kvferry("bench tiny.json --tokens 1k --repeats 3 --json").json
    assert (row["status"], row["tokens"], row["repeats"], row["moved_bytes"]) == ("ok", 1024, 3, 1024 * TOKEN_BYTES)
    assert 0 < row["min_ms"] <= row["median_ms"] <= row["max_ms"]
    assert row["memcpy_ratio"] == pytest.approx(row["memcpy_median_ms"] / row["median_ms"], abs=1e-4)


def test_by_default_runs_go_on_until_there_are_enough_of_them_and_of_time(kvferry, forks, monkeypatch):
    seam.command.drop_minimum_timing_span(monkeypatch)
    assert kvferry("bench tiny.json --tokens 16 --json").json["repeats"] == 15
    clock = iter(range(100))
    assert take_runs(iter("abcdefgh"), 2, least_s=4, clock=lambda: next(clock)) == list("abcde")


def test_bench_moves_llama_3_8b_by_default(kvferry, forks):
    run = kvferry("bench --tokens 20 --repeats 1 --wrapped --no-readback")
    assert run.out.startswith("llama-3-8b, 20 tokens, shm on cpu, tp=1 to tp=1, wrapped, no readback: 2.5 MiB")
    assert not run.err


def test_wrong_bytes_never_become_a_figure(kvferry, forks, monkeypatch):
    seam.command.send_other_bytes(monkeypatch)
    run = kvferry("bench tiny.json --tokens 20 --repeats 1 --json", status=1)
    assert "has wrong bytes in '0.k'" in run.err
    assert not run.out


def test_only_the_runs_after_the_warm_ups_are_timed(kvferry, forks, monkeypatch):
    steps = seam.command.record_timing_steps(monkeypatch)
    row = kvferry("bench tiny.json --tokens 100 --repeats 1 --json").json
    runs = ["shuffle", "transfer", "memcpy"] * 3
    assert [step for step, *_ in steps] == ["open", "open", *runs, "check", "close", "idle"]
    _, whole_step_s, ends = steps[-5]
    span_s = max(end["end_s"] for end in ends) - min(end["start_s"] for end in ends)
    assert row["median_ms"] == pytest.approx(span_s * 1000, abs=1e-3)
    assert span_s < whole_step_s


def test_a_sweep_is_a_table_that_pandas_reads(kvferry, forks):
    Path("mla.json").write_text(
        json.dumps(ops_support.CONFIG | {"model_type": "deepseek_v3", "kv_lora_rank": 24, "qk_rope_head_dim": 8})
    )
    sweep = "--tokens 17,64 --transport shm,tcp --parallel tp=1 --parallel pp=2/tp=2"
    run = kvferry(f"collect tiny.json mla.json {sweep} --repeats 2 --out timings --json")
    assert (run.json["measured"], run.json["kept"], run.json["failed"], run.err) == (16, 0, 0, "")
    table = pandas.read_csv(run.json["table"])
    assert len(table.drop_duplicates(["model", "tokens", "transport", "prefill_pp", "decode_tp"])) == len(table) == 16
    assert list(table.median_ms) == [row["median_ms"] for row in run.json["rows"]]
    assert (table.median_ms.dtype, table.tokens.dtype, table.readback.dtype) == (float, int, bool)
    latent_bytes = 2 * (24 + 8) * 2 * table.decode_tp  # every decode rank needs the one head
    assert (table.moved_bytes == table.tokens * latent_bytes.where(table.model == "mla", TOKEN_BYTES)).all()


def test_memory_does_not_grow_from_case_to_case(kvferry, forks):
    Path("wide.json").write_text(json.dumps(ops_support.CONFIG | {"head_dim": 2048}))  # 32 KiB a token
    kvferry("collect wide.json --tokens 1024,1025,1026,1027 --wrapped --repeats 1 --out timings")
    first, *_, last = (int(row["idle_rss_bytes"]) for row in rows())
    assert last - first < 16 << 20  # half of one case's pool


def test_a_failed_case_is_kept_with_its_error_and_the_sweep_goes_on(kvferry, forks, monkeypatch):
    seam.command.kill_receiver_at(monkeypatch, tokens=48)
    run = kvferry("collect tiny.json --tokens 32,48,64,1000000m --repeats 1 --out timings", status=1)
    assert [row["status"] for row in rows()] == ["ok", "failed", "ok", "failed"]
    for row, line, cause in zip(rows()[1::2], run.err.splitlines(), ["signal 9", "the pool needs"], strict=True):
        assert cause in row["error"]
        assert line.startswith(f"failed: tiny, {int(row['tokens']):,} tokens") and line.endswith(row["error"])
        assert not any(value for name, value in row.items() if name.endswith(("_ms", "_bytes")))


def test_a_real_run_is_killed_and_resumed(kvferry, forks, monkeypatch):
    line = f"collect tiny.json --tokens {','.join(map(str, range(16, 28)))} --out timings --json"
    command = [sys.executable, "-m", "kvferry.engine.cli", *line.split(), "--repeats", "100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not (Path("timings/table.csv").exists() and rows()):
            time.sleep(0.005)
        process.kill()
        assert process.communicate(timeout=60)[0] == b""  # the pipes close once the workers have ended too
    before = rows()
    assert 0 < len(before) < 12
    then = json.loads(Path("timings/manifest.json").read_text())["runtime"]
    assert (then["torch"], then["cores"]) == (runtime.version("torch"), str(len(os.sched_getaffinity(0))))
    seam.command.pin_code_hash(monkeypatch, then["code"])
    result = kvferry(f"{line} --repeats 1").json
    assert (result["kept"], result["measured"]) == (len(before), 12 - len(before))
    assert rows()[: len(before)] == before


@pytest.fixture
def save_model(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "models")
    from tiny_models import tiny_model

    return lambda model_type: tiny_model(model_type).save_pretrained(model_type)


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3", "mamba2", "qwen3_next", "mixtral"])
def test_prefill_times_attention_latent_recurrent_and_expert_models(model_type, kvferry, forks, save_model):
    save_model(model_type)
    kvferry(f"collect {model_type}/config.json --prefill {model_type} --tokens 16,48 --repeats 2 --out timings")
    cases = [(row["kind"], row["model"], row["tokens"], row["status"]) for row in rows()]
    assert cases == [(kind, model_type, n, "ok") for kind in ("transfer", "recompute") for n in ("16", "48")]
    estimate = kvferry("estimate timings --tokens 48 --json").json
    assert [estimate["transfer_ms"], estimate["recompute_ms"]] == [float(row["median_ms"]) for row in rows()[1::2]]
    assert estimate["cache_bytes"] == int(rows()[1]["moved_bytes"])


def test_a_model_that_cannot_prefill_fails_only_those_cases(kvferry, forks, save_model):
    save_model("gpt2")  # 512 positions
    kvferry("collect --prefill gpt2 --tokens 16,600 --repeats 1 --out timings", status=1)
    assert [row["status"] for row in rows()] == ["ok", "ok", "ok", "failed"]
    assert "can't prefill 600 tokens" in rows()[-1]["error"]
    Path("gpt2/model.safetensors").unlink()
    assert "can't load gpt2" in kvferry("collect --prefill gpt2 --tokens 16 --repeats 1 --out other", status=1).err
