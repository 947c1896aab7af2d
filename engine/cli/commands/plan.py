"""`kvferry plan`: the size of a request's cache, and who sends what to whom."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

from kvferry.engine.cli import arguments
from kvferry.engine.cli.arguments import Parallel
from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.measure import flags
from kvferry.engine.cli.output import format_bytes, format_table, print_json

if TYPE_CHECKING:
    from kvferry.engine import CacheSpec, Shard
    from kvferry.engine.cli.measure.models import TimedModel
    from kvferry.engine.layout.plan import Lane

_MAX_STEPS = 1 << 23  # some ten seconds


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "plan",
        help="size a model's cache and show who sends what",
        description="Print the size of one request's cache, and what each prefill rank sends to each decode rank.",
        epilog="example: kvferry plan Qwen/Qwen3-0.6B --tokens 32k --prefill tp=4 --decode tp=2,pp=2",
    )
    add = parser.add_argument
    add("config", type=arguments.model, metavar="CONFIG", help=flags.CONFIG_HELP)
    add("--tokens", type=arguments.count, default=4096, metavar="N", help="the prompt's length (default: 4096)")
    for side in "prefill", "decode":
        add(f"--{side}", type=arguments.parallel, default=Parallel(), metavar="tp=N,pp=N", help=f"the {side} ranks")
    add("--dtype", help="the model's dtype (default: the config's, else bfloat16)")
    add("--kv-dtype", help="how attention rows are kept: fp8, fp8_e5m2 or nvfp4, with their scales, or a dtype")
    add("--draft-layers", action="store_true", help="include the model's draft (MTP) layers, on the last stage")
    arguments.add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from kvferry.engine.cli.measure.models import find

    model = find(args.config, args.dtype, args.kv_dtype)
    name = str(model.config.get("model_type") or model.name)
    spec, layers = _with_drafts(model, args) if args.draft_layers else (model.spec, model.layers)
    senders, receivers = (_shards(side, model.layers, layers) for side in (args.prefill, args.decode))
    _require_quick(spec, senders, receivers)
    report = _report(spec, args.tokens, senders, receivers)
    report = {"model": name, "layers": layers, "prefill": args.prefill._asdict(), **report}
    report["decode"] = args.decode._asdict()
    if args.json:
        print_json(report)
    else:
        print(_text(report, args.prefill, args.decode))
    return 0


def _with_drafts(model: TimedModel, args: argparse.Namespace) -> tuple[CacheSpec, int]:
    """The spec and the number of layers, both with the draft layers."""
    from kvferry.engine.cli.measure.models import from_config

    if not model.config:
        raise UsageError("--draft-layers applies to a model's config: a saved spec already lists all its buffers")
    whole = from_config(model.name, model.config, args.dtype, args.kv_dtype, draft_layers=True)
    return whole.spec, whole.layers


def _require_quick(spec: CacheSpec, senders: Sequence[Shard], receivers: Sequence[Shard]) -> None:
    """Each decode rank asks every prefill rank about each buffer, and about each head that it wants."""
    wanted = sum(b.heads * receivers[0].tp_size if b.replicated else b.heads for b in spec.buffers)
    if len(senders) * (len(receivers) * len(spec.buffers) + wanted // 8) > _MAX_STEPS:
        raise UsageError(
            f"{len(spec.buffers):,} buffers from {len(senders):,} ranks to {len(receivers):,} are too many to plan. "
            "Give the ranks of one instance, without its data-parallel copies."
        )


def _shards(side: Parallel, own_layers: int, layers: int) -> list[Shard]:
    """The stages divide the model's own layers. Drafts read its last hidden state, so they join the last stage."""
    return [
        replace(shard, layers=range(min(shard.layers), layers))
        if shard.layers and own_layers - 1 in shard.layers
        else shard
        for shard in side.shards(own_layers)
    ]


def _report(spec: CacheSpec, tokens: int, senders: Sequence[Shard], receivers: Sequence[Shard]) -> dict[str, Any]:
    buffers, transfers = list(_buffers(spec, tokens)), list(_transfers(spec, tokens, senders, receivers))
    return {
        "tokens": tokens,
        "bytes_per_token": spec.bytes_per_token,
        "fixed_bytes": spec.fixed_bytes,
        "total_bytes": sum(buffer["bytes"] for buffer in buffers),
        "moved_bytes": sum(transfer["bytes"] for transfer in transfers),
        "buffers": buffers,
        "transfers": transfers,
    }


def _buffers(spec: CacheSpec, tokens: int) -> Iterator[dict[str, Any]]:
    """The spec's buffers, with those that differ only in their layer taken together."""
    from kvferry.engine.layout.buffers import dtype_name

    alike = defaultdict(list)
    for buffer in spec.buffers:
        alike[buffer.group, _role(buffer.name), buffer.heads, buffer.width, buffer.dtype, buffer.replicated].append(
            buffer
        )
    for (name, role, heads, width, dtype, replicated), buffers in sorted(alike.items(), key=lambda item: item[0][:2]):
        group = spec.group(name)
        rows = len(group.rows(tokens))
        yield {
            "role": role,
            "group": name,
            "kind": group.kind,
            "layers": len(buffers),
            "rows": rows,
            "heads": heads,
            "width": width,
            "dtype": dtype_name(dtype),
            "replicated": replicated,
            "bytes": rows * sum(buffer.row_bytes for buffer in buffers),
        }


def _transfers(
    spec: CacheSpec, tokens: int, senders: Sequence[Shard], receivers: Sequence[Shard]
) -> Iterator[dict[str, Any]]:
    from kvferry.engine.layout.plan import plan

    for receiver, shard in enumerate(receivers):
        routes = [route for route in plan(spec, shard, senders) if route.group.rows(tokens)]
        for sender, bundle in groupby(routes, lambda route: route.sender):
            together = list(bundle)
            lanes = [lane for route in together for lane in route.lanes]
            yield {
                "prefill_rank": sender,
                "decode_rank": receiver,
                "bytes": sum(route.row_bytes * len(route.group.rows(tokens)) for route in together),
                "layers": sorted({spec.buffers[lane.buffer].layer for lane in lanes}),
                "heads": _heads(spec, lanes),
            }


def _heads(spec: CacheSpec, lanes: Iterable[Lane]) -> dict[str, list[int]]:
    heads: defaultdict[str, set[int]] = defaultdict(set)
    for lane in lanes:
        heads[_role(spec.buffers[lane.buffer].name)].update(range(lane.head, lane.head + lane.heads))
    return {role: sorted(heads[role]) for role in sorted(heads)}


def _role(buffer_name: str) -> str:
    layer, _, role = buffer_name.partition(".")
    return role if role and layer.isdigit() else buffer_name


def _text(report: dict[str, Any], prefill: Parallel, decode: Parallel) -> str:
    fixed = f", and {format_bytes(report['fixed_bytes'])} a request" if report["fixed_bytes"] else ""
    columns = ["role", "group", "layers", "rows", "heads", "width", "dtype"]
    buffers = [[*(buffer[name] for name in columns), format_bytes(buffer["bytes"])] for buffer in report["buffers"]]
    transfers = [
        [t["prefill_rank"], t["decode_rank"], format_bytes(t["bytes"]), _layers(t["layers"]), _roles(t["heads"])]
        for t in report["transfers"]
    ]
    copies = " Several decode ranks need the same heads." if report["moved_bytes"] > report["total_bytes"] else ""
    return (
        f"{report['model']}, {report['layers']} layers: {report['bytes_per_token']:,} bytes a token{fixed}.\n"
        f"The cache of {report['tokens']:,} tokens is {format_bytes(report['total_bytes'])}.\n\n"
        f"{format_table(['buffer', *columns[1:], 'size'], buffers)}\n\n"
        f"From prefill {prefill} to decode {decode}, {format_bytes(report['moved_bytes'])} moves.{copies}\n\n"
        f"{format_table(['from', 'to', 'size', 'layers', 'heads'], transfers)}"
    )


def _layers(layers: list[int]) -> str:
    span = _span(layers)
    return span if len(layers) == layers[-1] + 1 - layers[0] else f"{len(layers)} in {span}"


def _roles(heads: dict[str, list[int]]) -> str:
    roles = defaultdict(list)
    for role, numbers in heads.items():
        roles[_span(numbers)].append(role)
    return "; ".join(f"{span} of {', '.join(names)}" for span, names in roles.items())


def _span(numbers: list[int]) -> str:
    return f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0])
