"""What the scheduler half knows of each request, and of the HTTP call that it came from."""

from __future__ import annotations

import re
import uuid
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

from kvferry.engine.hosts.vllm.names.salts import Inputs

_K = TypeVar("_K")
_V = TypeVar("_V")

_ID = re.compile(r"(?:(\d{1,7})_)?((?:cmpl-(.*?)-(\d{1,7})|chatcmpl-(.*?))(?:-[0-9a-f]{8})?)", re.ASCII | re.DOTALL)
_MAX_RECENT = 1 << 14  # far more requests than can pass between two that belong together


class Origin(NamedTuple):
    """vLLM makes a request of each sample of each prompt of a call, and only their ids say that they belong together.

    A client can choose and repeat `call`. `place` is the prompt's index in it. `prompt` names the prompt among all
    calls, unless vLLM is told not to.
    """

    call: str
    place: int
    prompt: str
    sample: int | None

    @classmethod
    def of(cls, request_id: str) -> Self:
        if not (found := _ID.fullmatch(request_id)):
            return cls(request_id, 0, request_id, None)
        sample, prompt, completion, index, chat = found.groups()
        return cls(completion or chat or "", int(index or 0), prompt, None if sample is None else int(sample))


@dataclass(eq=False)
class Tracked:
    """`request` is vLLM's own."""

    request: Any
    inputs: Inputs
    passes: int | None = None  # how many had been scheduled with the last that computes its tokens
    outdated: bool = False  # it held KV when the weights changed
    cut_tokens: list[int] = field(default_factory=list)  # the end of its prompt, which this instance leaves to another
    partial_blocks: dict[int, int] = field(default_factory=dict)  # by group: where a load left a block incomplete

    @property
    def id(self) -> str:
        return str(self.request.request_id)

    @property
    def params(self) -> dict[str, Any]:
        params = self.request.kv_transfer_params
        return params if isinstance(params, dict) else {}

    @property
    def prompt_tokens(self) -> int:
        return int(self.request.num_prompt_tokens) + len(self.cut_tokens)

    @property
    def computed_tokens(self) -> int:
        """By passes that have ended."""
        request = self.request
        return int(min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens))


class Recent(OrderedDict[_K, _V]):
    """Forgets its oldest entries."""

    def __setitem__(self, key: _K, value: _V) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > _MAX_RECENT:
            self.popitem(last=False)


def new_id() -> str:
    """Not the request's id, which a client can choose, repeat or guess."""
    return uuid.uuid4().hex
