"""Time to first token under vLLM, through kvferry and through NixlConnector, in one run.

    VLLM_PYTHON=/path/to/vllm/bin/python python -m benchmarks.first_token [--requests 20] [--tokens 64 480]

That interpreter needs `nixl`. Each contender has a prefill and a decode instance of SmolLM2-135M on loopback, and the
pairs take turns with the same new prompts. The clock runs from the call to prefill until decode's first token.

NIXL keeps a core busy in each instance, even when it is idle. So a pair is frozen outside its turn, and NixlConnector
runs a second time with its busy threads at idle priority, where they take no time from the model.
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.report import machine

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support import free_port
from vllm_serve.vllm_servers import Rig, completion, prompt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NIXL = {"kv_connector": "NixlConnector", "kv_connector_module_path": None, "kv_connector_extra_config": {}}
YIELDING = "NixlConnector, polling at idle priority"
CONNECTORS = {"kvferry": {}, "NixlConnector": NIXL, YIELDING: NIXL}
WARM_UPS = 3


def start_pair(rig, stack, name):
    for role in "kv_producer", "kv_consumer":
        loopback = {"UCX_TLS": "tcp,self,sm", "UCX_NET_DEVICES": "lo", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
        environment = loopback | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        transfer = CONNECTORS[name] | {"kv_load_failure_policy": "fail"}
        server = rig.serve(stack, f"{name}-{role}", role, model=MODEL, transfer=transfer, environment=environment)
        stack.callback(send_signal, [server], signal.SIGCONT)  # or it could not stop
        yield server


def send_signal(servers, number):
    for server in servers:
        if server.process.poll() is None:
            os.killpg(server.process.pid, number)


@contextmanager
def thawed(pair):
    send_signal(pair, signal.SIGCONT)
    time.sleep(0.1)  # for the timers that are overdue
    yield
    send_signal(pair, signal.SIGSTOP)


def cpu_s_by_thread(pair):
    groups, seconds = {server.process.pid for server in pair}, {}
    for task in Path("/proc").glob("[0-9]*/task/*"):
        with suppress(ProcessLookupError, FileNotFoundError):
            if os.getpgid(int(task.parents[1].name)) in groups:
                seconds[int(task.name)] = int((task / "schedstat").read_text().split()[0]) / 1e9
    return seconds


def prepare(name, pair):
    """Returns the cores that the pair keeps busy when it is idle."""
    for thread in cpu_s_by_thread(pair):  # on a CPU, NixlConnector pins every instance to the same core
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, os.sched_getaffinity(0))
    before = cpu_s_by_thread(pair)
    time.sleep(2)
    cores = {thread: (now - before.get(thread, 0)) / 2 for thread, now in cpu_s_by_thread(pair).items()}
    if name == YIELDING:
        for thread in (thread for thread, share in cores.items() if share > 0.2):
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    return sum(cores.values())


def first_token_ms(prefill, decode, tokens):
    """In all, and from prefill's answer on."""
    started_s = time.perf_counter()
    ticket = prefill.prefill(tokens)
    prefilled_s = time.perf_counter()
    body = completion(tokens, max_tokens=1, stream=True, **ticket)
    with closing(decode.open("POST", "/v1/completions", body)) as call:
        response = call.getresponse()
        line, ended_s = response.readline(), time.perf_counter()
        response.read()
    assert b'"token_ids"' in line, line
    prefill.drain()
    return 1e3 * (ended_s - started_s), 1e3 * (ended_s - prefilled_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=20, help="for each connector and length")
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 480])
    arguments = parser.parse_args()
    snapshot_download(MODEL, ignore_patterns=["onnx/*", "runs/*", "*.bin"])
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        rig = Rig(Path(folder))
        pairs = {name: list(start_pair(rig, stack, name)) for name in CONNECTORS}
        for pair in pairs.values():
            send_signal([server.ready() for server in pair], signal.SIGSTOP)
        print(f"{machine()}; vLLM {'.'.join(map(str, rig.release))}. Medians in ms, with quartiles.\n")
        for name, pair in pairs.items():
            with thawed(pair):
                first_token_ms(*pair, prompt(64, "first"))
                print(f"- {name}: the idle pair keeps {prepare(name, pair):.2f} cores busy.")
        print("\n| Prompt tokens | Connector | Time to first token | Of that, after prefill |\n|---|---|---|---|")
        for length in arguments.tokens:
            times = {name: [] for name in pairs}
            for turn in range(WARM_UPS + arguments.requests):
                for name in sorted(pairs, reverse=turn % 2):
                    with thawed(pairs[name]):
                        times[name].append(first_token_ms(*pairs[name], prompt(length, f"{length} {turn}")))
            for name, samples in times.items():
                quartiles = (statistics.quantiles(column) for column in zip(*samples[WARM_UPS:], strict=True))
                cells = " | ".join(f"{median:.0f} ({low:.0f} to {high:.0f})" for low, median, high in quartiles)
                print(f"| {length} | {name} | {cells} |", flush=True)
        for name, pair in pairs.items():
            with thawed(pair):
                assert pair[1].metric("external_prefix_cache_hits_total"), f"{name} moved nothing"


if __name__ == "__main__":
    main()
