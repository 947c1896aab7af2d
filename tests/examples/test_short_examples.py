"""Each short example runs as a script, and prints what it promises."""

import ast
import re
import runpy
from pathlib import Path

import pytest

import kvferry.engine

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(capsys):
    def lines(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return lines


def test_the_smallest_transfer(run):
    assert run("smallest_transfer.py") == [
        "verified, 64 tokens, 0 repairs; meta: {'first_token': 42}; exact: True; cached: 64 tokens"
    ]


def test_a_hosts_own_tensors(run):
    assert run("host_tensors.py") == ["verified, 64 tokens, 0 repairs; exact: True"]


def test_one_ranks_veto_holds_for_both(run):
    first, second, sender = run("rank_veto.py")
    assert first.removeprefix("rank 0") == second.removeprefix("rank 1")
    cached, damaged_from = re.match(
        r"rank 0 cached (\d+) of 256 tokens: not verified \(content\).*rank 1: content of .* at tokens (\d+)", first
    ).groups()
    assert cached == damaged_from
    assert sender == "prefill was told: content"


def test_a_fleet_shares_prefixes_and_no_flipped_bit(run):
    assert run("fleet.py") == [
        "turn-1 on A: 0 cached, 0 fetched, 64 computed",
        "turn-2 on B: 0 cached, 64 fetched, 64 computed",
        "turn-3 on C: 0 cached, 128 fetched, 64 computed",
        "turn-4 on A: 64 cached, 128 fetched, 64 computed",
        "turn-4-again on B: 128 cached, 64 fetched, 64 computed",
        "A: B met 1 bad, a scrub dropped 7",
        "B: B met 0 bad, a scrub dropped 0",
        "C: B met 0 bad, a scrub dropped 0",
    ]


def test_a_blocking_host(run):
    *joined, cached = run("blocking_host.py")
    assert sorted(joined) == [
        f"request-{n} joins the batch: verified, 64 tokens, 0 repairs; meta: {{'first_token': {n}}}" for n in range(3)
    ]
    assert cached == "cached: [64, 64, 64]"


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.py")), ids=lambda path: path.name)
def test_examples_use_the_public_api_only(path):
    public = {
        "kvferry.engine": set(kvferry.engine.__all__),
        "kvferry.engine.hosts.transformers": {"PagedModel"},
        "kvferry.transport.faults": {"FaultPlan", "KINDS"},
    }
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("kvferry"):
            assert {alias.name for alias in node.names} <= public[node.module]
        if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
            assert ast.unparse(node.value) == "self", ast.unparse(node)
