"""Puts the back end into SGLang's scheduler. None of this is loaded unless a server asks for kvferry."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.disaggregation import decode
from sglang.srt.disaggregation.base.conn import KVArgs
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
from sglang.srt.disaggregation.utils import KVClassType
from sglang.srt.environ import envs
from sglang.srt.utils.network import NetworkAddress, get_local_ip_auto

from kvferry.engine.hosts.common.ranks import join
from kvferry.engine.hosts.common.settings import SECRET_VARIABLE, EngineSettings
from kvferry.engine.hosts.sglang.layout import FULL, STATE, WINDOW
from kvferry.engine.hosts.sglang.scheduler import identify, own_rank, publish_metrics, read_layout, watch_weights, wrap
from kvferry.engine.hosts.sglang.support import check_transfers
from kvferry.engine.hosts.sglang.transfer.manager import Manager
from kvferry.engine.hosts.sglang.transfer.receiver import Receiver
from kvferry.engine.hosts.sglang.transfer.requests import Handoffs
from kvferry.engine.hosts.sglang.transfer.routes import BootstrapServer, Replica, Routes, register
from kvferry.engine.hosts.sglang.transfer.sender import Sender
from kvferry.engine.hosts.sglang.weights import Weights
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.layout.shard import Shard
from kvferry.transport.address import Tcp

SETTINGS_VARIABLE = "KVFERRY_SETTINGS"

CLASSES = {
    KVClassType.KVARGS: KVArgs,
    KVClassType.MANAGER: lambda kv_args, *_: SimpleNamespace(kv_args=kv_args),  # until `_make_manager` has a scheduler
    KVClassType.SENDER: Sender,
    KVClassType.RECEIVER: Receiver,
    KVClassType.BOOTSTRAP_SERVER: BootstrapServer,
}

_STATE_GROUPS = {"swa": WINDOW, "mamba": STATE}
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}

log = logging.getLogger("kvferry")


def check(server_args: Any) -> EngineSettings:
    """The main process calls it before any weights are loaded, and each scheduler calls it again."""
    arguments = resolved_view(server_args)
    check_transfers(arguments, context.num_dp_ranks_of(arguments))
    if envs.SGLANG_RUST_SERVER.get():
        raise ValueError("kvferry does not support SGLang's Rust server (SGLANG_RUST_SERVER)")
    try:
        given = json.loads(os.environ.get(SETTINGS_VARIABLE) or "{}")
    except ValueError as error:
        raise ValueError(f"{SETTINGS_VARIABLE} is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise ValueError(f"{SETTINGS_VARIABLE} must be a JSON object, not a {type(given).__name__}")
    # A receive also waits for the prefill instance's queue and its passes, so SGLang's own long limits apply.
    limits = {
        "timeout_s": envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get(),
        "lease_s": envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get(),
    }
    settings = EngineSettings.read(
        limits | given, SETTINGS_VARIABLE, lambda guarded: get_local_ip_auto() if guarded else "127.0.0.1"
    )
    if arguments.nnodes > 1 and not settings.beyond_loopback:
        raise ValueError(f"an instance on several machines (--nnodes) needs {SECRET_VARIABLE}")
    return settings


def install() -> None:
    """SGLang gives a back end neither its scheduler nor its requests, so the queues hand those over."""
    wrap(PrefillBootstrapQueue, "_init_kv_manager", _make_manager)
    wrap(DecodePreallocQueue, "_init_kv_manager", _make_manager)
    wrap(PrefillBootstrapQueue, "create_sender", _open_sender)
    wrap(DecodePreallocQueue, "_create_receiver_and_enqueue", _open_receiver)


def _open_sender(original: Callable[..., None], queue: Any, req: Any, num_kv_heads: int) -> None:
    original(queue, req, num_kv_heads)
    if isinstance(req.disagg_kv_sender, Sender):
        req.disagg_kv_sender.open(req)


def _open_receiver(original: Callable[..., Any], queue: Any, req: Any, is_rebootstrap: bool = False) -> Any:
    entry = original(queue, req, is_rebootstrap)
    if isinstance(entry.kv_receiver, Receiver):  # health checks have a fake one
        entry.kv_receiver.open(req, recomputed=is_rebootstrap)
    return entry


def _note_weights(weights: Weights, original: Callable[..., Any], batch: Any, *arguments: Any, **keywords: Any) -> Any:
    """A request can wait through an update and a flush, so its weights are those under which it runs."""
    if not all(req.skip_radix_cache_insert for req in batch.reqs):
        weights.refresh()
    return original(batch, *arguments, **keywords)


def _guard_radix_cache(queue: Any, pool: KVPool) -> None:
    """Decode's radix cache shares whole pages, so a request must hold none that its transfer leaves unwritten."""
    if STATE in pool.block_rows:
        wrap(decode, "match_kv_cache", _match_less_than_all)
    if WINDOW in pool.block_rows:
        window = pool.spec.group(WINDOW).tokens
        if not 1 < pool.block_rows[WINDOW] <= window:
            raise ValueError(
                f"with a sliding window, kvferry supports --disaggregation-decode-enable-radix-cache only if "
                f"--page-size is from 2 to {window}: decode would cache window pages that it never received"
            )
        wrap(queue, "_keep_insert_boundary", _no_page_before_window)


def _no_page_before_window(original: Callable[[], bool]) -> bool:
    """Decode would allocate that page, which prefill does not send, and give it to a later and shorter prompt."""
    return False


def _match_less_than_all(
    original: Callable[..., Any], req: Any, cache: Any, tokens: Any, *, max_prefix_len: int | None, **keywords: Any
) -> Any:
    """Decode never copies a hit's recurrent state to the request, and a receive that lacks no token fetches none."""
    most = len(tokens) - 1 if max_prefix_len is None else min(max_prefix_len, len(tokens) - 1)
    return original(req, cache, tokens, max_prefix_len=most, **keywords)


def _make_manager(original: Callable[[Any], Any], queue: Any) -> Manager:
    kv_args, scheduler, rank = original(queue).kv_args, queue.scheduler, own_rank()
    settings = check(scheduler.server_args)
    state_groups = [_STATE_GROUPS.get(kind.value, kind.value) for kind in kv_args.state_types]
    pool = _read_pool(scheduler, kv_args, state_groups, Shard(rank.number, rank.size), settings)
    engine = join(settings, pool, rank)
    manager = Manager(
        engine=engine,
        rank=rank,
        replicas=context.get_parallel().num_dp_ranks,
        page_tokens=kv_args.page_size,
        state_groups=state_groups,
        handoffs=Handoffs(queue.metadata_buffers),
        weights=watch_weights(scheduler, engine, rank),
        routes=Routes(beyond_loopback=settings.beyond_loopback),
        timeout_s=settings.engine["timeout_s"],
        record_metrics=publish_metrics(engine, rank),
        kv_args=kv_args,
    )
    if isinstance(queue, DecodePreallocQueue) and context.get_disagg().disaggregation_decode_enable_radix_cache:
        _guard_radix_cache(queue, pool)
    if isinstance(queue, PrefillBootstrapQueue):
        wrap(scheduler, "run_batch", partial(_note_weights, manager.weights))
    if rank.number == 0:
        if isinstance(queue, PrefillBootstrapQueue):
            _register(manager)
        log.info("kvferry verifies this instance's transfers, at %s, for %s", engine.address, pool.spec.model)
    return manager


def _read_pool(scheduler: Any, kv_args: Any, state_groups: list[str], shard: Shard, settings: EngineSettings) -> KVPool:
    layout = read_layout(scheduler, shard)
    layout.require_all([(FULL, kv_args.kv_data_ptrs), *zip(state_groups, kv_args.state_data_ptrs, strict=True)])
    device = torch.device("cpu") if scheduler.device == "cpu" else torch.device("cuda", kv_args.gpu_id)
    return layout.pool(layout.spec(*identify(scheduler, settings.weights, SETTINGS_VARIABLE)), device)


def _register(manager: Manager) -> None:
    engine, serving, parallel = manager.engine, context.get_serving(), context.get_parallel()
    host = NetworkAddress.parse(parallel.dist_init_addr).host if parallel.nnodes > 1 else serving.host
    server = Tcp(_LOOPBACK.get(host, host), context.get_disagg().disaggregation_bootstrap_port)
    assert engine.incarnation is not None
    replica = Replica(manager.rank.replica, manager.replicas, engine.address, engine.incarnation, serving.port)
    register(server, replica, manager.timeout_s)
