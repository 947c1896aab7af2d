"""The connector's settings, from `kv_connector_extra_config` and the environment."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, cast

from kvferry.engine.api.options import Keywords, Options
from kvferry.engine.layout.checks import require_int
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.sources.disk.store import DiskStore
from kvferry.transport.address import Tcp
from kvferry.transport.faults import FaultPlan

SECRET_VARIABLE = "KVFERRY_SECRET"

_ENGINE_KEYS = "transport", "kernels", "readback", "timeout_s", "lease_s", "max_repairs", "chunk_bytes", "insecure"
_TEXT_KEYS = "host", "weights", "secret_file", "store_path"
_KEYS = (*_TEXT_KEYS, "port", "stream", "store_max_bytes", "faults", *_ENGINE_KEYS)


@dataclass(frozen=True)
class Settings:
    produces: bool
    consumes: bool
    host: str
    port: int
    stream: bool
    weights: str | None
    store_path: str | None
    store_max_bytes: int
    engine: Keywords = field(repr=False)

    @classmethod
    def read(cls, transfer_config: Any) -> Self:
        """From vLLM's `KVTransferConfig`. Raises ValueError for a setting that is unknown or wrong."""
        extra = transfer_config.kv_connector_extra_config
        if "secret" in extra:
            raise ValueError(f"other users can read a command line: set {SECRET_VARIABLE} or secret_file, not secret")
        if unknown := sorted(set(extra) - set(_KEYS)):
            close = "".join(f" Did you mean {key!r}?" for key in difflib.get_close_matches(str(unknown[0]), _KEYS, 1))
            raise ValueError(f"kv_connector_extra_config has unknown keys {unknown}.{close} It takes {sorted(_KEYS)}")
        for key in _TEXT_KEYS:
            if key in extra and not (isinstance(extra[key], str) and extra[key]):
                raise ValueError(f"{key} must be a string that is not empty, not {extra[key]!r}")
        require_int("port", extra.get("port", 0), 0)
        if not isinstance(extra.get("stream", False), bool):
            raise ValueError(f"stream must be true or false, not {extra['stream']!r}")
        if "store_path" in extra or "store_max_bytes" in extra:
            _check_store(extra, transfer_config)
        engine = {key: extra[key] for key in _ENGINE_KEYS if key in extra}
        engine |= {"secret": _secret(extra.get("secret_file")), "faults": _faults(extra.get("faults"))}
        options = Options(**engine)
        host = extra.get("host") or os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST") or "127.0.0.1"
        _check_host(Tcp(host, 0), guarded=options.guarded)
        return cls(
            produces=transfer_config.kv_role != "kv_consumer",
            consumes=transfer_config.kv_role != "kv_producer",
            host=host,
            port=extra.get("port", 0),
            stream=extra.get("stream", False),
            weights=extra.get("weights"),
            store_path=extra.get("store_path"),
            store_max_bytes=extra.get("store_max_bytes", 0),
            engine=cast(Keywords, engine),
        )

    @property
    def beyond_loopback(self) -> bool:
        """Whether a request may name a peer on another machine."""
        return self.engine.get("secret") is not None or self.engine.get("insecure", False)

    def ports(self, slot: int) -> tuple[int, int]:
        """The control and data ports of the instance's n-th worker, or zeros for any free ones."""
        if not self.port:
            return 0, 0
        if (control := self.port + 2 * slot) >= 65535:
            raise ValueError(f"port {self.port} is too high: worker {slot} needs ports {control} and {control + 1}")
        return control, control + 1

    def open_store(self, spec: CacheSpec) -> DiskStore:
        assert self.store_path is not None
        return DiskStore(self.store_path, spec, max_bytes=self.store_max_bytes)


def check_instance(config: Any) -> None:
    """Raises ValueError for a `VllmConfig` under which no cache could be transferred."""
    parallel, scheduler = config.parallel_config, str(config.scheduler_config.scheduler_cls)
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise ValueError("kvferry does not support context parallelism: a rank must hold all tokens of its heads")
    if parallel.distributed_executor_backend == "external_launcher":
        raise ValueError("kvferry does not support the external launcher, which gives each rank its own scheduler")
    if "PrefixLM" in scheduler or "Diffusion" in scheduler:
        raise ValueError(f"kvferry does not support {scheduler}, under which a token's KV depends on later tokens")


def check_store(config: Any, spec: CacheSpec) -> None:
    """Raises ValueError if the store can't keep this cache under this `VllmConfig`."""
    if spec.resume.one_position and not config.cache_config.enable_prefix_caching:
        raise ValueError("the disk store needs --enable-prefix-caching, or vLLM keeps no recurrent state to save")
    # Up to 0.34, vLLM takes a block for common to all requests if it has as many references, and a save holds one.
    if not spec.resume.grows and not getattr(config.model_config, "disable_cascade_attn", True):
        raise ValueError("the disk store can't save windows or recurrent state with cascade attention on")


def _check_host(address: Tcp, *, guarded: bool) -> None:
    """Now, rather than when the weights have been loaded. The engine checks a name once it has resolved it."""
    if address.wildcard:
        raise ValueError(f"host must be an address that decode instances can dial, not {address.host}")
    if address.ip is not None and not address.loopback and not guarded:
        raise ValueError(f'host {address.host} is beyond loopback: set {SECRET_VARIABLE}, secret_file or "insecure"')


def _check_store(extra: Mapping[str, Any], transfer_config: Any) -> None:
    if "store_path" not in extra or "store_max_bytes" not in extra:
        raise ValueError("the disk store needs both store_path and store_max_bytes")
    require_int("store_max_bytes", extra["store_max_bytes"])
    if transfer_config.kv_role == "kv_producer":
        raise ValueError('the disk store needs "kv_role": "kv_both": vLLM makes loads safe only on a consumer')
    if transfer_config.kv_load_failure_policy != "recompute":
        raise ValueError(
            'the disk store needs "kv_load_failure_policy": "recompute", '
            "or a prefix that is evicted between its match and its load would fail the request"
        )


def _secret(path: str | None) -> str | None:
    if path is None:
        return os.environ.get(SECRET_VARIABLE) or None
    try:
        return Path(path).read_text().strip()
    except (OSError, UnicodeError) as error:
        raise ValueError(f"can't read secret_file {path!r}: {type(error).__name__}") from None


def _faults(arguments: Any) -> FaultPlan | None:
    try:
        return None if arguments is None else FaultPlan(**arguments)
    except (AttributeError, TypeError) as error:
        raise ValueError(f'faults holds arguments of FaultPlan, like {{"chances": {{"skip": 0.1}}}}: {error}') from None
