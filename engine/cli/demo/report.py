"""The demo's results, in words."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from kvferry.engine.cli.output import format_bytes

Record = Mapping[str, Any]


def opening(run: Record) -> str:
    return (
        f"{run['model']}: {format_bytes(run['bytes_per_token'])} of KV a token, in float32.\n"
        f"Prefill runs in process {run['prefill_pid']}, and decode in process {run['decode_pid']}.\n"
    )


def request(number: int, result: Record, fault: str | None) -> str:
    moved = f"{format_bytes(result['bytes_moved'])} in {result['transfer_ms']:.1f} ms over {result['transport']}"
    lines = {
        "answer": " ".join(result["answer"].split()),
        "reused": f"{result['reused_tokens']} of {result['prompt_tokens']} prompt tokens",
        "moved": f"{moved} (prefill took {result['prefill_ms']:.0f} ms)",
    }
    if disk := result["disk"]:
        loaded = f"loaded {disk['loaded_tokens']} tokens in {disk['load_ms']:.1f} ms"
        saved = disk["save_error"] or f"saved {format_bytes(disk['saved_bytes'])}"
        lines["disk"] = f"prefill {loaded} and computed {disk['computed_tokens']}; {saved}"
    if result["faults_injected"]:
        lines["fault"] = f"{fault}, injected {_times(result['faults_injected'], 'time')}"
    if result["evidence"] or not result["verified"]:
        lines["caught"] = result["evidence"][0] if result["evidence"] else result["detail"]
    lines["verdict"] = _verdict(result)
    lines["check"] = f"{'the same tokens as' if result['matches_single_process'] else 'DIFFERS from'} a single process"
    title = textwrap.shorten(result["prompt"], 100, placeholder=" ...")
    return f"{number}. {title}\n" + "".join(f"   {name:<8} {text}\n" for name, text in lines.items())


def closing(results: Sequence[Record], fault: str | None) -> str:
    matches = sum(result["matches_single_process"] for result in results)
    hint = "" if fault else " To see a bad transfer caught, add --fault flip_bit."
    if any(result["disk"] and result["disk"]["saved_bytes"] for result in results):
        hint = " Run it again, and prefill starts from the disk."
    return f"{matches} of {len(results)} answers match a single process.{hint}"


def _verdict(result: Record) -> str:
    repairs = f" after {_times(result['repairs'], 'repair')}" if result["repairs"] else ""
    if not result["verified"]:
        return f"refused ({result['reason']}){repairs}, so decode recomputed {result['recomputed_tokens']} tokens"
    harmless = ": every byte was right, so there was nothing to repair" if result["faults_injected"] else ""
    return f"verified{repairs or harmless}"


def _times(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
