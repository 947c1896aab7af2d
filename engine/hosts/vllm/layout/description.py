"""What every release's description of a cache is read into."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from kvferry.engine.layout.resume import Kind

SPEC_FIELDS = {
    *("block_size", "num_kv_heads", "head_size", "head_size_v", "dtype", "kv_quant_mode", "cache_dtype_str"),
    *("max_tp_shards", "is_draft"),
    *("page_size_padded", "block_stride_alignment", "alignment"),  # they show in the tensor's strides
    "dcp_sharded",  # it means nothing without context parallelism
}
"""The fields of a spec that need no more thought, whatever the release and the back end."""


class LayerCache(NamedTuple):
    """Which rows vLLM keeps of a layer, as a `Group` would say it, and vLLM's own spec of their bytes.

    `fields` are those of the spec from which the first two were read.
    """

    kind: Kind
    tokens: int
    spec: Any
    fields: Collection[str] = ()


class Reader(Protocol):
    """A module that reads the cache groups of some releases."""

    def block_tokens(self, group: Any) -> int: ...

    def layer_cache(self, group: Any, name: str) -> LayerCache:
        """Raises ValueError for a cache that it does not know."""


def window_of(settings: Any) -> int:
    """A token attends to itself and to one less than the window before it."""
    return int(settings.sliding_window - 1 + settings.extra_retained_tokens)


def require_defaults(settings: Any, known: Collection[str]) -> None:
    """Any field of a dataclass that is not known must have its default."""
    for field in dataclasses.fields(settings):
        if field.name not in known and (value := getattr(settings, field.name)) != field.default:
            raise ValueError(f"its cache sets {field.name} to {value!r}, which kvferry does not understand")
