"""`kv_transfer_params`, with the keys of vLLM's NixlConnector, so that its routers need no change.

A router asks the prefill instance with `do_remote_decode`, and hands what comes back to the decode instance.

If a ticket's `transfer_mode` is "push", a router calls both instances at once from then on. It gives the decode
instance the engine's id, host and port from an earlier ticket, and as `remote_request_id` the id of its own request.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kvferry.engine.api.engine import INCARNATION
from kvferry.transport.address import Tcp

_HOST = re.compile(r"[\w.-]{1,253}|[0-9a-fA-F:.]{2,45}", re.ASCII)
_STREAMING_ENGINE = re.compile(f"kvferry-stream(?:-({INCARNATION.pattern}))?")

ID = re.compile(r"[!-~]{1,256}")
DECLINED = {"do_remote_prefill": False, "do_remote_decode": False}


class Ticket(NamedTuple):
    """Where an offer waits, and under which id. `incarnation` tells its engine from a later one at the same port."""

    id: str
    peer: Tcp
    incarnation: str | None = None
    streamed: bool = False

    def of_prompt(self, index: int) -> Ticket:
        """A response has one ticket, from which follow those of all the prompts in its request."""
        return self._replace(id=f"{self.id}-{index}") if index else self


class Offered(NamedTuple):
    """What a ticket says of its offer, so that a decode instance asks only for what it can get.

    `window_starts` has, for each size of window, the first row that the prefill instance still holds.
    `content_salt` names the content of the prompt's media.
    """

    window_starts: Mapping[int, int]
    content_salt: str | None


def write_ticket(
    ticket: Ticket, offered: Offered, engine_id: str, blocks: Sequence[list[int]], tokens: int, tp_size: int = 1
) -> dict[str, Any]:
    """The engine's id, the blocks, the count of tokens and the TP size are only for routers that look."""
    push = {"transfer_mode": "push", "remote_engine_id": f"kvferry-stream-{ticket.incarnation}"}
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
        "tp_size": tp_size,
    } | (push if ticket.streamed else {})


def read_offered(params: Mapping[str, Any]) -> Offered:
    """What is missing or malformed is left out, since a load can do without it."""
    starts, salt = params.get("remote_window_starts"), params.get("remote_content_salt")
    pairs = [pair for pair in starts if isinstance(pair, list)] if isinstance(starts, list) else []
    starts = {pair[0]: pair[1] for pair in pairs if [*map(type, pair)] == [int, int]}
    return Offered(starts, salt if isinstance(salt, str) else None)


def read_ticket(params: Mapping[str, Any], *, beyond_loopback: bool) -> Ticket:
    """The values come from an HTTP client. Raises ValueError for any that can't be used."""
    transfer_id, host, port = (params.get(key) for key in ("remote_request_id", "remote_host", "remote_port"))
    if not isinstance(transfer_id, str) or not ID.fullmatch(transfer_id):
        raise ValueError(f"remote_request_id must be 1 to 256 printable characters, not {transfer_id!r:.80}")
    if not isinstance(host, str) or not _HOST.fullmatch(host) or (":" in host and Tcp(host, 0).ip is None):
        raise ValueError(f"remote_host must be a host name or an IP address, not {host!r:.80}")
    if type(port) is not int or not 0 < port < 65536:
        raise ValueError(f"remote_port must be an integer from 1 to 65535, not {port!r:.80}")
    streamed = _STREAMING_ENGINE.fullmatch(str(params.get("remote_engine_id")))
    incarnation = streamed[1] if streamed else params.get("remote_incarnation")
    if incarnation is not None and not (isinstance(incarnation, str) and INCARNATION.fullmatch(incarnation)):
        raise ValueError(f"remote_incarnation must be as the prefill instance wrote it, not {incarnation!r:.80}")
    peer = Tcp(host, port)
    # Digests show what a sender read, not that it is honest: a client must not choose who fills the prefix cache.
    if not (beyond_loopback or peer.loopback or host == "localhost"):
        raise ValueError(f"remote_host {host!r} is not loopback, and this instance has neither a secret nor `insecure`")
    return Ticket(transfer_id, peer, incarnation, bool(streamed))
