"""Runs the command in this process. Its workers are real processes, forked from a server that has torch loaded."""

import json
from types import SimpleNamespace

import pytest
import seam.command
from ops_support import CONFIG, FakeTimer

from kvferry.engine.cli.main import main


@pytest.fixture
def forks(monkeypatch):
    return seam.command.fork_workers(monkeypatch)


@pytest.fixture
def timer(monkeypatch):
    """Takes the workers' place, for tests of what becomes of their figures."""
    seam.command.fake_timings(monkeypatch, timer := FakeTimer())
    return timer


@pytest.fixture
def kvferry(capsys, tmp_path, monkeypatch):
    """`kvferry("bench tiny.json")`, in a folder that has that config."""
    monkeypatch.chdir(tmp_path)
    seam.command.report_idle_cpus(monkeypatch)
    seam.command.pin_code_hash(monkeypatch)
    (tmp_path / "tiny.json").write_text(json.dumps(CONFIG))

    def run(line, status=0):
        capsys.readouterr()
        seen = main(line.split())
        out, err = capsys.readouterr()
        assert seen == status, err
        return SimpleNamespace(out=out, err=err, json=json.loads(out) if out and "--json" in line else None)

    return run
