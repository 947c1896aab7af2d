"""Which family a config belongs to, and where in it the language model is described."""

from __future__ import annotations

import re
from collections.abc import Mapping

from kvferry.engine.layout.hf.families import FAMILIES
from kvferry.engine.layout.hf.fields import Fields, unknown

WRAPPERS: Mapping[str, str | None] = {
    "aya_vision": None,
    "cohere2_vision": None,
    "ernie4_5_vl_moe": "ernie4_5_vl_moe_text",
    "exaone4_5": "exaone4",
    "gemma3": "gemma3_text",
    "gemma3n": "gemma3n_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "glm46v": "glm4v_text",
    "glm4v": "glm4v_text",
    "glm4v_moe": "glm4v_moe_text",
    "glm5_next": "glm5_next_text",
    "inkling_mm_model": "inkling_text",
    "inkling2": "inkling2_text",
    "internvl": None,
    "internvl_chat": None,
    "kimi_k25": "deepseek_v3",
    "kimi_k3": "kimi_linear",
    "lfm2_vl": "lfm2",
    "llama4": "llama4_text",
    "llava": None,
    "llava_next": None,
    "llava_onevision": None,
    "minimax_m3_vl": "minimax_m3_vl_text",
    "mistral3": None,
    "mistral_large4": "mistral_large4_text",
    "muse_glimmer": "muse_glimmer_text",
    "muse_spark": "muse_spark_text",
    "nemotron_h_omni": "nemotron_h",
    "NemotronH_Nano_Omni_Reasoning_V3": "nemotron_h",
    "NemotronH_Nano_VL_V2": "nemotron_h",
    "NemotronH_Super_Omni_Reasoning_V3": "nemotron_h",
    "Llama_Nemotron_Nano_VL": None,
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen4": "qwen4_text",
    "qwen4_exp": "qwen4_exp_text",
    "qwen4_moe": "qwen4_moe_text",
    "step3_vl": "step3_text",
    "step3p7": "step3p5",
}
"""Multimodal models whose only cache is their language model's, and its type where the config needn't give it."""

_OTHER_CLASSES = {
    "BailingMoeV3": "bailing_hybrid",
    "DeciLM": "nemotron-nas",
    "HunYuanDenseV1": "hunyuan_v1_dense",
    "HunYuanMoEV1": "hunyuan_v1_moe",
    "Inkling": "inkling_mm_model",
    "MiMoV2Omni": "mimo_v2",
    "MiniMaxM3Sparse": "minimax_m3_vl",
    "NemotronH_Omni_Reasoning_V3": "nemotron_h_omni",
    "Step3p7Flash": "step3p7",
}
"""Classes that are not named after their type. Each is known only together with a type of the same family."""

_VAGUE_TYPES = ("deepseek_ref",)
"""Types that name no version of a model, so that the class has to."""

_BY_CLASS = {name.lower().replace("_", ""): name for name in (*FAMILIES, *WRAPPERS)}


def language_model(outer: Fields) -> tuple[str, Fields]:
    """The language model's type, which is a key of `FAMILIES`, and its fields."""
    name = _model_type(outer)
    if name not in WRAPPERS:
        return name, outer
    text = outer.section("text_config" if outer.get("llm_config") is None or outer.get("text_config") else "llm_config")
    inner = _unwrapped(_model_type(text, WRAPPERS[name]))  # early Qwen-VL configs repeat the outer type
    if inner not in FAMILIES:
        raise unknown(f"{inner!r} inside {name!r}")
    outside, inside = outer.get("layer_types"), text.get("layer_types")
    if outside and inside and outside != inside:  # transformers loads a flat file beside a default text_config
        raise outer.complaint("layer_types", f"the same as its {text.prefix}layer_types")
    return inner, text if text.values else outer


def _model_type(config: Fields, default: str | None = None) -> str:
    """The config's type. Both `model_type` and `architectures` must be known, where they are given."""
    given = config.get("architectures") or []
    classes = [given] if isinstance(given, str) else given and config.items("architectures")
    stems = [re.sub(r"(For[A-Z]\w*|(LMHead|Text)?Model)$", "", str(name)) for name in classes]
    implied = [_OTHER_CLASSES.get(stem) or _BY_CLASS.get(stem.lower().replace("_", "")) for stem in stems]
    name = config.get("model_type")
    if not name or (name in _VAGUE_TYPES and implied):
        name = implied[0] if implied else default
    if not name and not classes:
        raise config.complaint("model_type", "the architecture's name, such as 'llama'")
    others = [_OTHER_CLASSES[stem] for stem in stems if stem in _OTHER_CLASSES]
    if (
        not isinstance(name, str)
        or not (name in FAMILIES or name in WRAPPERS)
        or None in implied
        or any(FAMILIES[_unwrapped(other)] is not FAMILIES.get(_unwrapped(name)) for other in others)
    ):
        names = [f"architecture {', '.join(map(str, classes))}"] * bool(classes) + [f"model_type {name!r}"] * bool(name)
        raise unknown(" with ".join(names))
    return name


def _unwrapped(name: str) -> str:
    return WRAPPERS.get(name) or name
