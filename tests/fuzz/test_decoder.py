"""Any bytes decode to valid messages or raise PeerError, and any valid messages come back as they went."""

import enum
import pickle
import tracemalloc

import msgpack
import pytest
from frame_checks import CODEC, TAGS, built, check_frame, example, framed, parts, plain
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvferry.engine.protocol import messages as m
from kvferry.transport.codec import MAX_FRAME_BYTES, MAX_ITEMS, MAX_TEXT_CHARS, PeerError, VersionError

seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)

LEAVES = {
    int: st.integers(0, (1 << 63) - 1),
    float: st.floats(0, allow_infinity=False),
    bool: st.booleans(),
    str: st.text("a\0\né€😀"),
    bytes: st.binary(),
    type(None): st.none(),
}


def values(kind):
    match parts(kind):
        case "union", kinds:
            return st.one_of(*map(values, kinds))
        case "list", [item]:
            return st.lists(values(item), max_size=3).map(tuple)
        case "record", fields:
            return st.tuples(*map(values, fields)).map(lambda row: built(kind, row))
    return st.sampled_from(kind) if issubclass(kind, enum.Enum) else LEAVES[kind]


def frame_of(*items, version=m.WIRE_VERSION):
    return framed(msgpack.packb(items), version)


def places(value, path=()):
    yield path
    for index, each in enumerate(value if isinstance(value, tuple) else ()):
        yield from places(each, (*path, index))


def replaced(value, path, new):
    return [replaced(each, path[1:], new) if n == path[0] else each for n, each in enumerate(value)] if path else new


@seeded
@given(st.lists(values(m.Message), max_size=3))
def test_messages_come_back_as_they_went(messages):
    [frame] = CODEC.encode(messages)
    decoded = check_frame(frame)
    assert (decoded, list(map(type, decoded))) == (messages, list(map(type, messages)))


@seeded
@given(values(m.Message), st.lists(st.tuples(st.integers(0), st.integers(0, 3), st.binary(max_size=5)), max_size=3))
def test_a_damaged_frame_is_refused_or_valid(message, edits):
    [frame] = CODEC.encode([message])
    assert all(check_frame(frame[:length]) is None for length in range(len(frame)))
    batch = msgpack.unpackb(frame)[1][1]
    for at, length, new in edits:
        at %= len(batch) + 1
        check_frame(framed(batch := batch[:at] + new + batch[at + length :]))


@seeded
@given(values(m.Message))
def test_a_frame_with_any_one_bit_flipped_is_refused(message):
    [frame] = CODEC.encode([message])
    number = int.from_bytes(frame)
    flipped = [check_frame((number ^ 1 << bit).to_bytes(len(frame))) for bit in range(8 * len(frame))]
    assert all(messages in (None, [message]) for messages in flipped)  # a number has more than one encoding


@pytest.mark.parametrize("tag", TAGS)
def test_a_value_of_any_type_in_any_field_is_refused_or_valid(tag):
    odd = [None, True, 1, -1, 1 << 63, 0.5, -0.5, float("nan"), float("inf"), "send", "?", b"", [], [[]], {}, {"a": 1}]
    odd += ["x" * (MAX_TEXT_CHARS + 1), msgpack.ExtType(1, b""), msgpack.Timestamp(0)]
    item = tag, *plain(example(TAGS[tag]))
    assert check_frame(frame_of(item)) == [example(TAGS[tag])]
    results = [check_frame(frame_of(replaced(item, path, value))) for path in places(item) for value in odd]
    assert results.count(None) > len(results) / 2


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(b"", id="empty"),
        pytest.param(framed(b"\x07"), id="a batch that is no array"),
        pytest.param(b"\x07", id="a bare integer"),
        pytest.param(b"\x82\xa1a", id="a cut-off map"),
        pytest.param(pickle.dumps(m.Renew()), id="a pickle"),
        pytest.param(frame_of([5]) + b"\0", id="trailing bytes"),
        pytest.param(frame_of([5], [99]), id="an unknown tag after a good message"),
        pytest.param(frame_of([5, 0]), id="a field too many"),
        pytest.param(framed(b"\x91\x93\x0e\xa4miss\xa1\xff"), id="not UTF-8"),
        pytest.param(b"\x91" * 100_000, id="deep nesting"),
        pytest.param(framed(b"\x91" * 100_000), id="deep nesting in a batch"),
        pytest.param(framed(b"\xdd\xff\xff\xff\xff"), id="an array that claims 4 billion items"),
        pytest.param(b"\x92\x02\x92\x00\xc6\xff\xff\xff\xff", id="bytes that claim 4 GiB"),
        pytest.param(frame_of(*[[5]] * (MAX_ITEMS + 1)), id="too many items"),
    ],
)
def test_stray_traffic_is_refused(frame):
    assert check_frame(frame) is None


def test_a_frame_past_the_limit_is_refused_by_name():
    with pytest.raises(PeerError, match=f"at most {MAX_FRAME_BYTES} bytes"):
        CODEC.decode(frame_of([25, 0, bytes(MAX_FRAME_BYTES)]))


TINY_ARRAYS = b"\xdc\x00\x40" + (b"\xdc\xff\xff" + b"\x91\0" * 0xFFFF) * 64
TINY_SPANS = msgpack.packb([[3, "a", 0, "", 0, 0, b"", False, 0, [[b"", 0, 0, 0]] * 0xFFFF]] * 32)


@pytest.mark.parametrize("batch", [TINY_ARRAYS, TINY_SPANS], ids=["arrays", "valid spans"])
def test_a_frame_of_tiny_arrays_cannot_blow_up_memory(batch):
    frame = framed(batch)
    tracemalloc.start()
    try:
        with pytest.raises(PeerError, match="array` of length 1"):
            CODEC.decode(frame)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(frame)
    finally:
        tracemalloc.stop()


def test_another_wire_version_is_named():
    with pytest.raises(VersionError, match=f"speaks wire version 99, and this side speaks {m.WIRE_VERSION}"):
        CODEC.decode(frame_of(["anything"], version=99))


@pytest.mark.parametrize("messages", [[m.Renew()] * (MAX_ITEMS + 1), [m.Settle(0, bytes(1 << 20))] * 17])
def test_a_long_batch_is_cut_into_frames_that_each_decode(messages):
    frames = list(CODEC.encode(messages))
    assert len(frames) > 1
    assert [message for frame in frames for message in CODEC.decode(frame)] == messages
