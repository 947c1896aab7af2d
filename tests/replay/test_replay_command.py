"""`kvferry replay`, on traces that the tests make."""

import gzip
import io
import json
import random
import resource
import sys

import pytest
import seam.bugs

from kvferry.engine.cli.main import main
from kvferry.transport.faults import KINDS

BLOCK = 16
SMALL = "--block-tokens", BLOCK, "--chunk-tokens", 2 * BLOCK


def chats(count=40, seed=0):
    """Requests that go on from the full blocks of an earlier one, or from a system prompt."""
    rng, histories, fresh, rows = random.Random(seed), [[0]], iter(range(1, 10**6)), []
    for number in range(count):
        ids = rng.choice(histories) + [next(fresh) for _ in range(rng.randint(0, 5))]
        length = len(ids) * BLOCK
        if rng.random() < 0.7:
            length += rng.randint(1, BLOCK - 1)
            ids.append(next(fresh))
        histories.append(ids[: length // BLOCK])
        rows.append({"timestamp": 250 * number, "input_length": length, "output_length": 9, "hash_ids": ids})
    return rows


def reusable_tokens(rows):
    """The oracle: an unbounded cache of full blocks, which never gives a prompt its last token."""
    seen, total = set(), 0
    for row in rows:
        total += BLOCK * sum(each in seen for each in row["hash_ids"][: (row["input_length"] - 1) // BLOCK])
        seen.update(row["hash_ids"][: row["input_length"] // BLOCK])
    return total


def text_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


ROWS = chats()
CLEAN = text_of(ROWS)


@pytest.fixture
def run(tmp_path, capsys):
    def command(trace, *options):
        (path := tmp_path / "trace.jsonl").write_bytes(trace if isinstance(trace, bytes) else trace.encode())
        return main(["replay", str(path), *map(str, options)]), *capsys.readouterr()

    return command


@pytest.fixture
def counts(run):
    def of(trace, *options, status=0):
        seen, out, err = run(trace, *SMALL, "--json", *options)
        assert seen == status, err
        return {name: value for name, value in json.loads(out).items() if name not in ("latency_ms", "elapsed_s")}

    return of


@pytest.mark.parametrize(
    "options", [("--ranks", 1), (), ("--ranks", 3, "--prefill-ranks", 2), ("--transport", "tcp", "--prefill-ranks", 4)]
)
def test_without_faults_the_hit_rate_is_the_traces_own(counts, options):
    result, total = counts(CLEAN, *options), sum(row["input_length"] for row in ROWS)
    assert result["reused_tokens"] == result["trace_reusable_tokens"] == reusable_tokens(ROWS) > total / 3
    assert (result["requests"], result["transferred_tokens"]) == (40, total - reusable_tokens(ROWS))
    assert result["hit_rate"] == reusable_tokens(ROWS) / total
    assert result["faults_injected"] == result["repairs"] == result["poisoned_requests_without_gate"] == 0
    assert result["transport"] == ("tcp" if "tcp" in options else "shm")


@pytest.mark.parametrize("kind", KINDS)
def test_no_fault_gets_a_wrong_block_in_or_costs_a_hit(counts, kind):
    result = counts(CLEAN, "--limit", 15, "--faults", kind, "--fault-rate", "20%", "--max-repairs", 1)
    assert result["faults"] == {kind: result["faults_injected"]}
    assert result["wrong_blocks_admitted"] == result["wrong_blocks_reused"] == 0
    assert (result["requests"], result["reused_tokens"]) == (15, reusable_tokens(ROWS[:15]))
    assert bool(result["damaged_blocks_without_gate"]) == (kind not in ("duplicate", "delay", "disconnect"))


def test_without_the_gate_the_replay_fails_and_finds_the_damage_that_it_had_predicted(counts, monkeypatch):
    options = "--fault-rate", 0.1, "--faults", "flip_bit,skip", "--max-repairs", 0, "--ranks", 1
    gated = counts(CLEAN, *options)
    assert gated["recomputed_tokens"] > 0
    assert gated["poisoned_requests_without_gate"] > 0
    seam.bugs.commit_without_verdict(monkeypatch)
    trusting = counts(CLEAN, *options, status=1)
    assert trusting["wrong_blocks_admitted"] >= gated["damaged_blocks_without_gate"] > 0
    assert trusting["wrong_blocks_reused"] >= gated["poisoned_requests_without_gate"]


@pytest.mark.parametrize("max_repairs", [0, 2])
def test_damage_is_counted_for_each_later_reader_until_its_block_is_evicted(counts, max_repairs):
    first, other = ({"input_length": 2 * BLOCK + 1, "hash_ids": ids} for ids in ([1, 2, 3], [4, 5, 6]))
    options = "--fault-rate", 1, "--faults", "skip", "--max-repairs", max_repairs
    for pool_blocks, damaged, poisoned in (6, 4, 3), (3, 6, 2):
        result = counts(text_of([first, first, first, other, first]), *options, "--pool-tokens", pool_blocks * BLOCK)
        assert (result["damaged_blocks_without_gate"], result["poisoned_requests_without_gate"]) == (damaged, poisoned)


@pytest.mark.parametrize("options", [("--ranks", 1), ("--transport", "tcp", "--prefill-ranks", 1)])
def test_instances_that_share_reach_the_traces_own_hit_rate(counts, options):
    result = counts(CLEAN, "--instances", 3, *options)
    alone = sum(reusable_tokens(ROWS[first::3]) for first in range(3))
    assert result["reused_tokens"] == reusable_tokens(ROWS) > result["reused_tokens_alone"] == alone
    assert result["fetched_tokens"] == reusable_tokens(ROWS) - alone
    assert result["hit_rate_alone"] == alone / sum(row["input_length"] for row in ROWS)


def test_faults_among_instances_get_no_wrong_block_in_but_would_without_the_gate(counts, monkeypatch):
    same = text_of([{"input_length": 20 * BLOCK + 1, "hash_ids": list(range(21))}] * 4)
    options = "--instances", 4, "--faults", "flip_bit,skip", "--fault-rate", "20%", "--ranks", 1, "--max-repairs", 0
    results = [counts(trace, *options) for trace in (CLEAN, CLEAN, same)]
    assert results[0] == results[1]
    assert all(each["fetched_tokens"] and each["faults_injected"] for each in results)
    assert all(each["wrong_blocks_admitted"] == each["wrong_blocks_reused"] == 0 for each in results)
    seam.bugs.commit_without_verdict(monkeypatch)
    assert counts(same, *options, status=1)["wrong_blocks_admitted"] > 20  # more than prefill sent


def test_the_hit_rate_alone_is_that_of_each_instances_own_replay_when_pools_evict(counts, run):
    options = "--ranks", 1, "--pool-tokens", BLOCK * max(len(row["hash_ids"]) for row in ROWS)
    alone = sum(counts(text_of(ROWS[first::2]), *options)["reused_tokens"] for first in range(2))
    assert 0 < alone < sum(reusable_tokens(ROWS[first::2]) for first in range(2))
    status, out, _ = run(CLEAN, *SMALL, "--instances", 2, *options)
    assert (status, f"{alone:,} tokens, if the same instances shared nothing" in out) == (0, True)


def test_instances_whose_links_would_run_out_of_descriptors_are_refused(run, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    status, _, err = run(CLEAN, *SMALL, "--instances", 8)
    assert (status, "`ulimit -Hn` is 1,024" in err) == (2, True)


def test_a_seed_decides_the_faults(counts):
    results = [counts(CLEAN, "--limit", 15, "--fault-rate", 0.2, "--seed", seed) for seed in (1, 1, 2)]
    assert results[0] == results[1] != results[2]
    assert results[0]["repairs"] > 0


def test_a_small_pool_evicts_and_stays_right(counts):
    longest = BLOCK * max(len(row["hash_ids"]) for row in ROWS)
    result = counts(CLEAN, "--pool-tokens", longest, "--fault-rate", 0.1)
    assert 0 < result["reused_tokens"] < reusable_tokens(ROWS)
    assert result["wrong_blocks_admitted"] == result["wrong_blocks_reused"] == 0


def test_an_id_that_recurs_after_another_prefix_is_another_block(counts):
    rows = [{"input_length": 2 * BLOCK + 1, "hash_ids": ids} for ids in ([1, 2, 3], [9, 2, 3], [1, 9, 3])]
    assert counts(text_of(rows))["reused_tokens"] == BLOCK


def test_a_trace_as_people_save_it_gives_the_same_result(counts, monkeypatch, capsys):
    rows = ROWS[:12]
    fussy = [{"note": "é", **row, "timestamp": row["timestamp"] / 1000 + 0.5, "tags": [{}]} for row in rows]
    messy = "\r\n" + text_of(fussy).replace("\n", " \r\n\r\n").rstrip()
    retyped = [
        {"input_tokens": float(row["input_length"]), "hash_ids": [f"h{n}" for n in row["hash_ids"]]} for row in rows
    ]
    expected = counts(text_of(rows), "--fault-rate", 0.2)
    assert expected["faults_injected"] > 0
    for trace in (
        messy.encode("utf-8-sig"),
        messy.encode("utf-16"),
        gzip.compress(messy.encode("utf-8-sig")),
        text_of(rows[:5]).encode("utf-8-sig") + text_of(rows[5:]).encode("utf-8-sig"),
        text_of(retyped),
    ):
        assert counts(trace, "--fault-rate", 0.2) == expected

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(messy.encode()))))
    assert main(["replay", "-", "--json", "--fault-rate", "0.2", *map(str, SMALL)]) == 0
    assert json.loads(capsys.readouterr().out).items() >= expected.items()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"input_length": 20, "hash_ids": [1,', "not JSON"),
        ("[1, 2]", "not a JSON object"),
        ('{"hash_ids": [1]}', "`input_length` is missing"),
        ('{"input_length": 5}', "`hash_ids` is missing"),
        ('{"input_length": 0, "hash_ids": []}', "positive whole number, not 0"),
        ('{"input_length": 1.5, "hash_ids": [1]}', "positive whole number, not 1.5"),
        ('{"input_length": NaN, "hash_ids": [1]}', "positive whole number, not nan"),
        ('{"input_length": true, "hash_ids": [1]}', "positive whole number, not True"),
        ('{"input_length": 5, "hash_ids": 1}', "must be a list"),
        ('{"input_length": 5, "hash_ids": [null]}', "whole numbers or strings, not None"),
        ('{"input_length": 512, "hash_ids": [1]}', "give --block-tokens"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named_by_its_number(run, line, cause):
    status, out, err = run(f"{text_of(ROWS[:2])}\r\n{line}\n{CLEAN}", *SMALL)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "trace.jsonl, line 4: " in err
    assert cause in err


@pytest.mark.parametrize(
    ("trace", "options", "cause"),
    [
        ("\n\n", (), "has no requests"),
        (gzip.compress(CLEAN.encode())[:-20], (), "can't read"),
        (CLEAN, ("--pool-tokens", BLOCK), "for the longest prompt"),
        (CLEAN, ("--pool-tokens", 1 << 39), "give a smaller --pool-tokens"),
        (CLEAN, ("--fault-rate", 5), "not a share from 0 to 1"),
        (CLEAN, ("--faults", "gremlins"), "not 'gremlins'"),
        (CLEAN, ("--ranks", 17), "at most 16 ranks"),
        (CLEAN, ("--instances", 33), "--instances times --ranks is at most 64"),
        (CLEAN, ("--max-repairs", -1), "can't be -1"),
        (CLEAN, ("--block-tokens", "1000000m"), "--block-tokens is at most 1,048,576"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_mistake_is_explained(run, trace, options, cause):
    status, out, err = run(trace, *SMALL, *options)
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize(("typed", "percent"), [("1", 100), ("0.5", 50), ("1%", 1), ("100%", 100), ("0.01", 1)])
def test_the_fault_rate_that_was_taken_is_said(run, typed, percent):
    status, out, err = run(CLEAN, *SMALL, "--limit", 1, "--fault-rate", typed)
    assert (status, f"at a rate of {percent}% of chunks" in out) == (0, True)
    warning = f"--fault-rate {typed} means {percent}% of chunks; for {typed}%, write --fault-rate {typed}%\n"
    assert err == (warning if typed in ("1", "0.5") else "")


def test_the_summary_and_a_progress_bar_on_a_terminal(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    status, out, err = run(CLEAN, *SMALL, "--fault-rate", "10%")
    assert status == 0
    assert "/40" in err
    assert f"{reusable_tokens(ROWS):,} of {sum(row['input_length'] for row in ROWS):,} tokens" in out
    assert all(word in out for word in ("p99", "flip_bit", "repairs", "0 wrong blocks admitted", "later requests"))
