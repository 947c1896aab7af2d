"""A request on a prefill rank. It is offered as it arrives, and the offer grows with each chunk."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from kvferry.engine.extent import Extent
from kvferry.engine.hosts.sglang.transfer.manager import Manager
from kvferry.engine.hosts.sglang.transfer.requests import replica_of, salt_of, tables_of, transfer_id
from kvferry.engine.hosts.sglang.transfer.transfer import Poll, Transfer


class Sender(Transfer):
    def __init__(
        self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int, req_has_disagg_prefill_dp_rank: bool = False
    ) -> None:
        super().__init__(mgr, bootstrap_addr, bootstrap_room)
        self._next_send_wait_event: Any = None  # SGLang sets it if a pass may still be writing the next chunk
        self._length = self._ready = self._row = 0
        self._pages: list[int] = []
        self._asked = False

    def open(self, request: Any) -> None:
        """A request that can't be served is offered too, so that its receiver hears of the end."""
        manager, tokens = self.kv_mgr, request.origin_input_ids
        self._length = len(tokens)
        manager.prepare()
        with self._failing_alone():
            no_pages: dict[str, list[int]] = {group.name: [] for group in manager.engine.pool.spec.groups}
            extent = Extent(tokens, no_pages, salt=salt_of(request, len(tokens)))
            name = transfer_id(self.bootstrap_room, request.rid)
            self._handle = manager.engine.send(name, extent, ready=0, label=request.rid)
            manager.record_metrics(0)
            manager.weights.require_flushed()
            if (asked := replica_of(request, manager.replicas)) != (own := manager.rank.replica):
                raise ValueError(f"decode will ask replica {asked}, and this is {own}: set disagg_prefill_dp_rank")

    def pop_decode_prefix_len(self) -> int:
        """Every page is offered, and the receiver fetches those that it lacks."""
        return 0

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._row = aux_index

    def send(self, kv_indices: Any, state_indices: Sequence[Any] | None = None, *, num_kv_tokens: int) -> None:
        """Offer the next tokens. The last call brings the windows, the state and the first token."""
        manager, event, self._next_send_wait_event = self.kv_mgr, self._next_send_wait_event, None
        if self._handle is None or self._failure is not None:
            return
        self._pages += kv_indices.tolist()
        self._ready += num_kv_tokens
        with self._failing_alone():
            meta, states = None, dict.fromkeys(manager.state_groups, ())
            if self._ready == self._length:
                meta, states = manager.handoffs.read(self._row), manager.states(state_indices)
            tables = tables_of(self._pages, states, self._ready, manager.page_tokens)
            after = event if manager.engine.pool.device.type == "cuda" else None
            self._handle.advance(self._ready, meta, after=after, blocks=tables)

    def poll(self) -> Poll:
        if self._handle is None or self._failure is not None:
            return Poll.FAILED
        if (verdict := self._verdict()) is not None:
            return Poll.SUCCESS if verdict.verified else Poll.FAILED
        if self._ready == self._length:
            return Poll.TRANSFERRING
        # A prompt that is computed before decode has room for it could hold the pages that an admitted one waits for.
        self._asked = self._asked or self.kv_mgr.rank.number > 0 or self._handle.fetching()
        return Poll.WAITING_FOR_INPUT if self._asked else Poll.BOOTSTRAPPING

    def get_transfer_metric(self) -> SimpleNamespace:
        """Only the engine knows how much a receiver lacked, so its own metrics have the bytes and the times."""
        return SimpleNamespace(transfer_total_bytes=None)
