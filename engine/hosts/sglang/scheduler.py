"""What the transfer and storage back ends both need of SGLang's scheduler process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

from kvferry.engine.api.blocking import BlockingEngine
from kvferry.engine.hosts.common.metrics import Meter, Series
from kvferry.engine.hosts.common.ranks import WorkerRank
from kvferry.engine.hosts.common.weights import digest_models
from kvferry.engine.hosts.sglang.identity import checkpoint_of, numerics_of, weights_of
from kvferry.engine.hosts.sglang.layout import Layout
from kvferry.engine.hosts.sglang.weights import Weights
from kvferry.engine.layout.shard import Shard

_WRITE_WEIGHTS = (
    "update_weights_from_disk",
    "update_weights_from_distributed",
    "update_weights_from_tensor",
    "update_weights_from_ipc",
    "begin_weight_update",
    "end_weight_update",
    "plugin_weight_update",
    "resume_memory_occupation",
    "check_weights",
)


def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """SGLang's own registry of hooks only logs one that it can't apply."""
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *arguments, **keywords: hook(original, *arguments, **keywords)))


def own_rank() -> WorkerRank:
    parallel = context.get_parallel()
    replica = parallel.attn_dp_rank if parallel.dp_size == 1 else parallel.dp_rank
    return WorkerRank(parallel.attn_tp_rank, parallel.attn_tp_size, replica, parallel.attn_tp_group.all_gather_object)


def read_layout(scheduler: Any, shard: Shard) -> Layout:
    allocator = scheduler.token_to_kv_pool_allocator
    windows = kv_storage_of(scheduler.req_to_token_pool, allocator).retained_window_lengths()
    return Layout(allocator.get_kvcache(), scheduler.model_config, shard, max(windows.values(), default=None))


def identify(scheduler: Any, weights: str | None, source: str) -> tuple[str, dict[str, object]]:
    """The name of the weights, and the numerics. `source` says where users can give that name."""
    config, model = scheduler.model_config, context.get_model()
    if not (weights := weights or weights_of(config.model_path, config.revision, model.load_format)):
        raise ValueError(
            f"can't tell which revision of the weights {config.model_path!r} holds: "
            f'name it in {source}, like {{"weights": "llama-3-8b@r1"}}'
        )
    return weights, numerics_of(config, model)


def watch_weights(scheduler: Any, engine: BlockingEngine, rank: WorkerRank) -> Weights:
    runner, config = scheduler.tp_worker.model_runner, scheduler.model_config
    weights = Weights(
        engine,
        checkpoint_of(config.model_path, config.revision, context.get_model().load_format),
        lambda: digest_models([runner.model], experts_move=resolved_view(scheduler.server_args).enable_eplb),
        rank.gather,
        lambda: context.get_serving().weight_version,
        caches=not context.get_memory().disable_radix_cache,
    )

    def write(name: str, original: Callable[[Any, Any], Any], updater: Any, request: Any) -> Any:
        if _spares_weights(name, request):
            return original(updater, request)
        weights.changing()
        result = original(updater, request)
        if name == "update_weights_from_disk" and result.success:
            load_format = request.load_format or context.get_model().load_format
            weights.reloaded(checkpoint_of(request.model_path, config.revision, load_format))
        # A session may take hundreds of calls, and weights that are released can't be read.
        if updater._session is None and "weights" not in updater.offload_tags:  # noqa: SLF001
            weights.rename()
        return result

    def reset(original: Callable[[], None]) -> None:
        original()
        weights.flushed()

    for name in _WRITE_WEIGHTS:
        wrap(SchedulerWeightUpdaterManager, name, partial(write, name))
    wrap(scheduler.tree_cache, "reset", reset)
    return weights


def _spares_weights(name: str, request: Any) -> bool:
    if name == "resume_memory_occupation":
        return bool(request.tags) and "weights" not in request.tags
    return name == "check_weights" and request.action != "reset_tensors"


def publish_metrics(engine: BlockingEngine, rank: WorkerRank) -> Callable[[int], None]:
    """SGLang's /metrics adds up the series of all its processes.

    Call the result after starting a transfer, with 0, or with the tokens of a request that failed without one.
    """
    if not context.get_observability().enable_metrics:
        return lambda _: None
    (series, values, lock), meter = _series(rank.replica), Meter(engine, leads=rank.number == 0)

    def record(refused_tokens: int) -> None:
        with lock:
            meter.changed(refused_tokens)
            series.record(values, meter.take(), meter)

    engine.observe(lambda _: record(0))
    return record


@cache
def _series(replica: int) -> tuple[Series, list[object], threading.Lock]:
    """A process can register a metric only once, however many engines it has."""
    client = import_module("prometheus_client")
    labels = {
        "model_name": context.get_serving().served_model_name,
        "engine_type": context.get_disagg().disaggregation_mode.replace("null", "unified"),
        "dp_rank": replica,
    } | (context.get_observability().extra_metric_labels or {})
    classes = {"counter": client.Counter, "gauge": client.Gauge, "histogram": client.Histogram}
    series = Series("sglang", list(labels), classes)
    series.start(values := list(labels.values()))
    return series, values, threading.Lock()
