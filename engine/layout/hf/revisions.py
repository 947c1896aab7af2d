"""What a model's class changes in its list of layer types, whether the config or a schedule gave that list."""

from __future__ import annotations

from collections.abc import Callable

from kvferry.engine.layout.hf import schedules
from kvferry.engine.layout.hf.fields import Fields, unknown
from kvferry.engine.layout.hf.schedules import EMBEDDING, FULL, INDEX_ONLY, INDEXED, LINEAR, UNCACHED, per_layer

Revision = Callable[[Fields, list[str]], list[str]]


def none(config: Fields, kinds: list[str]) -> list[str]:
    return kinds


def shared_indexes(config: Fields, kinds: list[str]) -> list[str]:
    """A sparse layer that reuses an earlier layer's choice of tokens keeps no index."""
    owned = zip(kinds, _own_indexes(config), strict=True)
    return [FULL if kind == INDEXED and not own else kind for kind, own in owned]


def glm5_next(config: Fields, kinds: list[str]) -> list[str]:
    return shared_indexes(config, _all_indexed(kinds))


def mistral_large4(config: Fields, kinds: list[str]) -> list[str]:
    """A layer may read an earlier one's latent. If it has its own and uses no RoPE, that has no rotary key."""
    borrowing = {INDEXED: INDEX_ONLY, FULL: UNCACHED}
    shares = config.get("kv_source_layers") is not None
    sources = per_layer(config, "kv_source_layers") if shares else range(len(kinds))
    layers = zip(shared_indexes(config, kinds), sources, schedules.has_rope(config), strict=True)
    return [
        borrowing.get(kind, kind) if source != n else kind if rotary else kind + schedules.ROPELESS
        for n, (kind, source, rotary) in enumerate(layers)
    ]


def qwen4(config: Fields, kinds: list[str]) -> list[str]:
    embedding = config.items("ple_layer_ids") if config.get("ple_layer_ids") else []
    if not set(embedding) <= {n for n, kind in enumerate(kinds, 1) if kind == LINEAR}:
        raise config.complaint("ple_layer_ids", "linear-attention layers, counted from 1")
    return [EMBEDDING if n in embedding else kind for n, kind in enumerate(_all_indexed(kinds), 1)]


def gemma3n(config: Fields, kinds: list[str]) -> list[str]:
    """The last `num_kv_shared_layers` layers read the KV of an earlier layer of their type."""
    shared = config.number("num_kv_shared_layers", least=0)
    own = kinds[: max(0, len(kinds) - shared)]
    if set(own) != set(kinds):
        raise config.complaint("num_kv_shared_layers", "few enough to leave a layer of each type its own cache")
    return own + [UNCACHED] * shared


def gemma4(config: Fields, kinds: list[str]) -> list[str]:
    # With "vision", only the tokens of one image see each other, as in Gemma 3.
    if (both_ways := config.get("use_bidirectional_attention")) and both_ways != "vision":
        raise unknown(f"a model that sets use_bidirectional_attention to {both_ways!r}")
    return gemma3n(config, [*kinds[:-1], FULL])


def mimo_v2(config: Fields, kinds: list[str]) -> list[str]:
    """transformers ignores the publisher's list, and fills `layer_types` with one checkpoint's."""
    if config.get("hybrid_layer_pattern") is not None and kinds != schedules.mimo_v2(config):
        raise config.complaint("hybrid_layer_pattern", "1 for just those layers that slide in layer_types")
    return kinds


def _all_indexed(kinds: list[str]) -> list[str]:
    """These publishers call their sparse layers full attention."""
    return [INDEXED if kind == FULL else kind for kind in kinds]


def _own_indexes(config: Fields) -> list[bool]:
    for name in "indexer_types", "index_topk_pattern":
        if config.get(name) is not None:
            marks = per_layer(config, name)
            if not set(marks) <= {"full", "F", "shared", "S"}:
                raise config.complaint(name, "'full' or 'shared' for each layer")
            return [mark in ("full", "F") for mark in marks]
    period = max(1, config.number("index_topk_freq", default=1, least=0))
    offset = config.number("index_skip_topk_offset", default=2, least=0)
    return [max(0, n + 1 - offset) % period == 0 for n in range(schedules.count(config))]
