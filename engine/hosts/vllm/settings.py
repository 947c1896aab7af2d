"""The connector's settings, from `kv_connector_extra_config` and the environment."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Self

from kvferry.engine.hosts.common.settings import EngineSettings
from kvferry.engine.hosts.vllm.tiers import KEYS, Tiers
from kvferry.engine.layout.spec import CacheSpec


@dataclass(frozen=True)
class Settings:
    produces: bool
    consumes: bool
    stream: bool
    engine: EngineSettings
    tiers: Tiers

    @classmethod
    def read(cls, transfer_config: Any) -> Self:
        """From vLLM's `KVTransferConfig`. Raises ValueError for a setting that is unknown or wrong."""
        extra, role = transfer_config.kv_connector_extra_config, transfer_config.kv_role
        host = os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST") or "127.0.0.1"
        engine = EngineSettings.read(extra, "kv_connector_extra_config", lambda _: host, ("stream", *KEYS))
        if not isinstance(stream := extra.get("stream", False), bool):
            raise ValueError(f"stream must be true or false, not {stream!r}")
        tiers = Tiers.read(extra, beyond_loopback=engine.beyond_loopback)
        if tiers.used and role == "kv_producer":
            raise ValueError('stores and sharing need "kv_role": "kv_both": vLLM makes loads safe only on a consumer')
        if tiers.used and transfer_config.kv_load_failure_policy != "recompute":
            raise ValueError(
                'stores and sharing need "kv_load_failure_policy": "recompute", '
                "or a prefix that is evicted between its match and its load would fail the request"
            )
        return cls(role != "kv_consumer", role != "kv_producer", stream, engine, tiers)


def check_instance(config: Any) -> None:
    """Raises ValueError for a `VllmConfig` under which no cache could be transferred."""
    parallel, scheduler = config.parallel_config, str(config.scheduler_config.scheduler_cls)
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise ValueError("kvferry does not support context parallelism: a rank must hold all tokens of its heads")
    if parallel.distributed_executor_backend == "external_launcher":
        raise ValueError("kvferry does not support the external launcher, which gives each rank its own scheduler")
    if "PrefixLM" in scheduler or "Diffusion" in scheduler:
        raise ValueError(f"kvferry does not support {scheduler}, under which a token's KV depends on later tokens")


def check_sleep(config: Any, settings: Settings) -> None:
    """vLLM releases a sleeping cache's memory with no step in which the workers could stop sharing it."""
    if settings.tiers.share and getattr(config.model_config, "enable_sleep_mode", False):
        raise ValueError("an instance with --enable-sleep-mode can't share its cache")


def check_tiers(config: Any, spec: CacheSpec) -> None:
    """Raises ValueError if this cache can't be saved or shared under this `VllmConfig`."""
    if spec.resume.one_position and not config.cache_config.enable_prefix_caching:
        raise ValueError("stores and sharing need --enable-prefix-caching, or vLLM keeps no recurrent state to save")
    # Up to 0.34, vLLM takes a block for common to all requests if it has as many references, and a save holds one.
    if not spec.resume.grows and not getattr(config.model_config, "disable_cascade_attn", True):
        raise ValueError("windows and recurrent state can't be saved or shared with cascade attention on")
