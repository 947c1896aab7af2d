"""msgpack frames, checked as they arrive.

A frame is `[version, [checksum, batch]]`, and `batch` is the bytes of `[[tag, field, ...], ...]`. Messages are frozen
Structs, whose annotations are the schema. Numbers on the wire are never negative.
"""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta, Raw
from msgspec.msgpack import Decoder, encode

MAX_FRAME_BYTES = 16 << 20
MAX_TEXT_CHARS = 4096
MAX_ITEMS = 1 << 16
MAX_BATCH_BYTES = 1 << 18
"""A larger batch holds one message. Decoded, many tiny ones would take far more memory than their frame."""

T = TypeVar("T")
M = TypeVar("M")

Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Seconds = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Text = Annotated[str, Meta(max_length=MAX_TEXT_CHARS)]
Array = Annotated[tuple[T, ...], Meta(max_length=MAX_ITEMS)]

_ENVELOPE = Decoder(tuple[int, Raw])
_BODY = Decoder(tuple[int, memoryview])


class Record(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True, gc=False):
    """The base of what crosses the wire: an array of exactly its fields."""


class PeerError(Exception):
    """A peer sent something that is not a valid frame."""


class VersionError(PeerError):
    """A peer speaks another version of the wire. `body` is the rest of its frame, unchecked."""

    def __init__(self, theirs: int, ours: int, body: bytes) -> None:
        super().__init__(f"the peer speaks wire version {theirs}, and this side speaks {ours}")
        self.version, self.body = theirs, body


class Codec(Generic[M]):
    """Encodes and decodes one version of a union of tagged records."""

    def __init__(self, version: int, messages: Any) -> None:
        self.version = version
        self._many = Decoder(Array[messages])
        self._one = Decoder(tuple[messages])

    def encode(self, messages: Sequence[M]) -> Iterator[bytes]:
        """As few frames as hold these messages, in order. Always at least one."""
        batch: list[Raw] = []
        size = 0
        for message in messages:
            packed = Raw(pack(message))
            if batch and (size + len(packed) > MAX_BATCH_BYTES - 5 or len(batch) == MAX_ITEMS):  # 5 for the header
                yield self._frame(batch)
                batch, size = [], 0
            batch.append(packed)
            size += len(packed)
        yield self._frame(batch)

    def _frame(self, batch: list[Raw]) -> bytes:
        payload = encode(batch)
        return encode((self.version, (zlib.crc32(payload), payload)))

    def decode(self, frame: bytes) -> list[M]:
        """The messages of a frame, or PeerError. A frame is taken whole or not at all."""
        if len(frame) > MAX_FRAME_BYTES:
            raise PeerError(f"a frame has at most {MAX_FRAME_BYTES} bytes, not {len(frame)}")
        version, body = _decode(_ENVELOPE, frame)
        if version != self.version:
            raise VersionError(version, self.version, bytes(body))
        checksum, payload = _decode(_BODY, body)
        if checksum != zlib.crc32(payload):
            raise PeerError("a frame does not match its checksum")
        return list(_decode(self._many if len(payload) <= MAX_BATCH_BYTES else self._one, payload))


def pack(record: object) -> bytes:
    """A record on its own, as for a field that only some layers look into."""
    try:
        return encode(record)
    except UnicodeEncodeError:  # a path or a peer's JSON can hold lone surrogates
        return encode(_encodable(msgspec.to_builtins(record, builtin_types=[bytes])))


def unpack(kind: type[T], data: bytes) -> T:
    """Raises PeerError."""
    return _decode(Decoder(kind), data)


def _decode(decoder: Decoder[T], data: bytes | memoryview | Raw) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PeerError(f"not a valid frame: {str(error)[:200]}") from None


def _encodable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_encodable(each) for each in value]
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
