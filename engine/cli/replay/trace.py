"""Reads a Mooncake-format trace: JSON lines with an `input_length`, and `hash_ids` for the prompt's blocks."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import sys
import zlib
from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from kvferry.engine.cli.errors import UsageError

_GZIP_MAGIC = b"\x1f\x8b"


class TraceRequest(NamedTuple):
    """`prefixes` has a number for each block. Two blocks have the same one if their ids, and all before, are equal."""

    length: int
    prefixes: list[int]


@dataclass
class Trace:
    """The requests in file order, and the reuse that they allow, worked out from their ids alone."""

    block_tokens: int
    requests: list[TraceRequest] = field(default_factory=list)
    reusable_tokens: int = 0
    repeated_ids: int = 0
    _numbers: dict[tuple[int, Hashable], int] = field(default_factory=dict)
    _full: set[int] = field(default_factory=set)

    @property
    def longest_blocks(self) -> int:
        return max(len(request.prefixes) for request in self.requests)

    @property
    def blocks_without_eviction(self) -> int:
        """A pool of this many blocks never evicts."""
        return len(self._full) + 1

    def add(self, length: int, ids: list[Hashable]) -> None:
        known, prefixes = len(self._numbers), [-1]
        for each in ids:
            prefixes.append(self._numbers.setdefault((prefixes[-1], each), len(self._numbers)))
        del prefixes[0]
        self.repeated_ids += sum(number < known for number in prefixes)
        # A cache shares only full blocks, and a model has to compute at least the last token.
        shareable = prefixes[: (length - 1) // self.block_tokens]
        self.reusable_tokens += self.block_tokens * sum(number in self._full for number in shareable)
        self._full.update(prefixes[: length // self.block_tokens])
        self.requests.append(TraceRequest(length, prefixes))


def read_trace(path: str, block_tokens: int, limit: int | None) -> Trace:
    """The first `limit` requests of a file, which may be gzipped, or of stdin for "-"."""
    trace, name = Trace(block_tokens), "stdin" if path == "-" else path
    try:
        with ExitStack() as stack:
            for number, line in islice(_lines(path, stack), limit):
                try:
                    trace.add(*_parse(line, block_tokens))
                except ValueError as error:
                    raise UsageError(f"{name}, line {number}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"can't read {name}: {getattr(error, 'strerror', None) or error}") from None
    if not trace.requests:
        raise UsageError(f"{name} has no requests")
    return trace


def _lines(path: str, stack: ExitStack) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(Path(path).open("rb"))  # noqa: SIM115
    if raw.peek(2).startswith(_GZIP_MAGIC):
        raw = stack.enter_context(gzip.open(raw))  # noqa: SIM115
    wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's `>` writes
    text = io.TextIOWrapper(raw, "utf-16" if wide else "utf-8", errors="surrogateescape" if not wide else "replace")
    for number, line in enumerate(text, start=1):
        if line := line.lstrip("\ufeff").strip():  # joined files have a byte-order mark each
            yield number, line


def _parse(line: str, block_tokens: int) -> tuple[int, list[Hashable]]:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg} at column {error.colno}); a trace has one object a line") from None
    except RecursionError:
        raise ValueError("nested too deeply to be a request") from None
    if not isinstance(fields, dict):
        raise ValueError("not a JSON object; a trace has one object a line")
    if "input_tokens" in fields:  # the other name that Dynamo's reader takes
        fields.setdefault("input_length", fields["input_tokens"])
    for key in "input_length", "hash_ids":
        if key not in fields:
            raise ValueError(f"`{key}` is missing")
    length, ids = _whole(fields["input_length"]), fields["hash_ids"]
    if length is None or length < 1:
        raise ValueError(f"`input_length` must be a positive whole number, not {fields['input_length']!r:.40}")
    if not isinstance(ids, list):
        raise ValueError(f"`hash_ids` must be a list, not {ids!r:.40}")
    names: list[Hashable] = []
    for each in ids:
        if (number := _whole(each)) is None and not isinstance(each, str):
            raise ValueError(f"`hash_ids` must hold whole numbers or strings, not {each!r:.40}")
        names.append(each if number is None else number)
    blocks = -(-length // block_tokens)
    if len(names) == length // block_tokens < blocks:
        names.append(object())  # a trace that names only full blocks: the rest is this request's own
    if len(names) != blocks:
        raise ValueError(
            f"{length} tokens need {blocks} `hash_ids` of {block_tokens} tokens each, but there are {len(ids)}; "
            "if an id stands for another number of tokens, give --block-tokens"
        )
    return length, names


def _whole(value: object) -> int | None:
    """512, 512.0 and "512" are the same number."""
    if isinstance(value, str):
        return int(value) if value.strip().removeprefix("-").isdecimal() else None
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value if type(value) is int else None
