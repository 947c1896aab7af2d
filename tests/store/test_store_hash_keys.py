"""A host that knows its blocks by hash, and holds only a stretch of a prompt at a time."""

import itertools
import pickle
import random

import pytest
from oracle import Truth
from support import RECURRENT, SPEC, WINDOWED, make_extent, make_pool, prompt

from kvferry.engine import BlockingEngine, DiskStore, Extent, MemoryStore, ObjectStore, tokens_from_hashes

_ids = map(str, itertools.count())


def hashes(count, seed=0):
    rng = random.Random(seed)
    return [rng.randbytes(32) for _ in range(count)]


@pytest.fixture(params=["disk", "memory", "objects"])
def store(request, tmp_path):
    if request.param == "objects":
        pytest.importorskip("obstore")
        return ObjectStore(f"file://{tmp_path}", SPEC)
    return DiskStore(tmp_path, SPEC) if request.param == "disk" else MemoryStore(SPEC, max_bytes=1 << 22)


@pytest.fixture
def engine():
    with BlockingEngine(make_pool()) as engine:
        yield engine


def save(engine, store, tokens, truth, start, stop):
    """Only the stretch's own blocks hold the truth."""
    blocks = make_extent(engine.pool, tokens, seed=start).blocks
    extent = Extent(tokens[:stop], [-1] * (start // 16) + blocks[start // 16 : stop // 16], salt=b"", save_from=start)
    truth.write(engine.pool, extent, start, stop)
    return engine.send(next(_ids), extent, to=store).result()


def test_stand_ins_never_change():
    stored = [-5763978960523418692, -6403311090724528862, -4507203867204929953, -3718869484806948687]
    assert tokens_from_hashes([b"a"], 4) == stored


def test_stand_ins_agree_as_far_as_their_hashes():
    first, second = (tokens_from_hashes(hashes(3) + hashes(2, seed), 16) for seed in (1, 2))
    assert [a == b for a, b in zip(first, second, strict=True)] == [True] * 48 + [False] * 32
    assert max(first) < 0
    assert not set(first) & set(tokens_from_hashes(hashes(3), 32))
    assert tokens_from_hashes([], 16) == []


@pytest.mark.parametrize(
    ("values", "block_tokens", "error"),
    [(["ab"], 16, "bytes, not str"), (b"ab", 16, "bytes, not int"), ([b""], 3, "at least 4"), ([b""], 1 << 40, "most")],
)
def test_bad_hashes_are_refused(values, block_tokens, error):
    with pytest.raises((TypeError, ValueError), match=error):
        tokens_from_hashes(values, block_tokens)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_stretches_add_up_in_any_order(engine, store, order):
    tokens, truth, ends = tokens_from_hashes(hashes(5), 32), Truth(SPEC, 160), (0, 32, 128, 160)
    for count, number in enumerate(order, 1):
        assert save(engine, store, tokens, truth, ends[number], ends[number + 1]).verified
        whole = next(n for n in range(4) if n not in order[:count])
        assert store.match(tokens, salt=b"") == ends[whole]
    extent = make_extent(engine.pool, tokens, seed="load")
    assert engine.receive("load", extent, source=store).result().verified
    assert truth.holds(engine.pool, extent)
    assert store.match(tokens_from_hashes(hashes(2) + hashes(3, seed=1), 32), salt=b"") == 64


def test_blocks_before_the_start_are_not_read(engine, store):
    extent = make_extent(engine.pool, prompt(64), save_from=32)
    assert engine.send("save", pickle.loads(pickle.dumps(extent)), to=store).result().verified
    assert store.match(extent.tokens, salt=b"") == 0


@pytest.mark.parametrize(
    ("blocks", "start", "error"),
    [([-1, -1, 2], 16, "hole at block 1"), ([0, 1, 2], 8, "multiple of an entry's 16"), ([0, 1, 2], 64, "at most 48")],
)
def test_a_bad_start_is_refused(engine, tmp_path, blocks, start, error):
    with pytest.raises(ValueError, match=error):
        engine.send("save", Extent(prompt(48), blocks, salt=b"", save_from=start), to=DiskStore(tmp_path, SPEC))


def test_a_peer_is_still_offered_every_block(engine):
    with pytest.raises(ValueError, match="hole at block 0"):
        engine.send("offer", Extent(prompt(32), [-1, 1], salt=b"", save_from=16))


@pytest.mark.parametrize("spec", [WINDOWED, RECURRENT], ids=["window", "state"])
def test_windows_and_state_are_saved_whole(tmp_path, spec):
    with BlockingEngine(make_pool(spec)) as engine, pytest.raises(ValueError, match="saved whole"):
        engine.send("save", make_extent(engine.pool, prompt(64), save_from=32), to=DiskStore(tmp_path, spec))
