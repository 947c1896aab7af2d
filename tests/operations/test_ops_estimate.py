"""`kvferry estimate`, on tables whose times follow a known law."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import seam.command
from ops_support import CONFIG, TOKEN_BYTES, rows

from kvferry.engine.cli.main import main

VERSION_1 = Path(__file__).parent / "timings_v1"
VERSION_2 = Path(__file__).parent / "timings_v2"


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
    assert estimate(64, "--link 1Mbit")["link_ms"] == pytest.approx(64 * 512 * 8 / 1000)
    assert "another runtime" in kvferry("collect tiny.json --out timings", status=2).err


def test_a_table_of_version_2_still_opens(estimate):
    """`collect` wrote these files on a busy machine. They too must never be made again."""
    shutil.copytree(VERSION_2, "timings")
    result = estimate(64)
    assert result["transfer_ms"] == float(rows()[1]["median_ms"])
    assert "the machine was busy for 2 of these 2 timings" in result["warnings"][-1]


@pytest.mark.parametrize(
    "link", ["1Gbit", "1 Gbit/s", "1gbps", "1Gb/s", "1GbE", "1G", "1000Mbit", "125MB/s", ".125GBps"]
)
def test_a_slow_link_decides_the_time_however_it_is_written(link, collect, capsys):
    collect("--transport tcp")
    assert main(["estimate", "timings", "--tokens", "1m", "--link", link, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["link_ms"] == pytest.approx((1 << 20) * TOKEN_BYTES / 125_000)
    assert result["link_bytes_per_s"] == 125e6


def test_the_time_follows_the_link_until_the_machines_are_slower(collect, estimate, timer):
    timer.laws["transfer"] = lambda tokens: tokens / 4096
    collect("--transport tcp")
    slow, even, fast = (estimate("1m", f"--link {link}") for link in ("1Gbit", "8Gbit", "8Tbit"))
    assert slow["link_ms"] < slow["transfer_ms"] < 1.01 * slow["link_ms"]
    assert even["link_ms"] < even["transfer_ms"] < 1.1 * even["link_ms"]  # 16 chunks overlap
    assert fast["transfer_ms"] == pytest.approx(estimate("1m")["transfer_ms"], rel=1e-3)
    one_chunk = estimate(4096, "--link 8Gbit")
    assert one_chunk["transfer_ms"] == pytest.approx(one_chunk["local_ms"] + one_chunk["link_ms"], rel=1e-3)


def test_a_slow_link_moves_the_break_even_length(collect, estimate, kvferry):
    collect("--transport tcp", recompute=lambda tokens: 0.001 + tokens / 80)
    per_token_ms = 0.0015
    link = f"--link {TOKEN_BYTES / per_token_ms:f}kB/s"
    assert estimate(1000)["break_even_tokens"] == 800
    assert estimate(1000, link)["break_even_tokens"] == pytest.approx(2 / (1 / 80 - 1 / 100 - per_token_ms), abs=2)
    assert "recomputing is faster" in kvferry("estimate timings --tokens 1000 --link 1Mbit --plot chart.svg").out
    assert "0.001 Gbit/s" in Path("chart.svg").read_text()
    assert "give --link" in kvferry("estimate timings --tokens 1000").out


def test_each_decode_ranks_copy_crosses_the_link(collect, estimate, timer):
    timer.moved_per_token = 2 * TOKEN_BYTES
    collect("--transport tcp --parallel tp=4")
    assert estimate(1000, "--link 1MB/s")["link_ms"] == pytest.approx(2 * TOKEN_BYTES)


def test_a_link_uses_the_times_of_a_network_transport_or_warns(collect, estimate):
    collect()
    assert "these times are from shm" in estimate(500, "--link 100Gbit")["warnings"][0]
    collect("--transport tcp")
    result = estimate(500, "--link 100Gbit")
    assert (result["transport"], result["warnings"]) == ("tcp", [])


@pytest.mark.parametrize("link", ["100", "0Gbit", "fast", "1e999Gbit", "100Gbit/h"])
def test_a_speed_needs_its_unit(link, kvferry):
    assert "such as 100Gbit" in kvferry(f"estimate timings --tokens 5 --link {link}", status=2).err


def test_a_busy_machine_is_recorded_and_told_with_the_estimates_that_it_touches(kvferry, timer, estimate, monkeypatch):
    seam.command.report_busy_cpus(monkeypatch, [0.1, 0.0, 0.9, 0.6])
    assert kvferry("collect tiny.json --tokens 16,64 --transport shm,tcp --out timings").err.count("warning") == 1
    assert [row["busy_share"] for row in rows()] == ["0.1", "0.0", "0.9", "0.6"]
    assert estimate(32, "--transport shm")["warnings"] == []
    run = kvferry("estimate timings --tokens 32 --transport tcp --json")
    assert "busy for 2 of these 2 timings: other work took up to 90%" in run.json["warnings"][0]
    assert run.json["warnings"][0] in run.err
