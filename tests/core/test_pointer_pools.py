"""Pools over memory that a host knows only by its addresses."""

import mmap

import numpy as np
import pytest
import torch
from oracle import Truth, scramble
from support import RECURRENT, SPEC, make_extent, make_pool, prompt

from kvferry.engine import Engine, KVPool, Shard

NAMES = [buffer.name for buffer in SPEC.buffers]
# Each has the axes [buffer, block, row, head, width] in this order in memory.
ORDERS = {"NHD": (0, 1, 2, 3, 4), "HND": (0, 1, 3, 2, 4), "block first": (1, 0, 2, 3, 4), "row first": (1, 2, 0, 3, 4)}


def host_memory(order, device="cpu"):
    shape = len(NAMES), 8, 16, 4, 16
    memory = torch.zeros([shape[axis] for axis in order], dtype=torch.bfloat16, device=device)
    return dict(zip(NAMES, memory.permute(*np.argsort(order)), strict=True))


def pointers_of(tensors):
    return {name: tensor.data_ptr() for name, tensor in tensors.items()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("order", ORDERS)
async def test_a_transfer_lands_in_the_host_s_memory(order, device):
    tensors = host_memory(ORDERS[order], device)
    strides = None if order == "NHD" else {name: [2 * n for n in each.stride()[:3]] for name, each in tensors.items()}
    pool = scramble(KVPool.from_pointers(SPEC, pointers_of(tensors), 8, strides=strides, device=device), 1)
    source, tokens, truth = make_pool(), prompt(70), Truth(SPEC, 70)
    offered, extent = make_extent(source, tokens), make_extent(pool, tokens)
    truth.write(source, offered)
    async with Engine(source) as prefill, Engine(pool) as decode:
        prefill.send("request", offered)
        assert await decode.receive("request", extent, source=prefill.address)
    assert truth.holds(KVPool.wrap(SPEC, tensors), extent)


def test_groups_have_their_own_sizes_and_a_shard_its_own_heads():
    sizes, shard = {"full": 5, "state": 3}, Shard(1, 2)
    host = scramble(KVPool.allocate(RECURRENT, sizes, 4, shard=shard), 1)
    pool = KVPool.from_pointers(RECURRENT, pointers_of(host.views), sizes, 4, shard=shard)
    for name, view in host.views.items():
        assert (pool.views[name].data_ptr(), pool.views[name].shape) == (view.data_ptr(), view.shape)
        assert torch.equal(pool.views[name].view(torch.int16), view.view(torch.int16))
    with pytest.raises(ValueError, match=r"no number for the groups \['state'\]"):
        KVPool.from_pointers(RECURRENT, pointers_of(host.views), {"full": 5}, 4, shard=shard)


def test_mistakes_are_refused_before_any_access():
    tensors = host_memory(ORDERS["NHD"])
    good = pointers_of(tensors)
    with mmap.mmap(-1, 1 << 16, prot=mmap.PROT_READ) as mapping:
        read_only = np.frombuffer(mapping, np.uint8).ctypes.data
        for message, pointers, options in [
            (r"no pointer was given for \['1.v'\]", {name: good[name] for name in NAMES[:-1]}, {}),
            (r"no buffers named \['2.k'\]", good | {"2.k": good["0.k"]}, {}),
            (r"no buffers named \['k'\]", good, {"strides": {"k": (1, 1, 1)}}),
            ("address of buffer '0.k'", good | {"0.k": 0}, {}),
            ("address of buffer '0.k'", good | {"0.k": 1.5}, {}),
            ("multiples of 2", good | {"0.k": good["0.k"] + 1}, {}),
            ("can't write", good | {"0.k": 64}, {}),
            ("can't write", good | {"0.k": read_only}, {}),
            ("can't write", good, {"strides": {"0.k": (1 << 50, 128, 32)}}),
            ("a block, a row and a head", good, {"strides": {"0.k": (2048, 128)}}),
            ("each stride", good, {"strides": {"0.k": (-2048, 128, 32)}}),
            ("overlaps itself", good, {"strides": {"0.k": (2048, 64, 32)}}),
            ("overlap, and are in one group", good | {"0.v": good["0.k"]}, {}),
        ]:
            with pytest.raises(ValueError, match=message):
                KVPool.from_pointers(SPEC, pointers, 8, **options)
