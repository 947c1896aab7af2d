"""`kvferry doctor`: what this machine has, and which kernels and transports work on it."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

from kvferry.engine.cli import arguments
from kvferry.engine.cli.errors import CommandError
from kvferry.engine.cli.output import format_bytes, format_table, print_json, progress


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="show what works on this machine",
        description="List versions, devices and memory limits, and try each transport and kernel back end with a "
        "small transfer between two processes. On a GPU, also compare the Triton kernels with the reference. The "
        "status is 1 if a check failed; an optional part that is absent is only skipped.",
        epilog="example: kvferry doctor --json",
    )
    arguments.add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    try:
        from kvferry.engine.cli.doctor import checks
        from kvferry.engine.cli.measure import runtime
    except (ImportError, OSError) as error:
        raise CommandError(f"a library that kvferry needs does not load ({error}): see `pip check`") from None

    report: dict[str, Any] = {"versions": checks.versions(), "devices": checks.devices(), "limits": checks.limits()}
    report["huge_pages"] = runtime.huge_pages()
    report["checks"] = [check._asdict() for check in progress(checks.run_checks(), desc="checking", unit=" checks")]
    report["ok"] = all(check["status"] != "failed" for check in report["checks"])
    if args.json:
        print_json(report)
    else:
        print("\n".join(_text(report)))
    return 0 if report["ok"] else 1


def _text(report: dict[str, Any]) -> Iterator[str]:
    versions = [(name, version or "not installed") for name, version in report["versions"].items()]
    devices = [(each["device"], each["name"], format_bytes(each["free_bytes"])) for each in report["devices"]]
    limits = [
        (
            name.removesuffix("_bytes").replace("_", " "),
            "unlimited" if limit is None else format_bytes(limit) if name.endswith("_bytes") else limit,
        )
        for name, limit in report["limits"].items()
    ]
    checks = []
    for check in report["checks"]:
        checks.append((check["name"], check["status"], check["detail"]))
        if check["remedy"]:
            checks.append(("", "", check["remedy"]))
    yield format_table(["part", "version"], versions) + "\n"
    yield format_table(["device", "name", "free memory"], devices) + "\n"
    yield format_table(["limit", "value"], [*limits, ("huge pages", report["huge_pages"])]) + "\n"
    yield format_table(["check", "result", "detail"], checks)
