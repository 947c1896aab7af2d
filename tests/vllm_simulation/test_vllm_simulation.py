"""The simulation at vLLM's level, and its planted faults, in the interpreter that has vLLM."""

import re
import subprocess
from pathlib import Path

import pytest
from vllm_serve.vllm_servers import Rig

TIMEOUT_S = 1200

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(TIMEOUT_S + 60)]

KINDS = (
    *("dense attention", "MLA", "chunked attention", "DeepSeek V3.2", "DeepSeek V4", "MiniMax-M3", "per-token scales"),
    *("NVFP4 on FlashInfer", "MambaMixer2", "gated delta nets", "KDA", "state between unequal TP", "draft layers"),
)
MUST_HAPPEN = (
    *(f"expected transfers with {it}" for it in (*KINDS, "a list of prompts", "several samples")),
    "aborts on decode",
    "aborts on prefill",
    "streams that moved KV during prefill",
    "expected store hits after a pause",
    "expected store hits after a restart",
    "expected store hits with new weights",
    "expected transfers with media",
    "expected transfers with new weights",
    "expected transfers with window groups",
    "expected peer hits",
    "faults_injected",
    "hits in memory sources",
    "hits in tcp sources",
    "preemptions",
    "requests failed by policy",
    "transfers receive incompatible",
    "transfers receive prompt_mismatch",
    "weight changes",
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("rig"))

    def run(script, *arguments):
        command = [rig.python, Path(__file__).with_name(script), *arguments]
        done = subprocess.run(command, env=rig.environment, capture_output=True, text=True, timeout=TIMEOUT_S)
        assert done.returncode == 0, done.stdout + done.stderr[-8000:]
        return done.stdout

    return run


def test_no_token_attends_to_a_wrong_row_and_kv_is_reused(run):
    output = run("vllm_simulation.py", "--seeds", "0:150")
    happened = set(re.findall(r"^ *[1-9][\d,]*  (.+)$", output, re.MULTILINE))
    assert "0 of 150 seeds failed" in output
    assert not set(MUST_HAPPEN) - happened, output


def test_every_planted_fault_is_caught(run):
    assert re.search(r"^0 of \d+ planted faults were missed", run("vllm_plants.py"), re.MULTILINE)
