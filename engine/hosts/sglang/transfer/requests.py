"""What a transfer takes from one of SGLang's requests: its id, its prompt, its pages and its first token."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from kvferry.engine.extent import HOLE
from kvferry.engine.hosts.sglang.layout import FULL, STATE

_AGAIN = re.compile(r"~again\d{1,9}$")


def again(request: Any) -> str:
    """A retracted request is computed again in the same room. This suffix, on its rid, gives that transfer a new id."""
    return f"~again{request.retraction_count}"


def transfer_id(room: int, rid: str) -> str:
    if not room:  # to SGLang, a room of 0 means that the first token has not arrived
        raise ValueError(f"bootstrap_room must be a number other than 0, not {room}")
    return f"{room}{suffix[0] if (suffix := _AGAIN.search(rid)) else ''}"


def replica_of(request: Any, replicas: int) -> int:
    """The prefill replica that computes a request."""
    named: int | None = request.disagg_prefill_dp_rank
    return request.bootstrap_room % replicas if named is None else named


def salt_of(request: Any, length: int) -> bytes:
    """All that decides the KV besides the tokens. The length is in it, since a prefix has another first token."""
    media = request.multimodal_inputs.mm_items if request.multimodal_inputs else ()
    # With media, `cache_salt` also depends on whether this instance has a radix cache.
    keys = length, request.extra_key, request._user_cache_salt, request.token_type_ids  # noqa: SLF001
    digest = hashlib.sha256(repr((keys, [item.cache_key for item in media])).encode())
    if request.input_embeds is not None:
        digest.update(np.asarray(request.input_embeds, np.float32).tobytes())
    if (overrides := request.positional_embed_overrides) is not None:
        digest.update(repr(list(overrides.positions)).encode() + overrides.embeds.float().cpu().numpy().tobytes())
    return digest.digest()


def tables_of(pages: list[int], states: Mapping[str, Any], length: int, page_tokens: int) -> dict[str, list[int]]:
    """SGLang lists only the pages that a transfer needs, which are a prompt's last."""
    tables = {}
    for group, listed in {FULL: pages, **states}.items():
        # Page 0 takes padding, and stands for a page that a request does not have.
        ids = [page or HOLE for page in np.ravel(listed).tolist()]
        tables[group] = ids if group == STATE else [HOLE] * (-(-length // page_tokens) - len(ids)) + ids
    return tables


class Handoffs:
    """SGLang's metadata buffers. A row has a request's first token, its log-probabilities and its counts."""

    def __init__(self, buffers: Any) -> None:
        self._tensors = {name: value for name, value in vars(buffers).items() if isinstance(value, torch.Tensor)}

    def read(self, index: int) -> dict[str, bytes]:
        return {name: row.cpu().numpy().tobytes() for name, row in self._rows(index).items()}

    def write(self, index: int, values: Any) -> None:
        """Raises ValueError, and writes nothing, if the two instances' rows differ in size."""
        rows = self._rows(index)
        sizes = {name: len(value) for name, value in values.items()} if isinstance(values, dict) else {}
        if differing := sorted({name for name, _ in sizes.items() ^ {n: len(row) for n, row in rows.items()}.items()}):
            raise ValueError(f"the two instances' metadata buffers differ in {differing}: give both the same options")
        for name, row in rows.items():
            row.copy_(torch.frombuffer(bytearray(values[name]), dtype=torch.uint8))

    def _rows(self, index: int) -> dict[str, torch.Tensor]:
        return {name: tensor[index].view(torch.uint8) for name, tensor in self._tensors.items()}
