"""Runs the command in this process. Its workers are real processes, forked from a server that has torch loaded."""

import json
import multiprocessing
import os
import sys
from multiprocessing import forkserver
from types import SimpleNamespace
from unittest import mock

import pytest
from ops_support import CONFIG, RUNTIME, Stopwatch

from kvferry.engine.cli import worker
from kvferry.engine.cli.main import main
from kvferry.engine.cli.measure import runtime
from kvferry.engine.cli.measure.crew import Crew


@pytest.fixture(scope="session")
def fork_server():
    server = forkserver.ForkServer()  # not the shared one, whose preloads other tests choose
    server.set_forkserver_preload(["pytest", "ops_preload"])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # older Pythons preload without it
        server.ensure_running()
    yield server
    server._stop()


@pytest.fixture
def forks(fork_server, monkeypatch):
    context = multiprocessing.get_context("forkserver")
    monkeypatch.setattr(forkserver, "connect_to_new_process", fork_server.connect_to_new_process)
    library = SimpleNamespace(get_context=lambda _: context)
    monkeypatch.setattr(worker, "multiprocessing", library)
    return context


@pytest.fixture
def facts(monkeypatch):
    """This runtime, as the command sees it. A test may change it."""
    facts = dict(RUNTIME)
    monkeypatch.setattr(runtime, "describe", lambda gpus: dict(facts))
    return facts


@pytest.fixture
def stopwatch(facts, monkeypatch):
    """Takes the workers' place, for tests of what becomes of their figures."""
    monkeypatch.setattr(Crew, "measure", stopwatch := Stopwatch())
    return stopwatch


@pytest.fixture
def kvferry(capsys, tmp_path, monkeypatch):
    """`kvferry("bench tiny.json")`, in a folder that has that config."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runtime, "busy_share", lambda: 0.0)
    (tmp_path / "tiny.json").write_text(json.dumps(CONFIG))

    def run(line, status=0):
        capsys.readouterr()
        seen = main(line.split())
        out, err = capsys.readouterr()
        assert seen == status, err
        return SimpleNamespace(out=out, err=err, json=json.loads(out) if out and "--json" in line else None)

    return run
