"""The cap, the order of eviction, and what a store may do to its folder."""

import errno
import fcntl
import os
import pickle
import random
import resource
import sqlite3
import stat
import threading
from collections import Counter
from contextlib import closing

import pytest
import seam.store
import torch
from store_support import bytes_in, contents, files, is_sound, load, match, save, stranded
from support import BLOCK_BYTES, SPEC, agreed, ferry, open_side, prompt, until

from kvferry.engine import CacheSpec, DiskStore
from kvferry.engine.cli.main import main


async def test_the_least_recently_used_prompt_goes_from_its_end(tmp_path):
    store = DiskStore(tmp_path, SPEC, max_bytes=30 * BLOCK_BYTES)
    async with open_side() as side:
        for seed in 0, 1:
            await save(side, store, 160, seed)
        await load(side, store, 160, seed=0)
        match(store, 160, seed=1)  # which is no use
        await save(side, store, 160, seed=2)
        assert [match(store, 160, seed) for seed in (0, 2)] == [160, 160]
        assert 0 < (await load(side, store, 160, seed=1)).verified_tokens == match(store, 160, seed=1) < 160
    assert store.stats()["evicted"] == 30 - len(files(tmp_path))
    assert 28 * BLOCK_BYTES < bytes_in(tmp_path) == store.stats()["bytes"] <= 30 * BLOCK_BYTES


async def test_no_order_of_use_passes_the_cap_or_strands_an_entry(tmp_path):
    store, rng = DiskStore(tmp_path, SPEC, max_bytes=24 * BLOCK_BYTES), random.Random(0)
    async with open_side(tp=2) as side:
        for _ in range(60):
            length, seed = rng.randint(1, 200), rng.randrange(5)
            if rng.random() < 0.6:
                assert (await save(side, store, length, seed)).verified_tokens == length // 16 * 16
            assert (await load(side, store, length, seed)).verified_tokens == match(store, length, seed)
            assert bytes_in(tmp_path) <= 24 * BLOCK_BYTES
            assert not stranded(tmp_path, SPEC, [prompt(200, seed) for seed in range(5)])
    assert store.stats()["evicted"] > 20
    assert is_sound(tmp_path)


async def test_a_prompt_larger_than_the_cap_keeps_its_start(tmp_path):
    store = DiskStore(tmp_path, SPEC, max_bytes=10 * BLOCK_BYTES)
    async with open_side() as side:
        verdict = await save(side, store, 400)
        assert (verdict.reason, f"max_bytes={10 * BLOCK_BYTES}" in verdict.detail) == ("io_error", True)
        assert 0 < verdict.verified_tokens == (await load(side, store, 400)).verified_tokens
    assert bytes_in(tmp_path) <= 10 * BLOCK_BYTES


async def test_the_cap_is_remembered_covers_every_model_and_can_change(tmp_path):
    other = CacheSpec("tiny@2", SPEC.buffers, SPEC.groups)
    async with open_side() as side, open_side(other) as stranger:
        await save(side, DiskStore(tmp_path, SPEC, max_bytes=20 * BLOCK_BYTES), 200)
        await save(stranger, DiskStore(tmp_path, other), 200)
        assert 18 * BLOCK_BYTES < bytes_in(tmp_path) <= 20 * BLOCK_BYTES
        assert match(DiskStore(tmp_path, SPEC, max_bytes=8 * BLOCK_BYTES), 200) == 0
        assert bytes_in(tmp_path) <= 8 * BLOCK_BYTES
        await save(side, DiskStore(tmp_path, SPEC, max_bytes=1 << 70), 800)
        assert match(DiskStore(tmp_path, SPEC), 800) == 800


async def test_a_write_that_fails_half_way_is_reported_and_leaves_nothing(tmp_path):
    spec = CacheSpec.attention(model="wide@1", layers=2, kv_heads=4, head_dim=512, dtype=torch.bfloat16)
    store, limits = DiskStore(tmp_path, spec), resource.getrlimit(resource.RLIMIT_FSIZE)
    async with open_side(spec, pool={"num_blocks": 8}) as side, open_side(spec, pool={"num_blocks": 8}) as decode:
        await save(side, store, 32)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 * spec.bytes_per_token, limits[1]))
        try:
            verdict = await save(side, store, 96)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (verdict.reason, verdict.verified_tokens) == ("io_error", 32)
        assert os.strerror(errno.EFBIG) in verdict.detail
        assert (len(files(tmp_path)), bytes_in(tmp_path)) == (2, store.stats()["bytes"])
        assert (await ferry(side, decode)).verified
        assert (await save(side, store, 96)).verified
        assert (await load(decode, store, 96)).verified


async def test_an_error_that_is_not_the_files_fault_costs_no_file(tmp_path, monkeypatch):
    store = DiskStore(tmp_path, SPEC)
    async with open_side() as side:
        await save(side, store, 96)
        with monkeypatch.context() as patch:
            seam.store.run_out_of_descriptors(patch)
            verdict = await load(side, store, 96)
        assert (verdict.reason, verdict.verified_tokens) == ("io_error", 0)
        assert (await load(side, store, 96)).verified


async def test_a_disk_that_stops_answering_costs_a_timeout_and_touches_no_page(tmp_path, monkeypatch):
    store, awake = DiskStore(tmp_path, SPEC), threading.Event()
    async with open_side() as side:
        await save(side, store, 96)
    seam.store.before_read(monkeypatch, awake.wait)
    async with open_side(timeout_s=0.3) as side:
        try:
            before = side.pools[0].views["0.k"].view(torch.int16).clone()
            assert (await load(side, store, 96)).reason == "timeout"
        finally:
            awake.set()
    assert torch.equal(side.pools[0].views["0.k"].view(torch.int16), before)


async def test_a_frozen_holder_of_the_lock_delays_saves_but_not_their_cancel_nor_loads(tmp_path):
    store = DiskStore(tmp_path, SPEC)
    async with open_side() as side:
        await save(side, store, 96)
        holder = os.open(tmp_path / "kvferry-v1", os.O_RDONLY)
        try:
            fcntl.flock(holder, fcntl.LOCK_EX)
            sends = side.send("blocked", side.extents(prompt(16, 1), seed=1)[:1], to=store)
            extents = side.extents(prompt(96), seed=1, first=1)
            assert (await agreed(side.receive("free", extents, store))).verified
            assert not sends[0].done()
            sends[0].cancel()
            await until(sends[0].done)
        finally:
            os.close(holder)
        assert sends[0].result().reason == "cancelled"


async def test_files_are_private_whatever_the_umask(tmp_path):
    umask = os.umask(0)
    try:
        async with open_side() as side:
            await save(side, DiskStore(tmp_path / "store", SPEC), 96)
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_another_users_store_is_refused(tmp_path, monkeypatch):
    DiskStore(tmp_path, SPEC)
    seam.store.become_another_user(monkeypatch)
    with pytest.raises(PermissionError, match="belongs to another user"):
        DiskStore(tmp_path, SPEC)


async def test_other_things_in_the_folder_are_never_touched(tmp_path):
    for name in "thesis.tex", "model.safetensors", "entries/00/x.safetensors", "kvferry-v1/entries/00/notes.txt":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    tmp_path.chmod(0o755)
    before = contents(tmp_path)
    store = DiskStore(tmp_path, SPEC, max_bytes=10 * BLOCK_BYTES)
    async with open_side() as side:
        for seed in range(3):
            await save(side, store, 96, seed)
    (tmp_path / "kvferry-v1/index.sqlite").unlink()
    assert main(["store", "check", "--repair", str(tmp_path)]) == main(["store", "prune", "--all", str(tmp_path)]) == 0
    assert not files(tmp_path)
    assert contents(tmp_path).items() >= before.items()
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755
    with pytest.raises(NotADirectoryError, match="this is a file"):
        DiskStore(tmp_path / "thesis.tex", SPEC)


async def test_a_newer_format_is_refused_by_name_and_left_untouched(tmp_path, capsys):
    async with open_side() as side:
        await save(side, DiskStore(tmp_path, SPEC), 96)
    (tmp_path / "kvferry-v1").rename(tmp_path / "kvferry-v12")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="has format version 12, and this kvferry knows only version 1"):
        DiskStore(tmp_path, SPEC, max_bytes=1)
    for action in ["stats"], ["check", "--repair"], ["prune", "--all"]:
        assert main(["store", *action, str(tmp_path)]) == 1
        assert "format version 12" in capsys.readouterr().err
    assert contents(tmp_path) == before


async def test_a_store_that_is_opened_again_or_unpickled_is_the_same_peer(tmp_path):
    async with open_side() as side:
        await save(side, DiskStore(tmp_path, SPEC), 32)
        for store in DiskStore(str(tmp_path), SPEC), pickle.loads(pickle.dumps(DiskStore(tmp_path, SPEC))):
            assert match(store, 32) == 32
            assert (await load(side, store, 32)).verified
        assert side.engines[0].stats()["peers"] == {f"disk://{tmp_path}": "disk"}


async def test_a_lookup_takes_no_more_steps_among_100_000_entries_than_among_1_000(tmp_path, monkeypatch):
    """The first 1,000 are real. The rest are only rows of the index, which is all that a lookup reads."""
    spec = CacheSpec.attention(model="speck@1", layers=1, kv_heads=1, head_dim=1, dtype=torch.uint8)
    store, connect = DiskStore(tmp_path, spec), sqlite3.connect
    async with open_side(spec, pool={"num_blocks": 250}, timeout_s=120) as side:
        for seed in range(4):
            await save(side, store, 4000, seed)
    folders = Counter(path.parent for path in files(tmp_path))
    assert (folders.total(), len(folders) > 200, max(folders.values()) < 20) == (1000, True, True)

    def cost():
        steps.clear()
        assert (match(store, 4000), match(store, 4000, seed=9)) == (4000, 0)
        return len(steps)

    steps = seam.store.record_index_steps(monkeypatch)
    few = cost()
    with closing(connect(tmp_path / "kvferry-v1/index.sqlite")) as index, index:
        index.execute("PRAGMA synchronous = OFF")
        index.execute(
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 99) "
            "INSERT INTO entries SELECT randomblob(32), tokens, used, bytes, parts, base FROM entries, n"
        )
    assert 0 < cost() <= 1.1 * few
    assert store.stats()["entries"] == 100_000
