"""The ranks that share one cache, and so must agree."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from kvferry.engine.layout.checks import as_int, as_seconds, require_int
from kvferry.engine.protocol.limits import MAX_RANKS
from kvferry.transport import collective
from kvferry.transport.address import Address, Tcp, parse
from kvferry.transport.security import Keys, check_secret, require_guard

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class RankGroup:
    """Rank 0 listens at `leader`, and the others join it there."""

    rank: int
    size: int
    leader: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", require_int("size", self.size))
        object.__setattr__(self, "rank", require_int("rank", self.rank, 0))
        if self.rank >= self.size:
            raise ValueError(f"rank {self.rank} is outside a group of {self.size}")
        if self.size > MAX_RANKS:
            raise ValueError(f"a group has at most {MAX_RANKS} ranks, not {self.size}")
        if isinstance(leader := parse(self.leader), Tcp):
            if leader.wildcard:
                raise ValueError(f"nobody can dial {leader}: name rank 0's host in `leader`, and put this in `listen`")
            if self.rank and not leader.port:
                raise ValueError(f"rank {self.rank} can't dial {leader}: give it rank 0's `engine.address`")

    @classmethod
    def from_torch_distributed(
        cls, process_group: ProcessGroup | None = None, *, host: str | None = None, port: int = 0
    ) -> Self:
        """The ranks of a process group, or of the default one. A collective: all of them must call it.

        Ranks that share a machine get an ipc:// leader, which only that machine can reach. Otherwise, or if rank 0
        gives a `host` or a `port`, it is tcp://, by default at a free port of its address towards MASTER_ADDR.
        """
        from kvferry.engine.api.rendezvous import elect

        return cls(*elect(process_group, host, port))

    def minimum(
        self,
        value: int,
        *,
        timeout_s: float = 300.0,
        listen: str | None = None,
        secret: str | bytes | None = None,
        insecure: bool = False,
    ) -> int:
        """The least of the ranks' values. Every rank must call it, before its engine starts. It blocks.

        `listen`, `secret` and `insecure` are as for an engine. Raises TimeoutError if a rank does not come.
        """
        value, timeout_s = as_int("value", value), as_seconds("timeout_s", timeout_s)
        check_secret(secret)
        if self.size == 1:
            return value
        named = parse(self.leader) if self.rank else self.leader_listens(listen)
        address = named.resolve() if isinstance(named, Tcp) else named
        if isinstance(address, Tcp) and not address.port:
            raise ValueError(f"the other ranks can't find {self.leader}: `minimum` needs a leader with a port")
        require_guard(address, named, guarded=secret is not None or insecure)
        token = b"" if secret is None else Keys(secret).token
        if self.rank:
            part = collective.follow(value, self.rank, self.size, address, token, timeout_s)
        else:
            part = collective.lead(value, self.size, address, token, timeout_s)
        loop = asyncio.new_event_loop()
        task = loop.create_task(part)
        try:
            with ThreadPoolExecutor(1, "kvferry-minimum") as thread:  # the caller's own may be running a loop
                try:
                    return thread.submit(loop.run_until_complete, task).result()
                finally:
                    loop.call_soon_threadsafe(task.cancel)  # after a Ctrl-C
        finally:
            loop.close()

    def leader_listens(self, listen: str | None) -> Address:
        """Where rank 0 listens. Its `listen` can choose another host or port, such as a wildcard or one behind NAT."""
        leader, chosen = parse(self.leader), parse(self.leader if listen is None else listen)
        if isinstance(leader, Tcp) and isinstance(chosen, Tcp):
            return Tcp(chosen.host, chosen.port or leader.port)
        if chosen != leader:
            raise ValueError(f"rank 0 can't listen at {chosen}, since its group and its peers dial {leader}")
        return leader
