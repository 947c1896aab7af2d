"""The part of a cache that one rank holds."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import KW_ONLY, InitVar, dataclass
from functools import cached_property

from kvferry.engine.layout.buffers import MAX_INDEX, Buffer
from kvferry.engine.layout.checks import int_array, require_int
from kvferry.engine.layout.spec import CacheSpec


@dataclass(frozen=True)
class Shard:
    """A tensor-parallel rank's heads, of a pipeline stage's `layers` (all of them by default)."""

    tp_rank: int = 0
    tp_size: int = 1
    layers: Collection[int] | None = None
    _: KW_ONLY
    cp_size: InitVar[int] = 1

    def __post_init__(self, cp_size: int) -> None:
        if require_int("cp_size", cp_size) != 1:
            raise ValueError("context parallelism is not supported: every rank must hold all tokens of its heads")
        object.__setattr__(self, "tp_size", require_int("tp_size", self.tp_size))
        object.__setattr__(self, "tp_rank", require_int("tp_rank", self.tp_rank, 0))
        if self.tp_rank >= self.tp_size:
            raise ValueError(f"tp_rank {self.tp_rank} is outside tp_size {self.tp_size}")
        if self.layers is not None:
            layers = {require_int("each of the layers", n, 0) for n in int_array("layers", self.layers, 2 * MAX_INDEX)}
            object.__setattr__(self, "layers", tuple(sorted(layers)))

    @cached_property
    def _layer_set(self) -> frozenset[int]:
        return frozenset(self.layers or ())

    def heads(self, buffer: Buffer) -> range:
        """This rank's heads of a buffer. Where ranks outnumber heads, neighbours hold the same one."""
        if self.layers is not None and buffer.layer not in self._layer_set:
            return range(0)
        if buffer.replicated:
            return range(buffer.heads)
        first = self.tp_rank * buffer.heads // self.tp_size
        return range(first, max(first + 1, (self.tp_rank + 1) * buffer.heads // self.tp_size))

    def buffers(self, spec: CacheSpec) -> list[Buffer]:
        """The buffers of which this rank holds a part."""
        return [buffer for buffer in spec.buffers if self.heads(buffer)]
