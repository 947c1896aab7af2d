"""Real `vllm serve` processes on loopback, driven over HTTP as a router drives them."""

import functools
import http.client
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
from support import free_port
from vllm_serve.vllm_models import random_model

import kvferry.engine

BLOCK_TOKENS = 32
BLOCK_BYTES = BLOCK_TOKENS * 4 * 4 * 2 * 64 * 4  # layers, heads, K and V, width, float32
START_S = 900
WAIT_S = 240

FLAGS = {
    "--host": "127.0.0.1",
    "--served-model-name": "model",
    "--dtype": "float32",
    "--block-size": BLOCK_TOKENS,
    "--max-model-len": 512,
    "--max-num-seqs": 16,
    "--max-num-batched-tokens": 128,  # so most prompts are prefilled in chunks
    "--kv-cache-memory-bytes": 256 * BLOCK_BYTES,
    "--gpu-memory-utilization": 0.05,
}
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a single rank shares the scheduler's process, as it does on a GPU
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /pause and /collective_rpc
}


def prompt(length, seed):
    """Prompts of one seed are prefixes of each other."""
    rng = random.Random(seed)
    return [rng.randrange(512) for _ in range(length)]


def blocks(tokens):
    return -(-tokens // BLOCK_TOKENS)


def until(condition, timeout_s=WAIT_S):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    best: list[dict[str, float]]

    def matches(self, other):
        """Log-probabilities show damage that is too small to change a token."""
        return self.tokens == other.tokens and self.logprobs == pytest.approx(other.logprobs, abs=2e-3)


class Server:
    """A process group that answers HTTP."""

    def __init__(self, command, port, log, environment=None):
        self.port, self.log = port, log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [str(part) for part in command], stdout=file, stderr=file, env=environment, process_group=0
            )

    def ready(self):
        def healthy():
            assert self.process.poll() is None, self.log.read_text()[-8000:]
            with suppress(OSError):
                return self.call("GET", "/health")[0] == 200

        until(healthy, START_S)
        return self

    def kill(self):
        if self.process.returncode is None:  # once it is reaped, the id may be another's
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def stop(self):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        self.kill()

    def open(self, method, path, body=None):
        """Closing the connection aborts the request."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=WAIT_S)
        connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
        return connection

    def call(self, method, path, body=None):
        with closing(self.open(method, path, body)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def post(self, path, body):
        status, text = self.call("POST", path, body)
        assert status == 200, f"{text}\n{self.log.read_text()[-8000:]}"
        return text and json.loads(text)

    def answers(self, tokens, **fields):
        choices = self.post("/v1/completions", completion(tokens, **fields))["choices"]
        return [
            Answer(it["token_ids"], it["logprobs"]["token_logprobs"], it["logprobs"]["top_logprobs"]) for it in choices
        ]

    def answer(self, tokens, **fields):
        return self.answers(tokens, **fields)[0]

    def prefill(self, tokens, **fields):
        """The fields that a router adds to the request for the decode instance."""
        asked = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None, "remote_port": None}
        body = completion(tokens, max_tokens=1, kv_transfer_params=asked, **fields)
        return {"kv_transfer_params": self.post("/v1/completions", body)["kv_transfer_params"]}

    def reload(self, folder):
        self.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})

    def metric(self, name, **labels):
        """The sum of the series of /metrics that have these labels."""
        lines = [line for line in self.call("GET", "/metrics")[1].splitlines() if line.startswith(f"vllm:{name}{{")]
        assert lines, f"no metric is named {name}"
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return sum(float(line.rpartition(" ")[2]) for line in lines if all(label in line for label in wanted))

    def moved(self, direction):
        return self.metric("kvferry_bytes_total", direction=direction)

    def ended(self, direction, outcome="verified"):
        return self.metric("kvferry_transfers_total", direction=direction, outcome=outcome)

    def warnings(self):
        """The connector's, so far."""
        files = "|".join(path.name for path in Path(kvferry.engine.__file__).parent.rglob("[a-z]*.py"))
        return re.findall(rf"(?m)^.*(?:WARNING|ERROR) .{{14}} \[(?:{files}):\d+\].*$", self.log.read_text())

    def drain(self):
        """Wait until no request is left and every block is free."""
        gauges = "kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"
        until(lambda: not any(self.metric(name) for name in gauges))


def completion(tokens, **fields):
    greedy = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}
    shown = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return {"model": "model", "prompt": tokens, **greedy, **shown, **fields}


class Rig:
    """Starts servers with VLLM_PYTHON, and installs nothing there: what it may lack is linked into a folder."""

    def __init__(self, folder):
        self.python = os.environ.get("VLLM_PYTHON") or pytest.fail("set VLLM_PYTHON to an interpreter that has vLLM")
        self.folder = folder
        imports = folder / "imports"
        imports.mkdir()
        (imports / "kvferry").symlink_to(Path(kvferry.engine.__file__).parents[1])
        for name in "msgpack", "obstore", "valkey":
            (imports / name).symlink_to(Path(find_spec(name).origin).parent)
        (imports / "sitecustomize.py").symlink_to(Path(__file__).with_name("vllm_sitecustomize.py"))
        (imports / "vllm_unguarded.py").symlink_to(Path(__file__).with_name("vllm_unguarded.py"))
        inherited = {
            name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "VLLM_PYTHON")
        }
        # Inductor reuses code that it made for another vector width, and that code gives wrong results.
        caches = {
            name: str(folder / name) for name in ("NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")
        }
        self.environment = inherited | ENVIRONMENT | caches | {"PYTHONPATH": f"{imports}:{Path(__file__).parents[1]}"}
        self.model = random_model(folder / "model")

    @functools.cached_property
    def release(self):
        code = "from importlib.metadata import version; print(version('vllm'))"
        return tuple(map(int, subprocess.check_output([self.python, "-c", code], text=True).split(".")[:2]))

    def serve(self, stack: ExitStack, name, role=None, *flags, model=None, transfer=(), environment=(), **extra):
        """Returns at once, so that servers start side by side. Without a role there is no connector."""
        port = free_port()
        command = [self.python, "-m", "vllm.entrypoints.cli.main", "serve", model or self.model, "--port", port]
        command += [part for flag, value in FLAGS.items() if flag not in flags for part in (flag, value)]
        command += [*flags] + ([] if isinstance(model, str) else ["--skip-tokenizer-init"])  # a folder has none
        # On a CPU, only the warm-up of a traced model gives a later pipeline stage its input buffers.
        traced = "--compilation-config", '{"mode": 2, "backend": "eager"}'
        command += traced if "--pipeline-parallel-size" in flags else ["--enforce-eager"]
        if role is not None:
            config = {
                "kv_connector": "KVFerryConnector",
                "kv_connector_module_path": "kvferry.engine.hosts.vllm",
                "kv_role": role,
                "kv_load_failure_policy": "recompute",
                # Longer than the tests wait, so that no deadline hides a transfer that hangs.
                "kv_connector_extra_config": {"timeout_s": 2 * WAIT_S, **extra},
            }
            command += ["--kv-transfer-config", json.dumps(config | dict(transfer))]
        server = Server(command, port, self.folder / f"{name}.log", self.environment | dict(environment))
        stack.callback(server.stop)
        return server


def route(rig, stack, prefill, decode):
    """A vllm-router in front of two instances."""
    program = shutil.which("vllm-router") or Path(sys.executable).with_name("vllm-router")
    command = [program, "--vllm-pd-disaggregation", "--host", "127.0.0.1", "--port", port := free_port()]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), "--disable-retries"]
    command += ["--prefill", f"http://127.0.0.1:{prefill.port}", "--decode", f"http://127.0.0.1:{decode.port}"]
    router = Server(command, port, rig.folder / f"router-{port}.log")
    stack.callback(router.stop)
    return router.ready()
