"""Where an instance keeps KV beyond vLLM's own cache, and where it looks for more."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

import torch

from kvferry.engine.layout.checks import as_seconds, require_int
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.protocol.limits import MAX_IDLE_PEERS
from kvferry.engine.sources.directory import Directory
from kvferry.engine.sources.disk.store import DiskStore
from kvferry.engine.sources.memory.store import MemoryStore
from kvferry.engine.sources.objects.store import ObjectStore
from kvferry.transport.address import Tcp, parse

KEYS = (
    *("memory_max_bytes", "store_path", "store_max_bytes", "object_url", "object_options"),
    *("share", "peers", "directory", "bidirectional_kv_xfer", "source_timeout_s"),
)


class Tier(StrEnum):
    """In the order in which they are read."""

    MEMORY = "memory"
    PEERS = "peers"
    DISK = "disk"
    OBJECTS = "objects"


@dataclass(frozen=True)
class Tiers:
    """With `returns_turn`, a decode instance's answer says where the next turn's prefill finds its KV."""

    memory_max_bytes: int | None
    store_path: str | None
    store_max_bytes: int
    object_url: str | None
    object_options: Mapping[str, Any] = field(repr=False)
    share: bool
    peers: tuple[str, ...]
    directory: Directory | None
    returns_turn: bool
    source_timeout_s: float

    @classmethod
    def read(cls, extra: Mapping[str, Any], *, beyond_loopback: bool) -> Self:
        """Raises ValueError for a setting that is wrong."""
        for key in "store_path", "object_url", "directory":
            _require(extra, key, str, "a string that is not empty")
        for key in "share", "bidirectional_kv_xfer":
            _require(extra, key, bool, "true or false")
        _require(extra, "peers", list, 'a list such as ["192.0.2.10:5600"]')
        _require(extra, "object_options", dict, 'an object such as {"region": "eu-west-1"}')
        if ("store_path" in extra) != ("store_max_bytes" in extra):
            raise ValueError("the disk store needs both store_path and store_max_bytes")
        if "object_options" in extra and "object_url" not in extra:
            raise ValueError("object_options needs object_url")
        if len(extra.get("peers", ())) > MAX_IDLE_PEERS:
            raise ValueError(f"peers may list at most {MAX_IDLE_PEERS} instances; use a directory for more")
        sizes = {key: require_int(key, extra[key]) for key in ("memory_max_bytes", "store_max_bytes") if key in extra}
        needs_share = [key for key in ("peers", "directory", "bidirectional_kv_xfer") if extra.get(key)]
        if needs_share and extra.get("share") is False:
            raise ValueError(f"{needs_share[0]} needs share, which is false")
        tiers = cls(
            memory_max_bytes=sizes.get("memory_max_bytes"),
            store_path=extra.get("store_path"),
            store_max_bytes=sizes.get("store_max_bytes", 0),
            object_url=extra.get("object_url"),
            object_options=extra.get("object_options", {}),
            share=extra.get("share", bool(needs_share)),
            peers=tuple(_peer(peer, beyond_loopback=beyond_loopback) for peer in extra.get("peers", ())),
            directory=Directory(extra["directory"]) if "directory" in extra else None,
            returns_turn=extra.get("bidirectional_kv_xfer", False),
            source_timeout_s=as_seconds("source_timeout_s", extra.get("source_timeout_s", 1)),
        )
        if tiers.object_url is not None:  # it sends no request, and checks the URL and the options
            tiers.open(Tier.OBJECTS, CacheSpec.attention(model="-", layers=1, kv_heads=1, head_dim=1, dtype=torch.half))
        return tiers

    @property
    def used(self) -> list[Tier]:
        given = self.memory_max_bytes, self.share, self.store_path, self.object_url
        return [tier for tier, value in zip(Tier, given, strict=True) if value]

    def open(self, tier: Tier, spec: CacheSpec) -> MemoryStore | DiskStore | ObjectStore:
        if tier is Tier.MEMORY and self.memory_max_bytes:
            return MemoryStore(spec, max_bytes=self.memory_max_bytes)
        if tier is Tier.DISK and self.store_path:
            return DiskStore(self.store_path, spec, max_bytes=self.store_max_bytes)
        assert tier is Tier.OBJECTS and self.object_url
        return ObjectStore(self.object_url, spec, **self.object_options)


def _require(extra: Mapping[str, Any], key: str, kind: type, wanted: str) -> None:
    if key in extra and (not isinstance(extra[key], kind) or extra[key] == ""):
        raise ValueError(f"{key} must be {wanted}, not {extra[key]!r:.80}")


def _peer(text: object, *, beyond_loopback: bool) -> str:
    peer = parse(text if "://" in text else f"tcp://{text}") if isinstance(text, str) else None
    if not isinstance(peer, Tcp) or not peer.port:
        raise ValueError(f'each of peers must be a host and a port, such as "192.0.2.10:5600", not {text!r:.80}')
    if peer.ip is not None and not peer.loopback and not beyond_loopback:
        raise ValueError(f'peer {text} is beyond loopback: set KVFERRY_SECRET, secret_file or "insecure"')
    return str(peer)
