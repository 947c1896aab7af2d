"""The prefill process and the decode process. Each has its own model, pool, prefix cache and engine.

The model runs in a thread, so that the loop stays free for the engine.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from kvferry.engine.cli.demo.inputs import DemoSettings
from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.processes import MessagePipe

if TYPE_CHECKING:
    from kvferry.engine import CacheSpec, DiskStore, Engine, Extent
    from kvferry.engine.hosts.transformers import PagedModel
    from kvferry.transport.faults import FaultPlan

SALT = b""  # nothing but the tokens decides this KV
_STORE_BYTES = 1 << 30


class DemoWorker(NamedTuple):
    paged: PagedModel
    engine: Engine
    faults: FaultPlan | None
    store: DiskStore | None


async def prefill_worker(pipe: MessagePipe, settings: DemoSettings) -> None:
    async with _start(pipe, settings) as worker:
        store, stateful = worker.store, "state" in worker.paged.pool.spec.kinds
        while True:
            request = await _next_request(pipe, worker)
            # A store serves shorter prompts only from windows that were saved, so with one they are all kept.
            with worker.paged.cache.reserve(request["tokens"], salt=SALT, trim_windows=store is None) as extent:
                disk = {} if store is None else await _load(worker, store, request["id"], extent)
                started = perf_counter()
                if store is not None and stateful:  # state can't run its last token again, so it is saved before it
                    if extent.valid_tokens < len(extent.tokens) - 1:
                        await asyncio.to_thread(worker.paged.prefill, extent, len(extent.tokens) - 1)
                    disk |= await _save(worker, store, request["id"], extent)
                logits = await asyncio.to_thread(worker.paged.prefill, extent)
                sending = worker.engine.send(request["id"], extent, meta={"first_token": int(logits.argmax())})
                pipe.send({"source": worker.engine.address, "prefill_ms": _ms_since(started)})
                await sending
                if store is not None and not stateful:
                    disk |= await _save(worker, store, request["id"], extent)
            pipe.send({"faults_injected": worker.engine.stats()["faults_injected"], "disk": disk or None})


async def decode_worker(pipe: MessagePipe, settings: DemoSettings) -> None:
    async with _start(pipe, settings._replace(store=None)) as worker:
        while True:
            request = await _next_request(pipe, worker)
            with worker.paged.cache.reserve(request["tokens"], salt=SALT, trim_windows=True) as extent:
                transfer, first_token = await _receive(worker, request, extent)
                started = perf_counter()
                answer = await asyncio.to_thread(_answer, worker.paged, extent, first_token, settings.max_new_tokens)
            pipe.send({**transfer, "decode_ms": _ms_since(started), "answer_tokens": answer})
            pipe.send(worker.engine.stats()["faults_injected"])


async def _load(worker: DemoWorker, store: DiskStore, id: str, extent: Extent) -> dict[str, Any]:
    """Take what the disk has beyond the cached prefix."""
    cached, started = extent.valid_tokens, perf_counter()
    if worker.faults:
        worker.faults.limit = 0  # the demo's faults are for the transfer to decode
    # State after the whole prompt, saved for a longer one, would leave no token to get the logits from.
    if "state" not in store.spec.kinds or store.match(extent.tokens, salt=SALT) < len(extent.tokens):
        worker.paged.cache.commit(extent, await worker.engine.receive(f"{id}/load", extent, source=store))
    return {
        "cached_tokens": cached,
        "loaded_tokens": extent.valid_tokens - cached,
        "computed_tokens": len(extent.tokens) - extent.valid_tokens,
        "load_ms": _ms_since(started),
    }


async def _save(worker: DemoWorker, store: DiskStore, id: str, extent: Extent) -> dict[str, Any]:
    before = worker.engine.stats()["bytes_saved"]
    verdict = await worker.engine.send(f"{id}/save", extent, to=store)
    return {"saved_bytes": worker.engine.stats()["bytes_saved"] - before, "save_error": verdict.detail or None}


def _open_store(path: str, spec: CacheSpec) -> DiskStore:
    """A folder that has a cap keeps it."""
    from kvferry.engine import DiskStore

    try:
        store = DiskStore(path, spec)
        return store if store.stats()["max_bytes"] else DiskStore(path, spec, max_bytes=_STORE_BYTES)
    except (OSError, ValueError) as error:
        raise UsageError(f"can't use --store: {error}") from None


async def _receive(worker: DemoWorker, request: dict[str, Any], extent: Extent) -> tuple[dict[str, Any], int | None]:
    """Fetch what the extent lacks. Returns what happened, and the answer's first token if the KV was verified."""
    reused, before, started = extent.valid_tokens, worker.engine.stats()["bytes_received"], perf_counter()
    verdict = await worker.engine.receive(request["id"], extent, source=request["source"])
    transfer_ms, stats = _ms_since(started), worker.engine.stats()
    worker.paged.cache.commit(extent, verdict)
    return {
        "verified": verdict.verified,
        "reason": verdict.reason,
        "detail": verdict.detail,
        "evidence": [str(evidence) for evidence in verdict.evidence],
        "repairs": verdict.repairs,
        "reused_tokens": reused,
        "verified_tokens": verdict.verified_tokens,
        "recomputed_tokens": len(extent.tokens) - extent.valid_tokens,
        "bytes_moved": stats["bytes_received"] - before,
        "transfer_ms": transfer_ms,
        "transport": stats["transport"],
    }, verdict.meta["first_token"] if verdict.verified else None


def _answer(paged: PagedModel, extent: Extent, first_token: int | None, max_new_tokens: int) -> list[int]:
    """Decode greedily, after computing whatever part of the prompt was not verified."""
    answer = [int(paged.prefill(extent).argmax()) if first_token is None else first_token]
    model: Any = paged.model
    while len(answer) < max_new_tokens and answer[-1] not in (model.generation_config.eos_token_id or ()):
        answer.append(int(paged.decode(extent, answer[-1]).argmax()))
    return answer


@asynccontextmanager
async def _start(pipe: MessagePipe, settings: DemoSettings) -> AsyncIterator[DemoWorker]:
    # Imported here, so that the three processes load torch at the same time.
    from kvferry.engine import Engine
    from kvferry.engine.cli.demo.model import load_model
    from kvferry.engine.hosts.transformers import PagedModel
    from kvferry.transport.faults import FaultPlan

    logging.getLogger("kvferry").addHandler(logging.NullHandler())  # the report tells of each negative verdict
    name, max_tokens = await pipe.receive_async()  # sent once the model is downloaded
    model = load_model(settings.model, download=False)
    try:
        paged = PagedModel.allocate(model, name=name, max_tokens=max_tokens)
    except ValueError as error:
        raise UsageError(f"can't serve {settings.model}: {error}") from None
    faults = FaultPlan({settings.fault: 1.0}, seed=1) if settings.fault else None
    store = None if settings.store is None else _open_store(settings.store, paged.pool.spec)
    async with Engine(paged.pool, transport=settings.transport, faults=faults) as engine:
        pipe.send({"bytes_per_token": paged.pool.spec.bytes_per_token})
        yield DemoWorker(paged, engine, faults, store)


async def _next_request(pipe: MessagePipe, worker: DemoWorker) -> dict[str, Any]:
    request: dict[str, Any] = await pipe.receive_async()
    if worker.faults:
        worker.faults.limit = request["fault_limit"]
    return request


def _ms_since(started: float) -> float:
    return round((perf_counter() - started) * 1e3, 2)
