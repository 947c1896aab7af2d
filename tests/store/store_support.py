"""Saving and loading prompts whose right bytes the oracle knows."""

import hashlib
import itertools
import json
import struct

from oracle import Truth
from support import agreed, prompt

from kvferry.engine.cli.main import main

_ids = map(str, itertools.count())


async def save(side, store, length, seed=0, **options):
    extents = side.extents(prompt(length, seed), Truth(side.pools[0].spec, length, seed), seed=seed, **options)
    return await agreed(side.send(next(_ids), extents, to=store))


async def load(side, store, length, seed=0, **options):
    """Checks that whatever the load admits is exact. Every load gets other blocks, so old bytes can't pass for new."""
    id = next(_ids)
    extents = side.extents(prompt(length, seed), seed=id, **options)
    verdict = await agreed(side.receive(id, extents, store))
    assert side.holds(Truth(side.pools[0].spec, length, seed), extents, verdict.verified_tokens)
    return verdict


def match(store, length, seed=0):
    return store.match(prompt(length, seed), salt=b"")


def header(path):
    with path.open("rb") as stream:
        return json.loads(stream.read(int.from_bytes(stream.read(8), "little")))


def files(folder, tokens=None):
    """The files of all entries, or of those that end after this many tokens."""
    found = sorted(folder.glob("kvferry-v1/entries/*/*.safetensors"))
    return [path for path in found if tokens is None or header(path)["__metadata__"]["tokens"] == str(tokens)]


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)


def is_sound(folder):
    return main(["store", "check", str(folder)]) == 0


def key(spec, tokens, salt=b""):
    """An entry's key, as docs/store.md gives it."""
    prefix = hashlib.sha256(struct.pack("<q", len(salt)) + salt + struct.pack(f"<{len(tokens)}q", *tokens)).digest()
    return hashlib.sha256(bytes.fromhex(spec.fingerprint) + prefix).hexdigest()


def stranded(folder, spec, prompts):
    """The ends of those entries that are on disk though an earlier one of their prompt is not."""
    held, ends = {path.name[:64] for path in files(folder)}, []
    for tokens in prompts:
        found = {end: key(spec, tokens[:end]) in held for end in range(16, len(tokens) + 1, 16)}
        ends += [end for end in found if found[end] and not found.get(end - 16, True)]
    return ends
