"""The back end's keys in SGLang's extra config, and the store that they name."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

import msgspec

from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.sources.disk.folder import Folder
from kvferry.engine.sources.disk.store import DiskStore
from kvferry.engine.sources.objects.store import ObjectStore

SOURCE = "--hicache-storage-backend-extra-config"

_SGLANG_KEYS = "backend_name", "module_path", "class_name", "interface_v1"
_SECRET = re.compile(r"secret|token$|password|(?<!access)_key$|access_key$", re.IGNORECASE)

_Text = Annotated[str, msgspec.Meta(min_length=1)]


class StorageSettings(msgspec.Struct, frozen=True):
    path: _Text | None = None
    max_bytes: Annotated[int, msgspec.Meta(gt=0)] | None = None
    url: _Text | None = None
    options: dict[str, Any] = {}
    weights: _Text | None = None
    timeout_s: Annotated[float, msgspec.Meta(gt=0)] = 30.0

    @classmethod
    def read(cls, extra_config: Mapping[str, Any]) -> Self:
        """Raises ValueError for a setting that is unknown or wrong."""
        given, keys = {k: v for k, v in extra_config.items() if k not in _SGLANG_KEYS}, sorted(cls.__struct_fields__)
        if unknown := sorted(set(given) - set(keys), key=str):
            close = "".join(f" Did you mean {key!r}?" for key in difflib.get_close_matches(str(unknown[0]), keys, 1))
            raise ValueError(f"{SOURCE} has unknown keys {unknown}.{close} kvferry takes {keys}")
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"{SOURCE}: {error}") from None

    def __post_init__(self) -> None:
        given = {name for name in ("path", "max_bytes", "url", "options") if getattr(self, name)}
        if given not in ({"path", "max_bytes"}, {"url"}, {"url", "options"}):
            raise ValueError(
                f"give path and max_bytes for a folder, or url and options for a bucket, not {sorted(given)}"
            )
        if _has_secret(self.options) or urlsplit(self.url or "").password:
            raise ValueError(
                "SGLang shows its arguments in its log and /server_info: put credentials in the environment"
            )

    def open(self, spec: CacheSpec) -> DiskStore | ObjectStore:
        if self.path is not None:
            return DiskStore(self.path, spec, max_bytes=self.max_bytes)
        assert self.url is not None
        return ObjectStore(self.url, spec, **self.options)


def _has_secret(options: object) -> bool:
    return isinstance(options, dict) and any(_SECRET.search(str(k)) or _has_secret(v) for k, v in options.items())


def empty(store: DiskStore | ObjectStore) -> None:
    """Remove the entries of every spec."""
    if isinstance(store, ObjectStore):
        store.prune(0)
    else:
        Folder(store.path, None).trim(0)
