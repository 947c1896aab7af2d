"""An engine's settings, and the addresses that follow from them."""

from __future__ import annotations

import socket
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, TypedDict, get_args

from kvferry.engine.api.group import RankGroup
from kvferry.engine.layout.checks import as_limit, as_seconds, require_int
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.protocol.limits import SOURCE_TIMEOUT_S
from kvferry.engine.reuse.cache import PrefixCache
from kvferry.engine.reuse.shared import SharedBlocks
from kvferry.engine.sources.directory import Directory
from kvferry.transport.address import Address, Tcp, parse, private_ipc
from kvferry.transport.faults import FaultPlan
from kvferry.transport.security import check_secret, require_guard

Transport = Literal["auto", "auto+nixl", "cuda", "shm", "tcp", "nixl"]
KernelChoice = Literal["auto", "cpu", "triton"]

_MAX_CHUNK_BYTES = 1 << 42  # staging for larger chunks would not fit in a process's address space


class Keywords(TypedDict, total=False):
    """`Options`, as the keyword arguments of an engine."""

    group: RankGroup | None
    listen: str | None
    advertise: str | None
    data_port: int
    transport: Transport
    kernels: KernelChoice
    readback: bool
    timeout_s: float
    lease_s: float | None
    max_repairs: int
    chunk_bytes: int | None
    secret: str | bytes | None
    insecure: bool
    faults: FaultPlan | None
    share: PrefixCache | SharedBlocks | None
    directory: Directory | None
    source_timeout_s: float | None


@dataclass(frozen=True, kw_only=True)
class Options:
    group: RankGroup | None = None
    listen: str | None = None
    advertise: str | None = None
    data_port: int = 0
    transport: Transport = "auto"
    kernels: KernelChoice = "auto"
    readback: bool = True
    timeout_s: float = 30.0
    lease_s: float | None = None
    max_repairs: int = 2
    chunk_bytes: int | None = None
    secret: str | bytes | None = field(default=None, repr=False)
    insecure: bool = False
    faults: FaultPlan | None = None
    share: PrefixCache | SharedBlocks | None = None
    directory: Directory | None = None
    source_timeout_s: float | None = None

    def __post_init__(self) -> None:
        for name, choices in ("transport", get_args(Transport)), ("kernels", get_args(KernelChoice)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        keep = partial(object.__setattr__, self)
        keep("timeout_s", as_seconds("timeout_s", self.timeout_s))
        keep("max_repairs", as_limit("max_repairs", self.max_repairs, 0))
        keep("data_port", require_int("data_port", self.data_port, 0, 65535))
        for name in "lease_s", "source_timeout_s":
            if getattr(self, name) is not None:
                keep(name, as_seconds(name, getattr(self, name)))
        if not isinstance(self.share, PrefixCache | SharedBlocks | None):
            raise ValueError(f"share must be a PrefixCache or SharedBlocks, not {self.share!r:.80}")
        if self.chunk_bytes is not None:
            keep("chunk_bytes", require_int("chunk_bytes", self.chunk_bytes, 1, _MAX_CHUNK_BYTES))
        for name, kind in ("group", RankGroup), ("faults", FaultPlan), ("directory", Directory):
            if not isinstance(getattr(self, name), kind | None):
                raise ValueError(f"{name} must be a {kind.__name__}, not {getattr(self, name)!r}")
        if self.directory is not None and self.share is None:
            raise ValueError(
                "`directory` announces what `share` holds, so give that too; a fetch has its own `sources`"
            )
        for name in "readback", "insecure":
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")
        check_secret(self.secret)
        if self.listen is not None:
            parse(self.listen)
        if self.group is not None and self.group.rank == 0:
            self.group.leader_listens(self.listen)
        if isinstance(advertised := self._advertised(), Tcp) and advertised.wildcard:
            raise ValueError(f"advertise must name a host that peers can dial, not {advertised.host}")

    @property
    def guarded(self) -> bool:
        """Whether the engine may listen beyond loopback."""
        return self.secret is not None or self.insecure

    @property
    def offer_lease_s(self) -> float:
        return self.timeout_s if self.lease_s is None else self.lease_s

    @property
    def source_wait_s(self) -> float:
        return min(SOURCE_TIMEOUT_S, self.timeout_s / 4) if self.source_timeout_s is None else self.source_timeout_s

    def check(self, pool: KVPool) -> None:
        if self.share is not None and self.share.pool is not pool:
            raise ValueError("`share` holds blocks of another pool than the engine's")
        whole = pool.shard.tp_size == 1 and len(pool.views) == len(pool.spec.buffers)
        if not whole and (self.group is None or self.group.size == 1):
            raise ValueError(
                f"this pool holds only {pool.shard}, and no rank may admit a block alone: "
                "pass group=RankGroup(rank, size, leader) with all the ranks that share the cache"
            )

    def locate(self) -> Locations:
        """Where to listen. May block on a name lookup."""
        leader = None if self.group is None else parse(self.group.leader)
        listen = None if self.listen is None else parse(self.listen)
        follows = self.group is not None and self.group.rank > 0
        near = leader.local_host() if follows and isinstance(leader, Tcp) and not self.advertise else None
        named: Address
        if self.group is not None and not follows:
            named = self.group.leader_listens(self.listen)
        elif listen is not None:
            named = listen
        elif isinstance(leader, Tcp):
            named = Tcp(near or leader.local_host(), 0)
        else:
            named = Tcp("127.0.0.1", 0) if self.transport == "tcp" else private_ipc(single_use=True)
        if not isinstance(named, Tcp):
            if isinstance(advertised := self._advertised(), Tcp) and not advertised.port:
                raise ValueError(f"advertising {advertised.host} needs a tcp:// address in `listen` or `leader`")
            data = Tcp("127.0.0.1", self.data_port) if self.transport == "tcp" else None
            return Locations(named, data, advertised or named)
        control = named.resolve()
        require_guard(control, named, guarded=self.guarded)
        public = Tcp(near or socket.gethostname(), 0) if control.wildcard else named
        data = Tcp(control.host, self.data_port) if self.transport in ("auto", "auto+nixl", "tcp") else None
        return Locations(control, data, self._advertised() or public)

    def _advertised(self) -> Address | None:
        if self.advertise is None:
            return None
        if not isinstance(self.advertise, str) or "://" in self.advertise:
            return parse(self.advertise)
        host = self.advertise.strip("[]")
        return Tcp(host, 0) if Tcp(host, 0).ip else parse(f"tcp://{self.advertise}{'' if ':' in host else ':0'}")


class Locations(NamedTuple):
    """`public` is what peers dial; its port 0 stands for the one that `control` gets."""

    control: Address
    data: Tcp | None
    public: Address

    @property
    def on_every_address(self) -> bool:
        return isinstance(self.control, Tcp) and self.control.wildcard
