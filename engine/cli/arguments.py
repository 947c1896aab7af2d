"""Values as people type them. Each function serves as an argparse `type`."""

from __future__ import annotations

import argparse
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from fractions import Fraction
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from kvferry.engine.cli.errors import UsageError

if TYPE_CHECKING:
    from kvferry.engine import Shard

T = TypeVar("T")

MAX_RANKS = 1024
MAX_COUNT = 1 << 40
MAX_SECONDS = 86_400

_NUMBER = r"(\d+(?:_\d+)*(?:\.\d*)?|\.\d+)\s*"


class Subparsers(Protocol):
    """What `ArgumentParser.add_subparsers` returns. argparse has no public name for it."""

    def add_parser(self, name: str, *, help: str, description: str, epilog: str) -> argparse.ArgumentParser: ...


def size(text: str) -> int:
    """Bytes. `500mb` is decimal; `8GiB`, `8Gi` and a bare `8G` are binary, as in `dd` and `docker`."""
    match = re.fullmatch(_NUMBER + r"(?:([kmgtp])(i?b?)|b?)", text.strip().lower())
    if match:
        number, prefix, suffix = match.groups()
        unit = (1000 if suffix == "b" else 1024) ** ("kmgtp".index(prefix) + 1) if prefix else 1
        if (value := int(Fraction(number.replace("_", "")) * unit)) > 0:
            return value
    raise ArgumentTypeError(f"{text!r} is not a positive size, such as 8GiB, 500MB or 4096")


def count(text: str) -> int:
    """A positive whole number. As with context lengths, `128k` is 131,072 and `1m` is 1,048,576."""
    plain = text.strip().lower()
    if re.fullmatch(r"\d{1,3}(,\d{3})+", plain):
        plain = plain.replace(",", "")
    if match := re.fullmatch(_NUMBER + r"([km]?)", plain):
        value = Fraction(match[1].replace("_", "")) * {"": 1, "k": 1 << 10, "m": 1 << 20}[match[2]]
        if value > MAX_COUNT:
            raise ArgumentTypeError(f"{text!r} is too large: the most is {MAX_COUNT:,}")
        if value > 0 and value.denominator == 1:
            return int(value)
    raise ArgumentTypeError(f"{text!r} is not a positive whole number, such as 4096 or 128k")


def seconds(text: str) -> float:
    if (match := re.fullmatch(_NUMBER + "s?", text.strip())) and 0 < float(match[1]) <= MAX_SECONDS:
        return float(match[1])
    raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and up to {MAX_SECONDS:,}")


def link_speed(text: str) -> float:
    """Bytes a second. `100Gbit`, `100Gb/s`, `100Gbps`, `100GbE` and `100G` are bits, and `12.5GB/s` is bytes."""
    unit = r"(?i:([kmgt])(i?)(?:((?-i:B)|bytes?)|bits?|b?e?)(?:/s|ps)?)"
    if match := re.fullmatch(_NUMBER + unit, text.strip()):
        number, prefix, binary, in_bytes = match.groups()
        scale: int = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
        if 1 <= (value := float(number) * scale / (1 if in_bytes else 8)) < math.inf:
            return value
    raise ArgumentTypeError(f"{text!r} is not a speed with its unit, such as 100Gbit or 12.5GB/s")


def listed(item: Callable[[str], T]) -> Callable[[str], list[T]]:
    """A comma-separated list without its repeats: `type=listed(count)` reads `256,1k,4k`."""

    def comma_separated(text: str) -> list[T]:
        if re.search(r"\d,0\d\d\b", text):
            raise ArgumentTypeError(f"commas separate the values of {text!r}: write 4096 or 4k for 4,096")
        return list(dict.fromkeys(item(part.strip()) for part in text.strip().removesuffix(",").split(",")))

    return comma_separated


def path(text: str) -> Path:
    """With `~` expanded, which a shell leaves alone in `--out=~/timings`."""
    if not text:
        raise ArgumentTypeError("the path is empty")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ArgumentTypeError(f"{text!r} names no user's home: your own is ~/") from None


def model(text: str) -> str:
    """A path or a hub name, as it was typed: `./name` is only ever a path."""
    path(text)
    return text


class Parallel(NamedTuple):
    """One side's parallel set-up."""

    tp: int = 1
    pp: int = 1

    def __str__(self) -> str:
        return f"tp={self.tp}" + (f",pp={self.pp}" if self.pp > 1 else "")

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    def shards(self, layers: int) -> list[Shard]:
        """A shard for each rank, stage by stage. The first stages take the layers that are left over."""
        from kvferry.engine import Shard

        if self.pp > layers:
            raise UsageError(f"pp={self.pp} is more stages than the cache's {layers} layers")
        edges = [0, *accumulate(layers // self.pp + (stage < layers % self.pp) for stage in range(self.pp))]
        stages = [range(edges[n], edges[n + 1]) if self.pp > 1 else None for n in range(self.pp)]
        return [Shard(rank, self.tp, stage) for stage in stages for rank in range(self.tp)]


def parallel(text: str) -> Parallel:
    """`tp=4` or `tp=2,pp=2`. A bare `4` is `tp=4`."""
    sizes: dict[str, int] = {}
    for part in text.lower().split(","):
        match = re.fullmatch(r"\s*([a-z]*)\s*[=:]?\s*(\d+)\s*", part)
        name, value = (match[1] or "tp", int(match[2])) if match else ("", 0)
        if name in ("cp", "dcp", "pcp"):
            if value == 1:
                continue
            raise ArgumentTypeError(f"context parallelism ({part.strip()}) is not supported: use tp= and pp=")
        if name not in Parallel._fields or name in sizes or value < 1:
            raise ArgumentTypeError(f"{text!r} is not a parallel set-up, such as tp=4 or tp=2,pp=2")
        sizes[name] = value
    setup = Parallel(**sizes)
    if setup.ranks > MAX_RANKS:
        raise ArgumentTypeError(f"{text!r} is {setup.ranks} ranks, and the most is {MAX_RANKS}")
    return setup


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, on stdout")
