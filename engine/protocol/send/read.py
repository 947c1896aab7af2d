"""One peer's read of shared blocks. It pins none: a block that is overwritten meanwhile fails its digests."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from kvferry.engine.index import BlockIndex, CachedBlock, Recorded
from kvferry.engine.layout.plan import Route
from kvferry.engine.protocol.messages import Fetch, Key, Role
from kvferry.engine.protocol.send.offer import Client
from kvferry.engine.verdict import Reason
from kvferry.kernels.table import Int64s

SHARING = Key(Role.SEND, "")
"""Owns the copies that read cached blocks for no transfer of this engine. No transfer has an empty id."""


class SharedRead:
    """To the chunk scheduler it is like an offer, whose rows are all ready once their digests are recorded."""

    key = SHARING
    meta = None

    def __init__(
        self,
        index: BlockIndex,
        client: Client,
        fetch: Fetch,
        tables: Mapping[str, Int64s],
        blocks: Mapping[tuple[str, int], CachedBlock],
        refuse: Callable[[Reason, str], None],
    ) -> None:
        self.tables, self.recorded, self.abort = tables, Recorded(index, blocks), refuse
        self.fetches: dict[Client, Fetch | None] = {client: fetch}
        self.copies = self.size_bytes = 0
        self.unrecorded = [block for block in blocks.values() if block.digests is None]
        self.epoch = index.epoch

    @property
    def complete(self) -> bool:
        return not self.unrecorded

    def ready_rows(self, route: Route) -> int:
        return 1 << 32 if self.complete else 0

    def end_if_outdated(self) -> None:
        if self.epoch.over:
            self.abort(Reason.MISS, "it has cleared its cache or changed its weights")

    def copy_ended(self) -> None:
        self.copies -= 1
