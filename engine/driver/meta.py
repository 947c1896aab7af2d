"""The caller's `meta`, which crosses the wire as msgpack that the protocol does not look into."""

from __future__ import annotations

from typing import Any

import msgpack

from kvferry.engine.protocol.limits import MAX_META_BYTES, MAX_META_DEPTH


def pack_meta(meta: Any) -> bytes | None:
    """Raises ValueError for what could not arrive whole."""
    if meta is None:
        return None
    try:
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


def _unpack(packed: bytes) -> Any:
    meta = msgpack.unpackb(packed, strict_map_key=False)
    level = [meta]
    for _ in range(MAX_META_DEPTH + 1):
        containers = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        if not (level := [child for children in containers for child in children]):
            return meta
    raise ValueError(f"its nesting passes the limit of {MAX_META_DEPTH}")


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's and torch's numbers and arrays
        return value.tolist()
    raise TypeError(
        f"msgpack holds None, 64-bit numbers, text, bytes, lists and dicts, not this {type(value).__name__}"
    )
