"""The part of a cache that one rank holds."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import KW_ONLY, InitVar, dataclass

from kvferry.engine.layout.buffers import Buffer
from kvferry.engine.layout.checks import require_int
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
        if cp_size != 1:
            raise ValueError("context parallelism is not supported: every rank must hold all tokens of its heads")
        require_int("tp_size", self.tp_size)
        require_int("tp_rank", self.tp_rank, 0)
        if self.tp_rank >= self.tp_size:
            raise ValueError(f"tp_rank {self.tp_rank} is outside tp_size {self.tp_size}")
        if self.layers is not None:
            layers = list(self.layers)
            for layer in layers:
                require_int("a layer", layer, 0)
            object.__setattr__(self, "layers", tuple(sorted(set(layers))))

    def heads(self, buffer: Buffer) -> range:
        """This rank's heads of a buffer. Where ranks outnumber heads, neighbours hold the same one."""
        if self.layers is not None and buffer.layer not in self.layers:
            return range(0)
        if buffer.replicated:
            return range(buffer.heads)
        first = self.tp_rank * buffer.heads // self.tp_size
        return range(first, max(first + 1, (self.tp_rank + 1) * buffer.heads // self.tp_size))

    def buffers(self, spec: CacheSpec) -> list[Buffer]:
        """The buffers of which this rank holds a part."""
        return [buffer for buffer in spec.buffers if self.heads(buffer)]
