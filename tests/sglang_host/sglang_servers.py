"""Real SGLang servers on loopback, driven over HTTP as a router drives them."""

import http.client
import itertools
import json
import os
import random
import re
import signal
import socket
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

from sglang_models import Answer

import kvferry.engine

PAGE_TOKENS = 16
START_S = 600
WAIT_S = 120

FLAGS = {
    "host": "127.0.0.1",
    "device": "cpu",
    "attention_backend": "torch_native",
    "dtype": "float32",
    "page_size": PAGE_TOKENS,
    "max_total_tokens": 4096,
    "context_length": 512,
    "chunked_prefill_size": 64,  # so most prompts are streamed
    "max_running_requests": 8,
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
    "skip_server_warmup": True,
    "skip_tokenizer_init": True,
    "sleep_on_idle": True,
    "enable_metrics": True,
    "admin_api_key": "dummy",  # without one, SGLang updates no weights
}
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",  # or SGLang probes the network for its address
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
}
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer dummy"}
PLUGINS = {
    "kvferry": "kvferry.engine.hosts.sglang.plugin:register",
    "bugs": "sglang_bugs:register",
    "rows": "sglang_rows:register",
}
# A failing SGLang signals its parent, so it gets one that is not pytest.
PARENT = "import signal, subprocess, sys; signal.signal(signal.SIGQUIT, print); sys.exit(subprocess.call(sys.argv[1:]))"

_numbers = itertools.count()
_ports = iter(range(random.SystemRandom().randrange(20_000, 30_000), 32_768))


def free_port():
    """A server binds its port long after it was chosen, so it is one that the system does not hand out."""
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")


def until(condition, timeout_s=WAIT_S):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


def environment_for(folder, plugins):
    """This kvferry and these plugins, for an interpreter in which they are not installed."""
    site, tests = folder / "site", Path(__file__).parent
    (info := site / "kvferry_tests-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: kvferry-tests\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\n" + "".join(f"{n} = {PLUGINS[n]}\n" for n in plugins))
    (site / "kvferry").symlink_to(Path(kvferry.engine.__file__).parents[1])
    for module in tests / "sglang_rows.py", tests.parent / "seam" / "sglang_bugs.py":
        (site / module.name).symlink_to(module)
    kept = {name: value for name, value in os.environ.items() if not re.match("KVFERRY_|PYTHON|PROBE_", name)}
    store = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous"}  # or torch listens everywhere
    return kept | ENVIRONMENT | store | {"PYTHONPATH": str(site), "SGLANG_TEST_ROWS": str(folder.parent)}


class Process:
    """A process group that answers HTTP."""

    def __init__(self, command, port, log, environment=None):
        self.port, self.log = port, log
        with log.open("w") as file:
            options = {"stdout": file, "stderr": file, "env": environment, "cwd": log.parent}
            self.process = subprocess.Popen([str(part) for part in command], start_new_session=True, **options)

    def ready(self, path="/model_info"):
        def answers():
            assert self.process.poll() is None, self.log.read_text()[-8000:]
            with suppress(OSError):
                return self.call(path)[0] == 200

        until(answers, START_S)
        return self

    def kill(self):
        if self.process.returncode is None:  # once it is reaped, the id may be another's
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def open(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=WAIT_S)
        data = None if body is None else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, HEADERS)
        return connection

    def call(self, path, body=None):
        return read(self.open(path, body))


def read(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, response.read().decode()


class Server(Process):
    """It starts in the background. Keywords are SGLang's flags, and `settings` is KVFERRY_SETTINGS."""

    def __init__(self, folder, model, role=None, *, settings=None, plugins=tuple(PLUGINS), environment=None, **flags):
        (folder := folder / f"{role or 'plain'}-{next(_numbers)}").mkdir()
        flags = FLAGS | {"model_path": model.path, "port": free_port()} | flags
        if role is not None:
            flags = {"disaggregation_transfer_backend": "kvferry", "disaggregation_bootstrap_port": free_port()} | flags
            flags["disaggregation_mode"] = role
        if role == "decode":  # the default needs 10 GiB of free memory
            flags["disaggregation_decode_retraction_backup"] = "cpu_tensor"
        self.bootstrap_port = flags.get("disaggregation_bootstrap_port")
        python = os.environ["SGLANG_PYTHON"]
        command = [python, "-c", PARENT, python, "-m", "sglang.launch_server"]
        for name, value in flags.items():
            flag = f"--{name.replace('_', '-')}"
            command += [] if value is False else [flag] if value is True else [flag, value]
        variables = environment_for(folder, plugins) | {"KVFERRY_SETTINGS": json.dumps(settings or {})}
        if (ranks := flags.get("tp_size", 1) * flags.get("dp_size", 1)) > 1:
            cores = sorted(os.sched_getaffinity(0))
            variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(str(cores[n % len(cores)]) for n in range(ranks))
        super().__init__(command, flags["port"], folder / "log", variables | (environment or {}))

    def generate(self, tokens, **fields):
        return answer_of(*self.call("/generate", body_of(tokens, **fields)))

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        series = re.findall(rf"(?m)^sglang:{name}\{{(.*)\}} (\S+)$", self.call("/metrics")[1])
        assert series, name
        return sum(float(value) for own, value in series if all(f'{k}="{v}"' in own for k, v in labels.items()))

    def flush(self):
        """SGLang agrees only once no request holds anything."""
        until(lambda: self.call("/flush_cache", {})[0] == 200)

    def refusal(self):
        """The log of a server that must not start."""
        assert self.process.wait(START_S) != 0
        return self.log.read_text()


def body_of(tokens, new_tokens=6, **fields):
    sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    return {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True} | fields


def answer_of(status, text):
    assert status == 200, text
    logprobs = json.loads(text)["meta_info"]["output_token_logprobs"]
    return Answer([token for _, token, _ in logprobs], [logprob for logprob, _, _ in logprobs])


class Pair:
    """A prefill and a decode instance."""

    def __init__(self, model, prefill, decode):
        self.model, self.prefill, self.decode = model, prefill, decode
        self.rows = decode.log.parents[1]

    def body(self, tokens, **fields):
        room = random.SystemRandom().randrange(1, 1 << 63)
        where = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.prefill.bootstrap_port, "bootstrap_room": room}
        return body_of(tokens, **where | fields)

    def open(self, tokens, **fields):
        """The connections to prefill and decode."""
        body = self.body(tokens, **fields)
        return self.prefill.open("/generate", body), self.decode.open("/generate", body)

    def call(self, tokens, **fields):
        """The status and text of prefill and decode."""
        return [read(connection) for connection in self.open(tokens, **fields)]

    def generate(self, tokens, **fields):
        prefill, decode = self.call(tokens, **fields)
        assert prefill[0] == 200, prefill[1]
        return answer_of(*decode)

    def is_right(self, tokens, **fields):
        return self.model.gave(tokens, self.generate(tokens, **fields))
