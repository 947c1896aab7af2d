"""A request on a decode rank. It claims the offer as it arrives, and fetches once SGLang has given it pages."""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any

from kvferry.engine.extent import Extent
from kvferry.engine.hosts.common.blocks import wipe
from kvferry.engine.hosts.sglang.transfer.manager import Manager
from kvferry.engine.hosts.sglang.transfer.requests import again, replica_of, salt_of, tables_of, transfer_id
from kvferry.engine.hosts.sglang.transfer.routes import Replica
from kvferry.engine.hosts.sglang.transfer.transfer import Poll, Transfer
from kvferry.engine.layout.checks import require_int
from kvferry.engine.verdict import Verdict
from kvferry.transport.address import Tcp


class Receiver(Transfer):
    abort_notified = False  # so SGLang frees the pages without waiting for a peer

    def __init__(self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int) -> None:
        super().__init__(mgr, bootstrap_addr, bootstrap_room)
        self._request: Any = None
        self._suffix = ""
        self._route: Future[list[Replica]] = Future()
        self._replica: Replica | None = None
        self._unverified: dict[str, list[int]] = {}
        self._row: int | None = None
        self._delivered = False
        self._model: str | None = None  # the weights' name when it was claimed

    def open(self, request: Any, *, recomputed: bool) -> None:
        self._request, self._suffix = request, again(request) if recomputed else ""
        self.kv_mgr.prepare()
        with self._failing_alone():
            port = require_int("bootstrap_port", request.bootstrap_port, 1, 65535)
            self._route = self.kv_mgr.routes.find(Tcp(str(request.bootstrap_host).strip("[]"), port))

    def init(self, prefill_dp_rank: int) -> None:
        """Claim the offer now, if the route is known."""
        self.poll()

    def send_metadata(
        self, kv_indices: Any, aux_index: int, state_indices: Sequence[Any] | None, *, decode_prefix_len: int
    ) -> None:
        """Fetch into these pages all that follows this instance's own prefix."""
        manager, request, self._row = self.kv_mgr, self._request, aux_index
        if self._handle is None or self._failure is not None:
            return
        tokens = [*request.origin_input_ids, *request.output_ids[:-1]]
        with self._failing_alone():
            tables = tables_of(kv_indices.tolist(), manager.states(state_indices), len(tokens), manager.page_tokens)
            salt = salt_of(request, len(tokens))
            self._handle.start(Extent(tokens, tables, salt=salt, valid_tokens=decode_prefix_len, whole_blocks=True))
            self._unverified = tables

    def poll(self) -> Poll:
        verified = self._delivered or self._verdict()
        if verified and self._failure is None and self._model != self.kv_mgr.engine.pool.spec.model:
            self._fail("kvferry: the weights changed after this request's KV had arrived")
        if self._failure is None and not self._delivered:
            with self._failing_alone():
                if self._handle is None and self._route.done():
                    self._claim(self._route.result())
                if verdict := self._verdict():
                    self._deliver(verdict)
        if self._failure is not None:
            return Poll.FAILED
        if self._delivered:
            return Poll.SUCCESS
        if self._handle is None:
            return Poll.BOOTSTRAPPING
        if (verdict := self._verdict()) is not None and not verdict.verified:
            return Poll.FAILED
        return Poll.WAITING_FOR_INPUT if self._row is None else Poll.TRANSFERRING

    def clear(self) -> None:
        super().clear()
        if self._handle is None:
            self._route.add_done_callback(self._decline)
        tables, self._unverified = self._unverified, {}
        wipe(self.kv_mgr.engine.pool, tables)

    def failure_exception(self) -> None:
        if self._row is None and not self.failed_by_requested_abort():  # the engine has not seen its tokens
            self.kv_mgr.record_metrics(len(self._request.origin_input_ids))
        super().failure_exception()

    def recompute(self, payload: dict[str, Any]) -> None:
        """Ask the prefill instance for a retracted request's KV. A failure ends the transfer."""
        if (replica := self._replica) is not None:
            body = json.dumps(payload | {"rid": payload["rid"] + self._suffix})
            server = Tcp(self._request.bootstrap_host.strip("[]"), replica.http_port)
            threading.Thread(target=self._post, args=(server, body), name="kvferry-recompute", daemon=True).start()

    def _post(self, server: Tcp, body: str) -> None:
        try:
            with closing(HTTPConnection(*server, timeout=self.kv_mgr.timeout_s)) as connection:
                connection.request("POST", "/generate", body, {"Content-Type": "application/json"})
                if (status := connection.getresponse().status) >= 400:
                    raise HTTPException(f"it answers {status}")
        except (OSError, HTTPException) as error:
            self._fail(f"kvferry: {server} did not compute the retracted request again: {error}")

    def _claim(self, replicas: list[Replica]) -> None:
        manager, rid, number = self.kv_mgr, self._request.rid, replica_of(self._request, len(replicas))
        replica = self._replica = replicas[require_int("disagg_prefill_dp_rank", number, 0, len(replicas) - 1)]
        self._peer, name = replica.address, transfer_id(self.bootstrap_room, rid + self._suffix)
        self._handle = manager.engine.receive(name, None, source=self._peer, incarnation=replica.incarnation, label=rid)
        self._model = manager.engine.pool.spec.model
        manager.record_metrics(0)
        manager.weights.require_flushed()

    def _decline(self, route: Future[list[Replica]]) -> None:
        """The request ended before its route was known. Its offer would wait for the whole lease."""
        with self._failing_alone():
            if self._handle is None:
                self._claim(route.result())
                self.abort()

    def _deliver(self, verdict: Verdict) -> None:
        assert self._row is not None
        self._unverified = {}
        self.kv_mgr.handoffs.write(self._row, verdict.meta)
        self._delivered = True
