"""What `collect` stores: whole after a kill, resumed, and never mixed with another runtime's timings."""

import codecs
import itertools
import json
import shutil
import signal
from importlib.metadata import version
from pathlib import Path

import pytest
import seam.command
from ops_support import CONFIG, collect_until_killed, published, rows

from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.measure import runtime
from kvferry.engine.cli.measure.publish import sole_writer
from kvferry.engine.cli.measure.table import TimingTable

EARLIER = "collect tiny.json --tokens 16,32 --out timings"
LONGER = "collect tiny.json --tokens 16,32,64 --out timings"


def move_to_another_runtime(**facts):
    """Leaves `timings` as `collect` would have written it with these facts."""
    table = TimingTable.load(Path("timings"))
    table.runtime |= facts
    table.save(Path("timings"))


def killed_runs(forks, start, *, atomic=True):
    """Leaves `timings` as a kill before each change to a file does, in turn."""
    for step in itertools.count(1):
        shutil.rmtree("timings", ignore_errors=True)
        if start != "empty":
            shutil.copytree("earlier", "timings", symlinks=start == "collected")
        line = LONGER if start != "empty" else "collect tiny.json --tokens 16 --out timings"
        process = forks(target=collect_until_killed, args=(line, step, atomic))
        process.start()
        process.join()
        if process.exitcode == 0:
            return
        assert process.exitcode == -signal.SIGKILL
        yield step


@pytest.mark.parametrize("start", ["empty", "collected", "copied without links"])
def test_a_kill_at_any_point_leaves_a_whole_table_and_a_rerun_times_the_rest(start, kvferry, timer, forks):
    kvferry(EARLIER.replace("timings", "earlier"))
    earlier, sizes = [] if start == "empty" else rows("earlier"), set()
    for _ in killed_runs(forks, start):
        left = rows() if TimingTable.load(Path("timings")) else []
        assert left[: len(earlier)] == earlier
        timer.timed.clear()
        kvferry(LONGER)
        assert [case.tokens for case in timer.timed] == [16, 32, 64][len(left) :]
        assert rows()[: len(left)] == left
        assert len(list(Path("timings").iterdir())) == 4  # the two files, their snapshot and its link
        sizes.add(len(left))
    assert sizes == {len(earlier), len(earlier) + 1}


def test_written_one_by_one_the_files_would_not_survive_a_kill(kvferry, timer, forks):
    kvferry(EARLIER.replace("timings", "earlier"))
    with pytest.raises(UsageError, match="its hash is not the one in the manifest"):
        for _ in killed_runs(forks, "collected", atomic=False):
            TimingTable.load(Path("timings"))


def test_a_rerun_times_what_is_new_or_failed_and_nothing_else(kvferry, timer):
    timer.failing = {32}
    assert kvferry(EARLIER, status=1).err.endswith('no room, "none"\n')
    kept, failed = rows()
    assert (failed["error"], failed["median_ms"]) == ('no room, "none"', "")
    timer.failing, timer.timed = set(), []
    assert "2 measured, 1 kept, 0 failed" in kvferry(LONGER).out
    assert [case.tokens for case in timer.timed] == [32, 64]
    assert rows()[0] == kept
    before = published()
    assert "0 measured, 2 kept" in kvferry(EARLIER).out
    assert published() == before


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("code", "code has changed"), ("torch", f"torch was 9 and is {version('torch')}"), ("cpu", "cpu was")],
)
def test_timings_of_another_runtime_are_not_mixed_in(name, complaint, kvferry, timer):
    kvferry(EARLIER)
    move_to_another_runtime(**{name: "9"})
    before = published()
    assert complaint in kvferry(LONGER, status=2).err
    assert (published(), len(timer.timed)) == (before, 2)
    run = kvferry("estimate timings --tokens 20 --json")
    assert complaint in run.err
    assert complaint in run.json["warnings"][0]


def test_a_table_of_failures_can_be_finished_once_the_install_is_mended(kvferry, timer):
    timer.failing = {16, 32}
    kvferry(EARLIER, status=1)
    assert "no room" in kvferry("estimate timings --tokens 20", status=2).err
    move_to_another_runtime(torch="1.0.0")
    timer.failing = set()
    kvferry(EARLIER)
    assert not kvferry("estimate timings --tokens 20").err


def test_the_code_hash_follows_the_source_and_not_its_place(tmp_path):
    hashes = []
    for place, text in ("a", "x = 1"), ("b", "x = 1"), ("c", "x = 2"):
        (tmp_path / place / "kernels").mkdir(parents=True)
        (tmp_path / place / "kernels/cpu.py").write_text(text)
        hashes.append(runtime.code_hash(tmp_path / place))
    assert hashes[0] == hashes[1] != hashes[2]


def test_another_model_cannot_take_a_name_that_has_timings(kvferry, timer):
    kvferry(EARLIER)
    assert "another config or dtype" in kvferry(f"{LONGER} --dtype float32", status=2).err
    Path("tiny.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 3}))
    assert "another config or dtype" in kvferry(LONGER, status=2).err
    Path("tiny").mkdir()
    Path("tiny/config.json").write_text(json.dumps(CONFIG))
    assert "two different models are named 'tiny'" in kvferry("collect tiny tiny.json --out other", status=2).err


def test_a_model_in_the_hubs_cache_goes_by_its_name(kvferry, timer):
    (folder := Path("models--owner--Tiny-1B/snapshots/0123abc")).mkdir(parents=True)
    shutil.copy("tiny.json", folder / "config.json")
    kvferry(f"collect {folder} {folder}/config.json --tokens 16 --out timings")
    assert [row["model"] for row in rows()] == ["Tiny-1B"]


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("manifest.json", lambda data: data[:100], "is not readable JSON"),
        ("manifest.json", lambda data: b"\xff\x00\x80", "is not readable JSON"),
        ("manifest.json", lambda data: b"[]", "is not a manifest"),
        ("manifest.json", lambda data: b'{"name": "a web app"}', "is not a manifest"),
        ("manifest.json", lambda data: data.replace(b'"version": 2', b'"version": 99'), "has version 99"),
        ("manifest.json", lambda data: data.replace(b'"torch": "', b'"torch": "1'), "has been edited"),
        ("manifest.json", None, "is missing"),
        ("table.csv", lambda data: data.replace(b"2.16", b"1.16"), "has been edited"),
        ("table.csv", lambda data: data[:-20], "has been edited"),
        ("table.csv", None, "is missing"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_refused_and_left_alone(name, change, complaint, kvferry, timer):
    kvferry(EARLIER)
    path = Path("timings", name)
    path.unlink() if change is None else path.write_bytes(change(path.read_bytes()))
    before = {file: file.read_bytes() for file in Path("timings").rglob("*.*") if file.is_file()}
    for line in LONGER, "estimate timings --tokens 20":
        assert f"{path} {complaint}" in kvferry(line, status=2).err
    assert {file: file.read_bytes() for file in Path("timings").rglob("*.*") if file.is_file()} == before


def test_the_two_files_are_enough_even_after_a_trip_through_windows(kvferry, timer):
    kvferry(EARLIER)
    Path("copy").mkdir()
    for name, data in zip(["table.csv", "manifest.json"], published(), strict=True):
        Path("copy", name).write_bytes(codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"))
    assert kvferry("estimate copy/table.csv --tokens 20").out == kvferry("estimate timings --tokens 20").out
    assert "1 measured, 2 kept" in kvferry(LONGER.replace("timings", "copy")).out


def test_links_that_were_copied_without_their_files_are_not_an_empty_folder(kvferry, timer):
    kvferry(EARLIER)
    shutil.copytree("timings", "copy", symlinks=True, ignore=shutil.ignore_patterns(".*"))
    for line in LONGER, "estimate timings --tokens 20":
        assert "left out hidden files" in kvferry(line.replace("timings", "copy"), status=2).err


def test_a_folder_without_links_is_refused_before_anything_is_timed(kvferry, timer, monkeypatch):
    seam.command.refuse_symbolic_links(monkeypatch)
    assert "collect on a local disk" in kvferry(EARLIER, status=1).err
    assert not timer.timed


def test_the_users_own_files_in_the_folder_are_left_alone(kvferry, timer):
    (store := Path("timings/.kvferry-store")).mkdir(parents=True)
    own = [store / "index", Path("timings/.kvferry-secret")]
    for path in own:
        path.write_text("mine")
    kvferry(EARLIER)
    assert [path.read_text() for path in own] == ["mine", "mine"]


@pytest.mark.parametrize("kind", ["file", "folder", "link"])
def test_a_folder_with_the_users_own_current_is_refused(kind, kvferry, timer):
    (current := Path("timings/.current")).parent.mkdir()
    if kind == "link":
        current.symlink_to("release-7")
    elif kind == "folder":
        current.mkdir()
    (own := current / "notes" if kind == "folder" else current).write_text("mine")
    assert "timings/.current is not" in kvferry(EARLIER, status=2).err
    assert own.read_text() == "mine"


def test_one_collect_writes_to_a_folder_at_a_time(kvferry, timer):
    with sole_writer(Path("timings")):
        assert "another `kvferry collect` is writing" in kvferry(EARLIER, status=2).err
    kvferry(EARLIER)
