"""`kvferry estimate`: what a table says of a length, and whether moving the cache beats recomputing it."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kvferry.engine.cli import arguments
from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.measure import flags
from kvferry.engine.cli.output import format_bytes, note, print_json

if TYPE_CHECKING:
    from kvferry.engine.cli.estimate.forecast import Forecast
    from kvferry.engine.cli.measure.table import TimingTable

_CHART = "estimate.png"
_NETWORKS = "tcp", "nixl"


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "estimate",
        help="estimate a transfer's time from a collected table",
        description="Estimate the transfer time at one length for each set-up in a table of `kvferry collect`. Where "
        "the table has recompute times, also estimate those, and the length from which the transfer is faster.",
        epilog="example: kvferry estimate timings --tokens 3000 --link 100Gbit --plot chart.png",
    )
    add = parser.add_argument
    add("folder", type=arguments.path, metavar="DIR", help="the --out folder of `kvferry collect`")
    add("--tokens", type=arguments.count, required=True, metavar="N", help="the prompt's length")
    add(
        "--link",
        type=arguments.link_speed,
        metavar="SPEED",
        help="the network between the two sides, such as 100Gbit or 12.5GB/s (default: both on one machine)",
    )
    add("--model", metavar="NAME", help="only this model")
    add("--transport", type=flags.transport, metavar="NAME", help="only this transport")
    add("--parallel", type=flags.sides, metavar="SETUP", help="only this parallel set-up, such as tp=2 or tp=4/tp=2")
    add("--device", type=flags.device, help="only this device")
    add("--block-tokens", type=arguments.count, metavar="N", help="only this block size")
    add("--wrapped", action=argparse.BooleanOptionalAction, help="only wrapped pools, or only allocated ones")
    add("--readback", action=argparse.BooleanOptionalAction, help="only with readback, or only without")
    add(
        "--plot", type=arguments.path, nargs="?", const=_CHART, metavar="FILE", help=f"draw a chart (default: {_CHART})"
    )
    arguments.add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from kvferry.engine.cli.measure.table import MANIFEST, TABLE, TimingTable

    folder = args.folder
    folder = folder.parent if folder.name in (TABLE, MANIFEST) and folder.is_file() else folder
    if folder.is_file():
        raise UsageError(f"{folder} is a file: give the --out folder of `kvferry collect`")
    if (table := TimingTable.load(folder)) is None:
        raise UsageError(f"{folder} holds no table: make one with `kvferry collect CONFIG --out {folder}`")
    chosen = _choose(table, args)
    if args.link is not None:
        chosen = _over_link(chosen, args.link)
    warnings = list(_warnings(table, chosen, linked=args.link is not None))
    estimates = [forecast.at(args.tokens) for forecast in chosen]
    for warning in warnings:
        note(f"warning: {warning}")
    if args.plot is not None:
        from kvferry.engine.cli.estimate.plot import draw

        draw(chosen, args.tokens, args.plot, args.link)
        note(f"drew {args.plot}")
    if not args.json:
        print(
            "\n\n".join("\n".join(_text(*pair, args.tokens, args.link)) for pair in zip(chosen, estimates, strict=True))
        )
        return 0
    if len(estimates) > 1:
        note(f"{len(estimates)} set-ups match: see `estimates`, or choose with --model, --transport or --parallel")
    only = estimates[0] if len(estimates) == 1 else {}
    print_json(
        {"tokens": args.tokens, "link_bytes_per_s": args.link, **only, "estimates": estimates, "warnings": warnings}
    )
    return 0


def _choose(table: TimingTable, args: argparse.Namespace) -> list[Forecast]:
    from kvferry.engine.cli.estimate.forecast import forecasts

    if not (found := forecasts(table)):
        errors = [f" ({result.case}: {result.error})" for result in table.results.values() if result.error]
        raise UsageError(f"no transfer in {args.folder} has a time{''.join(errors[:1])}: run `kvferry collect` again")
    filters = "transport", "device", "block_tokens", "wrapped", "readback"
    chosen = [
        forecast
        for forecast in found
        if all(getattr(args, name) in (None, getattr(forecast.series, name)) for name in filters)
        and (args.model is None or args.model.casefold() == forecast.series.model.casefold())
        and args.parallel in (None, (forecast.series.prefill, forecast.series.decode))
    ]
    if not chosen:
        listing = "".join(f"\n  {forecast.series.model}: {forecast.series.setup}" for forecast in found)
        raise UsageError(f"no set-up in {args.folder} matches. It has times for:{listing}")
    return chosen


def _over_link(chosen: list[Forecast], link: float) -> list[Forecast]:
    """A model's times within one machine stand in only if it has none over a network's transport."""
    networked = {each.series.model for each in chosen if each.series.transport in _NETWORKS}
    usable = [each for each in chosen if each.series.transport in _NETWORKS or each.series.model not in networked]
    return [each.over(link) for each in usable]


def _warnings(table: TimingTable, chosen: list[Forecast], *, linked: bool) -> Iterator[str]:
    from kvferry.engine.cli.measure import runtime

    if changes := runtime.differences(table.runtime, runtime.describe(gpus="gpus" in table.runtime)):
        yield f"the table came from another runtime ({'; '.join(changes)}), so its times may not hold here"
    failed = sum(result.error is not None for result in table.results.values())
    for count, what in (failed, "failed"), (len(table.cases) - len(table.results), "did not run"):
        if count:
            yield f"{count} of the table's {len(table.cases)} cases {what}; run `kvferry collect` again to finish it"
    shares = {result.case: result.busy_share or 0 for forecast in chosen for result in forecast.results}
    if busy := [share for share in shares.values() if share > runtime.BUSY_SHARE]:
        yield (
            f"the machine was busy for {len(busy)} of these {len(shares)} timings: other work took up to "
            f"{max(busy):.0%} of the CPUs, so they may be long and uneven; collect anew when it is idle"
        )
    if linked and (local := {str(each.series.transport) for each in chosen} - {*_NETWORKS}):
        yield (
            f"these times are from {' and '.join(sorted(local))}, which copies less than a network does, so a fast "
            "link may take longer; collect with --transport tcp or nixl"
        )


def _text(forecast: Forecast, estimate: dict[str, Any], tokens: int, link: float | None) -> Iterator[str]:
    from kvferry.engine.cli.estimate.curve import LONGEST_TOKENS

    size = format_bytes(estimate["cache_bytes"])
    yield f"{forecast.series.model}, {tokens:,} tokens ({size}), {forecast.series.setup}"
    times = [("transfer" if link is None else "machines", forecast.transfer), ("recompute", forecast.recompute)]
    if link is None:
        yield "  link        none: both sides were on one machine. For a network, give --link"
    else:
        yield f"  transfer    {estimate['transfer_ms']:,.2f} ms, from the link's time and the machines'"
        yield f"  link        {estimate['link_ms']:,.2f} ms at {link * 8 / 1e9:,g} Gbit/s"
    for name, curve in times:
        if curve is not None:
            span = " to ".join(f"{length:,}" for length in sorted({curve.lengths[0], curve.lengths[-1]}))
            basis = "interpolated" if curve.covers(tokens) else f"extrapolated from {span} tokens"
            yield f"  {name:<11} {curve.local_ms(tokens):,.2f} ms ({'measured' if tokens in curve.lengths else basis})"
    if forecast.recompute is not None:
        even = estimate["break_even_tokens"]
        if even is None:
            finding = f"none: recomputing is faster up to {LONGEST_TOKENS:,} tokens"
        else:
            finding = "the transfer is faster " + ("at every length" if even == 1 else f"from {even:,} tokens")
        yield f"  break-even  {finding}{' (extrapolated)' * estimate['break_even_extrapolated']}"
