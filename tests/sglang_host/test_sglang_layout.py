"""SGLang's pools as kvferry reads them, on stand-ins."""

import asyncio
import tempfile
from contextlib import AsyncExitStack

import pytest
import torch
from sglang_standins import CONFIG, PAGE, HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool, SWAKVPool

from kvferry.engine import Engine, Extent, RankGroup, Shard
from kvferry.engine.hosts.sglang.layout import Layout


def pool_of(host, rank=0, ranks=1):
    layout = Layout(host, CONFIG, Shard(rank, ranks), 7)
    return layout.pool(layout.spec("tiny", {}), "cpu")


def test_each_buffer_is_its_layer_s_tensor():
    host = SWAKVPool()
    pool = pool_of(host)
    tensors = [*host.full_kv_pool.tensors, *host.swa_kv_pool.tensors]
    for name, tensor in zip(["1.k", "1.v", "0.k", "2.k", "0.v", "2.v"], tensors, strict=True):
        assert torch.equal(pool.views[name], tensor.unflatten(0, (-1, PAGE)))
    assert [(group.kind, group.tokens) for group in pool.spec.groups] == [("full", 1), ("window", 7)]


@pytest.mark.parametrize(
    ("make", "portable"),
    [
        (lambda ranks: MHATokenToKVPool(max(1, 4 // ranks)), True),
        (lambda ranks: MLATokenToKVPool(), True),
        (lambda ranks: HybridLinearKVPool(ranks), True),
        (lambda ranks: HybridLinearKVPool(ranks, parts=None), False),
    ],
)
def test_tp_changes_the_fingerprint_only_if_the_split_of_the_state_is_unknown(make, portable):
    fingerprints = {pool_of(make(ranks), ranks - 1, ranks).spec.fingerprint for ranks in (1, 2, 4)}
    assert len(fingerprints) == (1 if portable else 3)


async def test_state_from_two_ranks_is_joined_part_by_part():
    halves, whole = [HybridLinearKVPool(2), HybridLinearKVPool(2)], HybridLinearKVPool()
    async with AsyncExitStack() as stack:
        leader = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/leader"
        sends = []
        for rank, half in enumerate(halves):
            prefill = await stack.enter_async_context(Engine(pool_of(half, rank, 2), group=RankGroup(rank, 2, leader)))
            sends.append(prefill.send("request", Extent([1, 2], {"full": [1], "state": [3]}, salt=b"")))
        decode = await stack.enter_async_context(Engine(pool_of(whole)))
        assert await decode.receive("request", Extent([1, 2], {"full": [1], "state": [4]}, salt=b""), source=leader)
        await asyncio.gather(*sends)
    states, joined = [half.mamba_pool.mamba_cache for half in halves], whole.mamba_pool.mamba_cache
    parts = zip(*(state.conv[0][:, 3].split([4, 4, 12], 1) for state in states), strict=True)
    assert torch.equal(joined.conv[0][:, 4], torch.cat([piece for part in parts for piece in part], 1))
    assert torch.equal(joined.temporal[:, 4], torch.cat([state.temporal[:, 3] for state in states], 1))


def changed(host, path, value):
    *owners, name = path.split(".")
    owner = host
    for each in owners:
        owner = getattr(owner, each)
    vars(owner)[name] = value
    return host


@pytest.mark.parametrize(
    ("host", "message"),
    [
        (type("DSATokenToKVPool", (MLATokenToKVPool,), {})(), "SGLang's DSATokenToKVPool"),
        (changed(MHATokenToKVPool(), "kv_cache_layout", "vectorized_5d"), "layout 'vectorized_5d'"),
        (changed(MHATokenToKVPool(), "dtype", torch.float4_e2m1fn_x2), "float4_e2m1fn_x2 .--kv-cache-dtype"),
        (MHATokenToKVPool(heads=2), r"pages of \[384, 512\] bytes, and finds 4 with \[192, 256\]"),
        (changed(MHATokenToKVPool(), "layer_num", 1), "expects 2 buffers"),
        (changed(SWAKVPool(), "swa_kv_pool", type("Scaled", (MHATokenToKVPool,), {})()), "SGLang's Scaled"),
        (changed(HybridLinearKVPool(), "mamba_pool", object()), "SGLang's object"),
        (changed(HybridLinearKVPool(), "mamba_pool.mamba_cache.temporal", torch.ones(2, 5, 4, 6, 4).mT), "temporal"),
    ],
)
def test_an_unknown_pool_is_refused_by_name(host, message):
    with pytest.raises(ValueError, match=message):
        pool_of(host)


def test_nothing_that_sglang_would_send_is_left_out():
    host = MHATokenToKVPool()
    layout, addresses = Layout(host, CONFIG, Shard()), [tensor.data_ptr() for tensor in host.tensors]
    layout.require_all([("full", addresses)])
    for regions, message in [
        ([("full", [*addresses, 4096])], "unknown 'full' buffers"),
        ([("full", addresses), ("block_scale", [4096])], "unknown 'block_scale' buffers"),
        ([], r"would not send \['full'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            layout.require_all(regions)
