"""Chooses a leader's address for the ranks of a torch.distributed group. They exchange plain bytes, never pickles."""

from __future__ import annotations

import hashlib
import os
import socket
from contextlib import closing, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from kvferry.engine.layout.checks import require_int
from kvferry.transport.address import Listener, Tcp, ipc_folder, private_ipc

_TEXT_BYTES = 512
_FAILED = "!"


def elect(group: dist.ProcessGroup | None, host: str | None, port: int) -> tuple[int, int, str]:
    """This process's rank, the group's size, and the leader. If rank 0 can't choose one, every rank raises."""
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group first")
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError("this process is not in that process group")
    machines = _exchange(_machine(), group)
    choice = ""
    if rank == 0:
        try:
            local = len(set(machines)) == 1 and host is None and not port
            choice = str(private_ipc() if local else _free_address(host, port, alone=len(set(machines)) == 1))
        except (OSError, ValueError) as error:
            choice = f"{_FAILED}{error}"
    leader = _exchange(choice, group)[0]
    if leader.startswith(_FAILED):
        raise ValueError(f"rank 0 has no address: {leader.removeprefix(_FAILED)}")
    return rank, len(machines), leader


def _exchange(text: str, group: dist.ProcessGroup | None) -> list[str]:
    device = "cuda" if dist.get_backend(group) in ("nccl", "cuda:nccl") else "cpu"
    mine = torch.tensor(list(text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")), dtype=torch.uint8, device=device)
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, mine, group)
    return [bytes(each.tolist()).rstrip(b"\0").decode(errors="replace") for each in everyone]


def _machine() -> str:
    """Equal for processes that can use each other's ipc:// addresses. Containers can share a kernel and a name."""
    folder = ipc_folder()
    facts: list[object] = [socket.gethostname(), os.getuid(), folder, folder.stat().st_dev, folder.stat().st_ino]
    with suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/net").readlink()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _free_address(host: str | None, port: int, *, alone: bool) -> Tcp:
    port = require_int("port", port, 0, 65535)
    if not isinstance(host, str | None):
        raise ValueError(f"host must be a name or an IP address, not {host!r}")
    address = Tcp(_own_host(alone) if host is None else host.strip("[]"), port)
    if port:
        return address
    with closing(Listener(address.resolve())) as probe:
        return address._replace(port=probe.socket.getsockname()[1])


def _own_host(alone: bool) -> str:
    for name in filter(None, [os.environ.get("MASTER_ADDR"), socket.gethostname()]):
        with suppress(OSError):
            if not (near := Tcp(Tcp(name, 0).local_host(), 0)).loopback:
                return near.host
    if alone:
        return "127.0.0.1"
    raise ValueError("MASTER_ADDR and its host name lead only to loopback, and other ranks are elsewhere; pass `host`")
