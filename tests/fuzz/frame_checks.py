"""What must hold of the decoder for any bytes. The property test and the fuzzer share it."""

import enum
import types
import typing
import zlib
from functools import cache

import msgpack
import msgspec

from kvferry.engine.protocol.messages import CODEC, WIRE_VERSION, Message
from kvferry.transport.codec import MAX_ITEMS, MAX_TEXT_CHARS, PeerError

TAGS = {kind.__struct_config__.tag: kind for kind in typing.get_args(Message)}


def framed(batch, version=WIRE_VERSION):
    """Any bytes under a right checksum, so that they reach the decoder's other checks."""
    return msgpack.packb([version, [zlib.crc32(batch), batch]])


def check_frame(frame):
    """Either a PeerError, or messages that keep to the schema and survive a round trip. Returns them, or None."""
    try:
        messages = CODEC.decode(frame)
    except PeerError:
        return None
    assert all(type(message) in TAGS.values() and conforms(message, type(message)) for message in messages)
    assert [message for again in CODEC.encode(messages) for message in CODEC.decode(again)] == messages
    return messages


@cache
def parts(kind):
    """An annotation as ("union" | "list" | "record" | "leaf", its parts)."""
    arguments = typing.get_args(kind)
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        return "union", arguments
    if arguments:
        return ("list", arguments[:1]) if arguments[-1] is ... else ("record", arguments)
    is_record = issubclass(kind, tuple | msgspec.Struct)
    return ("record", tuple(typing.get_type_hints(kind).values())) if is_record else ("leaf", ())


def built(kind, fields):
    return tuple(fields) if typing.get_origin(kind) else kind(*fields)


def plain(value):
    """A record as nested tuples."""
    value = msgspec.structs.astuple(value) if isinstance(value, msgspec.Struct) else value
    return tuple(map(plain, value)) if isinstance(value, tuple) else value


def conforms(value, kind):
    match parts(kind):
        case "union", kinds:
            return any(conforms(value, each) for each in kinds)
        case "list", [item]:
            return type(value) is tuple and len(value) <= MAX_ITEMS and all(conforms(each, item) for each in value)
        case "record", fields:
            value = msgspec.structs.astuple(value) if isinstance(value, msgspec.Struct) else value
            return isinstance(value, tuple) and len(value) == len(fields) and all(map(conforms, value, fields))
    if kind is float:
        return type(value) in (int, float) and 0 <= value < float("inf")
    if type(value) is not kind:
        return False
    return 0 <= value < 1 << 63 if kind is int else kind is not str or len(value) <= MAX_TEXT_CHARS


def example(kind):
    """A value of this annotation, with no part left empty."""
    match parts(kind):
        case "union", kinds:
            return example(kinds[0])
        case "list", [item]:
            return (example(item),)
        case "record", fields:
            return built(kind, map(example, fields))
    return next(iter(kind)) if issubclass(kind, enum.Enum) else {str: "id", bytes: b"bytes"}.get(kind) or kind(1)
