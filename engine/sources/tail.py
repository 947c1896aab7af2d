"""Copies the rows of a save that the model's next step would change in place."""

from __future__ import annotations

import torch

from kvferry.engine.extent import Snapshot, blocks_of
from kvferry.engine.layout.pool import KVPool


def copy_tail(pool: KVPool, snapshot: Snapshot, last_entry: range) -> KVPool | None:
    """A pool whose blocks are the last entry's recurrent state and opaque blocks, in order.

    None if the save needs no copy. A PrefixCache's extent can't grow during a save, but a host's request can.
    """
    if not last_entry or (snapshot.tracked and last_entry.stop == len(snapshot.prompt)):
        return None
    views, counts = {}, dict(pool.block_counts)
    for buffer in pool.shard.buffers(pool.spec):
        if (group := pool.spec.group(buffer.group)).rules.rewritten:
            blocks = blocks_of(snapshot.tables[group.name], group.rows(last_entry.stop, last_entry.start), 1)
            views[buffer.name] = torch.stack([pool.views[buffer.name][block] for block in blocks.tolist()])
            counts[group.name] = len(blocks)
    return KVPool(pool.spec, pool.shard, views, pool.block_rows, counts) if views else None
