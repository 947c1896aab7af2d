"""Digests of the weights that the ranks hold, and the names that follow from them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from kvferry.engine.hosts.common.checkpoints import Checkpoint

NO_VERSION = "default"
"""A server's weight version until someone sets one."""

_CHUNK_WORDS = 1 << 21  # 16 MiB, since a server leaves little of a GPU free
_ODD = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85
_SHARD_BLIND_DTYPES = torch.bfloat16, torch.float16, torch.float32


class RankDigest(NamedTuple):
    """`values` covers every value and its position, unless some are `hidden` in a kernel's own memory.

    `samples` has the greatest hashed word of each parameter. The greatest over all ranks is the same however the
    parameter is split, padded or replicated. It is None if a parameter is hidden, quantized or not of whole words.
    """

    values: str
    samples: dict[str, int] | None
    hidden: bool


def digest_models(models: Sequence[torch.nn.Module], *, experts_move: bool) -> RankDigest:
    """Reads this rank's weights on their own device. `experts_move` says that ranks trade experts as they run."""
    values, samples, hidden, unsampled = hashlib.sha256(), {}, False, False
    for name, tensor in _tensors(models):
        moves = experts_move and ".experts." in name
        emptied = name.endswith(".weight") and not tensor.numel()
        if moves or emptied or tensor.is_meta or type(tensor) is not torch.Tensor:
            hidden = True
        elif tensor.numel():
            total, greatest = _digest_words(tensor)
            values.update(f"{name} {tuple(tensor.shape)} {total}\n".encode())
            samples[name] = greatest
            whole_words = tensor.numel() == 1 or tensor.shape[-1] * tensor.itemsize % 8 == 0
            unsampled |= not whole_words or tensor.dtype not in _SHARD_BLIND_DTYPES
    return RankDigest(values.hexdigest(), None if hidden or unsampled else samples, hidden)


def _tensors(models: Sequence[torch.nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
    for index, model in enumerate(models):
        # An FP8 cache's scales are buffers. The other buffers are tables and scratch space.
        scales = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(("k_scale", "v_scale"))]
        for name, tensor in *model.named_parameters(remove_duplicate=False), *scales:
            yield f"{index}.{name.replace('.base_layer.', '.')}", tensor.data


def _digest_words(tensor: torch.Tensor) -> tuple[int, int]:
    data = tensor.contiguous().view(-1).view(torch.uint8)
    if data.numel() % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-data.numel() % 8)])
    total, greatest = data.new_zeros(2, dtype=torch.int64)
    for index, words in enumerate(torch.split(data.view(torch.int64), _CHUNK_WORDS)):
        mixed = words * _ODD[0]
        greatest = torch.maximum(greatest, mixed.max())
        start = index * _CHUNK_WORDS
        mixed += torch.arange(start, start + len(words), device=words.device).mul_(_ODD[1])
        for shift in 32, 29:
            mixed.bitwise_xor_(mixed >> shift).mul_(_ODD[2])
        total = total + mixed.sum()
    return int(total), int(greatest)


class WeightNames:
    """Names each set of weights that an instance holds, so that other instances that hold it choose the same name.

    | The weights | Their name | Shared by |
    |---|---|---|
    | came from a whole checkpoint, or are those of the start | the checkpoint's | any instance |
    | have a version, and a sample of each parameter | the version and the samples | any instance |
    | are any others | the digest of all values | instances that are sharded alike |

    A version alone would not do, because the next training run counts from 1 again.
    """

    def __init__(self, name: str, checkpoint: Checkpoint, ranks: Sequence[RankDigest]) -> None:
        self._checkpoint = checkpoint
        self._nonce = ""
        self._by_values = {self._values(ranks): name}
        self._by_version: dict[str, str] = {}

    def written(self, nonce: str) -> None:
        """Something may have written the weights. Hidden ones must then count as changed."""
        self._nonce = nonce

    def knows(self, version: str) -> bool:
        return version == NO_VERSION or version in self._by_version

    def retire(self, version: str) -> None:
        """The version must not name weights that are written after it."""
        self._by_version.setdefault(version, "")

    def reloaded(self, checkpoint: Checkpoint, ranks: Sequence[RankDigest]) -> None:
        """The weights were just read from a checkpoint. A server keeps its first config, and any missing tensor."""
        known = self._checkpoint
        if checkpoint.name is None or checkpoint.config != known.config or not checkpoint.tensors >= known.tensors:
            return
        self._checkpoint = checkpoint
        # A checkpoint's name rests on samples, so two that differ in a few values can have the same one.
        if checkpoint.name not in self._by_values.values() or any(rank.hidden for rank in ranks):
            self._by_values.setdefault(self._values(ranks), checkpoint.name)

    def name(self, ranks: Sequence[RankDigest], version: str) -> str:
        values = self._values(ranks)
        versioned = version != NO_VERSION and self._by_version.setdefault(version, values) == values
        if values in self._by_values:
            return self._by_values[values]
        if not versioned or any(rank.samples is None for rank in ranks):
            return f"values@{values}"
        samples: dict[str, int] = {}
        for rank in ranks:
            samples |= {name: max(word, samples.get(name, word)) for name, word in (rank.samples or {}).items()}
        return f"version {version!r:.64}@{self._hash(version, samples)}"

    def _values(self, ranks: Sequence[RankDigest]) -> str:
        return self._hash([(rank.values, self._nonce if rank.hidden else "") for rank in ranks])

    def _hash(self, *parts: object) -> str:
        return hashlib.sha256(json.dumps([self._checkpoint.config, *parts], sort_keys=True).encode()).hexdigest()[:40]
