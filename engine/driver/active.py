"""The one record of a transfer outside the protocol. A `Handle` is a view of it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvferry.engine.driver.occupancy import Use
from kvferry.engine.extent import BlockOwner, Snapshot
from kvferry.engine.layout.checks import as_int
from kvferry.engine.protocol.messages import Key
from kvferry.engine.sources.directory import Directory
from kvferry.engine.sources.interface import Store
from kvferry.engine.verdict import Verdict


class Hold(NamedTuple):
    """The blocks that a transfer uses until it ends."""

    owner: BlockOwner
    snapshot: Snapshot
    use: Use


@dataclass(eq=False)
class ActiveTransfer:
    key: Key
    peer: str = ""
    """The address of its sender or store. An offer has none."""
    store: Store | None = None
    sources: Sequence[str | Store | Directory] = ()
    """Those of a fetch, which has neither a `peer` nor a `store`."""
    label: str | None = None
    started: bool = False
    """Whether it was given an extent. Only a queued receive was not."""
    hold: Hold | None = None
    length: int = 0
    """The tokens that it sends or saves."""
    ready: int = 0
    """Those of them that are offered so far."""
    verdict: Verdict | None = None
    number: int | None = None
    """Of its group's decision. A repeated id has none."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    on_end: Callable[[], None] | None = None

    def check_offer(self, owner: BlockOwner, tokens: int) -> int:
        """Raises ValueError unless `ready` can move on to this."""
        if not self.ready <= (tokens := as_int("ready", tokens)) <= self.length:
            raise ValueError(f"the tokens offered must be from {self.ready} to {self.length}, not {tokens}")
        if tokens > (valid := owner.offerable()):
            raise ValueError(f"only {valid} tokens of this extent are valid, not {tokens}; commit them first")
        return tokens

    def end(self, verdict: Verdict, number: int | None) -> None:
        self.verdict, self.number, self.hold = verdict, number, None
        self.ended.set()
        if self.on_end is not None:
            self.on_end()
