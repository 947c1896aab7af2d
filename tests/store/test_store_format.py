"""Format version 1: the files in `version_1/` must open in every later kvferry, so never write them again."""

import hashlib
import shutil
import struct
from pathlib import Path

import pytest
import torch
from oracle import Truth, bits, row_count
from safetensors import safe_open
from store_support import files, is_sound, key
from support import agreed, open_side

from kvferry.engine import Buffer, CacheSpec, DiskStore, Group

FIXTURE = Path(__file__).parent / "version_1"
TOKENS, SALT = list(range(1000, 1021)), b"tenant"
SPEC = CacheSpec(
    "fixture@1",
    [
        Buffer("0.k", 0, "full", 2, 4, torch.bfloat16),
        Buffer("0.scale", 0, "full", 2, 1, torch.float32),
        Buffer("1.k", 1, "window", 1, 3, torch.float8_e4m3fn),
        Buffer("2.k", 2, "compressed", 1, 5, torch.float16),
        Buffer("3.page", 3, "opaque", 1, 20, torch.uint8),
        Buffer("4.state", 4, "state", 2, 6, torch.float32),
    ],
    [
        Group("full"),
        Group("window", "window", 8),
        Group("compressed", "compressed", 4),
        Group("opaque", "opaque", 8),
        Group("state", "state"),
    ],
    encoding="fixture",
)
POOL = {"block_tokens": {"full": 4, "window": 4, "compressed": 8, "opaque": 8, "state": 1}}


class Fixed(Truth):
    """Bytes that no new version of NumPy can change."""

    def rows(self, buffer, tokens):
        count = row_count(self.groups[buffer.group], tokens)
        data = bytearray(hashlib.shake_256(buffer.name.encode()).digest(count * buffer.row_bytes))
        return bits(torch.frombuffer(data, dtype=buffer.dtype)).reshape(count, buffer.heads, buffer.width)


TRUTH = Fixed(SPEC, len(TOKENS))


async def write(folder):
    """How the fixture was made, but that its window has the rows before 13 too."""
    store = DiskStore(folder, SPEC, max_bytes=1 << 20)
    async with open_side(SPEC, tp=2, pool=POOL) as side:
        assert (await agreed(side.send("a", side.extents(TOKENS, TRUTH, salt=SALT), to=store))).verified


@pytest.mark.parametrize("index", ["kept", "lost"])
async def test_a_store_of_version_1_opens_and_loads(tmp_path, index):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    if index == "lost":
        (folder / "kvferry-v1/index.sqlite").unlink()
    store = DiskStore(folder, SPEC)
    assert store.match([*TOKENS, 7], salt=SALT) == 21
    assert store.stats()["max_bytes"] == (1 << 20 if index == "kept" else None)
    async with open_side(SPEC, pool=POOL) as side:
        extents = side.extents(TOKENS, salt=SALT)
        assert (await agreed(side.receive("a", extents, store))).verified
        assert side.holds(TRUTH, extents)
    assert is_sound(folder)


async def test_version_1_is_still_written_the_same(tmp_path):
    await write(tmp_path)
    new, old = ({path.name: path.read_bytes() for path in files(folder)} for folder in (tmp_path, FIXTURE))
    assert [name.rpartition("-")[2] for name in new if new[name] != old.get(name)] == ["3.safetensors"]  # that window
    assert len(new) == len(old)


def mix(value):
    value %= 1 << 64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % (1 << 64)
    value = (value ^ value >> 27) * 0x94D049BB133111EB % (1 << 64)
    return value ^ value >> 31


def digest(buffer, head, row, values):
    data, golden = values.numpy().tobytes(), 0x9E3779B97F4A7C15
    words = struct.iter_unpack("<Q", data + bytes(-len(data) % 8))
    keyed = [word ^ mix(n * golden) for n, (word,) in enumerate(words, start=1)]
    return mix(sum((x & 0xFFFFFFFF) * (x >> 32) + x for x in keyed) + (buffer << 48 | head << 32 | row) * golden)


def test_the_safetensors_library_reads_what_the_docs_describe():
    seen = set()
    for path in files(FIXTURE):
        with safe_open(path, "pt") as file:
            meta, names = file.metadata(), file.offset_keys()
            stored, *tensors = map(file.get_tensor, names)
        tokens, first, run = (int(meta[name]) for name in ("tokens", "first_row", "digest_rows"))
        entry = key(SPEC, TOKENS[:tokens], SALT)
        assert (meta["format"], meta["version"], meta["spec"], meta["key"]) == ("kvferry", "1", SPEC.fingerprint, entry)
        assert (path.parent.name, path.name[:64], names[0]) == (entry[:2], entry, "digests")
        seal, columns = int.from_bytes(bytes.fromhex(entry)[:8], "little"), []
        for place, name, tensor in zip(meta["heads"].split(","), names[1:], tensors, strict=True):
            number, head = map(int, place.split(":"))
            buffer, rows, stop = SPEC.buffers[number], range(first, first + len(tensor)), head + tensor.shape[1]
            assert (name, tensor.dtype) == (f"{buffer.name}[{head}:{stop}]", buffer.dtype)
            truth = TRUTH.rows(buffer, len(TOKENS))
            assert torch.equal(bits(tensor), truth[first : rows.stop, head:stop])
            for each in range(head, stop):
                runs = dict.fromkeys((row // run for row in rows), seal)
                for row in rows:
                    runs[row // run] += digest(number, each, row, truth[row, each])
                columns.append([total % (1 << 64) for total in runs.values()])
            seen.add(buffer)
        assert stored.T.tolist() == columns
    assert seen == set(SPEC.buffers)
