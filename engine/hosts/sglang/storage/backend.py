"""The class that SGLang's `dynamic` storage back end loads, once in each scheduler."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import sglang
import torch
from sglang.srt import runtime_context as context
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.environ import envs
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolTransferResult

from kvferry.engine.hosts.sglang.scheduler import identify, own_rank, publish_metrics, read_layout, watch_weights, wrap
from kvferry.engine.hosts.sglang.storage.pages import Pages
from kvferry.engine.hosts.sglang.storage.pools import read_pools
from kvferry.engine.hosts.sglang.storage.settings import SOURCE, StorageSettings
from kvferry.engine.hosts.sglang.storage.support import check_storage
from kvferry.engine.hosts.sglang.support import check_release
from kvferry.engine.layout.shard import Shard

log = logging.getLogger("kvferry")


class Storage(HiCacheStorage):  # type: ignore[misc]
    def __init__(self, config: Any, _: object) -> None:
        """SGLang gives it neither the model nor the scheduler, so it opens later in the scheduler's start-up."""
        check_release(sglang.__version__)
        if context.get_memory().hicache_storage_backend is None:
            raise ValueError("kvferry's storage must see every change of weights, so it can't join a running server")
        if envs.SGLANG_RUST_SERVER.get():
            raise ValueError("kvferry does not support SGLang's Rust server (SGLANG_RUST_SERVER)")
        check_storage(resolved_view(context.get_server_args()))
        self._settings = StorageSettings.read(config.extra_config)
        self._pages: dict[str, Pages] = {}
        self._paused = False
        config.extra_config["interface_v1"] = 1  # or SGLang copies each page, and calls `batch_get`
        wrap(Scheduler, "init_weight_updater", self._open)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if self._pages:
            raise ValueError(f"kvferry's storage does not support the late host pool {host_pool_name!r}")
        super().register_mem_host_pool_v2(host_pool, str(host_pool_name))

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return self._pages["kv"].count(keys, _before(extra_info))

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._pages["kv"].move(keys, host_indices, _before(extra_info), save=False)

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._pages["kv"].move(keys, host_indices, _before(extra_info), save=True)

    def batch_exists_v2(self, keys: list[str], pool_transfers: list[Any], extra_info: Any = None) -> Any:
        (window,) = pool_transfers
        if window.hit_policy != PoolHitPolicy.TRAILING_PAGES:
            raise ValueError(f"kvferry's storage does not support {window.hit_policy} for the pool {window.name!r}")
        held = self.batch_exists(keys, extra_info)
        end = self._pages[window.name].window_end(keys[:held], len(window.keys))
        return PoolTransferResult(end, {"kv": held, window.name: end}, restorable_prefix_pages=[end])

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {
            each.name: self._pages[each.name].move_each(each.keys, each.host_indices, save=False) for each in transfers
        }

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {
            each.name: self._pages[each.name].move_each(each.keys, each.host_indices, save=True) for each in transfers
        }

    def clear(self) -> None:
        self._pages["kv"].clear()

    def _unused(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("kvferry's storage reads and writes pages only in SGLang's host pools")

    get = batch_get = set = batch_set = exists = _unused

    def _open(self, original: Callable[[Any], None], scheduler: Any) -> None:
        rank, cache = own_rank(), scheduler.tree_cache
        if (kind := type(cache).__name__) != "UnifiedRadixCache":
            raise ValueError(f"kvferry's storage does not support SGLang's {kind}")
        layout = read_layout(scheduler, Shard(rank.number, rank.size))
        weights, numerics = identify(scheduler, self._settings.weights, SOURCE)
        for name, pool in read_pools(self.registered_pools, layout, weights, numerics).items():
            self._pages[name] = Pages(pool, self._settings)
            publish_metrics(self._pages[name].engine, rank)
        self._weights = watch_weights(scheduler, self._pages["kv"].engine, rank)
        # A checkpoint is named by samples. Only a latent cache is shared between shardings, whose digests differ.
        latent = all(buffer.name.endswith(".latent") for buffer in layout.buffers)
        self._by_values = self._settings.weights is None and not latent
        # These are the two ways in which KV enters the radix cache.
        wrap(cache, "prefetch_from_storage", self._name_weights_first)
        wrap(scheduler, "run_batch", self._name_weights_first)
        wrap(cache, "get_prefix_hash_values", partial(_with_own_keys, cache))
        cache.hicache_storage_pass_prefix_keys = True
        if rank.number == 0:
            log.info("kvferry verifies the pages that this instance stores, for %s", weights)
        original(scheduler)

    def _name_weights_first(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """A page does not say which weights made it, so storage pauses while the radix cache may hold two kinds."""
        self._weights.refresh()
        was_paused, self._paused = self._paused, self._weights.mixed
        if self._paused and not was_paused:
            log.warning("kvferry's storage is paused: the radix cache has KV of earlier weights. Call /flush_cache")
        model = None if self._paused else self._pages["kv"].engine.pool.spec.model
        for pages in self._pages.values():
            pages.use_weights(model, self._weights.values if self._by_values else b"")
        return original(*arguments, **keywords)


def _with_own_keys(cache: Any, original: Callable[[Any], list[str]], node: Any) -> list[str]:
    """A lookup goes on from a node's last page, but SGLang would pass only the keys of the node's ancestors."""
    return [*original(node), *cache.tree_core.get_hash_values(node)]


def _before(extra_info: Any) -> list[str]:
    return (extra_info and extra_info.prefix_keys) or []
