"""Reads a trace. Each object in it is a Mooncake request, a kv-cache-tester conversation or an OpenAI-style request."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.replay.records import records
from kvferry.engine.cli.replay.request_log import RequestLog, request_body
from kvferry.engine.cli.replay.trace import MAX_BLOCK_TOKENS, Prompt, Trace

MAX_TOKENS = 1 << 24  # an engine's limit, whose module would bring torch in before a bad file is refused

_MOONCAKE_BLOCK_TOKENS = 512
_CONVERSATION_BLOCK_TOKENS = 64
_SCOPES = "per_context", "local", "global"


def read_trace(paths: Sequence[Path], block_tokens: int | None, tokenizer: str | None, limit: int | None) -> Trace:
    """The first `limit` requests."""
    trace, log = None, RequestLog(tokenizer, block_tokens)
    for place, fields in records(paths):
        try:
            for prompt in _prompts(fields, block_tokens, log):
                if prompt.length > MAX_TOKENS:
                    raise ValueError(f"a prompt has at most {MAX_TOKENS:,} tokens, not {prompt.length:,}")
                trace = trace or Trace(prompt.block_tokens)
                trace.add(prompt)
                if len(trace.requests) == limit:
                    return trace
        except ValueError as error:
            raise UsageError(f"{place}: {error}") from None
    if trace is None:
        raise UsageError(f"{', '.join('stdin' if str(path) == '-' else str(path) for path in paths)} has no requests")
    return trace


def _prompts(fields: dict[str, Any], block_tokens: int | None, log: RequestLog) -> Iterator[Prompt]:
    if "requests" in fields:
        yield from _conversation(fields, block_tokens)
    elif "hash_ids" not in fields and (body := request_body(fields)) is not None:
        yield from log.prompts(body)
    elif fields.keys() & {"hash_ids", "input_length", "input_tokens"}:
        # Dynamo's reader takes the other name too.
        name = "input_tokens" if "input_tokens" in fields and "input_length" not in fields else "input_length"
        remedy = "if an id stands for another number of tokens, give --block-tokens"
        yield _hashed(fields, name, block_tokens or _MOONCAKE_BLOCK_TOKENS, None, remedy)
    else:
        raise ValueError("not a trace, since it has none of `hash_ids`, `requests`, `messages` and `prompt`")


def _conversation(fields: dict[str, Any], wanted_tokens: int | None) -> Iterator[Prompt]:
    """Its own requests and its sub-agents', in order of time."""
    given, sharing = fields.get("block_size"), fields.get("hash_id_scope") or "per_context"
    block_tokens = (wanted_tokens or _CONVERSATION_BLOCK_TOKENS) if given is None else _whole(given)
    if block_tokens is None or not 0 < block_tokens <= MAX_BLOCK_TOKENS:
        raise ValueError(f"`block_size` must be a whole number from 1 to {MAX_BLOCK_TOKENS:,}, not {given!r:.40}")
    if wanted_tokens not in (None, block_tokens):
        raise ValueError(f"its `block_size` is {block_tokens}, so leave out --block-tokens {wanted_tokens}")
    if sharing not in _SCOPES:
        raise ValueError(f"`hash_id_scope` must be one of {', '.join(_SCOPES)}, not {sharing!r:.40}")
    conversation = object()
    for _, path, agent, request in sorted(_turns(fields, 0.0, ""), key=lambda turn: turn[0]):
        scope = {"per_context": (conversation, agent), "local": conversation, "global": None}[sharing]
        try:
            yield _hashed(request, "in", block_tokens, scope, "check its `block_size`")
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def _turns(agent: dict[str, Any], start_s: float, path: str) -> Iterator[tuple[float, str, str, dict[str, Any]]]:
    """Each request's time, its path, its agent's path and its fields. A sub-agent's times count from its start."""
    if not isinstance(requests := agent.get("requests"), list):
        raise ValueError(f"`{path}requests` must be a list, not {requests!r:.40}")
    offset_s = 0.0
    for number, request in enumerate(requests):
        own = f"{path}requests[{number}]"
        if not isinstance(request, dict):
            raise ValueError(f"{own} must be an object, not {request!r:.40}")
        try:
            offset_s = offset_s if request.get("t") is None else float(request["t"])
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"{own}: `t` must be a number of seconds, not {request['t']!r:.40}") from None
        if request.get("type") == "subagent":
            yield from _turns(request, start_s + offset_s, f"{own}.")
        else:
            yield start_s + offset_s, own, path, request


def _hashed(fields: dict[str, Any], length_key: str, block_tokens: int, scope: Hashable, remedy: str) -> Prompt:
    """A request that gives its length, and `hash_ids` for its blocks."""
    for key in length_key, "hash_ids":
        if key not in fields:
            raise ValueError(f"`{key}` is missing")
    length, ids = _whole(fields[length_key]), fields["hash_ids"]
    if length is None or length < 1:
        raise ValueError(f"`{length_key}` must be a positive whole number, not {fields[length_key]!r:.40}")
    if not isinstance(ids, list):
        raise ValueError(f"`hash_ids` must be a list, not {ids!r:.40}")
    names = [each if type(each) is int else _name(each) for each in ids]
    blocks = -(-length // block_tokens)
    if len(names) == length // block_tokens < blocks:
        names.append(object())  # a trace that names only full blocks: the rest is this request's own
    if len(names) != blocks:
        raise ValueError(
            f"{length} tokens need {blocks} `hash_ids` of {block_tokens} tokens each, but there are {len(ids)}; "
            + remedy
        )
    return Prompt(length, names, block_tokens, scope)


def _name(value: object) -> Hashable:
    if (number := _whole(value)) is None and not isinstance(value, str):
        raise ValueError(f"`hash_ids` must hold whole numbers or strings, not {value!r:.40}")
    return value if number is None else number


def _whole(value: object) -> int | None:
    """512, 512.0 and "512" are the same number."""
    if isinstance(value, str):
        return int(value) if value.strip().removeprefix("-").isdecimal() else None
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value if type(value) is int else None
