"""What decides a request's KV besides its tokens: the model, for the fingerprint, and the request, for the salt."""

from __future__ import annotations

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

import torch

_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")
_WEIGHT_SUFFIXES = ".bin", ".gguf", ".pt", ".pth", ".safetensors"
_SAMPLE_BYTES = 1024
_EVEN_SAMPLES = 1024


def salt_of(request: Any) -> bytes:
    """The inputs that vLLM adds to its own block hashes. Empty for a request that has none.

    Do not keep it: a request with streaming input gains media as it goes.
    """
    lora = request.lora_request and (request.lora_request.lora_name, request.lora_request.lora_path)
    media = [(m.identifier, int(m.mm_position.offset), int(m.mm_position.length)) for m in request.mm_features]
    embeddings = None
    if request.prompt_embeds is not None:
        data = request.prompt_embeds.detach().cpu().contiguous().view(torch.uint8).numpy()
        embeddings = hashlib.sha256(data).hexdigest(), request.prompt_is_token_ids
    parts = request.cache_salt or None, lora, media, embeddings
    return hashlib.sha256(json.dumps(parts).encode()).digest() if any(parts) else b""


def numerics_of(model_config: Any) -> str:
    """The flags that make the same weights give other KV."""
    overrides = model_config.hf_overrides
    rope = getattr(model_config.hf_text_config, "rope_parameters", None)
    media = getattr(model_config.multimodal_config, "mm_processor_kwargs", None) or {}
    flags = {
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
    path = Path(model_config.model)
    if load_format != "dummy" and not model_config.model_weights:  # else `model` holds only the config
        if snapshot := _SNAPSHOT.search(str(path.resolve())):
            return f"{snapshot[1].replace('--', '/')}@{snapshot[2]}"
        if files := sorted(file for file in (path, *path.glob("*")) if _holds_weights(file)):
            return f"files@{_digest([*files, *path.glob('config.json')])}"
        if commit := getattr(model_config.revision, "resolved", None):
            return f"{model_config.model}@{commit}"
    raise ValueError(
        f"can't tell which revision of the weights {model_config.model!r} holds: "
        'name it in kv_connector_extra_config, like "weights": "llama-3-8b@r1"'
    )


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
    header_bytes = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(header_bytes))
    spans = [header[name]["data_offsets"] for name in sorted(header) if name != "__metadata__"]
    return [8 + header_bytes + offset for start, stop in spans for offset in (start, (start + stop) // 2)]
