"""The types of a model's draft (MTP) layers, which serve speculative decoding and follow its last layer."""

from __future__ import annotations

from kvferry.engine.layout.hf import schedules
from kvferry.engine.layout.hf.fields import Fields, unknown
from kvferry.engine.layout.hf.schedules import FULL, INDEXED, SLIDING, Schedule

_MAX_DRAFTS = 64
_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def unknown_if_any(config: Fields) -> list[str]:
    for name in *_COUNTS, "num_mtp_modules":
        if config.get(name):
            raise unknown(f"the draft layers that this model's {config.prefix}{name} declares")
    return []


def uniform(kind: str, *fields: str, default: int | None = None) -> Schedule:
    """Drafts of one type. Without a `default`, checkpoints may have drafts that their configs don't count."""
    return lambda config: [kind] * _count(config, *fields, default=default)


def listed(otherwise: str, default: int | None = None) -> Schedule:
    def schedule(config: Fields) -> list[str]:
        count = _count(config, default=default)
        if config.get("mtp_layer_types") is None:
            return [otherwise] * count
        return [str(kind) for kind in schedules.per_layer(config, "mtp_layer_types", count)]

    return schedule


def deepseek_v4(config: Fields) -> list[str]:
    count, first = _count(config), schedules.count(config)
    if config.get("compress_ratios") and any(config.items("compress_ratios")[first : first + count]):
        raise unknown("draft layers that compress their rows")
    return [SLIDING] * count


def nemotron_h(config: Fields) -> list[str]:
    """Each draft is a run of blocks, and each block counts as a layer, as in the model itself."""
    if not (count := _count(config, default=0)):
        return []
    name = "mtp_layers_block_type" if config.get("mtp_layers_block_type") else "mtp_hybrid_override_pattern"
    return [schedules.nemotron_block(block) for block in config.items(name)] * count


def qwen4(config: Fields) -> list[str]:
    config = config.with_defaults({"mtp_layer_types": config.section("mtp").get("layer_types")})
    return [INDEXED if kind == FULL else kind for kind in listed(INDEXED, default=0)(config)]


def step3p5(config: Fields) -> list[str]:
    """The publisher lists the drafts at the end of `layer_types`, and transformers moves them to a list apart."""
    count, first = _count(config, default=0), schedules.count(config)
    if config.get("mtp_layer_types") is not None or config.get("layer_types") is None:
        return listed(FULL, 0)(config)
    return [str(kind) for kind in schedules.per_layer(config, "layer_types", first + count)[first:]]


def _count(config: Fields, *fields: str, default: int | None = None) -> int:
    return config.number(*fields or _COUNTS, default=default, least=0, most=_MAX_DRAFTS)
