"""How many blocks a pool gets."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import torch

from kvferry.engine.layout.checks import as_limit
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import CacheSpec

PerGroup: TypeAlias = int | Mapping[str, int]

DEFAULT_BLOCK_TOKENS = 16

TOKENS_PER_STATE_SLOT = 4096
"""When a pool is sized by tokens or bytes, it gets a state slot for every so many tokens, and one to spare."""

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def per_group(what: str, value: PerGroup | None, spec: CacheSpec) -> dict[str, int]:
    """One number for all groups, or numbers for some of them, as a dict."""
    names = [group.name for group in spec.groups]
    if value is None:
        return {}
    values = dict(value) if isinstance(value, Mapping) else dict.fromkeys(names, value)
    for name in values:
        if name not in names:
            raise ValueError(f"{what} names group {name!r}, but the spec's groups are {names}")
    return {name: as_limit(what, number) for name, number in values.items()}


def block_rows(spec: CacheSpec, block_tokens: PerGroup | None) -> dict[str, int]:
    """Rows in a block of each group.

    One number for all groups is only a wish: a group whose rows span several tokens gets the next size that fits them.
    """
    wanted = per_group("block_tokens", block_tokens, spec)
    rows = {}
    for group in spec.groups:
        tokens = wanted.get(group.name, DEFAULT_BLOCK_TOKENS)
        rows[group.name] = 1 if group.rules.rewritten else -(-tokens // group.row_tokens)
        exact = isinstance(block_tokens, Mapping) and group.name in wanted and not group.rules.one_position
        if exact and rows[group.name] * group.row_tokens != tokens:
            raise ValueError(f"group {group.name!r} has a row per {group.tokens} tokens: a block can't hold {tokens}")
    return rows


class Sizer:
    """Block counts as a function of the tokens that a pool should hold."""

    def __init__(self, spec: CacheSpec, shard: Shard, rows: Mapping[str, int], num_blocks: PerGroup | None) -> None:
        self._groups = spec.groups
        self._rows = rows
        self._most = per_group("num_blocks", num_blocks, spec)
        self._fixed = self._most if isinstance(num_blocks, Mapping) else {}
        self._block_bytes = dict.fromkeys(rows, 0)
        for buffer in spec.buffers:
            self._block_bytes[buffer.group] += rows[buffer.group] * len(shard.heads(buffer)) * buffer.head_bytes
        self.unsized = [name for name in rows if name not in self._most]

    def blocks(self, tokens: int) -> dict[str, int]:
        counts = {}
        for group in self._groups:
            if group.rules.one_position:
                count = self._fixed.get(group.name, -(-tokens // TOKENS_PER_STATE_SLOT) + 1)
            else:
                count = tokens // (self._rows[group.name] * group.row_tokens)
            counts[group.name] = min(count, self._most.get(group.name, count))
        return counts

    def size_bytes(self, tokens: int) -> int:
        return sum(count * self._block_bytes[name] for name, count in self.blocks(tokens).items())

    def tokens_within(self, size_bytes: int, most_tokens: int) -> int:
        return max(0, bisect_right(range(most_tokens + 1), size_bytes, key=self.size_bytes) - 1)


def free_bytes(device: torch.device) -> int:
    """Memory that can still be had: the device's, or the smaller of the machine's and the container's."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return min([_fields(_PROC / "meminfo")["MemAvailable:"] * 1024, *_cgroup_room()])


def _cgroup_room() -> Iterator[int]:
    """What each control group above this process still allows, counting its reclaimable cache as free."""
    try:
        lines = (_PROC / "self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers:
            root, limit, usage, cache = _CGROUPS, "max", "current", "inactive_file"
        elif "memory" in controllers.split(","):
            root, limit, usage, cache = _CGROUPS / "memory", "limit_in_bytes", "usage_in_bytes", "total_inactive_file"
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / part for part in (own, *own.parents)):
            with suppress(OSError, ValueError):  # no such group in this namespace, or a limit of "max"
                room = int((folder / f"memory.{limit}").read_text()) - int((folder / f"memory.{usage}").read_text())
                yield max(0, room + _fields(folder / "memory.stat").get(cache, 0))


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
