"""The fields in which one layer differs from the rest of its model, by the layer's number and type."""

from __future__ import annotations

from collections.abc import Callable

from kvferry.engine.layout.hf.fields import Fields, unknown
from kvferry.engine.layout.hf.schedules import FULL, HYBRID_SLIDING, SLIDING

Override = Callable[[Fields, int, str], Fields]

_SHAPE = ("num_attention_heads", "num_key_value_heads", "head_dim")


def none(config: Fields, layer: int, kind: str) -> Fields:
    return config


def gemma4(config: Fields, layer: int, kind: str) -> Fields:
    """Global layers have wider heads, and may have fewer. With `attention_k_eq_v`, only K is rotated, so both stay."""
    if config.get("per_layer_config") is not None:
        return _listed(config, layer)
    if kind != FULL:
        return config
    shape = {"head_dim": config.number("global_head_dim")}
    if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
        shape["num_key_value_heads"] = config.number("num_global_key_value_heads")
    return config.with_values(shape)


def mimo_v2(config: Fields, layer: int, kind: str) -> Fields:
    if kind != SLIDING:
        return config
    shape = {name: config.number(f"swa_{name}", name) for name in ("head_dim", "v_head_dim")}
    doubled = 2 * config.number("num_key_value_heads")
    shape["num_key_value_heads"] = config.number("swa_num_key_value_heads", default=doubled)
    if config.get("sliding_window_size") is not None:  # which, unlike `sliding_window`, leaves out the query's token
        shape["sliding_window"] = config.number("sliding_window_size") + 1
    elif config.get("sliding_window") is None:
        raise config.complaint("sliding_window_size", "the number of earlier tokens that a token sees")
    return config.with_values(shape)


def step3(config: Fields, layer: int, kind: str) -> Fields:
    return config.with_values({"num_key_value_heads": 1})


def step3p5(config: Fields, layer: int, kind: str) -> Fields:
    other = config.section("attention_other_setting")
    if other.values and kind == (other.get("attention_type") or SLIDING):
        heads = other.number("num_attention_groups", default=config.number("num_key_value_heads"))
        width = other.number("head_dim", default=config.number("head_dim"))
        config = config.with_values({"num_key_value_heads": heads, "head_dim": width})
    return _listed(config, layer)


def inkling(config: Fields, layer: int, kind: str) -> Fields:
    if kind != HYBRID_SLIDING:
        return config
    return config.with_values({name: config.number(f"swa_{name}") for name in ("num_key_value_heads", "head_dim")})


def nemotron_nas(config: Fields, layer: int, kind: str) -> Fields:
    if kind != FULL:
        return config
    attention = config.entry("block_configs", layer).section("attention")
    heads, rest = divmod(config.number("num_attention_heads"), attention.number("n_heads_in_group"))
    if rest:
        raise attention.complaint("n_heads_in_group", "a divisor of num_attention_heads")
    return config.with_values({"num_key_value_heads": heads})


def _listed(config: Fields, layer: int) -> Fields:
    """`per_layer_config`, as transformers saves it: its keys are layer numbers, padded with zeros."""
    listed = config.section("per_layer_config")
    if not all(str(key).isdecimal() for key in listed.values):
        raise config.complaint("per_layer_config", "an object whose keys are layer numbers")
    for key in listed.values:
        if int(key) == layer:
            own = listed.section(key)
            if others := [name for name in own.values if name not in _SHAPE]:
                raise unknown(f"a model that sets {own.prefix}{others[0]}")
            return config.with_values({name: own.number(name) for name in own.values})
    return config
