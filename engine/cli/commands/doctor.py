"""`kvferry doctor`: what this machine has, and which kernels and transports work on it, or how a peer is."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvferry.engine.cli import arguments
from kvferry.engine.cli.doctor.report import format_checks
from kvferry.engine.cli.errors import CommandError, UsageError
from kvferry.engine.cli.measure import flags
from kvferry.engine.cli.output import format_bytes, format_table, print_json, progress

_TRANSPORTS = "auto", "auto+nixl", *flags.TRANSPORTS


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="show what works on this machine, or check a live peer",
        description="List versions, devices and memory limits, and try each transport and kernel back end with a "
        "small transfer between two processes. On a GPU, also compare the Triton kernels with the reference. The "
        "status is 1 if a check failed; an optional part that is absent is only skipped. With --peer, check a live "
        "engine instead, without touching its cache.",
        epilog="example: kvferry doctor --peer tcp://prefill-0:5600 --peer tcp://decode-0:5600",
    )
    add = parser.add_argument
    add(
        "--peer",
        action="append",
        default=[],
        metavar="ADDRESS",
        help="an engine's address; give a sender and then a receiver to learn whether they can exchange KV",
    )
    add("--secret-file", type=arguments.path, metavar="FILE", help="the peers' secret (default: KVFERRY_SECRET)")
    add("--transport", choices=_TRANSPORTS, help="as your receivers have it (default: auto)")
    add("--device", type=flags.device, help="where your receivers have their pools: cpu or cuda:N (default: cpu)")
    add("--timeout", type=arguments.seconds, metavar="S", help="the seconds to wait for each answer (default: 5)")
    arguments.add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.peer:
        return _check_peers(args)
    if any((args.secret_file, args.transport, args.device, args.timeout)):
        raise UsageError("--secret-file, --transport, --device and --timeout go with --peer")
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


def _check_peers(args: argparse.Namespace) -> int:
    if len(args.peer) > 2:
        raise UsageError(f"--peer takes one engine or a pair, not {len(args.peer)}")
    addresses, secret = [_address(text) for text in args.peer], _secret(args.secret_file)

    import uvloop

    from kvferry.engine.cli.doctor.peers import PeerSettings, check_exchange, check_peers
    from kvferry.engine.cli.measure.models import require_device

    settings = PeerSettings(secret, args.device or "cpu", args.transport or "auto", args.timeout or 5.0)
    require_device(settings.device)
    found = uvloop.run(check_peers(addresses, settings))
    peers = [peer.summary() for peer in found]
    exchange = [check._asdict() for check in check_exchange(*(peer.greeted for peer in found))] if found[1:] else []
    sections = [(peer["address"], peer["checks"]) for peer in peers] + [("the pair", exchange)] * bool(exchange)
    ok = all(check["status"] != "failed" for _, checks in sections for check in checks)
    if args.json:
        print_json({"peers": peers, "exchange": exchange, "ok": ok})
    else:
        print("\n\n".join(f"{title}\n{format_checks(checks)}" for title, checks in sections))
    return 0 if ok else 1


def _address(text: str) -> str:
    """A bare HOST:PORT is a tcp:// address."""
    from kvferry.transport.address import parse

    text = text.strip()
    if text.startswith(("http://", "https://")):
        raise UsageError("--peer takes an engine's address, not a server's URL: under vLLM, the connector's host:port")
    try:
        return str(parse(text if "://" in text else f"tcp://{text}"))
    except ValueError as error:
        raise UsageError(f"--peer: {error}") from None


def _secret(path: Path | None) -> str | None:
    if path is None:
        return os.environ.get("KVFERRY_SECRET") or None
    try:
        secret = path.read_text(errors="surrogateescape").strip()
    except OSError as error:
        raise UsageError(f"can't read --secret-file {path}: {error.strerror}") from None
    if not secret:
        raise UsageError(f"--secret-file {path} is empty")
    return secret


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
    yield format_table(["part", "version"], versions) + "\n"
    yield format_table(["device", "name", "free memory"], devices) + "\n"
    yield format_table(["limit", "value"], [*limits, ("huge pages", report["huge_pages"])]) + "\n"
    yield format_checks(report["checks"])
