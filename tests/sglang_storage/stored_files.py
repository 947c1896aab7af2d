"""Finds and damages a disk store's files, by the safetensors format alone."""

import json


def metadata(path):
    data = path.read_bytes()
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]


def files(folder):
    return set(folder.rglob("*.safetensors"))


def ending_at(paths, tokens):
    return sorted(path for path in paths if metadata(path)["tokens"] == str(tokens))


def zero(path):
    """The second half of the rows. The header, the digests and the size stay as they were."""
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def flip(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-1])


def remove(path):
    path.unlink()


DAMAGES = zero, flip, cut, remove
