"""`kvferry estimate`, on tables whose times follow a known law."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from ops_support import CONFIG, TOKEN_BYTES, rows

VERSION_1 = Path(__file__).parent / "timings_v1"


@pytest.fixture
def collect(kvferry, timer):
    def run(options="", *, recompute=None, config=CONFIG, status=0):
        Path("model").mkdir(exist_ok=True)
        Path("model/config.json").write_text(json.dumps(config))
        timer.laws["recompute"] = recompute
        model = "--prefill model" if recompute else "model"
        kvferry(f"collect {model} --tokens 256,1k,4k --out timings {options}", status)

    return run


@pytest.fixture
def estimate(kvferry):
    return lambda tokens, options="": kvferry(f"estimate timings --tokens {tokens} --json {options}").json


@pytest.mark.parametrize(
    ("tokens", "basis"),
    [(16, "extrapolated"), (256, "measured"), (700, "interpolated"), (4096, "measured"), (20_000, "extrapolated")],
)
def test_a_fixed_cost_and_a_rate_are_recovered(tokens, basis, collect, estimate, kvferry):
    collect()
    result = estimate(tokens)
    assert result["transfer_ms"] == pytest.approx(2 + tokens / 100, rel=1e-3)
    assert (result["cache_bytes"], result["extrapolated"]) == (tokens * TOKEN_BYTES, basis == "extrapolated")
    assert (result["recompute_ms"], result["break_even_tokens"], result["warnings"]) == (None, None, [])
    assert f" ms ({basis}" in kvferry(f"estimate timings --tokens {tokens}").out


def test_a_sliding_window_stops_growing_between_two_measured_lengths(collect, estimate, timer):
    timer.laws["transfer"] = lambda tokens: 1 + min(tokens, 2000) / 50
    collect(config=CONFIG | {"model_type": "mistral", "sliding_window": 2000})
    assert estimate(2000)["transfer_ms"] == pytest.approx(41, rel=0.05)  # a line through the lengths gives 28


def test_noise_never_makes_a_longer_prompt_cheaper_beyond_the_table(collect, estimate, timer):
    timer.laws["transfer"] = {256: 3.0, 1024: 2.5, 4096: 2.0}.get
    collect()
    assert estimate("1m")["transfer_ms"] >= 2.0
    assert 0 < estimate(1)["transfer_ms"] <= 3.0


def test_attentions_square_is_followed(collect, estimate):
    def law(tokens):
        return 5 + tokens / 10 + tokens**2 / 20_000

    collect(recompute=law)
    for tokens in 512, 2048, 3000:
        assert estimate(tokens)["recompute_ms"] == pytest.approx(law(tokens), rel=0.1)


@pytest.mark.parametrize(
    ("recompute", "even", "extrapolated", "finding"),
    [
        (lambda tokens: 0.001 + tokens / 80, 800, False, "the transfer is faster from 800 tokens\n"),
        (lambda tokens: 0.0001 + tokens * 0.0102, 10_000, True, "from 10,000 tokens (extrapolated)"),
        (lambda tokens: 50 + tokens, 1, True, "the transfer is faster at every length"),
        (lambda tokens: 1 + tokens / 1000, None, True, "recomputing is faster"),
    ],
)
def test_the_break_even_length(recompute, even, extrapolated, finding, collect, estimate, kvferry):
    collect(recompute=recompute)
    result = estimate(1000)
    assert (result["break_even_tokens"], result["break_even_extrapolated"]) == (even, extrapolated)
    assert finding in kvferry("estimate timings --tokens 1000").out


def test_a_failed_case_plays_no_part(collect, estimate, timer):
    timer.failing = {4096}
    collect(status=1)
    result = estimate(4096)
    assert (result["transfer_lengths"], result["extrapolated"]) == ([256, 1024], True)
    assert "1 of the table's 3 cases failed" in result["warnings"][0]


def test_several_set_ups_are_all_listed_until_one_is_chosen(collect, estimate, kvferry):
    collect("--transport shm,tcp --parallel tp=1 --parallel tp=2/tp=1")
    result = estimate(500)
    assert len(result["estimates"]) == 4
    assert "transfer_ms" not in result
    result = estimate(500, "--model MODEL --transport tcp --parallel 2/1")
    assert (result["transport"], result["prefill_tp"], result["transfer_ms"]) == ("tcp", 2, pytest.approx(7))
    assert "model: tcp on cpu, tp=2 to tp=1" in kvferry("estimate timings --tokens 500 --wrapped", status=2).err


def test_the_chart(collect, estimate, kvferry, monkeypatch):
    collect(recompute=lambda tokens: 0.001 + tokens / 80)
    estimate(3000, "--plot")
    assert Path("estimate.png").read_bytes().startswith(b"\x89PNG")
    estimate(3000, "--plot chart.svg")
    assert all(label in Path("chart.svg").read_text() for label in ("even at 800", "recompute on cpu", "3,000 tokens"))
    assert "ends in .png" in kvferry("estimate timings --tokens 9 --plot chart.doc", status=2).err
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in kvferry("estimate timings --tokens 9 --plot", status=2).err


def test_a_table_of_version_1_still_opens(kvferry, estimate):
    """`collect` wrote these files. They must never be made again: users have their like."""
    shutil.copytree(VERSION_1, "timings")
    medians = {(row["kind"], row["transport"], row["tokens"]): row["median_ms"] for row in rows()}
    result = estimate(64, "--transport tcp")
    assert result["transfer_ms"] == float(medians["transfer", "tcp", "64"])
    assert result["recompute_ms"] == float(medians["recompute", "", "64"])
    assert (result["cache_bytes"], result["transfer_lengths"]) == (64 * 512, [16, 64, 256])
    another_runtime, failed = result["warnings"]
    assert "another runtime" in another_runtime
    assert "cases failed" in failed
    assert "another runtime" in kvferry("collect tiny.json --out timings", status=2).err
