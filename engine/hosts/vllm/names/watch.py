"""Notices when vLLM changes weights in place, of which it tells a connector nothing."""

from __future__ import annotations

import functools
import inspect
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from kvferry.engine.hosts.common.checkpoints import Checkpoint
from kvferry.engine.hosts.common.weights import RankDigest, WeightNames
from kvferry.engine.hosts.vllm.names.adapters import digest_adapter
from kvferry.engine.hosts.vllm.names.identity import checkpoint_of
from kvferry.engine.hosts.vllm.names.salts import Salts
from kvferry.engine.hosts.vllm.names.weights import digest_rank

# Calls to the workers. Any that is not listed may write the weights, since a worker extension can add its own.
_HARMLESS = frozenset(
    {
        *("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch"),
        *("add_lora", "remove_lora", "pin_lora", "list_loras", "reset_encoder_cache", "reset_mm_cache"),
        *("check_health", "get_supported_tasks", "get_encoder_timing_stats", "profile", "shutdown"),
        *("release_late_interaction_query_cache", "init_weight_transfer_engine", "shutdown_weight_transfer_engine"),
    }
)
_PAUSES = frozenset({"synchronize_device", "sleep", "wake_up", "discard"})


def calling(kind: type) -> Any:
    """The nearest object of this class whose method is on the call stack, or None.

    vLLM hands a connector neither its engine core nor its worker, but each of them calls it at start-up.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(owner := frame.f_locals.get("self"), kind):
            return owner
        frame = frame.f_back
    return None


class WeightWatch:
    """Sees every call that one `EngineCore` makes to its workers, and digests the weights again after a suspect one.

    A pause, a reset and a new weight version are suspect too, for a trainer that shares the weights' memory.
    """

    def __init__(self, core: Any, name: str, salts: Salts) -> None:
        self._core = weakref.proxy(core)
        self._salts = salts
        self._call = core.model_executor.collective_rpc
        self._names = WeightNames(name, self._checkpoint(), self._digests())
        self._name = name
        self._version = core.get_weight_version()
        self._suspect = False
        core.model_executor.collective_rpc = self._watched_call
        core.reset_prefix_cache = self._suspecting(core.reset_prefix_cache)
        core.resume_scheduler = self._suspecting(core.resume_scheduler)

    def name(self) -> str:
        """The name of the weights that the workers hold now. It is cheap unless they are suspect."""
        if (version := self._core.get_weight_version()) != self._version:
            self._version = version
            self._written()
        if self._suspect and not self._core.model_executor.is_sleeping:  # asleep, they may have no memory
            self._name = self._names.name(self._digests(), version)
            self._suspect = False
        return self._name

    def paused(self) -> bool:
        return bool(self._core.is_scheduler_paused())

    def _watched_call(
        self, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None, *more: Any, **options: Any
    ) -> Any:
        name = method if isinstance(method, str) else None
        if name not in _HARMLESS:  # all of this comes before the call, which may fail halfway
            self._bind_version()
            self._suspect = True
            if name not in _PAUSES:
                self._names.retire(self._version)
                self._written()
        result = self._call(method, timeout, args, kwargs, *more, **options)
        if name == "reset_encoder_cache":
            self._salts.encoder_cache_cleared()
        elif name == "add_lora":
            lora = args[0] if args else kwargs["lora_request"]  # the workers have just read the same files
            self._salts.adapters.loaded(lora, self._call(_digest_adapter_of_worker, None, (lora.lora_path,))[0])
        elif name == "remove_lora":
            self._salts.adapters.removed(args[0] if args else kwargs["lora_id"])
        elif name == "reload_weights" and (args[0] if args else (kwargs or {}).get("weights_iterator")) is None:
            self._names.reloaded(self._checkpoint(), self._digests())  # now, before the files or the weights change
        return result

    def _suspecting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._suspect = True
            return method(*args, **kwargs)

        return call

    def _bind_version(self) -> None:
        """A new version names the weights that were there when it was set, even if no request has run on them."""
        if not self._names.knows(self._core.get_weight_version()):
            self.name()

    def _written(self) -> None:
        self._suspect = True
        self._names.written(uuid.uuid4().hex)

    def _digests(self) -> list[RankDigest]:
        return list(self._call(digest_rank))

    def _checkpoint(self) -> Checkpoint:
        checkpoint: Checkpoint = self._call(_checkpoint_of_worker)[0]
        return checkpoint


def _digest_adapter_of_worker(_worker: Any, path: str) -> str | None:
    return digest_adapter(path)


def _checkpoint_of_worker(worker: Any) -> Checkpoint:
    return checkpoint_of(worker.vllm_config.model_config, worker.vllm_config.load_config.load_format)
