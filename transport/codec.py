"""msgpack frames, checked at the door.

A frame is `[version, [checksum, batch]]`, and `batch` is the bytes of `[[tag, field, ...], ...]`. Messages are named
tuples, whose annotations are the schema. Numbers on the wire are never negative.
"""

from __future__ import annotations

import math
import types
import typing
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, Generic, TypeVar

import msgpack

MAX_FRAME_BYTES = 16 << 20
MAX_TEXT_CHARS = 4096
MAX_ITEMS = 1 << 16

T = TypeVar("T")
M = TypeVar("M", bound=tuple[Any, ...])
Reader = Callable[[Any], Any]

_MAX_ARRAYS = 1 << 18  # an array of one byte can cost 60 as an object


class PeerError(Exception):
    """A peer sent something that is not a valid frame."""


class VersionError(PeerError):
    """A peer speaks another version of the wire. `body` is the rest of its frame, unchecked."""

    def __init__(self, theirs: int, ours: int, body: tuple[Any, ...]) -> None:
        super().__init__(f"the peer speaks wire version {theirs}, and this side speaks {ours}")
        self.version, self.body = theirs, body


class Codec(Generic[M]):
    """Encodes and decodes one version of a set of messages."""

    def __init__(self, version: int, messages: Mapping[int, type[M]]) -> None:
        self.version = version
        self._tags = {kind: tag for tag, kind in messages.items()}
        self._readers = {tag: _reader(kind) for tag, kind in messages.items()}
        self._packer = msgpack.Packer(unicode_errors="replace")  # a path or a peer's JSON can hold lone surrogates

    def encode(self, messages: Sequence[M]) -> Iterator[bytes]:
        """As few frames as hold these messages, in order. Always at least one."""
        batch: list[bytes] = []
        size = 0
        for message in messages:
            packed = self._packer.pack((self._tags[type(message)], *message))
            if batch and (size + len(packed) > _MAX_ARRAYS or len(batch) == MAX_ITEMS):
                yield self._frame(batch)
                batch, size = [], 0
            batch.append(packed)
            size += len(packed)
        yield self._frame(batch)

    def _frame(self, batch: list[bytes]) -> bytes:
        payload = b"".join([self._packer.pack_array_header(len(batch)), *batch])
        frame: bytes = self._packer.pack((self.version, (zlib.crc32(payload), payload)))
        return frame

    def decode(self, frame: bytes) -> list[M]:
        """The messages of a frame, or PeerError. A frame is taken whole or not at all."""
        parsed = _parse(frame)
        if type(parsed) is not tuple or len(parsed) != 2 or type(parsed[0]) is not int or type(parsed[1]) is not tuple:
            raise PeerError("a frame must be [version, messages]")
        if parsed[0] != self.version:
            raise VersionError(parsed[0], self.version, parsed[1])
        match parsed[1]:
            case (checksum, bytes(payload)) if checksum == zlib.crc32(payload):
                batch = _parse(payload)
            case _:
                raise PeerError("a frame does not match its checksum")
        if type(batch) is not tuple:
            raise PeerError("a frame must hold an array of messages")
        messages = []
        for item in batch:
            if type(item) is not tuple or not item or type(item[0]) is not int or item[0] not in self._readers:
                raise PeerError("a message must start with a known tag")
            messages.append(self._readers[item[0]](item[1:]))
        return messages


def pack(record: tuple[Any, ...]) -> bytes:
    """A named tuple on its own, for a field that only some layers look into."""
    packed: bytes = msgpack.packb(record)
    return packed


def unpack(kind: type[T], data: bytes) -> T:
    record: T = _reader(kind)(_parse(data))
    return record


def _parse(data: bytes) -> Any:
    if len(data) > MAX_FRAME_BYTES:
        raise PeerError(f"a frame has at most {MAX_FRAME_BYTES} bytes, not {len(data)}")
    try:
        return msgpack.unpackb(
            data,
            use_list=False,
            max_array_len=min(MAX_ITEMS, len(data)),
            max_map_len=0,
            max_ext_len=0,
            list_hook=_array_counter() if len(data) > _MAX_ARRAYS else None,
        )
    except (ValueError, msgpack.UnpackException) as error:
        raise PeerError(f"not msgpack within the limits: {type(error).__name__}") from None


def _array_counter() -> Reader:
    left = iter(range(_MAX_ARRAYS))

    def count(array: Any) -> Any:
        if next(left, None) is None:
            raise PeerError(f"a frame has at most {_MAX_ARRAYS} arrays")
        return array

    return count


def _refuse(wanted: str, value: object) -> typing.NoReturn:
    raise PeerError(f"expected {wanted}, got a {type(value).__name__}")


_SCALARS: dict[Any, Reader] = {
    int: lambda v: v if type(v) is int and 0 <= v < 1 << 63 else _refuse("a count", v),
    float: lambda v: v if type(v) in (float, int) and 0 <= v < math.inf else _refuse("a duration", v),
    bool: lambda v: v if type(v) is bool else _refuse("a flag", v),
    bytes: lambda v: v if type(v) is bytes else _refuse("bytes", v),
    str: lambda v: v if type(v) is str and len(v) <= MAX_TEXT_CHARS else _refuse("a short text", v),
}


def _reader(kind: Any) -> Reader:
    """A function that checks a parsed value against an annotation, and builds it. The schema bounds the nesting."""
    if kind in _SCALARS:
        return _SCALARS[kind]
    arguments = typing.get_args(kind)
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        return _union_reader(arguments)
    if arguments and arguments[-1] is ...:
        item = _reader(arguments[0])
        return lambda v: tuple([item(each) for each in v]) if type(v) is tuple else _refuse("an array", v)
    if not arguments and issubclass(kind, Enum):
        members = {member.value: member for member in kind}
        return lambda v: members[v] if type(v) is str and v in members else _refuse(kind.__name__, v)
    fields = [_reader(field) for field in arguments or typing.get_type_hints(kind).values()]
    built = tuple if arguments else kind

    def read(value: Any) -> Any:
        if type(value) is not tuple or len(value) != len(fields):
            _refuse(f"the {len(fields)} fields of {kind.__name__}", value)
        return tuple.__new__(built, [field(each) for field, each in zip(fields, value, strict=False)])

    return read


def _union_reader(kinds: tuple[Any, ...]) -> Reader:
    optional = types.NoneType in kinds
    readers = {kind: _reader(kind) for kind in kinds if kind is not types.NoneType}
    first = next(iter(readers.values()))
    return lambda v: None if v is None and optional else readers.get(type(v), first)(v)
