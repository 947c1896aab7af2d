"""How a spec's cache is cut into entries and layouts, and which heads a layout covers.

An entry holds the rows that a prompt gains over `entry_tokens` tokens. Nothing here depends on how buffers are
grouped, since the fingerprint doesn't: buffers of the same kind form a *family*, whatever their groups.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from kvferry.engine.extent import Prompt
from kvferry.engine.layout.buffers import Buffer, Group, dtype_name
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.sources.entries.layout import DTYPES, Layout, Tensor

# These are part of the stored formats.
_ENTRY_TOKENS = 16
_RUN_BYTES = 4 << 20  # of the rows that share a digest: a chunk of any size can hold a whole run

# These are the writer's choice. An entry of one layout is one kernel call, with a lane for each head.
_SHARE_BYTES = 4 << 20
_SHARE_HEADS = 1 << 10
_SHARE_DIGESTS = 1 << 16


@dataclass(frozen=True, eq=False)
class Family:
    """`mask` has a bit for each head of each of its buffers."""

    group: Group
    mask: int
    entry_rows: int
    digest_rows: int


class Scheme:
    def __init__(self, spec: CacheSpec) -> None:
        if not isinstance(spec, CacheSpec):
            raise TypeError(f"a store needs a CacheSpec, not {type(spec).__name__}")
        self.spec = spec
        self.entry_tokens = math.lcm(_ENTRY_TOKENS, spec.step_tokens)
        self._first_bits = [0, *accumulate(buffer.heads for buffer in spec.buffers)]
        self._seed = bytes.fromhex(spec.fingerprint)
        members: dict[Group, list[int]] = {}
        for index, buffer in enumerate(spec.buffers):
            group = spec.group(buffer.group)
            members.setdefault(Group(group.kind, group.kind, group.tokens), []).append(index)
        self.families = [self._family(group, indices) for group, indices in members.items()]
        self.family_of = {n: family for family, own in zip(self.families, members.values(), strict=True) for n in own}
        self.has_tails = not spec.resume.grows
        """A window or state may be valid only where its prompt ended, so that position gets an entry too."""

    @property
    def largest_share_bytes(self) -> int:
        heads = (buffer.head_bytes * self.family_of[n].entry_rows for n, buffer in enumerate(self.spec.buffers))
        return max(_SHARE_BYTES, *heads)

    def keys(self, prompt: Prompt, positions: Iterable[int]) -> Iterator[bytes]:
        return (hashlib.sha256(self._seed + key).digest() for key in prompt.keys(positions))

    def saved_tokens(self, tokens: int) -> int:
        """Where a save of this many tokens ends."""
        return tokens if self.has_tails else tokens - tokens % self.entry_tokens

    def last_entry(self, tokens: int) -> range:
        """As `Store.last_entry`."""
        return range(self.base(tokens), tokens) if self.has_tails and tokens else range(0)

    def base(self, position: int) -> int:
        """Where the entry that ends at this position starts."""
        return (position - 1) // self.entry_tokens * self.entry_tokens

    def positions(self, tokens: int) -> list[int]:
        """Where the entries that lead up to this many tokens end."""
        return [*range(self.entry_tokens, tokens, self.entry_tokens), tokens] if tokens else []

    def rows(self, family: Family, position: int) -> range:
        """The rows that a whole entry has."""
        return family.group.rows(position, self.base(position))

    def bits(self, buffer: int, head: int, heads: int) -> int:
        return (1 << heads) - 1 << self._first_bits[buffer] + head

    def mask(self, layout: Layout) -> int:
        return sum(self.bits(*tensor[:3]) for tensor in layout.tensors)

    def layouts(self, spec: CacheSpec, shard: Shard, *, replicas: bool = False) -> list[Layout]:
        """The layouts in which a rank saves an entry. Without `replicas`, only the first rank that holds a head does.

        `spec` is the rank's own. A layout keeps to one of its groups, since those share a block table.
        """
        before = Shard(shard.tp_rank - 1, shard.tp_size, shard.layers) if shard.tp_rank and not replicas else None
        layouts = []
        for group in spec.groups:
            tensors = []
            for index, buffer in enumerate(spec.buffers):
                held, taken = shard.heads(buffer), before.heads(buffer).stop if before else 0
                if buffer.group == group.name and (heads := range(max(held.start, taken), held.stop)):
                    tensors.append(_tensor(index, buffer, heads))
            # The widest items come first, so that every tensor is aligned for readers that map it.
            layouts += self._deal(sorted(tensors, key=lambda tensor: -tensor.item_bytes))
        return layouts

    def _deal(self, tensors: list[Tensor]) -> list[Layout]:
        if not tensors:
            return []
        family = self.family_of[tensors[0].buffer]
        most_heads = min(_SHARE_HEADS, max(1, _SHARE_DIGESTS * family.digest_rows // family.entry_rows))
        files: list[list[Tensor]] = []
        free_bytes = free_heads = 0
        for tensor in tensors:
            head, stop, head_bytes = tensor.head, tensor.head + tensor.heads, tensor.head_bytes * family.entry_rows
            while head < stop:
                if min(free_heads, free_bytes // head_bytes) < stop - head:  # a tensor that is cut loads slower
                    files.append([])
                    free_bytes, free_heads = max(_SHARE_BYTES, head_bytes), most_heads
                heads = min(stop - head, free_heads, free_bytes // head_bytes)
                files[-1].append(tensor._replace(head=head, heads=heads))
                head, free_heads, free_bytes = head + heads, free_heads - heads, free_bytes - heads * head_bytes
        return [Layout(self.spec.model, self.spec.fingerprint, family.digest_rows, tuple(file)) for file in files]

    def _family(self, group: Group, indices: list[int]) -> Family:
        buffers = self.spec.buffers
        rows = 1 if group.rules.one_position else self.entry_tokens // group.row_tokens
        fit = _RUN_BYTES // sum(buffers[index].row_bytes for index in indices)
        digest_rows = max((run for run in range(1, min(rows, fit) + 1) if rows % run == 0), default=1)
        return Family(group, sum(self.bits(index, 0, buffers[index].heads) for index in indices), rows, digest_rows)


def _tensor(index: int, buffer: Buffer, heads: range) -> Tensor:
    dtype, item_bytes = DTYPES.get(dtype_name(buffer.dtype), DTYPES["uint8"])
    return Tensor(index, heads.start, len(heads), buffer.name, dtype, buffer.head_bytes // item_bytes)
