"""The model's part of the fingerprint: its flags, and the name of the checkpoint that it was read from."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from kvferry.engine.hosts.common.checkpoints import Checkpoint, name_files, read_checkpoint


def numerics_of(model_config: Any, draft: str | None = None) -> str:
    """The flags that make the same weights give other KV. `draft` names a model whose layers are cached too."""
    overrides = model_config.hf_overrides
    rope = getattr(model_config.hf_text_config, "rope_parameters", None)
    media = getattr(model_config.multimodal_config, "mm_processor_kwargs", None) or {}
    flags = {
        "draft": draft,
        "dtype": model_config.dtype,
        "quantization": model_config.quantization,
        "quantization_config": model_config.quantization_config,
        "media": {name: value for name, value in media.items() if name != "device"},
        "rope": rope,
        "overrides": getattr(overrides, "__qualname__", overrides),
        # LongRoPE chooses between two sets of factors by the length that the server allows.
        "max_model_len": model_config.max_model_len if "longrope" in str(rope) else None,
    }
    return json.dumps({name: value for name, value in flags.items() if value}, sort_keys=True, default=str)


def weights_of(model_config: Any, load_format: str) -> str:
    """A name that is equal for equal weights, wherever they lie: a Hub commit, or else a digest of the files."""
    if _reads_files(model_config, load_format):
        if name := name_files(Path(model_config.model)):
            return name
        if commit := getattr(model_config.revision, "resolved", None):
            return f"{model_config.model}@{commit}"
    raise ValueError(
        f"can't tell which revision of the weights {model_config.model!r} holds: "
        'name it in kv_connector_extra_config, like "weights": "llama-3-8b@r1"'
    )


def draft_of(config: Any, load_format: str) -> str:
    """From a `VllmConfig`. Draft layers in the model's own checkpoint have its name, also after it changes."""
    speculative_config = config.speculative_config
    if (model_config := speculative_config.draft_model_config).model == config.model_config.model:
        return str(speculative_config.method)
    try:
        return f"{speculative_config.method} {weights_of(model_config, load_format)}"
    except ValueError:  # wrong draft weights can lower the rate of acceptance, but change no answer
        return f"{speculative_config.method} {model_config.model}"


def checkpoint_of(model_config: Any, load_format: str) -> Checkpoint:
    revision = getattr(model_config.revision, "resolved", None)
    return read_checkpoint(model_config.model, revision, loaded=_reads_files(model_config, load_format))


def _reads_files(model_config: Any, load_format: str) -> bool:
    """Otherwise `model` holds only the config."""
    return load_format != "dummy" and not model_config.model_weights
