"""The requests to replay, whatever form they were saved in, and the reuse that they allow."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_BLOCK_TOKENS = 1 << 20


class Prompt(NamedTuple):
    """`ids` has one for each block. Prompts of one `scope` share a prefix for as long as their ids are equal."""

    length: int
    ids: Sequence[Hashable]
    block_tokens: int
    scope: Hashable = None


class TraceRequest(NamedTuple):
    """`prefixes` has a number for each block. Two blocks have the same one if their ids, and all before, are equal."""

    length: int
    prefixes: Sequence[int]


@dataclass
class Trace:
    """The requests in order. Their reuse is worked out from their ids alone."""

    block_tokens: int
    requests: list[TraceRequest] = field(default_factory=list)
    reusable_tokens: int = 0
    repeated_ids: int = 0
    _numbers: dict[tuple[Hashable, Hashable], int] = field(default_factory=dict)
    _full: set[int] = field(default_factory=set)

    @property
    def longest_blocks(self) -> int:
        return max(len(request.prefixes) for request in self.requests)

    def blocks_without_eviction(self, instances: int) -> int:
        """With pools of this many blocks, instances that take the requests in turn never evict."""
        held: list[set[int]] = [set() for _ in range(instances)]
        for number, (length, prefixes) in enumerate(self.requests):
            held[number % instances].update(prefixes[: length // self.block_tokens])
        return max(map(len, held)) + 1

    def add(self, prompt: Prompt) -> None:
        if prompt.block_tokens != self.block_tokens:
            raise ValueError(
                f"its blocks have {prompt.block_tokens:,} tokens, and those before it {self.block_tokens:,}: "
                "replay them apart"
            )
        known, prefixes = len(self._numbers), array("I")
        before: Hashable = (prompt.scope,)
        for each in prompt.ids:
            prefixes.append(before := self._numbers.setdefault((before, each), len(self._numbers)))
        self.repeated_ids += sum(number < known for number in prefixes)
        # A cache shares only full blocks, and a model has to compute at least the last token.
        shareable = prefixes[: (prompt.length - 1) // self.block_tokens]
        self.reusable_tokens += self.block_tokens * sum(number in self._full for number in shareable)
        self._full.update(prefixes[: prompt.length // self.block_tokens])
        self.requests.append(TraceRequest(prompt.length, prefixes))
