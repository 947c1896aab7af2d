"""Saving and loading prompts whose right bytes the oracle knows."""

import hashlib
import itertools
import json
import random
import struct

import torch
from hypothesis import strategies as st
from oracle import Truth, photograph, same
from support import agreed, open_side, prompt

from kvferry.engine import Buffer, CacheSpec, Group
from kvferry.engine.cli.main import main

GROUPS = [("full", 1), ("window", 5), ("window", 32), ("compressed", 3), ("compressed", 4), ("opaque", 8), ("state", 1)]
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


@st.composite
def specs(draw):
    kinds = draw(st.lists(st.sampled_from(GROUPS), min_size=1, max_size=3))
    groups = [Group(f"g{n}", *kind) for n, kind in enumerate(kinds)]
    dtypes = [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.complex64]
    shape = st.tuples(st.integers(1, 5), st.sampled_from([1, 3, 8, 33]), st.sampled_from(dtypes))
    count = draw(st.integers(max(2, len(groups)), 4))
    buffers = [Buffer(f"b{n}", n % 2, groups[n % len(groups)].name, *draw(shape)) for n in range(count)]
    return CacheSpec("random@1", buffers, groups)


def open_any(spec, seed):
    rng = random.Random(seed)
    rows = {g.name: 1 if g.kind in ("state", "opaque") else rng.choice([1, 4, 7, 16]) for g in spec.groups}
    sizes = {group.name: rows[group.name] * group.row_tokens for group in spec.groups}
    pool = {"num_blocks": 128, "block_tokens": sizes, "layout": rng.choice(["NHD", "HND"])}
    stages = rng.choice([None, None, [[1], [0]]]) if spec.layers > 1 else None
    return open_side(spec, rng.randint(1, 3), stages, pool=pool, chunk_bytes=rng.choice([200, 1 << 20]), timeout_s=60)


async def round_trip(store, length, valid, seed):
    """Two set-ups save a part and the whole. A third loads it, and no byte changes but those that it lacks."""
    spec = store.spec
    for tokens, setup in (length // 2, seed), (length, seed + 1):
        async with open_any(spec, setup) as side:
            saved = await save(side, store, tokens)
    kept = saved.verified_tokens
    assert saved.verified
    assert kept == length if spec.kinds & {"window", "state"} else length - 48 < kept <= length
    assert match(store, length + 9) == kept
    async with open_any(spec, seed + 2) as side:
        valid, truth = min(valid, kept), Truth(spec, kept)
        extents = side.extents(prompt(kept), valid_tokens=valid)
        before = [photograph(pool) for pool in side.pools]
        verdict = await agreed(side.receive("exact", extents, store))
        assert (verdict.verified, verdict.verified_tokens, verdict.repairs) == (True, kept, 0), verdict
        for pool, extent, photo in zip(side.pools, extents, before, strict=True):
            assert same(photograph(pool), truth.received(photo, pool, extent, valid))
        for other in length + 9, max(4, length - 9):
            assert (await load(side, store, other)).verified_tokens == match(store, other)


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
    """An entry's key, as docs/reuse/store.md gives it."""
    prefix = hashlib.sha256(struct.pack("<q", len(salt)) + salt + struct.pack(f"<{len(tokens)}q", *tokens)).digest()
    return hashlib.sha256(bytes.fromhex(spec.fingerprint) + prefix).hexdigest()


def stranded(folder, spec, prompts):
    """The ends of those entries that are on disk though an earlier one of their prompt is not."""
    held, ends = {path.name[:64] for path in files(folder)}, []
    for tokens in prompts:
        found = {end: key(spec, tokens[:end]) in held for end in range(16, len(tokens) + 1, 16)}
        ends += [end for end in found if found[end] and not found.get(end - 16, True)]
    return ends
