"""Version 1 of the file format: a safetensors file with some rows of some heads, and their digests.

A header is a pure function of what the index knows of its file, so a load compares it and never parses it.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from kvferry.engine.copy.memory import Bytes
from kvferry.engine.sources.entries.catalog import Chain, Share
from kvferry.engine.sources.entries.layout import Layout, compact, digest, seal
from kvferry.engine.sources.entries.layout import Tensor as Tensor  # old pickles look for it here
from kvferry.kernels.table import Digests, Rows

VERSION = 1
NAME = re.compile(r"([0-9a-f]{64})-([0-9a-f]{16}-[0-9]+)\.safetensors")

_HEADER_ALIGN_BYTES = 64
_MAX_HEADER_BYTES = 16 << 20


@dataclass(frozen=True)
class File:
    """One part of the entry `key`, which ends after `tokens` tokens of its prompt.

    An entry that ends between two regular ones is a *tail*, and names the one before it as its `base`.
    """

    key: bytes
    tokens: int
    layout: Layout
    rows: range
    base: bytes | None = None

    @property
    def part(self) -> str:
        """What tells an entry's files apart. They all end at its last row."""
        return f"{self.layout.id}-{len(self.rows)}"

    @property
    def name(self) -> str:
        return file_name(self.key, self.part)

    @cached_property
    def digest_shape(self) -> tuple[int, int]:
        return Rows(self.rows.start, self.rows.stop, self.layout.digest_rows).cells, self.layout.head_offsets[-1]

    @property
    def seal(self) -> np.uint64:
        return seal(self.key)

    def digests(self, front: Bytes) -> Digests:
        """The digests as [run, head], from the file's first `data_offset` bytes or more."""
        stored: Digests = front[len(self.header) : self.data_offset].view("<u8").reshape(self.digest_shape)
        return stored - self.seal

    @cached_property
    def header(self) -> bytes:
        runs, _ = self.digest_shape
        base = "" if self.base is None else f'"base":"{self.base.hex()}",'
        text = (
            f'{{"__metadata__":{{"format":"kvferry","version":"{VERSION}","key":"{self.key.hex()}",'
            f'"tokens":"{self.tokens}","first_row":"{self.rows.start}",{base}'
            f"{_describe(self.layout, len(self.rows), runs)}"
        ).encode()
        text += b" " * (-(8 + len(text)) % _HEADER_ALIGN_BYTES)
        return len(text).to_bytes(8, "little") + text

    @cached_property
    def data_offset(self) -> int:
        runs, heads = self.digest_shape
        return len(self.header) + 8 * runs * heads

    @property
    def data_bytes(self) -> int:
        return len(self.rows) * self.layout.row_offsets[-1]

    @property
    def size_bytes(self) -> int:
        return self.data_offset + self.data_bytes


def file_of(chain: Chain, share: Share) -> File:
    scheme = chain.scheme
    base = chain.keys[scheme.base(share.position)] if share.position % scheme.entry_tokens else None
    return File(*share, base)


def files_of(chain: Chain, position: int) -> list[File]:
    return [file_of(chain, share) for share in chain.shares(position)]


def file_name(key: bytes, part: str) -> str:
    """Relative to the folder of entries."""
    name = key.hex()
    return f"{name[:2]}/{name}-{part}.safetensors"


def identify(path: Path) -> File | None:
    """What a file says that it is. None unless that agrees with its name and its size."""
    with path.open("rb") as stream:
        prefix = stream.read(8)
        text = stream.read(min(int.from_bytes(prefix, "little"), _MAX_HEADER_BYTES))
        size_bytes = stream.seek(0, 2)
    try:
        tensors = json.loads(text)
        meta, _ = tensors.pop("__metadata__"), tensors.pop("digests")
        places = [map(int, place.split(":")) for place in meta["heads"].split(",")]
        described = [
            (buffer, head, tensor["shape"][1], name.rpartition("[")[0], tensor["dtype"], tensor["shape"][2])
            for (buffer, head), (name, tensor) in zip(places, tensors.items(), strict=True)
        ]
        layout = Layout.parse(compact([meta["model"], meta["spec"], int(meta["digest_rows"]), described]))
        first, count = int(meta["first_row"]), next(iter(tensors.values()))["shape"][0]
        base = bytes.fromhex(meta["base"]) if "base" in meta else None
        file = File(bytes.fromhex(meta["key"]), int(meta["tokens"]), layout, range(first, first + count), base)
        named = file.name == f"{path.parent.name}/{path.name}" and 0 <= first < file.tokens < 1 << 32
        return file if named and (file.header, file.size_bytes) == (prefix + text, size_bytes) else None
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None


def verify(path: Path) -> File | None:
    """`identify`, and None too unless the rows match their digests."""
    if (file := identify(path)) is None:
        return None
    layout, count = file.layout, len(file.rows)
    content = np.fromfile(path, np.uint8)
    if len(content) != file.size_bytes:
        return None
    stored = file.digests(content)
    runs = np.unique(np.array(file.rows) // layout.digest_rows, return_index=True)[1]
    data = content[file.data_offset :]
    for index, tensor in enumerate(layout.tensors):
        values = data[count * layout.row_offsets[index] : count * layout.row_offsets[index + 1]]
        seen = np.add.reduceat(digest(tensor, file.rows, values), runs)
        if not np.array_equal(seen, stored[:, layout.head_offsets[index] : layout.head_offsets[index + 1]]):
            return None
    return file


@lru_cache(256)
def _describe(layout: Layout, rows: int, runs: int) -> str:
    """The rest of a header, which most files share."""
    heads = layout.head_offsets[-1]
    start = 8 * runs * heads
    meta = {
        "model": layout.model,
        "spec": layout.fingerprint,
        "digest_rows": str(layout.digest_rows),
        "heads": ",".join(f"{tensor.buffer}:{tensor.head}" for tensor in layout.tensors),
    }
    tensors = {"digests": {"dtype": "U64", "shape": [runs, heads], "data_offsets": [0, start]}}
    for index, tensor in enumerate(layout.tensors):
        tensors[f"{tensor.name}[{tensor.head}:{tensor.head + tensor.heads}]"] = {
            "dtype": tensor.dtype,
            "shape": [rows, tensor.heads, tensor.width],
            "data_offsets": [start + rows * offset for offset in layout.row_offsets[index : index + 2]],
        }
    return f"{compact(meta)[1:]},{compact(tensors)[1:]}"
