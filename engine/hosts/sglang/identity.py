"""The model's part of the fingerprint: the name of its weights, and the flags that change its KV."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

from kvferry.engine.hosts.common.checkpoints import Checkpoint, folder_of, name_files, read_checkpoint

# With any other format, the model's folder may hold only its config.
_FILE_FORMATS = "auto", "safetensors", "fastsafetensors", "pt", "npcache", "layered", "sharded_state", "bitsandbytes"
_LOOP_FLAGS = "training_free_loop", "inkling2_loop_num_passes", "inkling2_loop_share_cache"


def weights_of(path: str, revision: str | None, load_format: str) -> str | None:
    """A name that is equal for equal weights, wherever they lie. None if they were not read from files here."""
    folder = folder_of(path, "config.json", revision)
    return name_files(folder) if folder and load_format in _FILE_FORMATS else None


def checkpoint_of(path: str, revision: str | None, load_format: str) -> Checkpoint:
    return read_checkpoint(path, revision, loaded=load_format in _FILE_FORMATS)


def numerics_of(model_config: Any, model_arguments: Any) -> dict[str, object]:
    """The flags that make the same weights give other KV. `model_arguments` is SGLang's `get_model()`."""
    rope, scales = (
        getattr(model_config.hf_text_config, "rope_parameters", None),
        model_arguments.quantization_param_path,
    )
    flags = {
        "dtype": model_config.dtype,
        "quantization": model_config.quantization,
        "kv_scales": scales and hashlib.sha256(Path(scales).read_bytes()).hexdigest(),
        "rope": rope,
        "overrides": model_config.model_override_args,
        # LongRoPE chooses between two sets of factors by the length that the server allows.
        "context_length": model_config.context_len if "longrope" in str(rope) else None,
    } | {name: getattr(model_arguments, name) for name in _LOOP_FLAGS}
    return {name: value for name, value in flags.items() if value}
