"""Specs, and pools: their sizes, and the views that they take or refuse."""

import pytest
import seam.memory
import torch
from support import RECURRENT, SPEC, WINDOWED, spec_with

from kvferry.engine import Buffer, CacheSpec, Engine, Group, KVPool, RankGroup, Shard

BLOCK = 16 * SPEC.bytes_per_token


def views(**changed):
    return {buffer.name: torch.zeros(8, 16, 4, 16, dtype=torch.bfloat16) for buffer in SPEC.buffers} | changed


def test_a_spec_counts_one_logical_copy():
    llama = CacheSpec.attention(model="llama", layers=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16)
    assert (llama.bytes_per_token, llama.fixed_bytes) == (131_072, 0)
    row = 4 * (8 + 3) * 2
    mixed = spec_with(Group("c", "compressed", 4), Group("w", "window", 32), Group("s", "state"))
    assert (mixed.bytes_per_token, mixed.fixed_bytes) == (row // 4, 33 * row)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: CacheSpec("m", [*SPEC.buffers, SPEC.buffers[0]], SPEC.groups), "two buffers are named '0.k'"),
        (lambda: CacheSpec("m", SPEC.buffers, [Group("other")]), r"use groups \['full'\]"),
        (lambda: CacheSpec("", SPEC.buffers, SPEC.groups), "must name the weights"),
        (lambda: Buffer("0.k", 0, "full", 0, 8, torch.float16), "heads must be"),
        (lambda: Buffer("0.k", 0, "full", 1, 8, "float16"), "must be a torch dtype"),
        (lambda: Group("g", "sliding"), "kind must be one of"),
        (lambda: Shard(2, 2), "tp_rank 2 is outside"),
        (lambda: Shard(cp_size=2), "context parallelism"),
        (lambda: KVPool.allocate(SPEC), "num_blocks, max_tokens"),
        (lambda: KVPool.allocate(SPEC, max_bytes=BLOCK - 1), "too few for one block"),
        (lambda: KVPool.allocate(SPEC, {"ful": 4}), "names group 'ful'"),
        (lambda: KVPool.allocate(SPEC, 4, layout="DHN"), "layout must be"),
        (lambda: KVPool.allocate(SPEC, 4, shard=Shard(layers=[7])), "holds no buffer"),
        (lambda: KVPool.allocate(SPEC, free_memory_fraction=1.5), "at most 1"),
    ],
)
def test_a_mistake_is_named(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


@pytest.mark.parametrize(
    ("limits", "blocks"),
    [
        ({"max_tokens": 100}, 6),
        ({"max_bytes": 5 * BLOCK + 1}, 5),
        ({"free_memory_fraction": 0.5}, 20),
        ({"num_blocks": 3, "max_tokens": 100}, 3),
        ({"num_blocks": 30, "max_tokens": 1000, "max_bytes": 9 * BLOCK, "free_memory_fraction": 0.5}, 9),
        ({"max_bytes": 5 * BLOCK, "shard": Shard(0, 2)}, 10),
        ({"max_tokens": 100, "agree": lambda tokens: min(tokens, 32)}, 2),
    ],
)
def test_the_smallest_limit_wins(limits, blocks, monkeypatch):
    seam.memory.report_free_bytes(monkeypatch, 40 * BLOCK)
    assert KVPool.allocate(SPEC, **limits).num_blocks == blocks


def test_a_byte_limit_covers_every_group():
    pool = KVPool.allocate(RECURRENT, {"state": 10}, max_bytes=100_000)
    assert pool.num_blocks["state"] == 10
    assert 100_000 - 16 * RECURRENT.bytes_per_token < pool.nbytes <= 100_000


def test_more_than_the_free_memory_is_refused_with_both_figures():
    with pytest.raises(MemoryError, match=rf"needs {BLOCK << 34:,} bytes .* has [\d,]+ bytes"):
        KVPool.allocate(SPEC, 1 << 34)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    files = {
        "proc/self/cgroup": "0::/pod/worker",
        "proc/meminfo": "MemAvailable: 8000000 kB",
        "cgroup/pod/worker/memory.max": "max",
        "cgroup/pod/memory.max": "5000",
        "cgroup/pod/memory.current": "3000",
        "cgroup/pod/memory.stat": "anon 2500\ninactive_file 500",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    seam.memory.read_limits_from(monkeypatch, tmp_path / "proc", tmp_path / "cgroup")
    with pytest.raises(MemoryError, match="has 2,500 bytes"):
        KVPool.allocate(SPEC, 1)


def test_memory_order_is_only_strides():
    nhd, hnd = (KVPool.allocate(SPEC, 8, layout=order, shard=Shard(1, 2)).views["1.k"] for order in ("NHD", "HND"))
    assert nhd.shape == hnd.shape == (8, 16, 2, 16)
    assert nhd.is_contiguous()
    assert hnd.transpose(1, 2).is_contiguous()


def test_a_view_outlives_its_pool():
    view = KVPool.allocate(SPEC, 8).views["1.v"]
    assert view.fill_(3).sum() == 3 * view.numel()


ONE = torch.zeros(9, 16, 4, 16, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"0.k": ONE}, r"no view was given for \['0.v'"),
        (views(extra=ONE), r"no buffers named \['extra'\]"),
        (views(**{"1.k": ONE[:8].float()}), "'1.k' is torch.float32"),
        (views(**{"1.k": ONE[:8].transpose(1, 2)}), r"needs \[blocks, rows, 4, 16\]"),
        (views(**{"1.k": ONE}), "others in group 'full'"),
        (views(**{"1.k": ONE[:1].expand(8, -1, -1, -1)}), "'1.k' overlaps itself"),
        (views(**{"1.k": ONE[:8], "1.v": ONE[:8]}), "'1.k' and '1.v' overlap"),
        (views(**{"1.k": ONE[:8], "1.v": ONE[1:]}), "'1.k' and '1.v' overlap"),
    ],
)
def test_views_that_do_not_fit_the_spec_are_refused(given, cause):
    with pytest.raises(ValueError, match=cause):
        KVPool.wrap(SPEC, given)


def test_groups_may_alias_only_block_for_block():
    a, b = torch.zeros(9, 16, 4, 8, dtype=torch.float16), torch.zeros(8, 16, 4, 3, dtype=torch.float16)
    with pytest.raises(ValueError, match="not block for block"):
        KVPool.wrap(WINDOWED, {"0.a": a[:8], "1.a": a[1:], "0.b": b, "1.b": b})


@pytest.mark.parametrize("shard", [Shard(0, 2), Shard(layers=[0])])
@pytest.mark.parametrize("group", [None, RankGroup(0, 1, "ipc://unused")])
def test_a_sharded_pool_needs_its_group(shard, group):
    with pytest.raises(ValueError, match="no rank may admit a block alone"):
        Engine(KVPool.allocate(SPEC, 4, shard=shard), group=group)


def test_a_shards_layers_may_come_from_an_iterator():
    assert Shard(layers=iter([1, 0])) == Shard(layers=range(2))
