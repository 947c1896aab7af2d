"""The model's part of the fingerprint: its flags, and the name of the checkpoint that it was read from."""

from __future__ import annotations

import hashlib
import json
import os
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")
_WEIGHT_SUFFIXES = ".bin", ".gguf", ".pt", ".pth", ".safetensors"
_IDLE_CONFIG_KEYS = "_name_or_path", "transformers_version", "use_cache"
_SAMPLE_BYTES = 1024
_EVEN_SAMPLES = 1024


class Checkpoint(NamedTuple):
    """The files that weights were read from. `name` is None unless they are safetensors on this machine."""

    name: str | None
    config: str
    tensors: frozenset[str]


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
        if name := _name_files(Path(model_config.model)):
            return name
        if commit := getattr(model_config.revision, "resolved", None):
            return f"{model_config.model}@{commit}"
    raise ValueError(
        f"can't tell which revision of the weights {model_config.model!r} holds: "
        'name it in kv_connector_extra_config, like "weights": "llama-3-8b@r1"'
    )


def draft_of(speculative_config: Any, load_format: str) -> str:
    model_config = speculative_config.draft_model_config
    try:
        return f"{speculative_config.method} {weights_of(model_config, load_format)}"
    except ValueError:  # wrong draft weights can lower the rate of acceptance, but change no answer
        return f"{speculative_config.method} {model_config.model}"


def checkpoint_of(model_config: Any, load_format: str) -> Checkpoint:
    config = ""
    with suppress(OSError, ValueError):  # the files may be gone by now
        if folder := folder_of(model_config.model, "config.json", getattr(model_config.revision, "resolved", None)):
            keys = json.loads((folder / "config.json").read_bytes())
            config = json.dumps({key: keys[key] for key in keys if key not in _IDLE_CONFIG_KEYS}, sort_keys=True)
            if _reads_files(model_config, load_format) and (files := list(folder.glob("*.safetensors"))):
                tensors: set[str] = set()
                for path in files:
                    with path.open("rb") as file:
                        tensors.update(_header(file)[1])
                return Checkpoint(_name_files(folder), config, frozenset(tensors))
    return Checkpoint(None, config, frozenset())


def folder_of(name: str, file: str, revision: str | None = None) -> Path | None:
    """The folder that has this file, for a path or for a Hub repository that has been downloaded."""
    with suppress(ValueError, RuntimeError):  # it is neither a path nor a repository's name
        if (Path(name).expanduser() / file).is_file():
            return Path(name).expanduser()
        if isinstance(path := import_module("huggingface_hub").try_to_load_from_cache(name, file, None, revision), str):
            return Path(path).parent
    return None


def _reads_files(model_config: Any, load_format: str) -> bool:
    """Otherwise `model` holds only the config."""
    return load_format != "dummy" and not model_config.model_weights


def _name_files(path: Path) -> str | None:
    if snapshot := _SNAPSHOT.search(str(path.resolve())):
        return f"{snapshot[1].replace('--', '/')}@{snapshot[2]}"
    if files := sorted(file for file in (path, *path.glob("*")) if _holds_weights(file)):
        return f"files@{_digest([*files, *path.glob('config.json')])}"
    return None


def _holds_weights(path: Path) -> bool:
    return path.suffix in _WEIGHT_SUFFIXES and path.is_file()


def _digest(files: list[Path]) -> str:
    """Samples, because reading hundreds of gigabytes again would double the start-up."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(size.to_bytes(8, "little"))
            step = max(_SAMPLE_BYTES, size // _EVEN_SAMPLES)
            for offset in _tensor_samples(file) if path.suffix == ".safetensors" else range(0, size, step):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()[:40]


def _tensor_samples(file: BinaryIO) -> list[int]:
    """The start and the middle of every tensor, so that tuning any one of them shows."""
    data_start, tensors = _header(file)
    spans = [tensors[name]["data_offsets"] for name in sorted(tensors)]
    return [data_start + offset for start, stop in spans for offset in (start, (start + stop) // 2)]


def _header(file: BinaryIO) -> tuple[int, dict[str, Any]]:
    """Where a safetensors file's data starts, and its tensors by name."""
    header_bytes = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(header_bytes))
    return 8 + header_bytes, {name: header[name] for name in header if name != "__metadata__"}
