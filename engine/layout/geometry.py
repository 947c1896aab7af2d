"""Where a pool's rows lie in memory, in the form that the kernels read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvferry.engine.layout.plan import Lane
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import CacheSpec
from kvferry.kernels.table import Table


class Place(NamedTuple):
    """One view, in bytes."""

    address: int
    block_stride: int
    row_stride: int
    head_stride: int
    item_stride: int
    block_rows: int
    block_count: int


@dataclass(frozen=True)
class Geometry:
    """The views of this rank's pool, or of a peer's that is mapped here. Keys are buffer indices."""

    spec: CacheSpec
    shard: Shard
    places: Mapping[int, Place]
    bounds: Mapping[int, tuple[int, int]]
    owner: object

    def table(self, lanes: tuple[Lane, ...]) -> Table:
        """Descriptors for lanes of one group. Raises ValueError if one lies outside its memory."""
        rows = []
        for lane in lanes:
            buffer, place = self.spec.buffers[lane.buffer], self.places[lane.buffer]
            address = place.address + (lane.head - self.shard.heads(buffer).start) * place.head_stride
            key = lane.buffer << 48 | lane.head << 32
            rows.append((address, *place[1:5], lane.heads, buffer.width, buffer.dtype.itemsize, key))
        return Table(
            np.array(rows, dtype=np.int64),
            block_rows=place.block_rows,
            block_count=place.block_count,
            bounds=[self.bounds[lane.buffer] for lane in lanes],
            owner=self.owner,
        )
