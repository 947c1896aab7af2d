"""The caller's `meta`, which crosses the wire as msgpack that the protocol does not look into."""

from __future__ import annotations

import itertools
import operator
from array import array
from typing import Any

import msgpack

from kvferry.engine.protocol.limits import MAX_META_BYTES, MAX_META_DEPTH

_NUMBERS = frozenset({int, float, bool, type(None)})
_TOO_DEEP = f"it contains itself, or its nesting passes the limit of {MAX_META_DEPTH}"


def pack_meta(meta: Any) -> bytes | None:
    """Raises ValueError for what could not arrive whole."""
    if meta is None:
        return None
    try:
        _require_bounded(meta)
        packed: bytes = msgpack.packb(meta, default=_plain)
        if len(packed) > MAX_META_BYTES:
            raise ValueError(f"it packs to {len(packed):,} bytes, and the limit is {MAX_META_BYTES:,}")
        _unpack(packed)
    except (TypeError, ValueError, OverflowError, msgpack.UnpackException) as error:
        raise ValueError(f"meta can't be sent: {error}") from None
    return packed


def unpack_meta(packed: bytes | None) -> Any:
    """None also for what `pack_meta` can't have made."""
    try:
        return None if packed is None else _unpack(packed)
    except (TypeError, ValueError, msgpack.UnpackException):
        return None


def _require_bounded(meta: Any) -> None:
    """Refuse what is sure to be too large before packing it: a small object can repeat its parts without end."""
    level, least_bytes = [meta], 0
    for _ in range(2 * MAX_META_DEPTH + 3):  # an array and its list take a level each; `_unpack` has the exact limit
        children: list[Any] = []
        for value in level:
            if type(value) in _NUMBERS:
                continue
            converts = hasattr(value, "tolist") and not isinstance(value, str | bytes | memoryview)
            size = _least_bytes(value)
            if least_bytes + size > MAX_META_BYTES:
                raise ValueError(
                    f"it packs to at least {least_bytes + size:,} bytes, and the limit is {MAX_META_BYTES:,}"
                )
            least_bytes += 0 if converts else size  # the next level counts an array's list
            if converts:
                children.append(value.tolist())
            elif isinstance(value, dict | list | tuple):
                children += itertools.chain(value, value.values()) if isinstance(value, dict) else value
        if not (level := children):
            return
    raise ValueError(_TOO_DEEP)


def _least_bytes(value: Any) -> int:
    """A byte for each character or item, without looking at any."""
    if isinstance(value, str | bytes | bytearray | dict | list | tuple | array):
        return len(value)
    if isinstance(value, memoryview):
        return value.nbytes
    return sum(itertools.accumulate(getattr(value, "shape", ()), operator.mul)) if hasattr(value, "tolist") else 0


def _unpack(packed: bytes) -> Any:
    meta = msgpack.unpackb(packed, strict_map_key=False)
    level = [meta]
    for _ in range(MAX_META_DEPTH + 1):
        containers = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        if not (level := [child for children in containers for child in children]):
            return meta
    raise ValueError(_TOO_DEEP)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's and torch's numbers and arrays
        return value.tolist()
    raise TypeError(
        f"msgpack holds None, 64-bit numbers, text, bytes, lists and dicts, not this {type(value).__name__}"
    )
