"""Keeps an engine's sockets out of the host's forked children.

A child's copies would hold the engine's address, and hide its close or its death from its peers, for as long as that
child lives. ZeroMQ does not tell which descriptors it has, so the child finds them by their addresses.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

_claims: dict[Hashable, Any] = {}


def claim(owner: Hashable, sockaddr: str | tuple[str, int]) -> None:
    """Until `release`, a child drops every stream socket that has an end at this numeric address or path."""
    _claims[owner] = sockaddr


def release(owner: Hashable) -> None:
    _claims.pop(owner, None)


def _drop_claimed() -> None:
    if not _claims:
        return
    claimed = set(_claims.values())
    _claims.clear()
    with suppress(OSError), Path(os.devnull).open("rb") as nothing:
        for fd in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
            if not claimed.isdisjoint(_ends(fd)):
                os.dup2(nothing.fileno(), fd, inheritable=False)  # the number stays taken: its owner may yet close it


def _ends(fd: int) -> list[Any]:
    try:  # with SOCK_NONBLOCK Python leaves alone the descriptor's mode, which the parent shares
        sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=fd)
    except OSError:
        return []
    ends: list[Any] = []
    with suppress(OSError):
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM:
            ends.append(own := sock.getsockname())
            if sock.family in (socket.AF_INET, socket.AF_INET6):
                ends.append(("::" if sock.family == socket.AF_INET6 else "0.0.0.0", own[1]))
            ends.append(sock.getpeername())
    sock.detach()
    return [os.fsdecode(end) if isinstance(end, str | bytes) else end[:2] for end in ends]


os.register_at_fork(after_in_child=_drop_claimed)
