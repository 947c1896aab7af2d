"""vLLM's connector hooks, each passed to the scheduler half or the worker half."""

from __future__ import annotations

import logging
import sys
from dataclasses import dataclass
from typing import Any

import torch
import vllm
from vllm.config import VllmConfig
from vllm.distributed.kv_events import BlockRemoved
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.platforms import current_platform
from vllm.v1.engine.core import EngineCore
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.worker.worker_base import WorkerBase

from kvferry.engine.hosts.common.ranks import WorkerRank
from kvferry.engine.hosts.vllm.commands import Ended, StepCommands
from kvferry.engine.hosts.vllm.front_end import watch_streams
from kvferry.engine.hosts.vllm.layout import layers
from kvferry.engine.hosts.vllm.names.identity import draft_of, numerics_of, weights_of
from kvferry.engine.hosts.vllm.names.salts import Salts, hashes_media
from kvferry.engine.hosts.vllm.names.watch import WeightWatch, calling
from kvferry.engine.hosts.vllm.names.weights import models_of
from kvferry.engine.hosts.vllm.prometheus import PromMetrics, Stats
from kvferry.engine.hosts.vllm.scheduler import Instance, SchedulerHalf
from kvferry.engine.hosts.vllm.scheduling.events import Removed
from kvferry.engine.hosts.vllm.settings import Settings, check_instance, check_sleep, check_tiers
from kvferry.engine.hosts.vllm.tiers import Tier
from kvferry.engine.hosts.vllm.versions import reader_for
from kvferry.engine.hosts.vllm.worker import WorkerHalf
from kvferry.engine.layout.spec import CacheSpec

_HIT_SOURCES = {Tier.MEMORY: CacheHitSource.HOST, Tier.PEERS: CacheHitSource.P2P}

log = init_logger("vllm.kvferry")


@dataclass
class Step(base.KVConnectorMetadata):  # type: ignore[misc]
    commands: StepCommands


@dataclass
class Answer(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    ended: Ended

    def aggregate(self, other: Answer) -> Answer:
        return Answer(self.ended + other.ended)


@dataclass
class Ready(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """What only the workers know, since they see the tensors and take the ports."""

    spec: dict[str, Any]
    address: str
    incarnation: str | None


class KVFerryConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """vLLM makes one in the scheduler and one in each worker.

    Every load is asynchronous, because vLLM caches the blocks of a synchronous one before a byte has arrived.
    """

    supports_transfer_polling = True
    supports_divergent_local_hybrid_hits = False
    _scheduler: SchedulerHalf

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm()
        check_instance(vllm_config)
        self._settings = Settings.read(vllm_config.kv_transfer_config)
        check_sleep(vllm_config, self._settings)
        self._reader = reader_for(vllm.__version__)
        self._block_tokens = [self._reader.block_tokens(group) for group in kv_cache_config.kv_cache_groups]
        self._worker: WorkerHalf | None = None
        self._bad_blocks: set[int] = set()

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        """Only 0.34 asks. Otherwise its own cache would give a request draft rows that were made for other tokens."""
        return True

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Ready]) -> None:
        config, ready = self._vllm_config, metadata[0, 0]
        spec, salts = CacheSpec.from_dict(ready.spec), Salts(hashes_media=hashes_media(config))
        instance = Instance(
            spec,
            ready.address,
            ready.incarnation,
            self._kv_transfer_config.engine_id,
            self._block_tokens,
            ranks=len(metadata),
            tp_size=config.parallel_config.tensor_parallel_size,
            lookahead=config.num_prefill_lookahead_tokens,
        )
        if (core := calling(EngineCore)) is None:
            log.warning("this scheduler has no EngineCore, so kvferry can't notice if the weights change")
        watch = WeightWatch(core, spec.model, salts) if core else None
        self._scheduler = SchedulerHalf(
            self._settings, instance, cache=self._kv_cache_manager, salts=salts, watch=watch
        )
        if core is not None:
            _watch_aborts(core, self._scheduler)
        # A load always brings the state, so it can go on from a hit in the attention layers alone. With more
        # than one token of lookahead, vLLM's search for such a hit runs past the end of a request's hashes.
        self.supports_divergent_local_hybrid_hits = spec.kinds <= {"full", "opaque", "state"} and instance.lookahead < 2
        log.info("kvferry listens at %s for %s, packed as %s", ready.address, spec.model, spec.encoding)

    def on_new_request(self, request: Any) -> None:
        if not isinstance(request.kv_transfer_params, dict):  # vllm_xargs can set any value, and vLLM calls its `get`
            request.kv_transfer_params = None
        self._scheduler.added(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids() if num_external_tokens else (), num_external_tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """None, so that vLLM zeroes a load's blocks wherever it zeroes others.

        A load writes only its tokens' rows. Where layers of several dtypes share blocks, the rest could read as NaN,
        which attention's weight of 0 can't hide. A load's copies wait for the zeroing.
        """
        return ()

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        source = _HIT_SOURCES.get(self._scheduler.tier_of_load(request), CacheHitSource.DISK)
        return {source: num_external_tokens} if num_external_tokens else {}

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        preempted = scheduler_output.preempted_req_ids or ()
        return Step(self._scheduler.take_commands(scheduler_output.num_scheduled_tokens, preempted))

    def update_connector_output(self, connector_output: Any) -> None:
        answer = connector_output.kv_connector_worker_meta
        self._scheduler.reported(connector_output.finished_sending or (), answer.ended if answer else Ended())

    def take_events(self) -> list[Any]:
        events = self._scheduler.take_events()
        return [BlockRemoved(**event._asdict()) if isinstance(event, Removed) else event for event in events]

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_commands()

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finished(request, block_ids)

    def reset_cache(self) -> bool:
        """The stores stay, because each of their entries is named by the weights that made it."""
        return True

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, tp, pp = self._vllm_config, get_tp_group(), get_pp_group()
        rank = pp.rank_in_group * tp.world_size + tp.rank_in_group
        worker_rank = WorkerRank(
            rank, pp.world_size * tp.world_size, config.parallel_config.data_parallel_index, _gather
        )
        models, load_format = (
            models_of(worker) if (worker := calling(WorkerBase)) else [],
            config.load_config.load_format,
        )
        platform = layers.Platform(
            current_platform.fp8_dtype(), layers.heads_of_layers(models), mamba_utils.is_conv_state_dim_first()
        )
        held = layers.read_layers(self._reader, config, self._kv_cache_config, kv_caches, platform)
        weights = self._settings.engine.weights
        if weights is None and rank == 0:
            weights = weights_of(config.model_config, load_format)
        drafts = _gather(draft_of(config, load_format) if len(models) > 1 else None)
        every_layer = [layer for own in _gather([each.layer for each in held]) for layer in own]
        spec = layers.whole_spec(_gather(weights)[0], numerics_of(config.model_config, drafts[-1]), every_layer)
        if self._settings.tiers.used:
            check_tiers(config, spec)
        pool = layers.wrap_layers(spec, held, tp.rank_in_group, tp.world_size)
        self._worker = WorkerHalf(self._settings, pool, worker_rank, self._block_tokens)

    def get_handshake_metadata(self) -> Ready:
        engine = self._half.engine
        return Ready(engine.pool.spec.to_dict(), engine.address, engine.incarnation)

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        """Both model runners call this on each step, before they queue its forward pass."""
        self._half.before_forward(kv_connector_metadata.commands)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._half.after_forward(self._get_connector_metadata().commands)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """No forward pass waits for a load."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """Blocks are sent after their step, with all of their layers."""

    def wait_for_save(self) -> None:
        """vLLM keeps the blocks of a send until it is reported."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        progress = self._half.poll()
        self._bad_blocks |= progress.bad_blocks
        return base.KVConnectorTransferResults(progress.handed_over, progress.loaded, progress.failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def build_connector_worker_meta(self) -> Answer | None:
        return Answer(ended) if (ended := self._half.take_ended()) else None

    def get_kv_connector_stats(self) -> Stats | None:
        samples = self._worker and self._worker.meter.take()
        return Stats({"samples": samples}) if samples else None

    def shutdown(self) -> None:
        if self._worker is not None:
            self._worker.engine.close()
        elif hasattr(self, "_scheduler"):
            self._scheduler.close()

    @property
    def _half(self) -> WorkerHalf:
        assert self._worker is not None, "vLLM registers its caches before the first step"
        return self._worker

    # In the API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {"samples": []})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: dict[int, list[object]]
    ) -> PromMetrics:
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def check_early(module_path: str) -> None:
    """vLLM first asks for the connector's class as it checks its own configuration, before it loads a model."""
    config = calling(VllmConfig)
    if config is not None and config.kv_transfer_config.kv_connector_module_path == module_path:
        check_sleep(config, Settings.read(config.kv_transfer_config))
        check_instance(config)
    if serving := sys.modules.get("vllm.entrypoints.generate.base.serving"):  # so this is the API server
        watch_streams(serving.GenerateBaseServing)


def _watch_aborts(core: Any, scheduler: SchedulerHalf) -> None:
    """vLLM ignores the abort of a request that has ended. Its client has gone without the ticket."""
    abort_requests = core.abort_requests

    def abort(request_ids: list[str]) -> None:
        abort_requests(request_ids)
        scheduler.abandoned(request_ids)

    core.abort_requests = abort


def _log_as_vllm() -> None:
    """Unless the user has set it up, kvferry's log goes where vLLM's does."""
    if not (ours := logging.getLogger("kvferry")).hasHandlers():
        for handler in logging.getLogger("vllm").handlers:
            ours.addHandler(handler)


def _gather(value: Any) -> list[Any]:
    """One value from each rank of this data-parallel replica, stage by stage, over vLLM's own process groups."""
    values = [value]
    for group in get_tp_group(), get_pp_group():
        if group.world_size > 1:
            parts: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(parts, values, group=group.cpu_group)
            values = [each for part in parts for each in part]
    return values
