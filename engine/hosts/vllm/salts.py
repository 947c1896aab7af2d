"""What decides a request's KV besides its tokens and the weights: its tenant, adapter, media and embeddings."""

from __future__ import annotations

import hashlib
import json
import re
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kvferry.engine.hosts.vllm.identity import folder_of

_HASH = re.compile(r"[0-9a-f]{64}|[0-9a-f]{128}")
_MAX_MEDIA = 1 << 18  # identifiers remembered, which is more than a KV cache holds media


class Adapter(NamedTuple):
    """A digest of a LoRA adapter's files, if it is known, and how often the adapter was replaced."""

    digest: str | None
    changes: int


@dataclass
class Inputs:
    """What is known of one request's inputs. `media` grows if the request streams its input."""

    cache_salt: str | None
    adapter: Adapter | None
    embeddings: str | None = None
    media: list[str | None] = field(default_factory=list)


class Salts:
    """One instance's salts. vLLM's own keys hold only for the life of a process, so these name content instead."""

    def __init__(self, *, hashes_media: bool) -> None:
        self._hashes_media = hashes_media
        self._nonce = uuid.uuid4().hex  # so that no client's cache_salt equals one that is made here
        self._files: dict[str, tuple[object, str]] = {}  # by path: the files' sizes and times, and their digest
        self._loaded: dict[int, str | None] = {}  # by id: the digest of what the workers hold
        self._adapters: dict[tuple[str, str], Adapter] = {}  # by name and path, which is what vLLM's keys hold
        self._media: OrderedDict[str, str | None] = OrderedDict()  # None for an identifier that has had two contents
        self._encoder_cache_used = False
        self._encoder_cache_stale = False

    def read(self, request: Any) -> Inputs:
        """Call it for every new request, because each can leave KV in vLLM's cache for the others."""
        inputs = Inputs(request.cache_salt or None, request.lora_request and self._adapter(request.lora_request))
        if inputs.adapter and inputs.adapter.changes:  # or it would hit blocks of the adapter that was replaced
            set_cache_salt(request, json.dumps([inputs.cache_salt, inputs.adapter.changes, self._nonce]))
        self._read_media(request, inputs)
        return inputs

    def of(self, request: Any, inputs: Inputs) -> tuple[bytes, ...]:
        """The request's salts. With none, its KV can't be named and must not be shared.

        A request with media can have two: the first from their content, and the last from vLLM's hashes. The hashes
        are equal on every machine, but they may have been made from a client's own id.
        """
        lora = request.lora_request
        if inputs.adapter and (inputs.adapter.digest is None or inputs.adapter != self._adapter(lora)):
            return ()
        if request.prompt_embeds is not None and inputs.embeddings is None:
            inputs.embeddings = hashlib.sha256(_bytes_of(request.prompt_embeds)).hexdigest()
        adapter = inputs.adapter and (lora.lora_name, inputs.adapter.digest, "files")
        embeddings = inputs.embeddings and (inputs.embeddings, request.prompt_is_token_ids)
        salts = []
        for media in self._media_names(request, inputs):
            parts = inputs.cache_salt, adapter, media, embeddings
            salts.append(hashlib.sha256(json.dumps(parts).encode()).digest() if any(parts) else b"")
        return tuple(salts)

    def adapter_loaded(self, lora: Any) -> None:
        if lora.load_inplace:
            self.adapter_removed(lora.lora_int_id)
        self._adapter(lora)

    def adapter_removed(self, lora_id: int) -> None:
        self._loaded.pop(lora_id, None)

    def running(self, request: Any) -> None:
        self._encoder_cache_used |= bool(request.mm_features)

    def weights_changed(self) -> None:
        self._encoder_cache_stale = self._encoder_cache_used

    def encoder_cache_cleared(self) -> None:
        self._encoder_cache_used = self._encoder_cache_stale = False

    def _adapter(self, lora: Any) -> Adapter:
        digest, key = self._digest_files(lora.lora_path), lora.lora_int_id
        if digest not in (self._loaded.setdefault(key, digest), None):
            self._loaded[key] = None  # a worker reads the files again whenever it has dropped the adapter
        names, digest = (lora.lora_name, lora.lora_path), self._loaded[key]
        known = self._adapters.setdefault(names, Adapter(digest, 0))
        if known.digest != digest:
            self._adapters[names] = Adapter(digest, known.changes + 1)
        return self._adapters[names]

    def _digest_files(self, path: str) -> str | None:
        with suppress(OSError):
            folder = folder_of(path, "adapter_config.json")
            if files := sorted(folder.glob("adapter_*")) if folder else []:
                stats = [(it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for it in map(Path.stat, files)]
                if path not in self._files or self._files[path][0] != stats:
                    self._files[path] = stats, hashlib.sha256(b"".join(map(_digest_file, files))).hexdigest()
                return self._files[path][1]
        return None

    def _read_media(self, request: Any, inputs: Inputs) -> None:
        for feature in request.mm_features[len(inputs.media) :]:
            inputs.media.append(digest := _digest_media(feature))
            if digest is not None:
                same = self._media.pop(feature.identifier, digest) == digest
                self._media[feature.identifier] = digest if same else None
                if len(self._media) > _MAX_MEDIA:
                    self._media.popitem(last=False)

    def _media_names(self, request: Any, inputs: Inputs) -> Iterator[list[tuple[object, int, int]]]:
        features = request.mm_features
        if not features:
            yield []
            return
        self._read_media(request, inputs)
        # vLLM finds an encoder's output and a block by the identifier, so they may be another input's, or old.
        reused = any(self._media.get(feature.identifier, "") is None for feature in features)
        if reused or self._encoder_cache_stale or any(_names_old_adapter(it, inputs) for it in features):
            return
        places = [(int(feature.mm_position.offset), int(feature.mm_position.length)) for feature in features]
        if all(inputs.media):
            yield [({"content": digest}, *place) for digest, place in zip(inputs.media, places, strict=True)]
        if self._hashes_media and all(_HASH.fullmatch(_own_part(it.identifier, request)) for it in features):
            yield [(feature.identifier, *place) for feature, place in zip(features, places, strict=True)]


def hashes_media(config: Any) -> bool:
    """With both of its caches off, vLLM numbers media. It hashes that number if the request has processor options."""
    media = config.model_config.multimodal_config
    return bool(config.cache_config.enable_prefix_caching or media is None or media.mm_processor_cache_gb)


def _in_shared_memory(feature: Any) -> bool:
    """Whether the workers get a media input's tensors, while the scheduler gets only their address."""
    return "monotonic_id" in (feature.data or ())


def set_cache_salt(request: Any, cache_salt: str) -> None:
    """Moves a request to other keys in vLLM's prefix cache."""
    request.cache_salt = cache_salt
    request.block_hashes.clear()
    request.update_block_hashes()


def _own_part(identifier: str, request: Any) -> str:
    """vLLM puts the adapter's name first if the adapter applies to the encoder."""
    return identifier.removeprefix(f"{request.lora_request.lora_name}:") if request.lora_request else identifier


def _names_old_adapter(feature: Any, inputs: Inputs) -> bool:
    return bool(inputs.adapter and inputs.adapter.changes) and feature.identifier != feature.mm_hash


def _digest_media(feature: Any) -> str | None:
    """Of the tensors that the model is given, if the scheduler has them."""
    if not feature.data or _in_shared_memory(feature):
        return None
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, torch.Tensor):
            digest.update(f"{value.dtype} {tuple(value.shape)}\n".encode())
            digest.update(_bytes_of(value))
        elif isinstance(value, list | tuple):
            digest.update(f"list {len(value)}\n".encode())
            for item in value:
                add(item)
        else:
            digest.update(f"{json.dumps(value)}\n".encode())

    try:
        add([feature.modality, [(name, feature.data[name].data) for name in sorted(feature.data)]])
    except TypeError:  # a value of a kind that can't be read here
        return None
    return digest.hexdigest()


def _digest_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
