"""The engine, as an asyncio host calls it. It checks each call, and passes it to `driver.transfers`."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Iterable
from typing import Any, Self, Unpack

import torch

from kvferry.engine.api.handle import Handle, transfer_of
from kvferry.engine.api.lifetime import Lifetime
from kvferry.engine.api.options import Keywords, Options
from kvferry.engine.driver.active import ActiveTransfer
from kvferry.engine.driver.meta import pack_meta
from kvferry.engine.driver.transfers import in_order
from kvferry.engine.extent import Extent, owner_of
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.protocol.limits import MAX_ID_BYTES
from kvferry.engine.protocol.messages import Key, Role
from kvferry.engine.reuse.cache import PrefixCache, drop_prefixes, index_of
from kvferry.engine.reuse.scrub import Scrubbed
from kvferry.engine.sources.directory import Directory
from kvferry.engine.sources.interface import Store, check_address, checked_sources
from kvferry.engine.telemetry.reporting import Report
from kvferry.transport.threads import wait_uncancellable

INCARNATION = re.compile("[0-7][0-9a-f]{15}")  # text, since a JSON parser may round so large a number
_LABEL_CHARS = 200  # a longer one is cut and not refused, since a client may have chosen it


class Engine:
    """Sends and receives KV for one pool, on the running loop. Open it with `async with`, or `start` and `close`.

    A transfer that fails ends in a negative `Verdict`. Only the caller's own mistakes raise.
    """

    def __init__(self, pool: KVPool, **options: Unpack[Keywords]) -> None:
        if not isinstance(pool, KVPool):
            raise TypeError(f"an engine needs a KVPool, not {type(pool).__name__}")
        if unknown := sorted(set(options) - Keywords.__optional_keys__):
            raise TypeError(f"unknown options {unknown}; an engine takes {sorted(Keywords.__optional_keys__)}")
        checked = Options(**options)
        checked.check(pool)
        self.pool = pool
        self._lifetime = Lifetime(pool, checked)

    async def start(self) -> None:
        """Allocate staging, compile the kernels and listen. Does not wait for the group's other ranks.

        If it fails or is cancelled, the engine is closed by the time it raises.
        """
        await self._lifetime.start()

    async def close(self) -> None:
        """Cancel what is pending and free everything, in bounded time. If cancelled, it finishes first."""
        await self._lifetime.close()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def address(self) -> str:
        """What a receiver passes as `source`. In a group it is the leader's, on every rank."""
        return self._lifetime.address

    @property
    def incarnation(self) -> str | None:
        """Tells this engine from any other that has had its address. In a group it is the leader's, once it is met."""
        return self._lifetime.incarnation

    @property
    def broken(self) -> bool:
        """Whether the group has lost a rank. Every transfer then fails, until all its ranks start anew."""
        return self._lifetime.broken

    @property
    def closed(self) -> bool:
        """Whether it has begun to close."""
        return self._lifetime.closed

    def stats(self) -> dict[str, Any]:
        """Counters since the start, and the transports in use. Any thread may ask."""
        return self._lifetime.stats()

    def observe(self, observer: Callable[[Report], None]) -> None:
        """Call `observer` on the engine's loop with a report of each transfer that ends. It must not block."""
        self._lifetime.reporter.observers.append(observer)

    def send(
        self,
        id: str,
        extent: Extent,
        *,
        meta: Any = None,
        ready: int | None = None,
        to: Store | None = None,
        after: torch.cuda.Event | None = None,
        label: str | None = None,
    ) -> Handle:
        """Offer an extent to whoever receives this id, or save its valid prefix `to` a store.

        With `ready`, only that many tokens are offered until `handle.advance`. What has been offered must
        not change until the handle is done, but prefill may go on beyond it.

        A GPU's pages are read after all that this thread's stream holds now. To wait for less, record an event once
        the step that writes them is queued, and pass it as `after`.

        `label` names the transfer in this engine's logs and reports, such as by the host's own request id.
        """
        transfers, packed = self._lifetime.running(), pack_meta(meta)
        if to is not None and (ready is not None or meta is not None):
            raise ValueError("a send to a store takes neither `ready` nor `meta`")
        transfer = ActiveTransfer(_key(Role.SEND, id)) if to is None else _with_store(_key(Role.SEND, id), to)
        transfer.label = _label(label)
        transfers.send(transfer, owner_of(extent), ready, packed, after)
        return Handle(self._lifetime, transfer)

    def receive(
        self,
        id: str,
        extent: Extent | None,
        *,
        source: str | Store,
        incarnation: str | None = None,
        label: str | None = None,
    ) -> Handle:
        """Fetch what an extent lacks from a sender's address, or from a store.

        Without an extent the request is queued: it keeps the offer's lease alive until `handle.start` or `cancel`.
        With the sender's `incarnation`, it fails within a second if that engine has gone, and waits for no other.
        """
        transfers, key = self._lifetime.running(), _key(Role.RECEIVE, id)
        if isinstance(source, str):
            check_address(source)
        transfer = ActiveTransfer(key, source) if isinstance(source, str) else _with_store(key, source)
        transfer.label = _label(label)
        transfers.receive(transfer, None if extent is None else owner_of(extent), _incarnation(incarnation))
        return Handle(self._lifetime, transfer)

    def fetch(
        self, id: str, extent: Extent, *, sources: Iterable[str | Store | Directory], label: str | None = None
    ) -> Handle:
        """Get the longest prefix that any source holds, each part from the first source that has it.

        A source is a store, the address of an engine that shares its cache, or a directory of such engines. No peer
        needs to know the id. The verdict is a `miss` unless the whole prompt came, and counts the tokens that did.
        """
        transfers, transfer = (
            self._lifetime.running(),
            ActiveTransfer(_key(Role.RECEIVE, id), sources=checked_sources(sources, Store, Directory)),
        )
        transfer.label = _label(label)
        transfers.fetch(transfer, owner_of(extent))
        return Handle(self._lifetime, transfer)

    async def scrub(self, cache: PrefixCache) -> Scrubbed:
        """Compare every cached block with its digests, and drop the bad ones and all that follow them.

        Every rank must call it, and all drop the same. If cancelled, it finishes first.
        """
        scrubbing = self._lifetime.scrub(index_of(cache))
        try:
            await wait_uncancellable(scrubbing)
        finally:
            scrubbed = drop_prefixes(cache, set(scrubbing.result()))
        return scrubbed

    def change_weights(self, model: str) -> None:
        """Say that the weights named `model` compute this pool's KV from now on. Every rank must call it.

        Pending transfers are cancelled, the pool's prefix cache is cleared, and `pool.spec` gets the new name.
        """
        self._lifetime.running()
        self.pool.new_epoch(self.pool.spec.with_model(model))

    async def settle(self, handles: Iterable[Handle]) -> list[Handle]:
        """Those of these handles that are done on every rank, in one order. It waits for the ranks, not the transfers.

        Every rank must call it the same number of times. In a broken group each rank gets its own finished handles.
        """
        transfers = self._lifetime.running()
        by_transfer = {transfer_of(handle, self._lifetime): handle for handle in handles}
        await asyncio.sleep(0)  # so that a loop of settles lets the transfers run
        ended = in_order(by_transfer)
        agreed = ended if self.closed else await transfers.settle(ended)
        return [by_transfer[transfer] for transfer in (ended if self._lifetime.crashed else agreed)]


def ranks_of(engine: Engine) -> int:
    """The size of its rank group."""
    return engine._lifetime.ranks  # noqa: SLF001


def _key(role: Role, transfer_id: str) -> Key:
    if not isinstance(transfer_id, str):
        raise TypeError(f"an id is a string, not {type(transfer_id).__name__}")
    if not 0 < (size := len(transfer_id.encode())) <= MAX_ID_BYTES:
        raise ValueError(f"an id has 1 to {MAX_ID_BYTES} bytes, not {size}")
    return Key(role, transfer_id)


def _label(label: str | None) -> str | None:
    if label is not None and not isinstance(label, str):
        raise TypeError(f"a label is a string, not {type(label).__name__}")
    return label and label[:_LABEL_CHARS]


def _incarnation(text: str | None) -> int | None:
    if text is not None and not (isinstance(text, str) and INCARNATION.fullmatch(text)):
        raise ValueError(f"incarnation must be the sender's `engine.incarnation`, not {text!r:.80}")
    return None if text is None else int(text, 16)


def _with_store(key: Key, store: Store) -> ActiveTransfer:
    if not isinstance(store, Store):
        stores = "a DiskStore, MemoryStore or ObjectStore"
        takes = f"`to` takes {stores}" if key.role is Role.SEND else f"`source` takes {stores}, or an address"
        raise TypeError(f"{takes}, not {type(store).__name__}")
    return ActiveTransfer(key, store.address, store)
