"""What decides a request's KV besides its tokens and the weights: its tenant, adapter, media and embeddings."""

from __future__ import annotations

import hashlib
import json
import re
import time
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kvferry.engine.hosts.vllm.names.adapters import Adapter, Adapters

_HASH = re.compile(r"[0-9a-f]{64}|[0-9a-f]{128}")
_MAX_MEDIA = 1 << 18  # identifiers remembered, which is more than a KV cache holds media


@dataclass
class Inputs:
    """What is known of one request's inputs. `media` grows if the request streams its input."""

    cache_salt: str | None
    added_s: float = field(default_factory=time.monotonic)
    adapter: Adapter | None = None  # None until its files have been looked at
    embeddings: str | None = None
    media: list[str | None] = field(default_factory=list)


class Medium(NamedTuple):
    """The tokens that stand for an image or the like. `digest` is None if its content is in doubt."""

    offset: int
    length: int
    digest: str | None


class Salts:
    """One instance's salts. vLLM's own keys hold only for the life of a process, so these name content instead."""

    def __init__(self, *, hashes_media: bool) -> None:
        self.adapters = Adapters()
        self._hashes_media = hashes_media
        self._nonce = uuid.uuid4().hex  # so that no client's cache_salt equals one that is made here
        self._media: OrderedDict[str, str | None] = OrderedDict()  # None for an identifier that has had two contents
        self._encoder_cache_used = False
        self._encoder_cache_stale = False

    def read(self, request: Any) -> Inputs:
        """Call it for every new request, because each can leave KV in vLLM's cache for the others."""
        inputs = Inputs(request.cache_salt or None)
        self._read_media(request, inputs)
        self.ready(request, inputs)
        return inputs

    def ready(self, request: Any, inputs: Inputs) -> bool:
        """Whether the request may run, with the hit that vLLM has just found for it. If not, ask again."""
        if not request.lora_request or inputs.adapter:
            return True
        inputs.adapter = self.adapters.check(request.lora_request, inputs.added_s)
        if inputs.adapter and inputs.adapter.changes:  # or it would hit blocks of the adapter that was replaced
            set_cache_salt(request, json.dumps([inputs.cache_salt, inputs.adapter.changes, self._nonce]))
            return False
        return inputs.adapter is not None

    def confirm(self, request: Any, inputs: Inputs, since_s: float) -> bool | None:
        """Whether the adapter's files stayed the same until `since_s`, or None to be asked again."""
        if not request.lora_request:
            return True
        adapter = self.adapters.check(request.lora_request, since_s)
        return None if adapter is None else adapter == inputs.adapter

    def of(self, request: Any, inputs: Inputs) -> tuple[bytes, ...]:
        """The request's salts. With none, its KV can't be named and must not be shared.

        A request with media can have two: the first from their content, and the last from vLLM's hashes. The hashes
        are equal on every machine, but they may have been made from a client's own id.
        """
        if (parts := self._parts(request, inputs)) is None:
            return ()
        return tuple(_salt(*parts, media) for media in self._media_names(request, inputs))

    def apart(self, request: Any, inputs: Inputs) -> tuple[bytes, list[Medium]] | None:
        """The salt of all but the media, and the media. None if no KV of the request can be named."""
        if (parts := self._parts(request, inputs)) is None:
            return None
        named = all(inputs.media) if any(self._media_names(request, inputs)) else False
        places = (feature.mm_position for feature in request.mm_features)
        media = zip(places, inputs.media, strict=True)
        return _salt(*parts, []), [Medium(it.offset, it.length, digest if named else None) for it, digest in media]

    def _parts(self, request: Any, inputs: Inputs) -> tuple[object, object, object] | None:
        lora = request.lora_request
        if lora and not (inputs.adapter and inputs.adapter.digest and inputs.adapter == self.adapters.known(lora)):
            return None
        if request.prompt_embeds is not None and inputs.embeddings is None:
            inputs.embeddings = hashlib.sha256(_bytes_of(request.prompt_embeds)).hexdigest()
        adapter = inputs.adapter and (lora.lora_name, inputs.adapter.digest, "files")
        return inputs.cache_salt, adapter, inputs.embeddings and (inputs.embeddings, request.prompt_is_token_ids)

    def running(self, request: Any) -> None:
        self._encoder_cache_used |= bool(request.mm_features)

    def weights_changed(self) -> None:
        self._encoder_cache_stale = self._encoder_cache_used

    def encoder_cache_cleared(self) -> None:
        self._encoder_cache_used = self._encoder_cache_stale = False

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


def _salt(cache_salt: object, adapter: object, embeddings: object, media: object) -> bytes:
    parts = cache_salt, adapter, media, embeddings
    return hashlib.sha256(json.dumps(parts).encode()).digest() if any(parts) else b""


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


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
