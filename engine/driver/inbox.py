"""The events that wait for the protocol. Every part of an engine reports here, and none calls the protocol itself."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kvferry.engine.protocol import version1
from kvferry.engine.protocol.messages import CODEC, Message
from kvferry.engine.protocol.node import Node
from kvferry.engine.verdict import Reason
from kvferry.transport.codec import VersionError


class Inbox:
    """An event is a method of the node. Whoever reports some calls `idle` afterwards, which wakes the driver."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.events: deque[Callable[[], object]] = deque()
        self.on_idle: Callable[[], None] | None = None

    def report(self, event: Callable[..., object], *arguments: Any) -> None:
        self.events.append(partial(event, *arguments))

    def idle(self) -> None:
        if self.on_idle is not None:
            self.on_idle()

    def call(self, event: Callable[..., object], *arguments: Any) -> None:
        self.report(event, *arguments)
        self.idle()

    def heard(self, link: int, messages: Sequence[Message]) -> None:
        for message in messages:
            self.report(self._node.handle, link, message)

    def lost(self, link: int, detail: str, *, compatible: bool) -> None:
        self.report(self._node.link_lost, link, detail, Reason.PEER_LOST if compatible else Reason.INCOMPATIBLE)

    def refused(self, link: int) -> None:
        self.report(self._node.senders.refused, link)

    def other_version(self, link: int | None, error: VersionError) -> list[bytes]:
        node, config = self._node, self._node.context.config
        if error.version != version1.VERSION:  # an empty frame tells a caller this side's version
            return list(CODEC.encode([])) if link is None else []
        if link is None:
            frames, releases = version1.answer_receiver(error.body, config)
            for release in releases:
                self.report(node.server.release, release)
            return frames
        users = node.senders.by_link[link][0].users if link in node.senders.by_link else {}
        return version1.answer_sender([user.key.id for user in users], node.group.owner or config.incarnation)
