"""The demo's own process, which acts as the router: it hands each request to both workers, and checks the answer."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvferry.engine.cli.demo import report
from kvferry.engine.cli.demo.inputs import DemoRequest, DemoSettings
from kvferry.engine.cli.demo.workers import decode_worker, prefill_worker
from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.output import note, print_json, progress
from kvferry.engine.cli.processes import WorkerProcess, WorkerSet

_SLACK_TOKENS = 16  # the empty end of a request's last block


def run_demo(settings: DemoSettings, requests: Sequence[DemoRequest], *, as_json: bool) -> int:
    settings = settings._replace(model=_locate(settings.model))
    with WorkerSet() as workers:
        prefill = workers.start(prefill_worker, settings, name="prefill")
        decode = workers.start(decode_worker, settings, name="decode")
        with progress(total=len(requests), desc=f"loading {settings.model}", bar_format="{desc}"):
            from kvferry.engine.cli.demo.model import SingleProcess

            single = SingleProcess(settings.model)
            prompts = [single.encode(request.prompt, settings.max_new_tokens) for request in requests]
            name = settings.model if settings.store is None else f"{settings.model}@{single.revision()}"
            max_tokens = sum(len(tokens) + settings.max_new_tokens + _SLACK_TOKENS for tokens in prompts)
            for worker in prefill, decode:
                worker.send([name, max_tokens])
            run: dict[str, Any] = {"model": settings.model, "fault": settings.fault, "store": settings.store}
            run |= {**prefill.receive(), **decode.receive()}
        run |= {"prefill_pid": prefill.process.pid, "decode_pid": decode.process.pid}
        if not as_json:
            print(report.opening(run), flush=True)
        results: list[dict[str, Any]] = []
        for number, (request, tokens) in enumerate(zip(requests, prompts, strict=True), start=1):
            result = _serve(prefill, decode, f"request-{number}", tokens, request.fault_limit)
            result["faults_injected"] -= sum(earlier["faults_injected"] for earlier in results)
            result["answer"] = single.text(result["answer_tokens"])
            result["matches_single_process"] = result["answer_tokens"] == single.answer(tokens, settings.max_new_tokens)
            results.append({"prompt": request.title, "prompt_tokens": len(tokens), **result})
            if not as_json:
                print(report.request(number, results[-1], settings.fault), flush=True)
    if as_json:
        print_json({**run, "requests": results})
    else:
        print(report.closing(results, settings.fault))
    if wrong := [number for number, result in enumerate(results, start=1) if not result["matches_single_process"]]:
        note(f"kvferry: error: the answers to requests {wrong} differ from a single process's")
    return int(bool(wrong))


def _serve(
    prefill: WorkerProcess, decode: WorkerProcess, id: str, tokens: list[int], fault_limit: int | None
) -> dict[str, Any]:
    """One request. Decode hears of it after prefill has offered the KV, so that the transfer is timed alone."""
    request = {"id": id, "tokens": tokens, "fault_limit": fault_limit}
    offer = prefill.exchange(request)
    decode.send({**request, "source": offer["source"]})
    result, after = decode.receive(), prefill.receive()
    faults = after["faults_injected"] + decode.receive()
    return {**result, "prefill_ms": offer["prefill_ms"], "disk": after["disk"], "faults_injected": faults}


def _locate(model: str) -> str:
    """A hub name as it is, or a folder that exists."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 - pathlib raises for an unknown user
    if path.is_file():
        raise UsageError(f"{model} is a file: give --model the model's folder")
    if model and path.is_dir():
        return str(path)
    if not model or model.startswith((".", "/", "~")):
        raise UsageError(f"there is no folder {model!r}: give --model a model's folder, or a name on the hub")
    return model
