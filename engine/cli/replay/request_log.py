"""OpenAI-style requests, turned into the tokens that a server would prefill for them."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.replay.trace import Prompt

_BLOCK_TOKENS = 16
_ENVELOPES = "body", "request"  # the Batch API's, and many a proxy's


def request_body(fields: dict[str, Any]) -> dict[str, Any] | None:
    """The chat or completion request in a line of a log, if there is one."""
    bodies = fields, *(_parsed(fields.get(name)) for name in _ENVELOPES)
    return next((body for body in bodies if isinstance(body, dict) and body.keys() & {"messages", "prompt"}), None)


class RequestLog:
    def __init__(self, tokenizer: str | None, block_tokens: int | None) -> None:
        self._name = tokenizer
        self._block_tokens = block_tokens or _BLOCK_TOKENS

    def prompts(self, body: dict[str, Any]) -> Iterator[Prompt]:
        """Raises ValueError. Requests for different models, or with different salts, share nothing."""
        scope, size = json.dumps([body.get("model"), body.get("cache_salt")]), self._block_tokens
        for tokens in [self._chat(body)] if body.get("messages") is not None else self._completions(body.get("prompt")):
            if not tokens:
                raise ValueError("its prompt has no tokens")
            ids = [_digest(tokens[start : start + size]) for start in range(0, len(tokens), size)]
            yield Prompt(len(tokens), ids, size, scope)

    def _completions(self, prompt: Any) -> Iterator[list[int]]:
        """A prompt is text or token ids, or a list of either."""
        for each in prompt if isinstance(prompt, list) and not _is_tokens(prompt) else [prompt]:
            if isinstance(each, str):
                yield self._tokenizer.encode(each.encode(errors="replace").decode())  # JSON can hold lone surrogates
            elif _is_tokens(each):
                yield each
            else:
                raise ValueError(f"`prompt` must be text, token ids or a list of either, not {prompt!r:.40}")

    def _chat(self, body: dict[str, Any]) -> list[int]:
        messages, tokenizer = body["messages"], self._tokenizer
        if not isinstance(messages, list) or not all(isinstance(each, dict) and "role" in each for each in messages):
            raise ValueError(f"`messages` must be a list of objects with a `role`, not {messages!r:.40}")
        if not tokenizer.chat_template:
            raise ValueError(f"it has `messages`, and {self._name} has no chat template: name the instruct model's")
        try:
            options = {
                "add_generation_prompt": body.get("add_generation_prompt", not body.get("continue_final_message")),
                "continue_final_message": body.get("continue_final_message", False),
                **(body.get("chat_template_kwargs") or {}),
                "tools": body.get("tools") or None,
                "chat_template": None,
                "tokenize": False,
            }
            text = tokenizer.apply_chat_template(list(map(_for_template, messages)), **options)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template of {self._name} refuses it: {error!s:.200}") from None
        return list(tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False))

    @cached_property
    def _tokenizer(self) -> Any:
        if self._name is None:
            raise ValueError("this request holds text: give --tokenizer with the model's hub name or folder")
        if find_spec("transformers") is None:
            raise UsageError("--tokenizer needs transformers: pip install 'transformers>=5.27,<6' (the `demo` extra)")
        import transformers

        for library in "transformers", "huggingface_hub":
            logging.getLogger(library).setLevel(logging.ERROR)
        name = os.path.expanduser(self._name)  # noqa: PTH111 - pathlib would drop the ./ of a folder
        try:
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # the hub, its HTTP client and the file formats share no narrower class
            cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
            raise UsageError(f"can't load --tokenizer {name}: {cause}. Give a hub name or a folder.") from None
        if not tokenizer.encode("text", add_special_tokens=False):
            raise UsageError(f"--tokenizer {name} has no vocabulary: give a folder with the tokenizer's files")
        return tokenizer


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    """Templates take a message's content as one text, and a tool call's arguments as an object."""
    content = message.get("content") or ""
    message = {name: value for name, value in message.items() if value is not None}
    message["content"] = "\n".join(map(_text, content)) if isinstance(content, list) else content
    for call in message.get("tool_calls", ()):
        if "arguments" in call.get("function", ()):
            call["function"]["arguments"] = _parsed(call["function"]["arguments"])
    return message


def _text(part: Any) -> str:
    """An image or a sound stands as its hash, so that prompts part where those differ."""
    if isinstance(part, str):
        return part
    return part["text"] if isinstance(part.get("text"), str) else _digest(part).hex()


def _parsed(value: Any) -> Any:
    """The object in a text of JSON. Anything else stays as it is."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _is_tokens(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)


def _digest(value: object) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=12).digest()
