"""The JSON objects of a trace's files, read in bounded memory whatever those hold."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TextIO

from kvferry.engine.cli.errors import UsageError

MAX_REQUEST_CHARS = 16 << 20
MAX_CONVERSATION_CHARS = 256 << 20
_MAX_BLANK_LINES = 10_000
_HEAD_CHARS = 1 << 16

_CONVERSATION = re.compile(r'"requests"\s*:\s*\[')
_ARRAY = re.compile(r"\[\s*({|$)")
_GZIP_MAGIC = b"\x1f\x8b"
_SUFFIXES = ".json", ".jsonl", ".json.gz", ".jsonl.gz"
_ONE_A_LINE = "a trace has one object a line"


def records(paths: Sequence[Path]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object, after its place for a message. A file may be gzipped, "-" is stdin, and a folder is its files."""
    for path in paths:
        if not path.is_dir():
            yield from _file(path)
        elif files := sorted(file for file in path.glob("[!.]*") if file.name.lower().endswith(_SUFFIXES)):
            for file in files:
                yield from _file(file)
        else:
            raise UsageError(f"{path} has no .json or .jsonl files")


def _file(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    name = "stdin" if str(path) == "-" else str(path)
    try:
        with ExitStack() as stack:
            for number, text in _texts(_open(path, stack), name):
                place = name if number is None else f"{name}, line {number}"
                yield place, _object(text, place)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"can't read {name}: {getattr(error, 'strerror', None) or error}") from None


def _open(path: Path, stack: ExitStack) -> TextIO:
    raw: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
    if raw.peek(2).startswith(_GZIP_MAGIC):
        raw = stack.enter_context(gzip.open(raw))  # noqa: SIM115
    wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's `>` writes
    return io.TextIOWrapper(raw, "utf-16" if wide else "utf-8", errors="replace")


def _texts(file: TextIO, name: str) -> Iterator[tuple[int | None, str]]:
    """Each line that is not blank, with its number; or the whole file, if it is one indented object."""
    last = 0
    for number, line in enumerate(iter(lambda: file.readline(_HEAD_CHARS), ""), start=1):
        place, start = f"{name}, line {number}", line.lstrip("\ufeff").strip()  # joined files have a mark each
        if not last and _ARRAY.match(start):
            raise UsageError(f"{name} is one JSON array, and {_ONE_A_LINE}: convert it with `jq -c '.[]'`")
        if start == "{" and not last:
            yield None, _rest(file, line + file.read(_HEAD_CHARS), name, whole_file=True)
        elif start or len(line) == _HEAD_CHARS:
            yield number, line if line.endswith("\n") else _rest(file, line, place, whole_file=False)
            last = number
        elif number - last > _MAX_BLANK_LINES:
            raise UsageError(f"{place}: not a trace, since the {_MAX_BLANK_LINES:,} lines before it are blank")


def _rest(file: TextIO, head: str, place: str, *, whole_file: bool) -> str:
    """Only what begins as a conversation may be longer than a request."""
    most = MAX_CONVERSATION_CHARS if _CONVERSATION.search(head) else MAX_REQUEST_CHARS
    parts, size, read = [head], len(head), file.read if whole_file else file.readline
    while (whole_file or not parts[-1].endswith("\n")) and (part := read(1 << 20)):
        parts.append(part)
        if (size := size + len(part)) > most:
            raise UsageError(f"{place}: not a trace, since this is longer than {most:,} characters; {_ONE_A_LINE}")
    return "".join(parts)


def _object(text: str, place: str) -> dict[str, Any]:
    try:
        fields = json.loads(text := text.lstrip("\ufeff").rstrip())
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " * ("\n" in text)
        raise UsageError(f"{place}: not JSON ({error.msg} at {line}column {error.colno}); {_ONE_A_LINE}") from None
    except RecursionError:
        raise UsageError(f"{place}: nested too deeply to be a request") from None
    except ValueError:
        raise UsageError(f"{place}: it has a number with thousands of digits") from None
    if not isinstance(fields, dict):
        raise UsageError(f"{place}: not a JSON object; {_ONE_A_LINE}")
    return fields
