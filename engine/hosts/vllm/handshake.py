"""`kv_transfer_params`, with the keys of vLLM's NixlConnector, so that its routers need no change.

A router asks the prefill instance with `do_remote_decode`, and hands what comes back to the decode instance.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kvferry.engine.api.engine import INCARNATION
from kvferry.transport.address import Tcp

_HOST = re.compile(r"[\w.-]{1,253}|[0-9a-fA-F:.]{2,45}", re.ASCII)
_ID = re.compile(r"[!-~]{1,256}")


class Ticket(NamedTuple):
    """Where an offer waits, and under which id. `incarnation` tells its engine from a later one at the same port."""

    id: str
    peer: Tcp
    incarnation: str | None = None


class Offered(NamedTuple):
    """What a ticket says of its offer, so that a decode instance asks only for what it can get.

    `window_starts` has, for each size of window, the first row that the prefill instance still holds.
    `content_salt` names the content of the prompt's media.
    """

    window_starts: Mapping[int, int]
    content_salt: str | None


def write_ticket(
    ticket: Ticket, offered: Offered, engine_id: str, blocks: Sequence[list[int]], tokens: int
) -> dict[str, Any]:
    """The engine's id, the blocks and the count of tokens are only for routers that look."""
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_engine_id": engine_id,
        "remote_request_id": ticket.id,
        "remote_host": ticket.peer.host,
        "remote_port": ticket.peer.port,
        "remote_incarnation": ticket.incarnation,
        "remote_block_ids": list(blocks),
        "remote_num_tokens": tokens,
        "remote_window_starts": [list(pair) for pair in offered.window_starts.items()],
        "remote_content_salt": offered.content_salt,
    }


def read_offered(params: Mapping[str, Any]) -> Offered:
    """What is missing or malformed is left out, since a load can do without it."""
    starts, salt = params.get("remote_window_starts"), params.get("remote_content_salt")
    pairs = [pair for pair in starts if isinstance(pair, list)] if isinstance(starts, list) else []
    starts = {pair[0]: pair[1] for pair in pairs if [*map(type, pair)] == [int, int]}
    return Offered(starts, salt if isinstance(salt, str) else None)


def read_ticket(params: Mapping[str, Any], *, beyond_loopback: bool) -> Ticket:
    """The values come from an HTTP client. Raises ValueError for any that can't be used."""
    transfer_id, host, port = (params.get(key) for key in ("remote_request_id", "remote_host", "remote_port"))
    if not isinstance(transfer_id, str) or not _ID.fullmatch(transfer_id):
        raise ValueError(f"remote_request_id must be 1 to 256 printable characters, not {transfer_id!r:.80}")
    if not isinstance(host, str) or not _HOST.fullmatch(host) or (":" in host and Tcp(host, 0).ip is None):
        raise ValueError(f"remote_host must be a host name or an IP address, not {host!r:.80}")
    if type(port) is not int or not 0 < port < 65536:
        raise ValueError(f"remote_port must be an integer from 1 to 65535, not {port!r:.80}")
    incarnation = params.get("remote_incarnation")
    if incarnation is not None and not (isinstance(incarnation, str) and INCARNATION.fullmatch(incarnation)):
        raise ValueError(f"remote_incarnation must be as the prefill instance wrote it, not {incarnation!r:.80}")
    peer = Tcp(host, port)
    # Digests show what a sender read, not that it is honest: a client must not choose who fills the prefix cache.
    if not (beyond_loopback or peer.loopback or host == "localhost"):
        raise ValueError(f"remote_host {host!r} is not loopback, and this instance has neither a secret nor `insecure`")
    return Ticket(transfer_id, peer, incarnation)
