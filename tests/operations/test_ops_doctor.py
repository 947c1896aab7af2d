"""`kvferry doctor` tries each part for real, and gives a remedy for each that doesn't work."""

import pytest
import seam.command
import torch

from kvferry.engine.cli.doctor import checks
from kvferry.engine.layout.sizing import free_bytes

CPU = torch.device("cpu")


def statuses(report):
    assert all(bool(check["remedy"]) == (check["status"] != "ok") for check in report["checks"])
    return {check["name"]: check["status"] for check in report["checks"]}


def test_a_healthy_machine(kvferry, forks):
    report = kvferry("doctor --json").json
    found = statuses(report)
    assert report["ok"]
    assert [found[name] for name in ("transport shm", "transport tcp", "kernels cpu")] == ["ok"] * 3
    assert found["transport nixl"] == ("ok" if report["versions"]["nixl"] else "skipped")
    triton = "triton against the reference, cuda:0" if torch.cuda.is_available() else "kernels triton, interpreted"
    assert found[triton] == "ok"
    assert torch.__version__.startswith(report["versions"]["torch"])
    assert report["devices"][0]["free_bytes"] > 0
    assert report["limits"]["open_files"] > 0


def test_a_broken_transport_fails_alone(kvferry, forks, monkeypatch):
    seam.command.hide_nixl_and_gpus(monkeypatch)
    seam.command.take_loopback_from_ranks(monkeypatch)
    lines = [" ".join(line.split()) for line in kvferry("doctor", status=1).out.splitlines()]
    [failed] = [number for number, line in enumerate(lines) if " failed " in line]
    assert lines[failed] == "transport tcp failed Cannot assign requested address"
    assert lines[failed + 1].startswith("bring the loopback interface up")
    assert "transport nixl skipped nixl is not installed" in lines


def test_broken_kernels_are_not_blamed_on_the_transports(kvferry, forks, monkeypatch):
    seam.command.hide_nixl_and_gpus(monkeypatch)
    seam.command.remove_numba_from_ranks(monkeypatch)
    report = kvferry("doctor --json", status=1).json
    assert (statuses(report), report["ok"]) == ({"kernels cpu": "failed", "transports": "skipped"}, False)
    assert "numba" in report["checks"][0]["detail"]
    assert "numba" in report["checks"][0]["remedy"]


@pytest.mark.skipif(free_bytes(CPU) < 10 << 30, reason="the pool passes 4 GiB only if it takes half of what is free")
def test_the_gpu_check_reaches_the_highest_block(forks, monkeypatch):
    """Under the interpreter, on a pool that is never paged in."""
    assert checks.against_reference("cpu")[1:3] == ("ok", "equal bytes and digests, up to the highest block of 4.5 GiB")
    seam.command.wrap_offsets_at_32_bits(monkeypatch)
    check = checks.against_reference("cpu")
    assert (check.status, bool(check.remedy)) == ("failed", True)
    assert "differs from the reference in block" in check.detail
