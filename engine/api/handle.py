"""The caller's hold on one transfer."""

from __future__ import annotations

import asyncio
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import torch

from kvferry.engine.api.lifetime import Lifetime
from kvferry.engine.driver.active import ActiveTransfer
from kvferry.engine.driver.meta import pack_meta
from kvferry.engine.extent import Blocks, Extent, owner_of
from kvferry.engine.layout.checks import as_int
from kvferry.engine.protocol.messages import Role
from kvferry.engine.verdict import Verdict


class Handle:
    """Await it for the verdict. Once it is done, by any route, its pages are no longer touched.

    Cancelling a task that awaits it cancels the transfer, and the task's CancelledError waits until it is done.
    """

    def __init__(self, lifetime: Lifetime, transfer: ActiveTransfer) -> None:
        self.id = transfer.key.id
        self._lifetime = lifetime
        self._transfer = transfer

    def done(self) -> bool:
        return self._transfer.verdict is not None

    def fetching(self) -> bool:
        """Whether this is a pending send whose receiver has blocks, and has asked this rank to fill them.

        Rank 0 is always asked. Another rank is not if it holds nothing that the receiver reads.
        """
        return self._lifetime.fetching(self._transfer)

    def result(self) -> Verdict:
        """The verdict of a transfer that is done."""
        if self._transfer.verdict is None:
            raise asyncio.InvalidStateError(f"transfer {self.id!r} is not done; await its handle")
        return self._transfer.verdict

    def cancel(self) -> None:
        """Ask for the transfer to end, on every rank of both sides. Its pages are in use until it is done."""
        if not self.done() and not self._lifetime.closed:
            self._lifetime.running().cancel(self._transfer)

    def start(self, extent: Extent) -> None:
        """Give a queued receive its extent. Its `timeout_s` runs from now."""
        transfer = self._transfer
        if transfer.key.role is not Role.RECEIVE or transfer.started:
            raise ValueError("only a receive that was queued without an extent can be started, and only once")
        owner = owner_of(extent)
        if transfer.verdict is None:
            self._lifetime.running().start(transfer, owner)
        else:
            snapshot = owner.snapshot(self._lifetime.pool)  # a wrong extent is refused all the same
            owner.untouched(transfer.verdict)
            self._lifetime.reporter.count_tokens(transfer.verdict, range(snapshot.valid, len(snapshot.prompt)))
            transfer.started = True

    def advance(
        self, tokens: int, meta: Any = None, *, after: torch.cuda.Event | None = None, blocks: Blocks | None = None
    ) -> None:
        """Offer the first `tokens` of a send that began with `ready`. A `meta` replaces the one given before.

        `after` is as for `Engine.send`. `blocks` replaces the extent's, for a host that allocates them as it goes.
        """
        if self._transfer.key.role is not Role.SEND or self._transfer.store is not None:
            raise ValueError("only a send to another engine can advance")
        tokens, packed = as_int("tokens", tokens), pack_meta(meta)
        if not self.done() and not self._lifetime.closed:  # or else its verdict says why
            self._lifetime.running().advance(self._transfer, tokens, packed, after, blocks)

    def __await__(self) -> Generator[Any, None, Verdict]:
        return self._wait().__await__()

    async def _wait(self) -> Verdict:
        if not self.done():
            self._lifetime.require_own_process()
        try:
            await self._transfer.ended.wait()
        except asyncio.CancelledError:
            self.cancel()
            while not self.done():
                with suppress(asyncio.CancelledError):
                    await self._transfer.ended.wait()
            raise
        return self.result()

    def __repr__(self) -> str:
        verdict = self._transfer.verdict
        state = "pending" if verdict is None else verdict.reason or "verified"
        return f"<{self._transfer.key.role} {self.id!r}: {state}>"


def transfer_of(handle: object, lifetime: Lifetime) -> ActiveTransfer:
    """What a handle of this engine stands for."""
    if not isinstance(handle, Handle) or handle._lifetime is not lifetime:  # noqa: SLF001
        raise ValueError("settle takes handles of this engine only")
    return handle._transfer  # noqa: SLF001
