"""Whatever happens to the files, a load admits no wrong byte, and the store mends."""

import os
import random
import shutil

import pytest
import seam.store
from oracle import Truth
from store_support import files, flip, header, is_sound, load, match, save
from support import RECURRENT, SPEC, WINDOWED, agreed, open_side, prompt

from kvferry.engine import DiskStore
from kvferry.engine.cli.main import main


def front_bytes(path):
    return 8 + int.from_bytes(path.read_bytes()[:8], "little")


DAMAGE = {
    "a bit of the rows": lambda path, _: flip(path, -100),
    "a bit of the digests": lambda path, _: flip(path, front_bytes(path) + 3),
    "a bit of the header": lambda path, _: flip(path, 70),
    "deleted": lambda path, _: path.unlink(),
    "emptied": lambda path, _: os.truncate(path, 0),
    "cut short": lambda path, _: os.truncate(path, path.stat().st_size - 1),
    "zeroed": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "another prompt's file": lambda path, other: shutil.copyfile(other, path),
    "another prompt's sectors": lambda path, other: path.write_bytes(
        path.read_bytes()[:512] + other.read_bytes()[512:]
    ),
}


async def damaged(side, folder, damage):
    """A store with six entries of a prompt, of which the fourth is damaged."""
    store, elsewhere = DiskStore(folder / "store", SPEC), DiskStore(folder / "elsewhere", SPEC)
    await save(side, store, 96)
    await save(side, elsewhere, 96, seed=1)
    DAMAGE[damage](files(store.path, 64)[0], files(elsewhere.path, 64)[0])
    return store


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_entry_is_a_miss_from_there_on_is_counted_and_is_written_again(tmp_path, damage):
    async with open_side() as side:
        store = await damaged(side, tmp_path, damage)
        assert not is_sound(store.path)
        verdict = await load(side, store, 96)
        assert (verdict.reason, verdict.verified_tokens) == ("miss", 48)
        before = side.engines[0].stats()
        assert (match(store, 96), store.stats()["damaged"], before["files_damaged"]) == (48, 1, 1)
        await save(side, store, 96)
        assert side.engines[0].stats()["bytes_saved"] - before["bytes_saved"] == 16 * SPEC.bytes_per_token
        assert (await load(side, store, 96)).verified
    assert is_sound(store.path)


async def test_without_the_seal_another_prompts_sectors_would_pass(tmp_path, monkeypatch):
    seam.store.drop_seals(monkeypatch)
    async with open_side() as side:
        store, extents = await damaged(side, tmp_path, "another prompt's sectors"), side.extents(prompt(96), seed=9)
        assert (await agreed(side.receive("a", extents, store))).verified
        assert not side.holds(Truth(SPEC, 96), extents)


async def test_with_no_repair_left_the_bad_file_is_still_dropped(tmp_path):
    async with open_side(max_repairs=0) as side:
        store = await damaged(side, tmp_path, "a bit of the rows")
        verdict = await load(side, store, 96)
        assert verdict.reason == "content"
        assert verdict.verified_tokens <= 48
    assert (match(store, 96), store.stats()["damaged"]) == (48, 1)


async def test_a_save_notices_a_missing_file_before_any_load_has(tmp_path):
    async with open_side() as side:
        store = await damaged(side, tmp_path, "deleted")
        await save(side, store, 96)
        assert (await load(side, store, 96)).verified


async def test_damage_that_one_rank_sees_stops_all_ranks_there(tmp_path):
    store = DiskStore(tmp_path, SPEC)
    async with open_side(tp=2) as side:
        await save(side, store, 96)
        flip(next(path for path in files(tmp_path, 80) if "0.k[2:4]" in header(path)), -1)
        verdict = await load(side, store, 96)
    assert (verdict.reason, verdict.verified_tokens) == ("miss", 64)


@pytest.mark.parametrize("spec", [SPEC, WINDOWED, RECURRENT])
async def test_random_damage_never_gives_a_wrong_byte(tmp_path, spec):
    store, rng, kept = DiskStore(tmp_path, spec), random.Random(1), set()
    async with open_side(spec, tp=2) as writer, open_side(spec, tp=3, pool={"block_tokens": 8}) as reader:
        for _ in range(12):
            for length in 40, 100:
                whole = (await save(writer, store, length)).verified_tokens
            for path in rng.sample(files(tmp_path), rng.randint(1, 3)):
                flip(path, rng.randrange(path.stat().st_size)) if rng.random() < 0.7 else path.unlink()
            kept.add((await load(reader, store, 100)).verified_tokens)
        for _ in range(10):  # each load finds the first damage on its way
            await save(writer, store, 100)
            if (await load(reader, store, 100)).verified_tokens == whole:
                break
        else:
            pytest.fail("the store did not mend")
    assert len(kept) > 1


@pytest.mark.parametrize("damage", ["deleted", "emptied", "zeroed", "a bit of the header"])
async def test_a_lost_index_is_built_again_from_the_files(tmp_path, damage):
    store = DiskStore(tmp_path, RECURRENT)
    async with open_side(RECURRENT) as side:
        await save(side, store, 100)
        index = tmp_path / "kvferry-v1/index.sqlite"
        flip(index, 3) if damage == "a bit of the header" else DAMAGE[damage](index, None)
        assert match(store, 100) == 0
        assert (await load(side, store, 100)).verified
    assert match(store, 100) == 100
    assert is_sound(tmp_path)


async def test_random_damage_to_the_index_never_keeps_the_store_shut(tmp_path):
    rng, index, hits = random.Random(2), tmp_path / "kvferry-v1/index.sqlite", 0
    async with open_side(WINDOWED) as side:
        await save(side, DiskStore(tmp_path, WINDOWED), 100)
        sound = index.read_bytes()
        places = [offset for offset, value in enumerate(sound) if value]
        for _ in range(40):
            data = bytearray(sound)
            data[rng.choice(places)] = rng.randrange(256)
            index.write_bytes(data)
            store = DiskStore(tmp_path, WINDOWED)
            assert match(store, 100) <= 100
            verdict = await load(side, store, 100)
            assert verdict.reason in (None, "miss")
            hits += verdict.verified
            assert (await save(side, store, 100)).reason in (None, "io_error")
            store.stats()
            if not verdict:  # SQLite can't see all damage, but a repair can
                main(["store", "check", "--repair", str(tmp_path)])
                assert (await save(side, store, 100)).verified
                assert (await load(side, store, 100)).verified
    assert hits > 20, "most damage is either harmless, or found and mended by the load itself"


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data[:18] + b"\x09" + data[19:],  # SQLite takes this for a file that it may only read
        lambda data: data.replace(b"clock INT,", b"clock INT "),
    ],
)
def test_an_index_that_sqlite_accepts_but_is_not_ours_is_built_again(tmp_path, change):
    DiskStore(tmp_path, SPEC)
    index = tmp_path / "kvferry-v1/index.sqlite"
    index.write_bytes(change(index.read_bytes()))
    assert DiskStore(tmp_path, SPEC, max_bytes=1 << 20).stats()["max_bytes"] == 1 << 20
    assert is_sound(tmp_path)


async def test_a_folder_that_is_deleted_while_in_use_comes_back(tmp_path):
    store = DiskStore(tmp_path / "store", SPEC, max_bytes=1 << 20)
    async with open_side() as side:
        await save(side, store, 96)
        shutil.rmtree(store.path)
        assert (match(store, 96), (await load(side, store, 96)).verified_tokens) == (0, 0)
        await save(side, store, 96)
        assert (await load(side, store, 96)).verified
    assert store.stats()["max_bytes"] == 1 << 20
