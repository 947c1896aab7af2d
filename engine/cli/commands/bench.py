"""`kvferry bench`: one case of `collect`, printed instead of stored."""

from __future__ import annotations

import argparse
from typing import Any

from kvferry.engine.cli import arguments
from kvferry.engine.cli.errors import CommandError
from kvferry.engine.cli.measure import flags
from kvferry.engine.cli.output import format_bytes, format_table, print_json, progress


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time a transfer between processes, beside memcpy",
        description="Time a verified transfer of shuffled blocks between processes on this machine, in turns with a "
        "memcpy of as many bytes, and then compare the bytes. The clock runs from the first `send` or `receive` call "
        "to the last verdict on either side.",
        epilog="example: kvferry bench config.json --tokens 8k --transport tcp --parallel tp=2/tp=1",
    )
    add = parser.add_argument
    add("config", type=arguments.model, nargs="?", metavar="CONFIG", help=f"{flags.CONFIG_HELP} (default: Llama-3-8B)")
    add("--tokens", type=arguments.count, default=4096, metavar="N", help="the prompt's length (default: 4096)")
    add(
        "--transport", type=flags.transport, default="shm", metavar="NAME", help="shm, tcp, nixl or cuda (default: shm)"
    )
    add("--parallel", type=flags.sides, default="tp=1", metavar="SETUP", help=flags.PARALLEL_HELP)
    flags.add_settings(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from kvferry.engine.cli.measure import models, runtime
    from kvferry.engine.cli.measure.timer import CaseTimer
    from kvferry.engine.cli.processes import WorkerSet

    dtypes = args.dtype, args.kv_dtype
    model = models.find(args.config, *dtypes) if args.config else models.default(*dtypes)
    case = flags.transfer_case(args, model.name, args.tokens, args.transport, args.parallel)
    models.check([model], [case])
    runtime.warn_if_busy(busy_share := runtime.busy_share())
    with WorkerSet() as workers, progress(total=1, desc=str(case), bar_format="timing {desc}"):
        result = CaseTimer(workers).measure(case, model, args.repeats)
    if result.error is not None:
        raise CommandError(f"{case}: {result.error}")
    row = result.row() | {"busy_share": round(busy_share, 2)}
    row["gb_per_s"] = round(row["moved_bytes"] / row["median_ms"] / 1e6, 3)
    row["memcpy_gb_per_s"] = round(row["moved_bytes"] / row["memcpy_median_ms"] / 1e6, 3)
    row["memcpy_ratio"] = round(row["memcpy_median_ms"] / row["median_ms"], 4)
    if args.json:
        print_json(row)
    else:
        print(f"{case}: {format_bytes(row['moved_bytes'])} in shuffled blocks\n\n{_text(row)}")
    return 0


def _text(row: dict[str, Any]) -> str:
    lines = [
        [name, *(f"{row[f'{prefix}{key}_ms']:,.2f} ms" for key in ("median", "min", "max")), f"{speed:.2f} GB/s"]
        for name, prefix, speed in (("kvferry", "", row["gb_per_s"]), ("memcpy", "memcpy_", row["memcpy_gb_per_s"]))
    ]
    runs = f"{row['repeats']} run{'s' * (row['repeats'] > 1)}"
    return (
        f"{format_table(['', 'median', 'fastest', 'slowest', 'speed'], lines)}\n\n"
        f"kvferry reaches {row['memcpy_ratio']:.2f} of memcpy, over {runs} of each. "
        "Every run was verified, and the last one's bytes equal the source."
    )
