"""Finds what the allocators have cached of a prompt. It changes nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from kvferry.engine.extent import HOLE
from kvferry.engine.layout.buffers import Group
from kvferry.engine.reuse.allocator import Allocator
from kvferry.engine.reuse.keys import PrefixKeys


class PrefixLookup:
    def __init__(
        self, groups: Sequence[Group], block_tokens: Mapping[str, int], blocks: Mapping[str, Allocator]
    ) -> None:
        self._paged = [group for group in groups if not group.rules.one_position]
        self._states = [group.name for group in groups if group.rules.one_position]
        self._block_tokens, self._blocks = block_tokens, blocks
        self.step = math.lcm(*block_tokens.values())
        """A hit ends on a block boundary of every group."""

    def longest(self, keys: PrefixKeys, limit: int) -> tuple[int, dict[str, list[int]]]:
        """The longest hit within the limit, and each group's table for it."""
        found: dict[str, list[int]] = {}
        for group in sorted(self._paged, key=lambda group: group.rules.slides):  # the others cut the limit short
            size, find = self._block_tokens[group.name], self._blocks[group.name].find
            table = found[group.name] = []
            for end in range(size, limit + 1, size):
                block = find((group.name, keys.at(end)))
                if block is None and not group.rules.slides:
                    limit = end - size
                    break
                table.append(HOLE if block is None else block)
        # The holes before each block, so that trying a hit does not walk its window.
        holes = {name: [0, *itertools.accumulate(block == HOLE for block in table)] for name, table in found.items()}
        for hit in range(limit - limit % self.step, 0, -self.step):
            slots = {name: self._blocks[name].find((name, keys.at(hit))) for name in self._states}
            if None in slots.values():
                continue
            needed = {group.name: self._needed(group, hit) for group in self._paged}
            if all(holes[name][part.start] == holes[name][part.stop] for name, part in needed.items()):
                tables = {name: [HOLE] * part.start + found[name][part] for name, part in needed.items()}
                return hit, tables | {name: [slot] for name, slot in slots.items() if slot is not None}
        return 0, {name: [] for name in self._blocks}

    def _needed(self, group: Group, tokens: int) -> slice:
        size = self._block_tokens[group.name]
        return slice(group.rows(tokens).start * group.row_tokens // size, tokens // size)
