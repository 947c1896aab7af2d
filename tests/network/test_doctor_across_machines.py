"""`kvferry doctor --peer`, from one network namespace into another."""

import json
import os
import subprocess
import sys

from hosts import two_hosts
from rank_process import Ranks

SECRET = "shared by both sides"


def test_a_sender_on_loopback_cannot_serve_a_group_on_another_machine():
    with two_hosts() as (here, there), Ranks([here]) as sender, Ranks([there, there]) as receiver:
        sender.open(listen="tcp://127.0.0.1:7000", secret=SECRET)
        receiver.open(leader=f"tcp://{there.ip}:7000", secret=SECRET)
        peers = "--peer", "127.0.0.1:7000", "--peer", f"{there.ip}:7000"
        command = [*here.prefix, sys.executable, "-m", "kvferry.engine.cli", "doctor", "--json", *peers]
        environment = os.environ | {"KVFERRY_SECRET": SECRET}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 1, done.stderr
    report = json.loads(done.stdout)
    assert [[path["transport"] for path in peer["paths"]] for peer in report["peers"]] == [["shm"], ["tcp", "tcp"]]
    assert [check["status"] for check in report["exchange"]] == ["ok", "failed"]
    assert "on another machine than tcp://127.0.0.1:7000" in report["exchange"][1]["detail"]
