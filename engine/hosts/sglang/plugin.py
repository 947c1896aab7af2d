"""The entry point that SGLang runs in each of its processes, before it knows its arguments.

It only makes the name known. Torch, the engine and the hooks in the scheduler are loaded once the name is used.

SGLang goes on if a plugin or a hook fails. The name then has no meaning, so a server that asks for it can't start.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
from sglang.srt.disaggregation.utils import TransferBackend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

NAME = "kvferry"


def register() -> None:
    HookRegistry.register("sglang.srt.server_args.ServerArgs.check_server_args", _check_arguments, HookType.AFTER)
    HookRegistry.register("sglang.srt.disaggregation.utils.get_kv_class", _get_kv_class, HookType.AROUND)
    others = TransferBackend._missing_
    TransferBackend._missing_ = staticmethod(lambda value: _add_member() if value == NAME else others(value))
    add_disagg_transfer_backend_choices([NAME])


def _backend() -> Any:
    import_module("kvferry.engine.hosts.sglang.support").check_release(import_module("sglang").__version__)
    return import_module("kvferry.engine.hosts.sglang.transfer.backend")


def _check_arguments(_: None, server_args: Any) -> None:
    if getattr(server_args, "disaggregation_transfer_backend", None) == NAME:
        _backend().check(server_args)
    if getattr(server_args, "hicache_storage_backend", None) == "dynamic" and not server_args.enable_hierarchical_cache:
        _refuse_unused_storage(server_args.hicache_storage_backend_extra_config)


def _refuse_unused_storage(extra_config: str | None) -> None:
    """SGLang would start without loading the back end, and say nothing."""
    controller = import_module("sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller").HybridCacheController
    if str(controller.parse_storage_backend_extra_config(extra_config)[0].get("module_path")).startswith(f"{NAME}."):
        raise ValueError("kvferry's storage needs --enable-hierarchical-cache")


def _add_member() -> Any:
    """SGLang has no registry of back ends, only this enum. A scheduler looks the name up before it makes its queues."""
    _backend().install()
    member = object.__new__(TransferBackend)
    member._name_, member._value_ = NAME.upper(), NAME
    TransferBackend._value2member_map_[NAME] = member
    return member


def _get_kv_class(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
    if getattr(transfer_backend, "value", None) != NAME:
        return original(transfer_backend, class_type)
    return _backend().CLASSES[class_type]
