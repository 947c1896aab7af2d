"""vLLM's connector hooks, each passed to the scheduler half or the worker half."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.engine.core import EngineCore
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.worker.worker_base import WorkerBase

from kvferry.engine.hosts.vllm import layout
from kvferry.engine.hosts.vllm.commands import StepCommands
from kvferry.engine.hosts.vllm.names.identity import numerics_of, weights_of
from kvferry.engine.hosts.vllm.names.salts import Salts, hashes_media
from kvferry.engine.hosts.vllm.names.watch import WeightWatch, calling
from kvferry.engine.hosts.vllm.names.weights import models_of
from kvferry.engine.hosts.vllm.prometheus import PromMetrics, Stats
from kvferry.engine.hosts.vllm.scheduler import SchedulerHalf
from kvferry.engine.hosts.vllm.settings import Settings
from kvferry.engine.hosts.vllm.worker import WorkerHalf, WorkerRank
from kvferry.engine.layout.spec import CacheSpec

log = init_logger("vllm.kvferry")


@dataclass
class Step(base.KVConnectorMetadata):  # type: ignore[misc]
    commands: StepCommands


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

    _scheduler: SchedulerHalf

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm()
        layout.check_parallelism(vllm_config.parallel_config)
        self._settings = Settings.read(vllm_config.kv_transfer_config)
        self._block_tokens = [group.kv_cache_spec.block_size for group in kv_cache_config.kv_cache_groups]
        self._worker: WorkerHalf | None = None
        self._bad_blocks: set[int] = set()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Ready]) -> None:
        ready, engine_id = metadata[0, 0], self._kv_transfer_config.engine_id
        spec = CacheSpec.from_dict(ready.spec)
        salts = Salts(hashes_media=hashes_media(self._vllm_config))
        if (core := calling(EngineCore)) is None:
            log.warning("this scheduler has no EngineCore, so kvferry can't notice if the weights change")
        self._scheduler = SchedulerHalf(
            self._settings,
            spec,
            ready.address,
            ready.incarnation,
            engine_id,
            self._block_tokens,
            cache=self._kv_cache_manager,
            salts=salts,
            watch=WeightWatch(core, spec.model, salts) if core else None,
        )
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
        source = CacheHitSource.DISK if self._scheduler.loads_from_store(request) else CacheHitSource.P2P
        return {source: num_external_tokens} if num_external_tokens else {}

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return Step(self._scheduler.take_commands(scheduler_output.num_scheduled_tokens))

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_commands()

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finished(request, block_ids)

    def reset_cache(self) -> bool:
        """The store stays, because each of its entries is named by the weights that made it."""
        return True

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, tp, pp = self._vllm_config, get_tp_group(), get_pp_group()
        rank = pp.rank_in_group * tp.world_size + tp.rank_in_group
        worker_rank = WorkerRank(
            rank, pp.world_size * tp.world_size, config.parallel_config.data_parallel_index, _gather
        )
        worker = calling(WorkerBase)
        heads = layout.heads_of_layers(models_of(worker) if worker else [])
        platform = layout.Platform(current_platform.fp8_dtype(), heads)
        parts = layout.read_layers(config, self._kv_cache_config, kv_caches, platform)
        weights = self._settings.weights
        if weights is None and rank == 0:
            weights = weights_of(config.model_config, config.load_config.load_format)
        layers = [layer for held in _gather([part.layer for part in parts]) for layer in held]
        spec = layout.whole_spec(_gather(weights)[0], numerics_of(config.model_config), layers)
        pool = layout.wrap_layers(spec, parts, tp.rank_in_group, tp.world_size)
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
        """Blocks are sent when their request has ended."""

    def wait_for_save(self) -> None:
        """vLLM keeps the blocks of a send until it is reported."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        progress = self._half.poll()
        self._bad_blocks |= progress.bad_blocks
        return base.KVConnectorTransferResults(progress.handed_over, progress.loaded, progress.failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def get_kv_connector_stats(self) -> Stats | None:
        samples = self._worker and self._worker.meter.take()
        return Stats({"samples": samples}) if samples else None

    def shutdown(self) -> None:
        if self._worker is not None:
            self._worker.engine.close()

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
