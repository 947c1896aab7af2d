"""Just enough of wire version 1 to end a transfer with such a peer as `incompatible`, at once and on both sides.

Its frames have no checksum, so nothing is ever served or admitted on their word. A frame is `[1, [[tag, ...], ...]]`.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from kvferry.engine.protocol.context import Config
from kvferry.engine.protocol.messages import WIRE_VERSION, Outcome, Release
from kvferry.engine.verdict import Reason
from kvferry.transport import codec

VERSION = 1

_HELLO, _RELEASE, _WELCOME = 1, 6, 10
_OUTCOME = Outcome(0, Reason.INCOMPATIBLE, f"one side speaks wire version {VERSION}, and the other {WIRE_VERSION}")


def answer_receiver(body: bytes, config: Config) -> tuple[list[bytes], list[Release]]:
    """The frames to send back, and the offers that the receiver gave up.

    Such a receiver names its transfers only to a sender that has welcomed it, so it is welcomed with another spec.
    """
    frames: list[bytes] = []
    releases = []
    for message in _messages(body):
        match message:
            case (tag, str()) if tag == _HELLO and not frames:
                spec = config.spec.to_dict() | {"model": f"served with wire version {WIRE_VERSION}, not {VERSION}"}
                member = config.address, config.incarnation, 0, 1, None
                frames.append(
                    _frame([(_WELCOME, config.incarnation, json.dumps(spec).encode(), [member], config.lease_s, b"")])
                )
            case (tag, str(transfer_id), int(owner), _) if tag == _RELEASE:
                releases.append(Release(id=transfer_id, owner=owner, outcome=_OUTCOME))
    return frames, releases


def answer_sender(transfer_ids: Iterable[str], owner: int) -> list[bytes]:
    """The frames that make a sender end these offers."""
    outcome = 0, _OUTCOME.reason, _OUTCOME.detail, (), 0, None
    return [_frame([(_HELLO, "")]), *(_frame([(_RELEASE, name, owner, outcome)]) for name in transfer_ids)]


def _messages(body: bytes) -> tuple[Any, ...]:
    try:
        return codec.unpack(tuple[Any, ...], body) if len(body) <= 2 * codec.MAX_BATCH_BYTES else ()
    except codec.PeerError:
        return ()


def _frame(messages: list[tuple[Any, ...]]) -> bytes:
    return codec.pack((VERSION, messages))
