"""`kvferry collect`: time a sweep of cases into a table, and finish whatever an earlier run left undone."""

from __future__ import annotations

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from kvferry.engine.cli import arguments
from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.measure import flags
from kvferry.engine.cli.measure.case import TimingCase, TimingResult
from kvferry.engine.cli.output import format_bytes, format_table, note, print_json, progress

if TYPE_CHECKING:
    from kvferry.engine.cli.measure.models import TimedModel
    from kvferry.engine.cli.measure.table import TimingTable


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "collect",
        help="time models, lengths and transports into a table",
        description="Time every combination of model, transport, parallel set-up and length, as `bench` does, into "
        "DIR/table.csv. Each case is saved as it ends. Run it again to finish what is missing or failed, or to add "
        "cases. The status is 1 if a case failed.",
        epilog="example: kvferry collect config.json --tokens 256,1k,4k --transport shm,tcp --out timings",
    )
    add = parser.add_argument
    add("configs", type=arguments.model, nargs="*", metavar="CONFIG", help=flags.CONFIG_HELP)
    add("--out", type=arguments.path, required=True, metavar="DIR", help="the folder of the table and its manifest")
    lengths, transports = arguments.listed(arguments.count), arguments.listed(flags.transport)
    add("--tokens", type=lengths, action="extend", metavar="N,N", help="prompt lengths (default: 256,1024,4096)")
    add(
        "--transport",
        type=transports,
        action="extend",
        metavar="NAME,NAME",
        help="of shm, tcp, nixl and cuda (default: shm)",
    )
    add("--parallel", type=flags.sides, action="append", metavar="SETUP", help=f"{flags.PARALLEL_HELP}; repeatable")
    add(
        "--prefill",
        action="append",
        default=[],
        metavar="MODEL",
        help="also time recomputing the prompt with this transformers model, a folder or a hub name; repeatable",
    )
    flags.add_settings(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if not args.configs and not args.prefill:
        raise UsageError("name a model: give a CONFIG, or --prefill MODEL")
    from kvferry.engine.cli.measure import models, runtime
    from kvferry.engine.cli.measure.publish import sole_writer
    from kvferry.engine.cli.measure.table import MANIFEST, TABLE
    from kvferry.engine.cli.measure.timer import CaseTimer
    from kvferry.engine.cli.processes import WorkerSet

    folder = args.out
    by_name = {model.name: model for model in models.gather(args.configs, args.prefill, args.dtype, args.kv_dtype)}
    cases = _cases(args, list(by_name.values()))
    models.check(by_name.values(), cases)
    with sole_writer(folder), WorkerSet() as workers:
        timer = CaseTimer(workers)
        table = _resume(folder, list(by_name.values()), cases)
        missing = [case for case in cases if case not in table.results or table.results[case].error is not None]
        if kept := len(cases) - len(missing):
            note(f"{kept} of these {len(cases)} cases are in the table already")
        table.save(folder)  # so that a folder that can't take it is refused before anything is timed
        warned = False
        with progress(missing, unit="case") as bar:
            for case in bar:
                bar.set_description_str(str(case))
                busy_share = runtime.busy_share()
                warned = warned or runtime.warn_if_busy(busy_share)
                result = timer.measure(case, by_name[case.model], args.repeats)
                table.results[case] = replace(result, busy_share=None if result.error else round(busy_share, 2))
                if result.error is not None:
                    note(f"failed: {case}: {result.error}")
                table.save(folder)
    results = [table.results[case] for case in cases]
    failed = sum(result.error is not None for result in results)
    counts = {"measured": len(missing) - failed, "kept": kept, "failed": failed}
    if args.json:
        paths = {"table": str(folder / TABLE), "manifest": str(folder / MANIFEST)}
        print_json({**paths, **counts, "rows": [result.row() for result in results]})
    else:
        print(format_table(["model", "set-up", "tokens", "size", "median", "fastest", "slowest"], map(_line, results)))
        print(f"\n{folder / TABLE}: {', '.join(f'{count} {what}' for what, count in counts.items())}")
    return 1 if failed else 0


def _cases(args: argparse.Namespace, models: list[TimedModel]) -> list[TimingCase]:
    lengths = sorted(args.tokens or [256, 1024, 4096])
    setups = product(models, args.transport or ["shm"], args.parallel or [flags.sides("tp=1")], lengths)
    transfers = [
        flags.transfer_case(args, model.name, tokens, transport, sides) for model, transport, sides, tokens in setups
    ]
    recomputes = [
        TimingCase("recompute", model.name, n, args.device) for model in models if model.weights for n in lengths
    ]
    return list(dict.fromkeys(transfers + recomputes))


def _resume(folder: Path, models: list[TimedModel], cases: list[TimingCase]) -> TimingTable:
    """The folder's table with these cases added, unless their timings would not belong beside its own."""
    from kvferry.engine.cli.measure import runtime
    from kvferry.engine.cli.measure.table import TimingTable

    now = runtime.describe(gpus=any(case.device != "cpu" for case in cases))
    table = TimingTable.load(folder) or TimingTable(now)
    timed = {(case.model, case.kind) for case, result in table.results.items() if result.error is None}
    if timed and (changes := runtime.differences(table.runtime, now)):
        raise UsageError(f"{folder} has timings from another runtime ({'; '.join(changes)}): give --out another folder")
    table.runtime = table.runtime | now if timed else now  # with no timing to mix, a mended install may go on
    for model in models:
        new = model.profile()
        old = table.models.get(model.name, new)
        new = new._replace(prefill_config=new.prefill_config or old.prefill_config)
        changed = {"transfer": new.fingerprint != old.fingerprint, "recompute": new != old}
        if any(differs and (model.name, kind) in timed for kind, differs in changed.items()):
            raise UsageError(
                f"{folder} has timings of another config or dtype under the name {model.name!r}: "
                "rename this one's file or folder, or give --out another folder"
            )
        table.models[model.name] = new
    table.cases = list(dict.fromkeys(table.cases + cases))
    return table


def _line(result: TimingResult) -> list[object]:
    size = None if result.moved_bytes is None else format_bytes(result.moved_bytes)
    times = [None if ms is None else f"{ms:,.2f} ms" for ms in (result.median_ms, result.min_ms, result.max_ms)]
    return [result.case.model, result.case.setup + ": failed" * bool(result.error), result.case.tokens, size, *times]
