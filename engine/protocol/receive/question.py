"""Asks the ranks of one peer how much of a prompt they share."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kvferry.engine.extent import Prompt
from kvferry.engine.index import TAG_BYTES
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.context import Context
from kvferry.engine.protocol.messages import Find, Found, Key
from kvferry.engine.protocol.receive.senders import Senders
from kvferry.engine.verdict import Evidence, Reason


def keys_after(prompt: Prompt, have: int, grain: int) -> list[bytes]:
    """The keys of the prefixes that are longer than `have` tokens, and end at a multiple of the grain."""
    return list(prompt.keys(range(have - have % grain + grain, len(prompt) + 1, grain)[: limits.MAX_KEYS]))


def tags_after(prompt: Prompt, have: int, grain: int) -> bytes:
    return b"".join(key[:TAG_BYTES] for key in keys_after(prompt, have, grain))


def ends_of(found: Found, have: int, grain: int) -> set[int]:
    """The lengths of the prefixes that an answer offers."""
    return {(have // grain + 1 + n) * grain for n in np.flatnonzero(np.frombuffer(found.ends, np.uint8)).tolist()}


class Question:
    """`tags` gives the prompt's tags for a grain. `answered` is told once `ends` is final, but never by `__init__`."""

    incarnation: int | None = None
    by_content = True

    def __init__(
        self,
        context: Context,
        senders: Senders,
        address: str,
        key: Key,
        number: int,
        have: int,
        tags: Callable[[int], bytes],
        answered: Callable[[], None],
    ) -> None:
        self._context, self._senders, self._have, self._tags = context, senders, have, tags
        self.key, self.number, self.sender = key, number, senders.get(address)
        self.open = True
        self.ends: set[int] = set()
        """The lengths of the prefixes that every rank which this one reads from can serve."""
        self.trouble = ""
        self._awaited: set[int] | None = None
        self._answers: list[set[int]] = []
        self._answered: Callable[[], None] = lambda: None
        self.sender.add(self)
        context.timers.set(self, context.now_s + context.config.source_timeout_s, self._time_out)
        if self.sender.silent:
            self.abort(Reason.TIMEOUT, "it has been silent since an earlier fetch")
        self.connect()
        self._answered = answered

    def connect(self) -> None:
        sender = self.sender
        if not self.open or self._awaited is not None:
            return
        if (mismatch := sender.mismatch) is not None:
            self.abort(Reason.INCOMPATIBLE, f"it has another {mismatch.what}")
        elif sender.members and not sender.grain:
            self.abort(Reason.MISS, "it shares nothing")
        elif sender.ready:
            find = Find(self.key.id, self._context.spec.fingerprint, self.number, self._have, self._tags(sender.grain))
            self._awaited = sender.read_ranks
            for rank in sorted(self._awaited):
                self._context.send(sender.links[rank], find)

    def on_found(self, rank: int, found: Found) -> None:
        if self.open and self._awaited is not None and rank in self._awaited:
            self._awaited.remove(rank)
            asked = len(self._tags(self.sender.grain)) // TAG_BYTES
            self._answers.append(ends_of(found, self._have, self.sender.grain) if len(found.ends) <= asked else set())
            if not self._awaited or not self._answers[-1]:
                self.ends = set.intersection(*self._answers)
                self.close()
                self._answered()

    def abort(self, reason: Reason, detail: str, evidence: tuple[Evidence, ...] = ()) -> None:
        if self.open:
            self.trouble = detail
            self.close()
            self._answered()

    def close(self) -> None:
        if self.open:
            self.open = False
            self._context.timers.cancel(self)
            self._senders.leave(self.sender, self)

    def _time_out(self) -> None:
        sender = self.sender
        ungreeted = {rank for rank, link in sender.links.items() if link not in sender.greeted}
        self._senders.fell_silent(sender, ungreeted if self._awaited is None else self._awaited)
        self.abort(Reason.TIMEOUT, f"it did not answer in {self._context.config.source_timeout_s:g} s")
