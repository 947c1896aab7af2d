"""The command as a whole: every subcommand's help, and users' mistakes."""

import pkgutil

import pytest
import seam.command

from kvferry.engine.cli import commands
from kvferry.engine.cli.measure import runtime


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(commands.__path__)])
def test_every_subcommand_has_help_with_an_example(name, kvferry):
    assert name in kvferry("--help").out
    assert f"example: kvferry {name}" in " ".join(kvferry(f"{name} --help").out.split())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bench absent.json", "absent.json does not exist"),
        ("bench ~no-such-user/config.json", "names no user's home"),
        ("replay ~no-such-user/trace.jsonl", "names no user's home"),
        ("store stats ~no-such-user/kv", "names no user's home"),
        ("demo --store ~no-such-user/kv", "names no user's home"),
        ("demo --model ~no-such-user/model", "there is no folder"),
        ("bench --tokens 0", "not a positive whole number"),
        ("bench --tokens 99999999999999999999999", "too large"),
        ("bench --transport rdma", "not one of shm, tcp, nixl"),
        ("bench --transport cuda", "needs --device cuda"),
        ("bench --dtype int7", "must be a floating-point dtype"),
        ("bench --device cuda:99", "--device is cuda:99"),
        ("bench tiny.json --parallel pp=3", "more stages than"),
        ("collect --out timings", "name a model"),
        ("collect tiny.json --out tiny.json", "is a file"),
        ("collect tiny.json --out=", "the path is empty"),
        ("collect tiny.json --tokens 4,096 --out timings", "write 4096 or 4k"),
        ("collect --prefill ./absent --out timings", "./absent does not exist"),
        ("collect --prefill tiny.json --out timings", "is a file"),
        ("estimate . --tokens 5", "holds no table"),
        ("estimate tiny.json --tokens 5", "is a file"),
    ],
)
def test_a_mistake_gets_its_cause_and_changes_nothing(line, cause, kvferry, tmp_path):
    run = kvferry(f"{line} --json", status=2)
    assert cause in run.err
    assert not run.out
    assert [path.name for path in tmp_path.iterdir()] == ["tiny.json"]


def test_the_systems_refusal_names_the_path(kvferry):
    assert kvferry("collect tiny.json --out tiny.json/x", 1).err == "kvferry: error: tiny.json/x: Not a directory\n"


@pytest.mark.parametrize(("ticks", "warns"), [("8 1 0 1 0 0 0 0", True), ("1 0 0 7 2 0 0 0", False)])
def test_a_busy_machine_is_warned_of(ticks, warns, monkeypatch, capsys):
    readings = "cpu0 0 0 0 0 0 0 0 0\ncpu1 0 0 0 0 0 0 0 0", f"cpu0 {ticks}\ncpu1 10 0 0 0 0 0 0 0"
    seam.command.fake_cpu_ticks(monkeypatch, readings, cores={0})
    runtime.warn_if_busy(runtime.busy_share())
    assert ("other work takes 90% of the CPUs" in capsys.readouterr().err) == warns
