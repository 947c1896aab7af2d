"""The options that `bench` and `collect` have in common, and the case that they describe."""

from __future__ import annotations

import argparse
import re

from kvferry.engine.cli import arguments
from kvferry.engine.cli.arguments import Parallel
from kvferry.engine.cli.measure.case import TimingCase

TRANSPORTS = "shm", "tcp", "nixl", "cuda"
CONFIG_HELP = "a model's config.json or its folder, a hub name, or a saved spec"
PARALLEL_HELP = "the ranks of both sides (tp=2), or of each (tp=4/tp=2,pp=2); each rank is a process"


def transport(text: str) -> str:
    if text.lower() not in TRANSPORTS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(TRANSPORTS)}")
    return text.lower()


def sides(text: str) -> tuple[Parallel, Parallel]:
    """`tp=4/tp=2,pp=2` is the prefill side, then the decode side. One set-up stands for both."""
    prefill, slash, decode = text.partition("/")
    return arguments.parallel(prefill), arguments.parallel(decode if slash else prefill)


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text.lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    return text.lower()


def add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", type=device, default="cpu", help="cpu, cuda:N, or cuda to spread ranks over GPUs (default: cpu)")
    add("--wrapped", action="store_true", help="wrap private tensors, as a host would, so that bytes go by staging")
    add(
        "--readback",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="digest the pages by reading them back, as an engine does by default",
    )
    add("--block-tokens", type=arguments.count, default=16, metavar="N", help="the size of a block (default: 16)")
    add("--dtype", help="the model's dtype (default: the config's, else bfloat16)")
    add("--kv-dtype", help="how attention rows are kept: fp8, fp8_e5m2 or nvfp4, with their scales, or a dtype")
    add(
        "--repeats",
        type=arguments.count,
        metavar="N",
        help="timed runs of a case (default: 15, or as many as fill 2 s)",
    )
    arguments.add_json(parser)


def transfer_case(
    args: argparse.Namespace, model: str, tokens: int, transport: str, parallel: tuple[Parallel, Parallel]
) -> TimingCase:
    prefill, decode = parallel
    return TimingCase(
        "transfer",
        model,
        tokens,
        args.device,
        transport,
        *prefill,
        *decode,
        args.block_tokens,
        args.wrapped,
        args.readback,
    )
