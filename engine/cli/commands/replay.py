"""`kvferry replay`: a production trace through real engines and a prefix cache."""

from __future__ import annotations

import argparse
import logging
import math
import resource
from typing import NamedTuple

from kvferry.engine.cli import arguments
from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.output import note, print_json
from kvferry.engine.cli.replay.trace import MAX_BLOCK_TOKENS

SILENT_FAULTS = "skip,truncate,duplicate,skip_and_duplicate,misroute,flip_bit,stale"
MAX_RANKS = 16  # they all run in this process
MAX_DECODE_RANKS = 64
_FILES_PER_PEER = 16  # of one rank. 10 were measured over shm, and 14 over tcp
_DOUBTFUL_RATE = 0.1  # from here on, a bare number may well be meant as a percentage


class FaultRate(NamedTuple):
    share: float
    typed: str


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "replay",
        help="replay a trace through engines and a prefix cache, with faults",
        description="Replay a trace or a log of requests, in order and as fast as it goes, through prefill and decode "
        "engines and a prefix cache. The KV is small and follows from the trace's ids, so every admitted and reused "
        "block is compared with what it should hold. The status is 1 if any differs.",
        epilog="example: kvferry replay conversation_trace.jsonl --limit 1000 --instances 4 --fault-rate 1%",
    )
    add, count = parser.add_argument, arguments.count
    add(
        "traces",
        type=arguments.path,
        nargs="+",
        metavar="TRACE",
        help="a Mooncake trace, a kv-cache-tester trace or a log of OpenAI-style requests, gzipped or not; "
        "a folder of them; or - for stdin",
    )
    add("--tokenizer", type=arguments.model, metavar="MODEL", help="for a log of requests: a hub name or a folder")
    add(
        "--instances",
        type=count,
        default=1,
        metavar="N",
        help="decode instances, which take the requests in turn and share their caches (default: 1)",
    )
    add("--limit", type=count, metavar="N", help="replay only the first N requests")
    add(
        "--fault-rate", type=rate, default="0", metavar="P", help="the share of chunks hit, as 1%% or 0.01 (default: 0)"
    )
    add(
        "--faults",
        type=arguments.listed(lambda kind: kind.lower().replace("-", "_")),
        default=SILENT_FAULTS,
        metavar="KINDS",
        help=f"the kinds that share that rate: delay, disconnect, or by default {SILENT_FAULTS.replace(',', ', ')}",
    )
    add("--seed", type=int, default=0, metavar="N", help="decides which chunks are hit (default: 0)")
    add("--ranks", "--tp", type=ranks, default=2, metavar="N", help="tensor-parallel ranks of each side (default: 2)")
    add("--prefill-ranks", type=ranks, metavar="N", help="those of the prefill side, if they differ")
    add("--pool-tokens", type=count, metavar="N", help="each decode pool's size (default: never to evict)")
    add(
        "--block-tokens",
        type=count,
        metavar="N",
        help="the tokens of one id and block (default: 512, a trace's own, or 16 for a log)",
    )
    add("--chunk-tokens", type=count, default=4096, metavar="N", help="a head's tokens in one chunk (default: 4096)")
    add("--max-repairs", type=int, default=2, metavar="N", help="repairs before decode recomputes (default: 2)")
    add("--transport", choices=["shm", "tcp"], default="shm", help="how the bytes travel (default: shm)")
    arguments.add_json(parser)
    parser.set_defaults(run=run)


def rate(text: str) -> FaultRate:
    try:
        value = float(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to 1, such as 0.01 or 1%")
    return FaultRate(value, text.strip())


def ranks(text: str) -> int:
    if (value := arguments.count(text)) > MAX_RANKS:
        raise argparse.ArgumentTypeError(f"a side has at most {MAX_RANKS} ranks here, since they share one process")
    return value


def run(args: argparse.Namespace) -> int:
    from kvferry.engine.cli.replay.formats import read_trace
    from kvferry.transport.faults import KINDS

    if unknown := [kind for kind in args.faults if kind not in KINDS]:
        raise UsageError(f"--faults takes {', '.join(KINDS)}, not {unknown[0]!r}")
    if args.max_repairs < 0:
        raise UsageError(f"--max-repairs can't be {args.max_repairs}")
    if (args.block_tokens or 0) > MAX_BLOCK_TOKENS:
        raise UsageError(f"--block-tokens is at most {MAX_BLOCK_TOKENS:,}, not {args.block_tokens:,}")
    if args.instances * args.ranks > MAX_DECODE_RANKS:
        raise UsageError(f"--instances times --ranks is at most {MAX_DECODE_RANKS}, since they share one process")
    _make_room_for_links(args.instances, args.ranks)
    trace = read_trace(args.traces, args.block_tokens, args.tokenizer, args.limit)
    blocks = (
        args.pool_tokens // trace.block_tokens if args.pool_tokens else trace.blocks_without_eviction(args.instances)
    )
    if blocks < trace.longest_blocks:
        raise UsageError(
            f"--pool-tokens must be at least {trace.longest_blocks * trace.block_tokens:,}, for the longest prompt"
        )
    share, typed = args.fault_rate
    if share >= _DOUBTFUL_RATE and not typed.endswith("%"):
        note(f"--fault-rate {typed} means {100 * share:g}% of chunks; for {typed}%, write --fault-rate {typed}%")

    import uvloop

    from kvferry.engine.cli.replay.counts import describe
    from kvferry.engine.cli.replay.engines import ReplaySettings
    from kvferry.engine.cli.replay.runner import replay

    logging.getLogger("kvferry").addHandler(logging.NullHandler())  # the summary counts the negative verdicts
    settings = ReplaySettings(
        instances=args.instances,
        prefill_ranks=args.prefill_ranks or args.ranks,
        decode_ranks=args.ranks,
        pool_blocks=blocks,
        chunk_tokens=args.chunk_tokens,
        transport=args.transport,
        max_repairs=args.max_repairs,
        chances=dict.fromkeys(args.faults, share / len(args.faults)),
        seed=args.seed,
    )
    result = uvloop.run(replay(trace, settings)) | {"fault_rate": share}
    if args.json:
        print_json(result)
    else:
        print(describe(result))
    if wrong := result["wrong_blocks_admitted"] + result["wrong_blocks_reused"]:
        note(f"kvferry: error: {wrong:,} checks found a wrong block in the prefix cache")
    return int(bool(wrong))


def _make_room_for_links(instances: int, ranks: int) -> None:
    """A fetch that runs out of descriptors is only a miss, so the hit rate would be too low without a word."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (needed := _FILES_PER_PEER * instances**2 * ranks) > most:
        raise UsageError(
            f"{instances} instances need some {needed:,} open files, and `ulimit -Hn` is {most:,}: "
            "raise that, or give fewer --instances or --ranks"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
