"""The ranks that share one cache, and so must agree."""

from __future__ import annotations

from dataclasses import dataclass

from kvferry.engine.layout.spec import require_int
from kvferry.engine.protocol.limits import MAX_RANKS
from kvferry.transport.address import parse


@dataclass(frozen=True)
class RankGroup:
    """Rank 0 listens at `leader`, and the others join it there."""

    rank: int
    size: int
    leader: str

    def __post_init__(self) -> None:
        require_int("size", self.size)
        require_int("rank", self.rank, 0)
        if self.rank >= self.size:
            raise ValueError(f"rank {self.rank} is outside a group of {self.size}")
        if self.size > MAX_RANKS:
            raise ValueError(f"a group has at most {MAX_RANKS} ranks, not {self.size}")
        parse(self.leader)
