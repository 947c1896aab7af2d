"""`kvferry demo`: a real model's KV cache crosses between two processes."""

from __future__ import annotations

import argparse
from importlib.util import find_spec

from kvferry.engine.cli import arguments
from kvferry.engine.cli.errors import UsageError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "demo",
        help="serve a real model from a prefill and a decode process",
        description="Serve prompts that share a prefix from a prefill process and a decode process, on the CPU, and "
        "check each answer against a single process. The status is 1 if any differs.",
        epilog="example: kvferry demo --fault flip_bit",
    )
    add = parser.add_argument
    add("--model", default=MODEL, metavar="NAME", help="a hub name or a folder (default: %(default)s, 270 MB)")
    add(
        "--fault",
        metavar="KIND",
        help="damage the second transfer once, and the third on every attempt: skip, truncate, duplicate, "
        "skip_and_duplicate, misroute, flip_bit, stale, delay or disconnect",
    )
    add("--prompt", action="append", metavar="TEXT", help="a prompt to serve instead of the built-in ones; repeatable")
    add("--max-new-tokens", type=arguments.count, default=24, metavar="N", help="the longest answer (default: 24)")
    add("--transport", choices=["auto", "shm", "tcp"], default="auto", help="how the bytes travel (default: auto)")
    add(
        "--store",
        type=arguments.path,
        metavar="PATH",
        help="keep prefill's KV in this folder (up to 1 GiB), so that the next run starts warm",
    )
    arguments.add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if find_spec("transformers") is None:
        raise UsageError("the demo needs transformers: pip install 'transformers>=5.27,<6' (kvferry's `demo` extra)")
    from kvferry.transport.faults import KINDS

    fault = None if args.fault is None else args.fault.lower().replace("-", "_")
    if fault not in (None, *KINDS):
        raise UsageError(f"--fault must be one of {', '.join(KINDS)}, not {args.fault!r}")
    if args.store:
        from kvferry.engine.sources.disk.folder import Folder

        try:
            Folder(args.store)  # makes the store's own checks before the model loads, and writes nothing
        except (OSError, ValueError) as error:
            raise UsageError(f"can't use --store: {error}") from None

    from kvferry.engine.cli.demo.inputs import DemoSettings, make_requests
    from kvferry.engine.cli.demo.router import run_demo

    settings = DemoSettings(args.model, args.max_new_tokens, args.transport, fault, args.store and str(args.store))
    return run_demo(settings, make_requests(args.prompt, faulty=fault is not None), as_json=args.json)
