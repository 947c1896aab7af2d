"""Who runs, and with what settings. A tuned peer has the best ones that are known for each case."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from benchmarks.contenders.base import Contender
from benchmarks.contenders.gloo import Gloo
from benchmarks.contenders.kvferry_engine import Kvferry
from benchmarks.contenders.one_sided import Mooncake, Nixl, nixl_module

BASELINE = "NIXL, tuned"

ENVIRONMENT = {
    "UCX_NET_DEVICES": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "NIXL_LOG_LEVEL": "ERROR",
    "MC_LOG_LEVEL": "ERROR",
    "GLOG_minloglevel": "3",
}


@dataclass(frozen=True)
class ContenderSetup:
    kind: type[Contender]
    cases: dict[str, dict[str, Any]]
    environment: dict[str, str] = field(default_factory=dict)

    def skip_reason(self, *, isolated: bool) -> str | None:
        """Why it can't run here."""
        if (self.kind is Nixl or self.cases["A"].get("transport") == "nixl") and nixl_module() is None:
            return "the nixl package is not installed"
        if self.kind is Mooncake and find_spec("mooncake") is None:
            return "the mooncake-transfer-engine package is not installed"
        if self.kind is Mooncake and not isolated:
            return "it listens on every address; run the benchmark under `unshare -rn`, with lo up"
        return None


def _kvferry(cases: str, **settings: Any) -> ContenderSetup:
    return ContenderSetup(Kvferry, dict.fromkeys(cases, settings))


_POLLED_WRITE = {"polls": True, "write": True}

SETUPS = {
    "kvferry": _kvferry("ABC"),
    BASELINE: ContenderSetup(
        Nixl,
        {"A": {"polls": True}, "B": _POLLED_WRITE, "C": _POLLED_WRITE | {"pack": True}},
        {"UCX_TLS": "posix,self", "UCX_POSIX_ERROR_HANDLING": "y"},
    ),
    "kvferry, readback=False": _kvferry("ABC", readback=False),
    "kvferry, wrapped": _kvferry("A", wrapped=True),
    "kvferry, wrapped, readback=False": _kvferry("A", wrapped=True, readback=False),
    "NIXL, stock": ContenderSetup(Nixl, {"A": {}, "B": {}, "C": {}}),
    "kvferry over NIXL, wrapped": _kvferry("A", wrapped=True, transport="nixl"),
    "kvferry over TCP, wrapped": _kvferry("ABC", wrapped=True, transport="tcp"),
    "gloo (TCP)": ContenderSetup(
        Gloo, {"A": {"layers": 1, "blocks": 128}, "B": {"layers": 8, "blocks": 1}, "C": {"layers": 1, "blocks": 64}}
    ),
    "NIXL over TCP": ContenderSetup(
        Nixl, {"A": _POLLED_WRITE, "B": _POLLED_WRITE, "C": _POLLED_WRITE | {"pack": True}}, {"UCX_TLS": "tcp"}
    ),
    "Mooncake (TCP)": ContenderSetup(
        Mooncake,
        {"A": {"batch": 1024}, "B": {"write": True}, "C": {"write": True, "pack": True, "batch": 1024}},
        {"MC_TCP_ENABLE_CONNECTION_POOL": "1", "MC_TCP_LANES_PER_PEER": "16"},
    ),
}
