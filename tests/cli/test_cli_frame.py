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
from cli_workers import obey, obey_on_a_loop

from kvferry.engine.cli import arguments, output
from kvferry.engine.cli.errors import CommandError, UsageError
from kvferry.engine.cli.main import main
from kvferry.engine.cli.worker import Worker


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
    with Worker(target, tmp_path / "cleaned") as worker:
        for message in {"n": [1, None]}, "x" * 3_000_000, "again":
            worker.send(message)
            assert worker.receive() == message
        with pytest.raises(CommandError, match="did not answer"):
            worker.receive(timeout_s=0.01)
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
    with Worker(obey_on_a_loop, tmp_path / "cleaned", name="decode") as worker:
        worker.send(message)
        with pytest.raises(kind, match=text):
            worker.receive()


BUSY_COMMAND = """
import signal, sys
from cli_workers import obey
from kvferry.engine.cli.commands import plan
from kvferry.engine.cli.main import main
from kvferry.engine.cli.worker import Worker

def run(args):
    with Worker(obey, args.config) as worker:
        worker.send("work")
        print(worker.receive(), flush=True)
        worker.receive()

plan.run = run
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
sys.exit(main(["plan", sys.argv[1]]))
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
