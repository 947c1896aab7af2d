"""What the doctor finds, and its table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from kvferry.engine.cli.output import format_table


class Check(NamedTuple):
    """A check is skipped when an optional part is absent, or a part that it needs has failed."""

    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    remedy: str | None = None


def format_checks(checks: Iterable[Mapping[str, Any]]) -> str:
    rows = []
    for check in checks:
        # A detail may quote a peer, whose text must not drive the terminal.
        detail = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in check["detail"])
        rows.append((check["name"], check["status"], detail))
        if check["remedy"]:
            rows.append(("", "", check["remedy"]))
    return format_table(["check", "result", "detail"], rows)
