"""`kv_transfer_params`, with the keys of vLLM's NixlConnector, so that its routers need no change.

A router asks the prefill instance with `do_remote_decode`, and hands what comes back to the decode instance.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kvferry.transport.address import Tcp

_HOST = re.compile(r"[\w.-]{1,253}|[0-9a-fA-F:.]{2,45}", re.ASCII)
_ID = re.compile(r"[!-~]{1,256}")


class Ticket(NamedTuple):
    """Where an offer waits, and under which id."""

    id: str
    peer: Tcp


def write_ticket(ticket: Ticket, engine_id: str, blocks: Sequence[list[int]], tokens: int) -> dict[str, Any]:
    """A decode instance reads only the id, the host and the port. The rest is for routers that look."""
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_engine_id": engine_id,
        "remote_request_id": ticket.id,
        "remote_host": ticket.peer.host,
        "remote_port": ticket.peer.port,
        "remote_block_ids": list(blocks),
        "remote_num_tokens": tokens,
    }


def read_ticket(params: Mapping[str, Any], *, beyond_loopback: bool) -> Ticket:
    """The values come from an HTTP client. Raises ValueError for any that can't be used."""
    transfer_id, host, port = (params.get(key) for key in ("remote_request_id", "remote_host", "remote_port"))
    if not isinstance(transfer_id, str) or not _ID.fullmatch(transfer_id):
        raise ValueError(f"remote_request_id must be 1 to 256 printable characters, not {transfer_id!r:.80}")
    if not isinstance(host, str) or not _HOST.fullmatch(host) or (":" in host and Tcp(host, 0).ip is None):
        raise ValueError(f"remote_host must be a host name or an IP address, not {host!r:.80}")
    if type(port) is not int or not 0 < port < 65536:
        raise ValueError(f"remote_port must be an integer from 1 to 65535, not {port!r:.80}")
    peer = Tcp(host, port)
    # Digests show what a sender read, not that it is honest: a client must not choose who fills the prefix cache.
    if not (beyond_loopback or peer.loopback or host == "localhost"):
        raise ValueError(f"remote_host {host!r} is not loopback, and this instance has neither a secret nor `insecure`")
    return Ticket(transfer_id, peer)
