"""The entry point: finds the subcommands, runs one, and turns failures into exit statuses."""

from __future__ import annotations

import argparse
import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NoReturn

from kvferry.engine.cli import commands
from kvferry.engine.cli.errors import CommandError


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 0, 1 for a failure, 2 for a mistake in its use, or 130 after Ctrl-C."""
    return exit_status(lambda: _run(argv))


def exit_status(run: Callable[[], int]) -> int:
    """Call `run`. If it fails or is interrupted, say so in one line on stderr, and return the status for that."""
    try:
        status = run()
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("kvferry: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `kvferry plan ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 128 + signal.SIGPIPE
    except CommandError as error:
        print(f"kvferry: error: {error}", file=sys.stderr)
        return error.status
    except OSError as error:
        place = error.filename2 or error.filename
        print("kvferry: error:", f"{place}: {error.strerror}" if place else error, file=sys.stderr)
        return 1
    return status


def _run(argv: Sequence[str] | None) -> int:
    parser = build_parser()
    try:
        args = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    return int(args.run(args) or 0)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvferry",
        description="Verified KV cache transfer between prefill and decode workers.",
        epilog="Start with `kvferry demo`. `kvferry COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for module in pkgutil.iter_modules(commands.__path__):
        if not module.name.startswith("_"):
            import_module(f"{commands.__name__}.{module.name}").add_parser(subparsers)
    return parser


class _Version(argparse.Action):
    """Looks the version up only when asked: importlib.metadata is slow to import."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib import metadata

        try:
            print("kvferry", metadata.version("kvferry"))
        except metadata.PackageNotFoundError:
            print("kvferry (not installed)")
        parser.exit()
