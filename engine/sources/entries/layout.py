"""The heads that a writer stores together, and the digest of stored rows. Stored formats depend on all of it."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from kvferry.engine.copy.memory import Bytes
from kvferry.kernels.formula import GOLDEN, mix, word_keys
from kvferry.kernels.table import Digests

DTYPES = {
    "float64": ("F64", 8),
    "int64": ("I64", 8),
    "float32": ("F32", 4),
    "int32": ("I32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "int16": ("I16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
}
"""The safetensors name and size of each torch dtype. Any other is stored as its bytes."""

_ITEM_BYTES = dict(DTYPES.values())


class Tensor(NamedTuple):
    """A range of heads of one buffer, by global indices. It is stored as [row, head, width]."""

    buffer: int
    head: int
    heads: int
    name: str
    dtype: str
    width: int

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES[self.dtype]

    @property
    def head_bytes(self) -> int:
        return self.width * self.item_bytes


@dataclass(frozen=True)
class Layout:
    """The tensors that one writer stores together. Rows share a digest in runs of `digest_rows`."""

    model: str
    fingerprint: str
    digest_rows: int
    tensors: tuple[Tensor, ...]

    @classmethod
    @lru_cache(1024)
    def parse(cls, text: str) -> Self:
        model, fingerprint, digest_rows, tensors = json.loads(text)
        return cls(model, fingerprint, digest_rows, tuple(Tensor(*tensor) for tensor in tensors))

    @cached_property
    def text(self) -> str:
        return compact([self.model, self.fingerprint, self.digest_rows, self.tensors])

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:16]

    @cached_property
    def head_offsets(self) -> list[int]:
        """Where each tensor's heads start among the digests, and then their count."""
        return [0, *accumulate(tensor.heads for tensor in self.tensors)]

    @cached_property
    def row_offsets(self) -> list[int]:
        """Where each tensor would start in a file of one row, and then that row's bytes."""
        return [0, *accumulate(tensor.heads * tensor.head_bytes for tensor in self.tensors)]

    def __hash__(self) -> int:
        return hash(self.id)


def seal(key: bytes) -> np.uint64:
    """Added to each stored digest, so that another prompt's digests and rows can't pass under this key."""
    return np.uint64(int.from_bytes(key[:8], "little"))


def digest(tensor: Tensor, rows: range, values: Bytes) -> Digests:
    """The digest of each [row, head]. NumPy is slower than the kernels, but only odd rows and checks come here."""
    values = values.reshape(len(rows), tensor.heads, tensor.head_bytes)
    if tensor.head_bytes % 8:
        values = np.pad(values, [(0, 0), (0, 0), (0, -tensor.head_bytes % 8)])
    x = values.view("<u8") ^ _word_keys(values.shape[2] // 8)
    sums = ((x & np.uint64(0xFFFFFFFF)) * (x >> np.uint64(32)) + x).sum(axis=2, dtype=np.uint64)
    heads = np.arange(tensor.head, tensor.head + tensor.heads, dtype=np.uint64) << np.uint64(32)
    places = np.uint64(tensor.buffer << 48) + heads + np.arange(rows.start, rows.stop, dtype=np.uint64)[:, None]
    return mix(sums + places * np.uint64(GOLDEN))


_word_keys = lru_cache(16)(word_keys)


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
