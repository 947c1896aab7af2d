"""`kvferry store`."""

import io
import json
import sqlite3
import sys
from contextlib import closing

import pytest
from store_support import bytes_in, contents, files, flip, load, match, save
from support import BLOCK_BYTES, RECURRENT, SPEC, open_side

from kvferry.engine import DiskStore
from kvferry.engine.cli.main import main


@pytest.fixture
async def store(tmp_path):
    """Ten entries of one prompt, then three of another model's."""
    for spec, length in (SPEC, 160), (RECURRENT, 40):
        async with open_side(spec) as side:
            await save(side, DiskStore(tmp_path, spec, max_bytes=1 << 20), length)
    return DiskStore(tmp_path, SPEC)


@pytest.fixture
def command(store, capsys):
    def run(*arguments, status=0):
        assert main(["store", *arguments, str(store.path)]) == status
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else out

    return run


def test_stats(store, command):
    stats = command("stats", "--json")
    assert stats == store.stats()
    assert (stats["bytes"], stats["files"], stats["entries"]) == (bytes_in(store.path), len(files(store.path)), 13)
    assert [(spec["model"], spec["entries"]) for spec in stats["specs"]] == [("tiny@1", 10), ("mixed@1", 3)]
    assert all(text in command("stats") for text in ("of at most 1.0 MiB", "tiny@1", SPEC.fingerprint[:12]))


async def test_check_names_each_fault_and_changes_nothing_until_asked_to_repair(store, command):
    assert "Files checked: 14; faults: 0; all sound" in command("check")
    (flipped,), (gone,) = files(store.path, 96), files(store.path, 144)
    flip(flipped, -1)
    gone.unlink()
    before, report = contents(store.path), command("check", "--json", status=1)
    assert [[name[3:] for name in report[kind]] for kind in ("damaged", "missing")] == [[flipped.name], [gone.name]]
    assert "run again with --repair" in command("check", status=1)
    assert contents(store.path) == before
    assert "repaired" in command("check", "--repair")
    assert command("check", "--json")["ok"]
    assert (match(store, 160), store.stats()["damaged"], store.stats()["max_bytes"]) == (80, 2, 1 << 20)
    async with open_side() as side:
        assert (await load(side, store, 160)).verified_tokens == 80


def test_repair_takes_in_files_that_were_copied_here_and_mends_the_index(store, command):
    saved = {path: path.read_bytes() for path in files(store.path)}
    command("prune", "--all")
    for path, data in saved.items():
        path.write_bytes(data)
    assert len(command("check", "--repair", "--json")["unindexed"]) == 14
    assert match(store, 160) == 160
    (store.path / "kvferry-v1/index.sqlite").write_text("not a database")
    assert "damaged: the index" in command("check", status=1)
    command("check", "--repair")
    assert match(store, 160) == 160


@pytest.mark.parametrize("change", ["UPDATE totals SET bytes = bytes - 1", "UPDATE tails SET tokens = 39"])
def test_check_finds_an_index_that_disagrees_with_itself(store, command, change):
    with closing(sqlite3.connect(store.path / "kvferry-v1/index.sqlite")) as index, index:
        index.execute(change)
    assert command("check", "--repair", "--json")["index_damaged"]
    assert command("check", "--json")["ok"]


def test_prune_evicts_the_oldest_and_keeps_the_cap(store, command):
    assert command("prune", "--json")["evicted"] == 0
    before, report = bytes_in(store.path), command("prune", "--max-bytes", "64KiB", "--json")
    assert 7 * BLOCK_BYTES - 2048 < report["bytes"] == bytes_in(store.path) == before - report["freed_bytes"] <= 65536
    assert match(store, 160) == 160 - 16 * report["evicted"] > 0
    assert "Left: 0 " in command("prune", "--all")
    assert (files(store.path), store.stats()["max_bytes"]) == ([], 1 << 20)


@pytest.mark.parametrize(("arguments", "title"), [(["check"], "checking"), (["prune", "--all"], "pruning")])
def test_a_terminal_gets_a_progress_bar(command, monkeypatch, arguments, title):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    command(*arguments)
    assert f"{title}:   0%" in terminal.getvalue()


@pytest.mark.parametrize("action", ["stats", "check", "prune"])
def test_a_path_without_a_store_is_a_mistake_and_does_not_become_one(tmp_path, capsys, action):
    for path in tmp_path, tmp_path / "absent":
        assert main(["store", action, str(path)]) == 2
        assert f"there is no store at {path}" in capsys.readouterr().err
    assert not contents(tmp_path)
