"""What every command shares: start-up, typed values, output and worker processes."""

import io
import os
import signal
import subprocess
import sys
import time
from argparse import ArgumentTypeError
from pathlib import Path

import pytest
from cli_workers import obey, obey_on_a_loop, relay

from kvferry.engine.cli import arguments, output
from kvferry.engine.cli.errors import CommandError, UsageError
from kvferry.engine.cli.main import main
from kvferry.engine.cli.processes import MessagePipe, WorkerSet, receive_all


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "kvferry.engine.cli", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "numba", "triton", "transformers", "zmq"}
    assert "demo" in run.stdout
    assert "plan" in run.stdout


def test_statuses(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith("kvferry ")
    for argv in [], ["nonsense"], ["plan"], ["plan", "no-such-config.json"]:
        assert main(argv) == 2
        out, err = capsys.readouterr()
        assert not out
        assert "kvferry" in err


def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    run = subprocess.run(
        [sys.executable, "-m", "kvferry.engine.cli", "--version"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (run.returncode, run.stderr) == (128 + signal.SIGPIPE, b"")


@pytest.mark.parametrize(
    ("parse", "good", "bad"),
    [
        (
            arguments.size,
            {"8GiB": 8 << 30, "500mb": 500 * 10**6, "1.5 G": 3 << 29, "64Ki": 65536, "4_096": 4096, "10B": 10},
            ["", "0", "-1GB", "GB", "1,5GB", "8 gigs", "nan"],
        ),
        (
            arguments.count,
            {"128k": 131072, "1M": 1 << 20, "32,768": 32768, "0.5k": 512},
            ["0", "1.5", "1,5", "-4", "k"],
        ),
        (arguments.listed(arguments.count), {"256, 1k,1024,": [256, 1024], "128,256": [128, 256]}, ["", "1,,2"]),
        (
            arguments.parallel,
            {"tp=4": (4, 1), "PP=3, TP=2": (2, 3), "8": (8, 1), "tp2,cp=1": (2, 1)},
            ["", "tp=0", "tp=2,tp=4", "ep=2", "cp=2", "tp=x", "tp=99999"],
        ),
    ],
)
def test_values_as_people_type_them(parse, good, bad):
    assert {text: parse(text) for text in good} == good
    for text in bad:
        with pytest.raises(ArgumentTypeError):
            parse(text)


def test_tables_align_figures_to_the_right():
    rows = [["a", 12345, output.format_bytes(1023)], ["bcdef", None, output.format_bytes(2**20 - 1)]]
    assert output.format_table(["name", "n", "size"], rows).splitlines() == [
        "name        n     size",
        "a      12,345  1,023 B",
        "bcdef       -  1.0 MiB",
    ]


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_on_a_terminal_only(terminal, monkeypatch):
    stderr = type("Stream", (io.StringIO,), {"isatty": lambda _: terminal})()
    monkeypatch.setattr(sys, "stderr", stderr)
    assert list(output.progress("abc", desc="letters")) == ["a", "b", "c"]
    assert ("letters" in stderr.getvalue()) == terminal


@pytest.mark.parametrize("target", [obey, obey_on_a_loop])
def test_a_worker_answers_and_ends_with_its_block(target, tmp_path, capfd):
    with WorkerSet() as workers:
        worker = workers.start(target, tmp_path / "cleaned", name="worker")
        for message in {"n": [1, None]}, "x" * 3_000_000, "again":
            worker.send(message)
            assert worker.receive() == message
        with pytest.raises(CommandError, match="did not answer"):
            receive_all([worker], timeout_s=0.01)
    assert worker.process.exitcode == 0
    assert (tmp_path / "cleaned").exists()
    assert capfd.readouterr() == ("", "chatter\n" * 3)


@pytest.mark.parametrize(
    ("message", "kind", "text"),
    [
        ("refuse", UsageError, "^not like that$"),
        ("crash", CommandError, "the decode process failed: KeyError"),
        ("die", CommandError, "the decode process ended with status 3"),
    ],
)
def test_a_workers_failure_reaches_the_command(message, kind, text, tmp_path):
    with WorkerSet() as workers:
        worker = workers.start(obey_on_a_loop, tmp_path / "cleaned", name="decode")
        worker.send(message)
        with pytest.raises(kind, match=text):
            worker.receive()


def test_the_worker_that_dies_is_named_while_another_is_silent(tmp_path):
    with WorkerSet() as workers:
        silent, dying = (workers.start(obey, tmp_path / name, name=name) for name in ("silent", "dying"))
        dying.send("die")
        with pytest.raises(CommandError, match="the dying process ended with status 3"):
            receive_all([silent, dying], timeout_s=30)


def test_workers_talk_to_each_other_and_see_each_other_end():
    one, other = MessagePipe.pair()
    with WorkerSet() as workers:
        first, second = workers.start(relay, one, name="first"), workers.start(relay, other, name="second")
        one.close()
        other.close()
        first.send("from first")
        second.send("from second")
        assert receive_all([first, second], timeout_s=30) == ["from second", "from first"]
        first.process.kill()
        second.send("to nobody")
        with pytest.raises(CommandError, match="the second process ended with status 0"):
            receive_all([second], timeout_s=30)


@pytest.mark.parametrize(("message", "cleanup_s", "killed"), [("work", 0, True), ("again", 30, False)])
def test_after_an_error_a_worker_is_killed_unless_it_ends_in_time(message, cleanup_s, killed, tmp_path):
    with pytest.raises(KeyError), WorkerSet(cleanup_s=cleanup_s) as workers:
        worker = workers.start(obey_on_a_loop, tmp_path / "cleaned", name="worker")
        worker.exchange(message)  # "work" blocks its loop
        raise KeyError
    assert (worker.process.exitcode == -signal.SIGKILL) == killed
    assert (tmp_path / "cleaned").exists() != killed


BUSY_COMMAND = """
import signal, sys
from cli_workers import obey
from kvferry.engine.cli.main import exit_status
from kvferry.engine.cli.processes import WorkerSet

def run():
    with WorkerSet() as workers:
        worker = workers.start(obey, sys.argv[1], name="worker")
        worker.send("work")
        print(worker.receive(), flush=True)
        worker.receive()

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
sys.exit(exit_status(run))
"""


@pytest.mark.parametrize("ctrl_c", [True, False])
def test_a_busy_worker_cleans_up_when_the_command_is_stopped(ctrl_c, tmp_path):
    command = [sys.executable, "-c", BUSY_COMMAND, tmp_path / "cleaned"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parent, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "work\n"
        time.sleep(0.05)
        if ctrl_c:
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.kill()
        _, err = process.communicate(timeout=30)  # the pipes close once the worker has ended too
    assert (tmp_path / "cleaned").exists()
    assert (process.returncode, err) == ((130, "chatter\nkvferry: interrupted\n") if ctrl_c else (-9, "chatter\n"))
