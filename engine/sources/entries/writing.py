"""Which shares of a prompt one rank can save."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from kvferry.engine.extent import HOLE, Snapshot
from kvferry.engine.layout.buffers import Group
from kvferry.engine.layout.checks import require_int
from kvferry.engine.layout.plan import Lane, Route
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.sources.entries.catalog import Chain, Share
from kvferry.engine.sources.entries.layout import Layout
from kvferry.engine.sources.entries.scheme import Scheme
from kvferry.engine.sources.interface import Piece
from kvferry.kernels.table import Rows


class SavePlanner:
    """With `replicas` the rank saves all of its heads, even those that an earlier rank holds too."""

    def __init__(self, scheme: Scheme, pool: KVPool, *, replicas: bool = False) -> None:
        self._scheme, self._pool, self._replicas = scheme, pool, replicas

    @cached_property
    def routes(self) -> dict[Layout, Route]:
        """This rank's layouts. A lane for each head gives a digest for each, which any sharding can add up."""
        spec, routes = self._pool.spec, {}
        for layout in self._scheme.layouts(spec, self._pool.shard, replicas=self._replicas):
            lanes = tuple(Lane(t.buffer, t.head + n, 1) for t in layout.tensors for n in range(t.heads))
            routes[layout] = Route(0, spec.group(spec.buffers[lanes[0].buffer].group), lanes, layout.row_offsets[-1])
        return routes

    def shares(self, chain: Chain, snapshot: Snapshot) -> Iterator[tuple[Share, bool]]:
        """Each share that this rank has of the chain's entries, in order, and whether the store lacks it."""
        scheme, pool = self._scheme, self._pool
        firsts = {group.name: _first_held(group, pool, snapshot, chain.tokens) for group in pool.held_groups}
        masks = [scheme.mask(layout) for layout in self.routes]
        for position in chain.path[snapshot.save_from // scheme.entry_tokens :]:
            for (layout, route), mask in zip(self.routes.items(), masks, strict=True):
                family = scheme.family_of[layout.tensors[0].buffer]
                whole = scheme.rows(family, position)
                rows = range(max(whole.start, firsts[route.group.name]), whole.stop)
                if rows and (not family.group.rules.one_position or position == chain.tokens):
                    lacking = not chain.contents[position].cover(family, mask, len(rows))
                    yield Share(chain.keys[position], position, layout, rows), lacking

    def piece(self, share: Share, tokens: int) -> Piece:
        """For a save of this many tokens."""
        rows = Rows(share.rows.start, share.rows.stop, share.layout.digest_rows)
        return Piece(self.routes[share.layout], rows, share.position == tokens)


def starting_at(snapshot: Snapshot, start: int, tokens: int) -> Snapshot:
    """For a save that leaves out the first `start` of its tokens. Raises ValueError if none can start there."""
    scheme, start = Scheme(snapshot.spec), require_int("save_from", start, 0, tokens)
    if scheme.has_tails:
        raise ValueError("a cache with windows or state is saved whole, so its extents take no save_from")
    if start % scheme.entry_tokens:
        raise ValueError(f"save_from must be a multiple of an entry's {scheme.entry_tokens} tokens, not {start}")
    return replace(snapshot, save_from=start)


def _first_held(group: Group, pool: KVPool, snapshot: Snapshot, tokens: int) -> int:
    """The row from which a group's blocks can be trusted."""
    if not group.rules.slides:
        return 0
    if not snapshot.tracked:  # a host may have reused the blocks that the window has left
        return max(group.rows(tokens).start, snapshot.held_from[group.name])
    block_rows = pool.block_rows[group.name]
    holes = np.flatnonzero(snapshot.tables[group.name][: -(-tokens // block_rows)] == HOLE)
    return max((int(holes[-1]) + 1) * block_rows if len(holes) else 0, snapshot.held_from[group.name])
