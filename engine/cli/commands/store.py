"""`kvferry store`: look at a disk store, check it, or make it smaller."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvferry.engine.cli import arguments
from kvferry.engine.cli.errors import CommandError, UsageError
from kvferry.engine.cli.output import format_bytes, format_table, print_json, progress

if TYPE_CHECKING:
    from kvferry.engine.sources.disk.folder import Folder

_BYTES_BAR: dict[str, Any] = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
_LISTED = 20


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "store",
        help="inspect, check or prune a disk store",
        description="Look after the folder of a DiskStore. Each action is safe while engines use it.",
        epilog="example: kvferry store prune ~/kv --max-bytes 10GiB",
    )
    actions = parser.add_subparsers(dest="action", metavar="ACTION", title="actions", required=True)
    parsers = {}
    for run, summary in (
        (stats, "show the store's size and cap, and what it holds of each model"),
        (check, "compare every file with its digests; the status is 1 if a fault remains"),
        (prune, "evict the least recently used entries, and remove what killed processes left"),
    ):
        action = parsers[run] = actions.add_parser(run.__name__, help=summary, description=f"{summary.capitalize()}.")
        action.add_argument("path", type=arguments.path, metavar="PATH", help="the folder that was given to DiskStore")
        arguments.add_json(action)
        action.set_defaults(run=run)
    parsers[check].add_argument("--repair", action="store_true", help="remove damaged files, and mend the index")
    size = parsers[prune].add_mutually_exclusive_group()
    size.add_argument(
        "--max-bytes", type=arguments.size, metavar="SIZE", help="evict down to this size, once (default: the cap)"
    )
    size.add_argument("--all", action="store_const", const=0, dest="max_bytes", help="evict every entry")


def stats(args: argparse.Namespace) -> int:
    from kvferry.engine.sources.disk import upkeep

    report = upkeep.stats(_open(args.path))
    if args.json:
        print_json(report)
        return 0
    cap = "with no cap" if report["max_bytes"] is None else f"of at most {format_bytes(report['max_bytes'])}"
    print(f"{report['path']} (format version {report['version']}): {format_bytes(report['bytes'])} {cap}")
    print(f"entries: {report['entries']:,}; evicted: {report['evicted']:,}; files found damaged: {report['damaged']:,}")
    rows = [
        (spec["model"], spec["fingerprint"][:12], spec["entries"], spec["files"], format_bytes(spec["bytes"]))
        for spec in report["specs"]
    ]
    if rows:
        print("\n" + format_table(["model", "fingerprint", "entries", "files", "size"], rows))
    return 0


def check(args: argparse.Namespace) -> int:
    from kvferry.engine.sources.disk import upkeep

    folder = _open(args.path)
    with progress(total=upkeep.size_bytes(folder), desc="checking", **_BYTES_BAR) as bar:
        report = upkeep.check(folder, repair=args.repair, progress=bar.update)
    if args.json:
        print_json(report)
    else:
        print("\n".join(_findings(report)))
    return 0 if report["ok"] or report["repaired"] else 1


def prune(args: argparse.Namespace) -> int:
    from kvferry.engine.sources.disk import upkeep

    folder = _open(args.path)
    before = upkeep.stats(folder)
    goal = before["max_bytes"] if args.max_bytes is None else args.max_bytes
    with progress(total=goal is not None and max(0, before["bytes"] - goal), desc="pruning", **_BYTES_BAR) as bar:
        folder.trim(args.max_bytes, bar.update)
    after = upkeep.stats(folder)
    evicted, freed = after["evicted"] - before["evicted"], max(0, before["bytes"] - after["bytes"])
    if args.json:
        print_json({"evicted": evicted, "freed_bytes": freed, "entries": after["entries"], "bytes": after["bytes"]})
    else:
        hint = " The store has no cap: give --max-bytes or --all." if goal is None else ""
        left = f"{after['entries']:,} ({format_bytes(after['bytes'])})"
        print(f"Entries evicted: {evicted:,} ({format_bytes(freed)}). Left: {left}.{hint}")
    return 0


def _open(path: Path) -> Folder:
    """An existing store. A mistyped path must not become one."""
    from kvferry.engine.sources.disk.folder import Folder

    try:
        folder = Folder(path)
    except ValueError as error:
        raise CommandError(str(error)) from None
    if not folder.root.is_dir():
        inside = folder.path.name == folder.root.name
        raise UsageError(f"there is no store at {folder.path}" + (f": try {folder.path.parent}" if inside else ""))
    return folder


def _findings(report: dict[str, Any]) -> Iterator[str]:
    faults = [f"{kind}: {name}" for kind in ("damaged", "missing", "unindexed") for name in report[kind]]
    faults = ["damaged: the index"] * report["index_damaged"] + faults
    yield from faults[:_LISTED]
    if len(faults) > _LISTED:
        yield f"... and {len(faults) - _LISTED:,} more, which --json lists"
    ending = "all sound." if report["ok"] else "repaired." if report["repaired"] else "run again with --repair."
    yield f"Files checked: {report['checked']:,}; faults: {len(faults):,}; {ending}"
