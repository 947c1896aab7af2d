"""What the command prints: results on stdout, and everything else on stderr."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm

_FIGURE = re.compile(r"-?|[-+]?[\d,.]+ ?([KMGTP]i?B(/s)?|B|[mµ]?s|%|x)?")


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def note(message: str) -> None:
    """A remark or warning. It goes to stderr, above any progress bar."""
    from tqdm import tqdm

    tqdm.write(message, file=sys.stderr)


def progress(items: Iterable[Any] | None = None, **options: Any) -> tqdm[Any]:
    """A tqdm bar that shows only if stderr is a terminal, and leaves nothing behind."""
    import threading

    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # the default is a named semaphore, which a killed process leaks
    return tqdm(items, file=sys.stderr, disable=None, leave=False, dynamic_ncols=True, **options)


def format_bytes(size_bytes: float) -> str:
    for unit in "B", "KiB", "MiB", "GiB", "TiB":
        if abs(round(size_bytes, 1)) < 1024 or unit == "TiB":
            break
        size_bytes /= 1024
    return f"{size_bytes:,.{0 if unit == 'B' else 1}f} {unit}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns. Figures, with or without a unit, stand to the right."""
    body = [[f"{cell:,}" if type(cell) is int else "-" if cell is None else str(cell) for cell in row] for row in rows]
    columns = []
    for title, *cells in zip(header, *body, strict=True):
        width = max(map(len, [title, *cells]))
        align = str.rjust if all(map(_FIGURE.fullmatch, cells)) else str.ljust
        columns.append([align(cell, width) for cell in (title, *cells)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
